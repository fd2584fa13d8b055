"""Steps along time, in a lane for each thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from serrano_py.core.text import printable
from serrano_py.runs.run import StepRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDEST_NAME = 64
#: Matplotlib's default cycle without its grey, which is for the kinds that are left over.
_COLOURS = ["C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9"]
_GREY = "0.6"
#: Outlines part neighbours of one kind, but would hide narrower bars altogether.
_MOST_OUTLINED = 300


def lanes_of(records: Sequence[StepRecord]) -> dict[str, list[StepRecord]]:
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
    origin = min((record.start for record in records), default=0.0)
    height = min(max(1.2 + 0.45 * len(lanes), 0.6 + 0.24 * len(kinds[: len(_COLOURS) + 1])), 16)
    figure, axes = pyplot.subplots(figsize=(12, height), layout="constrained")
    for row, lane in enumerate(lanes.values()):
        axes.broken_barh(
            [((step.start - origin) * 1e3, (step.end - step.start) * 1e3) for step in lane],
            (row - 0.4, 0.8),
            facecolors=[colours.get(step.kind, _GREY) for step in lane],
            edgecolor="white",
            linewidth=0.4 if len(records) <= _MOST_OUTLINED else 0,
        )
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.set(
        xlabel="ms", xmargin=0.005, title=f"{len(records)} steps, by the thread that began each"
    )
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
