"""New arrays. NumPy hands a call over only if it has a symbol in it, if need be as `like`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import INT64, as_dtype, is_integer, promoted
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced, integer
from serrano_py.numpy_api.arguments import converted, whole
from serrano_py.numpy_api.lengths import is_number
from serrano_py.numpy_api.operands import (
    Length,
    Operand,
    cast,
    check_rank,
    common,
    larger,
    length,
    lift,
    require,
    steps,
    where,
)
from serrano_py.numpy_api.padding import pad
from serrano_py.numpy_api.shapes import broadcast_arrays, broadcast_to, moveaxis, with_rank
from serrano_py.numpy_api.table import implements
from serrano_py.operators import creation

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


#: A symbol has no layout in memory, so any will do.
Order = Literal["C", "F", "A", "K"]
NewOrder = Literal["C", "F"]


@implements(np.asarray, np.asanyarray)
def asarray(a: Operand, dtype: Any = None, *, copy: bool | None = None, like: Symbol) -> Symbol:
    return converted(like.graph, a, dtype)


@implements(np.array)
def array(
    object: Operand,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Order = "K",
    ndmin: int = 0,
    like: Symbol,
) -> Symbol:
    if order in ("C", "F") and not copy:
        raise InputError(f"order={order!r} needs copy=True, since a symbol has no layout to keep.")
    return with_rank(converted(like.graph, object, dtype), integer(ndmin, "ndmin"))


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Operand, dtype: Any = None, *, like: Symbol) -> Symbol:
    return array(a, dtype, ndmin=1, like=like)


@implements(np.full)
def full(
    shape: Any, fill_value: Operand, dtype: Any = None, order: NewOrder = "C", *, like: Symbol
) -> Symbol:
    return broadcast_to(converted(like.graph, fill_value, dtype), shape)


def _filled(value: float) -> Callable[..., Symbol]:
    def filled(shape: Any, dtype: Any = None, order: NewOrder = "C", *, like: Symbol) -> Symbol:
        return full(shape, like.graph.constant(value), dtype, like=like)

    return filled


zeros, ones = implements(np.zeros, np.empty)(_filled(0.0)), implements(np.ones)(_filled(1.0))


@implements(np.full_like)
def full_like(
    a: Symbol, fill_value: Operand, dtype: Any = None, order: Order = "K", *, shape: Any = None
) -> Symbol:
    dtype = a.dtype if dtype is None else dtype
    return full(a.lengths if shape is None else shape, fill_value, dtype, like=a)


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Symbol, dtype: Any = None, order: Order = "K", *, shape: Any = None) -> Symbol:
    return full_like(a, a.graph.constant(0), dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Symbol, dtype: Any = None, order: Order = "K", *, shape: Any = None) -> Symbol:
    return full_like(a, a.graph.constant(1), dtype, shape=shape)


@implements(np.arange)
def arange(
    start: Operand = 0,
    stop: Operand = None,
    step: Operand = None,
    dtype: Any = None,
    *,
    like: Symbol,
) -> Symbol:
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = start, stop, 1 if step is None else step
    wide = promoted(INT64, *(lift(like.graph, bound).dtype for bound in bounds))
    start, stop, step = [
        lift(like.graph, x).astype(wide) if isinstance(x, Traced) else x for x in bounds
    ]
    (values,) = like.record(creation.RangeOperator(start, stop, step, wide), [])
    if dtype is None or not is_integer(as_dtype(dtype)):
        return cast(values, dtype)
    # NumPy truncates the first two values, and goes on by their difference.
    first, second = (converted(like.graph, x, dtype) for x in (start, start + step))
    return first + steps(like, values.size).astype(dtype) * (second - first)


def _indices(like: Symbol, count: Length, name: str) -> Symbol:
    """0, 1, ... up to a length that the caller has asked for."""
    count = whole(count, name)
    return require(steps(like, count), count >= 0, f"{name} cannot be negative.")


@implements(np.linspace)
def linspace(
    start: Operand,
    stop: Operand,
    num: Length = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    like: Symbol | None = None,
) -> Any:
    # The 1.0 makes floats of integers, and leaves any floating type as it is.
    first, last = broadcast_arrays(*common(start, stop, 1.0, like=like)[:2])
    indices = _indices(first, num, "num")[(..., *[None] * first.ndim)]
    gaps = length(indices, 0) - bool(endpoint)
    span, parts = last - first, first.graph.lift(larger(gaps, 1)).astype(first.dtype)
    step, counted = span / parts, indices.astype(first.dtype)
    # As in NumPy, the span is scaled last if a step is 0, which it may be by underflow.
    y = first + where((step == 0).any(), counted / parts * span, counted * step)
    y = where((indices == gaps) & (indices > 0), last, y)
    if dtype is not None and is_integer(as_dtype(dtype)):
        y = math.floor(y)
    y = cast(moveaxis(y, 0, axis), dtype)
    return (y, where(gaps > 0, step, math.nan)) if retstep else y


@implements(np.logspace)
def logspace(
    start: Operand,
    stop: Operand,
    num: Length = 50,
    endpoint: bool = True,
    base: Operand = 10.0,
    *,
    like: Symbol,
) -> Symbol:
    if not is_number(base) and (base := lift(like.graph, base)).ndim:
        start, stop, base = broadcast_arrays(start, stop, base)
    powers: Symbol = base ** linspace(start, stop, num, endpoint, like=like)
    return powers


def _offsets(like: Symbol, rows: Length, columns: Length | None) -> Symbol:
    """For each element of a matrix, how far right of the main diagonal it is."""
    down = _indices(like, rows, "N")
    return (down if columns is None else _indices(like, columns, "M")) - down[:, None]


@implements(np.eye)
def eye(N: Length, M: Length = None, k: int = 0, dtype: Any = float, *, like: Symbol) -> Symbol:
    is_on: Symbol = _offsets(like, N, M) == whole(k, "k")
    return is_on.astype(dtype)


@implements(np.identity)
def identity(n: Length, dtype: Any = None, *, like: Symbol) -> Symbol:
    return eye(n, dtype=dtype, like=like)


@implements(np.tri)
def tri(N: Length, M: Length = None, k: int = 0, dtype: Any = float, *, like: Symbol) -> Symbol:
    is_below: Symbol = _offsets(like, N, M) <= whole(k, "k")
    return is_below.astype(dtype)


def _offsets_in(m: Symbol) -> Symbol:
    """Those of the matrices in `m`. A vector stands for each row of a square one."""
    check_rank(m, 1)
    return _offsets(m, length(m, -min(m.ndim, 2)), length(m, -1))


@implements(np.tril)
def tril(m: Symbol, k: int = 0) -> Symbol:
    return where(_offsets_in(m) <= whole(k, "k"), m, m.dtype.type(0))


@implements(np.triu)
def triu(m: Symbol, k: int = 0) -> Symbol:
    return where(_offsets_in(m) >= whole(k, "k"), m, m.dtype.type(0))


@implements(np.diag)
def diag(v: Symbol, k: int = 0) -> Symbol:
    check_rank(v, 1, 2)
    if v.ndim == 2:
        return v.diagonal(k)
    k = whole(k, "k")
    columns = pad(v, (larger(k, 0), larger(-k, 0)))
    side = length(columns, 0)
    return where(_offsets(v, side, side) == k, columns, v.dtype.type(0))


@implements(np.diagflat)
def diagflat(v: Symbol, k: int = 0) -> Symbol:
    return diag(v.reshape(-1), k)


@implements(np.meshgrid)
def meshgrid(
    *xi: Symbol, copy: bool = True, sparse: bool = False, indexing: Literal["xy", "ij"] = "xy"
) -> tuple[Symbol, ...]:
    axes = [*range(len(xi))]
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        moveaxis(with_rank(x.reshape(-1), len(xi)), -1, axis)
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(lines) if sparse else broadcast_arrays(*lines)


@implements(np.vander)
def vander(x: Symbol, N: Length = None, increasing: bool = False) -> Symbol:
    check_rank(x, 1, 1)
    x = x.astype(promoted(x.dtype, INT64))
    powers = _indices(x, length(x, 0) if N is None else N, "N")
    return x[:, None] ** (powers if increasing else powers[::-1])
