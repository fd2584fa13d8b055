"""Adding elements at the ends of axes, and taking them off."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from serrano_py.core.assumptions import is_equal, is_less, maximum, show
from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options
from serrano_py.core.settings import Traced, axes_in, integers, is_pending, length_of, number
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.arithmetic import MaxOperator, MinOperator
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import RangeOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.joining import ConcatOperator, SplitOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.views import BroadcastOperator, SliceOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

MODES = ("constant", "reflect", "edge", "wrap")
_larger, _smaller = MaxOperator(), MinOperator()
#: For an index outside an axis of some length, the index of the element that is repeated there.
SOURCES: dict[str, Callable[[Symbol, Symbol], Symbol]] = {
    "edge": lambda i, n: _smaller(_larger(i, 0), n - 1),
    "wrap": lambda i, n: i % _larger(n, 1),
    "reflect": lambda i, n: n - 1 - abs(i % _larger(2 * n - 2, 1) - (n - 1)),
    "symmetric": lambda i, n: _smaller(i % _larger(2 * n, 1), (-1 - i) % _larger(2 * n, 1)),
}


class Margin(NamedTuple):
    axis: int
    before: Any
    after: Any


class PadOperator(Composite):
    """x with elements added at the ends of the given axes; by default, of all.

    `pads` holds the numbers to add before each axis, and then those to add after. A negative one
    takes elements off, before any are added. The `mode` is "constant", "reflect", "edge" or "wrap".
    """

    _symbolic_settings = ("pads", "constant_value", "axes")

    def __init__(
        self,
        pads: Any,
        mode: str = "constant",
        constant_value: Any = 0,
        axes: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        if mode not in MODES:
            raise InputError(f"Pad: mode must be one of {', '.join(MODES)}, not {mode!r}.")
        self.pads, self.axes, self.mode = integers(pads, "pads"), integers(axes, "axes"), mode
        self.constant_value = number(constant_value, "constant_value")

    def _margins(self, rank: int) -> Iterator[tuple[int, Any, Any]]:
        """Each axis that is named, with the pads before and after it."""
        named = getattr(self.axes, "known", self.axes) if is_pending(self.axes) else self.axes
        if is_pending(self.axes) and (named is None or is_pending(named)):
            raise InputError("has no gradient while its axes depend on data.")
        axes = axes_in(range(rank) if named is None else integers(named, "axes"), rank)
        if (count := length_of(self.pads)) != 2 * len(axes):
            raise InputError(f"{len(axes)} axes need {2 * len(axes)} pads, not {count}.")
        for index, axis in enumerate(axes):
            yield axis, self.pads[index], self.pads[len(axes) + index]

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        dims = list(x.dims)
        for axis, before, after in self._margins(x.ndim):
            kept = dims[axis] - _positive(-before) - _positive(-after)
            dims[axis] += before + after
            if self.mode == "constant":
                kept = dims[axis]
            elif is_equal(kept, 0) and is_less(0, dims[axis]):
                raise InputError(
                    f"there is nothing to {self.mode} on axis {axis} of {show(x.dims)}."
                )
            if is_less(kept, 0):
                raise InputError(f"the pads {show(self.pads)} take too much off {show(x.dims)}.")
        return [TensorSpec(dims, x.dtype)]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        if is_pending(self.axes):
            return super()._infer_open(x)
        if not is_pending(self.pads):
            return self.infer(x)
        axes = range(x.ndim) if self.axes is None else axes_in(self.axes, x.ndim)
        return [TensorSpec([None if i in axes else d for i, d in enumerate(x.dims)], x.dtype)]

    def compose(self, x: Symbol) -> list[Symbol]:
        added = []
        for axis, before, after in self._margins(x.ndim):
            if self.mode == "constant":
                x = framed(x, Margin(axis, _positive(before), _positive(after)), self._filler(x))
            elif not _is_zero(_positive(before)) or not _is_zero(_positive(after)):
                added.append(Margin(axis, _positive(before), _positive(after)))
            x = _cropped(x, axis, before, after)
        return [extended(x, added, self.mode)]

    def _filler(self, x: Symbol) -> Symbol:
        if not isinstance(self.constant_value, int | float):
            return x.graph.lift(self.constant_value).astype(x.dtype).reshape(())
        try:
            return x.graph.constant(np.array(self.constant_value, x.dtype))
        except (OverflowError, ValueError):
            raise InputError(f"{self.constant_value!r} does not fit in {x.dtype}.") from None


def framed(x: Symbol, margin: Margin, filler: Symbol) -> Symbol:
    """`x` between margins of the one number `filler`."""
    axis, before, after = margin

    def piece(width: Any) -> list[Symbol]:
        shape = [*x.lengths[:axis], width, *x.lengths[axis + 1 :]]
        return [] if _is_zero(width) else [BroadcastOperator(shape)(filler)]

    return x.record(ConcatOperator(axis), [*piece(before), x, *piece(after)])[0]


def extended(x: Symbol, margins: Sequence[Margin], mode: str) -> Symbol:
    """`x` with margins that repeat its own elements, in one of the ways in `SOURCES`.

    Only the margins are gathered. They come from `x` itself and not from the result for the other
    axes, so that nothing else reads that result, and all the concatenations are one copy of `x`.
    """
    if not margins:
        return x
    # The first border is gathered element by element. That of the longest axis is the smallest.
    lengths = [dim if isinstance(dim, int) else math.inf for dim in x.spec.dims]
    (axis, before, after), *others = sorted(margins, key=lambda margin: -lengths[margin.axis])

    def gathered(y: Symbol, axis: int, indices: Symbol) -> Symbol:
        return GatherOperator(axis)(y, SOURCES[mode](indices, x.graph.lift(x.lengths[axis])))

    def span(start: Any, stop: Any) -> Symbol:
        return x.record(RangeOperator(start, stop, dtype=INT64), [])[0]

    outside = span(-before, after)
    border = gathered(x, axis, WhereOperator()(outside < 0, outside, outside + x.lengths[axis]))
    for other in others:
        border = gathered(
            border, other.axis, span(-other.before, x.lengths[other.axis] + other.after)
        )
    first, last = x.record(SplitOperator(axis, [before, after]), [border])
    return ConcatOperator(axis)(first, extended(x, others, mode), last)


def _positive(count: Any) -> Any:
    return _larger(count, 0) if isinstance(count, Traced) else maximum(count, 0)


def _is_zero(count: Any) -> bool:
    return isinstance(count, int) and count == 0


def _cropped(x: Symbol, axis: int, before: Any, after: Any) -> Symbol:
    """`x` without what the negative pads take off."""
    start, dropped = _positive(-before), _positive(-after)
    if _is_zero(start) and _is_zero(dropped):
        return x
    return x.record(SliceOperator([start], [x.lengths[axis] - dropped], [axis]), [x])[0]
