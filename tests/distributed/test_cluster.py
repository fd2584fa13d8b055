"""On a real cluster of processes, on the loopback interface."""

import asyncio
import contextlib
import gc
import itertools
import os
import queue
import sqlite3
import threading
import time
from concurrent.futures import CancelledError

import anyio
import numpy as np
import onnx.parser
import psutil
import pytest
from distributed import Client, LocalCluster

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.delegates import Profiler
from serrano_py.distributed import ClusterModel
from tests.scenes import LOOPS, PATIENCE, Log, delegate, raising, run_on, wait_until

W = np.random.default_rng(0).standard_normal((3, 3))
BATCHES = [{"x": np.full((1 + index % 4, 3), index / 10)} for index in range(12)]


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def model_doing(action=int, unpickled=int):
    """tanh(x @ w), and the id of the process that made it. `action(x)` is called there."""

    class Locate(sr.Operator):  # local, so that it travels by value
        def infer(self, x):
            return [sr.TensorSpec((), "int64")]

        def forward(self, x):
            action(x.flat[0])
            return [np.array(os.getpid())]

        def __setstate__(self, state):
            unpickled()
            vars(self).update(state)

    graph = sr.Graph()
    x = graph.input("x", ("n", 3), "float64")
    graph.output("y", np.tanh(x @ graph.parameter("w", W)))
    graph.output("process", Locate()(x))
    return sr.Model(graph)


def assert_answers(results, batches=BATCHES, w=W):
    for outputs, feeds in zip(results, batches, strict=True):
        np.testing.assert_allclose(outputs["y"], np.tanh(feeds["x"] @ w), atol=1e-12)


def replicas(client):
    def count(dask_worker):
        return sum(name.startswith("serrano") for name in dask_worker.plugins)

    return list(client.run(count).values())


def is_idle(client):
    return not any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values())


@pytest.fixture(scope="module")
def cluster(client):
    return ClusterModel(model_doing(), client)


def test_results_come_in_order_from_every_worker(client):
    slow_first = model_doing(lambda first: time.sleep(0.3 * (first == 0)))
    results = list(ClusterModel(slow_first, client).map(iter(BATCHES)))
    assert_answers(results)
    assert {int(each["process"]) for each in results} == set(client.run(os.getpid).values())
    assert all(each["y"].flags.writeable for each in results)


def test_weights_travel_once_to_each_worker_and_again_after_an_update(client, tmp_path):
    def note():
        with (tmp_path / "arrivals").open("a") as file:
            print(os.getpid(), file=file)

    cluster = ClusterModel(model := model_doing(unpickled=note), client)
    for _ in range(3):
        assert_answers(cluster.map(BATCHES))
    arrivals = [int(line) for line in (tmp_path / "arrivals").read_text().split()]
    workers = client.run(os.getpid).values()
    assert sorted(each for each in arrivals if each != os.getpid()) == sorted(workers)

    earlier = cluster.map(BATCHES)
    next(earlier)
    model.update({"w": -W})
    assert_answers(cluster.map(BATCHES), w=-W)
    assert_answers(earlier, BATCHES[1:])


def test_weights_leave_with_their_cluster_model_or_their_client(client, cluster):
    list(cluster.map([]))
    gc.collect()
    wait_until(lambda: replicas(client) == [1, 1])
    with Client(client.scheduler.address, set_as_default=False) as visitor:
        dropped, kept = ClusterModel(model_doing(), client), ClusterModel(model_doing(), visitor)
        assert list(dropped.map([])) == list(kept.map([])) == []
        assert replicas(client) == [3, 3]
        del dropped
        wait_until(lambda: replicas(client) == [2, 2])
    wait_until(lambda: replicas(client) == [1, 1])
    with pytest.raises(sr.SerranoError, match="client has been closed"):
        list(kept.map(BATCHES))


