"""`Model.map` and `map_async`. What a source can do is also tested with the cluster's maps."""

import asyncio
import contextlib
import gc
import io
import itertools
import queue
import re
import threading
from concurrent.futures import CancelledError

import anyio
import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.delegates import Profiler, Progress
from tests.scenes import (
    CALLERS,
    FEEDS,
    LOOPS,
    PATIENCE,
    Doing,
    Hold,
    Log,
    X,
    branches_of,
    branching_model,
    counting_model,
    deep_model,
    delegate,
    die,
    killed_in,
    model_doing,
    posix,
    press_ctrl_c,
    raising,
    run_on,
    until,
    wait_until,
)

REQUESTS = [{"x": X + index} for index in range(20)]


def consume(caller, model, requests, each=id, count=None, **options):
    """Up to `count` results, each of which is first given to `each`. Then the map is closed."""
    results = []

    def take(outputs):
        each(outputs)
        results.append(outputs)
        return len(results) == count

    async def main():
        async with contextlib.aclosing(model.map_async(requests, **options)) as stream:
            async for outputs in stream:
                if take(outputs):
                    break

    if caller == "sync":
        any(map(take, model.map(requests, **options)))
    else:
        run_on(caller, main)
    return results


def assert_echo(results, requests=REQUESTS):
    np.testing.assert_equal(results, [{"y": each["x"]} for each in requests])


@pytest.fixture
def many_workers():
    """One for each request that a map begins with, so that those which block hold up no other."""
    with sr.Scheduler(workers=8) as scheduler:
        yield scheduler


def echo_doing(action):
    """A graph of y = x, which calls `action` for each of REQUESTS but the first."""

    class Echo(Doing):
        def forward(self, x):
            return super().forward(x) if x[0, 0] else [x + 0]

    graph = sr.Graph()
    graph.output("y", Echo(action)(graph.input("x", (2, 3))))
    return graph


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("kind", [list, iter])
def test_results_come_in_order_and_are_batched(caller, kind, one_worker):
    model, profiler = deep_model(8, 512, scheduler=one_worker), Profiler()
    requests = [{"x": np.full((1 + index % 3, 512), index, "f")} for index in range(150)]
    assert_echo(consume(caller, model, kind(requests), delegate=profiler), requests)
    assert len({record.run_id for record in profiler.records}) == 150
    assert max(record.batch for record in profiler.records) > 1


@pytest.mark.parametrize("caller", ["sync", "asyncio"])
def test_a_slow_request_is_not_overtaken_and_holds_back_no_other(caller, three_workers):
    seen = []

    class LastFirst(Doing):
        def forward(self, x):
            wait_until(lambda: x[0, 0] or len(seen) == 5)
            seen.append(x[0, 0])
            return [x + 0]

    graph = sr.Graph()
    graph.output("y", LastFirst()(graph.input("x", (2, 3))))
    model = sr.Model(graph, scheduler=three_workers)
    assert_echo(consume(caller, model, REQUESTS[:6]), REQUESTS[:6])
    assert seen[-1] == 0


def test_outputs_name_inner_values_and_a_dataset_is_read_by_index():
    class Dataset:
        def __getitem__(self, index):
            return REQUESTS[index]

    graph = sr.Graph()
    graph.output("y", graph.output("twice", graph.input("x", (2, 3)) * 2) + graph.input("z", ()))
    results = list(sr.Model(graph).map(Dataset(), iter(["twice"])))
    np.testing.assert_equal(results, [{"twice": 2 * each["x"]} for each in REQUESTS])


@pytest.mark.parametrize("caller", ["sync", "asyncio", "trio"])
def test_an_endless_source_that_reuses_its_buffer_is_read_only_so_far_ahead(caller, one_worker):
    taken, buffer = [], np.empty((2, 3), "f")

    def source():
        for index in itertools.count():
            buffer[:] = X + index
            taken.append(index)
            yield {"x": buffer}

    depths = iter([8, 1 + 128, 2 + 128])

    def wait_for_reader(_):
        depth = next(depths)
        wait_until(lambda: len(taken) >= depth)
        assert len(taken) == depth

    model = model_doing(int, scheduler=one_worker)
    assert_echo(consume(caller, model, source(), wait_for_reader, 3), REQUESTS[:3])
    assert len(taken) == 130 and one_worker.pending == 0


@pytest.mark.parametrize("large", ["feeds", "results"])
def test_few_large_requests_are_read_ahead(large, monkeypatch):
    monkeypatch.setattr("serrano_py.models.maps.windows._BUDGET", 16_000)
    graph, taken, leads = sr.Graph(), [], []
    x = graph.input("x", ("n",))
    graph.output("y", x.sum() + np.zeros(1 if large == "feeds" else 1000, "f"))

    def source():
        for index in range(40):
            taken.append(index)
            yield {"x": np.ones(1000 if large == "feeds" else 1, "f")}

    for index, _ in enumerate(sr.Model(graph).map(source())):
        leads.append(len(taken) - index)
    assert max(leads) <= 8 and max(leads[8:]) <= 4


