"""What the walker has to look at, whenever a thread chooses its next tile."""

import asyncio

import numpy as np

import serrano_py as sr
from tests.scenes import FEEDS, X, deep_model, until


async def test_runs_that_wait_for_an_operator_are_not_in_the_list_of_runs():
    waiting, answer = [], asyncio.Event()

    class Query(sr.Operator):
        def infer(self, x):
            return [x]

        async def forward(self, x):
            waiting.append(x)
            await answer.wait()
            return [x]

    graph = sr.Graph()
    graph.output("y", Query()(graph.input("x", (2, 3))) + 1)
    async with sr.Scheduler(workers=2) as scheduler:
        model, busy = sr.Model(graph, scheduler=scheduler), deep_model(4, scheduler=scheduler)
        calls = asyncio.gather(*(model.run_async(FEEDS) for _ in range(500)))
        try:
            await until(lambda: len(waiting) == 500)
            await busy.run_async({"x": np.ones((256, 256), np.float32)})
            await until(lambda: not scheduler._admission.pool._state.runs)
        finally:
            answer.set()
        assert all((each["y"] == X + 1).all() for each in await calls)
