"""A loop as one step, whose launches the walker repeats without coming back to Python.

The body is compiled like a graph of its own, under the sizes and assumptions of the plan around
it. It always reads and writes the same buffers. Between turns one kernel, the head, moves what the
last turn made to where it belongs, fetches the next slices, and says when the loop is over.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from serrano_py.compiler.fusion import fuse
from serrano_py.compiler.trace import Trace
from serrano_py.core.assumptions import is_equal
from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import InputError
from serrano_py.core.sizes import Dim, smaller
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.loops import LoopOperator
from serrano_py.graph.scans import ScanOperator
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.plan.segment import Segment
from serrano_py.plan.steps import Buffer, Home, KernelLaunch, Launch, LoopHead, Step, View

if TYPE_CHECKING:
    from serrano_py.compiler.lowering import Lowering

#: The turns that a loop is taken to have if data decides them: too many to run them unstoppably.
_MANY = 1 << 20


def iterations_of(op: ControlFlow, inputs: Sequence[View]) -> Dim:
    """How often a body is expected to run, as far as sizes tell."""
    if isinstance(op, ScanOperator):
        return inputs[op.carried].dims[0]
    return _MANY if isinstance(op, LoopOperator) else 1


def lower_loop(
    step: Lowering,
    op: ControlFlow,
    symbols: Sequence[Symbol],
    outputs: Sequence[View],
    shows_body: bool,
) -> bool:
    """False, with nothing added, if Python has to interpret the loop."""
    if step.backend.lower_loop_head is None or op._has_effects or op._is_random:
        return False
    if isinstance(op, ScanOperator):
        first, formals = 0, op.carried + op.scanned
    elif isinstance(op, LoopOperator) and len(outputs) == op.carried:
        first, formals = 2, 2 + op.carried  # after the turn's number and the condition
    else:
        return False
    inputs = [step.view(x) for x in symbols]
    if any(x.buffer.home is Home.LATE for x in (*inputs, *outputs)):
        return False
    initial, scanned = inputs[first : first + op.carried], inputs[first + op.carried : formals]
    specs = [TensorSpec((), x.dtype) for x in op.body.inputs[:first]]
    specs += [TensorSpec(x.dims, x.dtype) for x in initial]
    specs += [TensorSpec(x.dims[1:], x.dtype) for x in scanned]
    stored = [
        *specs[first : first + op.carried],
        *(TensorSpec(y.dims[1:], y.dtype) for y in outputs[op.carried :]),
    ]
    trace = _trace_body(step.trace, op, specs, symbols[formals:], stored)
    if trace is None:
        return False

    # A carried value lives in the node's own output, which therefore ends with the last of them.
    carried = [step.copy(x, y) for x, y in zip(initial, outputs, strict=False)]
    slices = [step.allocate(x.dims[1:], x.dtype) for x in scanned]
    count = step.zeros((), INT64)
    if isinstance(op, LoopOperator):
        going = step.copy(inputs[1].laid_out(inputs[1].layout._replace(dims=(), strides=())))
        own = [step.allocate((), INT64), going, *carried]
    else:
        own = [*carried, *slices]
    try:
        steps, results = _lower_body(step, trace, op, [*own, *inputs[formals:]], own)
    finally:
        trace.dismantle()
    if isinstance(op, LoopOperator):
        turn = LoopHead(count, step.dense(inputs[0]), [*zip(results, own[1:], strict=True)])
        turn = turn._replace(number=own[0], condition=going)
    else:
        turn = LoopHead(
            count,
            scanned[0].dims[0],
            carried=[*zip(results, carried, strict=False)],
            stacked=[*zip(results[op.carried :], outputs[op.carried :], strict=True)],
            sliced=[*zip(map(step.dense, scanned), slices, strict=True)],
            reverse=op.reverse,
        )
    end = _repeat(step, turn, steps, {view.buffer for view in own})
    end.body, end.is_conditional = steps if shows_body else (), isinstance(op, LoopOperator)
    return True


def _trace_body(
    outer: Trace,
    op: ScanOperator | LoopOperator,
    formals: Sequence[TensorSpec],
    captured: Sequence[Symbol],
    stored: Sequence[TensorSpec],
) -> Trace | None:
    """None unless the body's last outputs have the `stored` shapes, whatever the data."""
    body, assumptions = op.body, outer.assumptions
    outside = dict(zip(body.inputs[len(formals) :], captured, strict=True))
    known = {x: y.known for x, y in outside.items() if y.known is not None}
    fixed = {
        x: outer.constant_exprs[y]
        for x, y in outside.items()
        if x not in known and y in outer.constant_exprs and x.spec.dims == y.spec.dims
    }
    fed = dict(zip(body.inputs, formals, strict=False))
    fed |= {x: y.spec for x, y in outside.items() if x not in known and x not in fixed}
    segment = Segment(body.operations, fed, body.outputs, (), (), known, fixed=fixed)
    try:
        options = replace(outer.options, gradients={}, interprets=False)
        trace = Trace.settled(segment, options, assumptions)
    except InputError:  # which is the run's error, if it takes any turn
        return None
    results = [trace.value_of(y) for y in body.outputs[len(body.outputs) - len(stored) :]]
    if not (trace.deferred or trace.late or trace.unrounded) and all(
        y is not None and y.ndim == spec.ndim and all(map(is_equal, y.spec.dims, spec.dims))
        for y, spec in zip(results, stored, strict=True)
    ):
        return trace
    trace.dismantle()
    return None


