"""Running a body on a batch: each node in the first of four ways that suits it.

1. A node that reads no batched value, and draws nothing, is added as it is.
2. A node with a batching rule follows that. Branches and loops have theirs here.
3. A composite is replaced by its parts.
4. Anything else becomes a scan over the rows, which is right for every operator.

A value whose shape may differ between rows cannot be stacked, although what follows from it may be,
as with the sum of a row's positive elements. The scan then takes in the body around it.

A branch or a loop on a batched condition becomes such a scan too. Computing both sides and
selecting would be faster, but could raise or hang in a row that never takes that side. The scan is
marked as a map, so that a draw with a traced seed does not take its rows for iterations.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Collection, Iterable, Sequence

from serrano_py.core import settings, sizes
from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, follows_call, label_of
from serrano_py.graph import loops, scans
from serrano_py.graph.bodies import Body
from serrano_py.graph.control import IfOperator, all_operations, choose, is_watched
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.vectorizing import indexing, rules  # noqa: F401  (they fill `RULES`)
from serrano_py.graph.vectorizing.nodes import RULES, Batch, Node, batches, is_batched, moved
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import Measure, RangeOperator
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.operators.random import RandomOperator


class RaggedError(Exception):
    """A value may have another shape in each row."""


def batched_body(batch: Batch, body: Body, arguments: Sequence[Symbol]) -> list[Symbol]:
    """Add the body's nodes to the graph. Any of the arguments and the results may be batched."""
    values = dict(zip(body.inputs, arguments, strict=True))
    # A loop can infer its shapes only if it takes the batch's size from its own inputs.
    batch = next((Batch(x) for row, x in values.items() if is_batched(x, row)), batch)
    read = {*body.outputs, *(x for operation in body.operations for x in operation.inputs)}

    def value(row: Symbol) -> Symbol:
        if row not in values:
            values[row] = batch.graph.constant(row.array)
        return values[row]

    for operation in body.operations:
        inputs = [*map(value, operation.inputs)]
        if not any(map(is_batched, inputs, operation.inputs)) and not _draws(operation):
            values.update(
                zip(operation.outputs, batch.graph.replay(operation, inputs), strict=True)
            )
        elif (results := _without_a_scan(batch, operation, inputs)) is not None:
            pairs = zip(operation.outputs, results, strict=True)
            values |= {row: y if y.dtype == row.dtype else y.astype(row.dtype) for row, y in pairs}
        else:
            values |= _by_scan(batch, operation, inputs, read)
    return [*map(value, body.outputs)]


def row_by_row(batch: Batch, body: Body, arguments: Sequence[Symbol]) -> list[Symbol]:
    """The body's outputs, stacked by a scan over the batched arguments."""
    mapped = [i for i, row in enumerate(body.inputs) if is_batched(arguments[i], row)]

    def step(*rows: Symbol) -> list[Symbol]:
        own = dict(zip(mapped, rows, strict=False))
        return body.inline(batch.graph, [own.get(i, x) for i, x in enumerate(arguments)])

    xs = [arguments[i] for i in mapped]
    xs = xs or [*batch.graph.apply(RangeOperator(batch.size, dtype=INT64), [])]
    return list(scans.scan(step, [], xs, label="vmap", is_map=True))


def _draws(operation: Operation) -> bool:
    """Whether the node draws numbers that each row must have its own of.

    A draw with a traced seed is a function of its inputs, like any other node.
    """
    operators = (each.operator for each in all_operations([operation]))
    return any(isinstance(op, RandomOperator) and not op.has_traced_seed for op in operators)


def _without_a_scan(
    batch: Batch, operation: Operation, inputs: Sequence[Symbol]
) -> Sequence[Symbol] | None:
    """The outputs by a rule or from the parts. None if neither applies."""
    op = operation.operator
    _, batched_settings = settings.data_and_fed(op, [*map(is_batched, inputs, operation.inputs)])
    if any(batched_settings) or is_watched(operation) or not settings.has_our_gradient(op):
        return None
    results = None
    with contextlib.suppress(RaggedError):
        # A user's subclass may have any meaning, unless all that it defines is a formula.
        if settings.is_ours(type(op)) or isinstance(op, ElementwiseOperator):
            rule = next((RULES[kind] for kind in type(op).__mro__ if kind in RULES), None)
            results = None if rule is None else rule(Node(batch, operation, inputs))
        if results is None and (parts := _parts(operation)) is not None:
            results = batched_body(batch, parts, inputs)
    return results


def _parts(operation: Operation) -> Body | None:
    """A composite's parts, if they can stand in for it in a graph.

    Those of one with a gradient rule cannot: they may be less stable, or have no gradient at all.
    Nor can parts that only a plan can choose, by the sizes or by whether the call trains.
    """
    op = operation.operator
    if not isinstance(op, Composite) or type(op).gradient is not Operator.gradient:
        return None
    if follows_call(op) or isinstance(op, RandomOperator):
        return None

    def expand(graph: Graph, *inputs: Symbol) -> list[Symbol]:
        whole, data = settings.with_fed_symbols(op, inputs)
        return whole.expand(graph, data)

    try:
        parts = Body.of(expand, operation.inputs)
    except InputError:
        return None
    return None if any(settings.holds_sizes(each.operator) for each in parts.operations) else parts


