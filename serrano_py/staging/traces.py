"""One trace of a function, compiled: how a call feeds it, and what becomes of its outputs."""

from __future__ import annotations

import enum
import functools
import numbers
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from serrano_py.core import trees
from serrano_py.core.device_arrays import DeviceArray
from serrano_py.core.dtypes import BOOL, Array, as_dtype
from serrano_py.core.errors import InputError
from serrano_py.core.forking import restart_after_fork
from serrano_py.core.inference import blaming
from serrano_py.core.sizes import Size
from serrano_py.core.tensor import as_array, as_data
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.models.inlining import Borrowed, catch_up, is_behind
from serrano_py.models.model import Model, runner_of
from serrano_py.numpy_api.complexes.pairs import Complex, part_type
from serrano_py.operators.joining import StackOperator
from serrano_py.staging.signatures import Fact, Open, Pattern, is_array, is_contiguous
from serrano_py.tracing.attempts import Memory, invoke, traced
from serrano_py.tracing.guards import Derivation
from serrano_py.tracing.handles import Handle, TracedArray, TracedScalar, read
from serrano_py.tracing.storage import Storage
from serrano_py.tracing.tracer import Opening, Tracer
from serrano_py.tracing.values import Symbolic, as_number, parts_of

Convert = Callable[[Any], Any]
#: What a function may return besides arrays. These cannot hide a handle, and never change.
_IMMUTABLE = (numbers.Number, np.generic, str, bytes, enum.Enum, np.dtype, type, range)
#: How hard to try to show that two arrays within the same bounds have no element in common.
_MOST_OVERLAP_WORK = 10_000


class _Port(NamedTuple):
    """An input or an output of the model, its leaf, and how the one becomes the other."""

    position: int
    leaf: int
    convert: Convert | None = None


class Trace:
    """A function as a `Model`, for the calls that have one outline and match one `pattern`."""

    def __init__(
        self,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        structure: trees.Structure,
        facts: Mapping[Fact, Any],
        pattern: Pattern,
        memory: Memory,
        compile_graph: Callable[[Graph], Model],
    ) -> None:
        inputs = _Inputs(leaves, facts, pattern)

        def work(tracer: Tracer) -> tuple[Tracer, _Outputs]:
            handles = [inputs.handle(tracer, index) for index in range(len(leaves))]
            return tracer, _Outputs(tracer, invoke(tracer, function, structure, handles), handles)

        tracer, outputs = traced(work, inputs.graph, memory, inputs.opening)
        for position, symbol in enumerate(outputs.symbols):
            inputs.graph.output(f"result_{position}", symbol)
        self.model = compile_graph(inputs.graph)
        self.runner = runner_of(self.model)
        self._feeds, self._results, self._writes = inputs.ports, outputs.results, outputs.writes
        self._structure, self._fixed = outputs.structure, outputs.fixed
        self._guards: list[tuple[Derivation, bool]] = tracer.guards
        #: The leaves that are numbers, and whose values have a part in whether this serves a call.
        self.deciding = [
            fact.leaf
            for fact, item in zip(facts, pattern.facts, strict=True)
            if fact.axis is None and (self._guards or not pattern.takes_any_value(item))
        ]
        self._outside = [weakref.ref(array) for array, _, _ in tracer.surroundings.arrays]
        self._borrowed: dict[Any, Borrowed] = tracer.models
        if self._borrowed:
            self._restart()
            restart_after_fork(self)

    def _restart(self) -> None:
        self._lock = threading.Lock()

    def admits(self, values: Mapping[int, Any]) -> bool:
        """Whether a call with these facts takes the branches that the trace took."""
        return all(bool(guard.value_for(values)) == held for guard, held in self._guards)

    def inputs(self, leaves: Sequence[Any]) -> list[Any]:
        """The model's inputs for a call, in their order."""
        if self._writes:
            self._check_targets(leaves)
        if self._borrowed and is_behind(self._borrowed):
            with self._lock:
                self._borrowed = catch_up(self.runner, self._borrowed)
        inputs = []
        for _, leaf, convert in self._feeds:
            inputs.append(leaves[leaf] if convert is None else convert(leaves[leaf]))
        return inputs

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.runner.graph.inputs, inputs))  # noqa: B905

    def result(self, outputs: Sequence[Any], leaves: Sequence[Any]) -> Any:
        """What the function returns. Its writes reach the caller's arrays now."""
        if self._writes:
            _copy([leaves[port.leaf] for port in self._writes], _values(self._writes, outputs))
        if self._structure is None and self._results:  # one array, on the path of a small call
            convert = self._results[0].convert
            return outputs[0] if convert is None else convert(outputs[0])
        results = [*self._fixed]
        for index, leaf, convert in self._results:
            results[leaf] = outputs[index] if convert is None else convert(outputs[index])
        return trees.unflatten(self._structure, results)

    def _check_targets(self, leaves: Sequence[Any]) -> None:
        arrays = {i: _footprint(x) for i, x in enumerate(leaves) if is_array(x)}
        outside = [x for reference in self._outside if (x := reference()) is not None]
        for _, leaf, _ in self._writes:
            if type(leaves[leaf]) is np.ndarray and not leaves[leaf].flags.writeable:
                raise InputError("The function writes to an argument that is read-only.")
            others = [*(x for i, x in arrays.items() if i != leaf), *outside]
            if any(_overlap(arrays[leaf], x) for x in others):
                raise InputError(
                    "The function writes to an argument that overlaps another, or an array that it"
                    " reads from outside: pass a .copy() of one."
                )