def _lower_body(
    outer: Lowering,
    trace: Trace,
    op: ScanOperator | LoopOperator,
    arguments: Sequence[View],
    overwritten: Sequence[View],
) -> tuple[list[Step], list[View]]:
    """Its steps, and its results: dense, and in none of the buffers that the head overwrites."""
    feeds = {
        y: view.laid_out(view.layout._replace(dims=y.spec.dims))
        for x, view in zip(op.body.inputs, arguments, strict=True)
        if (y := trace.feeds.get(x)) is not None
    }
    results = [trace.values[y] for y in op.body.outputs if trace.value_of(y) is not None]
    kept = {*results, *trace.roots}
    inner = type(outer)(trace, outer.backend, feeds, is_in_loop=True)
    inner.add_nodes(
        fuse(trace, ancestors(kept, trace.constant_exprs), kept, outer.backend.supports)
    )
    taken = {view.buffer for view in overwritten}
    views = [inner.view(y) for y in results]
    views = [inner.copy(y) if y.buffer in taken else inner.dense(y) for y in views]
    inner.close_copies()
    return inner.steps, views


def _is_sure(turn: LoopHead, step: Step) -> bool:
    """Whether sizes alone say if `step` will run, and can turn it off, as they cannot a loop."""
    return not isinstance(turn.limit, View) and all(
        isinstance(x, KernelLaunch) and x.closes is None for x in step.launches
    )


def _repeat(
    step: Lowering, turn: LoopHead, body: Sequence[Step], changing: set[Buffer]
) -> KernelLaunch:
    """Add the body's launches, and then the loop's end, which is returned.

    A launch that every turn would do alike comes before the loop.
    """
    repeated: list[Launch] = []
    for each in body:
        step.adopt(each.writes)
        is_alike = changing.isdisjoint(each.buffers) and _is_sure(turn, each)
        for launch in each.launches:
            if isinstance(launch, KernelLaunch) and is_alike:
                launch.shared = None
                launch.tiles *= smaller(cast("Dim", turn.limit), 1)  # it may fail, with no turn
                step.launch(launch)
            elif getattr(launch, "is_packing", False) and changing.isdisjoint(launch.buffers):
                step.launch(launch)
            else:
                repeated.append(launch)
                changing.update(each.writes)  # which the step's later launches may read
    assert step.backend.lower_loop_head is not None
    step.launch(head := step.backend.lower_loop_head(turn, repeated))
    turns: Dim = _MANY if isinstance(turn.limit, View) else turn.limit
    cost = turns * sum((launch.cost for launch in repeated), head.cost)
    for launch in repeated:
        launch.effort = launch.cost if launch.effort is None else launch.effort
        launch.cost = 0
        if isinstance(launch, KernelLaunch):
            launch.shared = None
        step.launch(launch)
    step.launch(end := KernelLaunch(head.words, tiles=0, scratch=0, cost=cost, closes=head))
    return end
