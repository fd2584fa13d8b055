"""The life of one run, from its enrolment to its end. It knows no event loop.

The run's work is a fiber, which is handed this object to wait, notify and stop through. Sync,
asyncio and trio callers start it, wait to be told that it has ended, and may stop it meanwhile.
"""

from __future__ import annotations

import contextvars
import operator
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from serrano_py.core.cancellation import Stopped, current_run
from serrano_py.core.errors import InputError
from serrano_py.runtime.ctrl_c import interruptible
from serrano_py.runtime.fibers import Fiber, Gate, Job, Once, Task, Ticket
from serrano_py.runtime.listeners import Callback, Listener
from serrano_py.runtime.pool import current_pool
from serrano_py.runtime.run import Ledger, Run, open_ledger

if TYPE_CHECKING:
    from serrano_py.runtime.capacity import Capacity

Result = TypeVar("Result")
Body = Callable[["Execution"], Fiber[Any]]

_AWAITS = operator.attrgetter("awaits")


class Caller(Protocol):
    """Whoever waits for a run."""

    #: The thread that is free to do the run's slow work itself, if there is one.
    thread: int | None
    #: The thread of the event loop that the call was made on, if any.
    loop_thread: int | None

    def ended(self) -> None:
        """The run is over, and nothing of it runs any more. Called on any thread."""

    def may_start(self) -> None:
        """The work is about to begin. This may still stop it."""

    def await_callback(self, request: Request) -> None:
        """Await an `async def` on the caller's loop, and then call `request.finished`."""

    def post(self, job: Job) -> None:
        """Call `job` on `thread`."""


class Scope:
    """What a user's code knows of the run that has called it."""

    __slots__ = ("execution", "shielded")

    def __init__(self, execution: Execution, shielded: bool) -> None:
        self.execution, self.shielded = execution, shielded

    @property
    def stopped(self) -> bool:
        return self.execution.stopped and not self.shielded


class Request:
    """An `async def` callback on its way to the event loop."""

    def __init__(self, scope: Scope, callback: Callback, arguments: Sequence[Any]) -> None:
        self.scope, self.callback, self.arguments = scope, callback, arguments
        self.finished: Job = lambda: None