def _by_scan(
    batch: Batch, operation: Operation, inputs: Sequence[Symbol], read: Collection[Symbol]
) -> dict[Symbol, Symbol]:
    """Those of the node's outputs that are `read`, computed one row at a time."""
    wanted = [index for index, y in enumerate(operation.outputs) if y in read]
    outputs = [operation.outputs[index] for index in wanted]
    if any(y.dtype == object for y in outputs) or _variables(outputs) - _variables(
        operation.inputs
    ):
        raise RaggedError
    body = Body.of(lambda graph, *own: graph.replay(operation, own), operation.inputs)
    return dict(zip(outputs, row_by_row(batch, body.only(wanted), inputs), strict=True))


def _variables(symbols: Iterable[Symbol]) -> set[sizes.Atom]:
    """The open lengths in the shapes of `symbols`, and in their values if those are sizes."""
    dims: list[sizes.Dim] = []
    for x in symbols:
        dims += x.spec.dims
        if x.known is not None and x.known.dtype == object:
            dims += x.known.flat
    atoms = (atom for dim in dims for atom in sizes.atoms_of(dim))
    return {atom for atom in atoms if isinstance(atom, sizes.Variable)}


# Branches and loops. All iterations, and both branches, must agree on which values are batched.


def _varying_outputs(body: Body, batched: Sequence[bool]) -> list[bool]:
    """Which outputs may differ between rows, if the inputs with a true flag do."""
    varying = {x for x, flag in zip(body.inputs, batched, strict=True) if flag}
    for operation in body.operations:
        reads_values = not isinstance(operation.operator, Measure) or is_watched(operation)
        if (reads_values and not varying.isdisjoint(operation.inputs)) or _draws(operation):
            varying.update(operation.outputs)
    return [y in varying for y in body.outputs]


def _fixed_point(body: Body, batched: Sequence[bool], first: int, count: int) -> list[bool]:
    """Which of `count` carried values, from input `first` on, are batched in any iteration."""
    flags, carried = list(batched), slice(first, first + count)
    while True:
        following = [*map(operator.or_, flags[carried], _varying_outputs(body, flags))]
        if following == flags[carried]:
            return following
        flags[carried] = following


def _stacked_where(
    batch: Batch, flags: Sequence[bool], values: Sequence[Symbol], rows: Sequence[Symbol]
) -> list[Symbol]:
    """`values`, of which the first ones get a batch axis where their `flags` say so."""
    chosen = {index for index, flag in enumerate(flags) if flag}
    return [batch.stacked(x, rows[i]) if i in chosen else x for i, x in enumerate(values)]


def _swapped(values: Sequence[Symbol], rows: Sequence[Symbol]) -> list[Symbol]:
    """Exchange the batch axis and the axis of the iterations, in the values that have both."""
    return [
        moved(x, 0, 1) if is_batched(x, row) else x for x, row in zip(values, rows, strict=True)
    ]


@batches(IfOperator)
def _branch(node: Node) -> Sequence[Symbol] | None:
    """If rows disagree on the predicate, only a scan keeps each from the other branch's errors."""
    if node.batched[0]:
        return None
    (predicate, *captured), batch = node.inputs, node.batch
    each = (_varying_outputs(body, node.batched[1:]) for body in node.op.bodies)
    flags = [*map(any, zip(*each, strict=True))]

    def branch(body: Body) -> list[Symbol]:
        return _stacked_where(batch, flags, batched_body(batch, body, captured), body.outputs)

    results: Sequence[Symbol] = choose(
        predicate, *(functools.partial(branch, body) for body in node.op.bodies)
    )
    return results


@batches(scans.ScanOperator)
def _scan(node: Node) -> Sequence[Symbol] | None:
    op, batch, body, count = node.op, node.batch, node.op.body, node.op.carried
    if op.ragged:
        return None
    flags = _fixed_point(body, node.batched, 0, count)
    initial, xs, captured = op.split(_stacked_where(batch, flags, node.inputs, node.rows))

    def step(*values: Symbol) -> list[Symbol]:
        results = batched_body(batch, body, [*values, *captured])
        return _stacked_where(batch, flags, results, body.outputs)

    xs = _swapped(xs, op.split(node.rows)[1])
    ys = scans.scan(step, initial, xs, op.reverse, label_of(op), op.is_map)
    return [*ys[:count], *_swapped(ys[count:], node.outputs[count:])]


@batches(loops.LoopOperator)
def _loop(node: Node) -> Sequence[Symbol] | None:
    """One loop serves all rows only if they agree on when it ends."""
    op, batch, body, count = node.op, node.batch, node.op.body, node.op.carried
    flags = _fixed_point(body, node.batched, 1, 1 + count)  # the condition is carried too
    if node.batched[0] or flags[0]:
        return None
    limit, condition, *others = _stacked_where(batch, [False, *flags], node.inputs, node.rows)

    def step(*values: Symbol) -> list[Symbol]:
        results = batched_body(batch, body, [*values, *others[count:]])
        return _stacked_where(batch, flags, results, body.outputs)

    ys = loops.loop(limit, condition, others[:count], step, label_of(op))
    return [*ys[:count], *_swapped(ys[count:], node.outputs[count:])]
