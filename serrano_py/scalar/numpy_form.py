"""Formulas evaluated by NumPy: what generated kernels are held to."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from serrano_py.core.dtypes import FLOAT64, Array, DType, is_float, is_integer
from serrano_py.core.errors import InputError
from serrano_py.scalar.expression import FUNCTIONS, ROUNDINGS, Scalar, ordered

LARGEST_INDEX = 2**63 - 1
ZERO_DIVISOR = "an integer was divided by zero."


def evaluate(
    roots: Sequence[Scalar], arrays: Sequence[Array], shape: tuple[int, ...]
) -> list[Array]:
    """The value of each root at every element of `shape`."""
    order = ordered(roots)
    uses = Counter([*roots, *(arg for part in order for arg in part.args)])
    values: dict[Scalar, Any] = {}
    for part in order:
        args = [values[arg] for arg in part.args]
        match part.primitive:
            case "argument":
                value = arrays[part.detail]
            case "constant":
                value = part.detail
            case "position":
                value = np.arange(shape[-1])
            case "cast":
                value = cast(args[0], part.dtype)
            case "row_sum" | "row_mean" | "row_max":
                row = np.broadcast_to(args[0], (*args[0].shape[:-1], shape[-1]))
                value = _FORMS[part.primitive](row)
            case primitive:
                value = _FORMS[primitive](*args)
        values[part] = np.asarray(value).astype(part.dtype, copy=False)
        for arg in part.args:
            uses[arg] -= 1
            if not uses[arg]:
                del values[arg]
    return [np.broadcast_to(values[root], shape) for root in roots]


def cast(x: Array, dtype: DType) -> Array:
    """`x.astype(dtype)`, but defined everywhere: floats saturate in integers, and NaN gives 0."""
    if not (is_float(x.dtype) and dtype.kind in "iu"):
        return x.astype(dtype)
    limits, wide = np.iinfo(dtype), x.astype(FLOAT64)
    inside = np.where((wide > limits.min) & (wide < limits.max), wide, 0).astype(dtype)
    ends = np.array([limits.max, limits.min], dtype)
    return np.select([wide >= limits.max, wide <= limits.min], list(ends), inside)


def as_index(x: Array) -> Array:
    """As int64. A huge unsigned index stays out of range, and does not turn into a negative one."""
    return (np.minimum(x, np.uint64(LARGEST_INDEX)) if x.dtype == np.uint64 else x).astype(np.int64)


def checked_index(index: Array, length: Any) -> Array:
    outside = (index < -length) | (index >= length)
    if outside.any():
        index, length = (
            np.broadcast_to(each, outside.shape)[outside][0] for each in (index, length)
        )
        raise InputError(out_of_range(int(index), int(length)))
    return np.where(index < 0, index + length, index)


def out_of_range(index: int, length: int) -> str:
    return f"the index {index} is out of range for an axis of length {length}."


def no_class(noun: str, value: int, count: int) -> str:
    return f"the {noun} {value} is not from 0 to {count - 1}."


def lowest(dtype: DType) -> Any:
    """The maximum of no values."""
    return -np.inf if is_float(dtype) else np.iinfo(dtype).min if is_integer(dtype) else False


def highest(dtype: DType) -> Any:
    """The minimum of no values."""
    return np.inf if is_float(dtype) else np.iinfo(dtype).max if is_integer(dtype) else True


def _remainder(a: Array, b: Array) -> Any:
    if not is_float(a.dtype) and a.size and not b.all():
        raise InputError(ZERO_DIVISOR)
    return np.fmod(a, b)


def _divide(a: Array, b: Array) -> Any:
    return a / b if is_float(a.dtype) else (a - _remainder(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    if is_float(a.dtype):
        # A full exponent keeps NumPy from taking x ** 0.5 for sqrt, which differs at -0 and -inf.
        return np.power(a, np.array(np.broadcast_arrays(a, b)[1], ndmin=1)).reshape(
            np.broadcast_shapes(a.shape, b.shape)
        )
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _row_sum(x: Array) -> Any:
    return x.sum(-1, FLOAT64 if is_float(x.dtype) else x.dtype, keepdims=True)


_erf = np.vectorize(math.erf, otypes=[np.float64])

_FORMS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name.removeprefix("fast_"), _erf) for name in FUNCTIONS | ROUNDINGS},
    **{
        name: getattr(np, name)
        for name in ("negative", "abs", "add", "subtract", "multiply", "maximum", "minimum")
    },
    **{name: getattr(np, name) for name in ("less", "less_equal", "equal", "signbit", "where")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "divide": _divide,
    "remainder": _remainder,
    "power": _power,
    "checked_index": checked_index,
    "row_sum": _row_sum,
    "row_mean": lambda x: _row_sum(x) / x.shape[-1],
    "row_max": lambda x: x.max(-1, keepdims=True, initial=lowest(x.dtype)),
    "guided": lambda value, *_: value,
}
