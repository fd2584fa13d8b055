"""Labelled arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from serrano_py.core.dtypes import SUPPORTED, Array, DType, as_dtype
from serrano_py.core.errors import InputError


class Tensor(NDArrayOperatorsMixin):
    """An array with a label. It shares the memory of what it wraps; arithmetic gives arrays."""

    __slots__ = ("_array", "label")

    def __init__(self, data: Any, label: str | None = None) -> None:
        self._array = as_array(data)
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
        """The wrapped array itself."""
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def unwrap(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(v._array if isinstance(v, Tensor) else v for v in values)

        if "out" in options:
            options["out"] = unwrap(options["out"])
        return getattr(ufunc, method)(*unwrap(inputs), **options)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]

    def __len__(self) -> int:
        return len(self._array)

    def __bool__(self) -> bool:
        return bool(self._array)

    def __int__(self) -> int:
        return int(self._array.item())

    def __float__(self) -> float:
        return float(self._array.item())

    def __repr__(self) -> str:
        label = "" if self.label is None else f", label={self.label!r}"
        return f"Tensor({self._array!r}{label})"


def as_array(data: Any) -> Array:
    """`data` as a NumPy array of a supported dtype, without a copy unless it is a list."""
    if isinstance(data, Tensor):
        return data._array
    if type(data) is not np.ndarray:
        foreign = hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)
        try:
            data = np.from_dlpack(data) if foreign else np.asarray(data)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"cannot read a {type(data).__name__} as an array: {error}") from None
    if data.dtype not in SUPPORTED:
        as_dtype(data.dtype)
    array: Array = data
    return array
