"""Faster, slightly less accurate forms for float32. Other dtypes get the exact ones."""

from typing import Any

from serrano_py.operators import fast


def fast_exp(x: Any) -> Any:
    """e ** x, within a relative error of 3e-6 from -87 to 88."""
    return fast.FastExpOperator()(x)


def fast_tanh(x: Any) -> Any:
    """The hyperbolic tangent, within 3e-6 and never outside [-1, 1]."""
    return fast.FastTanhOperator()(x)


def fast_erf(x: Any) -> Any:
    """The error function, within 3e-6 and never outside [-1, 1]."""
    return fast.FastErfOperator()(x)


def fast_softmax(x: Any, axis: int = -1) -> Any:
    """The softmax along `axis`, with the fast exponential."""
    return fast.FastSoftmaxOperator(axis)(x)
