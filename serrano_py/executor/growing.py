"""Arrays with room to grow along one axis, and how a run gets at that room."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from serrano_py.core.dtypes import Array, aligned_empty
from serrano_py.core.forking import lock_held_across_forks
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.plan import BoundPlan
from serrano_py.runs.active import ActiveRun

_SPARE_ROWS = 32
_lock = lock_held_across_forks()


class GrowingArray:
    """The first rows of some `memory`, whose outermost axis is the array's `axis`.

    Its elements never change. Any number of them share memory, and the longest one alive may be
    extended in place. So a failed run, a copy and a shortened array need no bookkeeping.
    """

    __slots__ = ("__weakref__", "_sharers", "axis", "dtype", "memory", "shape")

    def __init__(
        self, memory: Array, axis: int, length: int, sharers: list[weakref.ref[GrowingArray]]
    ) -> None:
        self.memory, self.axis, self._sharers = memory, axis, sharers
        self.dtype, others = memory.dtype, memory.shape[1:]
        self.shape = (*others[:axis], length, *others[axis:])
        with _lock:
            sharers[:] = [*(each for each in sharers if each() is not None), weakref.ref(self)]

    @staticmethod
    def starting_with(array: Array, axis: int, length: int) -> GrowingArray:
        """One in new memory. Its rows beyond those of `array` have yet to be written."""
        rows = np.moveaxis(array, axis, 0)
        memory = aligned_empty((_room_for(length), *rows.shape[1:]), rows.dtype)
        memory[: len(rows)] = rows
        return GrowingArray(memory, axis, length, [])

    @property
    def array(self) -> Array:
        """A view, which is good for as long as this object lives."""
        return np.moveaxis(self.memory[: self.shape[self.axis]], 0, self.axis)

    def shortened(self, length: int) -> GrowingArray:
        return GrowingArray(self.memory, self.axis, length, self._sharers)

    def extended(self, axis: int, length: int) -> GrowingArray | None:
        """A longer one in the same memory, if there is room, and not far too much."""
        if axis != self.axis or not length <= len(self.memory) <= 2 * _room_for(length):
            return None
        with _lock:
            for each in self._sharers:
                if (other := each()) is not None and other.shape[axis] > self.shape[axis]:
                    return None
            return GrowingArray(self.memory, axis, length, self._sharers)


def _room_for(length: int) -> int:
    return length + length // 2 + _SPARE_ROWS


def plain(value: Any) -> Any:
    return value.array if isinstance(value, GrowingArray) else value


async def make_room(
    run: ActiveRun, bound: BoundPlan, values: dict[Symbol, Any]
) -> dict[Symbol, GrowingArray]:
    """Put the memory that the plan appends to in `values`. Returns the outputs that it will hold.

    Any other growing array there becomes dense, as a feed must be.
    """
    grown = {}
    for x, y, axis, _, present in bound.plan.growths:
        past, length = values[x], bound.value(present.dims[axis])
        longer = past.extended(axis, length) if isinstance(past, GrowingArray) else None
        if longer is None:
            await run.leave_loop()
            longer = GrowingArray.starting_with(plain(past), axis, length)
        grown[y] = longer
        values[x] = values[y] = longer.memory
    for x, value in values.items():
        if isinstance(value, GrowingArray):
            await run.leave_loop()
            values[x] = value.array.copy()
    return grown
