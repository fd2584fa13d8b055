"""Arrays with room to grow along one axis, and how a run gets at that room."""

from __future__ import annotations

import operator
from collections.abc import Sequence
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
    def starting_with(
        arrays: Sequence[Data], shape: tuple[int, ...], dtype: DType, axis: int, backend: Backend
    ) -> list[GrowingArray]:
        """One of this `shape` for each of `arrays`, whose further rows have yet to be written.

        They share one allocation, so that the KV cache of a long text lies on huge pages.
        """
        length, others = shape[axis], (*shape[:axis], *shape[axis + 1 :])
        memory, grown = backend.empty((len(arrays), _room_for(length), *others), dtype), []
        for index, array in enumerate(arrays):
            block = _Block(viewed(memory, operator.itemgetter(index)), axis, length)
            fill(GrowingArray(block, array.shape, dtype).array, array)
            grown.append(GrowingArray(block, shape, dtype))
        return grown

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
            for x, y, _, _, _ in alike:
                if type(past := values[x]) is GrowingArray:
                    block = past.block
                    if (
                        past.shape[axis] == block.taken <= length <= block.room
                        and block.kind == kind
                    ):
                        block.taken, grown[y] = length, GrowingArray(block, shape, past.dtype)
                        values[x] = values[y] = block.memory
    for alike in plan.alike_growths:
        if left := [growth for growth in alike if growth.output not in grown]:
            await run.leave_loop()
            pasts, (_, _, axis, _, present) = [plain(values[x]) for x, *_ in left], left[0]
            presents = GrowingArray.starting_with(
                pasts, bound.shape(present), present.dtype, axis, plan.backend
            )
            for (x, y, *_), array in zip(left, presents, strict=True):
                grown[y] = array
                values[x] = values[y] = array.block.memory
    for x in only_read:
        values[x] = array = values[x].array
        if plan.backend.queue or not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
            await run.leave_loop()
            values[x] = plan.backend.empty(array.shape, array.dtype)
            fill(values[x], array)
    return grown
