"""One pass through a plan: its native state, and the entries that come back to Python."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from serrano_py.backends.cpu.state import Fault, Progress, WalkState
from serrano_py.compiler.plan import Binding
from serrano_py.compiler.steps import Home, PythonLaunch, Step, View
from serrano_py.core import inference, settings
from serrano_py.core.containers import unboxed
from serrano_py.core.dtypes import Array, dense
from serrano_py.core.errors import InputError
from serrano_py.core.tensor import Tensor
from serrano_py.graph.autodiff import GradientOperator
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.values import is_pure
from serrano_py.operators.random import RandomOperator
from serrano_py.runtime.execution import Execution
from serrano_py.runtime.fibers import Fiber, Job, Task
from serrano_py.runtime.listeners import listeners_of, merged
from serrano_py.runtime.notices import Notice
from serrano_py.runtime.pool import Pool, Walks, walk_here
from serrano_py.runtime.resources import usable_memory
from serrano_py.runtime.run import StepRecord
from serrano_py.runtime.wiring import Edge, Watch, Wiring
from serrano_py.scalar.numpy_form import ZERO_DIVISOR, out_of_range

_PROGRESS = np.dtype(Progress)


class Nesting(Protocol):
    """What a step needs of the run around its walk."""

    @property
    def draw(self) -> Any: ...

    def steer(
        self, launch: PythonLaunch, op: ControlFlow, inputs: list[Array]
    ) -> Fiber[list[Array]]:
        """The results of `op`, whose bodies run as further walks."""


class Walk:
    """`arrays` are the run's memory, in the order of the plan's bases."""

    def __init__(
        self,
        execution: Execution,
        binding: Binding,
        wiring: Wiring,
        watch: Watch,
        arrays: list[Any],
        nesting: Nesting | None,
    ) -> None:
        self._nesting = nesting
        self._execution, self._binding, self._wiring, self._watch = (
            execution,
            binding,
            wiring,
            watch,
        )
        self.arrays, self._pinned = arrays, tuple(arrays)
        self.entries = len(wiring.actions)
        self.memory = bytearray(wiring.state_bytes)
        state = self._state = WalkState.from_buffer(self.memory)
        address = self.address = ctypes.addressof(state)
        state.wiring, state.table = wiring.address, binding.table_address
        state.arrays = id(self._pinned) + tuple.__basicsize__
        state.progress, state.ready = (
            address + wiring.progress_offset,
            address + wiring.ready_offset,
        )
        self._walks: Walks | None = None
        self._resume: Job | None = None
        self._notices: dict[Step, Notice] = {}
        self._late_bytes = 0

    @property
    def is_over(self) -> bool:
        """Whether no thread can touch the run's memory any more."""
        return bool(self._state.retired) or not self.entries

    def run(self, here: bool) -> Fiber[None]:
        execution = self._execution
        if self.entries and here:
            walk_here(self)
        elif self.entries:
            yield self._admit
        execution.detach(self.stop)
        if self._state.fault > Fault.STOPPED:
            execution.stop(self._fault())
        for notice in self._notices.values():
            yield from notice.fail()
        execution.check()

    def _admit(self, resume: Job) -> None:
        self._resume = resume
        self._execution.capacity.pool.admit(self)

    def joined(self, walks: Walks) -> None:
        """The walk is in a native list now, and so can be stopped."""
        self._walks = walks
        self._execution.attach(self.stop)
        if self._state.retired:
            self._execution.detach(self.stop)

    def resume(self) -> None:
        resume, self._resume = self._resume, None
        assert resume is not None
        resume()

    def stop(self) -> None:
        walks = self._walks
        if walks and walks.native.stop(walks.address, self.address) and isinstance(walks, Pool):
            walks.retire(self.address)

    def enter(self, entry: int) -> bool:
        """Run one of Python's entries. False if it has had to park, and will settle itself."""
        fiber = self._perform(entry)
        arrange = next(fiber, None)
        if arrange is None:
            return True

        def rest() -> Fiber[None]:
            yield arrange
            yield from fiber

        def settle(result: None, error: BaseException | None) -> None:
            pool = self._execution.capacity.pool
            if pool.native.settle(pool.address, self.address, entry):
                pool.retire(self.address)

        Task(rest(), settle)()
        return False

    def _perform(self, entry: int) -> Fiber[None]:
        step, work = self._wiring.actions[entry]
        try:
            if work is Edge.BEGIN:
                self._execution.check()
                yield from self._open_notice(step).begin()
            elif work is Edge.END:
                self._break_at(step)
                yield from self._notices[step].end(lambda: self._results_of(step))
                del self._notices[step]
            elif isinstance(work, PythonLaunch):
                self._execution.check()
                yield from self._forward(work)
        except BaseException as error:
            self._execution.stop(error)
            self.stop()  # in case the run was stopped already, and has yet to reach this walk

    def _forward(self, launch: PythonLaunch) -> Fiber[None]:
        op, binding = launch.operator, self._binding
        assert self._nesting is not None
        if is_pure(op) or isinstance(op, ControlFlow):
            inputs = [binding.array(view, self.arrays) for view in launch.inputs]
        else:
            inputs = self._copies(launch.inputs)
        if settings.holds_sizes(op):
            variables = (size.atom for size in binding.plan.section.variables if size.atom)
            op = settings.with_sizes(op, dict(zip(variables, binding.sizes, strict=True)))
        if isinstance(op, ControlFlow):
            results = yield from self._nesting.steer(launch, op, inputs)
        else:
            if isinstance(op, RandomOperator):
                op = settings.replace(op, latest_draw=self._nesting.draw)
            results = self._execution.call(inference.forward_within, self._room(launch), op, inputs)
        for view, result in zip(launch.outputs, results, strict=True):
            if view.buffer.home is Home.LATE:
                self.arrays[view.buffer.base] = dense(np.array(result, order="C"))
                self._late_bytes += result.nbytes
            elif result.shape == binding.shape(view):
                binding.array(view, self.arrays)[...] = result
            else:
                raise InputError(
                    f"{inference.title(op)}: infer promised the shape {binding.shape(view)},"
                    f" and forward gave {result.shape}."
                )

    def _room(self, launch: PythonLaunch) -> int:
        """The bytes that a NumPy form may return. One whose size the plan lacks is copied too."""
        left = max(usable_memory() - self._binding.nbytes - self._late_bytes, 0)
        return left // 2 if any(y.buffer.home is Home.LATE for y in launch.outputs) else left

    def _copies(self, views: Sequence[View]) -> list[Array]:
        """Arrays that a user's code may keep, although the arena will be used again."""
        arrays = [self._binding.array(view, self.arrays) for view in views]
        return [array.copy() for array in arrays]

    def _open_notice(self, step: Step) -> Notice:
        op, execution = step.operator, self._execution
        listeners = execution.listeners if self._watch is Watch.ALL else []
        if step.source is not None:
            listeners = merged(listeners_of(op.computation_delegate), listeners)
        subject = op.primal if isinstance(op, GradientOperator) else op
        notice = self._notices[step] = Notice(execution, listeners, subject, _is_gradient(step))
        return notice

    def _results_of(self, step: Step) -> Any:
        names, op = step.output_names, step.operator
        if isinstance(op, GradientOperator) and step.source is not None:
            names = op.names_of_results(step.source.inputs)
        pairs = zip(map(unboxed, self._copies(step.outputs)), names, strict=True)
        tensors = [
            Tensor(array, name)  # a sequence shows as its tensors, and an absent optional as none
            for value, name in pairs
            for array in (value if isinstance(value, list) else [] if value is None else [value])
        ]
        if not _is_gradient(step):
            return tensors
        grads: dict[str, Tensor] = {}
        for name, tensor in zip(names, tensors, strict=True):
            grads[name] = Tensor(grads[name] + tensor, name) if name in grads else tensor
        return grads

    def _break_at(self, step: Step) -> None:
        node = step.source
        if node is not None and node.breakpoint is not None:
            arrays = self._copies(step.inputs), self._copies(step.outputs)
            self._execution.call(node.breakpoint, node, *arrays)

    def _fault(self) -> BaseException:
        state = self._state
        step = self._wiring.actions[state.fault_entry].step
        culprit = step.kind if step.label == step.kind else f"{step.kind} {step.label!r}"
        if state.fault == Fault.NO_MEMORY:
            return MemoryError(f"{culprit}: there is no memory left for its scratch space.")
        if state.fault == Fault.ZERO_DIVISOR:
            return InputError(f"{culprit}: {ZERO_DIVISOR}")
        return InputError(f"{culprit}: {out_of_range(state.bad_index, state.bad_length)}")


