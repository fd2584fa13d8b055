"""NumPy's indexing, spelt in slices, gathers and reshapes."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core.assumptions import all_fit, is_less, show
from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options
from serrano_py.core.settings import Traced
from serrano_py.core.sizes import Size, product
from serrano_py.numpy_api.operands import lift
from serrano_py.operators.arithmetic import CastOperator
from serrano_py.operators.composite import Composite
from serrano_py.operators.indexing import GatherOperator, NonZeroOperator, flat_index
from serrano_py.operators.views import SliceOperator, SqueezeOperator, UnsqueezeOperator
from serrano_py.scalar.numpy_form import out_of_range

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_FIRST, _LAST = -(2**63), 2**63 - 1


def subscript(x: Symbol, index: Any) -> Symbol:
    """`x[index]`, with integers, slices, None, an ellipsis, arrays of indices and masks."""
    written = [_item(x, item) for item in (index if isinstance(index, tuple) else (index,))]
    x, items = _spelt_out(x, written)
    if None in (item for item in items if not isinstance(item, Traced)):
        x = UnsqueezeOperator([axis for axis, item in enumerate(items) if item is None])(x)
    x = _sliced(x, {axis: item for axis, item in enumerate(items) if isinstance(item, slice)})
    picks = {axis: item for axis, item in enumerate(items) if isinstance(item, int | Traced)}
    if any(isinstance(item, Traced) and item.ndim for item in picks.values()):  # type: ignore[attr-defined]
        advanced = [i for i, item in enumerate(written) if isinstance(item, int | Traced)]
        return _gather(x, picks, adjacent=advanced[-1] - advanced[0] < len(advanced))
    for axis, pick in reversed(picks.items()):
        x = _pick(x, axis, pick)
    return x


def _item(x: Symbol, item: Any) -> Any:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        return _checked_slice(item)
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    symbol = lift(x.graph, item)
    if isinstance(item, list | tuple | range) and symbol.spec.size == 0:
        symbol = symbol.astype(INT64)  # an empty list is lifted as floats
    if symbol.dtype.kind not in "iub" or (symbol.dtype.kind == "b" and not symbol.ndim):
        raise InputError(f"Cannot index {x.name!r} by {symbol.dtype} {symbol.shape}.")
    return symbol


def _spelt_out(x: Symbol, written: list[Any]) -> tuple[Symbol, list[Any]]:
    """`x` with the axes under each mask merged, and one item for each of its axes.

    A mask becomes indices, and the ellipsis becomes slices.
    """

    def is_mask(item: Any) -> bool:
        return isinstance(item, Traced) and item.dtype.kind == "b"

    spare = x.ndim - sum(i.ndim if is_mask(i) else i is not None and i is not ... for i in written)
    ellipses = sum(item is ... for item in written)
    if spare < 0 or ellipses > 1:
        raise InputError(f"Too many indices for {x.name!r}, whose shape is {show(x.spec.dims)}.")
    items: list[Any] = []
    for item in written if ellipses else [*written, ...]:
        if item is ...:
            items += [slice(None, None, 1)] * spare
        elif is_mask(item):
            axis = sum(each is not None for each in items)
            is_checked = (
                item.known is not None and x.spec.dims[axis:][: item.ndim] == item.spec.dims
            )
            items.append(flat_indices(item if is_checked else MaskOperator(axis)(item, x)))
            x = _merged(x, axis, axis + item.ndim)
        else:
            items.append(item)
    return x, items


def flat_indices(x: Symbol) -> Symbol:
    """`np.flatnonzero`. For a constant their number is known, and so needs no further segment."""
    if x.known is not None and x.known.dtype != object:
        return x.graph.constant(np.flatnonzero(x.known))
    return NonZeroOperator()(x.reshape(-1))[0]


def _merged(x: Symbol, start: int, end: int) -> Symbol:
    if end == start + 1:
        return x
    lengths = x.lengths
    return x.reshape([*lengths[:start], product(lengths[start:end]), *lengths[end:]])


class MaskOperator(Composite):
    """A mask, held to the axes of x from `axis` on. Their lengths may be known only in a run."""

    def __init__(self, axis: int, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = axis

    def compose(self, mask: Symbol, x: Symbol) -> list[Symbol]:
        dims = x.spec.dims[self.axis : self.axis + mask.ndim]
        if not all_fit(mask.spec.dims, dims):
            raise InputError(f"the mask must be {show(dims)}, not {show(mask.spec.dims)}.")
        return [mask]


def _checked_slice(cut: slice) -> slice:
    def bound(value: Any) -> Any:
        if isinstance(value, Traced) and value.dtype.kind not in "iu":
            raise InputError(f"A slice takes integers, not {value.dtype}.")
        if value is None or isinstance(value, Traced | Size):
            return value
        try:
            return max(_FIRST + 1, min(operator.index(value), _LAST))
        except TypeError:
            raise InputError(f"A slice takes integers, not {value!r}.") from None

    if isinstance(cut.step, Traced | Size):
        raise InputError("The step of a slice must be a number.")
    return slice(bound(cut.start), bound(cut.stop), 1 if cut.step is None else bound(cut.step))


def _sliced(x: Symbol, cuts: dict[int, slice]) -> Symbol:
    # Stepping back from before the first element gives nothing in NumPy, and that element in a
    # Slice. The two agree on forward steps, so such an axis is reversed and then cut forwards.
    backwards = [axis for axis, cut in cuts.items() if cut.step < 0]
    if count := len(backwards):
        x = SliceOperator([_LAST] * count, [_FIRST] * count, backwards, [-1] * count)(x)
    for axis in backwards:
        cuts[axis] = slice(
            _mirrored(cuts[axis].start), _mirrored(cuts[axis].stop), -cuts[axis].step
        )
    bounds = [
        (
            0 if cut.start is None else cut.start,
            _LAST if cut.stop is None else cut.stop,
            a,
            cut.step,
        )
        for a, cut in cuts.items()
        if cut.start is not None or cut.stop is not None or cut.step != 1
    ]
    return SliceOperator(*zip(*bounds, strict=True))(x) if bounds else x


def _mirrored(bound: Any) -> Any:
    """The same bound on a reversed axis."""
    if isinstance(bound, Traced) and bound.dtype.kind == "u":
        bound = CastOperator(INT64)(bound)
    return None if bound is None else -1 - bound


def _pick(x: Symbol, axis: int, index: Any) -> Symbol:
    length = x.spec.dims[axis]
    if not isinstance(index, int) or not isinstance(length, int):
        picked = GatherOperator(axis)(x, index)
    elif is_less(index, -length) or not is_less(index, length):
        raise InputError(f"Cannot index {x.name!r}: {out_of_range(index, length)}")
    else:
        picked = SqueezeOperator(axis)(SliceOperator(index % length, index % length + 1, axis)(x))
    return picked


def _gather(x: Symbol, picks: dict[int, Any], adjacent: bool) -> Symbol:
    """Arrays of indices broadcast together. Their axes go first unless they stand side by side."""
    start = min(picks) if adjacent else 0
    if not adjacent:
        x = x.transpose([*picks, *(axis for axis in range(x.ndim) if axis not in picks)])
    indices, end = [x.graph.lift(pick) for pick in picks.values()], start + len(picks)
    if len(indices) > 1:
        indices = [flat_index(indices, x.lengths[start:end])]
    return GatherOperator(start)(_merged(x, start, end), *indices)
