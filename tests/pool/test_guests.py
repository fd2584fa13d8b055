"""A sync caller works on its own run in the place of a sleeping worker."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.delegates import Profiler
from serrano_py.executor import shortcuts
from serrano_py.executor import visits as visiting
from serrano_py.operators.indexing import ScatterAddOperator
from serrano_py.pool.threads import Pool
from serrano_py.pool.walker import Visit
from serrano_py.runs import ctrl_c
from tests.scenes import FEEDS, Hold, deep_model, model_doing, raising, wait_until

X = np.random.default_rng(0).integers(-9, 9, (1500, 400)).astype(np.float32)
EXPECTED = (X * 2 - X.sum(0)).max(1)


def three_steps(scheduler):
    graph = sr.Graph()
    x = graph.input("x", ("n", 400))
    graph.output("y", (x * 2 - x.sum(0)).max(1)[graph.input("rows", ("m",), "int64")])
    return sr.Model(graph, scheduler=scheduler)


def feeds(scale=1):
    return {"x": X * np.float32(scale), "rows": np.arange(1500)}


@pytest.fixture
def visits(monkeypatch):
    """How each visit has ended."""
    answers, visit = [], Pool.visit
    monkeypatch.setattr(Pool, "visit", lambda *a: answers.append(found := visit(*a)) or found)
    return answers


def until_visited(visits, function):
    """A pool has a place only once one of its workers has fallen asleep."""
    visits.clear()
    results = []
    wait_until(lambda: results.append(function()) or any(visits))
    return results[-1]


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_no_more_threads_work_than_the_pool_has(workers, visits):
    with sr.Scheduler(workers) as scheduler:
        model = three_steps(scheduler)
        scheduler._admission.pool._state.welcome = 10**15  # however busy the machine is

        def threads_of_a_run():
            y = model.run(feeds(), delegate=(profiler := Profiler()))["y"]
            np.testing.assert_array_equal(y, EXPECTED)
            return {record.thread for record in profiler.records}

        for _ in range(20):
            threads = until_visited(visits, threads_of_a_run)
            assert threading.get_ident() in threads and len(threads) <= workers


def test_a_watched_run_that_outlasts_its_estimate_is_left_to_the_workers(visits):
    """Or it could not be cancelled, and would keep other runs waiting."""

    def run():
        y = model.run(feeds(), delegate=(profiler := Profiler()))["y"]
        np.testing.assert_array_equal(y, EXPECTED)
        return sorted(record.label for record in profiler.records)

    with sr.Scheduler(2) as scheduler:
        model = three_steps(scheduler)
        steps = run()
        scheduler._admission.pool._state.welcome = 0
        assert until_visited(visits, run) == steps and visits[-1] == Visit.LEFT


def test_a_bad_index_is_the_same_error(visits):
    with sr.Scheduler(2) as scheduler:
        model = three_steps(scheduler)
        until_visited(visits, lambda: model.run(feeds()))
        for _ in range(20):
            with pytest.raises(sr.InputError, match="1500"):
                model.run(feeds() | {"rows": np.arange(1, 1501)})
        np.testing.assert_array_equal(model.run(feeds())["y"], EXPECTED)


def test_a_guest_ends_its_run_while_every_other_worker_is_held(visits):
    with sr.Scheduler(2) as scheduler, ThreadPoolExecutor(1) as threads:
        model, hold = three_steps(scheduler), Hold()
        held = threads.submit(model_doing(hold, scheduler=scheduler).run, FEEDS)
        wait_until(lambda: hold.entered)
        results = until_visited(visits, lambda: model.run(feeds()))
        hold.released.set()
        held.result()
    np.testing.assert_array_equal(results["y"], EXPECTED)


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_guests_and_awaited_runs_all_get_their_own_answers(workers, visits):
    def calling(scale):
        given = feeds(scale)
        for _ in range(50):
            np.testing.assert_array_equal(model.run(given)["y"], EXPECTED * scale)

    async def awaiting():
        for _ in range(50):
            np.testing.assert_array_equal((await model.run_async(feeds()))["y"], EXPECTED)

    with sr.Scheduler(workers) as scheduler, ThreadPoolExecutor(3) as threads:
        model = three_steps(scheduler)
        until_visited(visits, lambda: model.run(feeds()))
        callers = threads.map(calling, [2, 3, 4])
        asyncio.run(awaiting())
        assert len([*callers]) == 3


def test_a_map_leaves_its_runs_to_the_pool(visits):
    """Or its requests would be done one after another."""
    with sr.Scheduler(2) as scheduler:
        results = [*three_steps(scheduler).map([feeds()] * 20)]
    assert not visits and all((each["y"] == EXPECTED).all() for each in results)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_run_that_outstays_its_welcome_is_left_to_the_workers(workers, visits):
    with sr.Scheduler(workers) as scheduler:
        model, given = three_steps(scheduler), feeds() | {"x": X.astype(np.float64)}
        until_visited(visits, lambda: model.run(given))
        pool = scheduler._admission.pool
        pool._state.welcome = 0
        for _ in range(20):
            y = until_visited(visits, lambda: model.run(given))["y"]
            np.testing.assert_array_equal(y, EXPECTED)
            assert visits[-1] == Visit.LEFT and not pool._runs
        with pytest.raises(sr.InputError, match="1500"):
            model.run(given | {"rows": np.arange(1, 1501)})


def counting_to_limit(scheduler):
    graph = sr.Graph()
    limit = graph.input("limit", ())
    graph.output("y", F.while_loop(lambda x: x < limit, lambda x: x + 1, np.float32(0)))
    return sr.Model(graph, scheduler=scheduler)


def after_each_visit(monkeypatch, action):
    """Python handles the signals that came during a visit just as that returns."""
    visit = Pool.visit
    monkeypatch.setattr(Pool, "visit", lambda *a: [visit(*a), action()][0])


@pytest.mark.parametrize("outcome", Visit)
def test_an_exception_from_a_signal_stops_the_run(outcome, visits, monkeypatch):
    with sr.Scheduler(1) as scheduler:
        model, pool = counting_to_limit(scheduler), scheduler._admission.pool
        until_visited(visits, lambda: model.run({"limit": 3}))
        wait_until(lambda: pool._state.vacancies)
        pool._state.welcome = 0 if outcome == Visit.LEFT else 10**15
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            if outcome == Visit.REFUSED:
                patch.setattr(Pool, "visit", lambda *_: visits.append(outcome))
            after_each_visit(patch, raising(TimeoutError))
            model.run({"limit": 3 if outcome == Visit.OVER else np.inf})
        assert visits[-1] == outcome and not pool._runs and not pool._state.work
        assert model.run({"limit": 3}) == {"y": 3}


def test_a_run_that_meets_ctrl_c_in_a_visit_assigns_nothing(visits, monkeypatch):
    graph = sr.Graph()
    total = graph.parameter("total", X)
    graph.assign(total, total + graph.input("x", X.shape))
    graph.output("before", total.sum(1))
    with sr.Scheduler(1) as scheduler:
        model = sr.Model(graph, scheduler=scheduler)
        until_visited(visits, lambda: model.run({"x": 0 * X}))
        wait_until(lambda: scheduler._admission.pool._state.vacancies)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            after_each_visit(patch, lambda: ctrl_c._handle(signal.SIGINT, sys._getframe()))
            model.run({"x": X})
        np.testing.assert_array_equal(model.run({"x": X})["before"], X.sum(1))


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_run_with_a_long_tile_goes_to_the_workers(in_loop, visits):
    """Its caller must be free to hear Ctrl-C."""
    graph = sr.Graph()
    ones, bins = graph.input("ones", ("n",)), graph.input("bins", ("n",), "int64")

    def counts(x):
        return ScatterAddOperator([1 << 20])(ones * (x + 1), bins).max()

    start = np.float32(0)
    graph.output("y", F.while_loop(lambda x: x < 1, counts, start) if in_loop else counts(start))
    with sr.Scheduler(1) as scheduler:
        model = sr.Model(graph, scheduler=scheduler)

        def check(n):
            assert model.run({"ones": np.ones(n, "f"), "bins": np.zeros(n, "int64")}) == {"y": n}

        until_visited(visits, lambda: check(200_000))
        visits.clear()
        check(4_000_000)
    assert not visits


def test_a_guest_makes_way_for_other_work_and_can_then_be_cancelled(visits):
    with sr.Scheduler(1) as scheduler, ThreadPoolExecutor(1) as threads:
        endless, short = counting_to_limit(scheduler), three_steps(scheduler)
        until_visited(visits, lambda: short.run(feeds()))
        pool = scheduler._admission.pool
        pool._state.welcome = 10**15
        wait_until(lambda: pool._state.vacancies)
        call = threads.submit(endless.run, {"limit": np.inf})
        wait_until(lambda: pool._state.running)
        np.testing.assert_array_equal(asyncio.run(short.run_async(feeds()))["y"], EXPECTED)
        wait_until(lambda: Visit.LEFT in visits)
        scheduler.close(cancel=True)
        assert isinstance(call.exception(), CancelledError)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_shortcut_that_outstays_its_welcome_begins_again(workers, visits):
    with sr.Scheduler(workers) as scheduler:
        model, given = three_steps(scheduler), feeds()
        until_visited(visits, lambda: model.run(given))
        scheduler._admission.pool._state.welcome = 0
        visits.clear()
        while Visit.OVER not in visits:
            np.testing.assert_array_equal(model.run(given)["y"], EXPECTED)
        visits.clear()
        for _ in range(5):
            np.testing.assert_array_equal(model.run(given)["y"], EXPECTED)
        assert Visit.OVER not in visits  # these were ordinary runs, which are left and not stopped
        wait_until(lambda: model.run(given) and Visit.OVER in visits)  # it gets another chance


def test_callers_in_company_go_in_batches_and_a_lone_one_visits_again(visits, monkeypatch):
    monkeypatch.setattr(shortcuts, "_WORTH_A_BATCH", 0)
    given = {"x": np.ones((1, 256), np.float32)}

    async def crowd():
        await asyncio.gather(*(model.run_async(given) for _ in range(8)))

    with sr.Scheduler(2) as scheduler:
        model = deep_model(48, scheduler=scheduler)
        until_visited(visits, lambda: model.run(given))
        (queues,) = scheduler._admission.pool.batch_queues.values()
        (batches,) = queues.values()
        wait_until(lambda: asyncio.run(crowd()) or not batches._lone_joins)
        visits.clear()
        np.testing.assert_array_equal(model.run(given)["y"], given["x"])
        assert not visits
        until_visited(visits, lambda: model.run(given))


def test_a_guest_is_company_for_the_next_caller(visits, monkeypatch):
    given, hold = {"x": np.ones((1, 256))}, Hold()  # float64 is converted, so it has no shortcut
    with sr.Scheduler(4) as scheduler, ThreadPoolExecutor(1) as threads:
        model = deep_model(48, scheduler=scheduler)
        until_visited(visits, lambda: model.run(given))
        after_each_visit(monkeypatch, lambda: hold.entered or hold())
        first = threads.submit(model.run, given)
        wait_until(lambda: hold.entered)
        visits.clear()
        model.run(given)
        hold.released.set()
        first.result()
        model.run(given)  # and the guest's next run joins the queue too
    assert not visits


@pytest.mark.parametrize("workers", [1, 3])
def test_many_callers_walk_alone_and_no_more_at_once_than_there_are_workers(workers, monkeypatch):
    inside, counts, visit_alone = [], [], visiting.visit_alone

    def counting(address):
        inside.append(address)
        counts.append(len(inside))
        try:
            return visit_alone(address)
        finally:
            inside.remove(address)

    def calling(scale):
        given = feeds(scale)
        for _ in range(30):
            np.testing.assert_array_equal(model.run(given)["y"], EXPECTED * scale)
        with pytest.raises(sr.InputError, match="1500"):
            model.run(given | {"rows": np.arange(1, 1501)})

    monkeypatch.setattr(visiting, "visit_alone", counting)
    with sr.Scheduler(workers) as scheduler, ThreadPoolExecutor(8) as threads:
        model = three_steps(scheduler)
        wait_until(lambda: [*threads.map(calling, range(1, 9))] and (counts or workers == 1))
        assert max(counts, default=0) <= workers
        assert not scheduler._admission.pool.places.callers
