"""Everyday operations, through each of our interfaces, against the fastest of three peers.

All forms of a row are first checked against NumPy's: integers exactly, and floats to within 2e-4 of
the largest. A turn begins only when the process is idle, so that no peer's spinning threads slow
the next. Compilation is not timed, and each call allocates its result. The inputs are the same at
every call and take at most 18 MB, so the last-level cache may hold them. They are float32 unless a
row says otherwise, and float64 in the stacks that are factorized. JAX's arrays have no strides, so
it gets a dense copy of a strided feed for free.
"""

import copy
import statistics
import textwrap
from functools import partial

import numpy as np
from matplotlib.figure import Figure

import serrano_py as sr
from tests.benchmarks.runtimes import THREADS
from tests.benchmarks.speed import check
from tests.benchmarks.timing import Result, race, rest_until_idle

MODEL, FUNCTION, COMPUTE = INTERFACES = "a model", "F.*", "compute()"
NUMPY, PYTORCH, JAX = PEERS = "NumPy", "PyTorch", "JAX"
ROUNDS, SECONDS = 3, 0.03
PICTURE, SLOWEST_NAMED = "everyday.png", 5


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def ours(row, arrays):
    graph, feeds = sr.Graph(), {f"x{index}": array for index, array in enumerate(arrays)}
    symbols = [graph.input(name, array.shape, array.dtype) for name, array in feeds.items()]
    for index, result in enumerate(as_list((row.symbols or partial(row.generic, np))(*symbols))):
        graph.output(f"y{index}", result)
    model = sr.Model(graph)
    calls = {MODEL: lambda: list(model.run(feeds).values())}
    if row.eager:
        function, operator = row.eager[0], copy.copy(row.eager[1])
        operator.input_tensors = arrays
        calls |= {FUNCTION: partial(function, *arrays), COMPUTE: operator.compute}
    return calls


def peers(row, arrays):
    import jax  # noqa: PLC0415
    import torch  # noqa: PLC0415

    jitted = jax.jit(row.jax or partial(row.generic, jax.numpy))
    resident = [jax.numpy.array(array) for array in arrays]
    return {
        NUMPY: partial(row.generic, np, *arrays),
        PYTORCH: partial(row.torch or partial(row.generic, torch), *map(torch.from_numpy, arrays)),
        JAX: lambda: jax.block_until_ready(jitted(*resident)),
    }


def check_agreement(title, calls):
    """Of each one's first result. A second is `top_k`'s indices, which ties leave open."""
    results = {name: np.asarray(as_list(call())[0]) for name, call in calls.items()}
    wanted = results.pop(NUMPY)
    for name, got in results.items():
        try:
            assert got.shape == wanted.shape
            if wanted.dtype.kind == "f":
                assert got.dtype == wanted.dtype
                check([got], [wanted])
            else:
                np.testing.assert_array_equal(got, wanted)
        except AssertionError as error:
            raise AssertionError(f"{title}: {name} disagrees with NumPy.") from error


def measure(row):
    rng = np.random.default_rng(0)
    arrays = [make(rng) for make in row.inputs]
    calls = ours(row, arrays) | peers(row, arrays)
    check_agreement(row.title, calls)
    return Result(row.title, "ms", race(calls, ROUNDS, SECONDS, rest_until_idle))


def families():
    """The results of each family's rows. PyTorch and JAX are imported only now."""
    import jax  # noqa: PLC0415
    import torch  # noqa: PLC0415

    from tests.benchmarks.everyday import FAMILIES  # noqa: PLC0415

    torch.set_num_threads(THREADS)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return {family: [*map(measure, rows)] for family, rows in FAMILIES.items()}


def fastest_peer(result):
    return min(PEERS, key=result.figures.__getitem__)


def ratios(result):
    """Our time over the fastest peer's, for each interface that the row has."""
    best = result.figures[fastest_peer(result)]
    return {name: result.figures[name] / best for name in INTERFACES if name in result.figures}


def worst_ratio(result):
    return max(ratios(result).values())


def all_of(families):
    return [result for results in families.values() for result in results]


