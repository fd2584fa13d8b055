"""Weighted means, variances and covariances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.assumptions import all_fit
from serrano_py.core.dtypes import FLOAT64, is_float, promoted, widened
from serrano_py.core.errors import InputError
from serrano_py.numpy_api.arguments import require_shape
from serrano_py.numpy_api.joining import concatenate
from serrano_py.numpy_api.operands import (
    Axes,
    Length,
    Operand,
    axes_of,
    cast,
    check_rank,
    inexact,
    larger,
    length,
    require,
    spread,
)
from serrano_py.numpy_api.reductions import counted, divided
from serrano_py.numpy_api.shapes import atleast_2d, moveaxis, scalar_if_single, with_rank
from serrano_py.numpy_api.table import implements
from serrano_py.operators.arithmetic import RoundOperator, SqrtOperator
from serrano_py.operators.composite import widen

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


@implements(np.var)
def var(
    a: Symbol,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = True,
    mean: Operand = None,
    correction: float | None = None,
) -> Symbol:
    if dtype is None and not is_float(a.dtype):
        dtype = FLOAT64
    # Narrow floats are widened, since their squares overflow long before their variance does.
    x, wide = widen(a), None if dtype is None else widened(np.dtype(dtype))
    centred = x - (x.mean(axis, wide, keepdims=True, where=where) if mean is None else mean)
    total = (centred * centred).sum(axis, wide, keepdims=keepdims, where=where)
    freedom = counted(a, axis, keepdims, where) - lost_freedom(ddof, correction)
    if dtype is None and total.dtype == x.dtype:
        dtype = a.dtype
    return cast(divided(total, larger(freedom, 0)), dtype)


def lost_freedom(ddof: float, correction: float | None) -> float:
    """The degrees of freedom to take off the count, for which NumPy has two names."""
    if correction is not None and ddof != 0:
        raise InputError("takes ddof or correction, but not both.")
    return ddof if correction is None else correction


@implements(np.std)
def std(
    a: Symbol,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = True,
    mean: Operand = None,
    correction: float | None = None,
) -> Symbol:
    v = var(a, axis, dtype, None, ddof, keepdims, where=where, mean=mean, correction=correction)
    return SqrtOperator()(v).astype(v.dtype)


def with_shape(weights: Symbol, lengths: Sequence[Length], name: str = "weights") -> Symbol:
    """`weights`, or an `InputError` unless there is one for each element: they do not broadcast."""
    return require_shape(weights, lengths, f"the {name} must have the shape of what they weigh.")


def weights_along(a: Symbol, weights: Symbol, axis: Axes) -> Symbol:
    """A weight for each element of `a`, from those or from weights for only the reduced axes."""
    if axis is None or all_fit(weights.spec.dims, a.spec.dims):
        return with_shape(weights, a.lengths)
    axes = axes_of(a, axis)
    weights = with_shape(weights, [length(a, each) for each in axes])
    return spread(moveaxis(with_rank(weights, a.ndim), range(-len(axes), 0), axes), a.lengths)


@implements(np.average)
def average(
    a: Symbol,
    axis: Axes = None,
    weights: Symbol | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    if weights is None:
        result = a.mean(axis, keepdims=keepdims)
        total = spread(counted(a, axis, keepdims, True).astype(result.dtype), result.lengths)
        return (result, total) if returned else result
    dtype = promoted(inexact(a).dtype, weights.dtype)
    weights = weights_along(a, weights, axis).astype(widened(dtype))
    total = weights.sum(axis, keepdims=keepdims)
    total = require(total, total != 0, "the weights sum to zero, so there is no average.")
    weighted_sum = (a.astype(weights.dtype) * weights).sum(axis, keepdims=keepdims)
    result = (weighted_sum / total).astype(dtype)
    return (result, total.astype(dtype)) if returned else result


@implements(np.cov)
def cov(
    m: Symbol,
    y: Symbol | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Symbol | None = None,
    aweights: Symbol | None = None,
    *,
    dtype: Any = None,
) -> Symbol:
    if ddof is not None and ddof != int(ddof):
        raise InputError(f"ddof must be a whole number, not {ddof}.")
    ddof, dtype = int(not bias) if ddof is None else ddof, np.dtype(dtype or FLOAT64)
    if not is_float(dtype):
        raise InputError(f"the dtype must be a float, not {dtype}.")
    x = _variables(m, rowvar).astype(dtype)
    if y is not None:  # a single row is one variable here, whatever `rowvar` says
        is_row = y.ndim == 2 and y.spec.dims[0] == 1
        x = concatenate([x, _variables(y, rowvar or is_row).astype(dtype)])
    x = widen(x)
    importance = _sample_weights(x, aweights, "aweights")
    weights = importance * _sample_weights(x, fweights, "fweights")
    if fweights is not None:
        is_whole = fweights == RoundOperator()(fweights)
        weights = require(weights, is_whole, "the fweights must be whole numbers.")
    is_weighted = aweights is not None or fweights is not None
    centred = x - average(x, 1, weights if is_weighted else None, keepdims=True).astype(x.dtype)
    lost = ddof if aweights is None else ddof * (weights * importance).sum() / weights.sum()
    products = centred @ (centred * weights.astype(x.dtype)).T
    return scalar_if_single(divided(products, larger(weights.sum() - lost, 0)).astype(dtype))


def _variables(x: Symbol, rowvar: bool) -> Symbol:
    """With a row for each variable, and a column for each sample."""
    check_rank(x, 0, 2)
    return x.T if x.ndim == 2 and not rowvar else with_rank(x, 2)


def _sample_weights(x: Symbol, weights: Symbol | None, name: str) -> Symbol:
    if weights is None:
        return spread(x.graph.constant(1.0), x.lengths[1:])
    weights = with_shape(weights, x.lengths[1:], name).astype(FLOAT64)
    return require(weights, ~(weights < 0), f"the {name} cannot be negative.")


@implements(np.corrcoef)
def corrcoef(
    x: Symbol, y: Symbol | None = None, rowvar: bool = True, *, dtype: Any = None
) -> Symbol:
    c = cov(x, y, rowvar, dtype=dtype)
    if c.ndim == 0:
        return c / c
    c = atleast_2d(c)
    deviations = SqrtOperator()(c.diagonal())
    return scalar_if_single((c / deviations[:, None] / deviations).clip(-1, 1))
