"""A progress bar."""

from __future__ import annotations

import threading
from typing import Any

from tqdm.auto import tqdm

from serrano_py.core.text import printable
from serrano_py.runtime.run import Run

_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm would leave a thread of its own running


class Progress:
    """One tqdm bar, in a terminal or a notebook, for all the runs that it watches at a time.

    The bar closes when the last of them ends. To keep one bar for runs that come one after
    another, say how many `runs` there will be. Other keywords go to tqdm.
    """

    def __init__(self, description: str | None = None, *, runs: int = 0, **options: Any) -> None:
        self._options = {"bar_format": _FORMAT, **options}
        if description is not None:
            self._options["desc"] = printable(description)
        self._expected = runs
        self._lock = threading.Lock()
        self._bar: Any = None
        self._fractions: dict[int, float] = {}
        self._ended = self._failed = 0
        self._done = 0.0

    def run_will_begin(self, run: Run) -> None:
        with self._lock:
            self._fractions[run.id] = 0.0
            if self._bar is None:
                self._bar = _Bar(total=max(self._expected, 1), miniters=0, **self._options)
            self._show()

    def run_did_progress(self, run: Run) -> None:
        with self._lock:
            self._advance(run)
            self._show()

    def run_did_end(self, run: Run) -> None:
        with self._lock:
            self._advance(run)
            del self._fractions[run.id]
            self._ended, self._failed = self._ended + 1, self._failed + (run.error is not None)
            self._show()
            if not self._fractions and self._ended >= self._expected:
                self._bar.n = self._bar.n if self._failed else self._bar.total
                self._bar.close()
                self._bar, self._ended, self._failed, self._done = None, 0, 0, 0.0

    def _advance(self, run: Run) -> None:
        fraction = run.fraction
        self._done += fraction - self._fractions[run.id]
        self._fractions[run.id] = fraction

    def _show(self) -> None:
        bar = self._bar
        bar.total = max(self._expected, self._ended + len(self._fractions))
        notes = [f"{self._ended}/{bar.total} runs"] * (bar.total > 1)
        notes += [f"{self._failed} stopped"] * bool(self._failed)
        bar.set_postfix_str(", ".join(notes), refresh=False)
        bar.update(min(self._done, bar.total) - bar.n)
