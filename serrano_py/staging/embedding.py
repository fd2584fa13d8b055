"""A function in a graph that is not its own: on symbols, as an operator, and as a model."""

from __future__ import annotations

import inspect
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Unpack

import numpy as np

from serrano_py.core import chains, inference, trees
from serrano_py.core.caches import BoundedCache
from serrano_py.core.dtypes import Array, is_float, promoted
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.operator import Operator, Options, label_of
from serrano_py.core.settings import Traced
from serrano_py.core.specs import TensorSpec
from serrano_py.core.tensor import as_data
from serrano_py.graph.bodies import carve
from serrano_py.graph.deferred import DeferredOperator
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.complexes.pairs import Complex
from serrano_py.numpy_api.operands import graph_among
from serrano_py.staging.signatures import accepted, is_array
from serrano_py.staging.traces import check_returned, is_computed
from serrano_py.tracing.attempts import Memory, invoke, traced
from serrano_py.tracing.handles import owning, read
from serrano_py.tracing.tracer import Opening, Tracer


def on_symbols(
    function: Callable[..., Any], leaves: Sequence[Any], structure: trees.Structure, memory: Memory
) -> Any:
    """The function's result as symbols. It writes only to copies, since a symbol never changes."""
    graph = graph_among(leaves)

    def work(tracer: Tracer) -> Any:
        def handle(x: Any) -> Any:
            if isinstance(x, Traced):
                return owning(tracer, x if isinstance(x, Complex) else graph.lift(x), True, True)
            return owning(tracer, tracer.lift(x), True, True) if is_array(accepted(x)) else x

        def symbol(y: Any) -> Any:
            return tracer.lift(read(y)) if is_computed(y) else check_returned(tracer, y)

        return trees.mapped(symbol, invoke(tracer, function, structure, [*map(handle, leaves)]))

    return traced(work, graph, memory, Opening({}, {}))


def _as_outputs(graph: Graph, result: Any) -> list[Symbol]:
    leaves = trees.flatten(result)[0]
    if not leaves:
        raise InputError("The function must return an array: here it writes only to copies.")
    if any(isinstance(y, Complex | complex) for y in leaves):
        raise InputError("An operator or a model has no complex results: return .real and .imag.")
    return [*map(graph.lift, leaves)]


def graph_of(function: Callable[..., Any], examples: Sequence[Any]) -> Graph:
    """The graph for `Function.model`. An example that is no array stays as it is."""
    graph, signature = Graph(), inspect.signature(function)
    try:
        bound = signature.bind(*examples)
    except TypeError as error:
        raise InputError(f"model takes an example for each parameter: {error}.") from None

    def symbol(name: str, example: Any) -> Any:
        if not isinstance(example, TensorSpec) and not is_array(accepted(example)):
            return example
        with inference.blaming(f"Input {name!r}"):
            spec = (
                example if isinstance(example, TensorSpec) else inference.spec_of(as_data(example))
            )
        return graph.input(name, spec.shape, spec.dtype)

    for name, example in bound.arguments.items():
        leaves, structure = trees.flatten(example, lambda x: isinstance(x, TensorSpec))
        bound.arguments[name] = trees.unflatten(
            structure, map(symbol, _paths(name, structure), leaves)
        )
    if not graph.inputs:
        raise InputError("model needs at least one example that is an array or a TensorSpec.")
    result = function(*bound.args)
    outputs, structure = _as_outputs(graph, result), trees.flatten(result)[1]
    is_named = structure is not None and structure[1] is not None
    names = _paths("", structure) if is_named else (f"output_{i}" for i in range(len(outputs)))
    for name, y in zip(names, outputs, strict=True):
        if name in graph.inputs and graph.inputs[name] is not y:
            raise InputError(f"{name!r} names an input and an output: a model needs two names.")
        graph.output(name, y)
    return graph


def _paths(root: str, structure: trees.Structure) -> Iterator[str]:
    """A name for each leaf, such as `weights.hidden` or `layers.0`."""
    if structure is None:
        yield root
        return
    kind, keys, children = structure
    labels: Iterable[Any] = keys or vars(kind).get("_fields") or range(len(children))
    for key, child in zip(labels, children, strict=True):
        yield from _paths(f"{root}.{key}" if root else str(key), child)


class FunctionOperator(Operator):
    """What `Function.operator` gives. In a graph it is replaced at once by the function's nodes."""

    #: It may draw. So each `compute` has a draw, which the `grad_compute` after it reads again.
    latest_draw: np.uint64 | None = None

    def __init__(self, function: Callable[..., Any], **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.function = function
        self._inferred = BoundedCache[tuple[TensorSpec, ...], list[TensorSpec]](64)

    @property
    def _operator_kind(self) -> str:
        name: str = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "Function"

    @property
    def _index_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        specs, _ = chains.input_specs(self)
        return tuple(index for index, spec in enumerate(specs) if not is_float(spec.dtype))

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        if (specs := self._inferred.get(inputs)) is None:
            graph = Graph()
            outputs = self._outputs(graph, [*map(graph.placeholder, inputs)])
            specs = self._inferred.put(inputs, [y.spec for y in outputs])
        return specs

    def forward(self, *inputs: Array) -> list[Array]:
        return [*map(np.asarray, trees.flatten(self.function(*map(np.array, inputs)))[0])]

    def _type_numbers(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """A Python float takes the dtype of the floating inputs, as it would in the function."""
        dtypes = [x.dtype for x in inputs if hasattr(x, "dtype") and is_float(x.dtype)]
        return [np.array(x, promoted(*dtypes, x)) if type(x) is float else x for x in inputs]

    def next_draw(self) -> np.uint64:
        self.latest_draw = np.uint64(secrets.randbits(64))
        return self.latest_draw

    def export_proto(self) -> NoReturn:
        raise ModelError("A function is many nodes, and not one: save its model() instead.")

    def _outputs(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        try:
            inspect.signature(self.function).bind(*inputs)
        except TypeError as error:
            raise InputError(f"takes the function's arguments as its inputs: {error}.") from None
        if not inputs:
            raise InputError("takes at least one input.")
        return _as_outputs(graph, self.function(*inputs))

    def _add_to(self, graph: Graph, inputs: Sequence[Symbol], name: str | None) -> Sequence[Symbol]:
        def outputs() -> list[Symbol]:
            with inference.blaming(self):
                inference.check_input_type(self, [x.spec for x in inputs])
                results = self._outputs(graph, inputs)
            return [y.astype(self.output_type or y.dtype) for y in results]

        if self.computation_delegate is None and label_of(self) is None:
            return outputs()
        # A name or a delegate needs a node. The compiler opens it again, unless it is watched.
        (body,), captured = carve(graph, [outputs])
        whole = body.giving(body.answers())
        node = DeferredOperator(
            whole.applied,
            whole,
            self._operator_kind,
            operator_label=label_of(self),
            computation_delegate=self.computation_delegate,
        )
        return graph.add(node, captured, name)[: len(body.outputs)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inferred": BoundedCache(64)}
