"""NumPy's indexing, spelt in slices, gathers and reshapes."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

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


class Selection(NamedTuple):
    """An index, resolved against a tensor."""

    #: The tensor, with a new axis for each None, and with the axes under each mask merged.
    x: Symbol
    #: By axis: the slices that leave something out or reverse it; and ints or symbols of indices.
    cuts: dict[int, slice]
    picks: dict[int, Any]
    #: Whether the picks were written side by side. If not, arrays of them put their axes first.
    are_adjacent: bool

    @property
    def has_arrays(self) -> bool:
        return any(getattr(pick, "ndim", 0) for pick in self.picks.values())

    @property
    def is_one_gather(self) -> bool:
        """Whether the picks are better combined into one index than taken one after another."""
        is_traced = any(isinstance(pick, Traced) for pick in self.picks.values())
        return self.has_arrays or (is_traced and self.are_adjacent and not self.cuts)


def select(x: Symbol, index: Any) -> Selection:
    written = [_item(x, item) for item in (index if isinstance(index, tuple) else (index,))]
    x, items = _spelt_out(x, written)
    if new_axes := [axis for axis, item in enumerate(items) if item is None]:
        x = UnsqueezeOperator(new_axes)(x)
    cuts = {
        axis: item
        for axis, item in enumerate(items)
        if isinstance(item, slice) and not (item.start is item.stop is None and item.step == 1)
    }
    picks = {axis: item for axis, item in enumerate(items) if isinstance(item, int | Traced)}
    places = [place for place, item in enumerate(written) if isinstance(item, int | Traced)]
    return Selection(x, cuts, picks, not places or places[-1] - places[0] < len(places))


def subscript(x: Symbol, index: Any) -> Symbol:
    """`x[index]`, with integers, slices, None, an ellipsis, arrays of indices and masks."""
    selection = select(x, index)
    x = sliced(selection.x, selection.cuts)
    if selection.is_one_gather:
        table, axis, indices = as_table(x, selection)
        return GatherOperator(axis)(table, indices)
    for axis, pick in reversed(selection.picks.items()):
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


def sliced(x: Symbol, cuts: dict[int, slice]) -> Symbol:
    window = forward_window(cuts)
    x = reversed_where_backward(x, cuts)
    return SliceOperator(*window)(x) if window else x


def reversed_where_backward(x: Symbol, cuts: dict[int, slice]) -> Symbol:
    """`x` with each axis reversed whose cut has a negative step.

    Stepping back from before the first element gives nothing in NumPy, and that element in a
    Slice. The two agree on forward steps, so such an axis is reversed and then cut forwards.
    """
    axes = [axis for axis, cut in cuts.items() if cut.step < 0]
    count = len(axes)
    return SliceOperator([_LAST] * count, [_FIRST] * count, axes, [-1] * count)(x) if axes else x


def forward_window(cuts: dict[int, slice]) -> list[Any]:
    """The settings of the Slice that follows that reversal; none if it would keep everything."""
    rows = []
    for axis, cut in cuts.items():
        start, stop = (_mirrored(each) if cut.step < 0 else each for each in (cut.start, cut.stop))
        if start is not None or stop is not None or abs(cut.step) != 1:
            bounds = 0 if start is None else start, _LAST if stop is None else stop
            rows.append((*bounds, axis, abs(cut.step)))
    return [*zip(*rows, strict=True)]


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


def table_order(selection: Selection) -> list[int]:
    """The order of axes in which the picked ones are side by side."""
    axes, picks = range(selection.x.ndim), selection.picks
    return [*axes] if selection.are_adjacent else sorted(axes, key=lambda axis: axis not in picks)


def as_table(x: Symbol, selection: Selection) -> tuple[Symbol, int, Symbol]:
    """`x` with the picked axes merged into one, that axis, and the picks as indices along it."""
    start = min(selection.picks) if selection.are_adjacent else 0
    if not selection.are_adjacent:
        x = x.transpose(table_order(selection))
    indices = [x.graph.lift(pick) for pick in selection.picks.values()]
    end = start + len(indices)
    flat = flat_index(indices, x.lengths[start:end]) if len(indices) > 1 else indices[0]
    return _merged(x, start, end), start, flat
