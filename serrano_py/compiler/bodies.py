"""Compiling the body of a loop or of a branch into the plan around it.

A body goes through the same passes as a whole graph, under the sizes and assumptions of that plan.
What comes out are steps that always read and write the same buffers. `loops.py` and `branches.py`
arrange for those to be repeated or skipped.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from serrano_py.compiler.trace import Trace
from serrano_py.core.assumptions import is_equal
from serrano_py.core.errors import InputError
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.bodies import Body
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.scans import ScanOperator
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.segment import DRAW, Segment
from serrano_py.plan.steps import Buffer, View

if TYPE_CHECKING:
    from serrano_py.compiler.lowering import Lowering


class NotNativeError(Exception):
    """Why Python has to interpret a loop or a branch."""


def trace_body(
    outer: Trace,
    body: Body,
    formals: Sequence[TensorSpec],
    captured: Sequence[Symbol],
    stored: Sequence[TensorSpec],
    is_speculative: bool = False,
    loop: tuple[ControlFlow, Sequence[Symbol]] | None = None,
) -> Trace:
    """The trace of `body`, whose last outputs must have the `stored` shapes whatever the data.

    Its inputs are the `formals`, and then the values that it has `captured` from `outer`. Those
    that are constant there are constant in the body too, so a weight is packed only once. If it is
    the body of a `loop`, which is given with its inputs, the trace knows the counters of that.
    """
    outside = dict(zip(body.inputs[len(formals) :], captured, strict=True))
    known = {x: y.known for x, y in outside.items() if y.known is not None}
    fixed = {
        x: outer.constant_exprs[y]
        for x, y in outside.items()
        if x not in known and y in outer.constant_exprs and x.spec.dims == y.spec.dims
    }
    fed = dict(zip(body.inputs, formals, strict=False))
    fed |= {x: y.spec for x, y in outside.items() if x not in known and x not in fixed}
    fed |= {DRAW: DRAW.spec} if DRAW in outer.feeds else {}
    segment = Segment(body.operations, fed, body.outputs, (), (), known, fixed=fixed)
    is_speculative |= outer.options.is_speculative
    options = replace(outer.options, gradients={}, interprets=False, is_speculative=is_speculative)
    inductions = outer.inductions.renamed(outside)
    if loop and isinstance(loop[0], ScanOperator):
        inductions.add_counters(loop[0], loop[1])
    try:
        trace = Trace.settled(segment, options, outer.assumptions, inductions)
    except InputError as error:  # which is the run's error only if the run gets there
        raise NotNativeError("its body does not fit these shapes") from error
    results = [trace.value_of(y) for y in body.outputs[len(body.outputs) - len(stored) :]]
    is_late = any(y in trace.late for each in trace.operations for y in each.outputs)
    if not (trace.deferred or is_late or trace.unrounded) and all(
        y is not None and y.ndim == spec.ndim and all(map(is_equal, y.spec.dims, spec.dims))
        for y, spec in zip(results, stored, strict=True)
    ):
        return trace
    trace.dismantle()
    raise NotNativeError("a shape in its body changes, or depends on data")


def lower_body(
    outer: Lowering, trace: Trace, body: Body, arguments: Sequence[View], draws: View | None,
    donated: Collection[Buffer], wanted_at: Sequence[View] = (),
) -> tuple[Lowering, list[View]]:  # fmt: skip
    """The lowering of a body whose inputs are in `arguments`, and where that leaves its results.

    It may overwrite the `donated` buffers. Its first results are `wanted_at` some of those.
    """
    given = dict(zip(body.inputs, arguments, strict=True)) | ({DRAW: draws} if draws else {})
    feeds = {
        y: given[x].laid_out(given[x].layout._replace(dims=y.spec.dims))
        for x, y in trace.feeds.items()
        if x in given
    }
    results = [trace.values[y] for y in body.outputs if trace.value_of(y) is not None]
    destinations = dict(zip(results, wanted_at, strict=False))
    inner = type(outer)(trace, outer.backend, feeds, True, donated, destinations)
    inner.add_trace(results)
    outer.trace.misses |= trace.misses
    return inner, [inner.view(y) for y in results]


def moves_for(
    inner: Lowering, results: Sequence[View], targets: Sequence[View], overwritten: set[Buffer]
) -> list[tuple[View, View]]:
    """A source and a target for each of the first `results` that is not in its place already.

    The moves happen one after another, so a source that is `overwritten` meanwhile is copied first.
    """
    return [
        (inner.copy(y) if y.buffer in overwritten else y, target)
        for y, target in zip(results, targets, strict=False)
        if not (y.buffer is target.buffer and y.fills_buffer)
    ]


def draws_for(op: ControlFlow, step: Lowering) -> View | None:
    """Where the graph around `op` keeps its random draws; None if `op` has no use for them."""
    is_needed = op._is_random and DRAW in step.trace.feeds
    return step.view(step.trace.feeds[DRAW]) if is_needed else None
