"""The graph: named values, and the operations that make them."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from serrano_py.core import inference, settings
from serrano_py.core.assumptions import all_fit, show
from serrano_py.core.caches import cached_property
from serrano_py.core.dtypes import INT64, Array, DType, frozen, is_float, is_string
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, label_of
from serrano_py.core.settings import FED, Traced
from serrano_py.core.sizes import Size
from serrano_py.core.specs import ShapeLike, TensorSpec
from serrano_py.core.stored_arrays import Weight
from serrano_py.core.tensor import as_array
from serrano_py.graph import drawing, editing, layers
from serrano_py.graph.draws import Draws
from serrano_py.graph.inferences import InferenceCache
from serrano_py.graph.operation import Operation
from serrano_py.graph.pickling import recording, restore
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.values import known_outputs
from serrano_py.numpy_api.lengths import OpenAxis, typed_operands
from serrano_py.numpy_api.operands import is_complex
from serrano_py.operators.creation import ShapeOperator, SizesOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.random import RandomOperator

_LARGE_WEIGHT = 1 << 14  # elements


class Graph:
    """A computation under construction. Calling an operator on its symbols adds a node to it.

    The `seed` fixes initial weights and the draws of random operators.
    """

    def __init__(self, seed: int | None = None) -> None:
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise InputError(f"A seed is a whole number that is not negative, not {seed!r}.")
        self.seed = None if seed is None else int(seed)
        self.draws = Draws()
        #: How many random nodes use each seed. A node's number among them selects its stream.
        self.streams: Counter[int] = Counter()
        self.layer_names: dict[Operator, str] = {}
        self.layer_counts: Counter[str] = Counter()
        self.operations: list[Operation] = []
        self.inputs: dict[str, Symbol] = {}
        self.parameters: dict[str, Symbol] = {}
        self.outputs: dict[str, Symbol] = {}
        self.assignments: dict[Symbol, Symbol] = {}
        #: The values that a run may feed and need not: a file's initializers that are inputs too.
        self.defaults: dict[str, Symbol] = {}
        #: The metadata of the file that this was loaded from, as a serialized `ModelProto`. A save
        #: writes it back.
        self.header = b""
        #: Whether feeds must agree on the length of a named axis. Exported files reuse names
        #: carelessly, so for them a name only says what is likely.
        self.strict_axes = True
        #: Goes before the default names of new nodes.
        self.name_prefix = ""
        #: How many branches and loop bodies are being built, one inside the other.
        self.open_bodies = 0
        self._values: dict[str, Symbol] = {}
        self._inferences = InferenceCache()
        self._taken: set[str] = set()
        self._suffixes: Counter[str] = Counter()

    def input(self, name: str, shape: ShapeLike, dtype: Any = "float32") -> Symbol:
        """A value that each run is fed."""
        with inference.blaming(f"Input {name!r}"):
            spec = TensorSpec(shape, dtype)
        return self.declare(name, spec)

    def parameter(self, name: str, array: Any, trainable: bool = True) -> Symbol:
        """A value that a model keeps, and that training or `assign` may replace."""
        with inference.blaming(f"Parameter {name!r}"):
            value = frozen(as_array(array))
        return self.stored_parameter(name, inference.spec_of(value), value, bool(trainable))

    def stored_parameter(
        self, name: str, spec: TensorSpec, stored: Array | Callable[[], Array], trainable: bool
    ) -> Symbol:
        symbol = self._source(self._claim(name), spec, Role.PARAMETER)
        symbol.stored, symbol.trainable = stored, trainable
        self.parameters[name] = symbol
        return symbol

    def constant(self, array: Any, name: str | None = None) -> Symbol:
        """A value that never changes."""
        holds_strings = isinstance(array, np.ndarray) and is_string(array.dtype)
        value = frozen(array if holds_strings else as_array(array))
        name = self.fresh_name("Constant") if name is None else self._claim(name)
        symbol = self._source(name, inference.spec_of(value), Role.CONSTANT)
        symbol.array = symbol.known = value
        return symbol

    def output(self, name: str, symbol: Any) -> Symbol:
        """Make `symbol` a result of each run, under `name`. Returns the symbol."""
        self.check_outermost("add an output")
        value = self.lift(symbol)
        if name in self.outputs:
            raise InputError(f"The graph already has an output named {name!r}.")
        if self._values.get(name) is not value:
            self._claim(name)
        self.outputs[name] = value
        return value

    def assign(self, parameter: Symbol, value: Any) -> None:
        """Have each run that ends without error leave `value` in `parameter`."""
        self.check_outermost("assign")
        parameter = self.lift(parameter)
        if parameter.role is not Role.PARAMETER:
            raise InputError(
                f"Only a parameter can be assigned to, and {parameter.name!r} is none."
            )
        if parameter in self.assignments:
            raise InputError(f"The parameter {parameter.name!r} is already assigned to.")
        new = self.lift(_typed(value, parameter.dtype))
        if new.dtype != parameter.dtype or not all_fit(new.spec.dims, parameter.spec.dims):
            raise InputError(
                f"Cannot assign {new.dtype} {show(new.spec.dims)} to the parameter"
                f" {parameter.name!r}, which is {parameter.dtype} {parameter.shape}."
            )
        self.assignments[parameter] = new

    def to_dot(self, max_nodes: int | None = drawing.MAX_NODES) -> str:
        """The graph as Graphviz text. Beyond `max_nodes` operations, neighbours share a box."""
        return drawing.to_dot(self, max_nodes)

    def __getitem__(self, name: str) -> Symbol:
        """The output, input, parameter or inner value called `name`."""
        return self.outputs[name] if name in self.outputs else self._values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.outputs or name in self._values

    def __repr__(self) -> str:
        inputs, outputs = list(self.inputs), list(self.outputs)
        return f"<Graph of {len(self.operations)} operations: {inputs} -> {outputs}>"

    def _repr_svg_(self) -> str | None:
        return drawing.to_svg(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (Graph, recording(self, self._values.values()))

    # The rest is internal.

    @cached_property
    def entropy(self) -> int:
        """The seed, or a random one. Most graphs are the compiler's own, and never ask."""
        return secrets.randbits(63) if self.seed is None else self.seed

    def lift(self, value: Any) -> Symbol:
        """`value` as a symbol of this graph. An array or a number becomes a constant."""
        if isinstance(value, OpenAxis):
            if value.source.graph is self or value.axis_name is None:
                value = value.source.graph.length(value.source, value.axis)
            else:
                value = self._named_axis(value.axis_name)
        if isinstance(value, Size):
            return self.apply(SizesOperator((value,), (), INT64), [])[0]
        if not isinstance(value, Symbol):
            return self.constant(value)
        if value.graph is not self:
            raise InputError(f"The symbol {value.name!r} belongs to another graph.")
        return value

    def check_outermost(self, action: str) -> None:
        if self.open_bodies:
            raise InputError(f"A branch cannot {action}: do that with what F.cond returns.")

    def length(self, x: Symbol, axis: int) -> Any:
        """The length of one axis of `x`: an int if it is fixed, and else a symbol."""
        dim = x.spec.dims[axis]
        if isinstance(dim, int):
            return dim
        length = ShapeOperator(axis, axis + 1)(x).reshape(())
        length.is_number = True
        return length

    def draw(self, op: RandomOperator) -> Symbol:
        """The counter for a random node.

        A trace overrides this with an input that each run feeds.
        """
        return self.constant(op.own_draw())

    def apply(
        self, op: Operator, inputs: Sequence[Any], name: str | None = None
    ) -> Sequence[Symbol]:
        """Call `op` on symbols, arrays and numbers, as a user does.

        This converts the operands, creates a layer's parameters, moves symbolic settings to the
        inputs and gives a random node its stream. `add` and `append` are the layers below it.
        """
        with inference.blaming(op):
            symbols = typed_operands(self, op, inputs)
            symbols += layers.weights_for(self, op, [x.spec for x in symbols])
            symbols = op._node_inputs(symbols)
            op, fed = self.with_fed_settings(op)
        if isinstance(op, RandomOperator) and op.stream is None and not op.has_traced_seed:
            op = self.on_new_stream(op)
        outputs = op._add_to(self, [*symbols, *fed], name)
        layers.track_statistics(self, op, symbols)
        return outputs

    def on_new_stream(self, op: RandomOperator) -> RandomOperator:
        seed = self.entropy if op.seed is None else op.seed
        self.streams[seed] += 1
        return op.on_stream(seed, self.streams[seed])

    @contextlib.contextmanager
    def tentatively(self, keep: bool = True) -> Iterator[None]:
        """What is added meanwhile is removed again after an error, or unless `keep` is set."""
        start, known, streams = len(self.operations), set(self._values), self.streams.copy()
        try:
            yield
        except BaseException:
            keep = False
            raise
        finally:
            if not keep:
                for operation in self.operations[start:]:
                    for x in operation.inputs:
                        x.readers.pop(operation, None)
                del self.operations[start:]
                self.streams = streams
                for name in self._values.keys() - known:
                    del self._values[name]
                    self.parameters.pop(name, None)

    def with_fed_settings(self, op: Operator) -> tuple[Operator, list[Symbol]]:
        """Move the settings of `op` that hold symbols, such as a computed shape, to its inputs.

        Returns a copy of `op` in which they are marked `FED`, and the symbols to append to its
        inputs.
        """
        fed = {
            setting: symbol
            for setting in op._symbolic_settings
            if (symbol := self._as_input(getattr(op, setting))) is not None
        }
        return settings.replace(op, **dict.fromkeys(fed, FED)) if fed else op, list(fed.values())

    def add(
        self, op: Operator, inputs: Sequence[Symbol], name: str | None = None
    ) -> Sequence[Symbol]:
        """Append a node, whose symbolic settings are among `inputs` already."""
        specs = self._inferences.infer(op, inputs)
        return self.append(op, inputs, specs, known_outputs(op, inputs, specs), name).outputs

    def append(
        self,
        op: Operator,
        inputs: Sequence[Symbol],
        specs: Sequence[TensorSpec],
        values: Sequence[Array | None] | None,
        name: str | None = None,
    ) -> Operation:
        """Append a node whose outputs have been inferred."""
        name = self.fresh_name(name or label_of(op) or self.name_prefix + op._operator_kind)
        operation = Operation(self, name, op, inputs, len(self.operations))
        names = [name] if len(specs) == 1 else [f"{name}:{i}" for i in range(len(specs))]
        operation.outputs = tuple(
            self._source(each if each == name else self.fresh_name(each), spec, Role.RESULT)
            for each, spec in zip(names, specs, strict=True)
        )
        for index, symbol in enumerate(operation.outputs):
            symbol.operation, symbol.known = operation, values[index] if values else None
        for symbol in inputs:
            symbol.readers[operation] = None
        self.operations.append(operation)
        return operation

    def rename(self, symbol: Symbol, name: str) -> None:
        """Give a computed value the name that a file has for it."""
        if self._values.get(name) is not symbol:
            self._values[self._claim(name)] = self._values.pop(symbol.name)
            symbol.name = name

    def declare(self, name: str, spec: TensorSpec) -> Symbol:
        self.inputs[name] = self._source(self._claim(name), spec, Role.INPUT)
        return self.inputs[name]

    def default(self, name: str, spec: TensorSpec, array: Array) -> Symbol:
        """A value that is `array` unless a run feeds it."""
        self.defaults[name] = self._source(self._claim(name), spec, Role.DEFAULT)
        self.defaults[name].array = array
        return self.defaults[name]

    def feeding(self, names: Iterable[str]) -> Graph:
        """A copy in which the named `defaults` become inputs, and the others become constants."""
        clone = self.copy()
        for name in names:
            x = clone.inputs[name] = clone.defaults[name]
            x.role, x.array = Role.INPUT, None
            clone.parameters.pop(name, None)
        if unfed := [x for x in clone.defaults.values() if x.role is Role.DEFAULT]:
            for x in unfed:
                x.role = Role.CONSTANT
            editing.settle(clone, unfed)
        clone.defaults = {}
        return clone

    def replay(self, operation: Operation, inputs: Sequence[Symbol]) -> Sequence[Symbol]:
        """Add a copy of a node of another graph, which reads these `inputs`."""
        return self.add(operation.operator, inputs)

    def placeholder(self, spec: TensorSpec) -> Symbol:
        """A value that whoever runs this part of the graph supplies by position."""
        return self._source(self.fresh_name("Argument"), spec, Role.INPUT)

    def take(self, symbol: Symbol) -> None:
        """Move a value here from the graph that has it."""
        del symbol.graph._values[symbol.name]
        symbol.graph, symbol.name = self, self.fresh_name(symbol.name)
        self._values[symbol.name] = symbol

    def unused_name(self, stem: str) -> str:
        """`stem` if no value has it, so that a name which came and went can be had again."""
        return self.fresh_name(stem) if stem in self else stem

    def fresh_name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def release_quantized_weights(self) -> None:
        """Let packing free the large tensors of bytes, which a quantized file has as constants."""
        for x in self._values.values():
            is_bytes = x.role is Role.CONSTANT and x.dtype.itemsize == 1 and x.ndim >= 2
            if not is_bytes or x.stored is None or x.size < _LARGE_WEIGHT:
                continue
            # A tensor of zeros stays known, so that the compiler can drop it if it is a zero point.
            # The first row is tested first, which spares most weights a full scan.
            if x.known is None or x.known[0].any() or x.known.any():
                # Another model's `Weight` is wrapped too, or it would keep this one's packed form.
                x.stored, x.known = Weight(x.stored), None

    def copy(self) -> Graph:
        """A graph that can be changed apart from this one. Operators and arrays are shared."""
        clone = Graph(self.seed)
        clone.strict_axes, clone.entropy = self.strict_axes, self.entropy
        clone.draws = dataclasses.replace(self.draws)
        clone.streams, clone.layer_names = self.streams.copy(), dict(self.layer_names)
        clone._taken, clone._suffixes = set(self._taken), self._suffixes.copy()
        new = {old: clone._source(name, old.spec, old.role) for name, old in self._values.items()}
        for old, symbol in new.items():
            symbol.stored = old.stored if isinstance(old.stored, Weight) else old.array
            symbol.known, symbol.trainable = old.known, old.trainable
            symbol.is_number = old.is_number
        clone.operations = [operation.copy_into(clone, new) for operation in self.operations]
        clone.header = self.header
        clone.inputs, clone.parameters, clone.outputs, clone.defaults = (
            {name: new[old] for name, old in named.items()}
            for named in (self.inputs, self.parameters, self.outputs, self.defaults)
        )
        clone.assignments = {new[target]: new[value] for target, value in self.assignments.items()}
        return clone

    def dismantle(self) -> None:
        """Break the reference cycles of a finished graph, so that its memory is freed at once."""
        for part in (*self.operations, *self._values.values(), self):
            vars(part).clear()

    def _claim(self, name: str) -> str:
        """Reserve a name that the user chose. A value that had it by default is renamed."""
        if not isinstance(name, str) or not name:
            raise InputError(f"A name is a string that is not empty, not {name!r}.")
        holder = self._values.get(name)
        if name in self.outputs or (holder is not None and holder.role in _NAMED_BY_USERS):
            raise InputError(f"The graph already has a value named {name!r}.")
        if holder is not None:
            holder.name = self.fresh_name(name)
            self._values[holder.name] = self._values.pop(name)
        self._taken.add(name)
        return name

    def _source(self, name: str, spec: TensorSpec, role: Role) -> Symbol:
        symbol = self._values[name] = Symbol(self, name, spec, role)
        return symbol

    def _as_input(self, setting: Any) -> Symbol | None:
        """The input that a setting becomes, if there is anything symbolic in it."""
        if isinstance(setting, Traced):
            return self.lift(setting)
        if not isinstance(setting, tuple) or not any(isinstance(i, Traced | str) for i in setting):
            return None
        items = (self._named_axis(item) if type(item) is str else item for item in setting)
        symbols = [self.lift(item) for item in items]
        if wrong := [x.dtype for x in symbols if x.is_number and is_float(x.dtype)]:
            raise InputError(f"takes integers, not {wrong[0]}: divide a length with //.")
        return ConcatOperator()(*(x.reshape(1).astype(INT64) for x in symbols))

    def _named_axis(self, name: str) -> Any:
        for symbol in self.inputs.values():
            if name in (shape := symbol.spec.shape):
                return self.length(symbol, shape.index(name))
        raise InputError(f"no input has an axis named {name!r}.")


_NAMED_BY_USERS = (Role.INPUT, Role.PARAMETER, Role.DEFAULT)


def _typed(value: Any, dtype: DType) -> Any:
    """Numbers and lists take `dtype`, unless it is integral and would change them."""
    if not np.isscalar(value) and not isinstance(value, list | tuple):
        return value
    array = as_array(value)
    with np.errstate(all="ignore"):
        typed = array.astype(dtype)
    return typed if is_float(dtype) or np.array_equal(typed, array) else array


def graph_of(symbols: Iterable[Any]) -> Graph:
    """The one graph that all of `symbols` belong to."""
    symbols = list(symbols)
    if not symbols or not all(isinstance(symbol, Symbol) for symbol in symbols):
        advice = " Of a complex array, give .real or .imag." * any(map(is_complex, symbols))
        raise InputError(
            f"Expected symbols of a graph, such as those that graph.input returns.{advice}"
        )
    graph: Graph = symbols[0].graph
    for symbol in symbols:
        graph.lift(symbol)
    return graph