@pytest.mark.parametrize("caller", ["sync", "asyncio", "trio"])
def test_a_plain_source_may_wait_for_the_last_result(caller):
    answers = queue.SimpleQueue()

    def source():
        for feeds in REQUESTS:
            yield feeds
            answers.get(timeout=PATIENCE)

    assert_echo(consume(caller, model_doing(int), source(), answers.put))


@pytest.mark.parametrize("loop", LOOPS)
def test_an_async_source_may_wait_for_ever(loop, monkeypatch):
    monkeypatch.setattr("serrano_py.models.maps.pipeline._PATIENCE", 0)
    ends = []

    async def source():
        try:
            for feeds in REQUESTS:
                yield feeds
            await anyio.sleep_forever()
        finally:
            ends.append(True)

    async def main():
        before = len(anyio.get_running_tasks())
        async with contextlib.aclosing(model_doing(int).map_async(source())) as results:
            assert_echo([await anext(results) for _ in REQUESTS])
        assert ends and len(anyio.get_running_tasks()) == before

    run_on(loop, main)


@pytest.mark.parametrize("caller", ["sync", "asyncio", "trio"])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda: {"x": np.ones((2, 4))}, sr.InputError, "Input 'x': the shape must be"),
        (dict, sr.InputError, "Nothing was fed"),
        (lambda: X, sr.InputError, "dictionary of feeds"),
        (raising(KeyError("the source's")), KeyError, "the source's"),
    ],
)
def test_an_error_comes_after_the_results_before_it(caller, bad, error, message, one_worker):
    model, results = model_doing(int, scheduler=one_worker), []
    requests = (bad() if index == 11 else feeds for index, feeds in enumerate(REQUESTS))
    with pytest.raises(error, match=message):
        consume(caller, model, requests, results.append)
    assert_echo(results, REQUESTS[:11])
    assert one_worker.pending == 0


@pytest.mark.parametrize("caller", CALLERS)
def test_leaving_the_loop_stops_every_run_and_tells_its_delegates(caller, many_workers):
    hold, log = Hold(), Log()
    model = sr.Model(echo_doing(hold), scheduler=many_workers)

    def wait_for_company(_):
        wait_until(lambda: hold.entered)

    results = consume(caller, model, iter(REQUESTS), count=1, delegate=log.delegate)
    assert_echo(results, REQUESTS[:1])
    assert (many_workers.pending, hold.left) == (0, hold.entered)
    assert log.events.count("run begin") == log.events.count("run end")
    consume(caller, model, REQUESTS, wait_for_company, 1, delegate=(log := Log()).delegate)
    assert (many_workers.pending, hold.left) == (0, hold.entered)
    errors = [type(run.error) for (run,) in log.arguments("run end")]
    assert errors == [type(None)] + [CancelledError] * 7
    assert all(each.name != "serrano source" for each in threading.enumerate())


@pytest.mark.parametrize("loop", LOOPS)
def test_a_cancelled_map_ends_when_its_runs_have(loop, three_workers):
    model = model_doing(hold := Hold(), scheduler=three_workers)

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: drain(model.map_async(REQUESTS)))
            await until(lambda: hold.entered)
            tasks.cancel_scope.cancel()
        assert (three_workers.pending, hold.left) == (0, hold.entered)

    run_on(loop, main)


async def drain(results):
    return [outputs async for outputs in results]


async def test_cancelling_again_does_not_leave_a_run_behind(one_worker):
    entered, released = threading.Event(), threading.Event()
    model = model_doing(lambda: (entered.set(), released.wait(PATIENCE)), scheduler=one_worker)
    task = asyncio.create_task(drain(model.map_async(REQUESTS)))
    await until(entered.is_set)
    for _ in range(4):
        task.cancel()
        await asyncio.sleep(0.002)
    assert not task.done()
    released.set()
    await asyncio.wait([task])
    assert task.cancelled() and one_worker.pending == 0


def test_ctrl_c_stops_a_map(one_worker):
    hold = Hold()
    model = model_doing(lambda: (hold.entered or press_ctrl_c(), hold()), scheduler=one_worker)
    with pytest.raises(KeyboardInterrupt):
        list(model.map(itertools.repeat(FEEDS)))
    assert (one_worker.pending, hold.left) == (0, hold.entered)


