"""Each way to have no GPU is a `DeviceError` that says which, and leaves the model usable."""

import functools
import inspect
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cuda import gpus
from serrano_py.executor import plan_run
from serrano_py.operators import ExpOperator
from tests.compiler.checking import model_of, normal, run
from tests.scenes import python, raising

GPU = sr.ComputationMode.GPU
X = normal(3)


@pytest.mark.cuda
def test_without_cupy_only_the_gpu_is_missing():
    done = python("""
        import sys, pytest
        sys.modules["cupy"] = None
        import serrano_py as sr
        from serrano_py.operators import NegativeOperator

        op = NegativeOperator(input_tensors=[[1.0]])
        with pytest.raises(sr.DeviceError, match="needs CuPy: install serrano_py with its `cuda`"):
            op.compute(sr.ComputationMode.GPU)
        assert op.compute()[0][0] == -1
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.cuda
@pytest.mark.skipif(sys.platform != "linux", reason="CuPy is in the test extra only on Linux")
def test_the_real_cupy_with_no_device_in_sight():
    done = python("""
        import os, sys, pytest
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import serrano_py as sr
        from tests.scenes import FEEDS, branching_model

        branching_model().run(FEEDS)
        assert "cupy" not in sys.modules
        with pytest.raises(sr.DeviceError, match="There is no (NVIDIA driver|CUDA device)"):
            branching_model(mode=sr.ComputationMode.GPU)
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.cuda
@pytest.mark.parametrize("version", ["13.6.0", "14.0.0rc1", "14.0.0"])
def test_a_cupy_that_is_too_old(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__=version))
    monkeypatch.setattr(gpus, "_found", {})
    with pytest.raises(sr.DeviceError, match=f"needs CuPy 14.0.1 or later, not {version}"):
        model_of(np.exp, X, mode=GPU)


@pytest.mark.parametrize(("status", "words"), [(35, "no NVIDIA driver"), (100, "no CUDA device")])
def test_no_driver_and_no_device(stand_in, monkeypatch, status, words):
    runtime, model = stand_in.cupy.cuda.runtime, model_of(np.exp, X)
    monkeypatch.setattr(gpus, "_found", {})
    monkeypatch.setattr(gpus, "Toolkit", lambda: stand_in.gpu.toolkit)
    monkeypatch.setattr(runtime, "getDeviceCount", raising(runtime.CUDARuntimeError(status)))
    with pytest.raises(sr.DeviceError, match=words):
        run(model, stand_in.put(X))
    np.testing.assert_allclose(run(model, X), np.exp(X), 1e-6)


@pytest.mark.parametrize("is_on_device", [False, True])
def test_exhausted_memory(gpu, is_on_device):
    model = model_of(lambda x: x[:, None] + x, ("n",), mode=GPU)
    put = gpu.put if is_on_device else np.asarray
    with pytest.raises(sr.DeviceError, match="The GPU is out of memory"):
        run(model, put(np.zeros(1 << 20, np.float32)))
    np.testing.assert_array_equal(sr.Tensor(run(model, put(X))), X[:, None] + X)


def test_idle_memory_gives_way_to_a_run(stand_in, monkeypatch):
    model, memory = model_of(np.negative, ("n",), mode=GPU), stand_in.device.memory
    run(model, x := normal(1 << 20))
    monkeypatch.setattr(memory, "limit", memory.used + x.nbytes)
    np.testing.assert_array_equal(run(model, stand_in.put(x)).get(), -x)


def test_and_to_weights_and_copies(stand_in, monkeypatch):
    model, memory = model_of(np.negative, ("n",), mode=GPU), stand_in.device.memory
    x = stand_in.put(normal(1 << 19))
    for needs_memory in (
        lambda: model_of(lambda y: y + y.graph.parameter("w", normal(1 << 18)), (1,), mode=GPU),
        lambda: sr.Tensor(x[::2]).numpy(),
    ):
        monkeypatch.setattr(memory, "limit", 1 << 32)
        run(model, normal(1 << 20))
        monkeypatch.setattr(memory, "limit", used := memory.used)
        needs_memory()
        assert memory.used < used - (1 << 22)


def test_the_devices_memory_does_not_count_against_the_hosts(gpu, monkeypatch):
    monkeypatch.setattr(plan_run, "usable_memory", lambda: 1 << 16)
    model, x = model_of(lambda x: F.argmax((x[:, None] * x).sum(0), axis=0), ("n",)), normal(500)
    assert run(model, gpu.put(x)).get() == np.argmax(x * x.sum())


def test_after_a_fork_the_gpu_is_refused_and_the_cpu_works(gpu):
    done = python(
        """
        import os, sys, numpy as np, pytest, serrano_py as sr
        from serrano_py.backends.cuda import gpus
        from tests.backends.cuda.conftest import rig_or_reason
        from tests.scenes import FEEDS, X, branches_of, branching_model

        gpus._found[0] = (rig := rig_or_reason(sys.argv[1] == "True")).gpu
        model, feeds = branching_model(), {"x": rig.put(X)}
        rig.is_real and model.run(feeds)
        if not (child := os.fork()):
            with pytest.raises(sr.DeviceError, match="forked"):
                model.run(feeds)
            os._exit(not np.allclose(model.run(FEEDS)["y"], branches_of(X)))
        assert os.waitpid(child, 0)[1] == 0
        """,
        str(gpu.is_real),
    )
    assert done.returncode == 0, done.stderr


def test_a_failure_of_cuda_reaches_the_caller(stand_in, monkeypatch):
    driver = stand_in.cupy.cuda.driver
    with monkeypatch.context() as patch:
        patch.setattr(driver, "launchKernel", raising(driver.CUDADriverError(701)))
        with pytest.raises(sr.DeviceError, match=r"CUDA failed.*701"):
            ExpOperator(input_tensors=[X]).compute(GPU)
    np.testing.assert_allclose(ExpOperator(input_tensors=[X]).compute(GPU)[0], np.exp(X), 1e-6)


def members(fake, path=()):
    for name, value in vars(fake).items():
        if not name.startswith("_") or name in ("__enter__", "__dlpack__", "__dlpack_device__"):
            yield (*path, name), value
            if isinstance(value, SimpleNamespace) or name in ("Stream", "Event", "ndarray"):
                yield from members(value, (*path, name))


def arity(function):
    """Cython puts the signature on the first line of the docstring."""
    if inspect.isfunction(function):
        return len(inspect.signature(function).parameters)
    parameters = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1]
    return len(parameters.split(",")) if parameters else 0


def test_the_stand_in_offers_nothing_that_cupy_lacks(stand_in):
    real, compared = gpus.Toolkit().cupy, 0
    for path, fake in members(stand_in.cupy):
        if path[-1] in ("happen", "waiting"):  # its own workings
            continue
        genuine = functools.reduce(getattr, path, real)
        if isinstance(fake, int):
            assert fake == genuine, path
        elif inspect.isfunction(fake):
            assert len(inspect.getfullargspec(fake).args) <= arity(genuine), path
            compared += 1
    assert compared > 20
