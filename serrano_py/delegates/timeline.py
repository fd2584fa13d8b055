"""Steps along time, in a lane for each thread."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from serrano_py.core.text import printable
from serrano_py.runs.run import AWAITED, StepRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDEST_NAME = 64
#: Matplotlib's default cycle without its grey, which is for the kinds that are left over.
_COLOURS = ["C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9"]
_GREY = "0.6"
#: Outlines part neighbours of one kind, but would hide narrower bars altogether.
_MOST_OUTLINED = 300
_MOST_NUMBERED = 24


def lanes_of(records: Sequence[StepRecord]) -> dict[str, list[StepRecord]]:
    """A lane for each thread, in which no two steps overlap, as trace viewers require.

    A thread may begin a step while others are still finishing its last. Then it has more lanes.
    A step that runs shared is there once, and those that were awaited have lanes of their own.
    """
    threads: dict[int, list[list[StepRecord]]] = defaultdict(list)
    shared: set[tuple[str, float]] = set()
    for record in sorted(records, key=lambda record: record.start):
        if record.batch > 1:
            if (record.kind, record.end) in shared:
                continue
            shared.add((record.kind, record.end))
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


def caption(name: str) -> str:
    """A kind or a label on one short line."""
    name, half = printable(name), _WIDEST_NAME // 2 - 2
    return name if len(name) <= _WIDEST_NAME else f"{name[:half]}...{name[-half:]}"


def draw(records: Sequence[StepRecord], kinds: Sequence[str]) -> Figure:
    """A bar for each step. The first of `kinds` get colours of their own."""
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
    axes.set(xlabel="ms", xmargin=0.005, title=f"{count} steps, by the thread that began each")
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