def test_ctrl_c_in_a_later_requests_delegate_does_not_wait_its_turn(one_worker):
    model, begun = model_doing(Hold(), scheduler=one_worker), itertools.count()
    watcher = delegate(run_will_begin=lambda _: next(begun) == 3 and raising(KeyboardInterrupt)())
    with pytest.raises(KeyboardInterrupt):
        next(model.map(REQUESTS, delegate=watcher))
    assert one_worker.pending == 0


@pytest.mark.parametrize("caller", ["sync", "asyncio", "trio"])
@pytest.mark.parametrize("max_pending", [1, 6])
def test_a_map_leaves_room_in_its_scheduler(caller, max_pending):
    with sr.Scheduler(workers=2, max_pending=max_pending) as scheduler:
        counts = []
        model = model_doing(lambda: counts.append(scheduler.pending), scheduler=scheduler)
        assert_echo(consume(caller, model, REQUESTS))
    assert max(counts) <= max(max_pending // 2, 1)


def test_overload_refuses_a_map_only_at_its_first_request():
    with sr.Scheduler(workers=2, max_pending=1) as scheduler:
        model, hold = model_doing(int, scheduler=scheduler), Hold()
        first = next(begun := model.map(REQUESTS))
        wait_until(lambda: not scheduler.pending)
        scheduler.submit([Doing(hold, input_tensors=[X])])
        try:
            with pytest.raises(sr.OverloadedError):
                next(model.map(REQUESTS))
            assert_echo([first, *begun])
        finally:
            hold.released.set()


@pytest.mark.parametrize("caller", ["sync", "asyncio", "trio"])
def test_a_model_that_assigns_does_so_in_order_and_only_for_the_results_taken(caller):
    model = counting_model()
    results = consume(caller, model, itertools.repeat({}), count=12)
    assert [each["before"][0] for each in results] == list(range(12))
    assert model.parameters["count"] == 12
    with pytest.raises(sr.InputError):
        consume(caller, model, [{}, {"nothing": X}, {}])
    assert model.parameters["count"] == 13


@pytest.mark.parametrize("caller", ["sync", "trio"])
@pytest.mark.parametrize(("of_graph", "of_node"), [(5, None), (None, 5)])
def test_seeded_draws_are_those_of_a_loop(caller, of_graph, of_node):
    def noisy():
        graph = sr.Graph(of_graph)
        graph.output("y", F.random_normal((4,), seed=of_node, graph=graph))
        return sr.Model(graph)

    model, twin = noisy(), noisy()
    results = [*consume(caller, model, [{}] * 30, count=20), model.run({})]
    np.testing.assert_equal(results, [twin.run({}) for _ in range(21)])


@pytest.mark.parametrize("caller", ["sync", "asyncio", "trio"])
def test_operators_that_await_overlap_on_the_callers_loop(caller, one_worker):
    threads = []

    class Meeting(Doing):
        async def forward(self, x):
            threads.append(threading.get_ident())
            await until(lambda: len(threads) >= 8)
            return [x + 0]

    graph = sr.Graph()
    graph.output("y", Meeting()(graph.input("x", (2, 3))))
    assert_echo(consume(caller, sr.Model(graph, scheduler=one_worker), REQUESTS))
    assert caller == "sync" or set(threads) == {threading.get_ident()}


def test_a_map_in_a_forward_needs_no_second_worker(one_worker):
    inner, results = model_doing(int, scheduler=one_worker), []
    model_doing(lambda: results.extend(inner.map(iter(REQUESTS))), scheduler=one_worker).run(FEEDS)
    assert_echo(results)


async def test_a_map_in_a_forward_is_stopped_with_the_outer_run(one_worker):
    hold, log = Hold(), Log()
    inner = model_doing(hold, scheduler=one_worker, delegate=log.delegate)
    outer = model_doing(lambda: list(inner.map(REQUESTS)), scheduler=one_worker)
    task = asyncio.create_task(outer.run_async(FEEDS))
    await until(lambda: hold.entered)
    task.cancel()
    await asyncio.wait([task])
    assert (one_worker.pending, hold.left) == (0, hold.entered)
    assert not isinstance(log.run.error, AssertionError | None)  # as a hold that timed out raises


def test_a_plain_map_outlives_the_event_loop_that_it_began_on():
    results = model_doing(int).map(REQUESTS)

    async def first():
        return next(results)

    assert_echo([asyncio.run(first()), *results])


def test_a_forgotten_map_may_be_collected_within_one_of_its_own_runs(many_workers):
    forgotten, collected = threading.Event(), threading.Event()

    def collect():
        if not collected.is_set():
            forgotten.wait(PATIENCE), gc.collect(), collected.set()

    cycle = [sr.Model(echo_doing(collect), scheduler=many_workers).map(REQUESTS)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    forgotten.set()
    wait_until(lambda: collected.is_set() and not many_workers.pending)


def test_a_scheduler_closes_under_an_open_map():
    with sr.Scheduler(workers=1) as scheduler:
        results = model_doing(int, scheduler=scheduler).map(REQUESTS, delegate=Log().delegate)
        taken = [next(results)]
    with pytest.raises(sr.SerranoError, match="closed"):
        taken.extend(results)
    assert_echo(taken, REQUESTS[:8])


@pytest.mark.parametrize("caller", ["sync", "asyncio"])
def test_callbacks_are_made_on_the_callers_thread_while_a_run_goes_on(caller):
    threads = []
    watcher = delegate(run_did_progress=lambda _: threads.append(threading.get_ident()))
    model = model_doing(lambda: wait_until(lambda: threads))
    assert_echo(consume(caller, model, REQUESTS, delegate=watcher))
    assert set(threads) == {threading.get_ident()}


@pytest.mark.parametrize("caller", ["sync", "asyncio"])
@pytest.mark.parametrize(
    ("source", "count", "line"),
    [
        (lambda: [FEEDS] * 200, None, r"100%.*, 200/200 runs"),
        (lambda: (FEEDS for _ in range(30)), None, r"100%.*, 30 runs"),
        (lambda: [FEEDS] * 200, 1, r" +[0-4]%.*, 8/200 runs.*"),
    ],
    ids=["sized", "unsized", "left"],
)
def test_one_bar_counts_the_requests(caller, source, count, line):
    progress = Progress(file=(log := io.StringIO()))
    for _ in range(2):
        assert not consume(caller, branching_model(), [], delegate=progress)
        results = consume(caller, branching_model(), source(), count=count, delegate=progress)
    np.testing.assert_allclose(results[-1]["y"], branches_of(X), rtol=1e-5)
    assert re.fullmatch(f"({line}\n){{2}}", log.getvalue())


def test_a_bar_that_was_given_its_total_closes_with_a_map_that_fails():
    progress = Progress(runs=10, file=(log := io.StringIO()))
    with pytest.raises(sr.InputError):
        list(model_doing(int).map((each for each in [FEEDS, FEEDS, None]), delegate=progress))
    assert re.fullmatch(r" 20%.*, 2/10 runs\n", log.getvalue())


@posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_the_runs_of_its_parents_map(many_workers):
    results = sr.Model(echo_doing(hold := Hold()), scheduler=many_workers).map(REQUESTS)
    first = next(results)
    killed_in(lambda: (results.close(), die()))
    hold.released.set()
    assert_echo([first, *results])


def test_bad_arguments_are_refused_at_once():
    async def source():
        yield FEEDS

    model = model_doing()
    for call, message in [
        (lambda: model.map(FEEDS), r"such as \[feeds\], not a dict"),
        (lambda: model.map_async(3), "not a int"),
        (lambda: model.map(source()), "use map_async"),
        (lambda: model.map(REQUESTS, ["nothing"]), "nothing"),
        (lambda: model.map_async(REQUESTS, delegate=3), "cannot be a delegate"),
        (lambda: model.map(REQUESTS, delegate=Log(awaited=True).delegate), "async def"),
    ]:
        with pytest.raises(sr.InputError, match=message):
            call()


@pytest.mark.parametrize("caller", ["sync", "asyncio"])
@pytest.mark.parametrize("kind", [list, iter])
def test_a_request_that_raises_stop_iteration_does_not_pass_for_the_end(caller, kind):
    class Exhausted(dict):
        def __getitem__(self, name):
            return next(iter(()))

    results, model = [], sr.Model(echo_doing(lambda: None))
    with pytest.raises(RuntimeError, match="Reading a request raised StopIteration"):
        consume(caller, model, kind([REQUESTS[0], Exhausted(x=X), REQUESTS[1]]), results.append)
    assert_echo(results, REQUESTS[:1])


@pytest.mark.parametrize("caller", ["sync", "asyncio"])
def test_the_loop_may_append_to_its_list(caller):
    requests, later, lines = REQUESTS[:2], iter(REQUESTS[2:]), io.StringIO()
    results = consume(
        caller,
        model_doing(),
        requests,
        lambda _: requests.extend(itertools.islice(later, 1)),
        delegate=Progress(file=lines),
    )
    assert_echo(results)
    assert "20/20" in lines.getvalue()


def test_a_bar_without_a_total_counts_one_request_in_the_singular():
    file, model = io.StringIO(), sr.Model(echo_doing(lambda: None))
    consume("sync", model, (each for each in REQUESTS[:1]), delegate=Progress(file=file))
    assert file.getvalue().endswith(", 1 run\n")
