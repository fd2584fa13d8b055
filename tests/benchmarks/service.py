"""What an asyncio server sees, beside the best that ONNX Runtime does in threads.

Each figure is one measurement, except for the CPU after a cancel, which is a median of three, and
the Profiler's cost.
"""

import asyncio
import functools
import os
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import serrano_py as sr
from serrano_py.delegates import Profiler
from tests.benchmarks import models, runtimes, servers
from tests.benchmarks.runtimes import ORT, OURS
from tests.benchmarks.timing import Result, at_their_best, race


def loaders(files, set_ups):
    """For us, and for each of ONNX Runtime's `files` and `set_ups`: a coroutine function that
    loads the model, and returns an async function of feeds."""

    async def ours():
        return (await sr.load_async(files[ORT])).run_async

    return {OURS: ours} | {
        f"{name}, {set_up.__name__}": functools.partial(asyncio.to_thread, set_up, path)
        for name, path in files.items()
        for set_up in set_ups
    }


def side_by_side(measure, contenders, *rows):
    """`measure(load)` gives a figure for each of the `rows`, which are (what, unit)."""
    figures = {name: asyncio.run(measure(load)) for name, load in contenders.items()}
    for index, (what, unit) in enumerate(rows):
        yield Result(what, unit, at_their_best({name: x[index] for name, x in figures.items()}))


async def lateness(work):
    """The result of `work`, and how many milliseconds late a ticker woke meanwhile."""
    task, late = asyncio.ensure_future(work), []
    while not task.done():
        due = time.perf_counter() + 0.001
        await asyncio.sleep(0.001)
        late.append(1e3 * (time.perf_counter() - due))
    return await task, late


async def elapsed(work):
    began = time.perf_counter()
    await work
    return 1e3 * (time.perf_counter() - began)


def responsiveness():
    long, short = models.feeds_of("distilbert", 8, 384), models.feeds_of("distilbert", 1, 16)

    async def measure(load):
        run, while_loading = await lateness(load())
        _, while_running = await lateness(run(long))
        ahead = asyncio.ensure_future(run(long))
        await asyncio.sleep(0.1)
        overtaking = await elapsed(run(short))
        await ahead
        burnt = []
        for _ in range(3):
            task = asyncio.ensure_future(run(long))
            await asyncio.sleep(0.1)
            before = time.process_time()
            task.cancel()
            await asyncio.sleep(1)
            burnt.append(1e3 * (time.process_time() - before))
        return (
            max(while_loading),
            np.percentile(while_running, 99),
            overtaking,
            statistics.median(burnt),
        )

    return side_by_side(
        measure,
        loaders({ORT: models.path_of("distilbert")}, [servers.all_cores, servers.one_core_each]),
        ("Longest stall of the loop while DistilBERT loads", "ms"),
        ("Loop lag during a run of 8 x 384, 99th percentile", "ms"),
        ("A run of 1 x 16 started behind that one", "ms"),
        ("CPU used after cancelling that one", "ms"),
    )


def interruptible(run):
    """ONNX Runtime on another thread, so that the main one hears Ctrl-C and can stop it."""

    def call(feeds):
        options = runtimes.stoppable()
        with ThreadPoolExecutor(1) as pool:  # which waits for the run to end, as our call does
            try:
                return pool.submit(run, feeds, options).result()
            finally:
                options.terminate = True

    return call


def ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    path, feeds, figures = models.path_of("distilbert"), models.feeds_of("distilbert", 8, 384), {}
    contenders = {OURS: runtimes.ours(path), ORT: interruptible(runtimes.onnx_runtime(path))}
    for runtime, run in contenders.items():
        sent = []

        def interrupt(sent=sent):
            sent.append(time.perf_counter())
            os.kill(os.getpid(), signal.SIGINT)

        threading.Timer(0.1, interrupt).start()
        try:
            run(feeds)
            time.sleep(1)
        except KeyboardInterrupt:
            figures[runtime] = 1e3 * (time.perf_counter() - sent[0])
    yield Result("From Ctrl-C in a sync call until its work has stopped", "ms", figures)


def crowds(clients=32, each=8, flood=1000):
    requests = [models.feeds_of("minilm", 1, 8 + 3 * i, seed=i) for i in range(clients)]

    def resident():
        return psutil.Process().memory_info().rss / 2**20

    async def measure(load):
        run = await load()

        async def client(feeds):
            return [await elapsed(run(feeds)) for _ in range(each)]

        async def impatient(index):
            try:
                async with asyncio.timeout(index / 400 if index % 2 else None):
                    await run(requests[index % clients])
            except TimeoutError:
                pass
            return resident()

        await run(requests[-1])
        before, everyone = resident(), asyncio.gather(*map(client, requests))
        total, latencies = await elapsed(everyone), await everyone
        peak = max(await asyncio.gather(*map(impatient, range(flood))))
        return total / (clients * each), np.percentile(latencies, 99), max(peak - before, 0)

    return side_by_side(
        measure,
        loaders(runtimes.onnx_runtime_files("minilm"), servers.SET_UPS.values()),
        (f"{clients} clients of MiniLM: time per request served", "ms"),
        (f"{clients} clients of MiniLM: latency, 99th percentile", "ms"),
        (f"{flood:,} requests at once, half of them impatient: memory growth", "MiB"),
    )


def profiling():
    model, feeds = sr.load(models.path_of("minilm")), models.feeds_of("minilm", 4, 128)
    profiler = Profiler()
    calls = {OURS: lambda: model.run(feeds, delegate=profiler), "none": lambda: model.run(feeds)}
    yield Result("MiniLM, 4 x 128, with a Profiler", "ms", race(calls))


CASES = {f.__name__: f for f in (responsiveness, ctrl_c, crowds, profiling)}
