"""Shapes, and the same elements in another shape or order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.numpy_api.arguments import whole
from serrano_py.numpy_api.operands import (
    Axes,
    Length,
    along,
    axes_of,
    axis_of,
    check_rank,
    count,
    holds_symbols,
    larger,
    length,
    listed,
    require,
    spread,
    steps,
    where,
)
from serrano_py.numpy_api.table import implements
from serrano_py.operators import views
from serrano_py.operators.joining import ConcatOperator, SplitOperator
from serrano_py.operators.requirements import RequireOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


@implements(np.shape)
def shape(a: Symbol) -> tuple[Any, ...]:
    return a.shape


@implements(np.ndim)
def ndim(a: Symbol) -> int:
    return a.ndim


@implements(np.size)
def size(a: Symbol, axis: Axes = None) -> Length:
    return count(a, axis)


@implements(np.copy)
def copy(a: Symbol, order: Literal["C", "F", "A", "K"] = "K") -> Symbol:
    return a


@implements(np.reshape)
def reshape(
    a: Symbol, shape: Any, order: Literal["C", "F"] = "C", *, copy: bool | None = None
) -> Symbol:
    return a.reshape(shape) if order == "C" else a.T.reshape(listed(shape)[::-1]).T


@implements(np.ravel)
def ravel(a: Symbol, order: Literal["C", "F"] = "C") -> Symbol:
    return reshape(a, -1, order)


@implements(np.transpose)
def transpose(a: Symbol, axes: Axes = None) -> Symbol:
    return a.transpose(axes)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Symbol) -> Symbol:
    check_rank(x, 2)
    return x.mT


@implements(np.swapaxes)
def swapaxes(a: Symbol, axis1: int, axis2: int) -> Symbol:
    first, second = axis_of(a, axis1), axis_of(a, axis2)
    return a.transpose([{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@implements(np.moveaxis)
def moveaxis(a: Symbol, source: Axes, destination: Axes) -> Symbol:
    sources, destinations = axes_of(a, source), axes_of(a, destination)
    if len(sources) != len(destinations):
        raise InputError(f"cannot move the axes {source} to {destination}.")
    moved = dict(zip(destinations, sources, strict=True))
    rest = (axis for axis in range(a.ndim) if axis not in sources)
    return a.transpose([moved[axis] if axis in moved else next(rest) for axis in range(a.ndim)])


@implements(np.squeeze)
def squeeze(a: Symbol, axis: Axes = None) -> Symbol:
    if axis is None:
        # The rank is settled now, so NumPy's result cannot be had where an open axis is fed 1.
        axis = [each for each, dim in enumerate(a.spec.dims) if dim == 1]
        for each in set(range(a.ndim)).difference(axis):
            problem = f"np.squeeze cannot drop the open axis {each}: give it the axes to drop."
            a = require(a, length(a, each) != 1, problem)
    return views.SqueezeOperator(axis)(a)


@implements(np.expand_dims)
def expand_dims(a: Symbol, axis: Axes) -> Symbol:
    return views.UnsqueezeOperator(axis)(a)


def with_rank(x: Symbol, rank: int) -> Symbol:
    """`x` with axes of length 1 in front, until it has at least `rank`."""
    return x[(None,) * (rank - x.ndim)]


_LOST_AXES = (
    "NumPy gives a scalar for one variable, but a rank cannot depend on an open axis: put"
    " np.atleast_2d around np.cov or np.corrcoef to get a 1 x 1 matrix, or fix the axis."
)


def scalar_if_single(matrix: Symbol) -> Symbol:
    """A square matrix as `np.cov` returns it: without its axes if it has one element."""
    if matrix.spec.dims == (1, 1):
        return matrix.reshape(())
    return require(matrix, length(matrix, 0) != 1, _LOST_AXES)


def _before_losing_axes(x: Symbol) -> Symbol:
    """Undoes `scalar_if_single`, whose check is needless where the axes are put back anyway."""
    node = x.operation
    if node and isinstance(node.operator, RequireOperator) and node.operator.problem == _LOST_AXES:
        return node.inputs[0]
    return x


def _one_or_all(results: Sequence[Symbol]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.atleast_1d)
def atleast_1d(*arys: Symbol) -> Any:
    return _one_or_all([with_rank(x, 1) for x in arys])


@implements(np.atleast_2d)
def atleast_2d(*arys: Symbol) -> Any:
    return _one_or_all([with_rank(_before_losing_axes(x), 2) for x in arys])


@implements(np.atleast_3d)
def atleast_3d(*arys: Symbol) -> Any:
    return _one_or_all([x if x.ndim > 2 else with_rank(x, 2)[..., None] for x in arys])


@implements(np.broadcast_to)
def broadcast_to(array: Symbol, shape: Any) -> Symbol:
    lengths = listed(shape)
    if len(lengths) < array.ndim:
        raise InputError(f"cannot broadcast {array.shape} to {tuple(lengths)}.")
    y = spread(array, lengths).reshape(lengths)
    # The reshape refuses an array that is the larger, unless neither has any elements.
    for axis in range(-array.ndim, 0):
        own = length(array, axis)
        fits = (own == 1) | (own == length(y, axis))
        y = require(y, fits, "np.broadcast_to cannot shorten an axis.")
    return y


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Symbol) -> tuple[Symbol, ...]:
    widest = functools.reduce(lambda x, other: spread(x, other.lengths), args)
    return tuple(spread(x, widest.lengths) for x in args)


@implements(np.flip)
def flip(m: Symbol, axis: Axes = None) -> Symbol:
    axes = axes_of(m, axis)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


@implements(np.flipud)
def flipud(m: Symbol) -> Symbol:
    return flip(m, 0)


@implements(np.fliplr)
def fliplr(m: Symbol) -> Symbol:
    return flip(m, 1)


@implements(np.rot90)
def rot90(m: Symbol, k: int = 1, axes: Sequence[int] = (0, 1)) -> Symbol:
    if len(listed(axes)) != 2:
        raise InputError(f"rotates in the plane of two axes, not {axes}.")
    first, second = axes_of(m, axes)
    for _ in range(whole(k, "k") % 4):
        m = swapaxes(flip(m, second), first, second)
    return m


@implements(np.roll)
def roll(a: Symbol, shift: Any, axis: Axes = None) -> Symbol:
    if axis is None:
        return roll(a.reshape(-1), shift, 0).reshape(a.lengths)
    shifts, axes = [whole(each, "shift") for each in listed(shift)], listed(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise InputError(f"cannot pair the shifts {shift} with the axes {axis}.")
    for which, where_to in np.broadcast(range(len(shifts)), axes):
        a = _rolled(a, where_to, shifts[which])
    return a


def _rolled(a: Symbol, axis: int, shift: Length) -> Symbol:
    """Two slices change places. Only a shift that depends on data needs a gather."""
    period = length(a, axis)
    cut = -shift % larger(period, 1)
    if holds_symbols(shift) and a.graph.lift(shift).known is None:
        return along(a, axis, (steps(a, period) + cut) % larger(period, 1))
    if holds_symbols(cut):
        # A shift of less than one period needs no remainder. A plan knows whether that holds, so it
        # gets slices whose bounds are linear in the length of the axis.
        near = (shift > 0) * period - shift
        cut = where(abs(shift) < period, near, cut)
    head, tail = a.record(SplitOperator(axis, [cut, period - cut]), [a])
    return ConcatOperator(axis)(tail, head).reshape(a.lengths)


@implements(np.fft.fftshift)
def fftshift(x: Symbol, axes: Axes = None) -> Symbol:
    return roll(x, [length(x, axis) // 2 for axis in axes_of(x, axes)], axes_of(x, axes))


@implements(np.fft.ifftshift)
def ifftshift(x: Symbol, axes: Axes = None) -> Symbol:
    return roll(x, [-(length(x, axis) // 2) for axis in axes_of(x, axes)], axes_of(x, axes))
