"""Conversions to the floats of eight bits, which have rules of their own, and of bare bits."""

from __future__ import annotations

from typing import Any, Unpack

import ml_dtypes
import numpy as np

from serrano_py.core.dtypes import BOOL, FLOAT64, Array, DType, as_dtype, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.arithmetic import CastOperator
from serrano_py.scalar.expression import Scalar, cast, to_float, where

POWER_OF_TWO: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
ROUND_MODES = ("up", "down", "nearest")

_BIAS, _NAN = 127, 255  # of a power of two


def limits_of(dtype: DType) -> Any:
    """NumPy's `finfo` or `iinfo`, for the small types too."""
    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    return describe(dtype)


def bits_in(dtype: DType) -> int:
    return 8 if dtype == BOOL else int(limits_of(dtype).bits)


class SaturatingCastOperator(CastOperator):
    """x as the float `to`, with the largest finite number in place of any that is larger."""

    def formula(self, x: Scalar) -> Scalar:
        x, largest = to_float(x), float(limits_of(self.to).max)
        return cast(where(x > largest, largest, where(x < -largest, -largest, x)), self.to)


class PowerOfTwoOperator(Operator):
    """|x| rounded to a float8_e8m0fnu, which is all exponent and has no zero.

    What is out of range becomes the nearer end with `saturate`, and else NaN.
    """

    def __init__(
        self, round_mode: str = "up", saturate: bool = True, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        if round_mode not in ROUND_MODES:
            raise InputError(f"round_mode must be one of {ROUND_MODES}, not {round_mode!r}.")
        self.round_mode, self.saturate = round_mode, bool(saturate)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(x.dims, POWER_OF_TWO)]

    def forward(self, x: Array) -> list[Array]:
        magnitude = np.abs(x.astype(FLOAT64))
        inside = np.clip(magnitude, 2.0**-_BIAS, 2.0**_BIAS)
        fraction, exponent = np.frexp(inside)  # the fraction is in [0.5, 1)
        rises = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[self.round_mode]
        is_nan = np.isnan(magnitude) if self.saturate else inside != magnitude
        codes = np.where(is_nan, _NAN, exponent - 1 + rises + _BIAS)
        return [codes.astype(np.uint8).view(POWER_OF_TWO)]


class BitCastOperator(Operator):
    """The bits of x, read as the dtype `to`, which has as many."""

    def __init__(self, to: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.to = as_dtype(to)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if bits_in(x.dtype) != bits_in(self.to):
            raise InputError(
                f"cannot read the {bits_in(x.dtype)} bits of {x.dtype}"
                f" as the {bits_in(self.to)} of {self.to}."
            )
        return [TensorSpec(x.dims, self.to)]

    def forward(self, x: Array) -> list[Array]:
        # A bool that holds anything but 0 or 1 would compare unequal to True.
        return [x.view(np.uint8) != 0 if self.to == BOOL else x.view(self.to)]


class UnpackBitsOperator(Operator):
    """Bytes as the integers of four or two bits that they hold on the last axis, low bits first."""

    _narrows = True

    def __init__(self, to: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.to = as_dtype(to)
        if is_float(self.to) or bits_in(self.to) not in (2, 4):
            raise InputError(f"unpacks integers of two or four bits, not {self.to}.")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if x.dtype != np.uint8 or not x.ndim:
            raise InputError(f"takes rows of uint8, not {x}.")
        return [TensorSpec((*x.dims[:-1], x.dims[-1] * (8 // bits_in(self.to))), self.to)]

    def forward(self, x: Array) -> list[Array]:
        bits = bits_in(self.to)
        parts = np.empty((*x.shape, 8 // bits), np.uint8)
        for index in range(8 // bits):
            parts[..., index] = (x >> index * bits) & (2**bits - 1)
        # NumPy holds each such element in a byte, of which only the low bits count.
        return [parts.reshape(*x.shape[:-1], x.shape[-1] * 8 // bits).view(self.to)]


class HeldBytesOperator(Operator):
    """The byte in which NumPy holds each element of a small type. It copies nothing."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if x.dtype.itemsize != 1:
            raise InputError(f"takes elements of at most eight bits, not {x.dtype}.")
        return [TensorSpec(x.dims, np.dtype(np.uint8))]

    def forward(self, x: Array) -> list[Array]:
        return [x.view(np.uint8)]


def cast_to(dtype: DType, saturate: bool) -> CastOperator:
    """The cast to `dtype`. Floats of fewer than eight bits have no choice but to saturate."""
    is_optional = is_float(dtype) and bits_in(dtype) == 8
    return (SaturatingCastOperator if saturate and is_optional else CastOperator)(dtype)
