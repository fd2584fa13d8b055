"""Polynomials, and the fields of a float, for float32 and float64 alike."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from serrano_py.codegen.values import Operand, Value
from serrano_py.core.dtypes import DType


def polynomial(x: Value, ascending: Sequence[float]) -> Value:
    total = x.fma(ascending[-1], ascending[-2])
    for coefficient in ascending[-3::-1]:
        total = total.fma(x, coefficient)
    return total


def bits_of(x: Value) -> Value:
    return x.bits_as(np.dtype(f"i{x.dtype.itemsize}"))


def pattern(number: float, dtype: DType) -> int:
    """The bits of a constant."""
    return int(dtype.type(number).view(f"i{dtype.itemsize}"))


def bias(dtype: DType) -> int:
    return int(np.finfo(dtype).maxexp) - 1


def rounder(dtype: DType) -> float:
    """Adding this leaves a float's nearest integer, plus the exponent's bias, in its low bits."""
    return 1.5 * 2.0 ** int(np.finfo(dtype).nmant) + bias(dtype)


def power_of_two(biased: Value) -> Value:
    """The float whose exponent field is the low bits of this integer."""
    dtype = np.dtype(f"f{biased.dtype.itemsize}")
    return (biased << int(np.finfo(dtype).nmant)).bits_as(dtype)


def exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum, and what the rounding lost (Dekker's Fast2Sum)."""
    total = larger + smaller
    return total, (larger - total) + smaller


def exact_product(a: Value, b: Operand) -> tuple[Value, Value]:
    """The rounded product, and what the rounding lost. The target must have a fused `fma`."""
    product = a * b
    return product, a.intrinsic("fma", b, -product)


def copysign(size: Value, sign: Value) -> Value:
    return size.intrinsic("copysign", sign)
