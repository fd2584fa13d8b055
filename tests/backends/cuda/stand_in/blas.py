"""The functions of cuBLAS that the back end calls, as `cublas_api.h` declares them."""

import ctypes
import types
from ctypes import CFUNCTYPE, POINTER, c_int, c_longlong, c_size_t, c_void_p

import numpy as np

INVALID_VALUE, NOT_SUPPORTED = 7, 15
DTYPES = {0: np.float32, 1: np.float64, 2: np.float16}
#: The compute type, and the types of A, B and C, that the documentation's table allows.
COMBINATIONS = {(68, 2, 2, 2), (68, 2, 2, 0), (68, 0, 0, 0), (77, 0, 0, 0), (70, 1, 1, 1)}


def library(device):
    handles = {}

    @CFUNCTYPE(c_int, POINTER(c_void_p))
    def create(handle):
        handle[0] = len(handles) + 1
        handles[handle[0]] = types.SimpleNamespace(stream=0, workspace=None)
        return 0

    @CFUNCTYPE(c_int, c_void_p, c_void_p)
    def set_stream(handle, stream):
        handles[handle].stream, handles[handle].workspace = stream, None
        return 0

    @CFUNCTYPE(c_int, c_void_p, c_int)
    def set_math_mode(handle, mode):
        return 0 if mode in (0, 16) else INVALID_VALUE

    @CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)
    def set_workspace(handle, address, nbytes):
        handles[handle].workspace = address, nbytes
        return INVALID_VALUE if address % 256 else 0

    matrix = (c_void_p, c_int, c_int, c_longlong)

    @CFUNCTYPE(
        c_int, c_void_p, *[c_int] * 5, c_void_p, *matrix * 2, c_void_p, *matrix, *[c_int] * 3
    )
    def gemm(handle, transa, transb, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        if (compute, a[1], b[1], c[1]) not in COMBINATIONS:
            return NOT_SUPPORTED
        number = ctypes.c_double if compute == 70 else ctypes.c_float
        alpha, beta = (number.from_address(x).value for x in (alpha, beta))
        try:
            device.memory.check(*handles[handle].workspace)
            left = stack(device, *a, count, m, k, transa)
            right = stack(device, *b, count, k, n, transb)
            result = stack(device, *c, count, m, n, False)
        except (AssertionError, TypeError):
            return INVALID_VALUE

        def run():
            total = alpha * (rounded(left, compute) @ rounded(right, compute))
            result[...] = total + beta * result if beta else total

        device.counts[f"gemm {left.dtype} {compute}"] += 1
        device.enqueue(handles[handle].stream, np.errstate(all="ignore")(run))
        return 0

    return types.SimpleNamespace(
        cublasCreate_v2=create,
        cublasSetStream_v2=set_stream,
        cublasSetMathMode=set_math_mode,
        cublasSetWorkspace_v2=set_workspace,
        cublasGemmStridedBatchedEx=gemm,
    )


def stack(device, address, code, leading, stride, count, rows, columns, is_transposed):
    """Matrices that are stored by columns."""
    height, width = (columns, rows) if is_transposed else (rows, columns)
    assert leading >= max(1, height) and stride >= 0 and min(count, rows, columns) > 0
    dtype = np.dtype(DTYPES[code])
    strides = [stride * dtype.itemsize, dtype.itemsize, leading * dtype.itemsize]
    span = ((count - 1) * stride + (width - 1) * leading + height) * dtype.itemsize
    found = np.ndarray(
        (count, height, width), dtype, device.memory.check(address, span), 0, strides
    )
    return found.mT if is_transposed else found


def rounded(x, compute):
    if compute == 77:
        return ((x.copy().view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return x.astype(np.float64 if compute == 70 else np.float32)
