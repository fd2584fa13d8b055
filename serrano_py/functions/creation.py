"""Tensors made from shapes and numbers. If a setting is a symbol, so is the result."""

from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from serrano_py.core.annotations import Integer, Integers, T, TensorLike
from serrano_py.core.dtypes import Array
from serrano_py.operators import creation


def shape(x: TensorLike[T], start: int = 0, end: int | None = None) -> T:
    """The lengths of the axes `start:end` of x, as int64."""
    return creation.ShapeOperator(start, end)(x)


def size(x: TensorLike[T]) -> T:
    """The number of elements of x, as int64."""
    return creation.SizeOperator()(x)


def rank(x: TensorLike[T]) -> T:
    """The number of axes of x, as int64."""
    return creation.RankOperator()(x)


def fill(
    shape: Integers[T], value: float | np.generic | Array = 0.0, dtype: DTypeLike | None = None
) -> T:
    """A tensor of the given shape that is `value` throughout."""
    return cast(T, creation.FillOperator(shape, value, dtype)())


def constant_of_shape(shape: TensorLike[T], value: float | np.generic | Array = 0.0) -> T:
    """A tensor that is `value` throughout, whose shape is a vector of integers."""
    return creation.ConstantOfShapeOperator(value)(shape)


def range(
    start: TensorLike[T],
    limit: TensorLike[T] | None = None,
    delta: TensorLike[T] = 1,
    dtype: DTypeLike | None = None,
) -> T:
    """start, start + delta, ... up to but without `limit`. One number alone is the limit."""
    return cast(T, creation.RangeOperator(start, limit, delta, dtype)())


def zeros(shape: Integers[T], dtype: DTypeLike = "float32") -> T:
    """Zeros of the given shape."""
    return cast(T, creation.ZerosOperator(shape, dtype)())


def ones(shape: Integers[T], dtype: DTypeLike = "float32") -> T:
    """Ones of the given shape."""
    return cast(T, creation.OnesOperator(shape, dtype)())


def zeros_like(x: TensorLike[T], dtype: DTypeLike | None = None) -> T:
    """Zeros in the shape of x, and in its dtype unless another is given."""
    return creation.ZerosLikeOperator(dtype)(x)


def ones_like(x: TensorLike[T], dtype: DTypeLike | None = None) -> T:
    """Ones in the shape of x, and in its dtype unless another is given."""
    return creation.OnesLikeOperator(dtype)(x)


def eye(
    num_rows: Integer[T],
    num_columns: Integer[T] | None = None,
    k: int = 0,
    dtype: DTypeLike = "float32",
) -> T:
    """A matrix, by default square, with ones on the diagonal `k` columns right of the main one."""
    return cast(T, creation.EyeOperator(num_rows, num_columns, k, dtype)())
