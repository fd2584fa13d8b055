"""Passing a tensor on, and reporting on it."""

from collections.abc import Sequence

from serrano_py.core.annotations import T, TensorLike
from serrano_py.operators import debugging


def print(x: TensorLike[T], data: Sequence[TensorLike[T]] = (), message: str = "") -> T:
    """x itself, after printing the message and the tensors in `data`, or x if there are none."""
    return debugging.PrintOperator(message)(x, *data)


def check_numerics(x: TensorLike[T], message: str = "") -> T:
    """x itself, or a `NumericsError` with the message if it holds a NaN or an infinity."""
    return debugging.CheckNumericsOperator(message)(x)
