"""Binary search, without a branch that depends on the elements.

A search is a chain of loads, each of which waits for the one before. So a batch of searches goes
down the levels together, and the processor overlaps their loads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from serrano_py.backends.cpu.routines import Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import is_float
from serrano_py.operators.ranking import SearchSortedOperator
from serrano_py.plan.steps import View

_BATCH = 8


def partition_point(
    k: Kernel, start: Value, end: Value, is_before: Callable[[Value], Value]
) -> Value:
    """The first index from `start` on that `is_before` does not hold for, or else `end`."""
    return partition_points(k, start, end, [is_before])[0]


def partition_points(
    k: Kernel, start: Value, end: Value, tests: Sequence[Callable[[Value], Value]]
) -> list[Value]:
    """That of each test. The range is halved whatever they say, so all take the same steps."""
    firsts, count = [k.variable(start) for _ in tests], k.variable(end - start)
    with k.forever() as loop:
        loop.leave_if(count.value == 0)
        half = count.value >> 1
        for first, is_before in zip(firsts, tests, strict=True):
            is_beyond = is_before(first.value + half)
            first.value = k.pick(is_beyond, first.value + (count.value - half), first.value)
        count.value = half
    return [first.value for first in firsts]


def lower(op: SearchSortedOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    known, sought = map(step.dense, inputs)
    levels = sizes.apply(int.bit_length, known.size, nonnegative=True)
    step.launch_over(
        Units.of(sought.size, 2 * levels, overhead=2), search, right=op.right, known=known,
        length=known.size, sought=sought, result=outputs[0],
    )  # fmt: skip


def search(
    k: Kernel, tile: Value, /, right: bool, known: Pointer, length: Value, sought: Pointer,
    result: Pointer, units: Units,
) -> None:  # fmt: skip
    def is_before(x: Value) -> Callable[[Value], Value]:
        return lambda index: known[index] <= x if right else known[index] < x

    # No comparison with a NaN holds. That is right for those that are known, which come last.
    zero, place_of_nan = k.size(0), length
    if is_float(known.dtype) and not right:
        place_of_nan = partition_point(k, zero, length, lambda index: known[index] <= math.inf)
    start, end = units.span(k, tile)
    for first in k.range(start, end, _BATCH):
        indices = [k.minimum(first + offset, end - 1) for offset in range(_BATCH)]
        batch = [sought[index] for index in indices]
        places = partition_points(k, zero, length, [*map(is_before, batch)])
        for index, x, place in zip(indices, batch, places, strict=True):
            result[index] = k.select(x != x, place_of_nan, place)
