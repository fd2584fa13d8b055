"""A progress bar."""

from __future__ import annotations

import sys
import threading
from typing import Any

import tqdm
import tqdm.auto

from serrano_py.core.forking import restart_after_fork
from serrano_py.core.text import printable
from serrano_py.runs.listeners import CountsRuns
from serrano_py.runs.run import Run

_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


class _LiveBar(tqdm.auto.tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm would leave a thread of its own running


class _LoggedBar(tqdm.tqdm):  # type: ignore[type-arg]
    """For a pipe or a file, where nothing can be redrawn: only its last state is written."""

    monitor_interval = 0

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.disable and msg is None:  # which is how `close` calls it
            self.fp.write(str(self))


class Progress(CountsRuns):
    """One tqdm bar, in a terminal or a notebook, for all the runs that it watches at a time.

    The bar closes when the last of them ends. To keep one bar for runs that come one after
    another, say how many `runs` there will be, as a map does by itself. A pipe or a file gets one
    line, as the bar closes. Other keywords go to tqdm. A load gets a bar of its own. A while loop's
    end is not known, so the bar counts its iterations.
    """

    def __init__(self, description: str | None = None, *, runs: int = 0, **options: Any) -> None:
        # The total is always 1, because a notebook's widget does not follow one that changes.
        self._options = {
            "bar_format": _FORMAT,
            "miniters": 0,
            "smoothing": 0,
            **options,
            "total": 1,
        }
        if description is not None:
            self._options["desc"] = printable(description)
        self._expected = runs
        self._restart()
        restart_after_fork(self)

    def _restart(self) -> None:
        """Forget the runs that are under way, as a forked child must."""
        self._lock = threading.Lock()
        self._load_bar: Any = None
        self._clear()

    def _clear(self) -> None:
        self._bar: Any = None
        self._fractions: dict[int, float] = {}
        self._iterations: dict[int, int] = {}
        self._ended = self._failed = self._all_iterations = 0
        self._done = 0.0
        #: The length of each map that is under way, or 0, and the runs that maps have promised.
        self._maps: list[int] = []
        self._promised, self._is_cut_short = 0, False

    def _new_bar(self, **defaults: Any) -> Any:
        file = self._options.get("file") or sys.stderr
        return (_LiveBar if _redraws(file) else _LoggedBar)(**defaults | self._options)

    def load_did_progress(self, fraction: float) -> None:
        with self._lock:
            if self._load_bar is None or fraction == 0:  # the last load may have failed
                self._load_bar = self._new_bar(desc="Loading")
            self._load_bar.update(fraction - self._load_bar.n)
            if fraction == 1:
                self._load_bar.refresh()
                self._load_bar.close()
                self._load_bar = None

    def run_will_begin(self, run: Run) -> None:
        with self._lock:
            if self._bar is None:
                self._bar = self._new_bar()
            self._fractions[run.id], self._iterations[run.id] = 0.0, 0
            self._show()

    def run_did_progress(self, run: Run) -> None:
        with self._lock:
            if run.id in self._fractions:
                self._advance(run)
                self._show()

    def run_did_end(self, run: Run) -> None:
        with self._lock:
            if run.id not in self._fractions:  # its bar could not be made
                return
            self._advance(run)
            del self._fractions[run.id], self._iterations[run.id]
            self._ended, self._failed = self._ended + 1, self._failed + (run.error is not None)
            self._show()
            self._close_if_over()

    def _map_will_begin(self, expected: int) -> None:
        with self._lock:
            self._maps.append(expected)
            self._promised = max(self._promised, self._ended + len(self._fractions)) + expected

    def _map_did_end(self, expected: int, is_complete: bool) -> None:
        with self._lock:
            if expected in self._maps:  # or a fork has cleared it
                self._maps.remove(expected)
                self._is_cut_short |= not is_complete
                self._close_if_over()

    def _close_if_over(self) -> None:
        are_more_to_come = self._ended < self._expected and not self._is_cut_short
        if self._fractions or self._maps or are_more_to_come:
            return
        bar, is_complete = self._bar, not (self._failed or self._is_cut_short)
        self._clear()
        if bar is not None:  # a map may have had no request
            bar.n = 1 if is_complete else bar.n  # a sum of fractions may fall just short
            bar.refresh()  # a widget is not redrawn as it closes
            bar.close()

    def _advance(self, run: Run) -> None:
        fraction, iterations = run.fraction, run.iterations
        self._done += fraction - self._fractions[run.id]
        self._all_iterations += iterations - self._iterations[run.id]
        self._fractions[run.id], self._iterations[run.id] = fraction, iterations

    def _show(self) -> None:
        bar, begun = self._bar, self._ended + len(self._fractions)
        total = max(self._expected, self._promised, begun)
        is_open_ended = 0 in self._maps and not self._expected
        notes = []
        if is_open_ended:
            notes.append(_counted(self._ended, "run"))
        elif total > 1:
            notes.append(f"{self._ended}/{total} runs")
        if self._all_iterations:
            notes.append(_counted(self._all_iterations, "iteration"))
        notes += [f"{self._failed} stopped"] * bool(self._failed)
        bar.set_postfix_str(", ".join(notes), refresh=False)
        bar.update(0 if is_open_ended else min(self._done / total, 1) - bar.n)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _redraws(file: Any) -> bool:
    """Whether `file` is a terminal, or a notebook's output, which does not claim to be one."""
    return file is not None and (file.isatty() or type(file).__module__.startswith("ipykernel"))
