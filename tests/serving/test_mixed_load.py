"""Under any mix of calls, each one ends, and gets what it would have got alone."""

import asyncio
import contextlib
import random
import threading

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.executor import execute
from serrano_py.executor.demands import demand_of
from serrano_py.generation import Generator
from serrano_py.pool.threads import Pool
from serrano_py.runs import admission
from tests.generation.tiny import decoder, greedy
from tests.pool.test_batching import attention, bits, branching, network, request
from tests.scenes import FEEDS, PATIENCE, Log, X, counting_model, deep_model, model_doing, until


class Awaiting(sr.Operator):
    """An identity that first awaits `action()`."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def infer(self, x):
        return [x]

    async def forward(self, x):
        await self.action()
        return [x]


def model_of(function, **options):
    graph = sr.Graph()
    graph.output("y", function(graph.input("x", ("n",), "float32")))
    return sr.Model(graph, **options)


def counting_down(x):
    """A while loop that takes x[0] iterations, and for infinity never ends."""
    return F.while_loop(lambda x: x[0] > 0, lambda x: x - 1, x)


@contextlib.contextmanager
def no_new_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        yield


@pytest.mark.parametrize(("seed", "workers"), list(enumerate([1, 2, 7, 64])))
@pytest.mark.parametrize("memory", [1 << 16, 1 << 34], ids=["scarce", "ample"])
async def test_a_mix_of_models_streams_timeouts_failures_and_updates(
    seed, workers, memory, monkeypatch
):
    monkeypatch.setattr(admission, "usable_memory", lambda: memory)
    rng, scheduler, outcomes = random.Random(seed), sr.Scheduler(workers), set()
    batched = network([attention, branching], scheduler=scheduler)
    llama, loop = decoder(scheduler=scheduler), model_of(counting_down, scheduler=scheduler)
    counter = counting_model(scheduler=scheduler)
    nesting = model_of(
        lambda x: Awaiting(lambda: batched.run_async(requests[0]))(x[x > 0]), scheduler=scheduler
    )
    versions = [dict(batched.parameters), {k: -0.9 * w for k, w in batched.parameters.items()}]
    requests = [request(1, length, length) for length in (1, 2, 9, 30, 100)]
    alone = [batched.update(v) or [bits(batched.run(f)) for f in requests] for v in versions]
    counts = []

    async def infer(rng):
        index = rng.randrange(len(requests))
        assert bits(await batched.run_async(requests[index])) in [each[index] for each in alone]

    async def fail(rng):
        with pytest.raises(sr.InputError, match="zero"):
            await batched.run_async(rng.choice(requests) | {"divisor": 0})

    async def update(rng):
        batched.update(rng.choice(versions))

    async def stream(rng):
        prompt = [rng.randrange(9) for _ in range(3)]
        tokens = [token async for token in Generator(llama).stream_async(prompt, 4)]
        assert tokens == greedy(prompt, 4)

    async def iterate(rng):
        count = rng.choice([1, 1000, 100_000])
        assert (await loop.run_async({"x": [count, 0]}))["y"].tolist() == [0, -count]

    async def nest(rng):
        assert (await nesting.run_async({"x": [1, -1, 2]}))["y"].tolist() == [1, 2]

    async def assign(rng):
        counts.append((await counter.run_async({}))["before"].item())

    async def block(rng):
        results = await asyncio.to_thread(lambda: list(batched.map(requests[:3])))
        assert all(bits(y) in [each[i] for each in alone] for i, y in enumerate(results))

    kinds = [infer, fail, update, stream, iterate, nest, assign, block]

    async def client(rng):
        for kind in rng.sample(kinds, len(kinds)):
            is_impatient = kind is not block and rng.random() < 0.3
            try:
                async with asyncio.timeout(rng.random() * 0.01 if is_impatient else None):
                    await kind(rng)
                outcomes.add(kind)
            except TimeoutError:
                outcomes.add(TimeoutError)

    clients = (client(random.Random(rng.random())) for _ in range(12))
    await asyncio.wait_for(asyncio.gather(*clients), 4 * PATIENCE)
    assert outcomes == {*kinds, TimeoutError} and len(set(counts)) == len(counts)
    assert scheduler.pending == 0 and not scheduler._admission.room._flows
    scheduler.close()


async def test_a_short_run_is_answered_beside_endless_ones(one_worker):
    loop, short = model_of(counting_down, scheduler=one_worker), deep_model(2, scheduler=one_worker)
    logs = [Log() for _ in range(50)]
    endless = [
        asyncio.create_task(loop.run_async({"x": [np.inf]}, delegate=log.delegate)) for log in logs
    ]
    await until(lambda: one_worker.pending == 50 and logs[0].run.start is not None)
    x = np.ones((100, 256), np.float32)
    np.testing.assert_array_equal(
        (await asyncio.wait_for(short.run_async({"x": x}), PATIENCE))["y"], x
    )
    for task in endless:
        task.cancel()
    await asyncio.wait(endless)


async def test_a_burst_for_one_model_is_not_ahead_of_another(three_workers):
    answer = asyncio.Event()

    class Stalling:
        async def operator_will_begin_computation(self, op):
            await answer.wait()

    busy, other = (deep_model(20, scheduler=three_workers) for _ in range(2))
    feeds = {"x": np.ones((16, 256), np.float32)}
    burst = asyncio.gather(*(busy.run_async(feeds, delegate=Stalling()) for _ in range(200)))
    await until(lambda: three_workers.pending == 200)
    await asyncio.wait_for(other.run_async(feeds), PATIENCE)
    assert three_workers.pending == 200
    answer.set()
    await burst


async def test_any_number_await_side_by_side_after_a_shape_that_depends_on_data(one_worker):
    waiting, answer = [], asyncio.Event()
    wait = Awaiting(lambda: waiting.append(1) or answer.wait())
    model = model_of(lambda x: wait(x[x > 0]), scheduler=one_worker)
    calls = asyncio.gather(*(model.run_async({"x": [1, -1]}) for _ in range(200)))
    await until(lambda: len(waiting) == 200)
    answer.set()
    assert all(result["y"].tolist() == [1] for result in await calls)


async def test_a_pool_that_can_start_no_thread_fails_the_call_and_recovers(one_worker, monkeypatch):
    model = model_doing(int, scheduler=one_worker)
    with no_new_threads(monkeypatch), pytest.raises(RuntimeError, match="new thread"):
        await model.run_async(FEEDS)
    assert one_worker.pending == 0
    np.testing.assert_array_equal((await model.run_async(FEEDS))["y"], X)


async def test_batches_go_on_while_no_thread_can_start(three_workers, monkeypatch):
    model = network([attention], scheduler=three_workers)
    expected = bits(await model.run_async(request()))

    async def client(count):
        for _ in range(count):
            assert bits(await model.run_async(request())) == expected

    with no_new_threads(monkeypatch):
        await asyncio.wait_for(asyncio.gather(*map(client, range(10, 18))), PATIENCE)


def test_a_pool_whose_one_thread_would_wait_with_no_stand_in_fails_the_call(
    one_worker, monkeypatch
):
    inner = model_doing(int, scheduler=one_worker)
    outer = model_doing(lambda: asyncio.run(inner.run_async(FEEDS)), scheduler=one_worker)
    asyncio.run(inner.run_async(FEEDS))
    with no_new_threads(monkeypatch), pytest.raises(RuntimeError, match="new thread"):
        asyncio.run(asyncio.wait_for(outer.run_async(FEEDS), PATIENCE))
    np.testing.assert_array_equal(asyncio.run(outer.run_async(FEEDS))["y"], X)


def test_a_stand_in_that_has_been_told_to_end_is_not_counted_on(monkeypatch):
    pool, dismissals = Pool(1), []
    pool.start()
    monkeypatch.setattr(pool, "post", dismissals.append)  # so the stand-in has yet to end
    pool.grow()
    pool.shrink()
    with no_new_threads(monkeypatch), pytest.raises(RuntimeError, match="new thread"):
        pool.grow()
    assert dismissals == [None]
    monkeypatch.undo()
    pool.shut_down(wait=True)


async def test_a_sync_call_on_the_loop_does_not_queue_behind_runs_that_will_need_it(monkeypatch):
    monkeypatch.setattr(admission, "usable_memory", lambda: 1 << 26)
    async with sr.Scheduler(1) as scheduler:
        wait = Awaiting(lambda: asyncio.sleep(0))
        model, x = model_of(lambda x: wait(x[x > 0]), scheduler=scheduler), np.ones(1 << 20, "f")
        await model.run_async({"x": x})
        calls = asyncio.gather(*(model.run_async({"x": x}) for _ in range(12)))
        await asyncio.sleep(0)
        assert model.run({"x": x})["y"].all()
        await calls


async def test_a_run_that_has_its_turn_does_not_queue_behind_one_that_will_want_it(monkeypatch):
    monkeypatch.setattr(admission, "usable_memory", lambda: 1)  # room for one run of each size
    entered, may_count = threading.Event(), threading.Event()

    def count_later():
        entered.set()
        may_count.wait(PATIENCE)
        counter.run({})

    async with sr.Scheduler(2) as scheduler:
        counter = counting_model(scheduler=scheduler)
        await counter.run_async({})
        monkeypatch.setattr(execute, "demand_of", lambda *a: demand_of(*a)._replace(nbytes=100))
        outer = asyncio.create_task(model_doing(count_later, scheduler=scheduler).run_async(FEEDS))
        await until(entered.is_set)
        other = asyncio.create_task(counter.run_async({}))
        await asyncio.sleep(0)  # in which it takes its turn
        may_count.set()
        await asyncio.wait_for(asyncio.gather(outer, other), PATIENCE)
    assert counter.parameters["count"] == 3
