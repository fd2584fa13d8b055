"""What delegates are told, when, and on which thread."""

import asyncio
import contextvars
import threading
import time

import anyio
import numpy as np
import pytest

import serrano_py as sr
from serrano_py.operators import ExpOperator, MultiplyOperator
from tests.scenes import (
    CALLBACKS,
    CALLERS,
    FEEDS,
    LOOPS,
    STEP_CALLBACKS,
    Doing,
    Hold,
    Log,
    X,
    branches_of,
    branching_model,
    call,
    deep_model,
    delegate,
    model_doing,
    raising,
    run_on,
    until,
    wait_until,
)

every_way = pytest.mark.parametrize(
    ("caller", "awaited"), [*((c, False) for c in CALLERS), *((loop, True) for loop in LOOPS)]
)


class OwnError(Exception):
    pass


@every_way
def test_an_operator_reports_its_values_and_its_gradients(caller, awaited):
    op = MultiplyOperator(input_tensors=[sr.Tensor(X, "a"), sr.Tensor(X + 1, "b")])
    forward, backward = Log(awaited), Log(awaited)
    op.computation_delegate = forward.delegate
    call(caller, op, "compute")
    op.computation_delegate = backward.delegate
    call(caller, op, "grad_compute")

    assert forward.events == ["run begin", "begin", "end", "run end"]
    assert backward.events == ["run begin", "begin grads", "end grads", "run end"]
    [(subject, (product,))] = forward.arguments("end")
    [(_, grads)] = backward.arguments("end grads")
    assert subject is op
    np.testing.assert_array_equal(product, X * (X + 1))
    np.testing.assert_array_equal(grads["a"], X + 1)


@every_way
def test_a_model_reports_every_step(caller, awaited, three_workers):
    log, model = Log(awaited), branching_model(optimize=False, scheduler=three_workers)
    before = time.perf_counter()
    y = call(caller, model, "run", FEEDS, delegate=log.delegate)["y"]
    run = log.run

    np.testing.assert_allclose(y, branches_of(X), rtol=1e-6)
    log.assert_balanced()
    assert run.total == run.completed == len(run.records) == log.events.count("end") >= 11
    assert (run.error, run.fraction, log.calls[-2][0]) == (None, 1.0, "progress")
    assert before <= run.submitted <= run.start <= run.end <= time.perf_counter()
    for record in run.records:
        assert record.run_id == run.id and run.start <= record.start <= record.end <= run.end


def test_reported_values_may_be_kept():
    log, model = Log(), branching_model(width=1, optimize=False)
    model.run(FEEDS, delegate=log.delegate)
    model.run({"x": X + 5})
    kept = [tensors[0] for op, tensors in log.arguments("end")]
    np.testing.assert_array_equal(kept[0], X)
    np.testing.assert_allclose(kept[1], np.tanh(X), rtol=1e-6)


def test_backward_steps_use_the_grads_methods():
    log = Log()
    branching_model(optimize=False).grad(FEEDS, "y", ["x"], delegate=log.delegate)
    log.assert_balanced()
    assert log.events.count("begin grads") == log.events.count("end grads") > 0


@every_way
def test_callbacks_are_in_lock_step_with_the_work(caller, awaited):
    order = []
    log = Log(awaited, also=lambda event: order.append(event) if event != "progress" else None)
    model = model_doing(lambda: order.append("first"), lambda: order.append("second"))
    call(caller, model, "run", FEEDS, delegate=log.delegate)
    assert order == ["run begin", "begin", "first", "end", "begin", "second", "end", "run end"]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("with_async", [False, True])
