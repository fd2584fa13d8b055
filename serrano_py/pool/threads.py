"""The threads, and Python's side of the native loop that they work in."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias

from serrano_py.codegen.abi import RunState, WorkerState
from serrano_py.core.host import at_fork, usable_cpus
from serrano_py.pool.arenas import Arenas
from serrano_py.pool.batching import BatchQueue
from serrano_py.pool.places import Places
from serrano_py.pool.records import PoolState
from serrano_py.pool.walker import KEPT_SCRATCH, Event, Walker, walker

Job: TypeAlias = Callable[[], object]


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire_lock = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = _python_api("PyThread_free_lock", None, ctypes.c_void_p)
_free_memory = _python_api("PyMem_RawFree", None, ctypes.c_void_p)
_wait_for_lock = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_longlong, ctypes.c_int)(
    ("PyThread_acquire_lock_timed", ctypes.pythonapi)
)

#: Microseconds for which an idle thread may keep what others have dropped, without the GIL.
_LONGEST_SLEEP = 100_000
#: How long the workers stay awake after a guest's run: enough for a script to make its next call.
_WARMTH_NS = 200_000
#: The cycles, about 2 ms, of the longest call that is brief.
BRIEF_CYCLES = 6_000_000
#: How long a guest may stay.
_WELCOME_NS = 20_000_000

_thread_numbers = itertools.count(1)


class _ThisThread(threading.local):
    pool: Pool | None = None


_this_thread = _ThisThread()
# An operator may fork, and the child has no pool.
at_fork(after_in_child=lambda: setattr(_this_thread, "pool", None))


def current_pool() -> Pool | None:
    """The pool that the calling thread belongs to."""
    return _this_thread.pool


@contextlib.contextmanager
def blocking() -> Iterator[None]:
    """Wait for long. A pool's thread gets a stand-in, since other runs may need its place."""
    pool = current_pool()
    if pool is None:
        yield
        return
    pool.grow()
    try:
        yield
    finally:
        pool.shrink()


class NativeRun(Protocol):
    """A `RunState` at `address`, and the Python that goes with it."""

    address: int
    #: Set before any thread can be in it, since a task that fails must stop it at once.
    run_list: RunList

    @property
    def is_brief(self) -> bool:
        """Whether it is a sync call of a few milliseconds at most, which a shortcut could be."""

    def did_join(self) -> None:
        """It is in its list now, and so can be stopped from outside."""

    def perform(self, task: int) -> bool:
        """Do one of Python's tasks. False if that has had to wait: `settle` it when it is done."""

    def did_retire(self) -> None:
        """No thread is in it any more, and none will be."""


class RunList:
    """The runs that some threads share, as the walker keeps them."""

    def __init__(self, **settings: int) -> None:
        self._state = PoolState(lock=_new_lock(), **settings)
        self.address = ctypes.addressof(self._state)

    def __del__(self, free: Any = _free_lock) -> None:
        if hasattr(self, "_state"):
            free(self._state.lock)

    def admit(self, run: NativeRun) -> None:
        run.run_list = self
        walker().admit(self.address, run.address)
        run.did_join()

    def stop(self, run: NativeRun) -> None:
        """Let no further tile of `run` be claimed."""
        if walker().stop(self.address, run.address):
            self._retire(run.address)

    def _retire(self, address: int) -> None:
        pass


class _Worker:
    def __init__(self) -> None:
        self.state = WorkerState(bell=_new_lock())
        _acquire_lock(self.state.bell, 0)
        self.address = ctypes.addressof(self.state)

    def __del__(self, free_lock: Any = _free_lock, free_memory: Any = _free_memory) -> None:
        if not hasattr(self, "state"):  # Ctrl-C has cut `__init__` short
            return
        free_memory(self.state.scratch_block)
        free_lock(self.state.bell)


