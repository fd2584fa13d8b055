"""A session that asks for CUDA's provider."""

import pytest

import serrano_py as sr
from serrano_py.models.model import runner_of
from serrano_py.onnx import InferenceSession
from tests.onnx.sessions import PAIR, X

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def test_it_runs_on_the_gpu(gpu):
    session = InferenceSession(PAIR, providers=[(CUDA, {"device_id": 0})])
    assert session.get_providers() == [CUDA, CPU]
    assert runner_of(session.model).options.mode is sr.ComputationMode.GPU
    assert (session.run(["relu"], {"x": X})[0] == X.clip(0)).all()
    with pytest.raises(sr.InputError, match="make a new one"):
        session.set_providers([CPU])


def test_another_gpu_is_not_taken_for_the_first(gpu):
    with pytest.raises(sr.DeviceError, match="GPU 1"):
        InferenceSession(PAIR, providers=[(CUDA, {"device_id": 1})])