@pytest.mark.parametrize("work", ["model", "list"])
def test_one_runs_step_callbacks_never_overlap(loop, with_async, work, three_workers):
    inside, crowds = [], []

    def plain(*_):
        inside.append(1)
        time.sleep(0.0005)
        crowds.append(len(inside))
        inside.pop()

    class Awaited:
        async def operator_did_end_computation(self, op, output_tensors):
            inside.append(1)
            await anyio.sleep(0.001)
            crowds.append(len(inside))
            inside.pop()

    watchers = [delegate(**dict.fromkeys(STEP_CALLBACKS, plain)), *[Awaited()] * with_async]
    if work == "model":
        model = branching_model(optimize=False, scheduler=three_workers)
        call(loop, model, "run", {"x": np.ones((20_000, 3), "f")}, delegate=watchers)
    else:
        call(loop, three_workers, "run", [Doing(input_tensors=[X]) for _ in range(9)], watchers)
    assert len(crowds) >= 18 and set(crowds) == {1}


@every_way
def test_threads_and_context(caller, awaited, three_workers):
    request, seen = contextvars.ContextVar("request"), {}

    def note(event):
        seen[event] = threading.current_thread(), request.get(None)

    request.set("mine")
    model = model_doing(lambda: note("work"), scheduler=three_workers)
    call(caller, model, "run", FEEDS, delegate=Log(awaited, also=note).delegate)

    here, worker = (threading.current_thread(), "mine"), seen["work"]
    assert worker[1] == "mine" and (caller == "sync" or worker != here)
    assert seen["run begin"] == seen["progress"] == seen["run end"] == here
    assert seen["begin"] == seen["end"] == (here if awaited else worker)


@every_way
def test_an_operators_error_comes_out_as_itself(caller, awaited):
    log, error, later = Log(awaited), OwnError(), []
    model = model_doing(raising(error), lambda: later.append(1))
    with pytest.raises(OwnError) as caught:
        call(caller, model, "run", FEEDS, delegate=log.delegate)
    assert caught.value is error is log.run.error is log.arguments("fail")[0][1]
    assert log.events == ["run begin", "begin", "fail", "run end"] and not later
    assert log.run.fraction < 1


@every_way
@pytest.mark.parametrize("name", [n for n in CALLBACKS if "grads" not in n and "fail" not in n])
@pytest.mark.parametrize("work", ["model", "operator"])
def test_a_delegates_error_comes_out_as_itself(caller, awaited, name, work):
    before, after, error = Log(awaited), Log(), OwnError()
    watchers = [before.delegate, delegate(awaited, **{name: raising(error)}), after.delegate]
    with pytest.raises(OwnError) as caught:
        if work == "model":
            call(caller, model_doing(int, int), "run", FEEDS, delegate=watchers)
        else:
            call(caller, ExpOperator(input_tensors=[X], computation_delegate=watchers), "compute")
    assert caught.value is error
    before.assert_balanced()
    after.assert_balanced()
    assert name.startswith("run") or before.events.count("begin") == 1


@every_way
def test_the_first_error_wins_and_the_others_still_hear_of_it(caller, awaited):
    log, rude = Log(), delegate(awaited, operator_did_fail=raising(KeyError()))
    with pytest.raises(OwnError):
        call(caller, model_doing(raising(OwnError())), "run", FEEDS, delegate=[rude, log.delegate])
    assert log.events == ["run begin", "begin", "fail", "run end"]


