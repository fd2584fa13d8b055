"""Tensors that are in a GPU's memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from serrano_py.core.dtypes import Array, DType, dense
from serrano_py.core.errors import InputError

#: What libraries raise when they will not hand an array over.
REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


class DeviceArray:
    """A back end's handle on `source`, the array that the caller gave or will get.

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

    def item(self) -> Any:
        return self.numpy().item()

    def copy(self) -> DeviceArray:
        raise NotImplementedError

    def dense(self) -> DeviceArray:
        """Itself if its elements lie in order, and else a copy."""
        raise NotImplementedError

    def beside(self, array: Array) -> DeviceArray:
        """A copy of `array` on the same GPU."""
        raise NotImplementedError

    def fill(self, values: Data) -> None:
        raise NotImplementedError

    def viewed(self, look: Callable[[Any], Any]) -> DeviceArray:
        raise NotImplementedError

    def footprint(self) -> Array:
        """An array at the same addresses, to ask NumPy about overlaps. Reading it would crash."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.numpy(),)


Data: TypeAlias = Array | DeviceArray


def unreadable(value: Any, error: Exception) -> InputError:
    return InputError(f"cannot read a {type(value).__name__} as an array: {error}")


def on_host(data: Data) -> Array:
    """`data` itself, or a copy of what is on a GPU."""
    return data.numpy() if isinstance(data, DeviceArray) else data


def made_dense(data: Data) -> Data:
    """`data` as kernels read it, on the device where it is."""
    return data.dense() if isinstance(data, DeviceArray) else dense(data)


def gpu_of(data: Data) -> int | None:
    return data.gpu if isinstance(data, DeviceArray) else None


def viewed(data: Data, look: Callable[[Any], Any]) -> Data:
    """The view that `look` takes, by slices and transposes as NumPy spells them."""
    return data.viewed(look) if isinstance(data, DeviceArray) else look(data)


def fill(target: Data, values: Data) -> None:
    """Copy `values`, wherever the two are."""
    if isinstance(target, DeviceArray):
        target.fill(values)
    else:
        target[...] = on_host(values)


def exported(data: Data) -> Any:
    """`data` as a caller sees it."""
    return data.source if isinstance(data, DeviceArray) else data