@pytest.mark.parametrize(("in_flight", "expected"), [(None, 4), (1, 1), (7, 7)])
def test_an_endless_source_is_read_only_so_far_ahead(client, in_flight, expected):
    taken, buffer = [], np.empty((1, 3))

    def source():
        for index in itertools.count():
            buffer[:] = index / 10  # the same memory each time
            taken.append(index)
            yield {"x": buffer}

    results = ClusterModel(model_doing(), client, in_flight=in_flight).map(source())
    assert_answers(itertools.islice(results, 3), [{"x": each["x"][:1]} for each in BATCHES[:3]])
    wait_until(lambda: len(taken) >= 2 + expected)
    results.close()
    assert len(taken) == 2 + expected


@pytest.mark.parametrize("caller", ["sync", "asyncio", "trio"])
def test_results_are_yielded_while_a_plain_source_blocks(cluster, caller):
    requests, results, threads = queue.SimpleQueue(), [], set()

    def source():
        while (feeds := requests.get(timeout=PATIENCE)) is not None:
            threads.add(threading.get_ident())
            yield feeds

    def answer(outputs):  # only now is there a next batch
        results.append(outputs)
        requests.put(BATCHES[len(results)] if len(results) < 3 else None)

    async def main():
        async for outputs in cluster.map_async(source()):
            answer(outputs)

    requests.put(BATCHES[0])
    list(map(answer, cluster.map(source()))) if caller == "sync" else run_on(caller, main)
    assert_answers(results, BATCHES[:3])
    assert len(threads) == 1


def test_a_map_can_be_left_while_its_source_blocks(cluster):
    requests, log = queue.SimpleQueue(), Log()
    requests.put(BATCHES[0])
    assert_answers(
        itertools.islice(cluster.map(iter(requests.get, 0), log.delegate), 1), BATCHES[:1]
    )
    log.assert_balanced()
    requests.put(0)
    wait_until(lambda: all(each.name != "serrano source" for each in threading.enumerate()))


@pytest.mark.parametrize("loop", LOOPS)
def test_results_are_yielded_while_an_async_source_waits_and_leaving_cancels_it(cluster, loop):
    tasks, ends = set(), []

    async def source(answers):
        try:
            for feeds in BATCHES:
                tasks.add(anyio.get_current_task().id)
                yield feeds
                await answers.acquire()
        finally:
            ends.append(True)

    async def main():
        answers, results = anyio.Semaphore(0), []
        with anyio.fail_after(PATIENCE):
            async with contextlib.aclosing(cluster.map_async(source(answers))) as outputs:
                for _ in range(2):
                    results.append(await anext(outputs))
                    answers.release()
                results.append(await anext(outputs))
        assert ends and len(tasks) == 1
        return results

    assert_answers(run_on(loop, main), BATCHES[:3])


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_an_async_sources_error_comes_after_the_results_before_it(cluster, loop):
    async def source():
        yield BATCHES[0]
        raise KeyError("the source's")

    async def main():
        outputs = cluster.map_async(source())
        assert_answers([await anext(outputs)], BATCHES[:1])
        with pytest.raises(KeyError, match="the source's"):
            await anext(outputs)

    run_on(loop, main)


