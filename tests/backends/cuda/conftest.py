"""A test that takes `gpu` runs on the stand-in as `-m cuda`, and on a real device as `-m gpu`."""

import functools

import pytest

import serrano_py as sr
from serrano_py.backends.cuda import gpus
from serrano_py.core.caches import BoundedCache
from serrano_py.serving import operator_programs
from tests.backends.cuda.stand_in.device import StandIn


class Rig:
    """A device, and how a test puts arrays on it."""

    def __init__(self, toolkit):
        self.gpu, self.cupy = gpus.Gpu(toolkit, 0), toolkit.cupy
        self.programs, self.device = BoundedCache(512), getattr(toolkit, "device", None)
        self.is_real = self.device is None
        toolkit.library("cublas")

    def put(self, array):
        return self.cupy.asarray(array)

    def managed(self, array):
        """A copy of `array` in managed memory, which is under way on the current stream."""
        memory = self.cupy.cuda.malloc_managed(array.nbytes)
        copy = self.cupy.ndarray(array.shape, array.dtype, memory)
        self.cupy.copyto(copy, self.put(array))
        return copy


@functools.cache
def rig_or_reason(is_real):
    try:
        toolkit = gpus.Toolkit()
        toolkit.library("nvrtc")
        return Rig(toolkit if is_real else StandIn(toolkit.cupy))
    except sr.DeviceError as error:
        return str(error)


def installed(is_real, monkeypatch):
    if isinstance(rig := rig_or_reason(is_real), str):
        pytest.skip(rig)
    monkeypatch.setattr(gpus, "_found", {0: rig.gpu})
    monkeypatch.setattr(operator_programs, "_programs", rig.programs)
    if is_real:
        yield rig
        return
    device = rig.device
    for record in (device.counts, device.complaints, device.waiters, device.pending):
        record.clear()
    yield rig
    assert device.complaints == []
    assert not any(work for stream, work in device.pending.items() if stream > 0)


@pytest.fixture(
    params=[
        pytest.param(False, id="stand-in", marks=pytest.mark.cuda),
        pytest.param(True, id="device", marks=pytest.mark.gpu),
    ]
)
def gpu(request, monkeypatch):
    yield from installed(request.param, monkeypatch)


@pytest.fixture(params=[pytest.param(False, id="stand-in", marks=pytest.mark.cuda)])
def stand_in(request, monkeypatch):
    """For tests that look inside the device."""
    yield from installed(request.param, monkeypatch)


@pytest.fixture
def two_gpus(stand_in, monkeypatch):
    """A stand-in that nothing has used yet, in a process that has not looked for a GPU."""
    toolkit = StandIn(gpus.Toolkit().cupy)
    monkeypatch.setattr(gpus, "Toolkit", lambda: toolkit)
    monkeypatch.setattr(gpus, "_found", {})
    monkeypatch.setattr(operator_programs, "_programs", BoundedCache(512))
    return toolkit
