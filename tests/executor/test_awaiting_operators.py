"""Operators whose `forward` or `backward` is an `async def`."""

import asyncio
import contextvars
import functools
import threading

import anyio
import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.delegates import Profiler
from serrano_py.delegates.timeline import lanes_of
from tests.scenes import (
    CALLERS,
    FEEDS,
    LOOPS,
    PATIENCE,
    Doing,
    Log,
    X,
    call,
    deep_model,
    new_loop,
    python,
    run_on,
    until,
    wait_until,
)

USER = contextvars.ContextVar("user", default=None)


class Doubling(sr.Operator):
    """After awaiting `wait`."""

    def __init__(self, wait=anyio.lowlevel.checkpoint, **options):
        super().__init__(**options)
        self.wait = wait

    def infer(self, x):
        return [x]

    async def forward(self, x):
        await self.wait()
        return [2 * x]

    async def backward(self, inputs, outputs, upstream):
        await self.wait()
        return [2 * upstream[0]]


class Meeting:
    """A wait that ends only when `count` are waiting at once."""

    def __init__(self, count):
        self.count, self.arrivals, self._everyone = count, [], None

    async def __call__(self):
        self._everyone = self._everyone or anyio.Event()
        self.arrivals.append((threading.get_ident(), USER.get()))
        if len(self.arrivals) == self.count:
            self._everyone.set()
        with anyio.fail_after(PATIENCE):
            await self._everyone.wait()


def model_of(function, **options):
    graph = sr.Graph()
    graph.output("y", function(graph.input("x", X.shape)))
    return sr.Model(graph, **options)


@pytest.mark.parametrize("caller", CALLERS)
def test_those_of_a_graph_wait_side_by_side_on_one_worker(caller, one_worker):
    meet, token = Meeting(count := 1000 if caller == "asyncio" else 120), USER.set("caller")
    model = model_of(
        lambda x: sum(F.relu(Doubling(meet)(x + i)) for i in range(count)), scheduler=one_worker
    )
    got = call(caller, model, "run", FEEDS)["y"]
    USER.reset(token)
    np.testing.assert_allclose(got, sum(2 * (X + i) for i in range(count)), rtol=1e-5)
    ((thread, user),) = set(meet.arrivals)
    assert user == "caller" and (thread == threading.get_ident()) == (caller != "sync")


@pytest.mark.parametrize("how", ["runs", "list", "futures"])
async def test_those_of_separate_calls_wait_side_by_side(how, one_worker):
    meet = Meeting(count := 1000 if how == "runs" else 100)
    operators = [Doubling(meet, input_tensors=[X]) for _ in range(count)]
    if how == "runs":
        model = model_of(Doubling(meet), scheduler=one_worker)
        await asyncio.gather(*(model.run_async(FEEDS) for _ in range(count)))
    elif how == "list":
        await one_worker.run_async(operators)
    else:
        await asyncio.gather(*(asyncio.wrap_future(one_worker.submit([op])) for op in operators))
    assert len(meet.arrivals) == count


@pytest.mark.parametrize("caller", CALLERS)
def test_values_gradients_and_callbacks(caller):
    log = Log()
    op = Doubling(input_tensors=[sr.Tensor(X, "x")], computation_delegate=log.delegate)
    np.testing.assert_array_equal(call(caller, op, "compute")[0], 2 * X)
    assert log.events == ["run begin", "begin", "end", "run end"]
    assert (call(caller, op, "grad_compute")["x"].numpy() == 2).all()
    model = model_of(lambda x: F.cond(x.sum() > 0, lambda: Doubling()(x * x), lambda: x))
    outputs, grads = call(caller, model, "grad", FEEDS, "y", ["x"])
    np.testing.assert_array_equal([outputs["y"], grads["x"]], [2 * X * X, 4 * X])


@pytest.mark.parametrize("loop", LOOPS)
def test_a_cancellation_reaches_the_await_and_waits_for_its_cleanup(loop):
    events, log = [], Log()

    async def forever():
        try:
            scope.cancel()
            await anyio.sleep(PATIENCE)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.02)
            events.append("left")

    async def scene():
        nonlocal scope
        with anyio.CancelScope() as scope:
            await model_of(Doubling(forever)).run_async(FEEDS, delegate=log.delegate)
        assert events == ["left"] and scope.cancelled_caught

    scope = None
    run_on(loop, scene)
    assert log.events == ["run begin", "begin", "fail", "run end"]


@pytest.mark.parametrize("caller", CALLERS)
def test_an_error_comes_as_itself_and_stops_the_other_waits(caller):
    error, events = KeyError("absent"), []

    async def fail():
        await until(lambda: events)
        raise error

    async def forever():
        events.append("came")
        try:
            await anyio.sleep(PATIENCE)
        finally:
            events.append("left")

    with pytest.raises(KeyError) as caught:
        call(caller, model_of(lambda x: Doubling(forever)(x) + Doubling(fail)(x)), "run", FEEDS)
    assert caught.value is error and events == ["came", "left"]


@pytest.mark.parametrize("caller", CALLERS)
def test_it_may_call_the_library_in_any_way(caller, one_worker):
    inner, seen = model_of(Doubling(), scheduler=one_worker), []

    async def nested():
        seen.extend([(await inner.run_async(FEEDS))["y"], inner.run(FEEDS)["y"]])

    def plain():
        seen.append(inner.run(FEEDS)["y"])

    outer = model_of(lambda x: Doing(plain)(Doubling(nested)(x)), scheduler=one_worker)
    np.testing.assert_array_equal([call(caller, outer, "run", FEEDS)["y"], *seen], [2 * X] * 4)


