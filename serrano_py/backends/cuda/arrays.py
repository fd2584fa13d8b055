"""Arrays on a GPU, which CuPy holds."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import numpy as np

from serrano_py.backends.cuda.dlpack import hand_over
from serrano_py.backends.cuda.gpus import Gpu, explain
from serrano_py.core.device_arrays import REFUSALS, Data, DeviceArray, on_host, unreadable
from serrano_py.core.dtypes import Array, as_dtype, is_string, read_only
from serrano_py.core.errors import DeviceError, InputError


class CupyArray(DeviceArray):
    def __init__(self, device: Gpu, array: Any, source: Any = None) -> None:
        if array.dtype.kind == "c":
            raise InputError("an array on a GPU cannot be complex: pass its .real and .imag.")
        self._device, self._array = device, array
        self.source = array if source is None else source
        self.gpu, self.address = device.number, array.data.ptr
        self.shape, self.dtype = array.shape, as_dtype(array.dtype)

    @classmethod
    def of(cls, source: Any, device: Gpu) -> CupyArray:
        """`source` in place, whichever library it is from."""
        with device.on_default_stream():
            if isinstance(source, device.cupy.ndarray):
                return cls(device, source)
            try:
                array = device.cupy.from_dlpack(source)
            except REFUSALS as error:
                explain(error)
                raise unreadable(source, error) from None
        return cls(device, array, source)

    def numpy(self) -> Array:
        hand_over(self.source, self.gpu)
        dense = self.dense()
        self._device.synchronize()  # which sleeps, where the copy would spin
        with self._device.on_default_stream():
            array: Array = dense._array.get()
        return array

    def copy(self) -> CupyArray:
        copy = CupyArray(self._device, self._device.empty(self.shape, self.dtype))
        copy.fill(self)
        return copy

    def dense(self) -> CupyArray:
        return self if self._array.flags.c_contiguous else self.copy()

    def beside(self, array: Array) -> CupyArray:
        return CupyArray(self._device, uploaded(array, self._device))

    def fill(self, values: Data) -> None:
        if isinstance(values, CupyArray) and values.gpu == self.gpu:
            source = values._array
        else:
            source = uploaded(on_host(values), self._device)
        try:
            with self._device.on_default_stream():
                self._device.cupy.copyto(self._array, source)
        except RuntimeError as error:  # with strides CuPy compiles a kernel, from CUDA's headers
            raise DeviceError(f"CuPy could not copy an array on the GPU: {error}") from None
        self._device.synchronize()

    def viewed(self, look: Callable[[Any], Any]) -> CupyArray:
        return CupyArray(self._device, look(self._array))

    def footprint(self) -> Array:
        interface = {
            "version": 3,
            "data": (self.address or 1, True),  # CuPy gives an empty array no address
            "shape": self.shape,
            "strides": self._array.strides,
            "typestr": f"V{self.dtype.itemsize}",
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


class ManagedArray(CupyArray):
    """An array in managed memory, which counts as the host's once the GPU has finished with it."""

    def numpy(self) -> Array:
        """The memory itself, and no copy."""
        hand_over(self.source, self.gpu)
        self._device.synchronize()
        with self._device.on_default_stream():
            return np.from_dlpack(self._array)

    def beside(self, array: Array) -> Any:
        return array


class CudaConstant:
    """A constant on the device. It is held as bytes, since CuPy may lack its type."""

    def __init__(self, device: Gpu, array: Array) -> None:
        #: Strings are only here, since no kernel reads them.
        self.host_copy: Array | None = array if is_string(array.dtype) else None
        raw = bytes_of(array) if self.host_copy is None else np.empty(0, np.uint8)
        self._bytes = CupyArray(device, uploaded(raw, device, may_grow=False))
        self.address: int = self._bytes.address

    def on_host(self) -> Array:
        """Its bytes, for steps on the CPU. They come back only once."""
        if self.host_copy is None:
            self.host_copy = read_only(self._bytes.numpy())
        return self.host_copy


def uploaded(array: Array, device: Gpu, may_grow: bool = True) -> Any:
    """A new CuPy array, which any stream may read at once."""
    result, host = device.empty(array.shape, array.dtype, may_grow), bytes_of(array)
    if host.size:
        device.synchronize()
        with device.active():
            runtime = device.cuda.runtime
            runtime.memcpyAsync(
                result.data.ptr, host.ctypes.data, host.size, runtime.memcpyHostToDevice, 0
            )
        device.synchronize()
    return result


def bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
