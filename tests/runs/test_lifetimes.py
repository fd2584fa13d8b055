"""Loops and threads that come and go, forks, exits, and calls back into the library."""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
import random
import sys
import threading

import anyio
import numpy as np
import pytest

import serrano_py as sr
from serrano_py.operators import ExpOperator
from tests.scenes import (
    CALLBACKS,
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
    call,
    counting_model,
    deep_model,
    delegate,
    model_doing,
    new_loop,
    python,
    run_on,
    until,
    wait_until,
)


@pytest.fixture(autouse=True)
def restless_threads():
    """Switch threads far more often than usual, which is what shakes races out."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(function, arguments):
    """`function` of each argument, on threads that start at the same moment."""
    barrier = threading.Barrier(len(arguments))

    def start(argument):
        barrier.wait(PATIENCE)
        return function(argument)

    with concurrent.futures.ThreadPoolExecutor(len(arguments)) as threads:
        return list(threads.map(start, arguments))


@pytest.mark.parametrize("seed", range(2))
def test_loops_and_threads_share_a_model_through_timeouts_and_errors(seed):
    """Each request gets its own answer or its own error, and no seat in the scheduler is lost."""

    def picky(op, tensors):
        if np.isnan(tensors[0]).any():
            raise FloatingPointError

    def request(rng, may_await):
        x = np.full((rng.choice([1, 7, 300, 30_000]), 3), rng.random(), np.float32)
        log, doomed = Log(may_await and rng.random() < 0.4), rng.random() < 0.2
        watchers = [log.delegate] * (rng.random() < 0.6)
        if watchers:
            logs.append(log)
        if doomed:
            x[0] = np.nan
            watchers.append(delegate(operator_did_end_computation=picky))
        return x, watchers, FloatingPointError if doomed else sr.OverloadedError

    async def impatient(rng):
        (x, watchers, expected), patience = request(rng, True), rng.choice([None, 0, 0.002, 0.02])
        await anyio.sleep(rng.random() * 0.2)
        with anyio.move_on_after(patience), contextlib.suppress(expected, sr.OverloadedError):
            verify(await model.run_async({"x": x}, delegate=watchers), x)

    async def crowd(rng):
        async with anyio.create_task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(impatient, random.Random(rng.random()))

    def verify(outputs, x):
        assert np.isfinite(x).all()
        np.testing.assert_allclose(outputs["y"], branches_of(x), rtol=1e-5)
        served.append(1)

    def client(caller):
        rng = random.Random(f"{seed} {caller}")
        if caller != "sync":
            return run_on(caller, crowd, rng)
        for _ in range(30):
            x, watchers, expected = request(rng, False)
            with contextlib.suppress(expected, sr.OverloadedError):
                verify(model.run({"x": x}, delegate=watchers), x)
        return None

    logs, served = [], []
    with sr.Scheduler(workers=2, max_pending=40) as scheduler:
        model = branching_model(optimize=False, scheduler=scheduler)
        together(client, CALLERS)
        assert scheduler.pending == 0 and served
        assert_every_seat_is_free(scheduler)
    for log in logs:
        log.assert_balanced()


def assert_every_seat_is_free(scheduler):
    """As many runs are admitted at once as in a new scheduler."""
    seats, runs = 8 * scheduler.workers, []

    class Gathering:
        def run_will_begin(self, run):
            runs.append(run)

        async def operator_will_begin_computation(self, op):
            await until(lambda: sum(run.start is not None for run in runs) == seats)

    async def gather():
        await asyncio.gather(*(model.run_async(FEEDS) for _ in range(seats)))

    model = model_doing(int, scheduler=scheduler, delegate=Gathering())
    asyncio.run(gather())


@pytest.mark.parametrize("optimize", [False, True])
def test_first_calls_race(optimize, three_workers):
    model = branching_model(7, optimize=optimize, scheduler=three_workers)

    def first_call(caller):
        # Neither the gradient nor an axis of length 1 has been compiled for.
        return call(caller, model, "grad", {"x": X[:1]}, "y", ["x"])[1]["x"]

    slope = sum(k / np.cosh(X[:1].astype(float) * k) ** 2 for k in range(1, 8))
    for got in together(first_call, CALLERS * 2):
        np.testing.assert_allclose(got, slope, rtol=1e-4)


def test_the_very_first_calls_of_a_process_race():
    done = python("""
        from tests.runs.test_lifetimes import *

        def first_call(caller):
            (result,) = call(caller, ExpOperator(input_tensors=[X]), "compute")
            return result, sr.default_scheduler()

        results, schedulers = zip(*together(first_call, CALLERS * 2))
        np.testing.assert_allclose(results, [np.exp(X)] * 2 * len(CALLERS), rtol=1e-6)
        assert len(set(schedulers)) == 1
        pool = [thread for thread in threading.enumerate() if thread.name.startswith("serrano")]
        assert len(pool) == schedulers[0].workers
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_compile_elsewhere_does_not_block_the_loop():
    done = python("""
        from serrano_py.core.caches import compiling
        from tests.runs.test_lifetimes import *

        def compile_for_long():
            with compiling():
                hold()

        async def scene():
            calls = model.run_async(FEEDS), ExpOperator(input_tensors=[X]).compute_async()
            both = asyncio.gather(*calls)
            await until(lambda: sr.default_scheduler().pending == 2)
            hold.released.set()
            await both

        hold, model = Hold(), branching_model()
        threading.Thread(target=compile_for_long).start()
        wait_until(lambda: hold.entered)
        asyncio.run(scene())
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_calls_that_assign_take_turns(three_workers):
    model = counting_model(scheduler=three_workers)

    def client(caller):
        return [int(call(caller, model, "run", {})["before"][0]) for _ in range(25)]

    seen = [count for counts in together(client, CALLERS) for count in counts]
    assert sorted(seen) == list(range(100)) and model.parameters["count"] == 100


def test_a_run_sees_all_of_an_update_or_none(three_workers):
    graph = sr.Graph()
    a, b = (graph.parameter(name, np.zeros((64, 64), np.float32)) for name in "ab")
    x = graph.input("x", (64, 64), "float32")
    graph.output("gap", x @ a - Doing()(x) @ b)
    model, feeds = sr.Model(graph, scheduler=three_workers), {"x": np.eye(64, dtype=np.float32)}

    def client(caller):
        for step in range(25):
            model.update(dict.fromkeys("ab", np.full((64, 64), step, np.float32)))
            assert not call(caller, model, "run", feeds)["gap"].any()

    together(client, CALLERS)


def test_a_short_run_overtakes_a_long_one(one_worker):
    runs, model = [], deep_model(100, scheduler=one_worker)

    async def scene():
        watcher = delegate(run_will_begin=runs.append)
        long = asyncio.create_task(
            model.run_async({"x": np.ones((8192, 256), "f")}, delegate=watcher)
        )
        await until(lambda: runs and runs[0].fraction > 0)
        await model.run_async({"x": np.ones((2, 256), "f")})
        assert runs[0].end is None
        long.cancel()

    asyncio.run(scene())


# A task that is destroyed after its loop cannot leave anyio's scopes, and anyio says so.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["asyncio", "uvloop"])
@pytest.mark.parametrize(
    "stuck_in", ["forward", "operator_will_begin_computation", "operator_did_end_computation"]
)
@pytest.mark.parametrize("assigns", [False, True])
def test_a_loop_closes_under_running_and_queued_runs(kind, stuck_in, assigns, one_worker):
    hold, loop, entered = Hold(), new_loop(kind), []

    async def endless(*_):
        entered.append(1)
        await asyncio.Event().wait()

    if stuck_in != "forward":
        hold.released.set()
    watcher = None if stuck_in == "forward" else type("Endless", (), {stuck_in: endless})()
    model = (counting_model if assigns else model_doing)(hold, scheduler=one_worker)
    feeds = {} if assigns else FEEDS
    loop.set_exception_handler(lambda *_: None)
    tasks = [loop.create_task(model.run_async(feeds, delegate=watcher)) for _ in range(12)]
    stuck = (lambda: hold.entered) if stuck_in == "forward" else (lambda: entered)
    loop.run_until_complete(until(lambda: stuck() and one_worker.pending == 12))
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        behind = thread.submit(model_doing(int, scheduler=one_worker).run, FEEDS)
        loop.close()
        np.testing.assert_array_equal(behind.result(PATIENCE)["y"], X)
    wait_until(lambda: one_worker.pending == 0)
    del tasks
    gc.collect()

    hold.released.set()
    assert_every_seat_is_free(one_worker)
    assert not assigns or model.run({})["before"] == 0


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("how", [*CALLERS, "submit", "three deep"])
def test_a_forward_calls_the_library_on_a_pool_of_one(caller, how):
    def nested():
        if how == "submit":
            op = ExpOperator(input_tensors=[X])
            seen.append(np.log(scheduler.submit([op]).result(PATIENCE)[0][0]))
        elif how == "three deep":
            scheduler.run([Doing(lambda: seen.append(inner.run(FEEDS)["y"]), input_tensors=[X])])
        else:
            seen.append(call(how, inner, "run", FEEDS)["y"])

    seen = []
    with sr.Scheduler(workers=1, max_pending=1) as scheduler:
        inner = model_doing(int, scheduler=scheduler)
        call(caller, model_doing(nested, scheduler=scheduler), "run", FEEDS)
    np.testing.assert_allclose(seen, [X], atol=1e-6)


@pytest.mark.parametrize("caller", [*CALLERS, "submit"])
def test_every_callback_may_call_the_library_on_a_pool_of_one(caller, one_worker):
    inner, seen = model_doing(int, scheduler=one_worker), []
    log = Log(also=lambda event: seen.append(inner.run(FEEDS)["y"]))
    operators = [Doing(input_tensors=[X])]
    if caller == "submit":
        one_worker.submit(operators, log.delegate).result(PATIENCE)
    else:
        call(caller, one_worker, "run", operators, log.delegate)
    assert log.events == ["run begin", "begin", "end", "run end"]
    np.testing.assert_array_equal(seen, [X] * len(log.calls))


@pytest.mark.parametrize("loop", LOOPS)
def test_async_callbacks_await_runs_although_the_scheduler_is_full(loop, one_worker):
    seen = []

    async def nested(self, *_):
        seen.append((await inner.run_async(FEEDS))["y"])

    async def crowd():
        async with anyio.create_task_group() as tasks:
            for _ in range(12):
                tasks.start_soon(outer.run_async, FEEDS)

    watcher = type("Nesting", (), dict.fromkeys(CALLBACKS, nested))()
    inner = model_doing(int, scheduler=one_worker)
    outer = model_doing(int, scheduler=one_worker, delegate=watcher)
    run_on(loop, crowd)
    assert len(seen) >= 12 * 5 and all(np.array_equal(y, X) for y in seen)


def test_a_run_that_assigns_cannot_wait_for_its_own_turn():
    model = counting_model(lambda: model.run({}))
    with pytest.raises(sr.InputError, match="its own model"):
        model.run({})
    assert model.parameters["count"] == 0


@pytest.mark.parametrize("with_work", [False, True])
def test_a_dropped_scheduler_finishes_its_work_and_ends_its_threads(with_work):
    hold, before = Hold(), set(threading.enumerate())
    scheduler = sr.Scheduler(workers=3)
    future = scheduler.submit([Doing(hold, input_tensors=[X])])
    if not with_work:
        hold.released.set()
        future.result(PATIENCE)
    del scheduler
    gc.collect()
    hold.released.set()
    np.testing.assert_array_equal(future.result(PATIENCE)[0][0], X)
    wait_until(lambda: set(threading.enumerate()) <= before)


BUSY = """
    import itertools, signal, time, warnings
    from serrano_py.delegates import Profiler
    from tests.runs.test_lifetimes import *

    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
    profiler, rounds = Profiler(), [0, 0, 0, 0]
    deep, counter = deep_model(8, delegate=profiler), counting_model()
    ones = {"x": np.ones((512, 256), "f")}

    def compile_another(widths=itertools.count(2)):
        branching_model(next(widths))

    def for_ever(index, work):
        try:
            while True:
                work()
                rounds[index] += 1
        except (sr.SerranoError, concurrent.futures.CancelledError):  # the interpreter is exiting
            pass

    works = [
        lambda: deep.run(ones),
        lambda: asyncio.run(deep.run_async(ones, delegate=Log(awaited=True).delegate)),
        lambda: counter.run({}),
        compile_another,
    ]
    for arguments in enumerate(works):
        threading.Thread(target=for_ever, args=arguments, daemon=True).start()
    wait_until(lambda: all(rounds))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_during_work_and_during_a_compile():
    done = python(f"""{BUSY}
    def in_child():
        signal.alarm(PATIENCE)
        assert sr.default_scheduler().pending == 0
        np.testing.assert_array_equal(asyncio.run(deep.run_async(ones))["y"], ones["x"])
        assert counter.run({{}})["before"] + 1 == counter.run({{}})["before"]
        np.testing.assert_allclose(ExpOperator(input_tensors=[X]).compute()[0], np.exp(X), 1e-6)
        assert profiler.records
        gc.collect()
        sr.default_scheduler().close()

    def fork():
        if (child := os.fork()) == 0:
            try:
                in_child()
                os._exit(0)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    rng = random.Random(0)
    for _ in range(4):
        time.sleep(rng.random() / 50)
        fork()
    model_doing(fork).run(FEEDS)
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_exit_is_silent_about_the_calls_of_daemon_threads():
    done = python("""
    import atexit, threading
    atexit.register(lambda: thread.join())  # after the package's own, which is registered later
    from tests.scenes import FEEDS, branching_model

    def work():
        while True:
            model.run(FEEDS)
            has_run.set()

    model, has_run = branching_model(), threading.Event()
    (thread := threading.Thread(target=work, daemon=True)).start()
    has_run.wait()
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_exit_during_work_and_during_a_compile():
    done = python(f"""{BUSY}
    futures = [sr.default_scheduler().submit([Doing(Hold(), input_tensors=[X])]) for _ in range(40)]
    sys.exit(7)
    """)
    assert (done.returncode, done.stderr) == (7, "")
