"""Norms of vectors and matrices."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.numpy_api.operands import (
    Axes,
    axes_of,
    inexact,
)
from serrano_py.numpy_api.shapes import expand_dims, moveaxis
from serrano_py.numpy_api.spectra import svdvals
from serrano_py.numpy_api.table import implements
from serrano_py.operators.composite import widen
from serrano_py.operators.normalization import norm_of

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


@implements(np.linalg.vector_norm)
def vector_norm(x: Symbol, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Symbol:
    if isinstance(ord, str):
        raise InputError(f"a vector has no norm of the order {ord!r}.")
    x = inexact(x)
    if ord == math.inf:
        return abs(x).max(axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return abs(x).min(axis, keepdims=keepdims)
    if ord in (0, 1):
        return (abs(x) if ord else x != 0).sum(axis, x.dtype, keepdims=keepdims)
    powers = widen(x) ** 2 if ord == 2 else abs(widen(x)) ** float(ord)
    total = powers.sum(axis, keepdims=keepdims)
    return (norm_of(total, ord) if ord > 0 else total ** (1 / ord)).astype(x.dtype)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Symbol, *, keepdims: bool = False, ord: Any = "fro") -> Symbol:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.norm)
def norm(x: Symbol, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Symbol:
    axes = axes_of(x, axis)
    if ord is None or (len(axes) == 2 and ord in ("fro", "f")):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in (1, -1, 2, -2, "nuc", math.inf, -math.inf):
        raise InputError(f"there is no norm with ord={ord!r} over {len(axes)} axes.")
    if ord in (2, -2, "nuc"):
        values = svdvals(moveaxis(x, axes, (-2, -1)))
        y = vector_norm(values, axis=-1, ord=1 if ord == "nuc" else ord * math.inf)
        return expand_dims(y, axes) if keepdims else y
    sums = vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return vector_norm(sums, axis=axes, keepdims=keepdims, ord=ord * math.inf)
