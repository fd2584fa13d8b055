"""Lists of operators, futures, overload and closing."""

import asyncio
import concurrent.futures
import random
import threading

import anyio
import numpy as np
import pytest

import serrano_py as sr
from serrano_py.operators import AddOperator, ExpOperator, MultiplyOperator
from tests.scenes import (
    CALLERS,
    FEEDS,
    LOOPS,
    PATIENCE,
    Doing,
    Hold,
    Log,
    X,
    call,
    counting_model,
    delegate,
    model_doing,
    python,
    raising,
    run_on,
    until,
    wait_until,
)


def run_list(how, scheduler, *arguments, **options):
    if how == "submit":
        return scheduler.submit(*arguments, **options).result(PATIENCE)
    return call(how, scheduler, "run", *arguments, **options)


every_method = pytest.mark.parametrize("how", [*CALLERS, "submit"])


@every_method
@pytest.mark.parametrize("seed", range(3))
def test_readers_run_after_writers_in_any_order(how, seed, three_workers):
    rng = random.Random(seed)
    tensors, expected, operators = [X], [X], []
    for _ in range(30):
        a, b = rng.randrange(len(tensors)), rng.randrange(len(tensors))
        tensors.append(np.full_like(X, np.nan))
        expected.append(expected[a] + expected[b])
        inputs = [tensors[a], tensors[b][:]]
        operators.append(AddOperator(input_tensors=inputs, output_tensors=tensors[-1:]))
    rng.shuffle(operators)
    results = run_list(how, three_workers, operators)
    np.testing.assert_array_equal(tensors, expected)
    for op, (result,) in zip(operators, results, strict=True):
        np.testing.assert_array_equal(result, op.output_tensors[0])


def test_a_reader_of_an_earlier_result_gets_the_new_one(three_workers):
    first = AddOperator(input_tensors=[X, X])
    (old,) = first.compute()
    second = AddOperator(input_tensors=[old, X])
    first.input_tensors = [X, 2 * X]
    np.testing.assert_array_equal(three_workers.run([second, first])[0][0], 4 * X)
    np.testing.assert_array_equal(old, 2 * X)


def test_memory_is_known_by_its_address(one_worker):
    memory = bytearray(X.nbytes)
    written, read = (np.frombuffer(memory, np.float32).reshape(X.shape) for _ in range(2))
    writer = AddOperator(input_tensors=[X, X], output_tensors=[written])
    results = one_worker.run([AddOperator(input_tensors=[read, X]), writer])
    np.testing.assert_array_equal(results[0][0], 3 * X)


def test_interleaved_columns_are_different_tensors(three_workers):
    table = np.zeros((2, 3), np.float32)
    three_workers.run(
        AddOperator(input_tensors=[X[:, i], X[:, i]], output_tensors=[table[:, i]])
        for i in range(3)
    )
    np.testing.assert_array_equal(table, 2 * X)


@every_method
def test_bad_lists(how, one_worker):
    p, q, op = X.copy(), X.copy(), ExpOperator(input_tensors=[X])

    def exp(source, target):
        return ExpOperator(input_tensors=[source], output_tensors=[target])

    for operators, message in [
        ([exp(p, q), exp(q, p)], "cycle"),
        ([exp(X, p), exp(X[:1], p[1:])], "write one tensor"),
        ([op, op], "twice"),
        ([op, "exp"], "instances of"),
        (op, "a list"),
    ]:
        log = Log()
        with pytest.raises(sr.InputError, match=message):
            run_list(how, one_worker, operators, log.delegate)
        assert log.events == ["run begin", "run end"]
    np.testing.assert_array_equal([p, q], [X, X])
    assert run_list(how, one_worker, []) == []


@every_method
def test_gradients(how, three_workers):
    op = MultiplyOperator(input_tensors=[sr.Tensor(X, "a"), sr.Tensor(X + 1, "b")])
    (grads,) = run_list(how, three_workers, [op], gradients=True)
    np.testing.assert_array_equal([grads["a"], grads["b"]], [X + 1, X])


@every_method
def test_a_chain_does_not_wait_for_its_slow_neighbour(how, three_workers):
    hold, middle = Hold(), X.copy()
    operators = [
        Doing(hold, input_tensors=[X]),
        Doing(hold.released.set, input_tensors=[middle]),
        Doing(lambda: wait_until(lambda: hold.entered), input_tensors=[X], output_tensors=[middle]),
    ]
    assert len(run_list(how, three_workers, operators)) == 3


@every_method
def test_the_first_failure_stops_the_rest(how):
    hold, started, log = Hold(), [], Log()

    def fail():
        wait_until(lambda: hold.entered)
        raise KeyError

    actions = [hold, fail, *[lambda: started.append(1)] * 5]
    with sr.Scheduler(workers=2) as scheduler, pytest.raises(KeyError):
        run_list(how, scheduler, [Doing(a, input_tensors=[X]) for a in actions], log.delegate)
    assert hold.left == 1 and not started
    assert log.events == ["run begin", "begin", "begin", "fail", "fail", "run end"]


