"""Control flow in native code: the head of a loop, and the predication of a branch.

An iteration of a few hundred cycles would take longer to pass through the walker than to compute.
So where iterations are short, the head runs them *inline*: it calls the body's kernels itself, on
one thread, and the body's own launches are left with no tiles. After about a tile's worth of
iterations it returns to the walker, so that the loop can still be cancelled and overtaken. If
delegates watch the run, it times a sample of those iterations, by which a profile divides its time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from serrano_py.operators.random import draw_of_iteration
from serrano_py.plan.steps import KernelLaunch, Launch, LoopHead, Predicate, View, Word

_TASK_CYCLES = 1000
_LONGEST_INLINE_CYCLES = 60_000  # of one iteration
#: One inline iteration in so many is timed, since reading the clock may take longer than a launch.
_SAMPLING_PERIOD = 32


class _Launched(Call):
    """A launch, as a routine that takes the number of a tile."""

    def __init__(self, launch: KernelLaunch) -> None:
        self._words = list(launch.words)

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
        call = Call(predicated, predicate=predicate, launch=_Launched(launch))
        launch.words = call.words(self.target)

    def loop_head(self, head: LoopHead, body: Sequence[Launch]) -> KernelLaunch:
        def move(source: View, to: View, one: View) -> Move:
            return Move(source, to, one.size * one.dtype.itemsize)

        carried = tuple(move(x, y, y) for x, y in head.carried)
        stacked = tuple(move(y, ys, y) for y, ys in head.stacked)
        sliced = tuple(move(xs, x, x) for xs, x in head.sliced)
        bound: Any = head._replace(carried=carried, stacked=stacked, sliced=sliced)  # type: ignore[arg-type]
        call = Call(next_iteration, head=bound._replace(reverse=bool(head.reverse)))
        cost = _TASK_CYCLES + sum(each.nbytes for each in (*carried, *stacked, *sliced)) // 16
        kernels = [each for each in body if isinstance(each, KernelLaunch) and each.closes is None]
        if len(kernels) < len(body):  # only the walker can run Python's steps, or an inner loop
            return KernelLaunch(call.words(self.target), tiles=1, scratch=0, cost=cost)
        cycles = sum((each.cost for each in kernels), cost)
        count = sizes.apply(_inline_iterations, cycles, nonnegative=True)
        launches = tuple((_Launched(each), each.tiles) for each in kernels)
        for each in kernels:
            each.run_only_if(1 - sizes.smaller(count, 1))
        call = Call(run_inline, head=call, launches=launches, count=count)
        scratch = functools.reduce(sizes.larger, (each.scratch for each in kernels), cast("Dim", 0))
        return KernelLaunch(call.words(self.target), tiles=1, scratch=scratch, cost=cost)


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


def run_inline(
    k: Kernel, tile: Value, /, head: Routine, launches: tuple[tuple[Routine, Value], ...],
    count: Value,
) -> None:  # fmt: skip
    """`count` whole iterations; or if that is 0, only the head."""
    run, task = k.own_task()
    since = k.variable(0)

    def lap(offset: int) -> None:
        now = ledger.now(k)
        taken = k.maximum(now - since.value, 1)  # a coarse clock may not have moved
        ledger.tally_of(run, task + offset).add(sampled=taken)
        since.value = now

    def iterate(after_each: Callable[[int], None] = lambda _: None) -> None:
        k.worker.task = task
        head(0)
        after_each(0)
        for offset, (launch, tiles) in enumerate(launches, 1):
            k.worker.task = task + offset  # the body's tasks follow the head's
            for index in k.range(0, tiles):
                launch(index)
            after_each(offset)

    is_watched = run.ledger != 0
    for _, length in k.blocks(0, count, _SAMPLING_PERIOD):
        with k.when(is_watched):
            since.value = ledger.now(k)
            iterate(lap)
        for _ in k.range(k.size(is_watched), length):
            iterate()
    with k.when(count == 0):
        head(0)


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
    is_over = begun >= limit
    with k.when(is_over if head.condition is None else is_over | ~head.condition[0]):
        with ledger.if_watched(*k.own_task()) as tally:
            tally.begun = 0
        k.leave(Fault.LOOP_IS_OVER)
    row = limit - 1 - begun if head.reverse else begun
    for move in head.sliced:
        copy(move, source=row)
    if head.number is not None:
        head.number[0] = begun
    if head.draws is not None:
        outer, own = head.draws
        own.store(draw_of_iteration(outer.load(2), (row + 1).to(outer.dtype)))
    head.begun[0] = begun + 1
    with ledger.if_watched(*k.own_task()) as tally:
        tally.iterations, tally.limit, tally.begun = tally.iterations + 1, limit, begun + 1
