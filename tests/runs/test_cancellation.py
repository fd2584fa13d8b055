"""A cancelled call stops its work, and is over only when nothing of it runs."""

import asyncio
import gc
import signal
import threading
import time
import weakref

import anyio
import numpy as np
import pytest
from onnx import TensorProto, helper

import serrano_py as sr
from serrano_py.core.host import IS_FREE_THREADED
from serrano_py.operators import MatMulOperator
from tests.scenes import (
    FEEDS,
    LOOPS,
    Doing,
    Hold,
    Log,
    X,
    counting_model,
    deep_model,
    delegate,
    model_doing,
    python,
    run_on,
    until,
    wait_until,
)

every_way = pytest.mark.parametrize(
    ("loop", "means"),
    [*((loop, "scope") for loop in LOOPS), ("asyncio", "task"), ("uvloop", "task")],
)


async def cancel_when(means, condition, work):
    """Start `work()`, cancel it once `condition()` holds, and see that it ends as cancelled."""
    if means == "task":
        task = asyncio.create_task(work())
        await until(condition)
        while task.cancel():  # again and again, which pierces a shield
            await asyncio.sleep(0.001)
        assert task.cancelled()
        return

    async def cancel():
        await until(condition)
        scope.cancel()

    scope = anyio.CancelScope()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel)
        with scope:
            await work()
    assert scope.cancelled_caught


def is_cancellation(error):
    return type(error).__name__ in ("CancelledError", "Cancelled")


@every_way
@pytest.mark.parametrize("ahead", [1, 12], ids=["admitted", "queued"])
def test_before_it_starts(loop, means, ahead, one_worker):
    hold, log, started = Hold(), Log(), []
    model = model_doing(lambda: started.append(1), scheduler=one_worker)
    model.run(FEEDS)
    futures = [one_worker.submit([Doing(hold, input_tensors=[X])]) for _ in range(ahead)]
    wait_until(lambda: hold.entered)

    def work():
        return model.run_async(FEEDS, delegate=log.delegate)

    run_on(loop, cancel_when, means, lambda: one_worker.pending > ahead, work)
    assert log.events == ["run begin", "run end"] and is_cancellation(log.run.error)
    assert one_worker.pending == ahead and not hold.left
    hold.released.set()
    assert all(future.result() for future in futures) and started == [1]


@every_way
@pytest.mark.parametrize("awaited", [False, True])
def test_in_a_python_step(loop, means, awaited, one_worker):
    hold, log, later = Hold(), Log(awaited), []

    def slow_to_leave():
        try:
            hold()
        finally:
            time.sleep(0.02)
            later.append("left")

    async def scene():
        await cancel_when(means, lambda: hold.entered, lambda: model.run_async(FEEDS))
        assert later == ["left"] and one_worker.pending == 0

    model = model_doing(
        slow_to_leave, lambda: later.append("next"), scheduler=one_worker, delegate=log.delegate
    )
    run_on(loop, scene)
    assert log.events == ["run begin", "begin", "fail", "run end"]
    assert is_cancellation(log.run.error) and log.arguments("fail")[0][1] is log.run.error


@every_way
def test_inside_a_kernel(loop, means, three_workers):
    log, big = Log(), np.ones((4096, 4096), np.float32)
    op = MatMulOperator(input_tensors=[big, big])

    def work():
        return three_workers.run_async([op], log.delegate)

    run_on(loop, cancel_when, means, lambda: log.calls and log.run.fraction > 0, work)
    assert log.events == ["run begin", "begin", "fail", "run end"]
    assert log.run.fraction < 1 and not op.output_tensors
    op.input_tensors = [X, X.T]
    np.testing.assert_allclose(three_workers.run([op])[0][0], X @ X.T)


@every_way
@pytest.mark.parametrize("name", ["operator_did_end_computation", "run_did_end"])
def test_callbacks_that_report_an_end_are_shielded(loop, means, name):
    steps = []

    async def slow(self, *_):
        steps.append("entered")
        await anyio.sleep(0.05)
        sr.check_cancelled()
        steps.append("left")

    async def work():
        await model_doing(int).run_async(FEEDS, delegate=type("Slow", (), {name: slow})())
        await anyio.sleep_forever()

    run_on(loop, cancel_when, means, lambda: steps, work)
    assert steps == ["entered", "left"]


