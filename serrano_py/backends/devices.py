"""Choosing the device for a run. A device index is the number of a GPU, or None for the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from serrano_py.backends import cuda
from serrano_py.backends.cpu.backend import CpuBackend
from serrano_py.backends.cuda.arrays import CupyArray, ManagedArray
from serrano_py.backends.cuda.dlpack import hand_over, locate
from serrano_py.backends.cuda.gpus import gpu_number
from serrano_py.codegen.target import host
from serrano_py.compiler.backend import Backend
from serrano_py.core.device_arrays import Data, DeviceArray, made_dense, on_host
from serrano_py.core.errors import InputError
from serrano_py.core.modes import ComputationMode

DeviceIndex: TypeAlias = int | None

_CPU, _GPU = ComputationMode.CPU, ComputationMode.GPU
#: Stands in a list of GPUs for managed memory, which is waited for but selects no device.
_MANAGED = -1


def check_mode(mode: ComputationMode) -> None:
    if not isinstance(mode, ComputationMode):
        raise InputError(f"mode must be a ComputationMode, not {mode!r}.")


def device_for(mode: ComputationMode, gpus: Sequence[int] = ()) -> DeviceIndex:
    """Where to compute on data that is on these `gpus`. It does not look for the device."""
    if _MANAGED in gpus:
        gpus = [gpu for gpu in gpus if gpu != _MANAGED]
    if not gpus or mode is _CPU:
        return 0 if mode is _GPU else None
    if min(gpus) != max(gpus):
        raise InputError(f"The inputs are on the GPUs {sorted(set(gpus))}: put them on one.")
    return gpus[0]


def backend_for(device: DeviceIndex) -> Backend:
    """A `DeviceError` if there is no such device. The first call for a GPU takes a second."""
    return CpuBackend(host()) if device is None else cuda.CudaBackend(gpu_number(device))


def device_array(source: Any) -> DeviceArray | None:
    if (found := locate(source)) is None:
        return None
    return (ManagedArray if found.is_managed else CupyArray).of(source, gpu_number(found.gpu))


def claim(source: Any) -> list[int]:
    if (found := locate(source)) is None:
        return []
    hand_over(source, found.gpu)
    return [_MANAGED if found.is_managed else found.gpu]


def readable_on(device: DeviceIndex, data: Data) -> Data:
    """`data` in the form that a run on this device reads: dense, and on the host if it must be."""
    return made_dense(on_host(data) if device is None or isinstance(data, ManagedArray) else data)