def test_a_source_is_opened_read_and_dropped_on_one_thread(cluster):
    closed = []

    def source():
        with contextlib.closing(sqlite3.connect(":memory:")) as database:  # which checks that
            try:
                while True:
                    yield BATCHES[database.execute("SELECT 0").fetchone()[0]]
            finally:
                closed.append(database.execute("SELECT 1").fetchall())

    class Table:
        def __iter__(self):
            rows = sqlite3.connect(":memory:").execute("VALUES (0), (1)")
            return (BATCHES[index] for (index,) in rows)

    assert_answers(cluster.map(Table()), BATCHES[:2])
    assert_answers(itertools.islice(cluster.map(source()), 1), BATCHES[:1])
    wait_until(lambda: closed == [[(1,)]])


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_an_async_source_that_is_left_in_mid_read_can_be_used_again(client, loop, monkeypatch):
    monkeypatch.setattr("serrano_py.models.maps.pipeline._PATIENCE", PATIENCE)
    cluster = ClusterModel(model_doing(), client, in_flight=2)

    async def main():
        left = anyio.Event()

        async def source():
            yield BATCHES[0]
            await left.wait()
            await anyio.sleep(0.01)
            for feeds in BATCHES[1:4]:
                yield feeds

        async with contextlib.aclosing(cluster.map_async(batches := source())) as outputs:
            await anext(outputs)
            left.set()
        return [each async for each in cluster.map_async(batches)]

    assert_answers(run_on(loop, main), BATCHES[2:4])


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_a_sources_timeout_that_expires_between_reads_is_raised(client, loop):
    cluster, scopes = ClusterModel(model_doing(), client, in_flight=1), []

    async def source():
        with anyio.fail_after(PATIENCE) as scope:
            scopes.append(scope)
            for feeds in BATCHES:
                yield feeds

    async def main():
        outputs = cluster.map_async(source())
        await anext(outputs)
        scopes[0].deadline = anyio.current_time()
        await anyio.sleep(0.01)
        with pytest.raises(TimeoutError), anyio.move_on_after(PATIENCE):
            await anext(outputs)

    run_on(loop, main)


