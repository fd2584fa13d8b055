"""A plan's steps as the graph of tasks that the native walker knows.

The walker has no notion of a delegate. A watched step simply has a task for Python before its
launches, and another after them.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from serrano_py.codegen.abi import Task, run_memory
from serrano_py.core.caches import cached_property
from serrano_py.core.sizes import Dim
from serrano_py.graph.control import ControlFlow, is_watched
from serrano_py.graph.values import is_pure
from serrano_py.plan.plan import Plan
from serrano_py.plan.steps import KernelLaunch, Launch, PythonLaunch, Step


class Watch(enum.IntEnum):
    """Which steps are told to delegates: OWN are those whose operators have delegates."""

    NONE = enum.auto()
    OWN = enum.auto()
    ALL = enum.auto()


class Edge(enum.Enum):
    BEGIN = enum.auto()
    END = enum.auto()


class Action(NamedTuple):
    """What one task does."""

    step: Step
    work: KernelLaunch | PythonLaunch | Edge


class StepTasks(NamedTuple):
    """A step as a profile shows it: its own tasks, and the steps of each body in it.

    Each body comes with the task whose `iterations` in the ledger say whether it has run.
    """

    step: Step
    tasks: list[int]
    bodies: list[tuple[int, list[StepTasks]]]


class NativeLoop(NamedTuple):
    """A loop's first task and its last, and the tasks and loops between them."""

    head: int
    exit: int
    nest: list[int | NativeLoop]
    is_conditional: bool


