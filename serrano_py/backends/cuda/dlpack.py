"""Asking an array of any library where it is, and ordering its pending work before ours."""

from __future__ import annotations

import contextlib
from typing import Any

from serrano_py.backends.cuda.gpus import explain, gpu_number, has_started
from serrano_py.core.residents import REFUSALS, unreadable

_CUDA = 2  # DLPack's number for this kind of memory
_DEFAULT_STREAM = 1


def gpu_of(value: Any) -> int | None:
    """The number of the GPU that `value` is on. If it will not say, NumPy may yet read it."""
    try:
        kind, number = value.__dlpack_device__()
    except REFUSALS as error:
        explain(error)  # CuPy asks CUDA, which fails after a fork
        return None
    return int(number) if kind == _CUDA else None


def hand_over(source: Any, gpu: int) -> None:
    """Have the work that is pending on an array on this GPU come before any run from now on.

    Runs wait for a GPU's default stream, and DLPack makes that wait for the owner's current stream.
    Which stream that is depends on the thread, so this is called on the caller's.
    """
    # It depends on the current device too. Starting CuPy to choose that would stall an event loop
    # for a second, and GPU 0 is current unless the program has chosen another.
    with gpu_number(gpu).active() if gpu or has_started() else contextlib.nullcontext():
        try:
            source.__dlpack__(stream=_DEFAULT_STREAM)
        except REFUSALS as error:
            explain(error)
            raise unreadable(source, error) from None
