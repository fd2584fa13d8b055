"""The head of a loop, which runs between its turns.

Where turns are brief, going through the walker would cost as much as they do. The head then takes
a tile's worth of them itself, on one thread, and the body's own launches are left with no tiles.
If delegates watch the run, it times a sample of those turns, by which a profile divides its time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.routines import Call, Kernel, Routine
from serrano_py.codegen import ledger
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import BYTE, Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import INT64
from serrano_py.core.faults import Fault
from serrano_py.core.sizes import Dim
from serrano_py.plan.steps import KernelLaunch, Launch, LoopHead, View, Word

_TASK_CYCLES = 1000
_BRIEF_TURN_CYCLES = 60_000
#: One brief turn in so many is timed, since reading the clock may take longer than a launch does.
_SAMPLING_PERIOD = 32


class Move(NamedTuple):
    source: Any
    target: Any
    nbytes: Any


class _Launched(Call):
    """A launch, as a routine that takes the number of a tile."""

    def __init__(self, launch: KernelLaunch) -> None:
        self._launch = launch

    def words(self, target: Target) -> list[Word]:
        return list(self._launch.words)


def lower(turn: LoopHead, body: Sequence[Launch], target: Target) -> KernelLaunch:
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
    cost = _TASK_CYCLES + moved // 16
    kernels = [each for each in body if isinstance(each, KernelLaunch) and each.closes is None]
    if len(kernels) < len(body):
        return KernelLaunch(call.words(target), tiles=1, scratch=0, cost=cost)
    count = sizes.apply(_own_turns, sum((each.cost for each in kernels), cost), nonnegative=True)
    launches = tuple((_Launched(each), each.tiles) for each in kernels)
    for each in kernels:
        each.tiles *= 1 - sizes.smaller(count, 1)
    call = Call(take_turns, head=call, launches=launches, count=count)
    scratch = functools.reduce(sizes.larger, (each.scratch for each in kernels), cast("Dim", 0))
    return KernelLaunch(call.words(target), tiles=1, scratch=scratch, cost=cost)


def _own_turns(cycles: int) -> int:
    return (
        cast(int, tiling.INLINE_ITERATIONS.most) // cycles
        if 0 < cycles <= _BRIEF_TURN_CYCLES
        else 0
    )


def take_turns(
    k: Kernel, tile: Value, /, head: Routine, launches: tuple[tuple[Routine, Value], ...],
    count: Value,
) -> None:  # fmt: skip
    run, task = k.own_task()
    since = k.variable(0)

    def lap(place: int) -> None:
        """The body's tasks follow the head's."""
        now = ledger.now(k)
        taken = k.maximum(now - since.value, 1)  # a coarse clock may not have moved
        ledger.tally_of(run, task + place).add(sampled=taken)
        since.value = now

    def take_turn(after_each: Callable[[int], None] = lambda _: None) -> None:
        head(0)
        after_each(0)
        for place, (launch, tiles) in enumerate(launches, 1):
            for index in k.range(0, tiles):
                launch(index)
            after_each(place)

    is_watched = run.ledger != 0
    for _, length in k.blocks(0, count, _SAMPLING_PERIOD):
        with k.when(is_watched):
            since.value = ledger.now(k)
            take_turn(lap)
        for _ in k.range(k.size(is_watched), length):
            take_turn()
    with k.when(count == 0):
        head(0)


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
        with ledger.if_watched(*k.own_task()) as tally:
            tally.begun = 0
        k.leave(Fault.LOOP_IS_OVER)
    for move in sliced:
        copy(move, source=most - 1 - begun if reverse else begun)
    if number is not None:
        number[0] = begun
    count[0] = begun + 1
    with ledger.if_watched(*k.own_task()) as tally:
        tally.iterations, tally.limit, tally.begun = tally.iterations + 1, most, begun + 1
