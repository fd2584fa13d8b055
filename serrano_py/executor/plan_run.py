"""The part of a plan's run that is the same on every device: the tasks that Python performs.

Those are the operators without a kernel, interpreted branches and loops, and the callbacks before
and after a step that a delegate watches.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from serrano_py.core import inference, settings
from serrano_py.core.containers import tensors_in, unboxed
from serrano_py.core.device_arrays import Data, DeviceArray
from serrano_py.core.dtypes import Array, dense, read_only
from serrano_py.core.errors import InputError
from serrano_py.core.faults import Fault
from serrano_py.core.host import usable_memory
from serrano_py.core.operator import Operator
from serrano_py.core.tensor import Tensor, result_tensor
from serrano_py.executor.logs import InterpreterLog, PlanLog
from serrano_py.executor.schedule import Edge, Schedule, Watch
from serrano_py.graph.autodiff import GradientOperator
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.values import is_pure
from serrano_py.operators.random import RandomOperator
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.segment import DRAW
from serrano_py.plan.steps import Home, KernelLaunch, NamedView, PythonLaunch, Step, View
from serrano_py.pool.batching import BatchQueue
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.dispatch import StepCallbacks
from serrano_py.runs.listeners import listeners_of, merged
from serrano_py.scalar.numpy_form import ZERO_DIVISOR, no_class, out_of_range


class Nesting(NamedTuple):
    """Where in a run a plan is, for admission and for delegates that see inside bodies."""

    #: The iterations of the loops around it, in words, from the innermost outwards.
    iterations: str = ""
    #: Whether one of those, or a branch around it, is a gradient's work.
    is_backward: bool = False
    #: The number of its segment in each graph around it, from the outermost inwards.
    stage: tuple[int, ...] = (0,)

    def following(self) -> Nesting:
        """The nesting of the next segment of the same graph."""
        return self._replace(stage=(*self.stage[:-1], self.stage[-1] + 1))

    def inside(self, op: ControlFlow, iteration: int, ordinal: int) -> Nesting:
        """That of a body of `op`. `ordinal` is one more than its row, or 0 for a branch's."""
        if not ordinal:
            return self
        row = f" (row {ordinal - 1})" * (ordinal - 1 != iteration)  # a scan may go backwards
        own = f", in iteration {iteration}{row} of {inference.title(op)}"
        return self._replace(iterations=own + self.iterations)


OUTERMOST = Nesting()


