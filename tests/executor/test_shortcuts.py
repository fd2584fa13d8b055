"""A tiny call that is made again skips the run, and nobody can tell."""

import asyncio
import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.executor import shortcuts
from serrano_py.operators import AddOperator, GatherOperator, ReduceSumOperator
from serrano_py.pool.walker import MOST_TINY_TASKS
from serrano_py.runs.active import ActiveRun
from tests.scenes import CALLERS, LOOPS, Hold, Log, X, call, model_doing, run_on, until, wait_until

W = np.arange(9, dtype=np.float32).reshape(3, 3)


@pytest.fixture
def runs(monkeypatch):
    """The runs that have started."""
    started, start = [], ActiveRun.start
    monkeypatch.setattr(ActiveRun, "start", lambda *a: started.append(a[0]) or start(*a))
    return started


def tiny_model(**options):
    graph = sr.Graph()
    a, b = graph.input("a", ("n", 3)), graph.input("b", ("n", 3))
    graph.output("y", (a - b) @ graph.parameter("w", W) @ W)
    graph.output("z", a + 1)
    return sr.Model(graph, **options)


@pytest.mark.parametrize("caller", CALLERS)
def test_a_model_gives_fresh_results_for_any_layout_and_order(caller, runs):
    model = tiny_model()
    first = call(caller, model, "run", {"a": X, "b": X})
    for a in (2 * X, np.asfortranarray(X), X[::-1, ::-1]):
        results = call(caller, model, "run", {"a": a, "b": X})
        np.testing.assert_array_equal(results["y"], (a - X) @ W @ W)
    assert len(runs) == 1 and not first["y"].any()
    for feeds in [{"b": X, "a": 3 * X}, {"a": 3 * X.astype(">f4"), "b": X.astype("f8")}] * 2:
        np.testing.assert_array_equal(call(caller, model, "run", feeds)["y"], 2 * X @ W @ W)
    for outputs in [["z"], ("z", "y"), ["z"], ("z", "y")]:
        results = model.run({"a": X, "b": X}, outputs)
        assert [*results] == [*outputs] and (results["z"] == X + 1).all()
    assert [*model.run({"a": X, "b": X}, iter(["y"]))] == ["y"]


def test_an_update_counts_at_once_and_frees_the_old_weights():
    model = tiny_model()
    for w in (W, -W, 2 * W):
        old = weakref.ref(model._parameters)
        model.update({"w": w})
        for _ in range(2):
            np.testing.assert_array_equal(model(a=X, b=0 * X)["y"], X @ w @ W)
        gc.collect()
        assert old() is None


def test_outputs_that_are_one_value_or_an_input_share_no_memory():
    graph = sr.Graph()
    x = graph.input("x", (2, 3))
    graph.output("same", x)
    graph.output("second", graph.output("first", x + 1))
    model = sr.Model(graph)
    for _ in range(2):
        same, first, second = model(x=X).values()
        assert not np.shares_memory(same, X) and not np.shares_memory(first, second)


@pytest.mark.parametrize("caller", CALLERS)
def test_an_operator_follows_its_settings_inputs_outputs_and_delegate(caller, runs):
    op = ReduceSumOperator(axes=0, input_tensors=[X.copy()])
    call(caller, op, "compute")
    runs.clear()
    op.input_tensors[0].numpy()[:] *= 2
    assert call(caller, op, "compute") == op.output_tensors and not runs
    np.testing.assert_array_equal(op.output_tensors[0], 2 * X.sum(0))
    op.computation_delegate = (log := Log()).delegate
    call(caller, op, "compute")
    assert log.events == ["run begin", "begin", "end", "run end"]
    op.computation_delegate, op.output_tensors = None, [out := np.zeros(3, np.float32)]
    call(caller, op, "compute")
    np.testing.assert_array_equal(out, 2 * X.sum(0))
    np.testing.assert_array_equal(ReduceSumOperator(axes=1)(X), X.sum(1))


def test_a_fault_is_the_same_error(runs):
    F.gather(X, np.array([1]))
    runs.clear()
    assert F.gather(X, np.array([0])).tolist() == X[:1].tolist() and not runs
    with pytest.raises(sr.InputError, match="7"):
        F.gather(X, np.array([7]))


def test_what_draws_or_assigns_is_done_each_time():
    graph = sr.Graph()
    count = graph.parameter("count", np.zeros(1, np.float32))
    graph.assign(count, count + 1)
    graph.output("before", count + 0)
    graph.output("y", F.dropout(graph.input("x", (64,)), 0.5)[0])
    model, x = sr.Model(graph), np.ones(64, np.float32)
    assert [model(x=x)["before"].item() for _ in range(3)] == [0, 1, 2]
    assert len({model.run({"x": x}, ["y"], training=True)["y"].tobytes() for _ in range(3)}) == 3


