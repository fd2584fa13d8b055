"""Reverse-mode differentiation, which adds ordinary nodes to the graph.

The backward pass visits the nodes between the targets and the objective in reverse order. Each
operator's `gradient` rule gives its vector-Jacobian product, as symbols. What all rules have in
common is done here: pruning what is not needed, accumulating the gradients of a value that is read
twice, and undoing broadcasting.

A value is *active* if it is a float that depends on one of the targets. Only active values receive
gradients.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from serrano_py.core import inference, settings
from serrano_py.core.assumptions import all_fit, show
from serrano_py.core.dtypes import Array, is_float, read_only, widened
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols, follows_call
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.bodies import Body
from serrano_py.graph.coupling import with_coupling
from serrano_py.graph.graph import Graph, graph_of
from serrano_py.graph.operation import Operation
from serrano_py.graph.poles import Poles
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors, floats_following
from serrano_py.graph.usage import Usage, usage_of_inputs, used_operands
from serrano_py.operators.arithmetic import AddOperator
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import ShapeOperator, ones_like, zeros_like
from serrano_py.operators.reductions import SumToOperator
from serrano_py.operators.views import IdentityOperator


def gradients(objective: Symbol, wrt: Symbol | Iterable[Symbol]) -> list[Symbol]:
    """The gradient of `objective`, summed over its elements, for each symbol in `wrt`.

    The results are symbols of the same graph, so they can be differentiated again.
    """
    targets = [wrt] if isinstance(wrt, Symbol) else list(wrt)
    graph_of([objective, *targets])
    return weighted_gradients([(objective, ones_like(objective))], targets)


def weighted_gradients(
    seeds: Sequence[tuple[Symbol, Symbol]], wrt: Sequence[Symbol], usage: Usage = Usage.WHOLE
) -> list[Symbol]:
    """The gradients for `wrt`, given pairs of a value and the gradient that arrives at it."""
    for x in wrt:
        if not is_float(x.dtype):
            raise InputError(f"There is no gradient for {x.name!r}, which is {x.dtype}.")
    found = _backpropagate(seeds, wrt, usage)
    return [zeros_like(x) if g is None else g for x, g in zip(wrt, found, strict=True)]


def as_upstream(g: Symbol, y: Symbol) -> Symbol:
    """`g`, which a caller has given as the gradient of `y`, with a check that the shapes match."""
    return UpstreamOperator(operator_label=y.name)(g, y) if is_float(y.dtype) else g


class GradientSumOperator(AddOperator):
    """a + b, for two terms of a gradient, where the compiler need not add a sparse one's zeros.

    That can change the sign of a zero. As a class of its own it is never merged with a sum that
    the user wrote, and a saved file keeps it.
    """

    @property
    def _operator_kind(self) -> str:
        return "Add"


gradient_sum = GradientSumOperator()


def _backpropagate(
    seeds: Sequence[tuple[Symbol, Symbol]], wrt: Sequence[Symbol], usage: Usage
) -> list[Symbol | None]:
    """One backward pass. Returns the gradient for each of `wrt`, or None where none arrives."""
    since = min((0 if x.operation is None else x.operation.position for x in wrt), default=0)
    operations = ancestors([y for y, _ in seeds], since=since)
    active = floats_following(operations, wrt)
    path = [each for each in operations if not active.isdisjoint(each.inputs)]

    totals: dict[Symbol, Symbol] = {}
    poles = Poles(path, active, _unbroadcast)
    usages: defaultdict[Symbol, Usage] = defaultdict(lambda: Usage.UNKNOWN)

    def receive(x: Symbol, g: Symbol | None, usage: Usage) -> None:
        if g is not None and x in active:
            g = _unbroadcast(g, x)
            totals[x] = gradient_sum(totals[x], g) if x in totals else g
            usages[x] = max(usages[x], usage)

    def unbroadcast_rule(operation: Operation, upstream: list[Symbol]) -> Gradients:
        op, inputs, outputs = operation.operator, operation.inputs, operation.outputs
        grads = _node_gradients(
            operation.name, Usage.UNKNOWN, active, op, inputs, outputs, upstream
        )
        pairs = zip(inputs, grads, strict=True)
        return [_unbroadcast(g, x) if g is not None and x in active else None for x, g in pairs]

    exits = [] if usage is Usage.WHOLE else [y for y, _ in seeds]
    for y, g in seeds:
        if not poles.takes_seed(y, g):
            receive(y, g, usage)
    for operation in reversed(path):
        if any(y in totals for y in operation.outputs):
            upstream = [totals[y] if y in totals else zeros_like(y) for y in operation.outputs]
            read = [usages[y] for y in operation.outputs if y in active]
            with _named_after(operation):
                rule = functools.partial(_node_gradients, operation.name, min(read), active)
                node = with_coupling(operation, path, totals, exits, active, unbroadcast_rule)
                grads = poles.step_back(node, upstream, min(read), rule)
                needs = usage_of_inputs(operation, read)
                for x, g_x, need in zip(operation.inputs, grads, needs, strict=True):
                    receive(x, g_x, need)
    return [poles.result(x, totals.get(x)) for x in wrt]


@contextlib.contextmanager
def _named_after(operation: Operation) -> Iterator[None]:
    """Prefix the names of new nodes with that of the node which they differentiate.

    A profile, or the report of a NaN, can then say whose gradient a node belongs to.
    """
    graph, outer = operation.graph, operation.graph.name_prefix
    graph.name_prefix = outer or f"{operation.name}.grad/"
    try:
        yield
    finally:
        graph.name_prefix = outer


def _unbroadcast(g: Symbol, x: Symbol) -> Symbol:
    """Undo broadcasting and promotion: sum `g` to the shape of `x`, and cast it to its type."""
    dims = x.spec.dims
    certain = x.graph.strict_axes or all(isinstance(dim, int) for dim in dims)
    if g.spec.dims != dims or not certain:
        g = SumToOperator(ShapeOperator()(x))(g)  # whatever rank a plan finds x to have
    return g.astype(x.dtype)


def _node_gradients(
    name: str,
    usage: Usage,
    active: set[Symbol],
    op: Operator,
    inputs: Sequence[Symbol],
    outputs: Sequence[Symbol],
    upstream: Sequence[Symbol],
) -> Gradients:
    """The gradients of a node's inputs.

    Usually the operator's rule adds its nodes at once. The gradient becomes a single node instead
    if it is a user's `backward` on arrays, if a delegate watches the operator, or if the operator
    depends on whether the call trains.
    """
    if op._holds_graphs:  # a path in its bodies that is not asked for may have no gradient
        op = settings.replace(op, _inactive={i for i, x in enumerate(inputs) if x not in active})
    by_arrays = not settings.is_ours(op.backward)
    if not by_arrays and op.computation_delegate is None and not follows_call(op):
        return _by_rule(op, [*inputs], [*outputs], [*upstream], usage)
    kind: type[GradientOperator] = RuleOperator
    if by_arrays:
        kind = AwaitedBackwardOperator if inference.is_async(op.backward) else BackwardOperator
    whole = kind(op, len(inputs), computation_delegate=op.computation_delegate)
    grads = iter(inputs[0].graph.add(whole, [*inputs, *outputs, *upstream], f"{name}.grad"))
    return [next(grads) if is_float(x.dtype) else None for x in inputs]


def _by_rule(
    op: Operator, inputs: list[Symbol], outputs: list[Symbol], upstream: list[Symbol], usage: Usage
) -> Gradients:
    """Apply the `gradient` rule of `op`, or differentiate its parts if it has none."""
    graph = inputs[0].graph
    if op.output_type is not None and settings.is_builtin(op):
        op = settings.replace(op, _output_type=None, computation_delegate=None)
        drawn, outputs = outputs, list(graph.add(op, inputs))
        if op._is_random:  # in another runtime the new node would draw other numbers
            outputs = [y.astype(again.dtype) for y, again in zip(drawn, outputs, strict=True)]
        if not any(is_float(y.dtype) for y in outputs):
            return [None] * len(inputs)
        upstream = [g.astype(y.dtype) for g, y in zip(upstream, outputs, strict=True)]
    op, data = settings.with_fed_symbols(op, inputs)
    if not any(is_float(x.dtype) for x in data):
        raise ModelError(f"{inference.title(op)} has no gradient for its settings.")
    if isinstance(op, Composite) and type(op).gradient is Operator.gradient:
        # Differentiate for private copies of the inputs, so that the inner pass follows only the
        # paths through this node.
        own = [IdentityOperator()(x) for x in data]
        seeds = list(zip(op.expand(graph, own), upstream, strict=True))
        grads: Gradients = _backpropagate(seeds, own, usage)
    else:
        grads = op.gradient(used_operands(op, data, upstream[0], usage), outputs, upstream)
    with inference.blaming(op):
        _check_count(grads, len(data), "gradient")
    return [
        *(None if g is None else graph.lift(g) for g in grads),
        *[None] * (len(inputs) - len(data)),
    ]


def _check_count(grads: Any, count: int, method: str) -> None:
    if not isinstance(grads, list | tuple) or len(grads) != count:
        raise InputError(f"{method} must return a list of {count}: a gradient or None per input.")


class UpstreamOperator(Composite):
    """Passes on a caller's gradient `g`, after checking that it has the shape of `y`."""

    def compose(self, g: Symbol, y: Symbol) -> list[Symbol]:
        if not all_fit(g.spec.dims, y.spec.dims):
            raise InputError(f"the gradient must be {show(y.spec.dims)}, not {show(g.spec.dims)}.")
        return [g]