class Execution:
    """One run's state. Any thread may call `stop`; the other methods are for the run's fibers."""

    def __init__(
        self,
        capacity: Capacity,
        body: Body,
        listeners: Sequence[Listener],
        watchers: Sequence[Listener] = (),
    ) -> None:
        """`listeners` hear of the whole run, and `watchers` only of their own operators."""
        self.run = Run()
        self.capacity, self.listeners, self.watchers = capacity, listeners, watchers
        self.awaits = bool(listeners or watchers) and any(map(_AWAITS, (*listeners, *watchers)))
        self.stopped = self.over = False
        self.result: Any = None
        #: Whether everything is done on the caller's thread, which is itself one of a pool.
        self.inline = False
        self.caller: Caller | None = None
        self._body: Body | None = body
        self._context = contextvars.copy_context()
        scope = current_run.get()
        #: The run whose operator or delegate has made this call.
        self.parent = scope if isinstance(scope, Scope) and not scope.execution.over else None
        self._errors: list[BaseException] = []
        self._interrupts: set[Job] = set()
        self._held: list[tuple[Gate, Ticket]] = []
        self._callback_lock = threading.Lock()
        self._callback_gate = Gate() if self.awaits else None

    @property
    def error(self) -> BaseException | None:
        """The first reason that the run was stopped for."""
        return self._errors[0] if self._errors else None

    def account(self, ledger: Ledger) -> None:
        open_ledger(self.run, ledger)

    def ancestors(self) -> Iterator[Execution]:
        """The runs that this one is nested in."""
        scope = self.parent
        while scope is not None:
            yield scope.execution
            scope = scope.execution.parent

    def needs_loop_on(self, thread: int | None) -> bool:
        """Whether the run may never end while `thread` is blocked."""
        caller = self.caller
        return self.awaits and caller is not None and caller.loop_thread == thread

    def start(self, caller: Caller) -> None:
        self.caller, body, self._body = caller, self._body, None
        assert body is not None
        Task(self._live(body), self._end)()

    def stop(self, reason: BaseException) -> None:
        """Start nothing more, and interrupt whatever is running or waiting."""
        urgent = isinstance(reason, KeyboardInterrupt | SystemExit)
        if urgent or not self._errors or isinstance(self._errors[0], Stopped):
            self._errors[:] = [reason]
        if not self.stopped:
            self.stopped = True
            for interrupt in list(self._interrupts):
                interrupt()

    def conclude(self) -> Any:
        """Hand over the result, or raise the error."""
        result, self.result = self.result, None
        if self._errors:
            # The error's traceback leads back here, and `run` holds the error.
            del self.run, result
            self._body = None
            raise self._errors.pop()
        return result

    def _live(self, body: Body) -> Fiber[Any]:
        self.capacity.enrol(self)
        self.check()
        return (yield from body(self))

    def _end(self, result: Any, error: BaseException | None) -> None:
        if error is not None:
            self.stop(error)
        self.over, self.parent = True, None
        while self._held:
            gate, ticket = self._held.pop()
            gate.leave(ticket)
        self.result, self.run.end = result, time.perf_counter()
        if self._errors:
            self.run.error = self.error
        self.capacity.discharge(self)
        caller, self.caller = self.caller, None
        assert caller is not None
        caller.ended()

    # Waiting.

    def check(self) -> None:
        if self.stopped:
            raise Stopped

    def attach(self, interrupt: Job) -> None:
        """Have `interrupt` called when the run is stopped, or now if it has been. Maybe twice."""
        self._interrupts.add(interrupt)
        if self.stopped:
            interrupt()

    def detach(self, interrupt: Job) -> None:
        self._interrupts.discard(interrupt)

    def wait(self, arrange: Callable[[Job], Any]) -> Fiber[None]:
        """Until the job that `arrange` is given gets called, or the run is stopped."""
        wakes: list[Once] = []

        def suspend(resume: Job) -> None:
            wakes.append(wake := Once(resume))
            self._interrupts.add(wake)
            arrange(wake)
            if self.stopped:
                wake()

        yield suspend
        self.detach(wakes[0])

    def post(self, job: Job) -> None:
        """Have `job` called on a thread that may do the run's work."""
        if self.inline and self.caller is not None:
            self.caller.post(job)
        else:
            self.capacity.post(job)

    @property
    def on_pool(self) -> bool:
        return self.inline or self.capacity.owns(current_pool())

    @property
    def may_block(self) -> bool:
        """Whether this thread has nothing better to do than the run's work."""
        return (
            self.caller is not None and self.caller.thread == threading.get_ident()
        ) or self.on_pool

    def to_pool(self) -> Fiber[None]:
        yield from self.wait(self.post)
        self.check()

    def off_loop(self) -> Fiber[None]:
        """Leave the caller's event loop, before something slow."""
        if not self.may_block:
            yield from self.to_pool()

    def hold(self, gate: Gate, weight: int = 0) -> Fiber[None]:
        """Get through `gate`, and keep the place until the run ends."""
        if any(run._holds(gate) for run in self.ancestors()):
            raise InputError("A run that assigns cannot call its own model to assign again.")
        if any(run._holds(gate) for run in self._blocked_runs()):
            raise InputError(
                "This call would block the event loop while it waits for its turn after a run"
                " whose async delegate needs that loop: use the method that ends in _async."
            )
        yield from self._pass(gate, weight)

    def _holds(self, gate: Gate) -> bool:
        return any(held is gate for held, _ in list(self._held))

    def _blocked_runs(self) -> list[Execution]:
        """The runs that cannot go on because this sync call was made on their event loop."""
        thread = self.caller.thread if self.caller else None
        return [] if thread is None else self.capacity.runs_that_need(thread)

    def _pass(self, gate: Gate, weight: int) -> Fiber[None]:
        ticket = Ticket(weight)
        self._held.append((gate, ticket))
        if not gate.enter(ticket):
            yield from self.wait(lambda wake: gate.when_granted(ticket, lambda: self.post(wake)))
            self.check()

    def admit(self, nbytes: int) -> Fiber[None]:
        """Wait until there is room for a run of this size. Only the first call does anything."""
        if self.run.start is None:
            # A run never queues behind one that is waiting for it, as a nested run's parent is.
            if self.parent is None and not self.inline and not self._blocked_runs():
                yield from self._pass(self.capacity.lane(nbytes), nbytes)
            if not self.may_block and not self.capacity.pool.has_started:
                yield from self.to_pool()  # or the event loop would wait for the walker's compile
            self.begin()

    def begin(self) -> None:
        """Mark the start of the work, without waiting for room."""
        if self.run.start is None:
            assert self.caller is not None
            self.caller.may_start()
            self.check()
            self.run.start = time.perf_counter()

    # Calling the user's code.

    @interruptible
    def call(
        self, function: Callable[..., Result], *arguments: Any, shielded: bool = False
    ) -> Result:
        """`function` in the caller's context. A copy, since one context serves one thread."""
        context = self._context.copy()
        context.run(current_run.set, Scope(self, shielded))
        return context.run(function, *arguments)

    def notify(self, callback: Callback, *arguments: Any, shielded: bool) -> Fiber[None]:
        """Make one lock-step callback. Those of one run never overlap."""
        gate = self._callback_gate
        if gate is None:
            with self._callback_lock:
                self.call(callback.call, *arguments, shielded=shielded)
            return
        # One of them may be awaited for long, so the others wait without holding a thread.
        ticket = Ticket()
        try:
            if not gate.enter(ticket):
                yield lambda resume: gate.when_granted(ticket, lambda: self._carry_on(resume))
            if callback.is_async:
                yield lambda resume: self._send(
                    Request(Scope(self, shielded), callback, arguments), resume
                )
            else:
                self.call(callback.call, *arguments, shielded=shielded)
        finally:
            gate.leave(ticket)
        if not shielded:
            self.check()

    def _send(self, request: Request, resume: Job) -> None:
        assert self.caller is not None
        request.finished = Once(lambda: self._carry_on(resume))
        self.caller.await_callback(request)

    def _carry_on(self, resume: Job) -> None:
        """Resume on the pool; but what is left of a stopped run does not wait for a free thread."""

        def once() -> None:
            self.detach(wake)
            resume()

        wake = Once(once)
        self.attach(wake)
        self.post(wake)
