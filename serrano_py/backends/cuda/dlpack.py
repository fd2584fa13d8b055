"""Asking an array of any library where it is, and ordering its pending work before ours."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, NamedTuple

from serrano_py.backends.cuda.gpus import explain, gpu_number
from serrano_py.core.device_arrays import REFUSALS, unreadable

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's numbers for these kinds of memory
_DEFAULT_STREAM = 1


class CudaLocation(NamedTuple):
    gpu: int
    #: Whether the host can address the memory too.
    is_managed: bool


def locate(value: Any) -> CudaLocation | None:
    """None if no GPU writes to `value`, or if it will not say: NumPy may yet read it."""
    try:
        kind, number = value.__dlpack_device__()
    except REFUSALS as error:
        explain(error)  # CuPy asks CUDA, which fails after a fork
        return None
    if kind not in (_CUDA, _CUDA_MANAGED):
        return None
    return CudaLocation(int(number), kind == _CUDA_MANAGED)


def hand_over(source: Any, gpu: int) -> None:
    """Have the work that is pending on an array on this GPU come before any run from now on.

    Runs wait for a GPU's default stream, and DLPack makes that wait for the owner's current stream.
    Which stream that is depends on the thread, so this is called on the caller's. It depends on
    the current device too.
    """
    if gpu == 0 and "cupy" not in sys.modules:
        # Importing CuPy to set the device would stall an event loop for a second. GPU 0 is current
        # unless the program has chosen another, and then PyTorch refuses.
        with contextlib.suppress(*REFUSALS):
            source.__dlpack__(stream=_DEFAULT_STREAM)
            return
    with gpu_number(gpu).active():
        try:
            source.__dlpack__(stream=_DEFAULT_STREAM)
        except REFUSALS as error:
            explain(error)
            raise unreadable(source, error) from None