class GradientOperator(Operator):
    """The whole gradient of one node as one node.

    It reads the node's `count` inputs, its outputs and their gradients, and gives a gradient for
    each floating input.
    """

    def __init__(self, primal: Operator, count: int, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.primal, self.count, self._is_random = primal, count, primal._is_random

    @property
    def _operator_kind(self) -> str:
        return f"{self.primal._operator_kind}Gradient"

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        return [x for x in inputs[: self.count] if is_float(x.dtype)]

    def names_of_results(self, inputs: Sequence[Symbol]) -> list[str]:
        return [x.name for x in inputs[: self.count] if is_float(x.dtype)]

    def split(self, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        middle = (self.count + len(values)) // 2
        return list(values[: self.count]), list(values[self.count : middle]), list(values[middle:])


class RuleOperator(GradientOperator, Composite):
    """A `gradient` rule that stays one node until a plan is made.

    The operator's delegate is then notified once for the whole gradient, and the rule is applied
    when it is known whether the call trains.
    """

    def _for_call(self, training: bool) -> Operator:
        primal = self.primal._for_call(training)
        return self if primal is self.primal else settings.replace(self, primal=primal)

    def compose(self, *values: Symbol) -> list[Symbol]:
        # The rule runs in a scratch graph. It may walk back over the nodes that it adds, and a
        # trace would have merged and rewritten those.
        return Body.of(self._rule, values).inline(values[0].graph, values)

    def _rule(self, graph: Graph, *values: Symbol) -> list[Symbol]:
        inputs, outputs, upstream = self.split(values)
        grads = _by_rule(self.primal, inputs, outputs, upstream, Usage.UNKNOWN)
        return [
            zeros_like(x) if g is None else _unbroadcast(g, x)
            for x, g in zip(inputs, grads, strict=True)
            if is_float(x.dtype)
        ]


class BackwardOperator(GradientOperator):
    """A user's `backward` method."""

    _has_effects = True

    def forward(self, *values: Array) -> list[Array]:
        inputs, outputs, upstream = self.split([read_only(value) for value in values])
        return self._conformed(self.primal.backward(inputs, outputs, upstream), inputs)

    def _conformed(self, grads: Any, inputs: list[Array]) -> list[Array]:
        _check_count(grads, len(inputs), "backward")
        pairs = [(x, g) for x, g in zip(inputs, grads, strict=True) if is_float(x.dtype)]
        results = [np.zeros_like(x) if g is None else _summed_to(g, x.shape) for x, g in pairs]
        return inference.conform(
            results, [inference.spec_of(x) for x, _ in pairs], "backward", True
        )

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        raise ModelError(
            f"{inference.title(self.primal)} has no second derivative: its backward method works"
            " on arrays. Define gradient, on symbols, instead."
        )


class AwaitedBackwardOperator(BackwardOperator):
    """A user's `backward` method that is an `async def`."""

    async def forward(self, *values: Array) -> list[Array]:  # type: ignore[override]
        inputs, outputs, upstream = self.split(values)
        grads = await self.primal.backward(inputs, outputs, upstream)
        with inference.blaming(self):
            return self._conformed(grads, inputs)


def _summed_to(g: Any, shape: tuple[int, ...]) -> Array:
    array: Array = np.asarray(g)
    extra = array.ndim - len(shape)
    if extra < 0 or array.shape == shape:
        return array
    array = array.sum(tuple(range(extra)), widened(array.dtype))
    return np.asarray(array.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True))