async def test_kernels_run_during_a_wait_which_has_a_lane_of_its_own(one_worker):
    deep, profiler = deep_model(8, scheduler=one_worker), Profiler()

    async def work():
        await deep.run_async({"x": np.ones((512, 256))}, delegate=profiler)

    await model_of(Doubling(work), scheduler=one_worker).run_async(FEEDS, delegate=profiler)
    lanes = lanes_of(profiler.records)
    (wait,) = lanes.pop("awaited")
    assert all(wait.start < step.start < wait.end for lane in lanes.values() for step in lane)


def test_results_are_held_to_what_infer_promised():
    class Wrong(Doubling):
        async def forward(self, x):
            return [x[0]]

    class Unawaited(Doubling):
        def forward(self, x):
            return Doubling.forward(self, x)

    class Decorated(Doubling):
        forward = functools.wraps(Doubling.forward)(lambda self, x: Doubling.forward(self, x))

    with pytest.raises(sr.InputError, match="Wrong: forward gave the shape"):
        Wrong()(X)
    with pytest.raises(sr.InputError, match="make it an async def"):
        Unawaited()(X)
    np.testing.assert_array_equal(Decorated()(X), 2 * X)


@pytest.mark.parametrize("loop", LOOPS)
def test_async_with_closes_without_blocking_the_loop(loop):
    async def scene():
        async with anyio.create_task_group() as tasks, sr.Scheduler(1) as scheduler:
            op = Doubling(lambda: anyio.sleep(0.05), input_tensors=[X])
            tasks.start_soon(scheduler.run_async, [op])
            await until(lambda: scheduler.pending)
            with pytest.raises(sr.SerranoError, match="close_async"):
                scheduler.close()
        assert len(op.output_tensors) == 1
        with anyio.move_on_after(0.05):
            async with sr.Scheduler(1) as scheduler:
                future = scheduler.submit([Doubling(anyio.sleep_forever, input_tensors=[X])])
        assert future.done() and scheduler.pending == 0

    run_on(loop, scene)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loop_that_closes_under_a_wait_frees_the_scheduler(one_worker):
    loop, meet = new_loop("asyncio"), Meeting(2)
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(model_of(Doubling(meet), scheduler=one_worker).run_async(FEEDS))
    loop.run_until_complete(until(lambda: meet.arrivals))
    loop.close()
    wait_until(lambda: one_worker.pending == 0)
    assert not task.done()


def test_ctrl_c_a_fork_and_the_exit_reach_a_wait_on_our_own_loop():
    done = python("""
        import os, warnings
        from tests.scenes import press_ctrl_c
        from tests.executor.test_awaiting_operators import *

        async def interrupt():
            press_ctrl_c()
            await anyio.sleep_forever()

        with pytest.raises(KeyboardInterrupt):
            Doubling(interrupt)(X)
        if hasattr(os, "fork"):
            warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
            if (child := os.fork()) == 0:
                os._exit(int(Doubling()(X)[0, 1] != 0.5))
            assert os.waitpid(child, 0)[1] == 0
        meet = Meeting(2)
        sr.default_scheduler().submit([Doubling(meet, input_tensors=[X])])
        wait_until(lambda: meet.arrivals)
    """)
    assert (done.returncode, done.stderr) == (0, "")


async def test_a_cancelled_operator_may_await_as_it_cleans_up():
    log = []

    async def query():
        try:
            log.append("asked")
            await asyncio.sleep(PATIENCE)
        finally:
            await asyncio.sleep(0.01)
            log.append("released")

    task = asyncio.create_task(Doubling(query, input_tensors=[X]).compute_async())
    await until(lambda: log)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and log == ["asked", "released"]


async def test_a_buffer_that_is_returned_may_be_used_again_at_once():
    class Reusing(Doubling):
        buffer = np.zeros(1)

        async def forward(self, x):
            self.buffer[:] = x
            return [self.buffer]

    calls = [Reusing(input_tensors=[np.full(1, float(n))]).compute_async() for n in range(20)]
    assert [y.numpy().item() for (y,) in await asyncio.gather(*calls)] == list(range(20))


def in_a_branch(f, x):
    return F.cond(x.sum() > 0, lambda: f(x).sum(), x.sum)


def in_a_scan(f, x):
    return F.scan(lambda total, row: (total + f(row), None), 0.0, x)[0]


def in_a_branch_in_a_scan(f, x):
    return in_a_scan(lambda row: in_a_branch(f, row), x)


@pytest.mark.parametrize("nested", [in_a_branch, in_a_scan, in_a_branch_in_a_scan])
def test_a_gradient_uses_the_answer_that_the_value_had(nested):
    given = []

    class Quote(sr.Operator):
        def infer(self, x):
            return [x]

        async def forward(self, x):
            given.extend(prices := range(len(given) + 2, len(given) + 2 + x.size))
            return [np.array(prices, x.dtype).reshape(x.shape)]

    graph = sr.Graph()
    graph.output("y", nested(lambda x: x * F.stop_gradient(Quote()(x)), graph.input("x", ("n",))))
    outputs, grads = sr.Model(graph).grad({"x": [1, 10, 100]}, "y", ["x"])
    assert outputs["y"] == 432 and grads["x"].tolist() == given == [2, 3, 4]
