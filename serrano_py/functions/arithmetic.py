"""Arithmetic, rounding and extremes."""

from numpy.typing import DTypeLike

from serrano_py.core.annotations import T, TensorLike
from serrano_py.operators import arithmetic


def add(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a + b."""
    return arithmetic.AddOperator()(a, b)


def subtract(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a - b."""
    return arithmetic.SubtractOperator()(a, b)


def multiply(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a * b."""
    return arithmetic.MultiplyOperator()(a, b)


def divide(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a / b. Integers truncate toward zero, and an integer zero divisor is an `InputError`."""
    return arithmetic.DivideOperator()(a, b)


def pow(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a ** b. A negative base needs a whole exponent, and integers a nonnegative one."""
    return arithmetic.PowOperator()(a, b)


def max(a: TensorLike[T], b: TensorLike[T]) -> T:
    """The larger of a and b, or NaN if either is. A tie gives each half the gradient."""
    return arithmetic.MaxOperator()(a, b)


def min(a: TensorLike[T], b: TensorLike[T]) -> T:
    """The smaller of a and b, or NaN if either is. A tie gives each half the gradient."""
    return arithmetic.MinOperator()(a, b)


def square_difference(a: TensorLike[T], b: TensorLike[T]) -> T:
    """(a - b) ** 2."""
    return arithmetic.SquareDifferenceOperator()(a, b)


def negative(x: TensorLike[T]) -> T:
    """-x."""
    return arithmetic.NegativeOperator()(x)


def abs(x: TensorLike[T]) -> T:
    """|x|, with a gradient of 0 at 0."""
    return arithmetic.AbsOperator()(x)


def square(x: TensorLike[T]) -> T:
    """x ** 2."""
    return arithmetic.SquareOperator()(x)


def reciprocal(x: TensorLike[T]) -> T:
    """1 / x."""
    return arithmetic.ReciprocalOperator()(x)


def sqrt(x: TensorLike[T]) -> T:
    """The square root."""
    return arithmetic.SqrtOperator()(x)


def rsqrt(x: TensorLike[T]) -> T:
    """1 / sqrt(x)."""
    return arithmetic.RsqrtOperator()(x)


def floor(x: TensorLike[T]) -> T:
    """The largest whole number that is at most x."""
    return arithmetic.FloorOperator()(x)


def ceil(x: TensorLike[T]) -> T:
    """The smallest whole number that is at least x."""
    return arithmetic.CeilOperator()(x)


def round(x: TensorLike[T]) -> T:
    """The nearest whole number; ties go to the even one."""
    return arithmetic.RoundOperator()(x)


def degrees(x: TensorLike[T]) -> T:
    """Radians as degrees."""
    return arithmetic.DegreesOperator()(x)


def radians(x: TensorLike[T]) -> T:
    """Degrees as radians."""
    return arithmetic.RadiansOperator()(x)


def add_constant(x: TensorLike[T], constant: float) -> T:
    """x + constant."""
    return arithmetic.AddConstantOperator(constant)(x)


def subtract_constant(x: TensorLike[T], constant: float) -> T:
    """x - constant."""
    return arithmetic.SubtractConstantOperator(constant)(x)


def constant_subtract(x: TensorLike[T], constant: float) -> T:
    """constant - x."""
    return arithmetic.ConstantSubtractOperator(constant)(x)


def scale(x: TensorLike[T], constant: float) -> T:
    """constant * x."""
    return arithmetic.ScaleOperator(constant)(x)


def max_constant(x: TensorLike[T], constant: float) -> T:
    """The larger of x and the constant. A tie gives x half the gradient."""
    return arithmetic.MaxConstantOperator(constant)(x)


def min_constant(x: TensorLike[T], constant: float) -> T:
    """The smaller of x and the constant. A tie gives x half the gradient."""
    return arithmetic.MinConstantOperator(constant)(x)


def sign(x: TensorLike[T]) -> T:
    """-1, 0 or 1 by the sign of x, and NaN for NaN."""
    return arithmetic.SignOperator()(x)


def mod(a: TensorLike[T], b: TensorLike[T], floored: bool = False) -> T:
    """The remainder of a / b, with the sign of a, or with that of b if `floored`."""
    return arithmetic.ModOperator(floored)(a, b)


def safe_divide(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a / b where that is finite; elsewhere 0, with a gradient of 0."""
    return arithmetic.SafeDivideOperator()(a, b)


def safe_reciprocal(x: TensorLike[T]) -> T:
    """1 / x where that is finite; elsewhere 0, with a gradient of 0."""
    return arithmetic.SafeReciprocalOperator()(x)


def clamp(x: TensorLike[T], min: float | None = None, max: float | None = None) -> T:
    """x limited to [min, max]. NaN survives, and the gradient is 0 at both edges and outside."""
    return arithmetic.ClampOperator(min, max)(x)


def cast(x: TensorLike[T], to: DTypeLike) -> T:
    """x as the dtype `to`. Floats truncate toward zero and saturate in integers; NaN gives 0."""
    return arithmetic.CastOperator(to)(x)
