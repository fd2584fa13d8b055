"""Exponentials, logarithms, trigonometry and the error function."""

from typing import Any

from serrano_py.operators import transcendental


def exp(x: Any) -> Any:
    """e ** x."""
    return transcendental.ExpOperator()(x)


def expm1(x: Any) -> Any:
    """e ** x - 1, accurate near 0."""
    return transcendental.Expm1Operator()(x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return transcendental.LogOperator()(x)


def log1p(x: Any) -> Any:
    """ln(1 + x), accurate near 0."""
    return transcendental.Log1pOperator()(x)


def sin(x: Any) -> Any:
    """The sine."""
    return transcendental.SinOperator()(x)


def cos(x: Any) -> Any:
    """The cosine."""
    return transcendental.CosOperator()(x)


def tan(x: Any) -> Any:
    """The tangent."""
    return transcendental.TanOperator()(x)


def asin(x: Any) -> Any:
    """The inverse sine."""
    return transcendental.AsinOperator()(x)


def acos(x: Any) -> Any:
    """The inverse cosine."""
    return transcendental.AcosOperator()(x)


def atan(x: Any) -> Any:
    """The inverse tangent."""
    return transcendental.AtanOperator()(x)


def sinh(x: Any) -> Any:
    """The hyperbolic sine."""
    return transcendental.SinhOperator()(x)


def cosh(x: Any) -> Any:
    """The hyperbolic cosine."""
    return transcendental.CoshOperator()(x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return transcendental.TanhOperator()(x)


def asinh(x: Any) -> Any:
    """The inverse hyperbolic sine."""
    return transcendental.AsinhOperator()(x)


def acosh(x: Any) -> Any:
    """The inverse hyperbolic cosine."""
    return transcendental.AcoshOperator()(x)


def atanh(x: Any) -> Any:
    """The inverse hyperbolic tangent."""
    return transcendental.AtanhOperator()(x)


def erf(x: Any) -> Any:
    """The error function."""
    return transcendental.ErfOperator()(x)


def log2(x: Any) -> Any:
    """The logarithm to base 2."""
    return transcendental.Log2Operator()(x)


def log10(x: Any) -> Any:
    """The logarithm to base 10."""
    return transcendental.Log10Operator()(x)


def erf_inv(x: Any) -> Any:
    """The inverse of the error function: infinite at -1 and 1, and NaN beyond."""
    return transcendental.ErfInvOperator()(x)
