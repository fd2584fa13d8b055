"""The caller's work comes before ours, and its streams and devices are left as they were."""

import sys
import threading

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.operators import NegativeOperator
from tests.compiler.checking import model_of, normal, run
from tests.scenes import CALLERS, call

CPU, GPU, AUTO = sr.ComputationMode
X = normal(5, 6)
WAYS = [*CALLERS, "compute", "submit"]


class Foreign:
    """An array of a library that we know only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def negated(feed, way):
    if way in CALLERS:
        return call(way, model_of(np.negative, X), "run", {"x0": feed})["y0"]
    op = NegativeOperator(input_tensors=[feed])
    return (op.compute() if way == "compute" else sr.Scheduler(1).submit([op]).result()[0])[0]


@pytest.mark.parametrize("wrap", [Foreign, sr.Tensor])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("memory", ["put", "managed"])
def test_work_that_is_pending_on_the_callers_stream_comes_first(gpu, wrap, way, memory):
    """The stand-in's streams do nothing until they are waited for, so a missing wait shows."""
    target, source = getattr(gpu, memory)(0 * X), gpu.put(X)
    feed = wrap(target)
    np.testing.assert_array_equal(target.get(), 0)
    with gpu.cupy.cuda.Stream(non_blocking=True):
        gpu.cupy.copyto(target, source)
        y = negated(feed, way)
    np.testing.assert_array_equal(sr.Tensor(y).numpy(), -X)


@pytest.mark.parametrize("wrap", [Foreign, sr.Tensor])
@pytest.mark.parametrize("way", WAYS)
def test_a_stream_that_was_set_by_use_comes_first_and_stays_current(gpu, wrap, way):
    cuda, target, source = gpu.cupy.cuda, gpu.put(0 * X), gpu.put(X)
    stream = cuda.Stream(non_blocking=True).use()
    try:
        gpu.cupy.copyto(target, source)
        y = negated(wrap(target), way)
        assert cuda.get_current_stream() is stream
    finally:
        cuda.Stream.null.use()
    np.testing.assert_array_equal(sr.Tensor(y).numpy(), -X)


@pytest.mark.parametrize("mode", [CPU, GPU, AUTO])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_managed_memory_counts_as_the_hosts(gpu, mode, dtype):
    model = model_of(np.subtract, X, X, mode=mode)
    y = run(model, gpu.managed(X.astype(dtype))[::-1], X)
    assert isinstance(y, np.ndarray)
    np.testing.assert_array_equal(y, X[::-1] - X)
    y = run(model, gpu.managed(X.astype(dtype))[::-1], gpu.put(X))
    assert isinstance(y, np.ndarray) == (mode is CPU)
    np.testing.assert_array_equal(sr.Tensor(y).numpy(), X[::-1] - X)


def test_a_tensor_shares_managed_memory_and_an_output_is_written_after_pending_work(gpu):
    tensor = sr.Tensor(array := gpu.managed(X))
    np.testing.assert_array_equal(tensor.numpy(), X)
    assert tensor.numpy().ctypes.data == array.data.ptr
    with gpu.cupy.cuda.Stream(non_blocking=True):
        gpu.cupy.copyto(array, source := gpu.put(2 * X))
        NegativeOperator(input_tensors=[X], output_tensors=[tensor]).compute()
        np.testing.assert_array_equal([array.get(), source.get()], [-X, 2 * X])


async def test_the_loop_does_not_wait_for_managed_memory(stand_in):
    model = model_of(np.negative, X)
    for _ in range(3):
        outputs = await model.run_async({"x0": stand_in.managed(X)})
        op = NegativeOperator(input_tensors=[stand_in.managed(X)])
        np.testing.assert_array_equal([outputs["y0"], *await op.compute_async()], [-X, -X])
    assert stand_in.device.waiters and threading.get_ident() not in stand_in.device.waiters


@pytest.mark.parametrize("way", WAYS)
def test_a_process_that_uses_only_gpu_1_opens_no_other_context(two_gpus, way):
    cupy = two_gpus.cupy
    cupy.cuda.runtime.setDevice(1)
    y = negated(Foreign(cupy.asarray(X)), way)
    assert y.__dlpack_device__() == (2, 1)
    np.testing.assert_array_equal(sr.Tensor(y).numpy(), -X)
    assert two_gpus.device.contexts == {1}


def test_a_new_thread_keeps_gpu_0_if_the_process_uses_it(two_gpus):
    cupy, after = two_gpus.cupy, []
    cupy.cuda.runtime.setDevice(0)
    cupy.cuda.runtime.setDevice(1)
    feed = cupy.asarray(X)
    thread = threading.Thread(
        target=lambda: after.extend([negated(feed, "sync"), cupy.cuda.runtime.getDevice()])
    )
    thread.start()
    thread.join()
    assert (after[0].__dlpack_device__(), after[1]) == ((2, 1), 0)


@pytest.mark.parametrize(("home", "current"), [(0, 1), (1, 0)])
@pytest.mark.parametrize("way", WAYS)
def test_the_first_feed_is_ordered_on_its_own_gpu_whichever_is_current(
    two_gpus, home, current, way
):
    cupy, runtime = two_gpus.cupy, two_gpus.cupy.cuda.runtime
    runtime.setDevice(home)
    cupy.cuda.Stream(non_blocking=True).use()
    cupy.copyto(target := cupy.asarray(0 * X), source := cupy.asarray(X))
    runtime.setDevice(current)
    y = sr.Tensor(negated(target, way)).numpy()
    np.testing.assert_array_equal([y, sr.Tensor(source).numpy()], [-X, X])
    assert runtime.getDevice() == current


def test_a_library_that_exports_only_from_the_current_gpu_needs_no_earlier_cupy(
    two_gpus, monkeypatch
):
    """As PyTorch does."""
    runtime, feed = two_gpus.cupy.cuda.runtime, Foreign(array := two_gpus.cupy.asarray(X))

    def export(**options):
        if runtime.getDevice() != 0:
            raise BufferError("Can't export tensors on a different CUDA device index.")
        return array.__dlpack__(**options)

    feed.__dlpack__ = export
    monkeypatch.delitem(sys.modules, "cupy")
    runtime.setDevice(1)
    np.testing.assert_array_equal(run(model_of(np.negative, X, mode=CPU), feed), -X)
    assert runtime.getDevice() == 1


def test_feeds_on_two_gpus_are_refused(two_gpus):
    first = two_gpus.cupy.asarray(X)
    two_gpus.cupy.cuda.runtime.setDevice(1)
    with pytest.raises(sr.InputError, match=r"on the GPUs \[0, 1\]"):
        run(model_of(np.add, X, X), first, two_gpus.cupy.asarray(X))
