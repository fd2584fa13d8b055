"""Arrays that are on the device: where a run goes, what it returns, and what crosses the bus."""

import gc
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.core.device_arrays import DeviceArray
from serrano_py.delegates import Profiler
from serrano_py.graph.loops import loop
from serrano_py.operators import AddOperator, ExpOperator, MultiplyOperator, NegativeOperator
from tests.backends.cuda.networks import assert_near, by_numpy, decoder, encoder, text
from tests.backends.cuda.test_dlpack import Foreign
from tests.compiler.checking import model_of, normal, run
from tests.models.test_state import EMPTY, history
from tests.models.test_state import feeds as rows
from tests.scenes import CALLERS, Log, call, raising

CPU, GPU, AUTO = sr.ComputationMode
X = normal(5, 6)


@pytest.mark.parametrize("mode", [CPU, GPU, AUTO])
@pytest.mark.parametrize("is_on_device", [False, True])
def test_the_mode_and_the_feeds_decide_the_device(gpu, mode, is_on_device):
    profiler, feed = Profiler(), gpu.put(X) if is_on_device else X
    y = run(model_of(np.add, X, X, mode=mode), feed, X, delegate=profiler)
    ran_on_gpu = "Copy to GPU" in [record.kind for record in profiler.records]
    assert ran_on_gpu == (mode is GPU or (mode is AUTO and is_on_device))
    assert isinstance(y, gpu.cupy.ndarray if ran_on_gpu and is_on_device else np.ndarray)
    np.testing.assert_array_equal(sr.Tensor(y).numpy(), X + X)


@pytest.mark.parametrize("caller", CALLERS)
def test_feeds_of_any_library_strides_and_type(gpu, caller):
    model = model_of(lambda x: x * 2, ("a", "b"))
    feeds = [gpu.put(X)[::-1, 1::2], gpu.put(X.astype("f8")), gpu.put(X[:0]), gpu.put(X > 0)]
    for feed in feeds:
        for given in (feed, Foreign(feed), sr.Tensor(Foreign(feed))):
            y = call(caller, model, "run", {"x0": given})["y0"]
            np.testing.assert_array_equal(y.get(), 2 * feed.get().astype("f4"), strict=True)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_feed_on_the_device_converts_to_a_type_of_ml_dtypes(gpu, name):
    small = X.astype(getattr(ml_dtypes, name))
    same, wide = run(model_of(lambda x: (x, x.astype("float32")), small), gpu.put(X))
    assert same.tobytes() == small.tobytes()
    np.testing.assert_array_equal(wide.get(), small.astype("float32"), strict=True)


def test_a_bad_feed_on_the_device_is_named(gpu):
    model = model_of(np.negative, np.zeros(3, np.int8))
    with pytest.raises(sr.InputError, match=r"Input 'x0': the shape must be \(3,\), not \(2,\)"):
        run(model, gpu.put(np.int8([1, 2])))
    with pytest.raises(sr.InputError, match="Input 'x0': the dtype must be int8, which cannot"):
        run(model, gpu.put(np.array([1, 2, 300])))


def test_a_tensor_that_is_refused_fails_the_schedulers_run(stand_in):
    feed, log = Foreign(stand_in.put(X)), Log()
    op = ExpOperator(input_tensors=[sr.Tensor(feed)], operator_label="mine")
    feed.__dlpack__ = raising(BufferError("it requires a gradient"))
    with sr.Scheduler(1) as scheduler:
        future = scheduler.submit([op], log.delegate)
    with pytest.raises(sr.InputError, match="Exp 'mine': cannot read a Foreign"):
        future.result()
    assert log.events == ["run begin", "run end"]


def test_results_stay_even_if_only_the_shape_of_the_feed_is_read(gpu):
    y = run(model_of(lambda x, y: F.zeros_like(x) + y, ("n", 6), ("n", 6)), gpu.put(X), X)
    np.testing.assert_array_equal(y.get(), X)


