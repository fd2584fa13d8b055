"""Control flow in native code: the head of a loop, and the predication of a branch.

An iteration of a few hundred cycles would take longer to pass through the walker than to compute.
So where iterations are short, the head runs them *inline*: it calls the body's kernels itself, on
one thread, and the body's own launches are left with no tiles. After about a tile's worth of
iterations it returns to the walker, so that the loop can still be cancelled and overtaken. If
delegates watch the run, it times a sample of those iterations, by which a profile divides its time.

For a scalar recurrence even a call costs more than the arithmetic. So small copies and tiny
formulas (`elementwise/tiny_formulas.py`) are written into the head's own code.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.elementwise.tiny_formulas import TinyFormula
from serrano_py.backends.cpu.routines import Call, Kernel, Routine
from serrano_py.backends.rows import Fixed
from serrano_py.codegen import ledger
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import BYTE, Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import INT64
from serrano_py.core.faults import Fault
from serrano_py.core.sizes import Dim
from serrano_py.operators.random import ITERATIONS, draw_of_iteration
from serrano_py.plan.steps import KernelLaunch, Launch, LoopHead, Predicate, View, Word

_TASK_CYCLES, _INLINE_CYCLES = 1000, 100  # for a launch, by the walker and by the head
_MOST_FIXED_BYTES = 128  # a copy of at most so many is a few instructions, and no call of memcpy
_MOST_INLINED = 8  # formulas in one head, which is compiled anew for each set of them
_LONGEST_INLINE_CYCLES = 60_000  # of one iteration
#: One inline iteration in so many is timed, since reading the clock may take longer than a launch.
_SAMPLING_PERIOD = 32


class _Launched(Call):
    """A launch, as a routine that takes the number of a tile."""

    def __init__(self, words: Sequence[Word]) -> None:
        self._words = list(words)

    def words(self, target: Target) -> list[Word]:
        return self._words


class Move(NamedTuple):
    source: Any
    target: Any
    nbytes: Any


@dataclass(frozen=True)
class CpuControl:
    """Implements `compiler.backend.NativeControl`."""

    target: Target

    def predicate(self, launch: KernelLaunch, predicate: Predicate) -> None:
        call = Call(predicated, predicate=predicate, launch=_Launched(launch.words))
        launch.words, launch.inlined = call.words(self.target), None

    def alternate(self, launch: KernelLaunch, is_odd: View, words: Sequence[Word]) -> None:
        call = Call(alternating, is_odd=is_odd, even=_Launched(launch.words), odd=_Launched(words))
        launch.words, launch.inlined = call.words(self.target), None

    def loop_head(self, head: LoopHead, body: Sequence[Launch]) -> KernelLaunch:
        def move(source: View, to: View, one: View) -> Move:
            nbytes = one.size * one.dtype.itemsize
            is_small = isinstance(nbytes, int) and nbytes <= _MOST_FIXED_BYTES
            return Move(source, to, Fixed(cast(int, nbytes)) if is_small else nbytes)

        carried = tuple(move(x, y, y) for x, y in head.carried)
        stacked = tuple(move(y, ys, y) for y, ys in head.stacked)
        sliced = tuple(move(xs, x, x) for xs, x in head.sliced)
        bound: Any = head._replace(carried=carried, stacked=stacked, sliced=sliced)  # type: ignore[arg-type]
        saved = tuple((move(even, ys, even), odd) for even, odd, ys in head.saved)
        bound = bound._replace(reverse=bool(head.reverse), saved=saved)
        moves = *carried, *stacked, *sliced, *(each for each, _ in saved)
        copying = sum(each.nbytes for each in moves) // 16
        kernels = [each for each in body if isinstance(each, KernelLaunch) and each.closes is None]
        scratch: Dim = 0
        if len(kernels) < len(body):  # only the walker can run Python's steps, or an inner loop
            call = Call(next_iteration, head=bound)
        else:
            cycles = sum((each.cost + _INLINE_CYCLES for each in kernels), copying + _INLINE_CYCLES)
            count = sizes.apply(_inline_iterations, cycles, nonnegative=True)
            call = Call(run_inline, head=bound, launches=_as_inline(kernels), count=count)
            scratch = functools.reduce(sizes.larger, (each.scratch for each in kernels), scratch)
            for each in kernels:
                each.run_only_if(1 - sizes.smaller(count, 1))
        return KernelLaunch(call.words(self.target), 1, scratch, cost=_TASK_CYCLES + copying)


def _as_inline(kernels: Sequence[KernelLaunch]) -> tuple[tuple[Any, Dim], ...]:
    """For each launch, a formula to write out or a routine to call, and its tiles."""
    written = [each for each in kernels if each.inlined is not None][:_MOST_INLINED]
    return tuple((x.inlined if x in written else _Launched(x.words), x.tiles) for x in kernels)


def _inline_iterations(cycles: int) -> int:
    is_short = 0 < cycles <= _LONGEST_INLINE_CYCLES
    return cast(int, tiling.INLINE_ITERATIONS.most) // cycles if is_short else 0


def predicated(k: Kernel, tile: Value, /, predicate: Any, launch: Routine) -> None:
    """A tile of `launch`, if its side is taken. `predicate` is a `Predicate`."""
    condition, way, is_loop_head, is_last = predicate
    with k.when(~condition[0] if way else condition[0]):
        k.leave(Fault.LOOP_IS_OVER if is_loop_head else 0)
    if is_last:
        with ledger.if_watched(*k.own_task()) as tally:
            tally.iterations = 1
    launch(tile)


def alternating(k: Kernel, tile: Value, /, is_odd: Pointer, even: Routine, odd: Routine) -> None:
    with k.when(is_odd[0]):
        odd(tile)
        k.leave()
    even(tile)


def run_inline(
    k: Kernel, tile: Value, /, head: Any, launches: tuple[tuple[TinyFormula | Routine, Value], ...],
    count: Value,
) -> None:  # fmt: skip
    """`count` whole iterations; or if that is 0, only the head."""
    run, task = k.own_task()
    is_watched, since = run.ledger != 0, k.variable(0)

    def lap(offset: int, is_timed: Value) -> None:
        with k.when(is_timed):
            now = ledger.now(k)
            taken = k.maximum(now - since.value, 1)  # a coarse clock may not have moved
            ledger.tally_of(run, task + offset).add(sampled=taken)
            since.value = now

    for iteration in k.range(0, k.maximum(count, 1)):
        with k.when(is_timed := is_watched & (iteration % _SAMPLING_PERIOD == 0)):
            since.value = ledger.now(k)
        k.worker.task = task
        next_iteration(k, tile, head)
        with k.when(count == 0):
            k.leave()
        lap(0, is_timed)
        for offset, (launch, tiles) in enumerate(launches, 1):
            k.worker.task = task + offset  # the body's tasks follow the head's
            for index in k.range(0, tiles):
                if isinstance(launch, TinyFormula):
                    launch.write(k)
                else:
                    launch(index)
            lap(offset, is_timed)


def next_iteration(k: Kernel, tile: Value, /, head: Any) -> None:
    """`head` is a `LoopHead`, with a `Move` for each of its pairs."""
    begun = head.begun[0]
    limit = head.limit[0].to(INT64) if isinstance(head.limit, Pointer) else head.limit

    def copy(move: Move, source: Value | int = 0, target: Value | int = 0) -> None:
        start = move.target.retyped(BYTE) + move.nbytes * target
        start.copy_from(move.source.retyped(BYTE) + move.nbytes * source, move.nbytes)

    with k.when(begun > 0):
        for move in head.stacked:
            copy(move, target=limit - begun if head.reverse else begun - 1)
        for move in head.carried:
            copy(move)
    is_over, is_odd = begun >= limit, (begun & 1) != 0
    if head.is_odd is not None:
        head.is_odd[0] = is_odd
    with k.when(is_over if head.condition is None else is_over | ~head.condition[0]):
        with ledger.if_watched(*k.own_task()) as tally:
            tally.begun = 0
        k.leave(Fault.LOOP_IS_OVER)
    row = limit - 1 - begun if head.reverse else begun
    for move in head.sliced:
        copy(move, source=row)
    for move, odd in head.saved:
        source = k.select(is_odd, odd.integer(), move.source.integer()).pointer(BYTE)
        copy(move._replace(source=source), target=row)
    if head.number is not None:
        head.number[0] = begun
    if head.draws is not None:
        outer, own = head.draws
        own.store(draw_of_iteration(outer.load(3), (row + 1).to(outer.dtype)))
        if head.is_map:
            own[ITERATIONS] = outer[ITERATIONS]
    head.begun[0] = begun + 1
    with ledger.if_watched(*k.own_task()) as tally:
        tally.iterations, tally.limit, tally.begun = tally.iterations + 1, limit, begun + 1
