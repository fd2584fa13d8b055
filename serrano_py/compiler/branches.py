"""A branch inside a native loop, by predication.

The launches of both sides join the loop's body. Each first tests the predicate, and returns at once
if its side is not taken. So the walker needs no notion of a branch, and the side that is not taken
can neither fail nor cost more than a call for each tile. For the same reason, constant folding
leaves alone whatever can fail in a side.

Outside a loop Python interprets a branch, which happens too seldom to notice, and compiles a side
only when it is first taken.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from serrano_py.compiler.bodies import NotNativeError, draws_for, lower_body, trace_body
from serrano_py.core.assumptions import is_less
from serrano_py.core.dtypes import BOOL
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.bodies import Body
from serrano_py.graph.control import IfOperator
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.plan.steps import KernelLaunch, Predicate, Step, View
from serrano_py.scalar.expression import argument

if TYPE_CHECKING:
    from serrano_py.compiler.lowering import Lowering

#: Both sides have their room in the arena of every run. But a branch may be there precisely to
#: avoid a side that would not fit, so a side with more bytes than this is left to Python.
_MOST_RESERVED = 256 << 20


def lower_branch(
    step: Lowering,
    op: IfOperator,
    symbols: Sequence[Symbol],
    outputs: Sequence[View],
    is_shown: bool,
) -> None:
    """If this raises `NotNativeError`, it has added nothing to `step`."""
    draws = draws_for(op, step)
    sides = [_lower_side(step, body, symbols[1:], outputs, draws) for body in op.bodies]
    condition, control = step.view(symbols[0]), step.backend.control
    assert control is not None
    if condition.dtype != BOOL:
        given, condition = condition, step.allocate(condition.dims, BOOL)
        step.compute(
            FormulaOperator([argument(0, given.dtype) != 0], given.dims), [given], [condition]
        )
    for steps, way in zip(sides, (True, False), strict=True):
        launches = [x for each in steps for x in each.launches if isinstance(x, KernelLaunch)]
        heads = {launch.closes for launch in launches}
        for launch in launches:
            is_last = launch is launches[-1]
            control.predicate(launch, Predicate(condition, way, launch in heads, is_last))
            if launch.shared is not None:
                step.missed("batching", "the product is in a branch inside a loop")
            launch.shared, launch.is_packing = None, False
            step.launch(launch)
        step.adopt([buffer for each in steps for buffer in each.writes])
        launches[-1].body = steps[:-1] if is_shown else ()


def _lower_side(
    step: Lowering,
    body: Body,
    captured: Sequence[Symbol],
    outputs: Sequence[View],
    draws: View | None,
) -> list[Step]:
    """Its steps, the last of which copies its results to the `outputs`."""
    stored = [TensorSpec(y.dims, y.dtype) for y in outputs]
    trace = trace_body(step.trace, body, (), captured, stored, is_speculative=True)
    try:
        inner, results = lower_body(step, trace, body, [*map(step.view, captured)], draws)
        for result, output in zip(results, outputs, strict=True):
            inner.copy(result, output.laid_out(output.layout._replace(dims=result.dims)))
        inner.close_copies()
    finally:
        trace.dismantle()
    if not all(isinstance(x, KernelLaunch) for each in inner.steps for x in each.launches):
        raise NotNativeError("an operator in it has no kernel")
    if is_less(_MOST_RESERVED, sum(x.nbytes for each in inner.steps for x in each.writes)):
        raise NotNativeError("a side needs too much memory to reserve in case it is taken")
    return inner.steps
