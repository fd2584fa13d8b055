"""Where the time went."""

from __future__ import annotations

import json
import os
from collections import defaultdict, deque
from typing import TYPE_CHECKING, Any, Literal

from serrano_py.core.errors import InputError
from serrano_py.core.files import replacing
from serrano_py.delegates.timeline import caption, draw, lanes_of
from serrano_py.runs.records import AWAITED, StepRecord
from serrano_py.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Profiler:
    """Collects the time of every step. It reads native time stamps, and holds up no work.

    Only the latest `max_records` are kept, so it can stay attached to a server.
    """

    def __init__(self, max_records: int = 100_000) -> None:
        if not isinstance(max_records, int) or max_records < 1:
            raise InputError(f"max_records must be at least 1, not {max_records!r}.")
        # No lock, which a fork could leave held: extending and copying a deque are atomic.
        self._records: deque[StepRecord] = deque(maxlen=max_records)

    def run_did_end(self, run: Run) -> None:
        self._records.extend(run.records)

    @property
    def records(self) -> list[StepRecord]:
        """The steps of the runs that have ended."""
        return list(self._records.copy())

    def clear(self) -> None:
        self._records.clear()

    def table(self, by: Literal["kind", "label"] = "kind", top: int | None = 20) -> str:
        """The `top` kinds, or labels, that took longest, as text.

        A step's time is its `busy`: what all threads spent in it, without the steps inside it.
        The time for which operators were awaited is not part of that, and follows the table.
        """
        if by not in ("kind", "label"):
            raise InputError(f"A table is by 'kind' or by 'label', not by {by!r}.")
        if top is not None and (not isinstance(top, int) or top < 0):
            raise InputError(f"top must be a number of rows, or None for all, not {top!r}.")
        records = self.records
        ranked = _ranked(records, by)
        rows = [(caption(name), steps) for name, steps in ranked[:top]]
        if rest := ranked[len(rows) :]:
            rows.append((f"({len(rest)} more)", [step for _, steps in rest for step in steps]))
        total, is_batched = _seconds(records) or 1.0, any(each.batch > 1 for each in records)
        width = max([len(by), *(len(name) for name, _ in rows)])
        lines = [
            f"{by:<{width}}  {'steps':>7}  {'total ms':>10}  {'mean ms':>9}  {'share':>6}"
            + f"  {'batch':>5}" * is_batched
        ]
        for name, steps in rows:
            seconds, batch = _seconds(steps), sum(step.batch for step in steps) / len(steps)
            lines.append(
                f"{name:<{width}}  {len(steps):>7}  {seconds * 1e3:>10.2f}"
                f"  {seconds / len(steps) * 1e3:>9.3f}  {seconds / total:>6.1%}"
                + f"  {batch:>5.1f}"
                * is_batched
            )
        for name, steps in _ranked([each for each in records if each.thread == AWAITED], by)[:top]:
            seconds = sum(step.end - step.start for step in steps)
            lines.append(f"{caption(name)} was awaited for {seconds * 1e3:.2f} ms, on no thread.")
        return "\n".join(lines)

    def plot(self) -> Figure:
        """A matplotlib timeline, with a lane for each thread and a colour for each kind."""
        records = self.records
        return draw(records, [kind for kind, _ in _ranked(records, "kind")])

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write each thread's part in each step in the Chrome trace format, for Perfetto."""
        lanes, process = lanes_of(self.records), os.getpid()
        events: list[dict[str, Any]] = []
        for lane, (name, records) in enumerate(lanes.items(), 1):
            track = {"pid": process, "tid": lane}
            events.append({"name": "thread_name", "ph": "M", **track, "args": {"name": name}})
            events += [
                {
                    "name": record.label,
                    "cat": record.kind,
                    "ph": "X",
                    **track,
                    "ts": record.start * 1e6,
                    "dur": (record.end - record.start) * 1e6,
                    "args": {"run": record.run_id, "nodes": record.nodes, "batch": record.batch},
                }
                for record in records
            ]
        with replacing(path) as file:
            file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())


def _seconds(records: list[StepRecord]) -> float:
    return sum(record.busy for record in records)


def _ranked(records: list[StepRecord], by: str) -> list[tuple[str, list[StepRecord]]]:
    """Each kind or label with its steps, the most time first."""
    groups: dict[str, list[StepRecord]] = defaultdict(list)
    for record in records:
        groups[getattr(record, by)].append(record)
    return sorted(groups.items(), key=lambda group: -_seconds(group[1]))
