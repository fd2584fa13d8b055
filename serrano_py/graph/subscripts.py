"""NumPy's indexing, spelt in slices, gathers and reshapes."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.assumptions import is_less, show
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced
from serrano_py.core.sizes import Size, product
from serrano_py.operators.indexing import GatherOperator, NonZeroOperator, flat_index
from serrano_py.operators.views import SliceOperator, SqueezeOperator, UnsqueezeOperator
from serrano_py.scalar.numpy_form import out_of_range

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_FIRST, _LAST = -(2**63), 2**63 - 1


def subscript(x: Symbol, index: Any) -> Symbol:
    """`x[index]`, with integers, slices, None, an ellipsis, arrays of indices and masks."""
    written = [_item(x, item) for item in (index if isinstance(index, tuple) else (index,))]
    items = _spelt_out(x, written)
    if None in (item for item in items if not isinstance(item, Traced)):
        x = UnsqueezeOperator([axis for axis, item in enumerate(items) if item is None])(x)
    cuts = {a: s for a, s in enumerate(items) if isinstance(s, slice) and not _is_whole(s)}
    picks = {axis: item for axis, item in enumerate(items) if isinstance(item, int | Traced)}
    if cuts:
        starts, ends, steps = zip(*map(_bounds, cuts.values()), strict=True)
        x = SliceOperator(starts, ends, list(cuts), steps)(x)
    if any(isinstance(item, Traced) and item.ndim for item in picks.values()):  # type: ignore[attr-defined]
        places = [i for i, item in enumerate(written) if isinstance(item, int | Traced)]
        return _gather(x, picks, adjacent=places[-1] - places[0] < len(places))
    for axis, pick in reversed(picks.items()):
        x = _pick(x, axis, pick)
    return x


def _item(x: Symbol, item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    symbol = x.graph.lift(np.zeros(0, np.int64) if isinstance(item, list) and not item else item)
    if symbol.dtype.kind not in "iub" or (symbol.dtype.kind == "b" and not symbol.ndim):
        raise InputError(f"Cannot index {x.name!r} by {symbol.dtype} {symbol.shape}.")
    return symbol


def _spelt_out(x: Symbol, written: list[Any]) -> list[Any]:
    """One item for each axis: masks become coordinates, and the ellipsis becomes slices."""

    def is_mask(item: Any) -> bool:
        return isinstance(item, Traced) and item.dtype.kind == "b"

    used = sum(i.ndim if is_mask(i) else i is not None and i is not ... for i in written)
    ellipses = sum(item is ... for item in written)
    if used > x.ndim or ellipses > 1:
        raise InputError(f"Too many indices for {x.name!r}, whose shape is {show(x.spec.dims)}.")
    items: list[Any] = []
    for item in written if ellipses else [*written, ...]:
        if item is ...:
            items += [slice(None)] * (x.ndim - used)
        elif is_mask(item):
            axis = sum(each is not None for each in items)
            for own, other in zip(item.shape, x.shape[axis:], strict=False):
                if isinstance(own, int) and isinstance(other, int) and own != other:
                    raise InputError(f"The mask {item.shape} does not fit {x.name!r}: {x.shape}.")
            coordinates = NonZeroOperator()(item)
            items += [coordinates[each] for each in range(item.ndim)]
        else:
            items.append(item)
    return items


def _is_whole(cut: slice) -> bool:
    return cut.start is None and cut.stop is None and cut.step is None


def _bounds(cut: slice) -> tuple[Any, Any, Any]:
    step = 1 if cut.step is None else cut.step
    if isinstance(step, Traced | Size):
        raise InputError("The step of a slice must be a number.")
    first, last = (0, _LAST) if step > 0 else (_LAST, _FIRST)
    return first if cut.start is None else cut.start, last if cut.stop is None else cut.stop, step


def _pick(x: Symbol, axis: int, index: Any) -> Symbol:
    length = x.spec.dims[axis]
    if not isinstance(index, int) or not isinstance(length, int):
        picked: Symbol = GatherOperator(axis)(x, index)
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
        lengths = x.lengths
        x = x.reshape([*lengths[:start], product(lengths[start:end]), *lengths[end:]])
        indices = [flat_index(indices, lengths[start:end])]
    gathered: Symbol = GatherOperator(start)(x, *indices)
    return gathered