class Schedule:
    def __init__(self, plan: Plan, watch: Watch, part: Sequence[int] | None = None) -> None:
        """With `part`, only the steps at those indices. All that they wait for besides is done."""
        positions = {index: n for n, index in enumerate(part or range(len(plan.steps)))}
        steps = self._steps = [plan.steps[index] for index in positions]
        self.watch = watch
        self.actions: list[Action] = []
        first, last = [], []
        for step in steps:
            own = step.source is not None and is_watched(step.source)
            watched = watch is Watch.ALL or (watch is Watch.OWN and own)
            works = [Edge.BEGIN, *step.launches, Edge.END] if watched else step.launches
            first.append(len(self.actions))
            self.actions += [Action(step, work) for work in works]
            last.append(len(self.actions) - 1)
        works = [action.work for action in self.actions]
        self.untimed = [*map(_is_untimed, works)]
        self.awaited_steps = [index for index, step in enumerate(steps) if step.awaits]
        self.has_edges = any(isinstance(work, Edge) for work in works)
        self.calls_python = any(isinstance(work, PythonLaunch) for work in works)
        self.is_only_kernels = bool(works) and not (self.has_edges or self.calls_python)
        self.calls_user = any(
            isinstance(work, PythonLaunch) and not is_pure(work.operator) for work in works
        )
        self.interprets = any(
            isinstance(work, PythonLaunch) and isinstance(work.operator, ControlFlow)
            for work in works
        )
        #: The tasks that are the plan's launches; and each step's last of those.
        self.launches = np.flatnonzero([not isinstance(work, Edge) for work in works])
        self.ends = np.array([i - isinstance(works[i], Edge) for i in last], np.intp)

        waits, successors = [1] * len(works), [[index + 1] for index in range(len(works))]
        for task in last:
            successors[task] = []
        for index in reversed(range(len(steps))):  # the last to be made ready runs first
            after = [positions[each] for each in steps[index].after if each in positions]
            waits[first[index]] = len(after)
            for before in after:
                successors[last[before]].append(first[index])
        numbers = self._numbers = {work: index for index, work in enumerate(works)}
        exits = {}
        for end, work in enumerate(works):
            if isinstance(work, KernelLaunch) and work.closes is not None:
                head = numbers[work.closes]
                successors[end - 1], exits[head] = [head], end

        offsets = dict(zip(plan.launches, plan.offsets, strict=True))
        shared = {plan.launches[number]: offset for number, offset in plan.shared_offsets.items()}
        tasks, lists = (Task * len(works))(), list[int]()
        start = ctypes.sizeof(tasks) // 8
        for index, work in enumerate(works):
            tasks[index] = Task(
                launch=offsets[work] if isinstance(work, KernelLaunch) else -1,
                shared=shared.get(work, 0) if isinstance(work, KernelLaunch) else 0,
                untimed=self.untimed[index],
                waits=waits[index],
                first_successor=start + len(lists),
                end_successor=start + len(lists) + len(successors[index]),
                exit=exits.get(index, 0),
                glued=work is Edge.END or (index > 0 and works[index - 1] is Edge.BEGIN),
            )
            lists += successors[index]
        self._words = np.concatenate(
            [np.frombuffer(bytes(tasks), np.int64), np.array(lists, np.int64)]
        )
        self.address: int = self._words.ctypes.data
        self.memory = run_memory(1 << len(works).bit_length())
        #: How many of its next runs may not be guests of a pool. Threads may race to count it down.
        self.visits_to_forgo = 0

    @cached_property
    def stretches(self) -> list[range | int]:
        """The tasks in order: one that Python runs by its number, and kernels as launches."""
        found: list[range | int] = []
        launch = 0
        for task, (_, work) in enumerate(self.actions):
            if not isinstance(work, KernelLaunch):
                found.append(task)
            elif found and isinstance(last := found[-1], range):
                found[-1] = range(last.start, launch + 1)
            else:
                found.append(range(launch, launch + 1))
            launch += not isinstance(work, Edge)
        return found

    @cached_property
    def tilings(self) -> set[tuple[Dim, Dim]]:
        """The effort and the tiles of each kernel. Layers repeat, so few are different."""
        pairs = zip(self.efforts, self.actions, strict=True)
        return {(effort, x.tiles) for effort, (_, x) in pairs if isinstance(x, KernelLaunch)}

    # For logs.

    @cached_property
    def steps(self) -> list[StepTasks]:
        return [_tasks_of(step, self._numbers) for step in self._steps]

    @cached_property
    def nest(self) -> list[int | NativeLoop]:
        """The tasks that are launches, with those of each loop gathered in it."""
        found: list[int | NativeLoop] = []
        for task, (_, work) in enumerate(self.actions):
            if isinstance(work, KernelLaunch) and work.closes is not None:
                start = found.index(head := self._numbers[work.closes])
                found[start:] = [NativeLoop(head, task, found[start + 1 :], work.is_conditional)]
            elif not isinstance(work, Edge):
                found.append(task)
        return found

    @cached_property
    def loops(self) -> list[NativeLoop]:
        """At any depth."""
        found = [each for each in self.nest if isinstance(each, NativeLoop)]
        for loop in found:
            found.extend(each for each in loop.nest if isinstance(each, NativeLoop))
        return found

    @cached_property
    def efforts(self) -> list[Dim]:
        """Each task's weight in the progress of its plan, or of an iteration of its loop."""
        return [
            0 if isinstance(work, Edge) else work.cost if work.effort is None else work.effort
            for _, work in self.actions
        ]


def _tasks_of(step: Step, numbers: Mapping[Launch | Edge, int]) -> StepTasks:
    bodies: list[tuple[int, list[StepTasks]]] = []
    inside: set[Launch] = set()
    for launch in reversed(step.launches):  # so that a body comes before those inside it
        if isinstance(launch, KernelLaunch) and launch.body and launch not in inside:
            steps = [_tasks_of(x, numbers) for x in launch.body]
            bodies.append((numbers[launch.closes or launch], steps))
            inside.update(inner for each in launch.body for inner in each.launches)
    return StepTasks(step, [numbers[x] for x in step.launches if x not in inside], bodies)


def _is_untimed(work: KernelLaunch | PythonLaunch | Edge) -> bool:
    """Whether `work` is a user's code, or anything else whose time the plan does not bound."""
    if isinstance(work, PythonLaunch):
        return not is_pure(work.operator) or isinstance(work.operator, ControlFlow)
    return isinstance(work, Edge)


def schedule_of(plan: Plan, watch: Watch) -> Schedule:
    schedule: Schedule = plan.derived.get(watch) or plan.derived.setdefault(
        watch, Schedule(plan, watch)
    )
    return schedule