@every_way
@pytest.mark.parametrize(
    "name", ["run_will_begin", "operator_will_begin_computation", "run_did_progress"]
)
def test_the_other_callbacks_are_cancelled(loop, means, name):
    entered, log = [], Log()

    async def endless(self, *_):
        entered.append(1)
        await anyio.sleep_forever()

    model = model_doing(Hold(), delegate=[log.delegate, type("Endless", (), {name: endless})()])
    run_on(loop, cancel_when, means, lambda: entered, lambda: model.run_async(FEEDS))
    log.assert_balanced()
    assert is_cancellation(log.run.error)


async def test_one_cancel_reaches_every_begin_that_is_waiting(three_workers):
    entered, log = [], Log()

    class Endless:
        async def operator_will_begin_computation(self, op):
            entered.append(op)
            await anyio.sleep_forever()

    operators = [Doing(input_tensors=[X]) for _ in range(3)]
    task = asyncio.create_task(three_workers.run_async(operators, [Endless(), log.delegate]))
    await until(lambda: entered)
    await asyncio.sleep(0.05)
    task.cancel()
    await until(task.cancelled)
    log.assert_balanced()


@pytest.mark.parametrize("loop", LOOPS)
def test_a_call_in_a_scope_that_is_already_cancelled_does_no_work(loop):
    done, log = [], Log()

    async def scene():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await model.run_async(FEEDS, delegate=log.delegate)
        assert scope.cancelled_caught

    model = model_doing(lambda: done.append(1))
    run_on(loop, scene)
    assert log.events == ["run begin", "run end"] and not done


@pytest.mark.parametrize("awaited", [False, True])
async def test_asyncio_timeout_is_a_timeout(awaited):
    model = model_doing(Hold(), delegate=Log(awaited).delegate)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.02):
            await model.run_async(FEEDS)
    assert asyncio.current_task().cancelling() == 0


@every_way
def test_a_cancelled_run_assigns_nothing_and_gives_up_its_turn(loop, means):
    hold = Hold()
    model = counting_model(hold)
    run_on(loop, cancel_when, means, lambda: hold.entered, lambda: model.run_async({}))
    hold.released.set()
    assert model.run({})["before"] == 0 and model.parameters["count"] == 1


@every_way
def test_a_nested_call_is_cancelled_with_its_parent(loop, means, one_worker):
    hold = Hold()
    inner = model_doing(hold, scheduler=one_worker)
    outer = model_doing(lambda: inner.run(FEEDS), scheduler=one_worker)
    run_on(loop, cancel_when, means, lambda: hold.entered, lambda: outer.run_async(FEEDS))
    assert hold.left == 1 and one_worker.pending == 0


@every_way
def test_load_async(loop, means, monkeypatch):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    proto, hold = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), Hold()

    async def scene():
        with monkeypatch.context() as patch:
            patch.setattr("serrano_py.executor.parameters.ParameterSet.prepare", lambda *_: hold())
            await cancel_when(means, lambda: hold.entered, lambda: sr.load_async(proto))
        assert hold.left == 1
        return await (await sr.load_async(proto)).run_async(FEEDS)

    np.testing.assert_array_equal(run_on(loop, scene)["y"], -X)


def test_ctrl_c():
    done = python("""
        import signal, threading
        import numpy as np, pytest, serrano_py as sr
        from tests.scenes import *

        def interrupt_when(condition):
            def send():
                wait_until(condition)
                press_ctrl_c()
            threading.Thread(target=send).start()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        scheduler = sr.default_scheduler()

        runs, deep = [], deep_model(300)
        interrupt_when(lambda: runs and runs[0].completed)
        with pytest.raises(KeyboardInterrupt):
            feeds = {"x": np.ones((8192, 256), "f")}
            deep.run(feeds, delegate=delegate(run_will_begin=runs.append))
        assert runs[0].completed < 300 and isinstance(runs[0].error, KeyboardInterrupt)

        hold, log = Hold(), Log()
        interrupt_when(lambda: hold.entered)
        with pytest.raises(KeyboardInterrupt):
            model_doing(hold).run(FEEDS, delegate=log.delegate)
        assert hold.left == 1 and log.events == ["run begin", "begin", "fail", "run end"]
        assert scheduler.pending == 0
    """)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends signals")