def test_growing_results_come_in_few_sizes(stand_in):
    """CuPy's pool keeps every block, and has no use for one that is too small."""
    model, counts = model_of(np.negative, ("n",)), stand_in.device.counts
    whole = stand_in.put(normal(1 << 16))
    counts.clear()
    for length in range(1 << 15, 1 << 16, 1 << 9):
        np.testing.assert_array_equal(run(model, whole[:length]).get(), -whole[:length].get())
    assert 4 <= sum(name.startswith("blocks of") for name in counts) <= 6


def test_branches_and_loops_read_their_tensors_where_they_are(gpu):
    def function(x, keeps):
        transposed, w = np.tanh(x).T[::-1], x.graph.parameter("w", normal(200, 200))
        longer = F.cond(keeps, lambda: F.concat([transposed, transposed @ w]), lambda: transposed)
        same = F.cond(keeps, lambda: x * 2, lambda: x)
        count, go = x.graph.constant(np.array(3)), x.graph.constant(np.array(True))
        state, sums = loop(count, go, [x], lambda _, on, y: [on, y - x * 2, y.sum()])
        return longer, longer + 1, same, state, sums

    x = normal(200, 50)
    model, transposed = model_of(function, ("n", "m"), np.array(True)), np.tanh(x).T[::-1]
    for keeps, feed in itertools.product([True, False, True], [x, gpu.put(x)]):
        before = None if gpu.is_real else gpu.device.counts.copy()
        got = run(model, feed, np.array(keeps) if feed is not x else gpu.put(np.array(keeps)))
        moved = None if gpu.is_real else gpu.device.counts - before
        longer = (
            np.concatenate([transposed, transposed @ normal(200, 200)]) if keeps else transposed
        )
        wanted = longer, longer + 1, x * (1 + keeps), -5 * x, x.sum() * np.array([1, -1, -3])
        for y, value in zip(got, wanted, strict=True):
            np.testing.assert_allclose(y.get(), value, 1e-4, 1e-4)
    assert gpu.is_real or moved["bytes to device"] + moved["bytes to host"] < 1000
    on_host = run(sr.Model(model.graph, mode=GPU), x, np.array(True))
    for y, value in zip(on_host, wanted, strict=True):
        np.testing.assert_allclose(y, value, 1e-4, 1e-4)


def test_results_are_the_callers_own(gpu):
    model, feed = model_of(lambda x: (x, x + 1, x + 1), X), gpu.put(X)
    results = [y for _ in range(3) for y in run(model, feed)]
    assert len({y.data.ptr for y in [feed, *results]}) == 10
    np.testing.assert_array_equal([y.get() for y in results], [X, X + 1, X + 1] * 3)


def test_a_kv_cache_never_crosses_the_bus(gpu):
    model, nothing = sr.Model(graph := decoder()), np.zeros((1, 3, 0, 8), np.float32)
    past, wanted = [gpu.put(nothing)] * 2, [nothing] * 2
    for token in range(5):
        ids = np.array([[token]])
        before = None if gpu.is_real else gpu.device.counts.copy()
        results = model.run({"ids": ids, "keys": past[0], "values": past[1]})
        if token > 2 and not gpu.is_real:
            moved = gpu.device.counts - before
            assert (moved["bytes to device"], moved["bytes to host"]) == (ids.nbytes, 32)
        expected = by_numpy(graph, {"ids": ids, "keys": wanted[0], "values": wanted[1]})
        assert_near(results, expected)
        (_, *past), (_, *wanted) = results.values(), expected.values()


def test_weights_are_uploaded_once_for_a_version_and_freed_with_it(stand_in):
    counts, memory = stand_in.device.counts, stand_in.device.memory
    model = sr.Model(graph := encoder(words=50_000), mode=GPU)
    table = model.parameters["words"]
    for feeds in (text(2, 3), text(1, 1), text(3, 9)):
        model.run(feeds)
    model.update({"0.q.bias": np.ones(24)})
    model.run(feeds, ["y"])
    assert table.nbytes < counts["bytes to device"] < 1.1 * table.nbytes
    model.update({"words": -table})
    assert_near(model.run(feeds), by_numpy(model.graph, feeds))
    gc.collect()
    used = memory.used
    del model, graph
    gc.collect()
    assert table.nbytes < used - memory.used < 2 * table.nbytes


