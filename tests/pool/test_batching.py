"""Runs share their passes over the weights, and nothing else."""

import asyncio
import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor

import anyio
import ml_dtypes
import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.codegen.abi import BATCH_ROWS
from serrano_py.delegates import Profiler
from serrano_py.operators.integer_products import ByteMatMulOperator
from serrano_py.pool import batching
from tests.compiler.checking import layer_norm, normal, softmax
from tests.scenes import LOOPS, PATIENCE, Doing, Hold, Log, run_on, until

WIDTH = 384
TABLE = np.ones((20_000, WIDTH), ml_dtypes.bfloat16)
TABLE.flags.writeable = False


def weight(graph, rng, rows=WIDTH, columns=WIDTH):
    values = normal(rows, columns, seed=rng.randrange(1000)) / np.float32(rows**0.5)
    return graph.parameter(f"w{len(graph.parameters)}", values)


def dense(graph, rng, x):
    return F.tanh(x @ weight(graph, rng) + x)


def feed_forward(graph, rng, x):
    inner = rng.choice([100, 700, 1500])  # the last is deeper than one KC block
    return F.gelu(x @ weight(graph, rng, columns=inner)) @ weight(graph, rng, rows=inner)


def attention(graph, rng, x):
    q, k, v = (x @ weight(graph, rng) for _ in range(3))
    return layer_norm(softmax(q @ k.mT / 16) @ v + x)


def tied(graph, rng, x):
    w = weight(graph, rng)
    return F.relu(x @ w) @ w.T + F.tanh(x[..., ::-1]) @ w


def quantized(graph, rng, x):
    levels = np.random.default_rng(rng.randrange(9)).integers(-128, 128, (WIDTH, WIDTH), np.int8)
    scale = abs(x).max() / 255 + 1e-6  # one for the whole run, which its neighbours must not touch
    return ByteMatMulOperator()((abs(x) / scale).astype("uint8"), levels).astype("f") * scale / 999


def after_a_lookup(graph, rng, x):
    """In a table of bfloat16, whose size must not count as the run's work."""
    table = graph.constant(TABLE)
    return dense(graph, rng, x + table[(x[..., 0] > 0).astype("int64")].astype("f"))


