"""The gradient of a scan, which is backpropagation through time.

A forward scan saves the carry that each iteration began with, and the results of its matrix
products. Of a carry that is only read a few rows at a time, it saves those rows. A reverse scan
then applies the gradient of the body, and recomputes whatever else that needs. Both are ordinary
scans, so any order of derivative works, and the cost is linear in the length. `graph/iterations.py`
moves the sums for the weights' gradients out of the reverse scan.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from serrano_py.core.dtypes import INT64, is_float, widened
from serrano_py.core.operator import Gradients
from serrano_py.core.sizes import nominal
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.autodiff import gradient_sum, weighted_gradients
from serrano_py.graph.bodies import Body
from serrano_py.graph.graph import Graph
from serrano_py.graph.iterations import Iterations
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.traversal import ancestors, floats_following
from serrano_py.graph.usage import Usage, is_stored
from serrano_py.operators.composite import widen
from serrano_py.operators.creation import ShapeOperator, ZerosLikeOperator, is_zeros
from serrano_py.operators.indexing import GatherNDOperator, GatherOperator
from serrano_py.operators.layers import FullyConnectedOperator
from serrano_py.operators.linear import GemmOperator, MatMulOperator
from serrano_py.operators.scattering import ScatterNDOperator
from serrano_py.operators.updates import PutOperator, UpdateSliceOperator
from serrano_py.operators.views import ViewOperator

if TYPE_CHECKING:
    from serrano_py.graph.scans import ScanOperator

#: The forward scan saves the results of these. The reverse scan recomputes everything else.
_COSTLY = (MatMulOperator, GemmOperator, FullyConnectedOperator)
#: These pick or replace elements of their first input, whose values decide no shape and no error.
_INDEXING = (
    ViewOperator,
    GatherOperator,
    GatherNDOperator,
    PutOperator,
    UpdateSliceOperator,
    ScatterNDOperator,
)
#: A part of a carry is small if so many of it fit in the whole.
_SMALL_PART = 16


def scan_gradients(
    op: ScanOperator,
    inputs: Sequence[Symbol],
    outputs: Sequence[Symbol],
    upstream: Sequence[Symbol],
) -> Gradients:
    body = op.body.copy()
    carry, rows, captured = op.split(body.inputs)
    #: The outer value for each input of the body: the initial value of a carry, the whole stack of
    #: a scanned row, or the captured value itself.
    outer = dict(zip(body.inputs, inputs, strict=True))
    stacks = dict(zip(body.outputs[op.carried :], outputs[op.carried :], strict=True))
    answers = {y: stacks[y] for y in body.answers() if y in stacks}
    outer |= answers
    given = [*rows, *answers]

    # The gradient of one iteration is added to the body's own graph. Both scans are then cut out of
    # that graph.
    active = _active(body, op.carried, op._inactive)
    like = [*carry, *body.outputs[op.carried :]]
    unread = {i for i in range(op.carried, len(like)) if is_zeros(upstream[i])}
    seeds = {
        i: body.graph.placeholder(x.spec)
        for i, x in enumerate(like)
        if x in active and i not in unread
    }
    if not seeds:
        return [None] * len(inputs)
    outer |= {g: upstream[index] for index, g in seeds.items()}
    #: A value whose shape varies between iterations is stacked with padding, and so is its
    #: gradient. This gives the stack of its true shapes.
    shapes = {x: outputs[i + 1] for i in op.ragged for x in (like[i], seeds.get(i, like[i]))}
    grads = _of_one_iteration(body, seeds, active, [x for x in captured if is_stored(outer[x])])
    iterations = Iterations(
        body.graph, [*carry, *given, *seeds.values()], captured, seeds.values(), shapes
    )

    #: The carry of the reverse scan: each value, with its value for the next iteration.
    carried = {g: grads[carry[index]] for index, g in seeds.items() if index < op.carried}
    returned = dict(zip([x for x in carry if x in active], carried, strict=True))
    sums = {x: iterations.sum_of(grads[x]) for x in captured if x in active}
    for x, total in sums.items():
        if total.per_iteration is not None:
            term = widen(total.per_iteration)
            returned[x] = so_far = body.graph.placeholder(term.spec)
            outer[so_far] = ZerosLikeOperator(widened(x.dtype))(outer[x])
            carried[so_far] = gradient_sum(so_far, term)
    factors = [factor for total in sums.values() for factor in total.factors]
    stacked = list(dict.fromkeys([*(grads[x] for x in rows if x in active), *factors]))

    products = [each.outputs[0] for each in body.operations if isinstance(each.operator, _COSTLY)]
    kept = [*carry, *filter(iterations.is_worth_stacking, products)]
    results = [*carried.values(), *stacked]
    stand_ins, parts = _read_in_parts(body, carry, kept, results, iterations)
    kept = [x for x in _read_among([*kept, *parts], results) if x not in stand_ins]
    forward = dict(zip(carry, body.outputs, strict=False))
    scan = functools.partial(_scan, type(op), shapes)
    _, history = scan(op.reverse, forward, given, captured, kept, outer, last=False)

    scanned = [*given, *kept, *(g for index, g in seeds.items() if index >= op.carried)]
    last, stacks = scan(
        not op.reverse, carried, scanned, [*captured, *stand_ins], stacked, outer | history
    )

    found = {x: last[g] for x, g in returned.items()}
    found |= {x: stacks[grads[x]] for x in rows if x in active}
    for x, total in sums.items():
        for term in iterations.after_the_loop(total, stacks, outer):
            found[x] = gradient_sum(found[x], term) if x in found else term
    return [found.get(x) for x in body.inputs]


def _active(body: Body, carried: int, inactive: Collection[int]) -> set[Symbol]:
    """The floats that depend, in some iteration, on an input whose gradient is asked for.

    Activity flows round the loop through the carry, so this iterates to a fixed point.
    """
    active: set[Symbol] = set()
    fresh = {
        x for index, x in enumerate(body.inputs) if index not in inactive and is_float(x.dtype)
    }
    while fresh:
        active = floats_following(body.operations, active | fresh)
        pairs = zip(body.inputs[:carried], body.outputs, strict=False)
        fresh = {before for before, after in pairs if after in active} - active
    return active


def _of_one_iteration(
    body: Body, seeds: dict[int, Symbol], active: set[Symbol], weights: Sequence[Symbol]
) -> dict[Symbol, Symbol]:
    """The gradient of each active input, given the `seeds` for the outputs, by their indices."""
    wrt = [x for x in body.inputs if x in active]
    for x in weights:
        x.role = Role.PARAMETER  # the rules then use a weight in its packed form
    pairs = [(body.outputs[index], g) for index, g in seeds.items()]
    grads = weighted_gradients(pairs, wrt, Usage.UNKNOWN)
    return dict(zip(wrt, grads, strict=True))


def _read_in_parts(
    body: Body, carry: Sequence[Symbol], kept: Sequence[Symbol], results: Sequence[Symbol],
    iterations: Iterations,
) -> tuple[dict[Symbol, None], list[Symbol]]:  # fmt: skip
    """The carried values that need not be saved whole, and the parts to save in their place.

    Apart from those parts, `results` read only the shape of such a value, so its initial value can
    stand in for it. If a value is saved whole, its parts are recomputed. That may read all of
    another carried value, so this iterates to a fixed point.
    """
    while True:
        parts = [*filter(iterations.is_worth_stacking, _small_parts(body, carry))]
        read = _read_for_elements(results, {*kept, *parts})
        if read.isdisjoint(carry):
            return dict.fromkeys(carry), parts
        carry = [x for x in carry if x not in read]


def _small_parts(body: Body, wholes: Sequence[Symbol]) -> list[Symbol]:
    """The rows and elements that `body` reads from these values, and from updates of them."""
    sizes, parts = {x: nominal(x.spec.size) for x in wholes}, []
    for each in body.operations:
        if isinstance(each.operator, _INDEXING) and (x := each.inputs[0]) in sizes:
            (y,) = each.outputs
            if nominal(y.spec.size) * _SMALL_PART <= sizes[x]:
                parts.append(y)
            else:
                sizes[y] = sizes[x]
    return parts


def _read_for_elements(results: Sequence[Symbol], given: set[Symbol]) -> set[Symbol]:
    """The values whose elements are read in computing `results` from the `given` values."""
    read = set(results)
    for each in reversed(ancestors(results, given)):
        is_unread = isinstance(each.operator, _INDEXING) and each.outputs[0] not in read
        is_measured = is_unread or isinstance(each.operator, ShapeOperator)
        read.update(each.inputs[1:] if is_measured else each.inputs)
    return read


def _read_among(given: Sequence[Symbol], results: Sequence[Symbol]) -> list[Symbol]:
    read = {*results, *(x for each in ancestors(results, set(given)) for x in each.inputs)}
    return [x for x in given if x in read]


def _scan(
    kind: type[ScanOperator],
    shapes: Mapping[Symbol, Symbol],
    reverse: bool,
    carried: dict[Symbol, Symbol],
    scanned: Sequence[Symbol],
    captured: Sequence[Symbol],
    stacked: Sequence[Symbol],
    outer: dict[Symbol, Symbol],
    last: bool = True,
) -> tuple[dict[Symbol, Symbol], dict[Symbol, Symbol]]:
    """Scan a part of a body's graph. Returns the final carry (if `last`) and the stacks."""
    formals, results = [*carried, *scanned, *captured], [*carried.values(), *stacked]
    wanted = range(0 if last else len(carried), len(results))
    if not wanted:
        return {}, {}
    body, sources = Body.between(formals, results), [outer[x] for x in formals]
    end = len(carried) + len(scanned)
    padded = {slot: shapes[x] for slot, x in enumerate(formals) if x in shapes}
    if padded:
        body, sources[end:end] = _cropping(body, [*padded], end), padded.values()
    whole = kind(body, len(carried), len(scanned) + len(padded), reverse)
    op, inputs, outputs = whole.pruned(wanted)
    arguments = [sources[index] for index in inputs]
    values = dict(zip(outputs, arguments[0].record(op, arguments), strict=True))
    return (
        {x: values[index] for index, x in enumerate(carried) if last},
        {y: values[index] for index, y in enumerate(stacked, len(carried))},
    )


def _cropping(body: Body, slots: Sequence[int], start: int) -> Body:
    """`body`, for inputs that arrive padded at these `slots`.

    Their true shapes are new inputs, inserted at `start`, and each is cropped to its shape first.
    """
    graph = Graph()
    graph.strict_axes = body.graph.strict_axes
    formals = [graph.placeholder(x.spec) for x in body.inputs]
    shapes = [graph.placeholder(TensorSpec([formals[slot].ndim], INT64)) for slot in slots]
    arguments = list(formals)
    for slot, shape in zip(slots, shapes, strict=True):
        dims = enumerate(formals[slot].spec.dims)
        ends = (dim if isinstance(dim, int) else shape[axis] for axis, dim in dims)
        arguments[slot] = formals[slot][*map(slice, ends)]
    return Body(graph, [*formals[:start], *shapes, *formals[start:]], body.inline(graph, arguments))
