"""Timing contenders side by side, and this machine's limits.

Contenders take turns in several rounds, and a figure is the median of the rounds' medians. The
probes of the limits take their turns among the runtimes, and so meet the same noise.
"""

import ctypes
import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from serrano_py.codegen.builder import Function, module_text
from serrano_py.codegen.linker import Library
from serrano_py.codegen.target import host
from serrano_py.core.dtypes import FLOAT32
from tests.benchmarks.runtimes import THREADS

ROUNDS, BLOCK_SECONDS, REST_SECONDS = 5, 0.15, 0.08
LIMIT = "limit"


class Result(NamedTuple):
    """`figures` has ours first, and then those of the peers. Lower is better."""

    what: str
    unit: str
    figures: dict
    #: The figure that the machine's limit allows, and which limit that is.
    floor: float | None = None
    limit: str = ""


def at_their_best(figures):
    """The least figure of each runtime, among those of its set-ups: "runtime, set-up"."""
    best = {}
    for name, figure in figures.items():
        runtime, _, _ = name.partition(", ")
        best[runtime] = min(figure, best.get(runtime, figure))
    return best


def rest():
    """Wait until the threads of the contender before have stopped spinning."""
    time.sleep(REST_SECONDS)


def rest_until_idle(interval=0.01):
    """The same in less time, by watching the process's CPU time. It gives up after a second."""
    for _ in range(round(1 / interval)):
        used = time.process_time()
        time.sleep(interval)
        if time.process_time() - used < interval / 10:
            return
    raise RuntimeError("A thread is still busy, and would slow the next contender.")


def race(contenders, rounds=ROUNDS, seconds=BLOCK_SECONDS, rest=rest):
    """Each one's median milliseconds a call. They take turns, so that all meet the same noise."""
    medians = {name: [] for name in contenders}
    for call in contenders.values():
        call()
    for _ in range(rounds):
        for name, call in contenders.items():
            rest()
            stamps = [time.perf_counter()]
            while stamps[-1] - stamps[0] < seconds:
                call()
                stamps.append(time.perf_counter())
            medians[name].append(np.median(np.diff(stamps)))
    return at_their_best({name: 1e3 * statistics.median(each) for name, each in medians.items()})


class Probe(NamedTuple):
    """A call that does `amount` of work, FLOP or bytes, as fast as the machine can."""

    name: str
    call: object
    amount: float


def against_limit(what, contenders, probe, amount):
    times = race(contenders | {LIMIT: probe.call})
    return Result(what, "ms", times, times.pop(LIMIT) * amount / probe.amount, probe.name)


def on_all_threads(fn, arguments):
    library, pool = Library(module_text([fn]), [fn.name], host()), ThreadPoolExecutor(THREADS)
    native = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address)
    return lambda alive=library: list(pool.map(native, (row.ctypes.data for row in arguments)))


@functools.cache
def fma_peak(iterations=2_000_000):
    """Independent multiply-adds in three quarters of the vector registers."""
    fn = Function("peak", 1, host())
    lanes, count = host().lanes(FLOAT32), host().vector_registers * 3 // 4
    memory = fn.parameters[0].pointer(FLOAT32)
    factor, *starts = ((memory + index * lanes).load(lanes) for index in range(count + 1))
    sums = [fn.variable(start) for start in starts]
    for _ in fn.range(0, iterations):
        for total in sums:
            total.value = factor.fma(factor, total.value)
    for index, total in enumerate(sums):
        (memory + index * lanes).store(total.value)
    call = on_all_threads(fn, np.zeros((THREADS, 1024), np.float32))
    return Probe("FMA peak", call, 2 * lanes * count * iterations * THREADS)


@functools.cache
def bandwidth(nbytes=1 << 29):
    """Reading far more than the caches hold, in four streams on each thread."""
    fn, lanes, stream = (
        Function("read", 1, host()),
        host().lanes(FLOAT32),
        nbytes // THREADS // 1024 * 64,
    )
    memory = fn.parameters[0].pointer(FLOAT32)
    sums = [fn.variable(fn.constant(0, FLOAT32, lanes)) for _ in range(4)]
    for index in fn.range(0, stream, lanes):
        for number, total in enumerate(sums):
            total.value = total.value + (memory + (index + number * stream)).load(lanes)
    memory.store(sum(total.value for total in sums))
    data = np.ones((THREADS, 4 * stream), np.float32)
    return Probe("bandwidth", on_all_threads(fn, data), data.nbytes)
