"""The ways to put ONNX Runtime behind an event loop. Each makes an async function of feeds."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tests.benchmarks import runtimes
from tests.benchmarks.runtimes import THREADS

LARGEST_BATCH = 8


def all_cores(path, threads=THREADS):
    """A call for each request, on one of a thread for each CPU. A cancellation stops the call."""
    run, pool = runtimes.onnx_runtime(path, threads), ThreadPoolExecutor(THREADS)

    async def serve(feeds):
        options = runtimes.stoppable()
        try:
            return await asyncio.wrap_future(pool.submit(run, feeds, options))
        except asyncio.CancelledError:
            options.terminate = True
            raise

    return serve


def one_core_each(path):
    return all_cores(path, threads=1)


class Request(NamedTuple):
    length: int
    feeds: dict
    answer: asyncio.Future


def padded_batches(path):
    """Dynamic batching of single texts, for a model with one output that has a row for each token.

    A core that is free takes the oldest request, with the waiting ones nearest to it in length.
    """
    run, waiting, workers = one_core_each(path), [], set()

    async def work():
        while waiting:
            oldest = waiting[0].length
            nearest = sorted(range(len(waiting)), key=lambda i: abs(waiting[i].length - oldest))
            taken = [waiting.pop(index) for index in sorted(nearest[:LARGEST_BATCH], reverse=True)]
            if batch := [request for request in taken if not request.answer.cancelled()]:
                (states,) = await run(padded(batch))
                for request, rows in zip(batch, states, strict=True):
                    if not request.answer.cancelled():
                        request.answer.set_result([rows[None, : request.length]])
        workers.remove(asyncio.current_task())

    async def serve(feeds):
        answer = asyncio.get_running_loop().create_future()
        waiting.append(Request(feeds["input_ids"].shape[1], feeds, answer))
        if len(workers) < THREADS:
            workers.add(asyncio.create_task(work()))
        return await answer

    return serve


def padded(batch):
    """The feeds of all the requests, filled up with zeros, which the attention mask then hides."""
    shape = len(batch), max(request.length for request in batch)
    feeds = {name: np.zeros(shape, np.int64) for name in batch[0].feeds}
    for row, request in enumerate(batch):
        for name, feed in request.feeds.items():
            feeds[name][row, : request.length] = feed
    return feeds


SET_UPS = {"all cores": all_cores, "one core each": one_core_each, "padded batches": padded_batches}
