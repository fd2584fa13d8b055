"""Arithmetic, rounding and extremes."""

from typing import Any

from serrano_py.operators import arithmetic


def add(a: Any, b: Any) -> Any:
    """a + b."""
    return arithmetic.AddOperator()(a, b)


def subtract(a: Any, b: Any) -> Any:
    """a - b."""
    return arithmetic.SubtractOperator()(a, b)


def multiply(a: Any, b: Any) -> Any:
    """a * b."""
    return arithmetic.MultiplyOperator()(a, b)


def divide(a: Any, b: Any) -> Any:
    """a / b. Integers truncate toward zero, and an integer zero divisor is an `InputError`."""
    return arithmetic.DivideOperator()(a, b)


def pow(a: Any, b: Any) -> Any:
    """a ** b. A negative base needs a whole exponent."""
    return arithmetic.PowOperator()(a, b)


def max(a: Any, b: Any) -> Any:
    """The larger of a and b, or NaN if either is. A tie gives each half the gradient."""
    return arithmetic.MaxOperator()(a, b)


def min(a: Any, b: Any) -> Any:
    """The smaller of a and b, or NaN if either is. A tie gives each half the gradient."""
    return arithmetic.MinOperator()(a, b)


def square_difference(a: Any, b: Any) -> Any:
    """(a - b) ** 2."""
    return arithmetic.SquareDifferenceOperator()(a, b)


def negative(x: Any) -> Any:
    """-x."""
    return arithmetic.NegativeOperator()(x)


def abs(x: Any) -> Any:
    """|x|, with a gradient of 0 at 0."""
    return arithmetic.AbsOperator()(x)


def square(x: Any) -> Any:
    """x ** 2."""
    return arithmetic.SquareOperator()(x)


def reciprocal(x: Any) -> Any:
    """1 / x."""
    return arithmetic.ReciprocalOperator()(x)


def sqrt(x: Any) -> Any:
    """The square root."""
    return arithmetic.SqrtOperator()(x)


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return arithmetic.RsqrtOperator()(x)


def floor(x: Any) -> Any:
    """The largest whole number that is at most x."""
    return arithmetic.FloorOperator()(x)


def ceil(x: Any) -> Any:
    """The smallest whole number that is at least x."""
    return arithmetic.CeilOperator()(x)


def round(x: Any) -> Any:
    """The nearest whole number; ties go to the even one."""
    return arithmetic.RoundOperator()(x)


def degrees(x: Any) -> Any:
    """Radians as degrees."""
    return arithmetic.DegreesOperator()(x)


def radians(x: Any) -> Any:
    """Degrees as radians."""
    return arithmetic.RadiansOperator()(x)


def add_constant(x: Any, constant: float) -> Any:
    """x + constant."""
    return arithmetic.AddConstantOperator(constant)(x)


def subtract_constant(x: Any, constant: float) -> Any:
    """x - constant."""
    return arithmetic.SubtractConstantOperator(constant)(x)


def constant_subtract(x: Any, constant: float) -> Any:
    """constant - x."""
    return arithmetic.ConstantSubtractOperator(constant)(x)


def scale(x: Any, constant: float) -> Any:
    """constant * x."""
    return arithmetic.ScaleOperator(constant)(x)


def max_constant(x: Any, constant: float) -> Any:
    """The larger of x and the constant. A tie gives x half the gradient."""
    return arithmetic.MaxConstantOperator(constant)(x)


def min_constant(x: Any, constant: float) -> Any:
    """The smaller of x and the constant. A tie gives x half the gradient."""
    return arithmetic.MinConstantOperator(constant)(x)


def sign(x: Any) -> Any:
    """-1, 0 or 1 by the sign of x, and NaN for NaN."""
    return arithmetic.SignOperator()(x)


def mod(a: Any, b: Any, floored: bool = False) -> Any:
    """The remainder of a / b, with the sign of a, or with that of b if `floored`."""
    return arithmetic.ModOperator(floored)(a, b)


def safe_divide(a: Any, b: Any) -> Any:
    """a / b where that is finite; elsewhere 0, with a gradient of 0."""
    return arithmetic.SafeDivideOperator()(a, b)


def safe_reciprocal(x: Any) -> Any:
    """1 / x where that is finite; elsewhere 0, with a gradient of 0."""
    return arithmetic.SafeReciprocalOperator()(x)


def clamp(x: Any, min: float | None = None, max: float | None = None) -> Any:
    """x limited to [min, max]. NaN survives, and the gradient is 0 at both edges and outside."""
    return arithmetic.ClampOperator(min, max)(x)


def cast(x: Any, to: Any) -> Any:
    """x as the dtype `to`. Floats truncate toward zero and saturate in integers; NaN gives 0."""
    return arithmetic.CastOperator(to)(x)
