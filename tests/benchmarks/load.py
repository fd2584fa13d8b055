"""Latency against throughput, for requests that arrive at random whether or not others are done."""

import asyncio
import time
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import serrano_py as sr
from tests.benchmarks import models, servers
from tests.benchmarks.runtimes import ORT, OURS
from tests.benchmarks.speed import check

APART = f"{OURS}, batching=False"
COLOURS = "#c0392b", "#e59866", "#34495e", "#95a5a6", "#2e86c1"
TOKENS = 4, 24
#: The rates that are offered, as multiples of what we serve without batching.
LOADS = 0.25, 0.5, 0.75, 1.0, 1.25, 1.6
ROUNDS, SECONDS = 3, 1.5


class Point(NamedTuple):
    """Requests a second, and milliseconds."""

    offered: float
    served: float
    median: float
    tail: float


def contenders_for(path):
    """An async function of feeds for each."""
    return {
        OURS: sr.load(path).run_async,
        APART: sr.load(path, scheduler=sr.Scheduler(batching=False)).run_async,
        **{f"{ORT}, {name}": set_up(path) for name, set_up in servers.SET_UPS.items()},
    }


async def offer(serve, requests, times):
    """Each latency counts from when the request was due, so a late sender hides nothing."""

    async def timed(feeds, due):
        await serve(feeds)
        return time.perf_counter() - due

    began, tasks = time.perf_counter(), []
    for feeds, due in zip(requests, began + times, strict=True):
        await asyncio.sleep(due - time.perf_counter())
        tasks.append(asyncio.create_task(timed(feeds, due)))
    return await asyncio.gather(*tasks), time.perf_counter() - began


async def measure(contenders):
    rng = np.random.default_rng(0)

    def some(count):
        lengths = rng.integers(TOKENS[0], TOKENS[1] + 1, count)
        return [models.feeds_of("minilm", 1, length, seed) for seed, length in enumerate(lengths)]

    sample = some(100)
    wanted = [list((await contenders[OURS](feeds)).values()) for feeds in sample]
    for name, serve in contenders.items():
        for got, right in zip(await asyncio.gather(*map(serve, sample)), wanted, strict=True):
            check(got if name.startswith(ORT) else got.values(), right)
    capacity = 500 / (await offer(contenders[APART], some(500), np.zeros(500)))[1]
    curves = {name: [] for name in contenders}
    for rate in np.multiply(LOADS, capacity):
        results = {name: [] for name in contenders}
        for _ in range(ROUNDS):  # in turns, and on the same arrivals
            count = round(rate * SECONDS)
            requests, times = some(count), np.sort(rng.uniform(0, SECONDS, count))
            for name, serve in contenders.items():
                await asyncio.sleep(0.1)
                results[name].append(await offer(serve, requests, times))
        for name, rounds in results.items():
            latencies = 1e3 * np.concatenate([each for each, _ in rounds])
            served = len(latencies) / sum(seconds for _, seconds in rounds)
            curves[name].append(Point(rate, served, *np.percentile(latencies, [50, 99])))
    return curves


def curves():
    return asyncio.run(measure(contenders_for(models.path_of("minilm"))))


def table(curves):
    lines = [f"| Offered | {' | '.join(curves)} |", "| --- " * (1 + len(curves)) + "|"]
    for points in zip(*curves.values(), strict=True):
        cells = (f"{p.served:.0f}/s: {p.median:,.1f} and {p.tail:,.1f} ms" for p in points)
        lines.append(f"| {points[0].offered:.0f}/s | {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(curves):
    picture = Figure(figsize=(9, 3.8), layout="constrained")
    panels = picture.subplots(1, 2, sharey=True)
    for axes, field, title in zip(
        panels, ["median", "tail"], ["Median", "99th percentile"], strict=True
    ):
        for (name, points), colour in zip(curves.items(), COLOURS, strict=True):
            xs, ys = [p.served for p in points], [getattr(p, field) for p in points]
            axes.plot(xs, ys, "o-", color=colour, label=name, markersize=4)
        axes.set(title=title, xlabel="Requests served per second", yscale="log", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("Latency, ms")
    panels[0].yaxis.set_major_formatter("{x:,g}")
    picture.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return picture
