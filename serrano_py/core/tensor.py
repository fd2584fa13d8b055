"""Labelled arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from serrano_py.core.device_arrays import REFUSALS, Data, DeviceArray, exported, on_host, unreadable
from serrano_py.core.dtypes import SUPPORTED, Array, DType, as_dtype
from serrano_py.core.engine import engine
from serrano_py.core.errors import InputError


class Tensor(NDArrayOperatorsMixin):
    """An array with a label. It shares the memory of what it wraps; arithmetic gives arrays.

    It may wrap an array on a GPU. Then whatever gives NumPy arrays makes a copy on the host.
    """

    __slots__ = ("_array", "label")

    def __init__(self, data: Any, label: str | None = None) -> None:
        self._array = as_data(data)
        self.label: str | None = data.label if label is None and isinstance(data, Tensor) else label

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    def numpy(self) -> Array:
        """The wrapped array itself, or a copy of one that is on a GPU."""
        return as_array(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and isinstance(self._array, DeviceArray):
            raise InputError("A tensor on a GPU cannot become a NumPy array without a copy.")
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def unwrap(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(v.numpy() if isinstance(v, Tensor) else v for v in values)

        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(y, Tensor) and isinstance(y._array, DeviceArray) for y in written):
            raise InputError("NumPy cannot write to a tensor on a GPU: use cupy.from_dlpack on it.")
        if "out" in options:
            options["out"] = unwrap(options["out"])
        return getattr(ufunc, method)(*unwrap(inputs), **options)

    def __dlpack__(self, **options: Any) -> Any:
        return exported(self._array).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = exported(self._array).__dlpack_device__()
        return device

    def __getitem__(self, index: Any) -> Any:
        return self.numpy()[index]

    def __len__(self) -> int:
        return len(exported(self._array))

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy().item())

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __repr__(self) -> str:
        label = "" if self.label is None else f", label={self.label!r}"
        return f"Tensor({exported(self._array)!r}{label})"


def result_tensor(array: Data, label: str | None = None) -> Tensor:
    """A tensor of an array that we have made ourselves, and so need not check."""
    tensor = object.__new__(Tensor)
    tensor._array, tensor.label = array, label
    return tensor


def as_array(data: Any) -> Array:
    """`data` as a NumPy array, without a copy unless it is a list or on a GPU."""
    return on_host(as_data(data))


def as_data(data: Any) -> Data:
    """`data` with a supported dtype, and where it is."""
    if isinstance(data, Tensor):
        return data._array
    if type(data) is not np.ndarray:
        if isinstance(data, DeviceArray):
            return data
        if (
            hasattr(data, "__dlpack_device__")
            and (found := engine().device_array(data)) is not None
        ):
            return found
        foreign = hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)
        try:
            plain = np.from_dlpack(data) if foreign else np.asarray(data)
        except REFUSALS as error:
            raise unreadable(data, error) from None
        if _hides_elements(data, plain.ndim):
            raise InputError(
                "a masked array would be read through its mask: pass array.filled(value) or"
                " array.compressed(), or pass array.mask as a tensor of its own."
            )
        data = plain
    if data.dtype not in SUPPORTED:
        as_dtype(data.dtype)
    array: Array = data
    return array


def _hides_elements(data: Any, rank: int) -> bool:
    """Whether `data`, or a row in its nested lists, is a masked array with an element masked."""
    if isinstance(data, list | tuple):
        return rank > 1 and any(_hides_elements(row, rank - 1) for row in data)
    return isinstance(data, np.ndarray) and type(data) is not np.ndarray and np.ma.is_masked(data)


def claim(values: Iterable[Any]) -> list[int]:
    """Hand over those of `values` that are on a GPU, and list their GPUs."""
    gpus = []
    for value in values:
        data = value._array if isinstance(value, Tensor) else value
        if type(data) is not np.ndarray and hasattr(source := exported(data), "__dlpack_device__"):
            gpus += engine().claim(source)
    return gpus
