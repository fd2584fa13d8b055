"""A loop as one step, whose launches the walker repeats without coming back to Python.

The body reads and writes buffers that are fixed (`bodies.py`), and updates the carry in place
where it can (`in_place.py`). Between iterations one kernel, the *head*, copies what else the last
iteration made to where it belongs, fetches the next slices, and says when the loop is over. The
step's launches are, in order:

    the loop-invariant launches of the body, which are hoisted out of it
    the head
    the rest of the body, whose last launch goes back to the head
    the end, which does nothing, and which the head goes to when the loop is over
    a copy of each carry that has ended in its spare buffer (`double_buffering.py`)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from serrano_py.compiler.bodies import NotNativeError, draws_for, lower_body, moves_for, trace_body
from serrano_py.compiler.double_buffering import DoubleBuffers, is_large
from serrano_py.core.dtypes import INT64
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import Dim, smaller
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.loops import LoopOperator
from serrano_py.graph.scans import ScanOperator
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.constants import Literal
from serrano_py.plan.steps import Buffer, KernelLaunch, Launch, LoopHead, Step, View

if TYPE_CHECKING:
    from serrano_py.compiler.lowering import Lowering

#: The iterations that a loop is taken to have if data decides them: too many to run unstoppably.
_MANY = 1 << 20


def iterations_of(op: ControlFlow, inputs: Sequence[View]) -> Dim:
    """How often a body is expected to run, as far as sizes tell."""
    if isinstance(op, ScanOperator):
        return inputs[op.carried].dims[0]
    return _most_iterations(inputs[0]) if isinstance(op, LoopOperator) else 1


def _most_iterations(limit: View) -> int:
    expr = limit.buffer.expr
    if isinstance(expr, Literal) and expr.spec.size == 1:
        return min(max(int(expr.array.item()), 1), _MANY)
    return _MANY


def lower_loop(
    step: Lowering,
    op: ScanOperator | LoopOperator,
    symbols: Sequence[Symbol],
    made: Sequence[Symbol],
    is_shown: bool,
) -> None:
    """The node reads the `symbols`. If this raises `NotNativeError`, it has added nothing."""
    outputs = [step.view(y) for y in made]
    if isinstance(op, ScanOperator):
        first, formals = 0, op.carried + op.scanned
    elif len(outputs) > op.carried:
        raise NotNativeError("it stacks as many rows as data decides")
    else:
        first, formals = 2, 2 + op.carried  # after the iteration's number and the condition
    inputs = [step.view(x) for x in symbols]
    initial, scanned = inputs[first : first + op.carried], inputs[first + op.carried : formals]
    specs = [TensorSpec((), x.dtype) for x in op.body.inputs[:first]]
    specs += [TensorSpec(x.dims, x.dtype) for x in initial]
    specs += [TensorSpec(x.dims[1:], x.dtype) for x in scanned]
    stored = specs[first : first + op.carried]
    stored += [TensorSpec(y.dims[1:], y.dtype) for y in outputs[op.carried :]]
    trace = trace_body(step.trace, op.body, specs, symbols[formals:], stored, loop=(op, symbols))

    # A carried value lives in the node's own output, which therefore ends with the last of them.
    carried = [
        step.starting_as(y, symbols[index], [*symbols[:index], *symbols[index + 1 :]])
        for index, y in enumerate(made[: op.carried], first)
    ]
    inputs = [step.view(x) for x in symbols]  # some may have been moved out of the carry's way
    scanned = inputs[first + op.carried : formals]
    slices = [step.allocate(x.dims[1:], x.dtype) for x in scanned]
    begun, outer_draws = step.zeros((), INT64), draws_for(op, step)
    draws = outer_draws and step.allocate(outer_draws.dims, outer_draws.dtype)
    if isinstance(op, LoopOperator):
        condition = step.copy(inputs[1].laid_out(inputs[1].layout._replace(dims=(), strides=())))
        carried = [condition, *carried]
        own = [step.allocate((), INT64), *carried]
    else:
        own = [*carried, *slices]
    overwritten = {view.buffer for view in (*own, draws) if view}
    # The head stacks a carry's history before each iteration, so the body may overwrite it.
    before = dict(zip(op.body.inputs[: op.carried], carried, strict=False))
    stacks = [*zip(op.body.outputs[len(carried) :], outputs[op.carried :], strict=True)]
    history = [(before[y], stack) for y, stack in stacks if y in before]
    stacks = [(y, stack) for y, stack in stacks if y not in before]
    body = op.body.only(range(len(carried))).giving([y for y, _ in stacks])
    try:
        arguments, donated = [*own, *inputs[formals:]], {x.buffer for x in carried}
        inner, results = lower_body(step, trace, body, arguments, draws, donated, carried)
        doubles = DoubleBuffers(inner, results, carried)
        moves, rows = _hand_on(inner, results, [*map(doubles.other, carried)], overwritten)
        inner.close_copies()
    finally:
        trace.dismantle()

    if isinstance(op, LoopOperator):
        head = LoopHead(begun, step.dense(inputs[0]), moves, number=own[0], condition=condition)
    else:
        head = LoopHead(
            begun,
            scanned[0].dims[0],
            carried=moves,
            stacked=[(row, stack) for row, (_, stack) in zip(rows, stacks, strict=True)],
            saved=[(x, doubles.other(x), stack) for x, stack in history],
            sliced=[*zip(map(step.dense, scanned), slices, strict=True)],
            reverse=op.reverse,
        )
    overwritten.update(buffer for each in inner.steps for buffer in each.overwrites)
    overwritten.update(spare.buffer for spare in doubles.spares.values())
    if outer_draws and draws and any(draws.buffer in each.buffers for each in inner.steps):
        head = head._replace(draws=(outer_draws, draws), is_map=op.is_map)
    repeated = _hoist_invariants(step, head, inner.steps, overwritten)
    end = _repeat(step, head._replace(is_odd=doubles.alternate(step, repeated)), repeated)
    end.body, end.is_conditional = inner.steps if is_shown else (), isinstance(op, LoopOperator)
    for launch in doubles.last_copies:
        step.launch(launch)


def _hand_on(
    inner: Lowering, results: Sequence[View], carried: Sequence[View], overwritten: set[Buffer]
) -> tuple[list[tuple[View, View]], list[View]]:
    """The carry that the head has to move, and the rows that it has to stack, all dense.

    Most of a carry has been computed in its place. What is large and has not is copied by the
    body's last launches, which threads can share.
    """
    pairs = moves_for(inner, results, carried, overwritten)
    large = {carry.buffer for _, carry in pairs if is_large(carry.size)}
    rows = [inner.copy(y) if y.buffer in large else inner.dense(y) for y in results[len(carried) :]]
    moves = []
    for y, carry in pairs:
        if carry.buffer in large:
            inner.copy(y, carry.laid_out(Layout.dense(y.dims)))
        else:
            moves.append((inner.dense(y), carry))
    return moves, rows


def _hoist_invariants(
    step: Lowering, head: LoopHead, body: Sequence[Step], changing: set[Buffer]
) -> list[Launch]:
    """Add the launches that every iteration would do alike. Returns the others.

    With no iteration, nothing may run that could fail. So a hoisted launch has tiles only if sizes
    say that there is one, which rules out a while loop. Packing cannot fail.
    """
    repeated: list[Launch] = []
    for each in body:
        step.adopt(each.writes)
        is_plain = all(isinstance(x, KernelLaunch) and x.closes is None for x in each.launches)
        can_hoist = is_plain and not isinstance(head.limit, View)
        is_invariant = can_hoist and changing.isdisjoint(each.buffers)
        for launch in each.launches:
            if isinstance(launch, KernelLaunch) and is_invariant:
                launch.run_only_if(smaller(cast("Dim", head.limit), 1))
                step.launch(launch)
            elif getattr(launch, "is_packing", False) and changing.isdisjoint(launch.buffers):
                step.launch(launch)
            else:
                repeated.append(launch)
                changing.update(each.writes)  # which the step's later launches may read
    return repeated


def _repeat(step: Lowering, head: LoopHead, body: Sequence[Launch]) -> KernelLaunch:
    """Add the head, the `body` and the end, which is returned. The end bears the cost of all."""
    assert step.backend.control is not None
    step.launch(first := step.backend.control.loop_head(head, body))
    iterations: Dim = _most_iterations(head.limit) if isinstance(head.limit, View) else head.limit
    cost = iterations * sum((launch.cost for launch in body), first.cost)
    for launch in body:
        launch.effort = launch.cost if launch.effort is None else launch.effort
        launch.cost = 0
        if isinstance(launch, KernelLaunch) and (shared := launch.shared):
            # A while loop may never end, and other runs wait for the end of a batch.
            is_endless = isinstance(head.limit, View)
            launch.shared = None if is_endless else shared._replace(cost=iterations * shared.cost)
            if is_endless:
                step.missed("batching", "the product is in a while loop")
        step.launch(launch)
    step.launch(end := KernelLaunch(first.words, tiles=0, scratch=0, cost=cost, closes=first))
    return end
