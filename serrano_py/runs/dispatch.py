"""Calling delegates: the one place that knows where, and in what order, a callback is made."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from serrano_py.core.errors import NumericsError
from serrano_py.runs.driver import suspend
from serrano_py.runs.gates import Gate, Ticket
from serrano_py.runs.listeners import BEGIN, END, ENDINGS, FAIL, LOCK_STEP, Listener, callbacks

if TYPE_CHECKING:
    from serrano_py.runs.active import ActiveRun


class CallbackLocks:
    """Within a run, the `operator_*` callbacks never overlap, nor do the `run_*` ones.

    One that is awaited may take long, so the others queue at a gate, where they hold no thread.
    """

    def __init__(self) -> None:
        self.run, self.steps, self.plain_steps = Gate(), Gate(), threading.Lock()


async def tell(
    run: ActiveRun, listeners: Sequence[Listener], name: str, *arguments: Any, where: str = ""
) -> None:
    """Make the callback `name` of every listener, even if one raises, which stops the run.

    The `operator_*` callbacks are made on the thread that does the work, and the others on the
    caller's. `where` names the loop iterations that the step is in.
    """
    if not (found := callbacks(listeners, name)):
        return
    locks, in_step, shielded = run.callback_locks, name in LOCK_STEP, name in ENDINGS
    call: Callable[..., None] = (
        functools.partial(run.call, shielded=shielded) if in_step else run.caller.call
    )
    if where:
        call = functools.partial(_locating, where, call)
    if in_step and not run.awaits:
        with locks.plain_steps:
            for callback in found:
                _stopping_on_error(run, call, callback.call, *arguments)
        return
    gate, ticket = locks.steps if in_step else locks.run, Ticket()
    go_back = functools.partial(run.wait, run.post) if in_step else run.caller.rejoin
    try:
        if not gate.enter(ticket):
            await suspend(functools.partial(gate.when_granted, ticket))
            await go_back()
        for callback in found:
            if callback.is_async:
                awaited = functools.partial(_locating_async, where, callback.function, *arguments)
                await run.call_on_loop(awaited, shielded=shielded)
                await go_back()
            else:
                _stopping_on_error(run, call, callback.call, *arguments)
    finally:
        gate.leave(ticket)


@contextlib.contextmanager
def _located(where: str) -> Iterator[None]:
    """Append `where`, the loop iterations of the step, to the message of a `NumericsError`."""
    try:
        yield
    except NumericsError as error:
        if where:
            error.args = (f"{str(error).removesuffix('.')}{where}.",)
        raise


def _locating(where: str, function: Callable[..., None], *arguments: Any) -> None:
    with _located(where):
        function(*arguments)


async def _locating_async(where: str, function: Callable[..., Any], *arguments: Any) -> None:
    with _located(where):
        await function(*arguments)


def _stopping_on_error(run: ActiveRun, function: Callable[..., None], *arguments: Any) -> None:
    try:
        function(*arguments)
    except BaseException as error:
        run.stop(error)


class StepCallbacks:
    """The callbacks around one computation of `op`, or of its gradient.

    Each listener that has heard of the beginning hears of exactly one end or failure.
    """

    def __init__(
        self,
        run: ActiveRun,
        listeners: Sequence[Listener],
        op: Any,
        gradients: bool,
        where: str = "",
    ) -> None:
        self._run, self._listeners, self._op, self._gradients = run, listeners, op, gradients
        self._where = where
        self._owed: Sequence[Listener] = ()

    async def begin(self) -> None:
        self._owed = self._listeners
        await tell(self._run, self._owed, BEGIN[self._gradients], self._op)
        self._run.check()

    async def end(self, results: Callable[[], Any]) -> None:
        """`results` is called only if somebody wants them. If it raises, all are owed a fail."""
        name = END[self._gradients]
        made = results() if callbacks(self._owed, name) else None
        owed, self._owed = self._owed, ()
        await tell(self._run, owed, name, self._op, made, where=self._where)

    async def fail(self) -> None:
        """Tell those that have heard of no end why the run was stopped."""
        owed, self._owed = self._owed, ()
        await tell(self._run, owed, FAIL, self._op, self._run.error)
