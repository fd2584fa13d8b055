"""Tensors made from shapes and numbers. If a setting is a symbol, so is the result."""

from typing import Any

from serrano_py.operators import creation


def shape(x: Any, start: int = 0, end: int | None = None) -> Any:
    """The lengths of the axes `start:end` of x, as int64."""
    return creation.ShapeOperator(start, end)(x)


def size(x: Any) -> Any:
    """The number of elements of x, as int64."""
    return creation.SizeOperator()(x)


def rank(x: Any) -> Any:
    """The number of axes of x, as int64."""
    return creation.RankOperator()(x)


def fill(shape: Any, value: Any = 0.0, dtype: Any = None) -> Any:
    """A tensor of the given shape that is `value` throughout."""
    return creation.FillOperator(shape, value, dtype)()


def constant_of_shape(shape: Any, value: Any = 0.0) -> Any:
    """A tensor that is `value` throughout, whose shape is a vector of integers."""
    return creation.ConstantOfShapeOperator(value)(shape)


def range(start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None) -> Any:
    """start, start + delta, ... up to but without `limit`. One number alone is the limit."""
    return creation.RangeOperator(start, limit, delta, dtype)()