def test_operators_follow_their_tensors(gpu):
    x = sr.Tensor(gpu.put(X), "x")
    op = MultiplyOperator(input_tensors=[x, x])
    assert op.input_output_tensors_check() == (True, "")
    grads = op.grad_compute(upstream=[gpu.put(X.astype("f8"))])
    for tensor, wanted in [(op.compute()[0], X * X), (grads["x"], 2 * X * X)]:
        np.testing.assert_allclose(gpu.cupy.from_dlpack(tensor).get(), wanted, 1e-6)
    np.testing.assert_array_equal(F.add(gpu.put(X), 1).get(), X + 1, strict=True)
    assert op.compute(CPU)[0].__dlpack_device__() == (1, 0)


@pytest.mark.parametrize("is_on_device", [False, True])
def test_supplied_outputs_are_filled_wherever_they_are(gpu, is_on_device):
    whole, on_host = gpu.put(np.zeros((5, 12), np.float32)), np.zeros_like(X)
    x = gpu.put(X) if is_on_device else X
    for target in (whole[:, ::2], on_host):
        NegativeOperator(input_tensors=[x], output_tensors=[target]).compute()
    np.testing.assert_array_equal([whole.get()[:, ::2], on_host], [-X, -X])
    assert not whole.get()[:, 1::2].any()


def test_a_scheduler_orders_operators_by_their_memory_on_the_device(gpu):
    middle = gpu.put(np.zeros_like(X))
    first = ExpOperator(input_tensors=[X], output_tensors=[middle])
    second = AddOperator(input_tensors=[middle[1:], X[1:]])
    with sr.Scheduler(2) as scheduler:
        (y,), _ = scheduler.run([second, first], mode=GPU)
        np.testing.assert_allclose(y, (np.exp(X) + X)[1:], 1e-6, 1e-6)
        with pytest.raises(sr.InputError, match="write one tensor"):
            scheduler.run([first, ExpOperator(input_tensors=[X[2]], output_tensors=[middle[2]])])


def test_a_tensor_on_the_device_gives_numpy_copies(gpu):
    tensor = sr.Tensor(gpu.put(X))
    assert (tensor.shape, tensor.dtype, len(tensor), tensor[1, 2]) == (X.shape, X.dtype, 5, X[1, 2])
    for copy in (np.asarray(tensor), tensor + 0, pickle.loads(pickle.dumps(tensor)).numpy()):
        np.testing.assert_array_equal(copy, X, strict=True)
    with pytest.raises(sr.InputError, match="cannot write to a tensor on a GPU"):
        tensor += 1
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(tensor, copy=False)


def test_a_state_stays_on_the_device_and_grows_in_place(gpu):
    model, state = history(mode=GPU)
    past, memories = EMPTY, set()
    for count in (3, 1, 1, 2):
        fed = rows(count)
        got, present = model.run(fed, state=state), np.concatenate([past, fed["x"] * 2], 1)
        assert isinstance(got["sums"], np.ndarray)
        np.testing.assert_array_equal(got["sums"], present.sum(1) + past.sum())
        memories.add(state._values["past"].block.memory.address)
        past = present
    assert len(memories) == 1
    assert isinstance(state._values["count"], DeviceArray)
    twin = state.copy()
    model.run(rows(1, value=7), state=state)
    asked = model.run(rows(90), ["present", "next"], state=twin)
    np.testing.assert_array_equal(asked["present"], np.concatenate([past, rows(90)["x"] * 2], 1))
    np.testing.assert_array_equal(state["past"], np.concatenate([past, rows(1, 7)["x"] * 2], 1))
    assert (asked["next"], state["count"]) == (5, 5)


def test_a_state_follows_the_feeds_from_device_to_device(gpu):
    (model, state), x = history(), rows(2)["x"].astype("f")
    for runs, given in enumerate([x, gpu.put(x), gpu.put(x), x, gpu.put(x)], 1):
        got = model.run({"x": given, "index": 0}, ["present"], state=state)["present"]
        assert type(got) is type(given)
        np.testing.assert_array_equal(sr.Tensor(got).numpy(), np.tile(2 * x, (1, runs, 1)))
        assert state["count"] == runs
