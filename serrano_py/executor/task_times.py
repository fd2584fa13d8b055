"""A copy of a run's ledger (`codegen/ledger.py`), in the form from which records are made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from serrano_py.core.caches import cached_property
from serrano_py.core.dtypes import Array
from serrano_py.executor.schedule import NativeLoop
from serrano_py.runs.records import ThreadPart


class TaskTimes:
    """A ledger as lists by task, in seconds."""

    def __init__(self, tallies: Array, parts: Array) -> None:
        self.thread: list[int] = tallies["thread"].view(np.uint64).tolist()
        self.start, self.end, self.busy = _seconds(tallies)
        self.sharers = [1] * len(tallies)
        self._rows = parts

    @cached_property
    def parts(self) -> list[list[ThreadPart]]:
        if not len(rows := self._rows):  # a GPU's queue, which one thread feeds
            return [[x] for x in map(ThreadPart, self.thread, self.start, self.end, self.busy)]
        found: list[list[ThreadPart]] = [[] for _ in self.thread]
        parts = map(ThreadPart, rows["thread"].view(np.uint64).tolist(), *_seconds(rows))
        for task, part in zip(rows["task"].tolist(), parts, strict=True):
            found[task].append(part)
        return found

    def share_out(self, loop: NativeLoop, sampled: Sequence[int]) -> None:
        """Divide the time of a native loop's head among the tasks of its body.

        The head runs short iterations itself, and times only a sample of them. `sampled` holds
        those times, for the head and then for each task, and the total is divided in their
        proportions.
        """
        if not any(sampled[1:]):
            return
        head, total = loop.head, sum(sampled)
        busy, parts = self.busy[head], self.parts[head]
        end = max([self.end[head], *(part.end for part in parts)])
        self.busy[head], self.parts[head] = 0, []
        for task, own in enumerate(sampled, head):
            self.thread[task], self.start[task] = self.thread[head], self.start[head]
            self.end[task] = max(self.end[task], end)
            self.busy[task] += busy * own / total
            self.parts[task] += [part._replace(busy=part.busy * own / total) for part in parts]


class PartsIn:
    """Each thread's share of some tasks. Only a timeline needs this, so it is unpacked lazily."""

    __slots__ = ("_tasks", "_times")

    def __init__(self, times: TaskTimes, tasks: Sequence[int]) -> None:
        self._times, self._tasks = times, tasks

    def __iter__(self) -> Iterator[ThreadPart]:
        return (part for task in self._tasks for part in self._times.parts[task])


def _seconds(rows: Array) -> list[list[float]]:
    return [(rows[name] / 1e9).tolist() for name in ("start", "end", "busy")]
