"""Arrays with room to grow along one axis, and how a run gets at that room."""

from __future__ import annotations

from typing import Any

import numpy as np

from serrano_py.compiler.backend import Backend
from serrano_py.core.device_arrays import Data, fill, gpu_of, viewed
from serrano_py.core.dtypes import DType
from serrano_py.core.forking import lock_held_across_forks
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.plan import BoundPlan
from serrano_py.runs.active import ActiveRun

_SPARE_ROWS = 32
_lock = lock_held_across_forks()


class _Block:
    """Memory whose outermost axis is an array's `axis`, and how many of its rows are `taken`."""

    __slots__ = ("kind", "memory", "room", "taken")

    def __init__(self, memory: Data, axis: int, taken: int) -> None:
        self.memory, self.room, self.taken = memory, memory.shape[0], taken
        #: What a plan must agree with, to write to it.
        self.kind = axis, gpu_of(memory)


class GrowingArray:
    """The first rows of a block of memory.

    Its elements never change, so any number of them share a block. The rows after the longest go to
    whichever run asks first. So a copy, a failed run and a shortened array need no bookkeeping.
    """

    __slots__ = ("block", "dtype", "shape")

    def __init__(self, block: _Block, shape: tuple[int, ...], dtype: DType) -> None:
        self.block, self.shape, self.dtype = block, shape, dtype

    @staticmethod
    def starting_with(array: Data, axis: int, length: int, backend: Backend) -> GrowingArray:
        """One in new memory. Its rows beyond those of `array` have yet to be written."""
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        memory = backend.empty((_room_for(length), *before, *after), array.dtype)
        block = _Block(memory, axis, length)
        fill(GrowingArray(block, array.shape, array.dtype).array, array)
        return GrowingArray(block, (*before, length, *after), array.dtype)

    @property
    def axis(self) -> int:
        return self.block.kind[0]

    @property
    def array(self) -> Data:
        """A view."""
        axis, rank = self.axis, len(self.shape)
        order = (*range(1, axis + 1), 0, *range(axis + 1, rank))
        return viewed(self.block.memory, lambda x: x[: self.shape[axis]].transpose(order))

    def shortened(self, length: int) -> GrowingArray:
        axis, shape = self.axis, self.shape
        shorter = (*shape[:axis], min(length, shape[axis]), *shape[axis + 1 :])
        return GrowingArray(self.block, shorter, self.dtype)


def _room_for(length: int) -> int:
    return length + length // 2 + _SPARE_ROWS


def plain(value: Any) -> Any:
    return value.array if isinstance(value, GrowingArray) else value


async def make_room(
    run: ActiveRun, bound: BoundPlan, values: dict[Symbol, Any]
) -> dict[Symbol, Any]:
    """Put the memory that the plan appends to in `values`. Returns what to put there after the run.

    Any other growing array that the plan reads is made dense meanwhile, as a feed must be.
    """
    plan = bound.plan
    only_read = [x for x in plan.carried_as_they_are if type(values[x]) is GrowingArray]
    # A later segment may read any of the inputs too.
    grown = {x: values[x] for x in (*only_read, *plan.growing)} if plan.rest else {}
    with _lock:  # each token does this for every layer, so it is kept short
        for alike in plan.alike_growths:
            axis, shape = alike[0].axis, bound.shape(alike[0].present)
            kind, length = (axis, plan.backend.device), shape[axis]
            for x, y, _, _, _, _ in alike:
                if type(past := values[x]) is GrowingArray:
                    block = past.block
                    if (
                        past.shape[axis] == block.taken <= length <= block.room
                        and block.kind == kind
                    ):
                        block.taken, grown[y] = length, GrowingArray(block, shape, past.dtype)
                        values[x] = values[y] = block.memory
    for x, y, axis, size, _, _ in plan.growths:
        if y not in grown:
            await run.leave_loop()
            array = plain(values[x])
            grown[y] = GrowingArray.starting_with(array, axis, bound.value(size), plan.backend)
            values[x] = values[y] = grown[y].block.memory
    for x in only_read:
        values[x] = array = values[x].array
        if plan.backend.queue or not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
            await run.leave_loop()
            values[x] = plan.backend.empty(array.shape, array.dtype)
            fill(values[x], array)
    return grown
