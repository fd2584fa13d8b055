"""Passing a tensor on, and reporting on it."""

from collections.abc import Sequence
from typing import Any

from serrano_py.operators import debugging


def print(x: Any, data: Sequence[Any] = (), message: str = "") -> Any:
    """x itself, after printing the message and the tensors in `data`, or x if there are none."""
    return debugging.PrintOperator(message)(x, *data)


def check_numerics(x: Any, message: str = "") -> Any:
    """x itself, or a `NumericsError` with the message if it holds a NaN or an infinity."""
    return debugging.CheckNumericsOperator(message)(x)
