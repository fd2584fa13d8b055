"""The threads, and Python's side of the native loop that they work in."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from serrano_py.backends.cpu.state import Event, PoolState, WorkerState
from serrano_py.backends.cpu.walker import Walker, walker
from serrano_py.runtime.fibers import Job

if TYPE_CHECKING:
    from serrano_py.runtime.pool_walk import PoolWalk


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire_lock = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = _python_api("PyThread_free_lock", None, ctypes.c_void_p)
_free_memory = _python_api("PyMem_RawFree", None, ctypes.c_void_p)

_thread_numbers = itertools.count(1)


class _ThisThread(threading.local):
    pool: Pool | None = None


_this_thread = _ThisThread()
if hasattr(os, "register_at_fork"):  # an operator may fork, and the child has no pool
    os.register_at_fork(after_in_child=lambda: setattr(_this_thread, "pool", None))


def current_pool() -> Pool | None:
    """The pool that the calling thread belongs to."""
    return _this_thread.pool


@contextlib.contextmanager
def blocking() -> Iterator[None]:
    """Wait for other runs. A pool's thread gets a stand-in, since they may need its place."""
    pool = current_pool()
    if pool is None:
        yield
        return
    pool.add_thread()
    try:
        yield
    finally:
        pool.post(None)


class Walks:
    """A native list of walks."""

    def __init__(self) -> None:
        self._state = PoolState(lock=_new_lock())
        self.address = ctypes.addressof(self._state)

    @property
    def native(self) -> Walker:
        return walker()

    def __del__(self, free: Any = _free_lock) -> None:
        if hasattr(self, "_state"):
            free(self._state.lock)


class _Worker:
    def __init__(self) -> None:
        self.state = WorkerState()
        self.address = ctypes.addressof(self.state)

    def __del__(self, free_lock: Any = _free_lock, free_memory: Any = _free_memory) -> None:
        free_memory(self.state.scratch_block)
        if self.state.bell:
            free_lock(self.state.bell)


class _Guest(_Worker):
    """A thread from outside, as the only worker of a list of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.walks, self.native = Walks(), walker()


_guests: list[_Guest] = []
_KEPT_GUEST_SCRATCH = 1 << 21


def walk_here(address: int, walk: PoolWalk | None = None) -> None:
    """Do all of a walk on the calling thread. Without `walk` it is only kernels, unstoppable."""
    try:
        guest = _guests.pop()
    except IndexError:
        guest = _Guest()
    state, native, walks = guest.state, guest.native, guest.walks
    state.thread = threading.get_ident()
    if walk is None:
        native.serve(walks.address, guest.address, address)
    else:
        native.admit(walks.address, address)
        walk.joined(walks)
        while native.serve(walks.address, guest.address, 0) == Event.ENTRY:
            walk.enter(state.entry)
    state.walk = 0
    if state.scratch_bytes <= _KEPT_GUEST_SCRATCH:
        _guests.append(guest)


class Pool(Walks):
    """Threads that share the walks admitted to them, and run jobs in between."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self._jobs: deque[Job | None] = deque()
        #: Keeps each admitted walk, and so its memory, alive while threads may be in it.
        self._admitted: dict[int, PoolWalk] = {}
        self._threads: set[threading.Thread] = set()
        self._lock = threading.RLock()
        #: Whether the walker has been compiled, and told of the jobs that came before that.
        self.has_started = False
        self._has_ended = False
        for _ in range(workers):
            self.add_thread()

    def add_thread(self) -> None:
        name = f"serrano-{next(_thread_numbers)}"
        thread = threading.Thread(target=self._work, name=name, daemon=True)
        with self._lock:
            thread.start()
            self._threads.add(thread)

    def post(self, job: Job | None) -> None:
        """Have a thread call `job`. None tells one thread to end."""
        if self.has_started or not self._keep_for_start(job):
            self._jobs.append(job)
            self.native.announce(self.address)
        if self._has_ended:
            self._end()

    def _keep_for_start(self, job: Job | None) -> bool:
        with self._lock:
            if not self.has_started:
                self._jobs.append(job)
            return not self.has_started

    def admit(self, walk: PoolWalk) -> None:
        self._admitted[walk.address] = walk
        self.native.admit(self.address, walk.address)
        walk.joined(self)

    def retire(self, address: int) -> None:
        self._admitted.pop(address).resume()

    def shut_down(self, wait: bool) -> None:
        """End the threads, once they have called the jobs that are already posted."""
        threads = list(self._threads)
        for _ in threads:
            self.post(None)
        if wait:
            while threads:  # again, for the stand-ins that those have added
                for thread in threads:
                    thread.join()
                with self._lock:
                    threads = [thread for thread in self._threads if thread.is_alive()]
            self._end()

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

    def _start(self) -> Walker:
        native = walker()
        with self._lock:
            if not self.has_started:
                for _ in range(len(self._jobs)):
                    native.announce(self.address)
                self.has_started = True
        return native

    def _work(self) -> None:
        _this_thread.pool, worker = self, _Worker()
        worker.state.thread, worker.state.bell = threading.get_ident(), _new_lock()
        _acquire_lock(worker.state.bell, 0)
        try:
            serve = self._start().serve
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
        elif event == Event.RETIRED:
            address, worker.walk = worker.walk, 0
            self.retire(address)
        elif not self._admitted[worker.walk].enter(worker.entry):
            worker.walk = 0  # the entry is parked, and whoever finishes it settles it
        return True
