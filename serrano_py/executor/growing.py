"""Arrays with room to grow along one axis, and how a run gets at that room."""

from __future__ import annotations

import threading
from typing import Any

from serrano_py.compiler.backend import Backend
from serrano_py.core.device_arrays import Data, fill, gpu_of, viewed
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.plan import BoundPlan
from serrano_py.runs.active import ActiveRun

_SPARE_ROWS = 32


class GrowingArray:
    """The first rows of some `memory`, whose outermost axis is the array's `axis`.

    Its elements never change, so any number of them share memory. The rows after the longest go to
    whichever run asks first. So a copy, a failed run and a shortened array need no bookkeeping.
    """

    __slots__ = ("_claim", "axis", "dtype", "memory", "shape")

    def __init__(self, memory: Data, axis: int, length: int) -> None:
        self.memory, self.axis, self.dtype = memory, axis, memory.dtype
        shape = memory.shape
        self.shape = (*shape[1 : axis + 1], length, *shape[axis + 1 :])
        #: Taken, for good, by whoever writes the rows that follow.
        self._claim = threading.Lock()

    @staticmethod
    def starting_with(array: Data, axis: int, length: int, backend: Backend) -> GrowingArray:
        """One in new memory. Its rows beyond those of `array` have yet to be written."""
        others = (*array.shape[:axis], *array.shape[axis + 1 :])
        memory = backend.empty((_room_for(length), *others), array.dtype)
        fill(GrowingArray(memory, axis, array.shape[axis]).array, array)
        return GrowingArray(memory, axis, length)

    @property
    def array(self) -> Data:
        """A view."""
        axis, rank = self.axis, len(self.shape)
        order = (*range(1, axis + 1), 0, *range(axis + 1, rank))
        return viewed(self.memory, lambda x: x[: self.shape[axis]].transpose(order))

    def shortened(self, length: int) -> GrowingArray:
        if length >= self.shape[self.axis]:
            return self
        shorter = GrowingArray(self.memory, self.axis, length)
        shorter._claim.acquire()
        return shorter

    def extended(self, axis: int, length: int) -> GrowingArray | None:
        """A longer one in the same memory, if the rows are there, and nobody else has them."""
        has_room = axis == self.axis and length <= self.memory.shape[0]
        return (
            GrowingArray(self.memory, axis, length)
            if has_room and self._claim.acquire(False)
            else None
        )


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
    grown, backend = {}, bound.plan.backend
    for x, y, axis, length, _, _ in bound.plan.growths:
        past, length, longer = values[x], bound.value(length), None
        if type(past) is GrowingArray and gpu_of(past.memory) == backend.place:
            longer = past.extended(axis, length)
        if longer is None:
            await run.leave_loop()
            longer = GrowingArray.starting_with(plain(past), axis, length, backend)
        grown[y] = longer
        values[x] = values[y] = longer.memory
    for x, value in values.items():
        if type(value) is GrowingArray:
            await run.leave_loop()
            values[x] = backend.empty(value.shape, value.dtype)
            fill(values[x], value.array)
    return grown
