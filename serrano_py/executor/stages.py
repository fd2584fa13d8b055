"""A plan as a shortcut runs it: kernels, and between them Python's steps on strings and maps.

A tabular model may look its strings up, run kernels, and end in a label and a map. The walker could
come back to Python for each such step, but that takes the bookkeeping of a run. So the steps are
sorted into *stages*, which are Python's and the kernels' in turn, with each step in the earliest
that its predecessors allow. Most plans are one stage of kernels, and few have more than three.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from ctypes import addressof
from typing import Any

import numpy as np
from numpy import ndarray

from serrano_py.codegen.abi import RunState
from serrano_py.core.errors import InputError
from serrano_py.executor.schedule import Schedule, Watch, schedule_of
from serrano_py.executor.visits import visit
from serrano_py.plan.plan import BoundPlan, Plan
from serrano_py.plan.steps import KernelLaunch, PythonLaunch, Step, View, is_late
from serrano_py.pool.threads import Pool, walk_here


def can_be_staged(plan: Plan) -> bool:
    """Whether each step is kernels or one call that can be staged, and no delegate watches any."""
    schedule = schedule_of(plan, Watch.OWN)
    if not schedule.calls_python:
        return schedule.is_only_kernels
    return not schedule.has_edges and all(
        isinstance(launch, KernelLaunch) or (launch.can_be_staged and len(step.launches) == 1)
        for step in plan.steps
        for launch in step.launches
    )


def stages_of(bound: BoundPlan) -> list[Kernels | PythonCall]:
    plan = bound.plan
    if (whole := schedule_of(plan, Watch.OWN)).is_only_kernels:
        return [Kernels(bound, whole, bound.cost)]
    numbers: list[int] = []  # Python's stages are the even ones
    members = defaultdict(list)
    for index, step in enumerate(plan.steps):
        number = max((numbers[each] for each in step.after), default=0)
        numbers.append(number + (number % 2 != _is_kernels(step)))
        members[numbers[-1]].append(index)
    stages: list[Kernels | PythonCall] = []
    for number, indices in sorted(members.items()):
        launches = [launch for index in indices for launch in plan.steps[index].launches]
        stages += [PythonCall(bound, each) for each in launches if isinstance(each, PythonLaunch)]
        if number % 2:
            cost = sum(bound.value(launch.cost) for launch in launches)
            stages.append(Kernels(bound, Schedule(plan, Watch.NONE, indices), cost))
    return stages


def _is_kernels(step: Step) -> bool:
    return isinstance(step.launches[0], KernelLaunch)


class Kernels:
    """A stage for the walker. `blank` is the state of a run of it, without the arrays."""

    def __init__(self, bound: BoundPlan, schedule: Schedule, cost: int) -> None:
        self._schedule = schedule
        self.blank = RunState(schedule.address, bound.table_address, len(schedule.actions))
        self.blank_address = addressof(self.blank)
        self.runs_inline = cost < bound.plan.backend.inline_threshold
        self.is_parallel = not self.runs_inline or bound.width(2) > 1

    def walk(self, pool: Pool | None, arrays: int) -> bool:
        """As a guest of the pool, or else alone. Returns whether the run has ended well."""
        blank = self.blank
        state = self._schedule.memory(blank.schedule, blank.table, blank.tasks, arrays)
        has_visited = self.is_parallel and visit(pool, self._schedule, state, self.runs_inline)
        if self.runs_inline and not has_visited:
            walk_here(addressof(state))
        return bool(state.retired and not state.fault)


class PythonCall:
    """One call of a NumPy form, without the checks that a run of these shapes has passed."""

    def __init__(self, bound: BoundPlan, launch: PythonLaunch) -> None:
        self._forward = bound.operator_of(launch).forward
        self._inputs = [_place(bound, view) for view in launch.inputs]
        (result,) = launch.outputs
        self._result, self._dtype = _place(bound, result), result.dtype

    def call(self, arrays: list[Any]) -> bool:
        """Returns whether it has ended well."""
        inputs = []
        for base, shape, dtype, offset, strides in self._inputs:
            whole = arrays[base]
            inputs.append(whole if dtype is None else ndarray(shape, dtype, whole, offset, strides))
        try:
            (result,) = self._forward(*inputs)
        except InputError:
            return False
        base, shape, dtype, offset, strides = self._result
        if dtype is None:
            arrays[base] = result if type(result) is ndarray else np.asarray(result, self._dtype)
        else:
            ndarray(shape, dtype, arrays[base], offset, strides)[...] = result
        return True


def _place(bound: BoundPlan, view: View) -> tuple[int, Any, Any, int, Sequence[int]]:
    """Which of a run's arrays holds `view`, and where. No dtype means that it is that array."""
    if is_late(view.dtype):
        return view.buffer.base, (), None, 0, ()
    strides = [bound.value(stride) * view.dtype.itemsize for stride in view.layout.strides]
    return view.buffer.base, bound.shape(view), view.dtype, bound.value(view.byte_offset), strides
