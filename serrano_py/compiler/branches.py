"""A branch inside a native loop, by predication.

The launches of both sides join the loop's body. Each first tests the predicate, and returns at once
if its side is not taken. So the walker needs no notion of a branch, and the side that is not taken
can neither fail nor cost more than a call for each tile. For the same reason, constant folding
leaves alone whatever can fail in a side.

Only one side runs, so each may overwrite what the branch is the last to read (`in_place.py`). A
result that a side leaves in such a buffer stays there, and `if c: x[i] = 0` costs one element.

Outside a loop Python interprets a branch, which happens too seldom to notice, and compiles a side
only when it is first taken. A branch that a rewrite adds is predicated even outside a loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from serrano_py.compiler.bodies import NotNativeError, draws_for, lower_body, moves_for, trace_body
from serrano_py.core.assumptions import is_less
from serrano_py.core.dtypes import BOOL
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.control import IfOperator
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.plan.steps import Buffer, KernelLaunch, Predicate, Step, View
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
    made: Sequence[Symbol],
    is_shown: bool,
) -> None:
    """If this raises `NotNativeError`, it has added no launch to `step`."""
    sides = _lower_sides(step, op, symbols, made)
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


def _lower_sides(
    step: Lowering, op: IfOperator, symbols: Sequence[Symbol], made: Sequence[Symbol]
) -> list[list[Step]]:
    """The steps of each side, the last of which copies to the results what is not there yet."""
    captured, outputs = symbols[1:], [step.view(y) for y in made]
    stored = [TensorSpec(y.dims, y.dtype) for y in outputs]
    arguments, donated = [*map(step.view, captured)], step.donate(symbols)
    with contextlib.ExitStack() as traces:
        sides = []
        for body in op.bodies:
            trace = trace_body(step.trace, body, (), captured, stored, is_speculative=True)
            traces.callback(trace.dismantle)
            sides.append(lower_body(step, trace, body, arguments, draws_for(op, step), donated))
        kept_in = _left_in_place([results for _, results in sides], donated)
        for buffer, index in kept_in.items():
            outputs[index] = replace(outputs[index], buffer=buffer)
        for inner, results in sides:
            moves = moves_for(inner, results, outputs, set(kept_in))
            for y, output in moves:
                inner.copy(y, output.laid_out(output.layout._replace(dims=y.dims)))
            if not moves:  # a side still needs a last launch, to note that it has been taken
                inner.zeros((), BOOL)
            inner.close_copies()
            _require_predicable(inner.steps)
    for buffer, index in kept_in.items():
        step.relocate(made[index], buffer)
    return [inner.steps for inner, _ in sides]


def _left_in_place(sides: Sequence[Sequence[View]], donated: set[Buffer]) -> dict[Buffer, int]:
    """Which result gets each `donated` buffer: the first that either side has left in it."""
    owners: dict[Buffer, int] = {}
    for index, results in enumerate(zip(*sides, strict=True)):
        for y in results:
            if y.buffer in donated and y.buffer not in owners and y.fills_buffer:
                owners[y.buffer] = index
                break
    return owners


def _require_predicable(steps: Sequence[Step]) -> None:
    if not all(isinstance(x, KernelLaunch) for each in steps for x in each.launches):
        raise NotNativeError("an operator in it has no kernel")
    if is_less(_MOST_RESERVED, sum(x.nbytes for each in steps for x in each.writes)):
        raise NotNativeError("a side needs too much memory to reserve in case it is taken")
