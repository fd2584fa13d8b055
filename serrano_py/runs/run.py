"""A run as its delegates see it."""

from __future__ import annotations

import itertools
import time
from typing import Protocol

from serrano_py.runs.records import StepRecord

_ids = itertools.count(1)


class StepLog(Protocol):
    """The progress of a part of a run, which is read while the work goes on."""

    #: The part of the run's estimated cost that this stands for.
    share: float

    @property
    def total(self) -> int: ...

    @property
    def completed(self) -> int: ...

    @property
    def fraction(self) -> float: ...

    @property
    def iterations(self) -> int: ...

    def records(self, run_id: int) -> list[StepRecord]: ...


class Run:
    """One computation: an operator, a list of them, or a model on one set of feeds.

    `submitted`, `start` and `end` are `time.perf_counter` seconds, or None until they happen.
    `error` is what ended it early, a cancellation included.
    """

    def __init__(self) -> None:
        self.id = next(_ids)
        self.submitted = time.perf_counter()
        self.start: float | None = None
        self.end: float | None = None
        self.error: BaseException | None = None
        self._logs: list[StepLog] = []
        self._fraction = 0.0

    @property
    def total(self) -> int:
        """The number of steps, as far as they have been planned."""
        return sum(log.total for log in self._logs)

    @property
    def completed(self) -> int:
        """The number of steps that have ended."""
        return sum(log.completed for log in self._logs)

    @property
    def fraction(self) -> float:
        """How much of the estimated cost is done. It never falls, and is 1.0 on success."""
        succeeded = self.end is not None and self.error is None
        done = 1.0 if succeeded else sum(log.share * log.fraction for log in self._logs)
        self._fraction = max(self._fraction, min(done, 1.0))
        return self._fraction

    @property
    def iterations(self) -> int:
        """How many iterations its while loops have begun, without those of one inside another."""
        return sum(log.iterations for log in self._logs)

    @property
    def records(self) -> list[StepRecord]:
        """The steps that have ended, in the order that they began; and copies to or from a GPU.

        Those inside loops and branches are among them, though `total` does not count them.
        """
        found = [record for log in self._logs for record in log.records(self.id)]
        return sorted(found, key=lambda record: record.start)

    def __repr__(self) -> str:
        failure = "" if self.error is None else f", {type(self.error).__name__}"
        return f"<Run {self.id}: {self.completed} of {self.total} steps{failure}>"


def logs_of(run: Run) -> list[StepLog]:
    """Where the work puts its logs, for `run` to read."""
    return run._logs
