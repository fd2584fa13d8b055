"""Steps along time, in a lane for each thread."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from serrano_py.core.text import printable
from serrano_py.runs.records import (
    AWAITED,
    StepRecord,
    ThreadPart,
    including,
    is_timed_by_thread,
    one_for_each_thread,
    parts_of,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDEST_NAME = 64
#: Matplotlib's default cycle without its grey, which is for the kinds that are left over.
_COLOURS = ["C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9"]
_GREY = "0.6"
#: The most bars that get outlines. Those separate neighbours, but would hide narrow bars.
_MOST_OUTLINED = 300
_MOST_NUMBERED = 24
#: Seconds by which rounding may make one bar reach into the next.
_CLOCK_NOISE = 1e-8


def lanes_of(records: Sequence[StepRecord]) -> dict[str, list[StepRecord]]:
    """A lane for each thread, with a bar for its part in each step. A bar is a record too.

    No two bars of a lane overlap, as trace viewers require. Steps that were not timed by thread,
    such as those that were awaited, are drawn whole, and get more lanes where they overlap.
    """
    threads: dict[int, list[list[StepRecord]]] = defaultdict(list)
    for record in sorted(_bars(records), key=lambda record: record.start):
        lanes = threads[record.thread]
        lane = next((lane for lane in lanes if lane[-1].end <= record.start), None)
        if lane is None:
            lanes.append(lane := [])
        lane.append(record)
    waits = threads.pop(AWAITED, [])
    named = {f"thread {number}": lanes for number, lanes in enumerate(threads.values(), 1)}
    return {
        name + f" ({index + 1})" * bool(index): lane
        for name, lanes in (named | {"awaited": waits}).items()
        for index, lane in enumerate(lanes)
    }


def _bars(records: Sequence[StepRecord]) -> Iterator[StepRecord]:
    work: dict[int, list[tuple[ThreadPart, StepRecord]]] = defaultdict(list)
    for record in _shared_once(records):
        if record.thread == AWAITED or not is_timed_by_thread(record):
            yield record
        else:
            for part in one_for_each_thread(parts_of(record)):
                work[part.thread].append((part, record))
    for thread, own in work.items():
        own.sort(key=lambda each: each[0].start)
        for index, start, end in _laid_out([part for part, _ in own]):
            yield own[index][1]._replace(thread=thread, start=start, end=end)


def _shared_once(records: Sequence[StepRecord]) -> list[StepRecord]:
    """Each run of a batch has a record of a step that they shared, with a part of its time."""
    shared: dict[tuple[str, float], list[StepRecord]] = defaultdict(list)
    for record in records:
        if record.batch > 1:
            shared[record.kind, record.end].append(record)
    return [record for record in records if record.batch == 1] + [
        including(first, others) if is_timed_by_thread(first) else first
        for first, *others in shared.values()
    ]


def _laid_out(parts: Sequence[ThreadPart]) -> Iterator[tuple[int, float, float]]:
    """Stretches of time for one thread's `parts`, which come by their starts; each with its index.

    A part says how long the thread was in a step, and between which times, but not when it moved
    to other steps meanwhile. Earliest-deadline-first scheduling finds an order that fits all of
    them. That is the true one for a part that had no break, or only other parts within it. The
    steps of a loop's body come out one after another, each as long as all its iterations.
    """
    pending: list[tuple[float, int, float]] = []  # a heap of deadline, index and time left
    for index, part in enumerate(parts):
        heapq.heappush(pending, (part.end, index, part.busy))
        now = part.start
        following = parts[index + 1].start if index + 1 < len(parts) else math.inf
        while pending and now < following:
            deadline, chosen, left = heapq.heappop(pending)
            end = max(min(now + left, deadline), now)
            if end > following + _CLOCK_NOISE:
                heapq.heappush(pending, (deadline, chosen, end - following))
            yield chosen, now, min(end, following)
            now = min(end, following)


def caption(name: str) -> str:
    """A kind or a label on one short line."""
    name, half = printable(name), _WIDEST_NAME // 2 - 2
    return name if len(name) <= _WIDEST_NAME else f"{name[:half]}...{name[-half:]}"


def draw(records: Sequence[StepRecord], kinds: Sequence[str]) -> Figure:
    """A bar for each thread's part in a step. The first of `kinds` get colours of their own."""
    try:
        from matplotlib import patches, pyplot  # noqa: PLC0415
    except ImportError as error:
        raise ImportError("Profiler.plot needs: pip install 'serrano_py[plot]'") from error
    lanes, colours = lanes_of(records), dict(zip(kinds, _COLOURS, strict=False))
    count = sum(map(len, lanes.values()))
    origin = min((record.start for record in records), default=0.0)
    height = min(max(1.2 + 0.45 * len(lanes), 0.6 + 0.24 * len(kinds[: len(_COLOURS) + 1])), 16)
    figure, axes = pyplot.subplots(figsize=(12, height), layout="constrained")
    for row, lane in enumerate(lanes.values()):
        axes.broken_barh(
            [((step.start - origin) * 1e3, (step.end - step.start) * 1e3) for step in lane],
            (row - 0.4, 0.8),
            facecolors=[colours.get(step.kind, _GREY) for step in lane],
            edgecolor="white",
            linewidth=0.4 if count <= _MOST_OUTLINED else 0,
        )
    _mark_batches(axes, list(lanes.values()), origin)
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.set(xlabel="ms", xmargin=0.005, title=f"{len(records)} steps, by thread")
    axes.invert_yaxis()

    keys = [(caption(kind), colour) for kind, colour in colours.items()]
    keys += [("others", _GREY)] * (len(kinds) > len(colours))
    if keys:
        handles = [patches.Patch(color=colour) for _, colour in keys]
        legend = figure.legend(handles, ["-"] * len(keys), loc="outside right upper", frameon=False)
        # Set afterwards, since a legend drops a name that starts with "_" and reads "$" as maths.
        for text, (name, _) in zip(legend.get_texts(), keys, strict=True):
            text.set(text=name, parse_math=False, usetex=False)
    return figure


def _mark_batches(axes: Axes, lanes: Sequence[Sequence[StepRecord]], origin: float) -> None:
    """A dark line under each step that runs shared, and their number wherever it changes."""
    shared = sorted(
        (
            (step.start, row, step)
            for row, lane in enumerate(lanes)
            for step in lane
            if step.batch > 1
        )
    )
    if not shared:
        return
    starts, ends = (
        [(getattr(s, edge) - origin) * 1e3 for *_, s in shared] for edge in ("start", "end")
    )
    axes.hlines([row + 0.4 for _, row, _ in shared], starts, ends, colors="black", linewidth=2)
    changes = [next(steps) for _, steps in itertools.groupby(shared, lambda each: each[2].batch)]
    for start, row, step in changes[:: -(-len(changes) // _MOST_NUMBERED)]:
        axes.text((start - origin) * 1e3, row, f" {step.batch} runs", va="center", fontsize=8)
