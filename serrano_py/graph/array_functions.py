"""What NumPy's functions other than ufuncs do when they are called on a symbol."""

from collections.abc import Callable
from typing import Any

import numpy as np

from serrano_py.operators import arithmetic, joining, logic, ranking, reductions, views


def _clip(a: Any, min: Any = None, max: Any = None) -> Any:
    a = a if min is None else arithmetic.MaxOperator()(a, min)
    return a if max is None else arithmetic.MinOperator()(a, max)


def _cumsum(a: Any, axis: int | None = None) -> Any:
    return reductions.CumSumOperator(axis or 0)((a.reshape(-1) if axis is None else a).countable())


def _place_of(extreme: type[ranking.ArgExtreme]) -> Callable[..., Any]:
    def place(a: Any, axis: int | None = None) -> Any:
        return extreme(axis or 0, False)(a.reshape(-1) if axis is None else a)

    return place


def _reduction(method: str) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: getattr(a, method)(axis, keepdims)


#: Each takes the leading arguments of NumPy's function, under the same names.
ARRAY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a: a.size,
    np.sum: _reduction("sum"),
    np.prod: _reduction("prod"),
    np.mean: _reduction("mean"),
    np.max: _reduction("max"),
    np.min: _reduction("min"),
    np.argmax: _place_of(ranking.ArgMaxOperator),
    np.argmin: _place_of(ranking.ArgMinOperator),
    np.cumsum: _cumsum,
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: a.reshape(-1),
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.squeeze: lambda a, axis=None: views.SqueezeOperator(axis)(a),
    np.expand_dims: lambda a, axis: views.UnsqueezeOperator(axis)(a),
    np.concatenate: lambda arrays, axis=0: joining.ConcatOperator(axis)(*arrays),
    np.stack: lambda arrays, axis=0: joining.StackOperator(axis)(*arrays),
    np.where: lambda condition, x, y: logic.WhereOperator()(condition, x, y),
    np.clip: _clip,
}