def test_a_full_or_closed_scheduler_refuses_it():
    hold = Hold()
    with sr.Scheduler(1, max_pending=1) as scheduler, ThreadPoolExecutor(1) as thread:
        model = tiny_model(scheduler=scheduler)
        model(a=X, b=X)
        thread.submit(model_doing(hold, scheduler=scheduler), x=X)
        wait_until(lambda: hold.entered)
        with pytest.raises(sr.OverloadedError):
            model(a=X, b=X)
        hold.released.set()
    with pytest.raises(sr.SerranoError, match="closed"):
        model(a=X, b=X)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_of_tiny_awaits_can_be_cancelled_and_then_leaves_nothing(loop):
    AddOperator(input_tensors=[X, X]).compute()
    op = AddOperator(input_tensors=[X, X])

    async def main():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await op.compute_async()
        assert scope.cancelled_caught and not op.output_tensors
        with anyio.move_on_after(0.01):
            while True:
                await op.compute_async()

    run_on(loop, main)


async def test_threads_do_not_share_an_arena():
    model = tiny_model()

    def work(k):
        return all((model(a=k * X, b=X)["y"] == (k - 1) * X @ W @ W).all() for _ in range(500))

    assert all(await asyncio.gather(*(asyncio.to_thread(work, k) for k in range(4))))


@pytest.mark.parametrize("is_compiled", [False, True])
async def test_an_operator_that_changes_while_its_call_waits_misleads_no_other(
    is_compiled, one_worker
):
    x, hold, before = np.full((1, 2, 1, 3 + is_compiled), 0.75), Hold(), sr.default_scheduler()
    if is_compiled:
        AddOperator(output_type="int32")(x[..., :2], x[..., :2])
    op = AddOperator(input_tensors=[x, x], output_type="int32")
    sr.set_default_scheduler(one_worker)
    try:
        busy = asyncio.create_task(model_doing(hold).run_async({"x": X}))
        await until(lambda: hold.entered)
        waiting = asyncio.create_task(op.compute_async())
        await until(lambda: one_worker.pending == 2)
        op.output_type = None
        hold.released.set()
        await asyncio.gather(busy, waiting)
    finally:
        sr.set_default_scheduler(before)
    assert (F.add(x, x) == 1.5).all() and (AddOperator(output_type="int32")(x, x) == 1).all()


def test_a_lookup_in_a_large_input_is_never_tiny(runs):
    table = np.zeros((100_000, 2), np.float32)
    op = GatherOperator(input_tensors=[table, np.array([1])])
    for _ in range(3):
        asyncio.run(op.compute_async())
    assert len(runs) == 3
    assert op.compute()[0].shape == (1, 2) and len(runs) == 3  # a sync caller may block


@pytest.mark.parametrize("steps", [MOST_TINY_TASKS, MOST_TINY_TASKS + 1])
def test_a_tiny_run_has_no_more_tasks_than_fit_on_the_stack(steps, runs, monkeypatch):
    monkeypatch.setattr(shortcuts, "_TINY_CYCLES", math.inf)
    graph = sr.Graph()
    y = x = graph.input("x", (2, 3))
    for _ in range(steps):
        y = y + x
    graph.output("y", y)
    model = sr.Model(graph, optimize=False)
    for k in range(3):
        results = asyncio.run(model.run_async({"x": k * X}))
        np.testing.assert_array_equal(results["y"], (steps + 1) * k * X)
    assert len(runs) == (1 if steps == MOST_TINY_TASKS else 3)


def test_settings_that_are_only_equal_in_python_have_shortcuts_of_their_own():
    for _ in range(2):
        for slope in (0.0, -0.0):
            assert (np.signbit(F.leaky_relu(-1 - X, slope)) != np.signbit(slope)).all()
        for axes in (1, [1], (np.int64(1),), np.array([1])):
            np.testing.assert_array_equal(F.reduce_sum(X, axes), X.sum(1))
        with pytest.raises(sr.InputError, match="integer"):
            F.reduce_sum(X, [1.0])


def test_a_plan_that_the_model_has_dropped_is_not_kept():
    graph = sr.Graph()
    x = graph.input("x", (2, 3))
    for k in range(40):
        graph.output(f"y{k}", x + 1)
    model = sr.Model(graph)
    model.run({"x": X}, ["y0"])
    first = weakref.ref(model._runner._shortcuts.find((("y0",), False, "x"), [X], True)._bound.plan)
    for k in range(1, 40):
        model.run({"x": X}, [f"y{k}"])
    gc.collect()
    assert first() is None
    np.testing.assert_array_equal(model.run({"x": X}, ["y0"])["y0"], X + 1)
