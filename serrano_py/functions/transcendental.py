"""Exponentials, logarithms, trigonometry and the error function."""

from serrano_py.core.annotations import T, TensorLike
from serrano_py.operators import transcendental


def exp(x: TensorLike[T]) -> T:
    """e ** x."""
    return transcendental.ExpOperator()(x)


def expm1(x: TensorLike[T]) -> T:
    """e ** x - 1, accurate near 0."""
    return transcendental.Expm1Operator()(x)


def log(x: TensorLike[T]) -> T:
    """The natural logarithm."""
    return transcendental.LogOperator()(x)


def log1p(x: TensorLike[T]) -> T:
    """ln(1 + x), accurate near 0."""
    return transcendental.Log1pOperator()(x)


def sin(x: TensorLike[T]) -> T:
    """The sine."""
    return transcendental.SinOperator()(x)


def cos(x: TensorLike[T]) -> T:
    """The cosine."""
    return transcendental.CosOperator()(x)


def tan(x: TensorLike[T]) -> T:
    """The tangent."""
    return transcendental.TanOperator()(x)


def asin(x: TensorLike[T]) -> T:
    """The inverse sine."""
    return transcendental.AsinOperator()(x)


def acos(x: TensorLike[T]) -> T:
    """The inverse cosine."""
    return transcendental.AcosOperator()(x)


def atan(x: TensorLike[T]) -> T:
    """The inverse tangent."""
    return transcendental.AtanOperator()(x)


def sinh(x: TensorLike[T]) -> T:
    """The hyperbolic sine."""
    return transcendental.SinhOperator()(x)


def cosh(x: TensorLike[T]) -> T:
    """The hyperbolic cosine."""
    return transcendental.CoshOperator()(x)


def tanh(x: TensorLike[T]) -> T:
    """The hyperbolic tangent."""
    return transcendental.TanhOperator()(x)


def asinh(x: TensorLike[T]) -> T:
    """The inverse hyperbolic sine."""
    return transcendental.AsinhOperator()(x)


def acosh(x: TensorLike[T]) -> T:
    """The inverse hyperbolic cosine."""
    return transcendental.AcoshOperator()(x)


def atanh(x: TensorLike[T]) -> T:
    """The inverse hyperbolic tangent."""
    return transcendental.AtanhOperator()(x)


def erf(x: TensorLike[T]) -> T:
    """The error function."""
    return transcendental.ErfOperator()(x)


def log2(x: TensorLike[T]) -> T:
    """The logarithm to base 2."""
    return transcendental.Log2Operator()(x)


def log10(x: TensorLike[T]) -> T:
    """The logarithm to base 10."""
    return transcendental.Log10Operator()(x)


def erf_inv(x: TensorLike[T]) -> T:
    """The inverse of the error function: infinite at -1 and 1, and NaN beyond."""
    return transcendental.ErfInvOperator()(x)
