"""The head of a loop, which runs between its turns."""

from __future__ import annotations

from typing import Any, NamedTuple

from serrano_py.backends.cpu.routines import Call, Kernel
from serrano_py.core.dtypes import INT64
from serrano_py.core.faults import Fault
from serrano_py.jit.target import Target
from serrano_py.jit.values import BYTE, Pointer, Value
from serrano_py.plan.steps import KernelLaunch, Turn, View

_TASK_CYCLES = 1000


class Move(NamedTuple):
    source: Any
    target: Any
    nbytes: Any


def lower(turn: Turn, target: Target) -> KernelLaunch:
    def move(source: View, to: View, one: View) -> Move:
        return Move(source, to, one.size * one.dtype.itemsize)

    carried = tuple(move(x, y, y) for x, y in turn.carried)
    stacked = tuple(move(y, ys, y) for y, ys in turn.stacked)
    sliced = tuple(move(xs, x, x) for xs, x in turn.sliced)
    call = Call(
        head, count=turn.begun, limit=turn.limit, carried=carried, stacked=stacked, sliced=sliced,
        reverse=bool(turn.reverse), number=turn.number, condition=turn.condition,
    )  # fmt: skip
    moved = sum(each.nbytes for each in (*carried, *stacked, *sliced))
    return KernelLaunch(call.words(target), tiles=1, scratch=0, cost=_TASK_CYCLES + moved // 16)


def head(
    k: Kernel, tile: Value, /, count: Pointer, limit: Value | Pointer, carried: tuple[Move, ...],
    stacked: tuple[Move, ...], sliced: tuple[Move, ...], reverse: bool, number: Pointer | None,
    condition: Pointer | None,
) -> None:  # fmt: skip
    begun, most = count[0], limit[0].to(INT64) if isinstance(limit, Pointer) else limit

    def copy(move: Move, source: Value | int = 0, target: Value | int = 0) -> None:
        start = move.target.retyped(BYTE) + move.nbytes * target
        start.copy_from(move.source.retyped(BYTE) + move.nbytes * source, move.nbytes)

    with k.when(begun > 0):
        for move in stacked:
            copy(move, target=most - begun if reverse else begun - 1)
        for move in carried:
            copy(move)
    with k.when(begun >= most if condition is None else (begun >= most) | ~condition[0]):
        k.leave(Fault.LOOP_IS_OVER)
    for move in sliced:
        copy(move, source=most - 1 - begun if reverse else begun)
    if number is not None:
        number[0] = begun
    count[0] = begun + 1
