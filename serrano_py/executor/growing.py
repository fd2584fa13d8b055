"""Arrays with room to grow along one axis, and how a run gets at that room."""

from __future__ import annotations

from typing import Any

import numpy as np

from serrano_py.compiler.backend import Backend
from serrano_py.core.device_arrays import Data, fill, gpu_of, viewed
from serrano_py.core.dtypes import DType
from serrano_py.core.forking import lock_held_across_forks
from serrano_py.core.tensor import as_array, as_data
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.steps import Growth
from serrano_py.runs.active import ActiveRun

_SPARE_ROWS = 32
_lock = lock_held_across_forks()


class _Block:
    """Memory whose outermost axis is an array's `axis`, and how many of its rows are `taken`."""

    __slots__ = ("kind", "memory", "room", "taken")

    def __init__(self, memory: Data, axis: int, taken: int) -> None:
        self.memory, self.room, self.taken = memory, memory.shape[0], taken
        #: What a plan must agree with, to write to it.
        self.kind = axis, gpu_of(memory), memory.dtype


class GrowingArray:
    """The first rows of a block of memory.

    Its elements never change, so any number of them share a block. The rows after the longest go to
    whichever run asks first. So a copy, a failed run and a shortened array need no bookkeeping.
    The block may hold them in a narrower type than their `dtype`.
    """

    __slots__ = ("block", "dtype", "shape")

    def __init__(self, block: _Block, shape: tuple[int, ...], dtype: DType) -> None:
        self.block, self.shape, self.dtype = block, shape, dtype

    @staticmethod
    def starting_with(array: Data, growth: Growth, length: int, backend: Backend) -> GrowingArray:
        """One in new memory. Its rows beyond those of `array` have yet to be written."""
        axis, dtype = growth.axis, growth.input.dtype
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        memory = backend.empty((_room_for(length), *before, *after), growth.present.dtype)
        block = _Block(memory, axis, length)
        fill(GrowingArray(block, array.shape, dtype).stored, array)
        return GrowingArray(block, (*before, length, *after), dtype)

    @property
    def axis(self) -> int:
        return self.block.kind[0]

    @property
    def array(self) -> Data:
        """A view; or a copy, if the block is narrower."""
        stored = self.stored
        return stored if stored.dtype == self.dtype else as_array(stored).astype(self.dtype)

    @property
    def stored(self) -> Data:
        """A view, in the block's type."""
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


def shortened(value: Any, axis: int, length: int) -> Any:
    """The start of an array along `axis`, which is no copy if that is the axis that it grows on."""
    if isinstance(value, GrowingArray) and value.axis == axis:
        return value.shortened(length)
    index = (*[np.s_[:]] * axis, np.s_[:length])
    return viewed(as_data(plain(value)), lambda x: x[index]).copy()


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
            kind, length = (axis, plan.backend.device, alike[0].present.dtype), shape[axis]
            for x, y, _, _, _ in alike:
                if type(past := values[x]) is GrowingArray:
                    block = past.block
                    if (
                        past.shape[axis] == block.taken <= length <= block.room
                        and block.kind == kind
                    ):
                        block.taken, grown[y] = length, GrowingArray(block, shape, past.dtype)
                        values[x] = values[y] = block.memory
    for growth in plan.growths:
        x, y, axis, _, present = growth
        if y not in grown:
            await run.leave_loop()
            past, length = values[x], bound.value(present.dims[axis])
            array = past.stored if type(past) is GrowingArray else past
            grown[y] = GrowingArray.starting_with(array, growth, length, plan.backend)
            values[x] = values[y] = grown[y].block.memory
    for x in only_read:
        if values[x].block.memory.dtype != values[x].dtype:
            await run.leave_loop()
        values[x] = array = values[x].array
        if plan.backend.queue or not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
            await run.leave_loop()
            values[x] = plan.backend.empty(array.shape, array.dtype)
            fill(values[x], array)
    return grown
