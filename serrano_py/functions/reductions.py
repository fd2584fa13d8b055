"""Sums, means, products and extremes over axes."""

from typing import cast

from serrano_py.core.annotations import Integer, Integers, T, TensorLike
from serrano_py.operators import ranking, reductions


def reduce_sum(x: TensorLike[T], axes: Integers[T] | None = None, keepdims: bool = False) -> T:
    """The sum over the given axes, by default all."""
    return reductions.ReduceSumOperator(axes, keepdims)(x)


def reduce_mean(x: TensorLike[T], axes: Integers[T] | None = None, keepdims: bool = False) -> T:
    """The mean over the given axes, by default all."""
    return reductions.ReduceMeanOperator(axes, keepdims)(x)


def reduce_prod(x: TensorLike[T], axes: Integers[T] | None = None, keepdims: bool = False) -> T:
    """The product over the given axes, by default all."""
    return reductions.ReduceProdOperator(axes, keepdims)(x)


def reduce_max(x: TensorLike[T], axes: Integers[T] | None = None, keepdims: bool = False) -> T:
    """The maximum over the given axes, by default all."""
    return reductions.ReduceMaxOperator(axes, keepdims)(x)


def reduce_min(x: TensorLike[T], axes: Integers[T] | None = None, keepdims: bool = False) -> T:
    """The minimum over the given axes, by default all."""
    return reductions.ReduceMinOperator(axes, keepdims)(x)


def cumsum(
    x: TensorLike[T], axis: Integer[T] = 0, exclusive: bool = False, reverse: bool = False
) -> T:
    """Running sums along `axis`: from its end if `reverse`, and without x itself if `exclusive`."""
    return reductions.CumSumOperator(axis, exclusive, reverse)(x)


def argmax(
    x: TensorLike[T], axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> T:
    """The index of the maximum along `axis`. As in ONNX, the axis is kept by default."""
    return ranking.ArgMaxOperator(axis, keepdims, select_last_index)(x)


def argmin(
    x: TensorLike[T], axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> T:
    """The index of the minimum along `axis`. As in ONNX, the axis is kept by default."""
    return ranking.ArgMinOperator(axis, keepdims, select_last_index)(x)


def top_k(
    x: TensorLike[T], k: Integer[T], axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[T, T]:
    """The k largest, or smallest, elements along `axis`, and their indices."""
    return cast(tuple[T, T], ranking.TopKOperator(k, axis, largest, sorted)(x))