class PlanRun:
    """One pass through a plan. A subclass runs the kernels, and gives Python access to tensors."""

    #: Runs a branch or a loop that was not compiled into the plan, and gives its results.
    interpret: Callable[
        [PythonLaunch, ControlFlow, list[Data], InterpreterLog | None, Nesting],
        Awaitable[list[Data]],
    ]
    nesting = OUTERMOST
    #: The queue in which it waits for other runs, if it is to be batched.
    batches: BatchQueue | None = None
    #: The caller's arrays for the outputs, which it may write (`executor/targets.py`).
    targets: Sequence[Any] = ()
    #: What Python's steps have allocated beyond the plan's own memory.
    _late_bytes = 0
    _log: PlanLog | None = None

    def __init__(
        self, run: ActiveRun, bound: BoundPlan, schedule: Schedule, values: dict[Symbol, Any]
    ) -> None:
        """`values` holds the plan's feeds, and its results are added to it."""
        self._run, self._bound, self.schedule, self._values = run, bound, schedule, values
        self._begun: dict[Step, StepCallbacks] = {}

    def write_to(self, log: PlanLog) -> None:
        """Record the times of the work to come in `log`."""
        self._log = log

    async def compute(self, constants: list[Any], run_inline: bool) -> None:
        """Run the plan.

        `run_inline` says that it is short, and that this thread may do the work.
        """
        raise NotImplementedError

    def _read(self, view: View) -> Array:
        """The tensor, which may share the run's memory."""
        raise NotImplementedError

    def _lend(self, view: View) -> Data:
        """The tensor for the bodies of a branch or a loop, which run on the same device."""
        return self._read(view)

    def _write(self, view: View, array: Any) -> None:
        """`array` is on a GPU only if it comes from a body, and so only in a run there."""
        raise NotImplementedError

    def _error(self, fault: int, task: int, index: int, length: int) -> Exception:
        """The exception for a kernel's fault code. `index` and `length` describe a bad index."""
        step, launch = self.schedule.actions[task]
        suspects = (each.suspect or (each.kind, each.label) for each in step.path_to(launch))
        culprit = " in ".join(
            kind if label == kind else f"{kind} {label!r}" for kind, label in suspects
        )
        if fault == Fault.NO_MEMORY:
            return MemoryError(f"{culprit}: there is no memory left for its scratch space.")
        assert isinstance(launch, KernelLaunch)
        if fault == Fault.FAILED_ASSERTION:
            return InputError(f"{culprit}: {launch.problem}")
        if fault == Fault.BAD_CLASS:
            return InputError(f"{culprit}: {no_class(launch.noun or 'value', index, length)}")
        problem = ZERO_DIVISOR if fault == Fault.ZERO_DIVISOR else out_of_range(index, length)
        return InputError(f"{culprit}: {problem}")

    async def _unwind(self) -> None:
        """Tell delegates that the steps which a stopped run has begun have failed, and raise."""
        for callbacks in self._begun.values():
            await callbacks.fail()
        self._run.check()

    async def _perform(self, task: int) -> None:
        step, work = self.schedule.actions[task]
        if work is Edge.BEGIN:
            self._run.check()
            self._begun[step] = self._callbacks_for(step)
            await self._begun[step].begin()
        elif work is Edge.END:
            self._break_at(step)
            await self._begun[step].end(lambda: self._results_of(step))
            del self._begun[step]
        elif isinstance(work, PythonLaunch):
            self._run.check()
            await self._forward(task, work)

    # Steps without a kernel.

    async def _forward(self, task: int, launch: PythonLaunch) -> None:
        op, bound = self._bound.operator_of(launch), self._bound
        results: Sequence[Data]
        if isinstance(op, ControlFlow):
            log = None if self._log is None else self._log.interpreter(task, launch)
            nesting = self.nesting
            if self.schedule.actions[task].step.is_backward:
                nesting = Nesting(nesting.iterations, is_backward=True)
            results = await self.interpret(
                launch, op, [*map(self._lend, launch.inputs)], log, nesting
            )
        else:
            inputs = [*map(self._read, launch.inputs)]
            if not is_pure(op):  # a user's code may keep them, and the arena will be used again
                inputs = [array.copy() for array in inputs]
            if isinstance(op, RandomOperator) and DRAW in self._values:
                op = settings.replace(op, latest_draw=self._values[DRAW][op.draw_index])
            if self.schedule.awaited_steps and inference.is_async(op.forward):
                results = await self._await_forward(op, inputs)
            else:
                results = self._run.call(
                    inference.forward_within, self._memory_left(launch), op, inputs
                )
        for view, result in zip(launch.outputs, results, strict=True):
            if view.buffer.home is Home.LATE and isinstance(result, DeviceArray):
                self._write(view, result.copy())
            elif view.buffer.home is Home.LATE:
                self._write(view, dense(np.array(result, order="C")))
                self._late_bytes += result.nbytes
            elif result.shape == bound.shape(view):
                self._write(view, result)
            else:
                raise InputError(
                    f"{inference.title(op)}: infer promised the shape {bound.shape(view)},"
                    f" and forward gave {result.shape}."
                )

    async def _await_forward(self, op: Operator, inputs: list[Array]) -> list[Array]:
        """The results are copied on the event loop, before another task there can change them."""
        run, results = self._run, list[Array]()
        specs = run.call(inference.infer, op, [*map(inference.spec_of, inputs)], inputs)

        async def forward() -> None:
            given = await op.forward(*map(read_only, inputs))
            results.extend(y.copy() for y in inference.as_promised(op, given, specs))

        run.stand_aside()
        await run.call_on_loop(forward)
        await run.to_pool()
        return results

    def _memory_left(self, launch: PythonLaunch) -> int:
        """The most bytes that a NumPy form may return.

        A result whose size the plan does not know is copied once more, and so gets half of the
        memory.
        """
        planned = self._bound.nbytes if self._bound.plan.backend.queue is None else 0
        left = max(usable_memory() - planned - self._late_bytes, 0)
        return left // 2 if any(y.buffer.home is Home.LATE for y in launch.outputs) else left

    # What delegates and breakpoints see.

    def _callbacks_for(self, step: Step) -> StepCallbacks:
        op = step.operator
        listeners = self._run.listeners if self.schedule.watch is Watch.ALL else []
        if step.source is not None:
            listeners = merged(listeners_of(op.computation_delegate), listeners)
        subject = op.primal if isinstance(op, GradientOperator) else op
        is_backward = self._is_backward(step)
        return StepCallbacks(self._run, listeners, subject, is_backward, self.nesting.iterations)

    def _is_backward(self, step: Step) -> bool:
        return step.is_backward or self.nesting.is_backward

    def _results_of(self, step: Step) -> list[Tensor] | dict[str, Tensor]:
        values = ((unboxed(self._copy(output)), output.name) for output in step.outputs)
        tensors = [
            result_tensor(array, name) for value, name in values for array in tensors_in(value)
        ]
        if not self._is_backward(step):
            return tensors
        grads: dict[str, Tensor] = {}
        for (_, name, _), tensor in zip(step.outputs, tensors, strict=True):
            grads[name] = Tensor(grads[name] + tensor, name) if name in grads else tensor
        return grads

    def _break_at(self, step: Step) -> None:
        node = step.source
        if node is not None and node.breakpoint is not None:
            inputs, outputs = [*map(self._copy, step.inputs)], [*map(self._copy, step.outputs)]
            self._run.call(node.breakpoint, node, inputs, outputs)

    def _copy(self, value: NamedView) -> Array:
        """A narrow float that is held in float32 comes in its own type, as it would be stored."""
        with np.errstate(over="ignore"):
            return self._read(value.view).astype(value.dtype)
