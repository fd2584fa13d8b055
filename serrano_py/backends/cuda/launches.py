"""A plan's launches, in the form that makes handing them to CUDA cheap."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.backends.cuda.products import Gemm
from serrano_py.core.caches import BoundedCache
from serrano_py.core.dtypes import Array
from serrano_py.plan.plan import BoundPlan, Plan
from serrano_py.plan.steps import KernelLaunch, View

#: Where a launch's words are, from its first. Those from `RECORD` on are a kernel's arguments.
TILES, CODE, RECORD, NUMBER, OWN = 0, 2, 3, 4, 5


class LaunchTable:
    def __init__(self, plan: Plan) -> None:
        kernels = {n: x for n, x in enumerate(plan.launches) if isinstance(x, KernelLaunch)}
        self.code: dict[int, Any] = {number: x.words[0] for number, x in kernels.items()}
        self.may_fault = any(code.may_fault for code in self.code.values())
        self.multiplies = Gemm in self.code.values()
        #: Where each launch's words begin, and where the last one's end.
        self.offsets: list[Any] = [*plan.offsets, None]
        self._bases = {n: {buffer.base for buffer in x.buffers} for n, x in kernels.items()}
        views = [
            (plan.offsets[number] + CODE + index, word.buffer.base)
            for number, launch in kernels.items()
            for index, word in enumerate(launch.words)
            if isinstance(word, View)
        ]
        self._views, self._view_bases = np.array(views, np.intp).reshape(-1, 2).T
        self._numbers = np.array(list(kernels), np.intp)
        self._starts = np.array(plan.offsets, np.intp)[self._numbers]
        self._pieces = BoundedCache[Any, list[tuple[range, bool]]](4 * len(plan.steps))

    @classmethod
    def of(cls, plan: Plan) -> LaunchTable:
        table: LaunchTable = plan.derived.get(cls) or plan.derived.setdefault(cls, cls(plan))
        return table

    def words(self, bound: BoundPlan, addresses: Sequence[int], record: int) -> Array:
        """The table for one run, whose arrays are at these `addresses`."""
        words = bound.table.copy()
        words[self._views] += np.array(addresses, np.int64)[self._view_bases]
        words[self._starts + RECORD] = record
        words[self._starts + NUMBER] = self._numbers
        return words

    def pieces(self, launches: range, moving: frozenset[int]) -> list[tuple[range, bool]]:
        """`launches` cut into ranges, each with whether it avoids the `moving` arrays.

        Those have another address in each run, so only a range that avoids them can be a CUDA
        graph.
        """
        if (found := self._pieces.get((launches, moving))) is None:
            groups = itertools.groupby(launches, lambda n: moving.isdisjoint(self._bases[n]))
            listed = [(list(group), is_steady) for is_steady, group in groups]
            found = [(range(group[0], group[-1] + 1), is_steady) for group, is_steady in listed]
            self._pieces.put((launches, moving), found)
        return found