def _is_gradient(step: Step) -> bool:
    return step.is_backward or isinstance(step.operator, GradientOperator)


class WalkLedger:
    """Reads a walk's progress from the counters that the walker keeps anyway."""

    def __init__(self, binding: Binding, wiring: Wiring, memory: bytearray, share: float) -> None:
        self._binding, self._wiring, self._memory, self.share = binding, wiring, memory, share

    def _progress(self) -> Array:
        wiring = self._wiring
        snapshot = bytes(self._memory[wiring.progress_offset : wiring.ready_offset])
        return np.frombuffer(snapshot, _PROGRESS)

    @property
    def total(self) -> int:
        return len(self._binding.plan.steps)

    @property
    def completed(self) -> int:
        return int(np.count_nonzero(self._progress()["end"][self._wiring.ends]))

    @property
    def fraction(self) -> float:
        progress = self._progress()
        launches = self._wiring.launches
        done, tiles = progress["done"][launches].tolist(), progress["tiles"][launches].tolist()
        spent = sum(
            c * d / t for c, d, t in zip(self._binding.costs, done, tiles, strict=True) if d
        )
        return float(spent / max(self._binding.cost, 1))

    def records(self, run_id: int) -> list[StepRecord]:
        progress, wiring = self._progress(), self._wiring
        threads, starts = (progress[name][wiring.starts].tolist() for name in ("thread", "start"))
        ends = progress["end"][wiring.ends].tolist()
        return [
            StepRecord(run_id, step.label, step.kind, step.nodes, thread, start / 1e9, end / 1e9)
            for step, thread, start, end in zip(
                self._binding.plan.steps, threads, starts, ends, strict=True
            )
            if end
        ]