def test_submit_reports_on_the_pool_before_the_future_is_done(three_workers):
    hold, threads = Hold(), {}
    log = Log(also=lambda event: threads.setdefault(event, threading.current_thread()))
    future = three_workers.submit([Doing(hold, input_tensors=[X])], log.delegate)
    wait_until(lambda: hold.entered and "progress" in threads)
    assert future.running() and not future.cancel() and three_workers.pending == 1
    hold.released.set()
    np.testing.assert_array_equal(future.result(PATIENCE)[0][0], X)
    assert log.events == ["run begin", "begin", "end", "run end"]
    assert all(thread.name.startswith("serrano") for thread in threads.values())


def test_a_future_can_be_cancelled_until_it_starts(one_worker):
    hold, log, started = Hold(), Log(), []
    first = one_worker.submit([Doing(hold, input_tensors=[X])])
    wait_until(lambda: hold.entered)
    second = one_worker.submit([Doing(lambda: started.append(1), input_tensors=[X])], log.delegate)
    assert second.cancel() and one_worker.pending == 1
    hold.released.set()
    assert not concurrent.futures.wait([first, second], PATIENCE).not_done
    assert log.events == ["run begin", "run end"] and not started
    assert isinstance(log.run.error, concurrent.futures.CancelledError)


@every_method
def test_overload_is_refused_at_once_and_passes(how):
    hold, log, op = Hold(), Log(), ExpOperator(input_tensors=[X])
    with sr.Scheduler(workers=1, max_pending=2) as scheduler:
        futures = [scheduler.submit([Doing(hold, input_tensors=[X])]) for _ in range(2)]
        with pytest.raises(sr.OverloadedError, match="2") as caught:
            run_list(how, scheduler, [op], log.delegate)
        assert log.events == ["run begin", "run end"] and log.run.error is caught.value
        assert scheduler.pending == 2
        hold.released.set()
        concurrent.futures.wait(futures)
        np.testing.assert_allclose(run_list(how, scheduler, [op])[0][0], np.exp(X), rtol=1e-6)


@pytest.mark.parametrize("loop", LOOPS)
def test_only_so_many_runs_are_admitted(loop, one_worker):
    runs, gate = [], []

    class Waiting:
        def run_will_begin(self, run):
            runs.append(run)

        async def operator_will_begin_computation(self, op):
            await until(lambda: gate)

    async def crowd():
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(model.run_async, FEEDS)
            await until(lambda: sum(run.start is not None for run in runs) >= 8)
            await anyio.sleep(0.02)
            assert one_worker.pending == 20 and sum(run.start is not None for run in runs) == 8
            # A sync call blocks the loop that they all wait for, so it must not queue behind them.
            np.testing.assert_array_equal(plain.run(FEEDS)["y"], X)
            with pytest.raises(sr.SerranoError, match="await those runs first"):
                one_worker.close()
            gate.append(True)

    model = model_doing(int, scheduler=one_worker, delegate=Waiting())
    plain = model_doing(int, scheduler=one_worker)
    run_on(loop, crowd)
    assert [run.error for run in runs] == [None] * 20


async def test_a_sync_call_does_not_wait_for_a_turn_that_needs_its_loop(one_worker):
    model, entered, release = counting_model(scheduler=one_worker), [], asyncio.Event()

    class Waiting:
        async def operator_will_begin_computation(self, op):
            entered.append(op)
            await release.wait()

    task = asyncio.create_task(model.run_async({}, delegate=Waiting()))
    await until(lambda: entered)
    with pytest.raises(sr.InputError, match="_async"):
        model.run({})
    release.set()
    await task
    assert model.run({})["before"] == 1


def test_close_waits_and_ends_the_threads():
    hold, before = Hold(), set(threading.enumerate())
    with sr.Scheduler(workers=2) as scheduler:
        futures = [scheduler.submit([Doing(hold, input_tensors=[X])]) for _ in range(30)]
        releaser = threading.Timer(0.05, hold.released.set)
        releaser.start()
    assert all(future.done() and future.exception() is None for future in futures)
    assert set(threading.enumerate()) <= {*before, releaser}
    scheduler.close()
    for how in ("sync", "asyncio", "submit"):
        with pytest.raises(sr.SerranoError, match="closed"):
            run_list(how, scheduler, [Doing(input_tensors=[X])])


def test_close_can_cancel(one_worker):
    hold, logs = Hold(), [Log() for _ in range(12)]
    futures = [one_worker.submit([Doing(hold, input_tensors=[X])], log.delegate) for log in logs]
    wait_until(lambda: hold.entered)
    one_worker.close(cancel=True)
    assert hold.entered == hold.left == 1 and one_worker.pending == 0
    assert futures[-1].cancelled()
    for future, log in zip(futures, logs, strict=True):
        log.assert_balanced()
        with pytest.raises(concurrent.futures.CancelledError):
            future.result(0)


