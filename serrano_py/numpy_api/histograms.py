"""Counting values in bins."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.dtypes import BOOL, FLOAT64, INT64, UINT64, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.settings import one_of
from serrano_py.numpy_api.creation import linspace, ones_like
from serrano_py.numpy_api.elementwise import result_type
from serrano_py.numpy_api.lengths import is_number
from serrano_py.numpy_api.operands import (
    Length,
    Operand,
    check_rank,
    inexact,
    larger,
    lift,
    require,
    smaller,
    where,
)
from serrano_py.numpy_api.sorting import searchsorted
from serrano_py.numpy_api.statistics import with_shape
from serrano_py.numpy_api.table import implements
from serrano_py.operators.composite import widen
from serrano_py.operators.creation import FillOperator
from serrano_py.operators.indexing import ScatterAddOperator
from serrano_py.scalar.numpy_form import highest, lowest

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _totals(bin_indices: Symbol, weights: Symbol | None, size: Length) -> Symbol:
    """The count or the weight in each bin. Floats add up in float64, so small ones still count."""
    amounts = ones_like(bin_indices, INT64) if weights is None else weights
    wide = FLOAT64 if is_float(amounts.dtype) else INT64
    return ScatterAddOperator([size])(amounts.astype(wide), bin_indices).astype(amounts.dtype)


@implements(np.bincount)
def bincount(x: Symbol, weights: Symbol | None = None, minlength: Length = 0) -> Symbol:
    check_rank(x, 1, 1)
    if x.dtype.kind not in "iub":
        raise InputError(f"counts integers, not {x.dtype}.")
    x = x.astype(np.uint8 if x.dtype == BOOL else INT64 if x.dtype == UINT64 else x.dtype)
    if x.dtype.kind == "u" and isinstance(minlength, int) and minlength > highest(x.dtype):
        size: Length = minlength  # whatever the data, so the plan need not wait for it
    else:
        least, greatest = (end.astype(INT64) for end in (x.min(initial=0), x.max(initial=0)))
        size = larger(where(lift(x.graph, x.size) > 0, greatest + 1, 0), minlength)
        size = require(size, minlength >= 0, "minlength cannot be negative.")
        if x.dtype.kind == "i":  # a scatter would count a negative value from the end
            size = require(size, least >= 0, "cannot count a negative value.")
        # A scatter has a kernel if its size is an axis, and runs as NumPy if that is data.
        (size,) = x.record(FillOperator([size], False), [])[0].lengths
    weights = None if weights is None else with_shape(weights, x.lengths).astype(FLOAT64)
    return _totals(x, weights, size)


@implements(np.histogram)
def histogram(
    a: Symbol,
    bins: Operand = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Symbol | None = None,
) -> tuple[Symbol, Symbol]:
    x, edges = _elements(a), histogram_bin_edges(a, bins, range, weights)
    weights = None if weights is None else with_shape(weights, a.lengths).reshape(-1)
    # The last bin holds its right edge too. What is outside goes to a further bin at either end.
    bin_indices = where(x == edges[-1], edges.size - 1, searchsorted(edges, x, "right"))
    counts = _totals(bin_indices, weights, edges.size + 1)[1:-1]
    if density:
        counts = counts / (edges[1:] - edges[:-1]).astype(FLOAT64) / counts.sum()
    return counts, edges


def _elements(a: Symbol) -> Symbol:
    return (a.astype(np.uint8) if a.dtype == BOOL else a).reshape(-1)


@implements(np.histogram_bin_edges)
def histogram_bin_edges(
    a: Symbol, bins: Operand = 10, range: Any = None, weights: Symbol | None = None
) -> Symbol:
    x, is_rule = _elements(a), isinstance(bins, str) and not is_number(bins)
    if not is_rule and (given := lift(a.graph, bins)).ndim:
        check_rank(given, 1, 1)
        return require(given, ~(given[:-1] > given[1:]), "the edges of the bins cannot fall.")
    ends = _ends_of(x) if range is None else [*range]
    if len(ends) != 2:
        raise InputError(f"the range is (low, high), not {len(ends)} numbers.")
    dtype = result_type(x, *ends)
    low, high = _widened_if_equal(*(widen(inexact(lift(a.graph, end))) for end in ends))
    if is_rule:
        if weights is not None:
            raise InputError(f"the rule {bins!r} takes no weights: give a number of bins.")
        bins = _count_by_rule(bins, x if range is None else x[(x >= low) & (x <= high)], high - low)
    elif is_float(given.dtype):
        raise InputError("bins is an integer, the name of a rule, or the edges.")
    low = require(low, bins > 0, "there must be at least one bin.")
    edges: Symbol = linspace(low, high, larger(bins, 1) + 1)
    edges = edges.astype(dtype if is_float(dtype) else FLOAT64)
    problem = f"the range is too narrow for so many bins in {edges.dtype}."
    return require(edges, ~(edges[:-1] >= edges[1:]), problem)


def _ends_of(x: Symbol) -> list[Symbol]:
    """The least and the greatest element, or 0 and 1 if there is none."""
    ends = x.min(initial=highest(x.dtype)), x.max(initial=lowest(x.dtype))
    has_elements = lift(x.graph, x.size) > 0
    return [where(has_elements, end, other) for end, other in zip(ends, (0, 1), strict=True)]


def _widened_if_equal(low: Symbol, high: Symbol) -> tuple[Symbol, Symbol]:
    """The ends of a range, checked, and a unit apart if they were one."""
    is_finite = (abs(low) < math.inf) & (abs(high) < math.inf)
    low = require(low, is_finite, "the range is not finite: give a range=, or leave out NaN.")
    low = require(low, low <= high, "the range cannot fall: it is (low, high).")
    margin = (low == high).astype(low.dtype) / 2
    return low - margin, high + margin


def _count_by_rule(name: str, x: Symbol, span: Symbol) -> Symbol:
    """How many bins of the width that the rule gives for `x` cover the `span`."""
    rule = _WIDTHS[one_of(name, "a rule for the bins", *_WIDTHS)]
    samples, n = x.astype(FLOAT64), lift(x.graph, x.size).astype(FLOAT64)
    least, greatest = _ends_of(samples)
    width = rule(samples, n, greatest - least)
    usable = width if is_float(x.dtype) else larger(width, 1)
    count: Symbol = math.ceil(span / usable)
    return where((n > 0) & (width > 0), count, 1).astype(INT64)


def _freedman_diaconis(x: Any, n: Any, extent: Any) -> Any:
    low, high = np.nanpercentile(x, [25, 75])  # which takes an empty x too
    return 2 * (high - low) * n ** (-1 / 3)


def _doane(x: Any, n: Any, extent: Any) -> Any:
    """Sturges's rule, with more bins for a skewness that is large beside its standard error."""
    skewness = (((x - x.mean()) / x.std()) ** 3).mean()
    error = np.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))
    return where(n > 2, extent / (1 + np.log2(n) + np.log2(1 + abs(skewness) / error)), 0)


def _auto(*sample: Any) -> Any:
    """The finer of two rules. An interquartile range near 0 must not make the bins endless."""
    robust = larger(_freedman_diaconis(*sample), _WIDTHS["sqrt"](*sample) / 2)
    return smaller(robust, _WIDTHS["sturges"](*sample))


#: The width of a bin, from the elements, their number, and the extent from least to greatest.
_WIDTHS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "auto": _auto,
    "doane": _doane,
    "fd": _freedman_diaconis,
    "rice": lambda x, n, extent: extent / (2 * n ** (1 / 3)),
    "scott": lambda x, n, extent: (24 * math.sqrt(math.pi) / n) ** (1 / 3) * x.std(),
    "sqrt": lambda x, n, extent: extent / np.sqrt(n),
    "sturges": lambda x, n, extent: extent / (np.log2(n) + 1),
}