def test_sequences_optionals_and_defaults_are_fed_as_to_a_run(client):
    model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 18]>
    g (seq(float[n]) s, optional(float[1]) o, float[1] d, float[1] idle) => (
        seq(float[n]) longer, bool has, optional(float[1]) same
    ) <float[1] d = {9}> {
        longer = SequenceInsert(s, d)  has = OptionalHasElement(o)  same = Identity(o)
    }""")
    cluster, log, item = ClusterModel(sr.load(model), client), Log(), np.float32([1, 2])

    def source():
        yield {"s": [item, [3]], "o": None, "idle": None}
        item[:] = 0
        yield {"s": (), "o": sr.Tensor([4.0]), "d": [5]}

    expected = [
        {"longer": [[1, 2], [3], [9]], "has": False, "same": None},
        {"longer": [[5]], "has": True, "same": [4]},
    ]
    np.testing.assert_equal(list(cluster.map(source(), log.delegate)), expected)
    assert [tensor.label for tensor in log.arguments("end")[0][1]] == [*["longer"] * 3, "has"]


def test_delegates_see_one_run_whose_steps_are_the_batches(cluster):
    log, profiler, fractions = Log(), Profiler(), []
    watcher = delegate(run_did_progress=lambda run: fractions.append(run.fraction))
    for index, _ in enumerate(cluster.map(BATCHES, [log.delegate, profiler, watcher]), 1):
        assert (log.run.completed, log.run.total, log.run.fraction) == (index, 12, index / 12)
    log.assert_balanced()
    assert (log.run.error, fractions[-1]) == (None, 1.0)
    assert_answers({t.label: t.numpy() for t in tensors} for _, tensors in log.arguments("end"))
    assert sorted(r.label for r in profiler.records) == sorted(f"batch {i}" for i in range(12))
    assert all(log.run.start <= r.start <= r.end <= log.run.end for r in profiler.records)


def waits_for_cancellation(folder):
    def action(first):
        if first > 0:
            (folder / "started").touch()
            while True:
                sr.check_cancelled()
                time.sleep(0.005)

    return model_doing(action)


def test_leaving_the_loop_while_a_result_is_fetched_harms_nobody_else(client, monkeypatch):
    fetch, fetches = client._gather_remote, []

    async def slowly(*arguments):
        fetches.append(arguments)
        await asyncio.sleep(0.2)
        return await fetch(*arguments)

    monkeypatch.setattr(client, "_gather_remote", slowly)
    slow_second = model_doing(lambda first: time.sleep(0.4 * (first > 0)))
    cluster = ClusterModel(slow_second, client)
    for _ in cluster.map(BATCHES[:2]):
        wait_until(lambda: len(fetches) == 2)
        break
    assert client.submit(abs, -3).result() == 3
    assert_answers(cluster.map(BATCHES[:1]), BATCHES[:1])
    wait_until(lambda: is_idle(client))


def test_leaving_the_loop_stops_even_the_batches_that_are_running(client, tmp_path):
    log, cluster = Log(), ClusterModel(waits_for_cancellation(tmp_path), client)
    for _ in cluster.map(BATCHES, log.delegate):
        wait_until((tmp_path / "started").exists)
        break
    log.assert_balanced()
    assert log.events.count("fail") == 3 and isinstance(log.run.error, CancelledError)
    wait_until(lambda: is_idle(client))


@pytest.mark.parametrize("loop", LOOPS)
def test_an_async_map_takes_async_batches_and_delegates(cluster, loop):
    log = Log(awaited=True)

    async def source():
        for feeds in BATCHES:
            await anyio.sleep(0)
            yield feeds

    async def main():
        return [outputs async for outputs in cluster.map_async(source(), log.delegate)]

    assert_answers(run_on(loop, main))
    log.assert_balanced()
    assert (log.run.total, log.events.count("end")) == (12, 12)


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_a_cancelled_async_map_stops_its_batches(client, loop, tmp_path):
    log, cluster = Log(awaited=True), ClusterModel(waits_for_cancellation(tmp_path), client)

    async def main():
        with anyio.CancelScope() as scope:
            stop = delegate(
                run_did_progress=lambda run: (tmp_path / "started").exists() and scope.cancel()
            )
            async for _ in cluster.map_async(BATCHES, [log.delegate, stop]):
                pass
        return scope.cancelled_caught

    assert run_on(loop, main)
    log.assert_balanced()
    wait_until(lambda: is_idle(client))


async def test_an_asynchronous_client_serves_async_maps_only(client):
    address = client.scheduler.address
    async with Client(address, asynchronous=True, set_as_default=False) as own:
        cluster = ClusterModel(model_doing(), own)
        async with contextlib.aclosing(cluster.map_async(BATCHES)) as results:
            assert_answers([outputs async for outputs in results])
        with pytest.raises(sr.InputError, match="use map_async"):
            cluster.map(BATCHES)


async def test_a_plain_map_works_under_a_running_loop(cluster):
    await asyncio.sleep(0)
    assert_answers(cluster.map(BATCHES))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda: {"x": np.ones((2, 4))}, sr.InputError, "Input 'x': the shape must be"),
        (lambda: {"z": np.ones((2, 3))}, sr.InputError, "no input 'z'"),
        (lambda: np.ones((2, 3)), sr.InputError, "dictionary of feeds"),
        (raising(KeyError("the source's")), KeyError, "the source's"),
    ],
)
def test_an_error_comes_as_itself_after_the_results_before_it(cluster, bad, error, message):
    log, results = Log(), []
    batches = (bad() if index == 5 else feeds for index, feeds in enumerate(BATCHES))
    with pytest.raises(error, match=message) as raised:
        results.extend(cluster.map(batches, log.delegate))
    assert_answers(results, BATCHES[:5])
    log.assert_balanced()
    assert log.run.error is raised.value


@pytest.mark.parametrize("event", ["run begin", "begin", "end", "progress", "run end"])
def test_a_delegate_that_raises_stops_the_map(cluster, event):
    first, second = Log(also=lambda name: name == event and 1 / 0), Log()
    with pytest.raises(ZeroDivisionError):
        list(cluster.map(BATCHES, [second.delegate, first.delegate]))
    first.assert_balanced(), second.assert_balanced()


def test_closing_the_client_ends_a_map(client, tmp_path):
    with Client(client.scheduler.address, set_as_default=False) as own:
        results = ClusterModel(waits_for_cancellation(tmp_path), own).map(BATCHES)
        next(results)
    with pytest.raises(sr.SerranoError):
        next(results)
    wait_until(lambda: is_idle(client))


@pytest.mark.parametrize(("of_graph", "of_node"), [(3, None), (None, 3)])
def test_seeded_draws_are_those_of_a_loop(client, of_graph, of_node):
    graph = sr.Graph(seed=of_graph)
    graph.output("noise", F.random_normal((4,), seed=of_node, graph=graph))
    local, cluster = sr.Model(graph), ClusterModel(sr.Model(graph), client)
    for _ in range(2):
        got = [each["noise"].tolist() for each in cluster.map([{}] * 6)]
        assert got == [local.run({})["noise"].tolist() for _ in range(6)]


def test_workers_draw_different_numbers_and_assign_nothing(client):
    graph = sr.Graph()
    count = graph.output("count", graph.parameter("calls", np.int64(0)))
    graph.assign(count, count + 1)
    graph.output("noise", F.random_normal((4,), graph=graph))
    results = list(ClusterModel(sr.Model(graph), client).map([{}] * 8))
    assert len({each["noise"].tobytes() for each in results}) == 8
    assert [each["count"] for each in results] == [0] * 8


def test_bad_arguments_are_refused_at_once(client, cluster):
    for call, message in [
        (lambda: ClusterModel("model.onnx", client), "not a str and a Client"),
        (lambda: ClusterModel(model_doing(), client, in_flight=0), "in_flight"),
        (lambda: cluster.map(BATCHES[0]), r"such as \[feeds\], not a dict"),
        (lambda: cluster.map_async(3), "not a int"),
        (lambda: cluster.map(BATCHES, Log(awaited=True).delegate), "async def"),
    ]:
        with pytest.raises(sr.InputError, match=message):
            call()


def test_no_batch_is_lost_with_a_worker_and_its_successor_gets_the_weights(client, tmp_path):
    marker = tmp_path / "victim"

    def action(first):
        if first == 0.5 and not marker.exists():
            (tmp_path / "draft").write_text(str(os.getpid()))
            (tmp_path / "draft").rename(marker)
            time.sleep(60)

    def kill(run):
        if marker.exists() and not killed:
            killed.append(int(marker.read_text()))
            assert killed[0] in workers
            psutil.Process(killed[0]).kill()

    killed, workers = [], set(client.run(os.getpid).values())
    cluster = ClusterModel(model_doing(action), client)
    assert_answers(cluster.map(BATCHES, delegate(run_did_progress=kill)))
    assert len(killed) == 1
    client.wait_for_workers(2)
    (successor,) = set(client.run(os.getpid).values()) - workers
    wait_until(lambda: successor in {int(each["process"]) for each in cluster.map(BATCHES)})


def reconnect(client):
    """Cut the client's stream to the scheduler, and wait until Dask has made another."""
    before = client.scheduler_comm
    client.loop.add_callback(before.comm.abort)
    wait_until(lambda: client.scheduler_comm not in (before, None) and client.status == "running")