def _values(ports: Iterable[_Port], outputs: Sequence[Any]) -> list[Any]:
    return [
        outputs[x.position] if x.convert is None else x.convert(outputs[x.position]) for x in ports
    ]


def _footprint(x: Any) -> Array:
    return x.footprint() if isinstance(x, DeviceArray) else x


def _overlap(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MOST_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _copy(targets: list[Any], values: list[Any]) -> None:
    if all(type(x) is np.ndarray for x in (*targets, *values)):
        # No Python code runs between the copies, so Ctrl-C cannot come between them either.
        deque(map(operator.setitem, targets, repeat(...), values), maxlen=0)
        return
    for target, value in zip(targets, values, strict=True):
        if isinstance(target, DeviceArray):
            target.fill(as_data(value))
        else:
            target[...] = as_array(value)


# A complex array crosses the edge of the graph as real numbers, with a last axis of two.


def _as_reals(z: Any) -> Array:
    array = np.asarray(z, z.dtype.newbyteorder("=") if hasattr(z, "dtype") else None, order="C")
    return array[..., None].view(part_type(array.dtype))


def _as_complex(reals: Array) -> Array:
    return reals.view(np.result_type(reals.dtype, np.complex64))[..., 0]


def _as_scalar(is_number: bool, convert: Convert | None, output: Array) -> Any:
    array = output if convert is None else convert(output)
    return array.item() if is_number else array[()]


def _as_rows(count: int) -> Array:
    """An int as the length of an empty array, which is how a graph is fed a size."""
    return np.empty((count, 0), BOOL)


class _Inputs:
    """A new graph, with an input for each array and for each number that is open."""

    def __init__(self, leaves: Sequence[Any], facts: Mapping[Fact, Any], pattern: Pattern) -> None:
        self.graph, self.ports, self._leaves = Graph(), list[_Port](), leaves
        unsized = {x.group for x in pattern.facts if type(x) is Open and x.is_size is None}
        self.opening = Opening({}, dict(enumerate(facts.values())), pattern.largest, unsized)
        self._symbols: dict[int, Symbolic] = {}
        opened = {fact: x for fact, x in zip(facts, pattern.facts, strict=True) if type(x) is Open}
        for leaf, x in enumerate(leaves):
            if is_array(x):
                axes = [opened.get(Fact(leaf, axis), length) for axis, length in enumerate(x.shape)]
                self._symbols[leaf] = self._input(leaf, axes, x.dtype)
        for (leaf, axis), item in opened.items():
            if axis is None:
                self._symbols[leaf] = self._number(leaf, item)

    def _input(
        self, leaf: int, axes: Sequence[Any], dtype: Any, convert: Convert | None = None
    ) -> Symbolic:
        shape = [f"n{x.group}" if type(x) is Open else x for x in axes]
        if dtype.kind == "c":
            pairs = self._input(leaf, [*axes, 2], part_type(dtype.newbyteorder("=")), _as_reals)
            return Complex(pairs[..., 0], pairs[..., 1])  # type: ignore[arg-type]
        self.ports.append(_Port(len(self.ports), leaf, convert))
        x = self.graph.input(f"argument_{leaf}", shape, as_dtype(dtype))
        for axis, dim in zip(axes, x.spec.dims, strict=True):
            if isinstance(dim, Size):
                self.opening.names[dim.atom] = axis.group  # type: ignore[index]
        return x

    def _number(self, leaf: int, item: Open) -> Symbolic:
        value = self._leaves[leaf]
        if item.is_size:
            return self.graph.length(self._input(leaf, [item, 0], BOOL, _as_rows), 0)  # type: ignore[arg-type,no-any-return]
        x = self._input(leaf, [], np.asarray(value).dtype, np.asarray)
        if isinstance(x, Symbol):
            self.opening.names[x] = item.group
        return x if isinstance(value, np.generic) else as_number(x)

    def handle(self, tracer: Tracer, leaf: int) -> Any:
        value, symbol = self._leaves[leaf], self._symbols.get(leaf)
        if symbol is None:
            return value
        if is_array(value):
            return TracedArray(Storage(tracer, symbol, is_contiguous(value)))
        return TracedScalar(tracer, symbol)


class _Outputs:
    """The symbols for a function's result, and for the arguments that it has written to."""

    def __init__(self, tracer: Tracer, result: Any, arguments: Sequence[Any]) -> None:
        self._tracer = tracer
        self.symbols: list[Symbol] = []
        leaves, self.structure = trees.flatten(result)
        #: The leaves that are the same in every call, with None for the others.
        self.fixed = [None if is_computed(y) else check_returned(tracer, y) for y in leaves]
        computed = {i: y for i, y in enumerate(leaves) if is_computed(y)}
        self.results = [self._port(i, y) for i, y in computed.items()]
        ports = {id(y): port for y, port in zip(computed.values(), self.results, strict=True)}
        self.writes: list[_Port] = []
        for leaf, x in enumerate(arguments):
            if type(x) is TracedArray and _is_written(x):
                port = ports.get(id(x)) or self._port(leaf, x)
                self.writes.append(port._replace(leaf=leaf))

    def _port(self, leaf: int, y: Any) -> _Port:
        with blaming("A result"):
            value = self._tracer.lift(read(y))
        convert = _as_complex if isinstance(value, Complex) else None
        if type(y) is TracedScalar:
            convert = functools.partial(_as_scalar, y.is_number, convert)
        parts = parts_of(value)
        self.symbols.append(StackOperator(-1)(*parts) if len(parts) > 1 else parts[0])
        return _Port(len(self.symbols) - 1, leaf, convert)


def _is_written(argument: TracedArray) -> bool:
    if argument.views:
        raise InputError("An argument's shape cannot be assigned to: use reshape.")
    argument.read()  # which refuses one that may or may not have been written
    return argument.storage.version > 0


def is_computed(leaf: Any) -> bool:
    return isinstance(leaf, Handle) or type(leaf) is np.ndarray


def check_returned(tracer: Tracer, leaf: Any) -> Any:
    if not isinstance(leaf, _IMMUTABLE):
        raise InputError(
            "A traced function returns arrays, numbers and strings, in tuples, lists, dicts and"
            f" dataclasses. A {type(leaf).__name__} is none of those."
        )
    tracer.constants.note(leaf)
    return leaf
