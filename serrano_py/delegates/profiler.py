"""Where the time went."""

from __future__ import annotations

import json
import os
import threading
from collections import defaultdict, deque
from typing import Any, Literal

from serrano_py.core.errors import InputError
from serrano_py.core.files import replacing
from serrano_py.core.text import printable
from serrano_py.runtime.run import Run, StepRecord

_WIDEST_NAME = 64


class Profiler:
    """Collects the time of every step. It reads stamps that runs make anyway, and slows no work.

    Only the latest `max_records` are kept, so it can stay attached to a server.
    """

    def __init__(self, max_records: int = 100_000) -> None:
        self._lock = threading.Lock()
        self._records: deque[StepRecord] = deque(maxlen=max_records)

    def run_did_end(self, run: Run) -> None:
        records = run.records
        with self._lock:
            self._records += records

    @property
    def records(self) -> list[StepRecord]:
        """The steps of the runs that have ended."""
        with self._lock:
            return list(self._records)

    def clear(self) -> None:
        with self._lock:
            self._records.clear()

    def table(self, by: Literal["kind", "label"] = "kind", top: int | None = 20) -> str:
        """The `top` kinds, or labels, that took longest, as text.

        A step's time is from its start to its end, so steps that overlap add up to more than the
        time that has passed.
        """
        if by not in ("kind", "label"):
            raise InputError(f"A table is by 'kind' or by 'label', not by {by!r}.")
        groups: dict[str, list[float]] = defaultdict(list)
        for record in self.records:
            groups[getattr(record, by)].append(record.end - record.start)
        ranked = sorted(groups.items(), key=lambda group: -sum(group[1]))
        rows = [(_shortened(printable(name)), times) for name, times in ranked[:top]]
        if rest := ranked[len(rows) :]:
            rows.append((f"({len(rest)} more)", [time for _, times in rest for time in times]))
        total = sum(sum(times) for _, times in rows) or 1.0
        width = max([len(by), *(len(name) for name, _ in rows)])
        lines = [f"{by:<{width}}  {'steps':>7}  {'total ms':>10}  {'mean ms':>9}  {'share':>6}"]
        lines += [
            f"{name:<{width}}  {len(times):>7}  {sum(times) * 1e3:>10.2f}"
            f"  {sum(times) / len(times) * 1e3:>9.3f}  {sum(times) / total:>6.1%}"
            for name, times in rows
        ]
        return "\n".join(lines)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the steps in the Chrome trace format, which Perfetto opens."""
        lanes, process = lanes_of(self.records), os.getpid()
        events: list[dict[str, Any]] = []
        for lane, (name, records) in enumerate(lanes.items(), 1):
            place = {"pid": process, "tid": lane}
            events.append({"name": "thread_name", "ph": "M", **place, "args": {"name": name}})
            events += [
                {
                    "name": record.label,
                    "cat": record.kind,
                    "ph": "X",
                    **place,
                    "ts": record.start * 1e6,
                    "dur": (record.end - record.start) * 1e6,
                    "args": {"run": record.run_id, "nodes": record.nodes},
                }
                for record in records
            ]
        with replacing(path) as file:
            file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())


def lanes_of(records: list[StepRecord]) -> dict[str, list[StepRecord]]:
    """A lane for each thread, in which no two steps overlap, as trace viewers require.

    A thread may begin a step while others are still finishing its last. Then it has more lanes.
    """
    threads: dict[int, list[list[StepRecord]]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.start):
        lanes = threads[record.thread]
        lane = next((lane for lane in lanes if lane[-1].end <= record.start), None)
        if lane is None:
            lanes.append(lane := [])
        lane.append(record)
    return {
        f"thread {number}" + f" ({index + 1})" * bool(index): lane
        for number, lanes in enumerate(threads.values(), 1)
        for index, lane in enumerate(lanes)
    }


def _shortened(name: str) -> str:
    half = _WIDEST_NAME // 2 - 2
    return name if len(name) <= _WIDEST_NAME else f"{name[:half]}...{name[-half:]}"