class _Guest(_Worker):
    """A thread from outside. It works in a pool, or as the only worker of a list of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.runs, self.walker = RunList(is_private=True), walker()
        #: A pool with no workers, which it can always visit.
        self.empty_pool = RunList(vacancies=1, welcome=_WELCOME_NS)

    @staticmethod
    def borrow() -> _Guest:
        try:
            guest = _guests.pop()
        except IndexError:
            guest = _Guest()
        guest.state.thread = threading.get_ident()
        return guest

    def give_back(self) -> None:
        self.state.claimed = 0
        if self.state.scratch_bytes <= KEPT_SCRATCH:
            _guests.append(self)


_guests: list[_Guest] = []


def walk_here(address: int, run: NativeRun | None = None) -> None:
    """Do all of a run on the calling thread. Without `run` it is only kernels, unstoppable."""
    guest = _Guest.borrow()
    native, runs = guest.walker, guest.runs
    if run is None:
        native.serve(runs.address, guest.address, address)
    else:
        runs.admit(run)
        while native.serve(runs.address, guest.address, 0) == Event.TASK:
            run.perform(guest.state.claims[0].task)
    guest.give_back()


def visit_alone(address: int) -> int:
    """`Pool.visit` with nobody to help, and so with no lock to share."""
    guest = _Guest.borrow()
    outcome = guest.walker.visit(guest.empty_pool.address, guest.address, address, False)
    guest.give_back()
    return outcome


def walk_tiny(blank: int, arrays: int) -> int:
    """Do a run of a few short kernels here, with the GIL. Nonzero if it has ended well.

    `blank` is the address of a `RunState` that lacks its arrays, and which is left as it is.
    """
    try:
        guest = _guests.pop()
    except IndexError:
        guest = _Guest()
    has_ended_well = guest.walker.walk_tiny(guest.runs.address, guest.address, blank, arrays)
    _guests.append(guest)
    return has_ended_well


class Pool(RunList):
    """Threads that share the runs given to them, and call jobs in between.

    They start when they are first needed.
    """

    def __init__(self, workers: int) -> None:
        # A worker that stayed awake without a processor of its own would take the caller's.
        super().__init__(warmth=_WARMTH_NS if workers <= usable_cpus() else 0, welcome=_WELCOME_NS)
        self.arenas, self.places = Arenas(workers + 2), Places(workers)
        #: For each model whose runs go in batches, by the magnitude of their loops.
        self.batch_queues = weakref.WeakKeyDictionary[Any, dict[int, BatchQueue]]()
        #: Threads that are yet to start; and those that are neither blocked nor told to end.
        self._unstarted, self._available = workers, 0
        self._jobs: deque[Job | None] = deque()
        #: Keeps each run, and so its memory, alive while threads may be in it.
        self._runs: dict[int, NativeRun] = {}
        #: The addresses of those that are not brief. While there are any, callers take no places.
        self.long_runs: set[int] = set()
        self._threads: set[threading.Thread] = set()
        self._lock = threading.RLock()
        #: Whether the walker has been compiled, and told of the jobs that came before that.
        self.is_serving = False
        self._has_ended = False

    def walk(self, run: NativeRun) -> None:
        """Have the threads do `run`."""
        self.start()
        self.keep(run)
        self.admit(run)

    @property
    def has_callers_only(self) -> bool:
        """Whether the holder of a place had better work alone than ask the workers for help."""
        return not self.long_runs and (len(self.places.callers) > 1 or bool(self._runs))

    def keep(self, run: NativeRun) -> None:
        """Hold `run` until it retires, so that its memory outlives the threads that are in it."""
        self._runs[run.address], run.run_list = run, self
        if not run.is_brief:
            self.long_runs.add(run.address)

    def forget(self, run: NativeRun) -> None:
        """Undo `keep` for a run that no thread is in, and whose end no worker will report."""
        self.long_runs.discard(run.address)
        del self._runs[run.address]

    def visit(self, address: int, may_run_inline: bool = False) -> int:
        """Work on a run of kernels on this thread, helped by the workers. Returns a `Visit`.

        For a run that `can_be_left`, call `keep` before, and `take_over` if it has been left. Any
        other is stopped, with no fault, when it outstays its welcome.
        """
        guest = _Guest.borrow()
        outcome = guest.walker.visit(self.address, guest.address, address, may_run_inline)
        guest.give_back()
        return outcome

    def take_over(self, run: NativeRun) -> None:
        """Go on with a run that its guest has left, as if it had been given to `walk`."""
        if walker().hand_over(self.address, run.address):
            self._retire(run.address)
        else:
            run.did_join()

    def settle(self, run: NativeRun, task: int) -> None:
        """End a task that `perform` left unfinished."""
        if walker().settle(self.address, run.address, task):
            self._retire(run.address)

    def _retire(self, address: int) -> None:
        self.long_runs.discard(address)
        self._runs.pop(address).did_retire()

    def post(self, job: Job | None) -> None:
        """Have a thread call `job`. None tells one thread to end."""
        if job is not None:
            self.start()
        if self.is_serving or not self._keep_for_start(job):
            self._jobs.append(job)
            walker().announce(self.address)
        if self._has_ended:
            self._end()

    def _keep_for_start(self, job: Job | None) -> bool:
        with self._lock:
            if not self.is_serving:
                self._jobs.append(job)
            return not self.is_serving

    def start(self) -> None:
        """Start the threads that the pool lacks.

        The system may refuse one for a moment, as at a container's limit. The pool then goes on
        with those that it has, and tries again at its next run or job. With none that is free to
        work, it raises.
        """
        if self._unstarted:
            with self._lock:
                try:
                    while self._unstarted:
                        self._add_thread()
                        self._unstarted, self._available = self._unstarted - 1, self._available + 1
                except RuntimeError:
                    if not self._available:
                        raise

    def grow(self) -> None:
        """Have one more thread until `shrink`, since the calling one is about to block.

        If none can start and all the others are blocked too, nobody would work, so that raises.
        """
        with self._lock:
            self._unstarted, self._available = self._unstarted + 1, self._available - 1
            try:
                self.start()
            except RuntimeError:
                self.shrink()
                raise

    def shrink(self) -> None:
        with self._lock:
            if self._unstarted:  # the calling thread takes the place that no stand-in has filled
                self._unstarted, self._available = self._unstarted - 1, self._available + 1
                return
        self.post(None)

    def _add_thread(self) -> None:
        name = f"serrano-{next(_thread_numbers)}"
        thread = threading.Thread(target=self._work, name=name, daemon=True)
        thread.start()
        self._threads.add(thread)

    def shut_down(self, wait: bool) -> None:
        """End the threads, once they have called the jobs that are already posted."""
        with self._lock:
            self._unstarted, threads = 0, list(self._threads)
        for _ in threads:
            self.post(None)
        if wait:
            while threads:  # again, for the stand-ins that those have added
                for thread in threads:
                    thread.join()
                with self._lock:
                    threads = [thread for thread in self._threads if thread.is_alive()]
            self._end()
            self.arenas = Arenas(0)

    def _end(self) -> None:
        """With no thread left, a job that a run needs in order to unwind is called at once."""
        self._has_ended = True
        while self._jobs:
            try:
                job = self._jobs.popleft()
            except IndexError:
                return
            if job is not None:
                job()

    def _begin_serving(self) -> Walker:
        native = walker()
        with self._lock:
            if not self.is_serving:
                for _ in range(len(self._jobs)):
                    native.announce(self.address)
                self.is_serving = True
        return native

    def _work(self) -> None:
        _this_thread.pool, worker = self, _Worker()
        worker.state.thread = threading.get_ident()
        try:
            serve = self._begin_serving().serve
        except Exception:  # each run now meets the same error itself, and raises it
            self._end()
            return
        while True:
            try:
                if not self._handle(serve(self.address, worker.address, 0), worker.state):
                    break
            except BaseException:  # runs catch their own errors; the pool must outlive a bug
                sys.excepthook(*sys.exc_info())
        with self._lock:
            self._threads.discard(threading.current_thread())

    def _handle(self, event: int, worker: WorkerState) -> bool:
        """In a frame of its own, so that an idle thread holds nothing of its last run."""
        if event == Event.JOB:
            job = self._jobs.popleft()
            if job is None:
                return False
            job()
        elif event == Event.IDLE:
            while not _wait_for_lock(worker.bell, _LONGEST_SLEEP, 0):
                pass  # any Python code frees the objects that wait for this thread
        elif event == Event.RETIRED:
            following = worker.retired
            while address := following:
                following = RunState.from_address(address).next
                self._retire(address)
        elif not self._runs[worker.run].perform(worker.claims[0].task):
            worker.claimed = 0
        return True
