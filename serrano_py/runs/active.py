"""The life of one run, from its first callback to its last. It knows no event loop.

A run's work is an `async def`, which is handed the `ActiveRun` to wait and to stop through. Its
`Caller` starts it, is told when it has ended, and may stop it meanwhile.
"""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, TypeVarTuple

from serrano_py.core.cancellation import Stopped, current_run
from serrano_py.core.errors import InputError
from serrano_py.pool.threads import Job, current_pool
from serrano_py.runs.ctrl_c import interruptible
from serrano_py.runs.dispatch import CallbackLocks, tell
from serrano_py.runs.driver import Driver, Once, suspend
from serrano_py.runs.gates import AnyTicket, Gate, Ticket, WaitQueue
from serrano_py.runs.listeners import RUN_BEGIN, RUN_END, RUN_PROGRESS, Listener
from serrano_py.runs.loops import call_on_own_loop
from serrano_py.runs.room import Demand, Seat
from serrano_py.runs.run import Run

if TYPE_CHECKING:
    from serrano_py.runs.admission import Admission

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")
Work: TypeAlias = Callable[["ActiveRun", *Arguments], Awaitable[Result]]

PROGRESS_INTERVAL = 0.05


class Caller:
    """Whoever waits for a run. Its methods are called on any thread."""

    #: The thread that is free to do the run's slow work itself, if there is one.
    free_thread: int | None = None
    #: Whether that thread has no other run to start until this one has ended.
    is_blocked = False
    #: The thread of the event loop that the call was made on, if any.
    loop_thread: int | None = None

    def post(self, job: Job) -> None:
        """Have `job` called where the caller is: on its thread, or in its task."""

    async def rejoin(self) -> None:
        """Resume this coroutine on the caller's thread, or in its task."""
        await suspend(self.post)

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function` as the caller itself would, from where the caller is."""
        function(*arguments)

    def call_on_loop(self, call: Callable[[], Awaitable[None]], scope: RunScope, done: Job) -> None:
        """Await `call()` until it ends or `scope` is stopped. What it raises stops the run."""
        call_on_own_loop(call, scope, scope.run.context.copy(), done)

    def work_will_start(self) -> None:
        """Called at the last moment at which stopping the run still prevents all of its work."""

    def run_did_end(self) -> None:
        """Called last of all, after the run's final callback."""


_NOBODY = Caller()


class RunScope:
    """What a user's code knows of the run that has called it."""

    __slots__ = ("run", "shielded")

    def __init__(self, run: ActiveRun, shielded: bool) -> None:
        self.run, self.shielded = run, shielded

    @property
    def stopped(self) -> bool:
        return self.run.stopped and not self.shielded


class ActiveRun:
    """A run as its work sees it. Any thread may call `stop`."""

    caller = _NOBODY
    #: Whether everything is done on the caller's thread, which is itself one of a pool.
    inline = False
    #: Whether it carries on work that has been accepted, so that `max_pending` does not refuse it.
    is_continuation = False
    stopped = False
    #: Whether its work has ended. Its last callbacks come after that.
    over = False
    #: `awaits`: a lock-step callback is an `async def`. `needs_loop`: that, or an operator is one.
    awaits = needs_loop = False
    _holds_lock = False
    _result: Any = None

    def __init__(
        self,
        admission: Admission,
        listeners: Sequence[Listener] = (),
        node_listeners: Sequence[Listener] = (),
    ) -> None:
        """`listeners` hear of the whole run, and `node_listeners` only of their own operators."""
        #: The run as its delegates see it.
        self.view = Run()
        self.admission, self.listeners, self.node_listeners = admission, listeners, node_listeners
        if listeners or node_listeners:
            self.awaits = self.needs_loop = any(
                each.awaits for each in (*listeners, *node_listeners)
            )
            self.callback_locks = CallbackLocks()
        self.context = contextvars.copy_context()
        scope = current_run.get()
        #: The run from whose operator or delegate this call was made, if any.
        self.parent = scope if isinstance(scope, RunScope) and not scope.run.over else None
        #: How many runs it was nested in when it began. Some of those may have ended since.
        self._depth: int = 0 if self.parent is None else self.parent.run._depth + 1
        self._errors: list[BaseException] = []
        self._interrupts: set[Job] = set()
        self._held: dict[Ticket, WaitQueue[Any]] = {}

    # The methods that the caller uses.

    def start(
        self, caller: Caller, work: Work[*Arguments, Any], arguments: tuple[*Arguments]
    ) -> None:
        self.caller = caller
        Driver(self._live(work, arguments))()

    async def _live(self, work: Work[*Arguments, Any], arguments: tuple[*Arguments]) -> None:
        if self.listeners:
            await tell(self, self.listeners, RUN_BEGIN, self.view)
        try:
            self.check()
            self.admission.enrol(self)
            self._result = await work(self, *arguments)
        except GeneratorExit:
            raise
        except BaseException as error:
            self.stop(error)
        self._release()
        if self.listeners:
            await self.caller.rejoin()
            if not self.stopped:
                await tell(self, self.listeners, RUN_PROGRESS, self.view)
            self.view.error = self.error
            await tell(self, self.listeners, RUN_END, self.view)
        caller, self.caller = self.caller, _NOBODY
        caller.run_did_end()

    def _release(self) -> None:
        if self.parent is not None:
            self.parent.run.detach(self._stop_with_parent)
        self.over, self.parent = True, None
        while self._held:
            self._leave(next(reversed(self._held)))
        if self.stopped:
            self.view.error = self.error
        self.view.end = time.perf_counter()
        self.admission.discharge(self)

    def follow_parent(self) -> None:
        """Stop when the run that has made this call does. An awaited call is cancelled instead."""
        if self.parent is not None and not self.parent.shielded:
            self.parent.run.attach(self._stop_with_parent)

    def _stop_with_parent(self) -> None:
        self.stop(Stopped())

    def report_progress(self) -> None:
        """Report progress to the delegates, unless they are still handling the last report."""
        if self.listeners and not (self.over or self.stopped or self.callback_locks.run.is_taken):
            Driver(tell(self, self.listeners, RUN_PROGRESS, self.view))()

    def stop(self, reason: BaseException, *, overrides: bool = False) -> None:
        """Start nothing more, and interrupt whatever is running or waiting.

        The caller gets the first reason, unless a later one is Ctrl-C or `overrides` it.
        """
        overrides = overrides or isinstance(reason, KeyboardInterrupt | SystemExit)
        if overrides or not self._errors or isinstance(self._errors[0], Stopped):
            self._errors[:] = [reason]
        if not self.stopped:
            self.stopped = True
            for interrupt in list(self._interrupts):
                interrupt()

    @property
    def error(self) -> BaseException | None:
        return self._errors[0] if self._errors else None

    def outcome(self) -> Any:
        """Hand over the result, or raise the error."""
        result, self._result = self._result, None
        if self._errors:
            # The error's traceback leads back here, and `view` holds the error.
            del self.view, result
            raise self._errors.pop()
        return result

    def ancestors(self) -> Iterator[ActiveRun]:
        """The runs that this one is nested in."""
        scope = self.parent
        while scope is not None:
            yield scope.run
            scope = scope.run.parent

    # The methods that the work uses, to stop and to wait.

    def check(self) -> None:
        if self.stopped:
            raise Stopped

    def attach(self, interrupt: Job) -> None:
        """Have `interrupt` called when the run is stopped, or now if it has been.

        A race may call it twice, so it must be idempotent.
        """
        self._interrupts.add(interrupt)
        if self.stopped:
            interrupt()

    def detach(self, interrupt: Job) -> None:
        self._interrupts.discard(interrupt)

    async def wait(self, arrange: Callable[[Job], object]) -> None:
        """Suspend until the job that `arrange` is given gets called, or the run is stopped."""
        wakes: list[Job] = []

        def arrange_either(resume: Job) -> None:
            wakes.append(wake := Once(resume))
            self._interrupts.add(wake)
            arrange(wake)
            if self.stopped:
                wake()

        try:
            await suspend(arrange_either)
        finally:  # `arrange` may have failed, and then nothing must resume this later
            self._interrupts.difference_update(wakes)

    def post(self, job: Job) -> None:
        """Have `job` called on a thread that may do the run's work."""
        if self.inline:
            self.caller.post(job)
        else:
            self.admission.pool.post(job)

    @property
    def on_pool(self) -> bool:
        return self.inline or current_pool() is self.admission.pool

    @property
    def may_block(self) -> bool:
        """Whether this thread may do slow work: it is a pool's, or that of a caller who waits."""
        return self.caller.free_thread == threading.get_ident() or self.on_pool

    async def to_pool(self) -> None:
        await self.wait(self.post)
        self.check()

    async def leave_loop(self) -> None:
        """Move off the caller's event loop, before something slow."""
        if not self.may_block:
            await self.to_pool()

    @interruptible
    def call(
        self, function: Callable[..., Result], *arguments: Any, shielded: bool = False
    ) -> Result:
        """Call a user's code, with the caller's context variables.

        It gets a copy of the context, since two threads cannot enter one `Context` at once.
        """
        context = self.context.copy()
        context.run(current_run.set, RunScope(self, shielded))
        return context.run(function, *arguments)

    async def call_on_loop(
        self, call: Callable[[], Awaitable[None]], *, shielded: bool = False
    ) -> None:
        """Await a user's `async def` on the caller's event loop. The run resumes on that loop."""
        scope = RunScope(self, shielded)
        await suspend(lambda resume: self.caller.call_on_loop(call, scope, resume))

    # The methods that the work uses for admission and locks.

    async def admit(self, demand: Demand, stage: tuple[int, ...] = ()) -> Seat | None:
        """Wait until there is room for a `stage` of the run, which keeps it until `vacate`."""
        admission, seat = self.admission, None
        self.needs_loop |= demand.awaits
        if not self.inline:
            admission.pool.start()
        # Two kinds of call must not queue, because those ahead of them may need their thread: one
        # on a thread of the pool, and a sync one that blocks the event loop of other pending runs.
        if not self.inline and not admission.runs_awaited_on(self.caller.free_thread):
            # The stage is part of a seat's flow, so work that is under way does not queue behind
            # new calls. Nor does a run that holds a model's lock, since those calls may wait for
            # it.
            seat = Seat(demand, (self._depth, self.view.start is not None, self._holds_lock, stage))
            await self._pass(admission.room, seat)
        if not self.may_block and not admission.pool.is_serving:
            await self.to_pool()  # the event loop must not wait while the walker is compiled
        self.begin()
        return seat

    def vacate(self, seat: Seat | None) -> None:
        if seat is not None:
            self._leave(seat)

    def stand_aside(self) -> None:
        """The run is about to wait for a user's code, so others of its flows may work instead."""
        for ticket in list(self._held):
            if isinstance(ticket, Seat):
                self.admission.room.stand_aside(ticket)

    def _leave(self, ticket: Ticket) -> None:
        if isinstance(ticket, Seat) and self.stopped:
            error = self.error
            is_failure = isinstance(error, Exception) and not isinstance(error, CancelledError)
            ticket.has_given_up = error is not None and not is_failure
        self._held.pop(ticket).leave(ticket)

    def begin(self) -> None:
        """Mark the start of the work, without waiting for room."""
        if self.view.start is None:
            self.caller.work_will_start()
            self.check()
            self.view.start = time.perf_counter()

    async def acquire(self, gate: Gate) -> None:
        """Wait for the lock `gate`, and hold it until the run ends. A deadlock is an error."""
        if any(run._holds(gate) for run in self.ancestors()):
            raise InputError("A run that assigns cannot call its own model to assign again.")
        if any(run._holds(gate) for run in self.admission.runs_that_need(self.caller.free_thread)):
            raise InputError(
                "This call would block the event loop while it waits for its turn after a run"
                " whose async delegate or operator needs that loop: use the method that ends in"
                " _async."
            )
        await self._pass(gate, Ticket())
        self._holds_lock = True

    def _holds(self, gate: Gate) -> bool:
        return gate in list(self._held.values())

    async def _pass(self, gate: WaitQueue[AnyTicket], ticket: AnyTicket) -> None:
        self._held[ticket] = gate
        if not gate.enter(ticket):
            await self.wait_for(gate, ticket)

    async def wait_for(self, gate: WaitQueue[AnyTicket], ticket: AnyTicket) -> None:
        """Wait until `ticket`, which is in the gate's queue already, is let in."""
        if not ticket.granted:
            if not self.inline:  # start the pool here, so that a failure is this call's error
                self.admission.pool.start()
            await self.wait(lambda wake: gate.when_granted(ticket, lambda: self.post(wake)))
            self.check()