def geometric_means(results):
    """For each interface, its number of rows and the geometric mean of their ratios."""
    columns = {name: [r[name] for r in map(ratios, results) if name in r] for name in INTERFACES}
    return {name: (len(each), statistics.geometric_mean(each)) for name, each in columns.items()}


def table(families):
    names = *INTERFACES, *PEERS
    lines = [f"| Milliseconds | {' | '.join(names)} | Worst ratio |", "| --- " * 8 + "|"]
    for result in all_of(families):
        times = (f"{result.figures[name]:.2f}" if name in result.figures else "" for name in names)
        lines.append(f"| {result.what} | {' | '.join(times)} | {worst_ratio(result):.2f} |")
    return "\n".join(lines)


def summary(families):
    """What the page shows: the means, the chart and the slowest rows."""
    results = sorted(all_of(families), key=worst_ratio, reverse=True)
    means = geometric_means(results)
    lost = [result for result in results if worst_ratio(result) > 1]
    lead = (
        "The geometric mean of our time over the fastest peer's is"
        f" **{means[MODEL][1]:.2f}** through a model, over {means[MODEL][0]} operations. Over the"
        f" {means[FUNCTION][0]} that are one operator, it is **{means[FUNCTION][1]:.2f}** through"
        f" `F.*` and **{means[COMPUTE][1]:.2f}** through `compute()`. In {len(lost)} rows a peer is"
        " ahead of at least one of the three."
    )
    lines = [
        textwrap.fill(lead, 110),
        f"\n![Our time over the fastest peer's, for each everyday operation]({PICTURE})\n",
        "| The slowest rows | Our slowest interface | The fastest peer | Ratio |",
        "| --- " * 4 + "|",
    ]
    for result in results[:SLOWEST_NAMED]:
        slowest, peer = max(ratios(result), key=result.figures.get), fastest_peer(result)
        ours, theirs = (f"{result.figures[name]:.2f} ms" for name in (slowest, peer))
        label = slowest if slowest == MODEL else f"`{slowest}`"
        cells = result.what, f"{ours} ({label})", f"{theirs} ({peer})", f"{worst_ratio(result):.2f}"
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(families):
    """A line for each row under its family's heading, and on it a mark for each interface."""
    labels, places = [], {}
    for family, results in families.items():
        labels.append(family)
        for result in sorted(results, key=worst_ratio):
            places[len(labels)] = result
            labels.append(result.what)
    picture = Figure(figsize=(9, 1.2 + 0.175 * len(labels)), layout="constrained")
    axes, means = picture.subplots(), geometric_means(all_of(families))
    axes.hlines(list(places), 1, [ratios(r)[MODEL] for r in places.values()], "#d5d8dc", lw=3)
    marks = {
        MODEL: {"marker": "o", "color": "#c0392b"},
        FUNCTION: {"marker": "D", "color": "#2471a3", "fillstyle": "none"},
        COMPUTE: {"marker": "|", "color": "black", "markersize": 9},
    }
    for name, mark in marks.items():
        points = [(ratios(r)[name], place) for place, r in places.items() if name in r.figures]
        label = f"{name}: geometric mean {means[name][1]:.2f}"
        axes.plot(*zip(*points, strict=True), linestyle="", label=label, **mark)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="Our time over the fastest peer's: left of 1 is a win", ylim=(len(labels), -1))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x >= 1 else f"1/{1 / x:g}")
    axes.grid(axis="x", alpha=0.3)
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    for place, label in enumerate(axes.get_yticklabels()):
        label.set_fontweight("normal" if place in places else "bold")
    winners = [f"{fastest_peer(r)}, {r.figures[fastest_peer(r)]:.2f} ms" for r in places.values()]
    right = axes.secondary_yaxis("right")
    right.set_yticks([0, *places], ["Fastest peer", *winners], fontsize=9)
    right.get_yticklabels()[0].set_fontweight("bold")
    axes.tick_params(left=False, top=True, labeltop=True)
    right.tick_params(right=False)
    picture.legend(loc="outside upper center", ncols=len(marks), frameon=False)
    return picture
