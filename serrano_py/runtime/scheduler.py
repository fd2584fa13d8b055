"""The scheduler: one pool of threads for every run that is given to it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, Self

from serrano_py.backends.devices import check_mode
from serrano_py.core.errors import InputError, SerranoError
from serrano_py.core.inference import blaming
from serrano_py.core.modes import ComputationMode
from serrano_py.core.operator import Operator, supplied_outputs
from serrano_py.core.tensor import claim
from serrano_py.runtime.awaiting import run_awaiting
from serrano_py.runtime.blocking import Submission, run_blocking
from serrano_py.runtime.capacity import Capacity
from serrano_py.runtime.execution import Body, Execution
from serrano_py.runtime.fibers import Fiber
from serrano_py.runtime.listeners import Listener, listeners_of
from serrano_py.runtime.operator_lists import OperatorList
from serrano_py.runtime.resources import usable_cpus

_MOST_WORKERS = 1024


class Scheduler:
    """Runs independent operators at the same time, and splits a large one over its threads.

    `workers` is by default the number of CPUs that the process may use. A call that would make
    more than `max_pending` unfinished runs is an `OverloadedError`.
    """

    def __init__(self, workers: int | None = None, max_pending: int | None = None) -> None:
        if workers is not None and not (isinstance(workers, int) and 1 <= workers <= _MOST_WORKERS):
            raise InputError(f"workers must be from 1 to {_MOST_WORKERS}, not {workers!r}.")
        if max_pending is not None and not (isinstance(max_pending, int) and max_pending >= 1):
            raise InputError(f"max_pending must be at least 1, not {max_pending!r}.")
        self._capacity = Capacity(workers or usable_cpus(), max_pending)

    @property
    def workers(self) -> int:
        """The size of the pool."""
        return self._capacity.workers

    @property
    def pending(self) -> int:
        """The number of runs that have been accepted and have not ended."""
        return self._capacity.pending

    def run(
        self,
        operators: Iterable[Operator],
        delegate: Any = None,
        *,
        mode: ComputationMode = ComputationMode.AUTO,
        gradients: bool = False,
    ) -> list[Any]:
        """What each operator's `compute`, or with `gradients` its `grad_compute`, returns.

        An operator that reads one of another's `output_tensors` runs after that one.
        """
        return run_blocking(Execution(self._capacity, *_work(operators, delegate, mode, gradients)))  # type: ignore[no-any-return]

    async def run_async(
        self,
        operators: Iterable[Operator],
        delegate: Any = None,
        *,
        mode: ComputationMode = ComputationMode.AUTO,
        gradients: bool = False,
    ) -> list[Any]:
        """Like `run`. Cancelling the call stops the work."""
        execution = Execution(self._capacity, *_work(operators, delegate, mode, gradients))
        results: list[Any] = await run_awaiting(execution)
        return results

    def submit(
        self,
        operators: Iterable[Operator],
        delegate: Any = None,
        *,
        mode: ComputationMode = ComputationMode.AUTO,
        gradients: bool = False,
    ) -> Future[list[Any]]:
        """Like `run`, but returns at once. The future can be cancelled until the run starts."""
        body, listeners = _work(operators, delegate, mode, gradients)
        return Submission(lambda outer: Execution(self._capacity, outer, listeners), body).start()

    def close(self, cancel: bool = False) -> None:
        """Refuse new runs, wait for the pending ones or `cancel` them, and end the threads."""
        self._capacity.close(cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None and issubclass(kind, KeyboardInterrupt))

    def __repr__(self) -> str:
        return f"<Scheduler of {self.workers} workers, {self.pending} pending>"


def _work(
    operators: Iterable[Operator], delegate: Any, mode: ComputationMode, gradients: bool
) -> tuple[Body, list[Listener]]:
    listed = list(operators) if isinstance(operators, Iterable) else [None]
    checked = [op for op in listed if isinstance(op, Operator)]
    refusals = []
    try:
        for op in checked:
            with blaming(op):  # here, since `submit` begins on another thread
                claim([*op.input_tensors, *supplied_outputs(op)])
    except SerranoError as error:
        refusals.append(error)  # for the run to raise, so that its delegates hear of it

    def body(execution: Execution) -> Fiber[list[Any]]:
        check_mode(mode)
        if refusals:
            raise refusals.pop()
        if len(checked) < len(listed):
            raise InputError("A scheduler takes a list of instances of serrano_py.Operator.")
        return OperatorList(execution, checked, listeners_of(delegate), mode, gradients).run()

    return body, listeners_of(delegate, *(op.computation_delegate for op in checked))


_chosen: dict[str, Scheduler] = {}


def default_scheduler() -> Scheduler:
    """The scheduler of everything that was given none. `SERRANO_NUM_THREADS` sizes it."""
    # First calls may race to make one. A scheduler that loses has not started any thread.
    return _chosen.get("default") or _chosen.setdefault(
        "default", Scheduler(_threads_from_environment())
    )


def set_default_scheduler(scheduler: Scheduler) -> None:
    """Replace the default scheduler. Runs that are under way end on the old one."""
    if not isinstance(scheduler, Scheduler):
        raise InputError(f"Expected a Scheduler, not {scheduler!r}.")
    _chosen["default"] = scheduler


def capacity_of(scheduler: Scheduler | None) -> Capacity:
    return (scheduler or default_scheduler())._capacity


def _threads_from_environment() -> int | None:
    text = os.environ.get("SERRANO_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and int(text) >= 1):
        raise InputError(f"SERRANO_NUM_THREADS must be a positive whole number, not {text!r}.")
    return int(text) if text else None
