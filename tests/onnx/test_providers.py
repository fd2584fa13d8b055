"""A session takes the first provider that can run."""

from types import SimpleNamespace

import onnxruntime as ort
import pytest

import serrano_py as sr
from serrano_py.onnx import InferenceSession
from serrano_py.onnx import providers as choosing
from tests.onnx.sessions import PAIR

CPU, CUDA, CORE_ML = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "CoreML"))


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    def refuse(device):
        raise sr.DeviceError("There is no GPU.")

    monkeypatch.setattr(choosing, "backend_for", refuse)


@pytest.mark.parametrize(
    "arguments",
    [
        (None,),
        ([],),
        (ort.get_available_providers(),),
        ([(CPU, {"arena_extend_strategy": "kSameAsRequested"})],),
        ((CORE_ML, (CUDA, {"device_id": 0}), CPU),),
        ([CUDA, CPU], [{"device_id": 0}, {}]),
    ],
)
def test_a_list_that_reaches_the_cpu(arguments):
    ours, theirs = InferenceSession(PAIR, None, *arguments), ort.InferenceSession(PAIR)
    ours.set_providers(*arguments)
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_provider_options() == theirs.get_provider_options()


@pytest.mark.parametrize(
    ("providers", "reason"), [([CUDA], "no GPU"), ([(CORE_ML, {}), "cpu"], "no such provider")]
)
def test_a_list_that_does_not(providers, reason):
    with pytest.raises(sr.DeviceError, match=f"{reason}.*Add 'CPUExecutionProvider'"):
        InferenceSession(PAIR, providers=providers)


def test_the_options_of_a_release_that_holds_no_providers_in_them():
    options = SimpleNamespace(
        get_session_config_entry=ort.SessionOptions().get_session_config_entry
    )
    assert InferenceSession(PAIR, options).get_providers() == [CPU]


def test_the_cpu_may_be_forbidden():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(sr.DeviceError, match="disable_cpu_ep_fallback"):
        InferenceSession(PAIR, options, [CUDA, CPU])


@pytest.mark.parametrize(
    "arguments", [(CPU,), ([CPU], []), ([(CPU, {})], [{}]), ([CPU], [None]), ([(CPU,)],)]
)
def test_malformed_lists(arguments):
    with pytest.raises(sr.InputError, match="provider"):
        InferenceSession(PAIR, None, *arguments)
