"""Calling a function after a delay that is too short for an event loop's timers."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

#: The seconds for which the thread waits to be needed again, as it is at a stream's next token.
_LINGER = 0.05


class Alarm:
    """Holds one call at a time. Its thread exists only while it is in use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = queue.SimpleQueue[tuple[float, Callable[[], object]]]()
        self._is_set = self._has_thread = False

    def set(self, delay: float, function: Callable[[], object]) -> bool:
        """Call `function` after `delay`, unless an earlier call is still to come.

        False if no thread can be had to wait with, as at a container's limit.
        """
        with self._lock:
            if not self._has_thread:
                try:
                    threading.Thread(target=self._serve, daemon=True).start()
                except RuntimeError:
                    return False
                self._has_thread = True
            if not self._is_set:
                self._is_set = True
                self._calls.put((time.perf_counter() + delay, function))
        return True

    def _serve(self) -> None:
        while True:
            try:
                self._ring(*self._calls.get(timeout=_LINGER))
            except queue.Empty:
                with self._lock:
                    if not self._is_set:
                        self._has_thread = False
                        return

    def _ring(self, when: float, function: Callable[[], object]) -> None:
        # A lock's timeout would wait for the next tick on Windows, up to 16 ms.
        time.sleep(max(when - time.perf_counter(), 0))
        with self._lock:
            self._is_set = False
        function()
