"""Medians, quantiles and percentiles.

Each line is sorted, and the quantile q of its n elements is read at a *virtual index*, which need
not be whole, by interpolating between its two neighbours. The methods differ only in that index.
Nine are Hyndman and Fan's definitions of a sample quantile, and four round the default's index.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import numpy as np

from serrano_py.core.dtypes import BOOL, INT64, is_float, promoted
from serrano_py.core.errors import InputError
from serrano_py.numpy_api.indexing import take_along_axis
from serrano_py.numpy_api.lengths import is_number
from serrano_py.numpy_api.operands import (
    Axes,
    Operand,
    axes_of,
    check_rank,
    inexact,
    larger,
    length,
    lift,
    require,
    smaller,
    where,
)
from serrano_py.numpy_api.padding import pad
from serrano_py.numpy_api.reductions import as_lines
from serrano_py.numpy_api.shapes import moveaxis
from serrano_py.numpy_api.sorting import argsort, sort
from serrano_py.numpy_api.statistics import weights_along
from serrano_py.numpy_api.table import implements
from serrano_py.operators.arithmetic import RoundOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.views import UnsqueezeOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

Method = Literal[
    "inverted_cdf", "averaged_inverted_cdf", "closest_observation", "interpolated_inverted_cdf",
    "hazen", "weibull", "linear", "median_unbiased", "normal_unbiased",
    "lower", "higher", "midpoint", "nearest",
]  # fmt: skip
#: From n and q, the virtual index in a sorted line, counted from 0.
VirtualIndex = Callable[["Symbol", "Symbol"], "Symbol"]


def _plotting_position(alpha: float, beta: float) -> VirtualIndex:
    """For the methods by which element k of n has q = (k - alpha) / (n + 1 - alpha - beta)."""
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _halfway(index: Symbol) -> Symbol:
    below: Symbol = math.floor(index)
    return (below + math.ceil(index)) / 2


_PICKS: dict[str, VirtualIndex] = {
    "inverted_cdf": lambda n, q: math.ceil(n * q - 1),
    "closest_observation": lambda n, q: RoundOperator()(n * q) - 1,
    "lower": lambda n, q: math.floor((n - 1) * q),
    "higher": lambda n, q: math.ceil((n - 1) * q),
    "nearest": lambda n, q: RoundOperator()((n - 1) * q),
}
_INTERPOLATES: dict[str, VirtualIndex] = {
    "averaged_inverted_cdf": lambda n, q: _halfway(n * q) - 0.5,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "linear": lambda n, q: (n - 1) * q,
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
    "midpoint": lambda n, q: _halfway((n - 1) * q),
}


class _SortedLines:
    """The lines of `a` that a reduction takes, each in order, with its NaNs last."""

    def __init__(self, a: Symbol, axis: Axes, skips_nan: bool) -> None:
        self._axes, self.skips_nan = axes_of(a, axis), skips_nan
        self.unsorted = lines = as_lines(a, axis)
        #: How many elements of each line are not NaN.
        self.count = (lines == lines).sum(-1, keepdims=True)
        # ONNX Runtime's sort leaves NaN undefined, and even an empty line needs an element to read.
        self.keys = where(lines == lines, lines, math.inf) if is_float(a.dtype) else lines
        self._ordered = pad(sort(self.keys), [(0, 0)] * (lines.ndim - 1) + [(0, 1)])

    def at(self, indices: Symbol) -> Symbol:
        """The elements at whole indices. Those beyond either end of a line give that end."""
        inside = larger(smaller(indices.astype(INT64), self.count - 1), 0)
        return take_along_axis(self._ordered, inside, -1)

    def result(self, y: Symbol, shape: tuple[int, ...], keepdims: bool) -> Symbol:
        """`y` with its last axis moved to the front in this `shape`, and NaN where that is due."""
        if is_float(y.dtype):
            needed = 1 if self.skips_nan else larger(length(self.unsorted, -1), 1)
            y = where(self.count < needed, math.nan, y)
        y = moveaxis(y, -1, 0).reshape([*shape, *self.unsorted.lengths[:-1]])
        return UnsqueezeOperator([each + len(shape) for each in self._axes])(y) if keepdims else y


def _interpolated(lines: _SortedLines, index: Symbol, method: str, q: Operand) -> Symbol:
    """Interpolate from the nearer neighbour, so the result is exact at both and stays between."""
    # A whole index has a neighbour on either side. Which is taken matters if it is infinite.
    below = math.ceil(index) - 1 if method == "averaged_inverted_cdf" else math.floor(index)
    low, high = lines.at(below), lines.at(below + 1)
    if low.dtype == BOOL:
        raise InputError("cannot interpolate between bools: cast them to numbers first.")
    dtype = promoted(low.dtype, 1.0 if is_number(q) else index.dtype)
    low, high, share = (widen(each.astype(dtype)) for each in (low, high, index - below))
    y = where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return y.astype(dtype)


def _weighted_index(lines: _SortedLines, weights: Symbol, q: Symbol) -> Symbol:
    """The first element at which the running share of the weight has reached q, and is not 0."""
    weights = require(weights, ~(weights < 0), "the weights cannot be negative.")
    weights = where(lines.unsorted == lines.unsorted, weights, 0) if lines.skips_nan else weights
    running = take_along_axis(weights, argsort(lines.keys), -1).cumsum(-1, np.float64)
    total = running[..., -1:]
    is_usable = ((total > 0) & (total < math.inf)) | (lines.count == 0)
    shares = require(running / total, is_usable, "the weights must be finite, and not all 0.")
    shares = shares.astype(q.dtype)[..., None, :]
    return ((shares < q[:, None]) | (shares == 0)).sum(-1)


def _quantile(whole: int, skips_nan: bool) -> Callable[..., Symbol]:
    def quantile(
        a: Symbol,
        q: Operand,
        axis: Axes = None,
        out: None = None,
        overwrite_input: bool = False,
        method: Method = "linear",
        keepdims: bool = False,
        *,
        weights: Symbol | None = None,
    ) -> Symbol:
        given = lift(a.graph, q)
        check_rank(given, 0, 2)
        fractions = inexact(given.reshape(-1)) / whole
        is_valid = (fractions >= 0) & (fractions <= 1)
        fractions = require(fractions, is_valid, f"q must be from 0 to {whole}.")
        lines = _SortedLines(a, axis, skips_nan)
        n = lines.count.astype(widen(fractions).dtype)
        if method == "linear" and whole == 1 and not is_float(given.dtype):
            method = "lower"  # 0 and 1 are the ends, which keep their dtype
        if weights is not None:
            if method != "inverted_cdf":
                raise InputError(f"weights need method='inverted_cdf', not {method!r}.")
            along_lines = as_lines(weights_along(a, weights, axis), axis)
            y = lines.at(_weighted_index(lines, along_lines, fractions))
        elif method in _PICKS:
            y = lines.at(_PICKS[method](n, fractions))
        else:
            y = _interpolated(lines, _INTERPOLATES[method](n, fractions), method, q)
        if not (skips_nan and is_float(y.dtype)):
            y = require(y, length(lines.unsorted, -1) > 0, "an empty axis has no quantiles.")
        return lines.result(y, given.lengths, keepdims)

    return quantile


def _median(skips_nan: bool) -> Callable[..., Symbol]:
    def median(
        a: Symbol,
        axis: Axes = None,
        out: None = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Symbol:
        lines = _SortedLines(a, axis, skips_nan)
        low, high = (inexact(lines.at(n // 2)) for n in (lines.count - 1, lines.count))
        between = ((widen(low) + widen(high)) / 2).astype(low.dtype)
        return lines.result(where(lines.count % 2 == 1, low, between), (), keepdims)

    return median


implements(np.median)(_median(skips_nan=False))
implements(np.nanmedian)(_median(skips_nan=True))
implements(np.quantile)(_quantile(1, skips_nan=False))
implements(np.nanquantile)(_quantile(1, skips_nan=True))
implements(np.percentile)(_quantile(100, skips_nan=False))
implements(np.nanpercentile)(_quantile(100, skips_nan=True))
