"""Tensors that are in a GPU's memory."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from serrano_py.core.dtypes import Array, DType
from serrano_py.core.errors import InputError

_CUDA = 2  # DLPack's number for this kind of memory
_DEFAULT_STREAM = 1


class Resident:
    """A back end's hold on `source`, the array that the caller gave or will get.

    The methods that move data sleep until it has moved, so they are not for an event loop.
    """

    source: Any
    #: The number of the GPU, and the address there of the first element.
    gpu: int
    address: int
    shape: tuple[int, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def numpy(self) -> Array:
        """A copy in the host's memory."""
        raise NotImplementedError

    def copy(self) -> Resident:
        raise NotImplementedError

    def dense(self) -> Resident:
        """Itself if its elements lie in order, and else a copy."""
        raise NotImplementedError

    def beside(self, array: Array) -> Resident:
        """A copy of `array` on the same GPU."""
        raise NotImplementedError

    def fill(self, values: Data) -> None:
        raise NotImplementedError

    def footprint(self) -> Array:
        """An array at the same addresses, to ask NumPy about overlaps. Reading it would crash."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.numpy(),)


Data: TypeAlias = Array | Resident


def gpu_of(value: Any) -> int | None:
    """The number of the GPU that `value` is on, if it is an array on one."""
    if not hasattr(value, "__dlpack_device__"):
        return None
    kind, number = value.__dlpack_device__()
    return int(number) if kind == _CUDA else None


def hand_over(source: Any) -> None:
    """Have the work that is pending on an array on a GPU come before any run from now on.

    Runs wait for a GPU's default stream, and DLPack makes that wait for the owner's current stream.
    Which stream that is depends on the thread, so this is called on the caller's.
    """
    try:
        source.__dlpack__(stream=_DEFAULT_STREAM)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise unreadable(source, error) from None


def unreadable(value: Any, error: Exception) -> InputError:
    return InputError(f"cannot read a {type(value).__name__} as an array: {error}")


def exported(data: Data) -> Any:
    """`data` as a caller sees it."""
    return data.source if isinstance(data, Resident) else data
