"""The scheduler: one pool of threads for every run that is given to it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self

import anyio
import anyio.to_thread

from serrano_py.core.delegation import Delegates
from serrano_py.core.errors import InputError
from serrano_py.core.host import usable_cpus
from serrano_py.core.modes import ComputationMode
from serrano_py.core.protocols import ComputableOperator
from serrano_py.core.tensor import Tensor
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.admission import Admission
from serrano_py.runs.awaiting import run_awaiting
from serrano_py.runs.blocking import run_blocking
from serrano_py.runs.futures import submit
from serrano_py.serving.backpropagation import backpropagate
from serrano_py.serving.operator_lists import OperatorList

_MOST_WORKERS = 1024


class Scheduler:
    """Runs independent operators at the same time, and splits a large one over its threads.

    `workers` is by default the number of CPUs that the process may use. A call that would make
    more than `max_pending` unfinished runs is an `OverloadedError`. With `batching`, runs of one
    model that are under way together share their passes over its weights, which changes no result.
    """

    def __init__(
        self, workers: int | None = None, max_pending: int | None = None, batching: bool = True
    ) -> None:
        if workers is not None and not (isinstance(workers, int) and 1 <= workers <= _MOST_WORKERS):
            raise InputError(f"workers must be from 1 to {_MOST_WORKERS}, not {workers!r}.")
        if max_pending is not None and not (isinstance(max_pending, int) and max_pending >= 1):
            raise InputError(f"max_pending must be at least 1, not {max_pending!r}.")
        self._admission = Admission(workers or usable_cpus(), max_pending, bool(batching))

    @property
    def workers(self) -> int:
        """The size of the pool."""
        return self._admission.workers

    @property
    def pending(self) -> int:
        """The number of runs that have been accepted and have not ended."""
        return self._admission.pending

    def run(
        self,
        operators: Iterable[ComputableOperator],
        delegate: Delegates = None,
        *,
        mode: ComputationMode = ComputationMode.AUTO,
        gradients: bool = False,
    ) -> list[Any]:
        """What each operator's `compute`, or with `gradients` its `grad_compute`, returns.

        An operator runs after those that are its inputs, and those whose `output_tensors` it reads.
        """
        listed = OperatorList(operators, delegate, mode)
        return run_blocking(ActiveRun(self._admission, listed.listeners), listed.compute, gradients)

    async def run_async(
        self,
        operators: Iterable[ComputableOperator],
        delegate: Delegates = None,
        *,
        mode: ComputationMode = ComputationMode.AUTO,
        gradients: bool = False,
    ) -> list[Any]:
        """Like `run`. Cancelling the call stops the work."""
        listed = OperatorList(operators, delegate, mode)
        return await run_awaiting(
            ActiveRun(self._admission, listed.listeners), listed.compute, gradients
        )

    def submit(
        self,
        operators: Iterable[ComputableOperator],
        delegate: Delegates = None,
        *,
        mode: ComputationMode = ComputationMode.AUTO,
        gradients: bool = False,
    ) -> Future[list[Any]]:
        """Like `run`, but returns at once. The future can be cancelled until the run starts."""
        listed = OperatorList(operators, delegate, mode)
        return submit(ActiveRun(self._admission, listed.listeners), listed.compute, gradients)

    def grad(
        self,
        operator: ComputableOperator,
        upstream: Sequence[Any] | None = None,
        delegate: Delegates = None,
        *,
        mode: ComputationMode = ComputationMode.AUTO,
    ) -> dict[str, Tensor]:
        """The gradient of the operator's outputs for each labelled floating tensor that it reads.

        It may read them through other operators. `upstream` has a gradient for each output, which
        is ones by default.
        """
        chain = OperatorList([operator], delegate, mode)
        return run_blocking(
            ActiveRun(self._admission, chain.listeners), backpropagate, chain, upstream
        )

    async def grad_async(
        self,
        operator: ComputableOperator,
        upstream: Sequence[Any] | None = None,
        delegate: Delegates = None,
        *,
        mode: ComputationMode = ComputationMode.AUTO,
    ) -> dict[str, Tensor]:
        """Like `grad`. Cancelling the call stops the work."""
        chain = OperatorList([operator], delegate, mode)
        run = ActiveRun(self._admission, chain.listeners)
        return await run_awaiting(run, backpropagate, chain, upstream)

    def close(self, cancel: bool = False) -> None:
        """Refuse new runs, wait for the pending ones or `cancel` them, and end the threads."""
        self._admission.close(cancel)

    async def close_async(self, cancel: bool = False) -> None:
        """Like `close`, without blocking the event loop. Cancelling the call cancels the runs."""
        try:
            await anyio.to_thread.run_sync(self.close, cancel, abandon_on_cancel=True)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self.close, True)
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self.close_async(cancel=kind is not None and not issubclass(kind, Exception))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None and issubclass(kind, KeyboardInterrupt))

    def __repr__(self) -> str:
        return f"<Scheduler of {self.workers} workers, {self.pending} pending>"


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


def admission_of(scheduler: Scheduler | None) -> Admission:
    return (scheduler or default_scheduler())._admission


def _threads_from_environment() -> int | None:
    text = os.environ.get("SERRANO_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and int(text) >= 1):
        raise InputError(f"SERRANO_NUM_THREADS must be a positive whole number, not {text!r}.")
    return int(text) if text else None
