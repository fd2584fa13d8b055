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


def zeros(shape: Any, dtype: Any = "float32") -> Any:
    """Zeros of the given shape."""
    return creation.ZerosOperator(shape, dtype)()


def ones(shape: Any, dtype: Any = "float32") -> Any:
    """Ones of the given shape."""
    return creation.OnesOperator(shape, dtype)()


def zeros_like(x: Any, dtype: Any = None) -> Any:
    """Zeros in the shape of x, and in its dtype unless another is given."""
    return creation.ZerosLikeOperator(dtype)(x)


def ones_like(x: Any, dtype: Any = None) -> Any:
    """Ones in the shape of x, and in its dtype unless another is given."""
    return creation.OnesLikeOperator(dtype)(x)


def eye(num_rows: Any, num_columns: Any = None, k: int = 0, dtype: Any = "float32") -> Any:
    """A matrix, by default square, with ones on the diagonal `k` places right of the main one."""
    return creation.EyeOperator(num_rows, num_columns, k, dtype)()
