"""Sums, means, products and extremes over axes."""

from typing import Any

from serrano_py.operators import reductions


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