def test_a_map_after_a_reconnection_sends_the_model_again(client):
    with Client(client.scheduler.address, set_as_default=False) as own:
        cluster = ClusterModel(model_doing(), own)
        for _ in range(3):
            assert_answers(cluster.map(BATCHES))
            reconnect(own)


def test_a_map_waits_for_a_reconnection_that_is_under_way(client, monkeypatch):
    async def slowly(timeout):
        await asyncio.sleep(0.3)
        await connect(timeout)

    with Client(client.scheduler.address, set_as_default=False) as own:
        assert_answers((cluster := ClusterModel(model_doing(), own)).map(BATCHES))
        connect = own._ensure_connected
        monkeypatch.setattr(own, "_ensure_connected", slowly)
        own.loop.add_callback(own.scheduler_comm.comm.abort)
        wait_until(lambda: own.status == "connecting")
        assert_answers(cluster.map(BATCHES))


@pytest.mark.parametrize("is_running", [False, True], ids=["between batches", "during a batch"])
def test_a_reconnection_ends_the_map_that_is_under_way(client, tmp_path, is_running):
    with Client(client.scheduler.address, set_as_default=False) as own:
        model = waits_for_cancellation(tmp_path) if is_running else model_doing()
        cluster = ClusterModel(model, own, in_flight=1 + is_running)
        next(results := cluster.map(BATCHES))
        before = replicas(client)
        reconnect(own)
        wait_until(lambda: all(map(int.__lt__, replicas(client), before)))
        with pytest.raises(sr.SerranoError, match="connection"):
            next(results)
        assert_answers(cluster.map(BATCHES[:1]), BATCHES[:1])
    wait_until(lambda: is_idle(client))


