"""Element types, and the arrays that hold them."""

import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from serrano_py.core.errors import InputError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

CACHE_LINE = 64

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
#: Strings have no kernels. NumPy keeps their characters apart from the array, so a tensor of them
#: is always an array of its own, and never a view of an arena.
STRING: DType = np.dtypes.StringDType()

_SMALL_TYPES = [
    np.dtype(kind)
    for kind in vars(ml_dtypes).values()
    if isinstance(kind, type) and issubclass(kind, np.generic)
]
_NARROW_FLOATS = {FLOAT16, *(d for d in _SMALL_TYPES if d.name.startswith(("float", "bfloat")))}
_FLOATS = {FLOAT32, FLOAT64, *_NARROW_FLOATS}
_INTEGERS = {
    *(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)),
    *(d for d in _SMALL_TYPES if d.name.startswith(("int", "uint"))),
}
SUPPORTED = frozenset({BOOL, *_FLOATS, *_INTEGERS})


def as_dtype(dtype: Any) -> DType:
    """The supported dtype, in native byte order, that `dtype` spells."""
    try:
        found: DType = np.dtype(dtype)
    except (TypeError, ValueError):
        raise InputError(f"{dtype!r} is not a dtype.") from None
    found = native(found)
    if found not in SUPPORTED:
        raise InputError(f"the dtype {found} is not supported: use floats, integers or bool.")
    return found


def as_element_type(dtype: Any) -> DType:
    """Like `as_dtype`, but it may be `STRING`, which the models in ONNX files have."""
    return STRING if isinstance(dtype, np.dtypes.StringDType) else as_dtype(dtype)


def native(dtype: DType) -> DType:
    """`dtype` in this machine's byte order. That of strings has none, and cannot be given one."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_integer(dtype: DType) -> bool:
    return dtype in _INTEGERS


def is_string(dtype: DType) -> bool:
    return dtype.kind == "T"


def dtype_name(dtype: DType) -> str:
    return "string" if is_string(dtype) else dtype.name


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in: narrow floats are only for storage."""
    return FLOAT32 if dtype in _NARROW_FLOATS else dtype


def is_small_integer(dtype: DType) -> bool:
    """Whether it has fewer than 32 bits, so that a total of a few elements can overflow it."""
    return is_integer(dtype) and dtype.itemsize < 4


def summed_in(dtype: DType) -> DType:
    """The type of a sum or a product: NumPy's for bools and small integers, and else their own."""
    if dtype == BOOL or is_small_integer(dtype):
        return UINT64 if dtype.name.startswith("uint") else INT64
    return dtype


def promoted(*operands: DType | float) -> DType:
    """NumPy's common type, to which a Python number contributes only its kind."""
    dtypes = {operand for operand in operands if isinstance(operand, np.dtype)}
    if len(dtypes) == 1 and is_float(only := next(iter(dtypes))):
        return only
    try:
        return np.result_type(*operands)
    except TypeError:
        raise InputError(f"{' and '.join(sorted(map(str, dtypes)))} have no common type.") from None


def dense(array: Array) -> Array:
    """`array` as kernels read it: C-contiguous, aligned and in native byte order."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, native(array.dtype), order="C")


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """An uninitialised array that starts on a cache line, so that no vector load spans two."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def read_only(array: Array) -> Array:
    """A view through which `array` cannot be written."""
    view = array.view()
    view.flags.writeable = False
    return view


def frozen(array: Array) -> Array:
    """A dense array equal to `array` that nobody can write to, copied unless it is one already."""
    if array.flags.writeable or not array.flags.owndata or dense(array) is not array:
        array = np.array(array, native(array.dtype), order="C")
        array.flags.writeable = False
    return array
