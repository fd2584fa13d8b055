"""`replace_onnxruntime`, under what fastembed, RapidOCR, Piper and Optimum ask of the module."""

import importlib.util
import sys

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.onnx import InferenceSession, replace_onnxruntime
from tests.onnx.sessions import PAIR, X


def imported():
    return [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]


@pytest.fixture
def ort():
    real = {name: sys.modules.pop(name) for name in imported()}
    try:
        replace_onnxruntime()
        yield importlib.import_module("onnxruntime")
    finally:
        for name in imported():
            del sys.modules[name]
        sys.modules.update(real)


def test_a_program_for_onnx_runtime_runs(ort):
    errors = importlib.import_module("onnxruntime.capi.onnxruntime_pybind11_state")
    replace_onnxruntime()  # a second call changes nothing
    assert importlib.util.find_spec("onnxruntime") and ort.get_device() == "CPU"
    ort.disable_telemetry_events()
    ort.preload_dlls()
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session = ort.InferenceSession(PAIR, options, ort.get_available_providers())
    assert type(session) is InferenceSession
    session.enable_fallback()
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession("absent.onnx")
    assert (session.run(["relu"], {"x": X}, run_options)[0] == X.clip(0)).all()
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"x": X.T})
    with pytest.raises(sr.InputError, match="I/O binding"):
        ort.IOBinding(session).bind_output("relu")


@pytest.mark.parametrize(
    ("element", "dtype"), [("float", np.float32), ("double", np.float64), ("bool", np.bool)]
)
def test_the_dtypes_of_types(ort, element, dtype):
    helper = ort.transformers.io_binding_helper.TypeHelper
    assert helper.ort_type_to_numpy_type(f"tensor({element})") is dtype


def test_no_part_of_the_installed_package_shows_through(ort):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("onnxruntime.quantization")
    with pytest.raises(AttributeError, match="serrano_py stands in for onnxruntime"):
        _ = ort.OrtValue


def test_it_is_too_late_after_an_import():
    importlib.import_module("onnxruntime")
    with pytest.raises(sr.InputError, match="imported already"):
        replace_onnxruntime()
