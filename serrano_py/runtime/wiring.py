"""A plan's steps as the entries that the native walker knows.

The walker has no notion of a delegate. A watched step simply has an entry for Python before its
launches, and another after them.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from typing import NamedTuple

import numpy as np

from serrano_py.backends.cpu.state import Entry, walk_memory
from serrano_py.compiler.plan import Plan
from serrano_py.compiler.steps import KernelLaunch, PythonLaunch, Step
from serrano_py.graph.control import ControlFlow, is_watched


class Watch(enum.IntEnum):
    """Which steps are told to delegates."""

    NONE = enum.auto()
    OWN = enum.auto()
    ALL = enum.auto()


class Edge(enum.Enum):
    BEGIN = enum.auto()
    END = enum.auto()


class Action(NamedTuple):
    """What one entry does."""

    step: Step
    work: KernelLaunch | PythonLaunch | Edge


class Wiring:
    def __init__(self, plan: Plan, watch: Watch) -> None:
        self.watch = watch
        self.actions: list[Action] = []
        first, last = [], []
        for step in plan.steps:
            own = step.source is not None and is_watched(step.source)
            watched = watch is Watch.ALL or (watch is Watch.OWN and own)
            works = [Edge.BEGIN, *step.launches, Edge.END] if watched else step.launches
            first.append(len(self.actions))
            self.actions += [Action(step, work) for work in works]
            last.append(len(self.actions) - 1)
        works = [action.work for action in self.actions]
        self.has_edges = any(isinstance(work, Edge) for work in works)
        self.calls_python = any(isinstance(work, PythonLaunch) for work in works)
        self.steers = any(
            isinstance(work, PythonLaunch) and isinstance(work.operator, ControlFlow)
            for work in works
        )
        #: The entries that are the plan's launches; and each step's first and last of those.
        self.launches = np.flatnonzero([not isinstance(work, Edge) for work in works])
        self.starts = np.array([i + isinstance(works[i], Edge) for i in first], np.intp)
        self.ends = np.array([i - isinstance(works[i], Edge) for i in last], np.intp)

        waits, successors = [1] * len(works), [[index + 1] for index in range(len(works))]
        for entry in last:
            successors[entry] = []
        for index in reversed(range(len(plan.steps))):  # the last to be made ready runs first
            waits[first[index]] = len(plan.steps[index].after)
            for before in plan.steps[index].after:
                successors[last[before]].append(first[index])
        offsets = dict(zip(plan.launches, plan.offsets, strict=True))
        entries, lists = (Entry * len(works))(), list[int]()
        start = ctypes.sizeof(entries) // 8
        for index, work in enumerate(works):
            entries[index] = Entry(
                launch=offsets[work] if isinstance(work, KernelLaunch) else -1,
                waits=waits[index],
                first_successor=start + len(lists),
                end_successor=start + len(lists) + len(successors[index]),
                glued=work is Edge.END or (index > 0 and works[index - 1] is Edge.BEGIN),
            )
            lists += successors[index]
        self._words = np.concatenate(
            [np.frombuffer(bytes(entries), np.int64), np.array(lists, np.int64)]
        )
        self.address: int = self._words.ctypes.data
        self.memory = walk_memory(1 << len(works).bit_length())

    @functools.cached_property
    def stretches(self) -> list[range | int]:
        """The entries in order: one that Python runs by its number, and kernels as launches."""
        found: list[range | int] = []
        launch = 0
        for entry, (_, work) in enumerate(self.actions):
            if not isinstance(work, KernelLaunch):
                found.append(entry)
            elif found and isinstance(last := found[-1], range):
                found[-1] = range(last.start, launch + 1)
            else:
                found.append(range(launch, launch + 1))
            launch += not isinstance(work, Edge)
        return found


def wiring_of(plan: Plan, watch: Watch) -> Wiring:
    wiring: Wiring = plan.prepared.get(watch) or plan.prepared.setdefault(
        watch, Wiring(plan, watch)
    )
    return wiring