def test_close_waits_for_what_a_run_has_submitted():
    hold, inner = Hold(), []
    with sr.Scheduler(workers=1, max_pending=1) as scheduler:
        later = [Doing(action, input_tensors=[X]) for action in (hold, int, int)]
        scheduler.run([Doing(lambda: inner.append(scheduler.submit(later)), input_tensors=[X])])
        assert scheduler.pending == 1
        threading.Timer(0.05, hold.released.set).start()
    assert len(inner[0].result(0)) == 3


@pytest.mark.parametrize("caller", ["sync", "asyncio"])
@pytest.mark.parametrize("name", ["operator_will_begin_computation", "operator_did_fail"])
def test_a_run_cannot_close_its_own_scheduler(caller, name, one_worker):
    errors = []

    def close(*_):
        with pytest.raises(sr.SerranoError, match="its own runs") as caught:
            one_worker.close()
        errors.append(caught.value)

    model = model_doing(raising(KeyError()), scheduler=one_worker)
    with pytest.raises(KeyError):
        call(caller, model, "run", FEEDS, delegate=delegate(caller != "sync", **{name: close}))
    assert len(errors) == 1


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 1.5}, {"workers": 10**6}, {"max_pending": 0}]
)
def test_bad_sizes(options):
    with pytest.raises(sr.InputError, match=next(iter(options))):
        sr.Scheduler(**options)


def test_the_default_scheduler_can_be_replaced(one_worker):
    old, pending = sr.default_scheduler(), []
    sr.set_default_scheduler(one_worker)
    try:
        Doing(lambda: pending.append(one_worker.pending), input_tensors=[X]).compute()
    finally:
        sr.set_default_scheduler(old)
    assert pending == [1]
    with pytest.raises(sr.InputError):
        sr.set_default_scheduler(None)


def test_import_starts_no_thread_and_the_environment_sizes_the_pool():
    done = python("""
        import os, threading
        import serrano_py as sr, serrano_py.delegates
        from serrano_py.pool.walker import walker

        print(threading.active_count(), walker.cache_info().currsize)
        for text in ("many", "3"):
            os.environ["SERRANO_NUM_THREADS"] = text
            try:
                print(sr.default_scheduler().workers, threading.active_count())
            except sr.InputError as error:
                print("SERRANO_NUM_THREADS" in str(error))
    """)
    assert done.stdout.split() == ["1", "0", "True", "3", "1"], done.stderr


@every_method
def test_gradients_read_what_other_operators_compute_first(how, three_workers):
    x, middle = sr.Tensor(np.float32([1, 2]), "x"), sr.Tensor(np.full(2, 99, "f"), "middle")
    first = AddOperator(input_tensors=[x, x], output_tensors=[middle])
    second = MultiplyOperator(input_tensors=[middle, middle])
    second.compute()  # from the 99s
    last = MultiplyOperator(input_tensors=[second.output_tensors[0], x])
    grads = run_list(how, three_workers, [last, second, first], gradients=True)
    assert grads[0]["x"].numpy().tolist() == [4, 16]
    assert grads[1]["middle"].numpy().tolist() == [4, 8]
    assert not last.output_tensors


def test_the_gradient_of_an_operator_that_overwrites_its_input(one_worker):
    x = sr.Tensor(np.float32([3]), "x")
    square = MultiplyOperator(input_tensors=[x, x], output_tensors=[x])
    grads = one_worker.run([square, MultiplyOperator(input_tensors=[x, x])], gradients=True)
    assert [each["x"].numpy().item() for each in grads] == [6, 18]


class Doubling:
    """Satisfies the protocol, and inherits nothing."""

    operator_label, computation_delegate = "doubling", None

    def __init__(self, x):
        self.input_tensors, self.output_tensors = [x], [sr.Tensor(np.zeros_like(x.numpy()))]

    def compute(self, mode=None):
        self.output_tensors = [sr.Tensor(2 * self.input_tensors[0].numpy())]
        return self.output_tensors

    def grad_compute(self, mode=None, upstream=None):
        return {"input_0": sr.Tensor(np.full_like(self.input_tensors[0].numpy(), 2))}

    output_shape = input_output_tensors_check = compute_async = grad_compute_async = NotImplemented


@every_method
def test_an_object_that_only_satisfies_the_protocol(how, three_workers):
    first = AddOperator(input_tensors=[X, X], output_tensors=[np.zeros_like(X)])
    doubling, log = Doubling(first.output_tensors[0]), Log()
    last = MultiplyOperator(input_tensors=[doubling.output_tensors[0], X])
    results = run_list(how, three_workers, [last, doubling, first], log.delegate)
    np.testing.assert_array_equal(results[0][0], 4 * X * X)
    assert [record.kind for record in log.run.records] == ["Add", "Doubling", "Multiply"]
    log.assert_balanced()
    (grads,) = run_list(how, three_workers, [doubling], gradients=True)
    assert (grads["input_0"].numpy() == 2).all()
