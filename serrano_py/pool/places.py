"""Places for the threads of a server that make many short sync calls at once.

One such caller visits the pool, and the workers help it. Several need no help, since they keep the
processors busy as they are. Handing their runs to the workers would only add two wake-ups to each,
and the tiles of all would pass through the pool's one lock. So each caller walks its run alone, in
one of as many places as the pool has workers, and the rest wait for theirs without the GIL.

A lock alone would starve those that wait: a thread that has just released it is back with its next
call before a sleeping one has woken. Handing it over after every call would leave the processor
idle for each wake-up. So a thread may come straight back for a short *turn*, and then must queue.
"""

from __future__ import annotations

import itertools
import threading
import time

_TURN_SECONDS = 1e-3


class Place:
    def __init__(self) -> None:
        #: The first in the `queue` holds that while it waits for `lock`, so that none can pass it.
        self.lock, self.queue = threading.Lock(), threading.Lock()
        #: Whose turn it is, and until when.
        self.thread, self.turn_ends = 0, 0.0


class Places:
    def __init__(self, count: int) -> None:
        self._all = [Place() for _ in range(count)]
        self._in_rotation = itertools.cycle(self._all)
        #: The threads that hold a place or wait for one.
        self.callers: set[int] = set()

    def take(self) -> Place | None:
        """Wait for a place, and `leave` it afterwards. None if this thread must do without.

        The main thread must, because signals' handlers run on it. One that raised could leave a
        place taken for ever, and one that joined the other threads would wait for its own place.
        So must a nested call, which a finalizer can make.
        """
        thread = threading.get_ident()
        if thread == threading.main_thread().ident or thread in self.callers:
            return None
        self.callers.add(thread)
        for place in self._all:
            has_turn = place.thread == thread and time.perf_counter() < place.turn_ends
            if has_turn and place.lock.acquire(blocking=False):
                return place
        place = self._free_or_next()
        try:
            with place.queue:
                place.lock.acquire()
        except BaseException:  # such as a timeout of gevent's
            self.callers.remove(thread)
            raise
        place.thread, place.turn_ends = thread, time.perf_counter() + _TURN_SECONDS
        return place

    def leave(self, place: Place) -> None:
        place.lock.release()
        self.callers.remove(threading.get_ident())

    def _free_or_next(self) -> Place:
        for place in self._all:
            if not (place.lock.locked() or place.queue.locked()):
                return place
        return next(self._in_rotation)
