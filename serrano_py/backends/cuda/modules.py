"""From CUDA C to a function on the device."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from importlib import resources
from typing import Any

from serrano_py.backends.cuda.gpus import Gpu
from serrano_py.core.caches import BoundedCache, compiling
from serrano_py.core.errors import DeviceError

# With contraction, a fused formula would round differently from its steps and from the CPU.
_OPTIONS = ("--std=c++17", "--fmad=false")
_MOST_KERNELS = 1024


@functools.cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def machine_code(nvrtc: Any, source: str, capability: int) -> bytes:
    """For a device that is newer than this NVRTC, it is PTX that the driver will finish."""
    known = [each for each in nvrtc.getSupportedArchs() if each <= capability]
    if not known:
        raise DeviceError(f"This CUDA is too new for a GPU of capability {capability / 10}.")
    is_known = max(known) == capability
    target = f"--gpu-architecture={'sm' if is_known else 'compute'}_{max(known)}"
    whole = header("hardware.cuh") + header("prelude.cuh") + source
    program = nvrtc.createProgram(whole, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, target))
        image: bytes = nvrtc.getCUBIN(program) if is_known else nvrtc.getPTX(program)
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"NVRTC failed: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
    return image


@dataclass(eq=False)
class CudaKernel:
    """Loaded code, which is unloaded some time after the last reference to it has gone."""

    address: int
    may_fault: bool


class ModuleCache:
    """The kernels on one device, by their source."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._loaded = BoundedCache[str, CudaKernel](_MOST_KERNELS)
        #: Modules to unload. A finalizer only lists them, as it may run on any thread, even in a
        #: capture.
        self._retired: list[int] = []

    def kernel(self, name: str, source: str, may_fault: bool) -> CudaKernel:
        with compiling():
            found = self._loaded.get(source)
            return found or self._loaded.put(source, self._load(name, source, may_fault))

    def _load(self, name: str, source: str, may_fault: bool) -> CudaKernel:
        gpu, driver = self._gpu, self._gpu.cuda.driver
        with gpu.active():
            while self._retired:
                driver.moduleUnload(self._retired.pop())
            module = driver.moduleLoadData(machine_code(gpu.cuda.nvrtc, source, gpu.capability))
            kernel = CudaKernel(driver.moduleGetFunction(module, name), may_fault)
        weakref.finalize(kernel, self._retired.append, module).atexit = False
        return kernel
