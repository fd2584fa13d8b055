"""Sums, means, products and extremes over axes."""

from typing import Any

from serrano_py.operators import ranking, reductions


def reduce_sum(x: Any, axes: Any = None, keepdims: bool = False) -> Any:
    """The sum over the given axes, by default all."""
    return reductions.ReduceSumOperator(axes, keepdims)(x)


def reduce_mean(x: Any, axes: Any = None, keepdims: bool = False) -> Any:
    """The mean over the given axes, by default all."""
    return reductions.ReduceMeanOperator(axes, keepdims)(x)


def reduce_prod(x: Any, axes: Any = None, keepdims: bool = False) -> Any:
    """The product over the given axes, by default all."""
    return reductions.ReduceProdOperator(axes, keepdims)(x)


def reduce_max(x: Any, axes: Any = None, keepdims: bool = False) -> Any:
    """The maximum over the given axes, by default all."""
    return reductions.ReduceMaxOperator(axes, keepdims)(x)


def reduce_min(x: Any, axes: Any = None, keepdims: bool = False) -> Any:
    """The minimum over the given axes, by default all."""
    return reductions.ReduceMinOperator(axes, keepdims)(x)


def cumsum(x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False) -> Any:
    """Running sums along `axis`: from its end if `reverse`, and without x itself if `exclusive`."""
    return reductions.CumSumOperator(axis, exclusive, reverse)(x)


def argmax(x: Any, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Any:
    """The index of the maximum along `axis`. As in ONNX, the axis is kept by default."""
    return ranking.ArgMaxOperator(axis, keepdims, select_last_index)(x)


def argmin(x: Any, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Any:
    """The index of the minimum along `axis`. As in ONNX, the axis is kept by default."""
    return ranking.ArgMinOperator(axis, keepdims, select_last_index)(x)


def top_k(
    x: Any, k: Any, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Any, Any]:
    """The k largest, or smallest, elements along `axis`, and their indices."""
    values, indices = ranking.TopKOperator(k, axis, largest, sorted)(x)
    return values, indices
