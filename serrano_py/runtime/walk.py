"""One pass through a plan, as far as it is the same everywhere: the entries that Python runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from serrano_py.compiler.plan import Binding
from serrano_py.compiler.steps import Home, PythonLaunch, Step, View
from serrano_py.core import inference, settings
from serrano_py.core.containers import unboxed
from serrano_py.core.dtypes import Array, dense
from serrano_py.core.errors import InputError
from serrano_py.core.residents import Data, Resident
from serrano_py.core.tensor import Tensor
from serrano_py.graph.autodiff import GradientOperator
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.values import is_pure
from serrano_py.operators.random import RandomOperator
from serrano_py.runtime.execution import Execution
from serrano_py.runtime.fibers import Fiber
from serrano_py.runtime.listeners import listeners_of, merged
from serrano_py.runtime.notices import Notice
from serrano_py.runtime.resources import usable_memory
from serrano_py.runtime.run import Ledger
from serrano_py.runtime.wiring import Edge, Watch, Wiring

Account = Callable[[Ledger], Any]


class Nesting(Protocol):
    """What a step needs of the run around its walk."""

    @property
    def draw(self) -> Any: ...

    def steer(self, launch: PythonLaunch, op: ControlFlow, inputs: list[Data]) -> Fiber[list[Data]]:
        """The results of `op`, whose bodies run as further walks."""


class Walk:
    """A subclass runs the kernels, and says how Python gets at their tensors."""

    def __init__(
        self, execution: Execution, binding: Binding, wiring: Wiring, nesting: Nesting | None
    ) -> None:
        self._execution, self._binding, self._wiring = execution, binding, wiring
        self._nesting = nesting
        self._notices: dict[Step, Notice] = {}
        self._host_bytes = binding.nbytes if binding.plan.backend.queue is None else 0

    def run(
        self, values: dict[Symbol, Any], fixed: list[Any], at_once: bool, account: Account | None
    ) -> Fiber[None]:
        """Add the plan's results to `values`, which hold its feeds. `fixed` are its recipes'.

        `at_once` says that the work is brief, and that this thread may do it.
        """
        raise NotImplementedError

    def _read(self, view: View) -> Array:
        """The tensor, which may share the run's memory."""
        raise NotImplementedError

    def _lend(self, view: View) -> Data:
        """The tensor for the bodies of a branch or a loop, which run on the same device."""
        return self._read(view)

    def _write(self, view: View, array: Any) -> None:
        """`array` is on a GPU only if it comes from a body, and so only in a walk there."""
        raise NotImplementedError

    def _conclude(self) -> Fiber[None]:
        for notice in self._notices.values():
            yield from notice.fail()
        self._execution.check()

    def _perform(self, entry: int) -> Fiber[None]:
        step, work = self._wiring.actions[entry]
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

    def _forward(self, launch: PythonLaunch) -> Fiber[None]:
        op, binding = launch.operator, self._binding
        assert self._nesting is not None
        if settings.holds_sizes(op):
            variables = (size.atom for size in binding.plan.section.variables if size.atom)
            op = settings.with_sizes(op, dict(zip(variables, binding.sizes, strict=True)))
        results: Sequence[Data]
        if isinstance(op, ControlFlow):
            results = yield from self._nesting.steer(launch, op, [*map(self._lend, launch.inputs)])
        else:
            inputs = (
                [*map(self._read, launch.inputs)] if is_pure(op) else self._copies(launch.inputs)
            )
            if isinstance(op, RandomOperator):
                op = settings.replace(op, latest_draw=self._nesting.draw)
            results = self._execution.call(inference.forward_within, self._room(launch), op, inputs)
        for view, result in zip(launch.outputs, results, strict=True):
            if view.buffer.home is Home.LATE and isinstance(result, Resident):
                self._write(view, result.copy())
            elif view.buffer.home is Home.LATE:
                self._write(view, dense(np.array(result, order="C")))
                self._host_bytes += result.nbytes
            elif result.shape == binding.shape(view):
                self._write(view, result)
            else:
                raise InputError(
                    f"{inference.title(op)}: infer promised the shape {binding.shape(view)},"
                    f" and forward gave {result.shape}."
                )

    def _room(self, launch: PythonLaunch) -> int:
        """The bytes that a NumPy form may return. One whose size the plan lacks is copied too."""
        left = max(usable_memory() - self._host_bytes, 0)
        return left // 2 if any(y.buffer.home is Home.LATE for y in launch.outputs) else left

    def _copies(self, views: Sequence[View]) -> list[Array]:
        """Arrays that a user's code may keep, although the arena will be used again."""
        return [self._read(view).copy() for view in views]

    def _open_notice(self, step: Step) -> Notice:
        op, execution = step.operator, self._execution
        listeners = execution.listeners if self._wiring.watch is Watch.ALL else []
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


def _is_gradient(step: Step) -> bool:
    return step.is_backward or isinstance(step.operator, GradientOperator)
