"""Faster, slightly less accurate forms for float32. Other dtypes get the exact ones."""

from serrano_py.core.annotations import T, TensorLike
from serrano_py.operators import fast


def fast_exp(x: TensorLike[T]) -> T:
    """e ** x, within a relative error of 3e-6 from -87 to 88."""
    return fast.FastExpOperator()(x)


def fast_tanh(x: TensorLike[T]) -> T:
    """The hyperbolic tangent, within 3e-6 and never outside [-1, 1]."""
    return fast.FastTanhOperator()(x)


def fast_erf(x: TensorLike[T]) -> T:
    """The error function, within 3e-6 and never outside [-1, 1]."""
    return fast.FastErfOperator()(x)


def fast_softmax(x: TensorLike[T], axis: int = -1) -> T:
    """The softmax along `axis`, with the fast exponential."""
    return fast.FastSoftmaxOperator(axis)(x)
