"""cuBLAS, called directly: CuPy's own calls refuse to be captured in a graph."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Sequence
from ctypes import POINTER, byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from serrano_py.backends.cuda.gpus import Gpu
from serrano_py.core.dtypes import FLOAT16, FLOAT32, FLOAT64
from serrano_py.core.errors import DeviceError

#: The workspace that cuBLAS asks for on the newest devices. Without one from us it would allocate
#: during the capture of a CUDA graph.
WORKSPACE = 32 << 20
#: `cudaDataType`.
TYPE_CODES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2}

_ANY_ALGO = -1  # `CUBLAS_GEMM_DEFAULT`
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_ALLOC_FAILED = 3
_LARGEST = 2**31 - 1

_MATRIX = [c_void_p, c_int, c_int, c_int64]  # address, type, leading dimension, batch stride
SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmStridedBatchedEx": [
        c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, *[c_int] * 3,
    ],
}  # fmt: skip


class ComputeType(enum.IntEnum):
    """`cublasComputeType_t`."""

    FLOAT32 = 68
    FLOAT64 = 70
    #: Rounds the factors to 11 bits, and sums in float32.
    TENSOR_FLOAT32 = 77


class Matrices(NamedTuple):
    """A strided batch of matrices, `stride` elements apart. `pitch` is the leading dimension."""

    address: int
    type_code: int
    pitch: int
    stride: int
    transposed: int


class Blas:
    """A handle for one stream. It is never destroyed, which would wait for the whole device."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        library, self._handle = gpu.toolkit.library("cublas"), c_void_p()
        self._functions = {name: getattr(library, name) for name in SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = SIGNATURES[name]
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetStream_v2", self._handle, stream)
        self._call("cublasSetMathMode", self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def work_in(self, address: int) -> None:
        self._call("cublasSetWorkspace_v2", self._handle, address, WORKSPACE)

    def multiply(
        self, a: Matrices, b: Matrices, c: Matrices, sizes: Sequence[int], compute_type: int
    ) -> None:
        """c = a @ b, for `sizes` of matrices, rows, columns and depth."""
        if max(*sizes, a.pitch, b.pitch, c.pitch) > _LARGEST:
            raise DeviceError("cuBLAS cannot multiply matrices with an axis of 2**31 or more.")
        count, rows, columns, depth = sizes
        number = ctypes.c_double if compute_type == ComputeType.FLOAT64 else ctypes.c_float
        one, zero = number(1), number(0)
        # cuBLAS is column-major, so it sees every matrix transposed, and c.T is b.T @ a.T.
        self._call(
            "cublasGemmStridedBatchedEx", self._handle, b.transposed, a.transposed, columns, rows,
            depth, byref(one), *b[:4], *a[:4], byref(zero), *c[:4], count, compute_type, _ANY_ALGO,
        )  # fmt: skip

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            reason = "The GPU is out of memory" if status == _ALLOC_FAILED else "cuBLAS failed"
            raise DeviceError(f"{reason}: {name} gave the status {status}.")