def on_next_model(client, action, workers):
    """Have these workers await `action(comm)` when a model next arrives, before they take it."""

    def intercept(dask_worker):
        take = dask_worker.handlers["plugin-add"]

        async def once(comm, plugin, name):
            dask_worker.handlers["plugin-add"] = take
            await action(comm)
            return None if comm.closed() else await take(plugin=plugin, name=name)

        dask_worker.handlers["plugin-add"] = once

    client.run(intercept, workers=workers)


def test_a_worker_that_dies_while_the_weights_are_sent_fails_no_map(client):
    async def die(comm):
        os._exit(1)

    async def dawdle(comm):
        await asyncio.sleep(0.5)

    victim, survivor = before = client.run(os.getpid)
    on_next_model(client, die, [victim])
    on_next_model(client, dawdle, [survivor])
    cluster = ClusterModel(model_doing(), client)
    try:
        assert_answers(cluster.map(BATCHES))
    finally:
        wait_until(lambda: len(now := client.nthreads()) == 2 and victim not in now)
    (successor,) = set(client.run(os.getpid).values()) - set(before.values())
    wait_until(lambda: successor in {int(each["process"]) for each in cluster.map(BATCHES)})


def test_a_living_worker_whose_transfer_breaks_is_sent_the_weights_again(client):
    async def hang_up(comm):
        comm.abort()

    on_next_model(client, hang_up, list(workers := client.run(os.getpid)))
    slow_first = model_doing(lambda first: time.sleep(0.3 * (first == 0)))
    assert_answers(results := list(ClusterModel(slow_first, client).map(BATCHES)))
    assert {int(each["process"]) for each in results} == set(workers.values())


def test_a_worker_that_cannot_take_the_model_fails_the_map_with_its_own_error(client):
    def refuse(dask_worker):
        def fail(plugin, name):
            raise ImportError("an older release")

        dask_worker.handlers["plugin-add"] = fail

    def accept(dask_worker):
        dask_worker.handlers["plugin-add"] = dask_worker.plugin_add

    cluster = ClusterModel(model_doing(), client)
    client.run(refuse)
    try:
        with pytest.raises(Exception, match="an older release"):
            list(cluster.map(BATCHES))
    finally:
        client.run(accept)
    assert_answers(cluster.map(BATCHES))


def test_a_client_that_leaves_while_the_weights_are_sent_leaves_none_behind(client, tmp_path):
    async def hold(comm):
        (tmp_path / "arriving").touch()
        while not (tmp_path / "left").exists():
            await asyncio.sleep(0.01)

    def names(dask_worker):
        return set(dask_worker.plugins)

    before = client.run(names)
    on_next_model(client, hold, list(before))
    with Client(client.scheduler.address, set_as_default=False) as own:
        leave = delegate(
            run_did_progress=lambda _: (tmp_path / "arriving").exists() and own.close()
        )
        with pytest.raises(sr.SerranoError, match="closed"):
            list(ClusterModel(model_doing(), own).map(BATCHES, leave))
    time.sleep(0.2)  # for a removal to overtake the weights, if it can
    (tmp_path / "left").touch()
    time.sleep(0.2)
    wait_until(lambda: all(now <= before[worker] for worker, now in client.run(names).items()))
