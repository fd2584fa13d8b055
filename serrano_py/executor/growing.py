"""Arrays with room to grow along one axis, and how a run gets at that room."""

from __future__ import annotations

from typing import Any

from serrano_py.compiler.backend import Backend
from serrano_py.core.device_arrays import Data, fill, gpu_of, viewed
from serrano_py.core.forking import lock_held_across_forks
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.plan import BoundPlan
from serrano_py.runs.active import ActiveRun

_SPARE_ROWS = 32
_lock = lock_held_across_forks()


class GrowingArray:
    """The first rows of some `memory`, whose outermost axis is the array's `axis`.

    Its elements never change, so any number of them share memory. The rows after the longest go to
    whichever run asks first. So a copy, a failed run and a shortened array need no bookkeeping.
    """

    __slots__ = ("_is_last", "_room", "axis", "dtype", "gpu", "memory", "shape")

    def __init__(self, memory: Data, axis: int, length: int) -> None:
        self.memory, self.axis, self.gpu, self.dtype = memory, axis, gpu_of(memory), memory.dtype
        self._room: int = memory.shape[0]
        others = memory.shape[1:]
        self.shape = (*others[:axis], length, *others[axis:])
        #: Whether nobody has had the rows that follow.
        self._is_last = True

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
        shorter._is_last = False
        return shorter

    def extended(self, axis: int, length: int, gpu: int | None) -> GrowingArray | None:
        """A longer one in the same memory, if that will do. The caller holds `_lock`."""
        if not (self._is_last and length <= self._room and axis == self.axis and gpu == self.gpu):
            return None
        # Each token does this for every layer, and reading the memory's shape misses the cache.
        longer, shape = object.__new__(GrowingArray), self.shape
        longer.memory, longer.axis, longer.gpu, longer._room = self.memory, axis, gpu, self._room
        longer.dtype, longer.shape = self.dtype, (*shape[:axis], length, *shape[axis + 1 :])
        longer._is_last, self._is_last = True, False
        return longer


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
    grown, plan = {}, bound.plan
    place, value = plan.backend.place, bound.value
    with _lock:
        for x, y, axis, length, _, _ in plan.growths:
            past = values[x]
            if type(past) is GrowingArray and (longer := past.extended(axis, value(length), place)):
                grown[y], values[x] = longer, longer.memory
                values[y] = longer.memory
    for x, y, axis, length, _, _ in plan.growths if len(grown) < len(plan.growths) else ():
        if y not in grown:
            await run.leave_loop()
            grown[y] = GrowingArray.starting_with(
                plain(values[x]), axis, value(length), plan.backend
            )
            values[x] = values[y] = grown[y].memory
    for x in [x for x, each in values.items() if type(each) is GrowingArray]:
        await run.leave_loop()
        array = values[x].array
        values[x] = plan.backend.empty(array.shape, array.dtype)
        fill(values[x], array)
    return grown
