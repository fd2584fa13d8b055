"""Running a list of operators, each as soon as those that it reads from have ended."""

from __future__ import annotations

import functools
import graphlib
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from serrano_py.backends.devices import check_mode
from serrano_py.core.delegation import Delegates
from serrano_py.core.errors import InputError, SerranoError
from serrano_py.core.inference import blaming, title
from serrano_py.core.modes import ComputationMode
from serrano_py.core.operator import Operator, supplied_outputs
from serrano_py.core.protocols import ComputableOperator
from serrano_py.core.tensor import Tensor, as_data, claim
from serrano_py.pool.threads import Job
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.driver import Driver, suspend
from serrano_py.runs.listeners import Listener, listeners_of, merged
from serrano_py.runs.run import logs_of
from serrano_py.serving.dependencies import Dependencies
from serrano_py.serving.operator_calls import OperatorCall
from serrano_py.serving.watching import OperatorLog, WatchedStep


class OperatorList:
    """What a scheduler is asked for. With `gradients`, only what another reads is computed."""

    def __init__(
        self,
        operators: Iterable[ComputableOperator],
        delegate: Delegates,
        mode: ComputationMode,
        gradients: bool,
    ) -> None:
        self._operators = list(operators) if isinstance(operators, Iterable) else [None]
        self._mode, self._gradients, self._shared = mode, gradients, listeners_of(delegate)
        ours = [op for op in self._operators if isinstance(op, Operator)]
        #: Any other operator tells its own delegate.
        self.listeners = listeners_of(delegate, *(op.computation_delegate for op in ours))
        self._refusals: list[SerranoError] = []
        try:
            for op in ours:
                with blaming(op):  # here, since `submit` begins on another thread
                    claim([*op.input_tensors, *supplied_outputs(op)])
        except SerranoError as error:
            self._refusals.append(error)  # for the run to raise, so that its delegates hear of it

    async def compute(self, run: ActiveRun) -> list[Any]:
        operators = self._checked()
        dependencies = Dependencies(operators)
        after = [dependencies.writers_for(index) for index in range(len(operators))]
        computed = set[int]().union(*after) if self._gradients else range(len(operators))
        dependencies.check_writes(computed)
        order = _ordered(operators, after)

        sizes = [1 + sum(as_data(x).nbytes for x in op.input_tensors) for op in operators]
        passes = [[False] * (i in computed) + [True] * self._gradients for i in range(len(sizes))]
        total = sum(size * len(each) for size, each in zip(sizes, passes, strict=True))
        calls = [
            {gradients: self._call(run, op, gradients, size / total) for gradients in each}
            for op, size, each in zip(operators, sizes, passes, strict=True)
        ]
        results: list[dict[bool, Any]] = [{} for _ in operators]

        async def perform(index: int) -> None:
            await run.to_pool()
            inputs = operators[index].input_tensors
            for place, writer, output in dependencies.links[index]:
                if output is not None and writer != index:
                    inputs[place] = _renewed(inputs[place], results[writer][False][output])
            # A gradient follows the random draw of its computation, but needs the input as it was.
            for gradients in sorted(calls[index], reverse=dependencies.overwrites_input(index)):
                results[index][gradients] = await calls[index][gradients]()

        await run.admit(max(sizes, default=0))
        await suspend(_TaskGraph(run, order, perform).start)
        run.check()
        return [each[self._gradients] for each in results]

    def _checked(self) -> list[ComputableOperator]:
        check_mode(self._mode)
        if self._refusals:
            raise self._refusals.pop()
        operators = [op for op in self._operators if isinstance(op, Operator | ComputableOperator)]
        if len(operators) < len(self._operators) or any(isinstance(op, type) for op in operators):
            raise InputError(
                "A scheduler takes a list of instances of serrano_py.Operator, or of other"
                " objects that satisfy ComputableOperator."
            )
        return operators

    def _call(
        self, run: ActiveRun, op: ComputableOperator, gradients: bool, share: float
    ) -> Callable[[], Awaitable[Any]]:
        if not isinstance(op, Operator):
            logs_of(run.view).append(
                log := OperatorLog(op.operator_label, type(op).__name__, share)
            )
            return functools.partial(
                _call_foreign, run, op, self._mode, gradients, self._shared, log
            )
        listeners = merged(listeners_of(op.computation_delegate), self._shared)
        call = OperatorCall(run, op, self._mode, listeners, share)
        return functools.partial(call.differentiate, None) if gradients else call.compute


async def _call_foreign(
    run: ActiveRun,
    op: ComputableOperator,
    mode: ComputationMode,
    gradients: bool,
    listeners: Sequence[Listener],
    log: OperatorLog,
) -> Any:
    """An operator that has only the protocol in common with ours runs by its own methods."""
    others = [each for each in listeners if each.delegate is not op.computation_delegate]
    async with WatchedStep(run, others, op, gradients, log) as step:
        await step.begin()
        return await step.end(run.call(op.grad_compute if gradients else op.compute, mode))


def _renewed(old: Tensor, new: Tensor) -> Tensor:
    """An input that was its writer's earlier result, which stays as it is, becomes the new one."""
    return old if as_data(old) is as_data(new) else Tensor(new, getattr(old, "label", None))


def _ordered(
    operators: Sequence[ComputableOperator], after: Sequence[set[int]]
) -> graphlib.TopologicalSorter[int]:
    order = graphlib.TopologicalSorter(dict(enumerate(after)))
    try:
        order.prepare()
    except graphlib.CycleError as cycle:
        names = " -> ".join(title(operators[index]) for index in cycle.args[1])
        raise InputError(f"The operators read each other's outputs in a cycle: {names}.") from None
    return order


class _TaskGraph:
    """At most one task per worker is under way, so that a begin means that work begins."""

    def __init__(
        self,
        run: ActiveRun,
        order: graphlib.TopologicalSorter[int],
        perform: Callable[[int], Awaitable[None]],
    ) -> None:
        self._run, self._order, self._perform = run, order, perform
        self._lock = threading.Lock()
        self._ready: deque[int] = deque()
        self._running = 1
        self._when_done: list[Job] = []

    def start(self, when_done: Job) -> None:
        self._when_done.append(when_done)
        self._advance()

    async def _task(self, index: int) -> None:
        try:
            await self._perform(index)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._run.stop(error)
        self._advance(index)

    def _advance(self, *ended: int) -> None:
        with self._lock:
            self._running -= 1
            self._order.done(*ended)
            self._ready += sorted(self._order.get_ready())
            room = 0 if self._run.stopped else self._run.admission.workers - self._running
            starting = [self._ready.popleft() for _ in range(min(room, len(self._ready)))]
            self._running += len(starting)
            is_done = not self._running
        for index in starting:
            Driver(self._task(index))()
        if is_done:
            self._when_done.pop()()