def test_ctrl_c_at_any_point_of_short_calls():
    done = python("""
        import random, signal
        import numpy as np, serrano_py as sr
        from tests.scenes import *

        signal.signal(signal.SIGINT, signal.default_int_handler)
        scheduler = sr.default_scheduler()

        # One call stays on this thread, and one does not.
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        rng, tiny, counter = random.Random(0), branching_model(), counting_model()
        tiny.run(FEEDS), counter.run({})
        for work in [lambda: tiny.run(FEEDS), lambda: counter.run({})] * 400:
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
                for _ in range(100_000):
                    work()
                raise AssertionError("The interruption was lost.")
            except KeyboardInterrupt:
                assert scheduler.pending == 0
        np.testing.assert_allclose(tiny.run(FEEDS)["y"], branches_of(X), rtol=1e-6)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """)
    assert (done.returncode, done.stderr) == (0, "")


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("watched", [None, "def", "async def"])
@pytest.mark.parametrize("outcome", ["success", "bad feeds", "failure", "cancellation"])
@pytest.mark.parametrize("loop", LOOPS)
def test_an_async_run_leaves_no_cycle(loop, outcome, watched, one_worker):
    hold = Hold()
    model = model_doing({"failure": fail, "cancellation": hold}.get(outcome, int))
    names = ["operator_did_fail", "run_did_progress", "run_did_end"]
    watcher = watched and delegate(watched != "def", **dict.fromkeys(names, lambda *_: None))
    feed = [X.copy()]
    gone = weakref.ref(feed[0])

    async def work():
        try:
            await model.run_async(
                {"z" if outcome == "bad feeds" else "x": feed.pop()}, delegate=watcher
            )
        except (Failure, sr.InputError):
            assert outcome != "success"

    async def scene():
        await (cancel_when("scope", lambda: hold.entered, work) if outcome[0] == "c" else work())
        with anyio.fail_after(3):
            await until(lambda: gone() is None)

    run_on(loop, scene)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("action", [int, fail])
@pytest.mark.parametrize("how", ["compute", "run", "submit", "model"])
def test_a_sync_run_leaves_no_cycle(how, action, watched, one_worker):
    names = ["operator_did_fail", "run_did_progress", "run_did_end"]
    watcher = delegate(**dict.fromkeys(names, lambda *_: None)) if watched else None
    model = model_doing(action, delegate=watcher)

    def work(array):
        op = Doing(action, input_tensors=[array], computation_delegate=watcher)
        try:
            if how == "compute":
                op.compute()
            elif how == "run":
                one_worker.run([op])
            elif how == "submit":
                one_worker.submit([op]).result()
            else:
                model.run({"x": array})
        except Failure:
            assert action is fail
        return weakref.ref(array)

    gone = work(X.copy())
    deadline = time.monotonic() + 3
    wait_until(lambda: gone() is None or time.monotonic() > deadline)
    assert gone() is None


@pytest.mark.skipif(IS_FREE_THREADED, reason="there is no GIL")
@pytest.mark.parametrize("caller", ["sync", "asyncio"])
def test_the_pool_takes_the_gil_once_however_many_steps_there_are(caller):
    """A worker holds the GIL only outside the native loop, and each time it calls `_handle`."""

    def entries(depth):
        count, done = [], threading.Event()

        def on_pool(frame, event, argument):
            if event == "call" and frame.f_code.co_name == "_handle":
                count.append(1)

        def busy():
            while not done.is_set():
                pass

        threading.setprofile(on_pool)
        with sr.Scheduler(workers=2) as scheduler:
            model, feeds = deep_model(depth, scheduler=scheduler), {"x": np.ones((256, 256), "f")}
            model.run(feeds)
            threading.setprofile(None)
            count.clear()
            (neighbour := threading.Thread(target=busy)).start()
            try:
                y = model.run(feeds) if caller == "sync" else asyncio.run(model.run_async(feeds))
            finally:
                done.set()
                neighbour.join()
            np.testing.assert_array_equal(y["y"], feeds["x"])
            return len(count)

    # A sync caller that sees its run to the end, as a guest, does not need a worker to say so.
    assert {entries(4), entries(100), entries(300)} <= ({0, 1} if caller == "sync" else {1})
