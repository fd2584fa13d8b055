"""`serrano profile`: where a model's time goes."""

from __future__ import annotations

import argparse
import os
import statistics
from pathlib import Path
from typing import get_args

from serrano_py.cli.feeds import generated_feeds, read_feeds
from serrano_py.cli.tables import counted, print_table, shape_text
from serrano_py.core.dtypes import dtype_name
from serrano_py.core.errors import InputError
from serrano_py.core.files import replacing
from serrano_py.core.modes import ComputationMode, Precision
from serrano_py.core.text import printable
from serrano_py.delegates import Profiler
from serrano_py.models.loading import load
from serrano_py.runs.run import Run
from serrano_py.serving.scheduler import Scheduler

_PICTURES = (".png", ".svg", ".pdf")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--feeds", metavar="FILE", help="an .npz of inputs by name; any that it lacks is generated")
    add(
        "--dim",
        type=_axis,
        action="append",
        default=[],
        metavar="NAME=LENGTH",
        help="the length of a named axis in generated inputs (default: 1); may be repeated",
    )
    add("--runs", type=_positive, default=10, metavar="N", help="runs to time (default: 10)")
    add("--threads", type=_positive, metavar="N", help="default: the CPUs that can be used")
    add("--by", choices=("kind", "label"), default="kind", help="what a row is (default: kind)")
    add("--top", type=_positive, default=20, metavar="N", help="rows to show (default: 20)")
    add("--trace", metavar="FILE", help="write all the runs in the Chrome trace format")
    add("--plot", type=_picture, metavar="FILE", help=f"draw the last run: {', '.join(_PICTURES)}")
    add("--no-optimize", action="store_true", help="make each node a step of its own")
    add("--fast-math", action="store_true", help="use the fast forms of exp, tanh and erf")
    add("--precision", choices=get_args(Precision), default="float32", help="of the products")
    add("--gpu", action="store_true", help="run on the GPU")


def profile(options: argparse.Namespace) -> None:
    """Run a model, and print the time that its steps take."""
    _check_destinations(options)
    given = {} if options.feeds is None else read_feeds(options.feeds)
    with Scheduler(options.threads) as scheduler:
        model = load(
            options.model,
            scheduler=scheduler,
            mode=ComputationMode.GPU if options.gpu else ComputationMode.CPU,
            optimize=not options.no_optimize,
            fast_math=options.fast_math,
            precision=options.precision,
        )
        feeds = given | generated_feeds(model.inputs, given, dict(options.dim))
        rows = [
            (
                name,
                f"{dtype_name(x.dtype)} {shape_text(x.shape)}",
                "generated" * (name not in given),
            )
            for name, x in feeds.items()
        ]
        place = "the GPU" if options.gpu else counted(scheduler.workers, "thread")
        print(printable(f"{options.model} on {place}"))
        print_table("Feeds", rows)
        model.run(feeds)  # untimed: the first run may have to plan
        stopwatch, every, last = _Stopwatch(), Profiler(), Profiler()
        for _ in range(options.runs):
            last.clear()
            model.run(feeds, delegate=[stopwatch, every, last])
    times = stopwatch.seconds
    median, best = statistics.median(times) * 1e3, min(times) * 1e3
    print(f"\n{counted(len(times), 'run')}: median {median:.3f} ms, best {best:.3f} ms\n")
    print(every.table(options.by, options.top))
    if options.trace is not None:
        every.save_trace(options.trace)
    if options.plot is not None:
        os.environ.setdefault("MPLBACKEND", "agg")  # or a desktop starts a window toolkit for it
        with replacing(options.plot) as file:
            last.plot().savefig(file, format=Path(options.plot).suffix[1:])


class _Stopwatch:
    """Each run's own time, which leaves out what the profilers take to collect its steps."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def run_did_end(self, run: Run) -> None:
        assert run.end is not None
        self.seconds.append(run.end - run.submitted)


def _check_destinations(options: argparse.Namespace) -> None:
    """Before the work, which may be long."""
    taken = [Path(name).resolve() for name in (options.model, options.feeds) if name is not None]
    for name in (options.trace, options.plot):
        if name is None:
            continue
        path = Path(name).resolve()
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"Cannot write {name!r}: name a file in a folder that exists.")
        if path in taken:
            raise InputError(f"Cannot write {name!r}, which this command also reads or writes.")
        taken.append(path)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _axis(text: str) -> tuple[str, int]:
    name, _, length = text.rpartition("=")
    if not name or not length.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a length, such as batch=4")
    return name, int(length)


def _picture(text: str) -> str:
    if Path(text).suffix.lower() not in _PICTURES:
        raise argparse.ArgumentTypeError(f"{text!r} does not end in one of {', '.join(_PICTURES)}")
    return text