@every_way
def test_a_kernels_error_is_a_fail(caller, awaited):
    graph, log = sr.Graph(), Log(awaited)
    graph.output("y", graph.input("a", (2,), "int32") // graph.input("b", (2,), "int32"))
    with pytest.raises(sr.InputError) as caught:
        call(caller, sr.Model(graph), "run", {"a": [1, 2], "b": [1, 0]}, delegate=log.delegate)
    assert log.events == ["run begin", "begin", "fail", "run end"]
    assert log.arguments("fail")[0][1] is caught.value


@every_way
def test_bad_feeds_are_a_run_for_the_models_delegates_and_the_calls(caller, awaited):
    own, added = Log(awaited), Log(awaited)
    model = model_doing(int, delegate=own.delegate)
    with pytest.raises(sr.InputError) as caught:
        call(caller, model, "run", {}, delegate=[added.delegate, own.delegate])
    assert own.events == added.events == ["run begin", "run end"]
    assert own.run.error is caught.value and own.run.start is None and own.run.end is not None


@every_way
def test_progress_comes_during_the_work_and_never_falls(caller, awaited):
    fractions = []

    def three_more_reports():
        wanted = len(fractions) + 3
        wait_until(lambda: len(fractions) >= wanted)

    watcher = delegate(awaited, run_did_progress=lambda run: fractions.append(run.fraction))
    call(caller, model_doing(int, three_more_reports), "run", FEEDS, delegate=watcher)
    assert fractions == sorted(fractions) and 0 < fractions[2] < 1 and fractions[-1] == 1.0


@pytest.mark.parametrize("loop", LOOPS)
def test_a_slow_report_holds_up_neither_the_work_nor_its_callbacks(loop):
    hold, log = Hold(), Log(awaited=True)

    class Slow:
        async def run_did_progress(self, run):
            hold.released.set()
            await until(lambda: run.end is not None)

    call(loop, model_doing(hold, int), "run", FEEDS, delegate=[Slow(), log.delegate])
    assert log.events.count("end") == 2


@pytest.mark.parametrize("name", CALLBACKS)
def test_an_async_def_in_a_sync_call_is_refused_before_any_work(name, one_worker):
    done, watcher = [], delegate(awaited=True, **{name: print})
    op = Doing(lambda: done.append(1), input_tensors=[X])
    for method in (one_worker.run, one_worker.submit):
        with pytest.raises(sr.InputError, match=name):
            method([op], watcher)
    assert not done and one_worker.pending == 0


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("name", ["run_will_begin", "operator_will_begin_computation"])
def test_a_def_that_returns_a_coroutine_is_not_silently_dropped(caller, name):
    watcher = delegate(**{name: lambda _: asyncio.sleep(0)})
    with pytest.raises(sr.InputError, match="make it an async def"):
        call(caller, model_doing(int), "run", FEEDS, delegate=watcher)


def test_a_class_is_not_a_delegate():
    with pytest.raises(sr.InputError, match=r"write Hold\(\)"):
        model_doing(int).run(FEEDS, delegate=Hold)


def test_inherited_methods_count_as_absent(monkeypatch):
    class Heir(sr.OperatorCalculationDelegate):
        pass

    class Ends(sr.OperatorCalculationDelegate):
        count = 0

        def operator_did_end_computation(self, op, output_tensors):
            self.count += 1

    model, ends = deep_model(3), Ends()
    feeds = {"x": np.ones((2, 256), "f")}
    model.run(feeds, delegate=ends)
    assert ends.count == 3
    monkeypatch.setattr("serrano_py.executor.pool_run.PoolRun.perform", raising(AssertionError()))
    np.testing.assert_array_equal(model.run(feeds, delegate=Heir())["y"], feeds["x"])


@pytest.mark.parametrize("loop", LOOPS)
def test_check_cancelled_in_an_async_callback_leaves_the_real_error(loop, three_workers):
    waiting = threading.Event()

    class Patient:
        async def operator_will_begin_computation(self, op):
            await anyio.to_thread.run_sync(wait_until, lambda: hold.entered)
            waiting.set()
            await until(sr.check_cancelled)

    def fail():
        hold.entered += 1
        wait_until(waiting.is_set)
        raise OwnError

    hold, middle = Hold(), sr.Tensor(X.copy())
    operators = [
        Doing(fail, input_tensors=[X]),
        Doing(lambda: wait_until(lambda: hold.entered), input_tensors=[X], output_tensors=[middle]),
        Doing(input_tensors=[middle], computation_delegate=Patient()),
    ]
    with pytest.raises(OwnError):
        run_on(loop, three_workers.run_async, operators)
