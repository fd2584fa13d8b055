"""Resident memory against live tokens, for one long stream and for many that come and go."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import serrano_py as sr
from serrano_py.generation import Generator
from tests.benchmarks import models
from tests.benchmarks.generation import prompt_of

#: The keys and values of SmolLM2's 30 layers, each with 3 heads of 64 floats.
TOKEN_BYTES = 2 * 30 * 3 * 64 * 4
LONGEST, STREAMS, AT_ONCE = 4000, 200, 8


def resident():
    return psutil.Process().memory_info().rss


def long_stream(model):
    """Each row is a moment, the live tokens and the resident bytes."""
    generator = Generator(model)
    for length, _ in enumerate(generator.stream(prompt_of(32), LONGEST - 32), 33):
        if length in (LONGEST // 8, LONGEST // 4, LONGEST // 2, LONGEST):
            yield "One stream", length, resident()
    del generator
    yield "It is dropped", 0, resident()


async def crowd(model):
    rng, room, live, samples = np.random.default_rng(0), asyncio.Semaphore(AT_ONCE), {}, []

    async def listen(index):
        live[index] = Generator(model)
        prompt, count = prompt_of(rng.integers(20, 150), index), 4000 if index % 2 else 16
        try:
            async for _ in live[index].stream_async(prompt, count):
                samples.append((index, sum(len(x.tokens) for x in live.values()), resident()))
        finally:
            del live[index]

    async def visit(index):
        async with room:
            task = asyncio.create_task(listen(index))
            if index % 2:  # some in their prompts, and some later
                asyncio.get_running_loop().call_later(rng.uniform(0, 1), task.cancel)
            await asyncio.wait([task])
            return task

    tasks = await asyncio.gather(*map(visit, range(STREAMS)))
    assert [task.cancelled() for task in tasks] == [False, True] * (STREAMS // 2)
    rows = []
    for first in (0, STREAMS // 2):
        half = [sample for index, *sample in samples if first <= index < first + STREAMS // 2]
        what = f"Streams {first + 1} to {first + STREAMS // 2}, half of them cancelled: the most"
        rows.append((what, *np.max(half, axis=0)))
    return [*rows, ("All have gone", 0, resident())]


def rows(path):
    model = sr.load(path)
    list(Generator(model).stream(prompt_of(200), 2))  # makes the plans
    before = resident()
    moments = [*long_stream(model), *asyncio.run(crowd(model))]
    return [(what, tokens, nbytes - before) for what, tokens, nbytes in moments]


def table():
    # In a new process, where no other case has left free memory to be used again.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        measured = pool.submit(rows, models.path_of("smollm2-int4")).result()
    lines = ["| Moment | Live tokens | They need | Growth |", "| --- " * 4 + "|"]
    for what, tokens, growth in measured:
        needed = tokens * TOKEN_BYTES / 2**20
        lines.append(f"| {what} | {tokens:,} | {needed:.0f} MiB | {growth / 2**20:.0f} MiB |")
    return "\n".join(lines)