def convolution(graph, rng, x):
    size, groups = rng.choice([1, 3]), rng.choice([1, 2])
    filters = graph.parameter(
        f"w{len(graph.parameters)}", normal(WIDTH, WIDTH // groups, size, 1) / 20
    )
    image = x.transpose(0, 2, 1)[..., None]
    return F.conv2d(image, filters, padding=(size // 2, 0), groups=groups)[..., 0].transpose(
        0, 2, 1
    )


def in_python(graph, rng, x):
    return Doing()(x)


def branching(graph, rng, x):
    a, b = weight(graph, rng), weight(graph, rng)
    return F.cond(x.sum() > 0, lambda: x @ a @ b @ a, lambda: x @ b)


LAYERS = [dense, feed_forward, attention, tied, quantized, convolution, in_python, branching]


def network(layers, seed=0, **options):
    """It fails in a product's epilogue if `divisor` is 0, and in a gather if `row` is too large."""
    graph, rng = sr.Graph(), random.Random(seed)
    x = graph.input("x", ("batch", "length", WIDTH))
    for layer in layers:
        x = layer(graph, rng, dense(graph, rng, x))
    for _ in range(12):
        x = x @ weight(graph, rng)
    x = (x @ weight(graph, rng) * 1000).astype("int32") // graph.input("divisor", (), "int32")
    graph.output("levels", x)
    graph.output("y", (x.astype("f") @ weight(graph, rng))[graph.input("row", (), "int64")])
    return sr.Model(graph, **options)


def request(batch=1, length=4, seed=0, divisor=1, row=0):
    return {"x": normal(batch, length, WIDTH, seed=seed), "divisor": divisor, "row": row}


def bits(outputs):
    return {name: (array.shape, array.tobytes()) for name, array in outputs.items()}


def largest_batch(profiler):
    return max(record.batch for record in profiler.records)


@contextlib.asynccontextmanager
async def all_at_once(model, count):
    """The first `count` runs to arrive in the block make up one batch, if they fit in one."""
    queues = model._runner.options.scheduler._admission.pool.batch_queues
    await model.run_async(request())
    (queue, *_) = next(iter(queues.values())).values()
    side_by_side, queue._side_by_side = queue._side_by_side, 0

    async def release():
        await until(lambda: len(queue._waiting) == count)
        queue._side_by_side = side_by_side
        queue._start_if_due()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(release)
        yield queue


@pytest.mark.parametrize(
    "layer", [dense, feed_forward, attention, tied, quantized, convolution, after_a_lookup]
)
async def test_every_product_is_shared_and_gives_the_same_bits(layer, three_workers):
    model, profiler = network([layer], scheduler=three_workers), Profiler()
    requests = [request(1 + i % 2, 3 + i, seed=i) for i in range(8)]
    requests[3]["x"][0, 0, 0] = np.nan
    alone = [bits(model.run(feeds)) for feeds in requests]
    async with all_at_once(model, 8):
        results = await asyncio.gather(*(model.run_async(f, delegate=profiler) for f in requests))
    assert [*map(bits, results)] == alone
    products = [each for each in profiler.records if each.kind in ("MatMul", "Conv2D", "Conv")]
    assert len(products) >= 8 * 16 and {each.batch for each in products} == {8}


@pytest.mark.parametrize("seed", range(4))
async def test_random_crowds_get_what_each_gets_alone(seed):
    """Through cancellations, failures, delegates and updates at random moments."""
    rng, profiler, outcomes = random.Random(seed), Profiler(), set()
    scheduler = sr.Scheduler(rng.choice([1, 2, 5]))
    model = network(rng.sample(LAYERS, 3), seed, scheduler=scheduler)
    versions = [dict(model.parameters), {k: -0.9 * w for k, w in model.parameters.items()}]
    requests = [request(rng.choice([1, 1, 3]), rng.choice([1, 2, 9, 30]), i) for i in range(10)]
    with sr.Scheduler(1, batching=False) as plain:
        apart = sr.Model(model.graph, scheduler=plain)
        alone = [apart.update(v) or [bits(apart.run(f)) for f in requests] for v in versions]

    async def client(rng):
        for _ in range(12):
            index, fault = rng.randrange(10), rng.choice([{}] * 6 + [{"divisor": 0}, {"row": 9}])
            watchers = [profiler] + [Log(rng.random() < 0.5).delegate] * (rng.random() < 0.1)
            try:
                async with asyncio.timeout(rng.choice([None, None, rng.random() * 0.03])):
                    got = await model.run_async(requests[index] | fault, delegate=watchers)
            except TimeoutError:
                outcomes.add("cancelled")
            except sr.InputError:
                assert fault
                outcomes.add("failed")
            else:
                assert not fault and bits(got) in [each[index] for each in alone]
                outcomes.add("served")
            if rng.random() < 0.04:
                model.update(rng.choice(versions))

    await asyncio.gather(*(client(random.Random(rng.random())) for _ in range(16)))
    assert outcomes == {"served", "failed", "cancelled"} and largest_batch(profiler) > 1
    assert scheduler.pending == 0
    scheduler.close()


async def test_a_fault_in_a_shared_step_is_its_own_runs_alone(three_workers):
    model, profiler = network([], scheduler=three_workers), Profiler()
    requests = [request(seed=i, divisor=int(i != 2)) for i in range(5)]
    async with all_at_once(model, 5):
        calls = (model.run_async(feeds, delegate=profiler) for feeds in requests)
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(results.pop(2), sr.InputError) and largest_batch(profiler) == 5
    assert [*map(bits, results)] == [bits(model.run(requests[i])) for i in (0, 1, 3, 4)]


async def test_a_run_that_is_cancelled_while_it_waits_leaves_at_once(one_worker):
    model, log = network([], scheduler=one_worker), Log()
    async with all_at_once(model, 2) as queue:
        waiting = asyncio.create_task(model.run_async(request(), delegate=log.delegate))
        await until(lambda: queue._waiting)
        waiting.cancel()
        await asyncio.wait([waiting])
        assert one_worker.pending == 0 and log.run.completed == 0
        await asyncio.gather(model.run_async(request()), model.run_async(request()))


@pytest.mark.parametrize("where", ["forward", "delegate"])
async def test_a_member_in_a_users_code_holds_up_nobody(where, three_workers):
    hold, held = Hold(), []

    def hold_one(*_):
        if armed and not held:
            held.append(1)
            hold()

    armed, action = False, hold_one if where == "forward" else int
    model = network([lambda graph, rng, x: Doing(action)(x)], scheduler=three_workers)
    log, expected = (
        Log(also=lambda event: event == "end" and hold_one()),
        bits(model.run(request())),
    )
    async with all_at_once(model, 5):
        armed, watchers = True, [log.delegate if where == "delegate" else None, *[None] * 4]
        tasks = [asyncio.create_task(model.run_async(request(), delegate=w)) for w in watchers]
        await until(lambda: sum(task.done() for task in tasks) == 4)
    assert bits(await model.run_async(request())) == expected and not hold.left
    hold.released.set()
    assert [bits(each) for each in await asyncio.gather(*tasks)] == [expected] * 5


async def test_a_batch_is_bounded_and_a_long_run_joins_none(three_workers):
    model, profiler, long = network([], scheduler=three_workers), Profiler(), Profiler()
    async with all_at_once(model, 12):
        await model.run_async(request(length=500), delegate=long)  # while the queue is held up
        calls = (model.run_async(request(length=40), delegate=profiler) for _ in range(12))
        await asyncio.gather(*calls)
    assert largest_batch(profiler) == BATCH_ROWS // 40 and largest_batch(long) == 1


async def test_runs_on_different_plans_share(three_workers):
    graph, rng, profiler = sr.Graph(), random.Random(0), Profiler()
    x = graph.input("x", ("batch", "length", WIDTH)) + graph.input("shift", ("n", WIDTH))
    for _ in range(20):
        x = dense(graph, rng, x)
    graph.output("y", x)
    model = sr.Model(graph, scheduler=three_workers)
    requests = [{"x": normal(1, 5, WIDTH), "shift": normal(n, WIDTH)} for n in (1, 5) * 8]
    alone = [bits(model.run(feeds)) for feeds in requests]
    assert len(model._runner._programs.get(model._runner._plain_request).plans._plans) == 2
    results = await asyncio.gather(*(model.run_async(f, delegate=profiler) for f in requests))
    assert [*map(bits, results)] == alone
    by_end = {}
    for record in profiler.records:
        by_end.setdefault(record.end, set()).add(record.run_id % 2)
    assert {0, 1} in by_end.values()


@pytest.mark.parametrize("caller", ["threads", *LOOPS])
@pytest.mark.parametrize("is_on", [True, False])
def test_any_callers_are_batched_unless_it_is_turned_off(caller, is_on):
    async def crowd():
        async with anyio.create_task_group() as tasks:
            for _ in range(32):
                tasks.start_soon(model.run_async, request(length=16))

    profiler = Profiler()
    with sr.Scheduler(2, batching=is_on) as scheduler, ThreadPoolExecutor(8) as threads:
        model = network([feed_forward] * 4, scheduler=scheduler, delegate=profiler)
        if caller == "threads":
            list(threads.map(model.run, [request(length=16)] * 64))
        else:
            run_on(caller, crowd)
    assert (largest_batch(profiler) > 1) == is_on


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
async def test_a_child_does_not_wait_for_its_parents_batch(one_worker):
    model = network([], scheduler=one_worker)
    expected = bits(model.run(request()))
    async with all_at_once(model, 1):
        if (child := os.fork()) == 0:
            os._exit(bits(model.run(request())) != expected)
        assert (await asyncio.wait_for(asyncio.to_thread(os.waitpid, child, 0), PATIENCE))[1] == 0
        await model.run_async(request())


class Clock:
    now = 0.0

    def perf_counter(self):
        return self.now


class Stream:
    """A member that the test starts and ends by hand."""

    rows, batch = 1, None

    def start_in(self, batch):
        self.batch = batch


@pytest.fixture
def queue(monkeypatch):
    """A queue whose time stands still until the test moves it."""
    queue = batching.BatchQueue(1)
    queue.clock = Clock()
    monkeypatch.setattr(batching, "time", queue.clock)
    monkeypatch.setattr(queue._alarm, "set", lambda delay, function: True)
    return queue


def arrive(queue, count=1):
    streams = [Stream() for _ in range(count)]
    for stream in streams:
        queue.join(stream)
    return streams


def finish(queue, streams):
    queue.clock.now += 1
    for stream in streams:
        queue.leave(stream, stream.batch, has_finished=True)


def test_a_run_alone_never_waits(queue):
    for pause in (0, 0, 0.01, 5, 0):
        queue.clock.now += pause
        (stream,) = arrive(queue)
        assert stream.batch is not None
        finish(queue, [stream])


def test_streams_that_come_back_end_up_in_one_batch(queue):
    streams = arrive(queue, 8)
    for _ in range(3):
        running = [stream for stream in streams if stream.batch is not None]
        finish(queue, running)
        streams = [each for each in streams if each not in running] + arrive(queue, len(running))
    assert len({stream.batch for stream in streams}) == 1 and streams[0].batch is not None


def test_requests_that_do_not_come_back_are_soon_not_waited_for(queue):
    running = arrive(queue)
    for turn in range(4):
        queue.clock.now += 2
        following = arrive(queue)
        assert (following[0].batch is not None) == (turn > 1)
        finish(queue, running)
        queue.clock.now += 1
        queue._start_if_due()  # as the timer would
        running = following
