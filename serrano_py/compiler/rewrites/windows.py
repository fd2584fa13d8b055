"""Rewrites of convolution and pooling: padding that need not be stored, and the choice of layout.

Windows usually work with the channels last (`layouts.py`). That wastes most lanes of a vector if
the channels are few. And an image that comes with its channels first, as an eager caller's does, is
transposed twice, which can take longer than the window. Those go to a `PlanarOperator` instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import (
    Node,
    Outcome,
    behind_views,
    input_of,
    made_by,
    reads_rows,
)
from serrano_py.core.assumptions import concrete, is_less
from serrano_py.core.dtypes import FLOAT32, FLOAT64
from serrano_py.core.sizes import Dim
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.planes import FromPlanesOperator, PlanarOperator
from serrano_py.operators.pooling import WindowReduction
from serrano_py.operators.views import TransposeOperator
from serrano_py.operators.windows import ChannelsLastOperator, Window, channels_last

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

#: So few channels fill at most a quarter of the widest vector.
_FEW_CHANNELS = 4
#: With more channels, a shorter line or a smaller result is better off with the channels last.
_SHORTEST_LINE, _FEWEST_PIXELS = 12, 128
#: The kernel has code for each phase of a stride.
_LONGEST_STRIDE = 16
#: The kernel keeps all that some windows cover in the cache: the most that one may cover.
_LARGEST_SPAN, _MOST_CHANNELS = 1 << 12, 256
#: From so many channels and filters on, a convolution may take Winograd's method. A result with
#: more channels than both this and its image is too costly to transpose for the next layer.
_MANY_FILTERS = 16


def absorb_padding(trace: Trace, node: Node[CorrelateOperator]) -> Outcome:
    """A convolution of an image between margins of zeros is one of the image, with wider pads."""
    op, (x, w), _ = node
    if op.window.same is not None or op.window.ceil:
        return None
    planes = input_of(ChannelsLastOperator, x)
    image, first_axis = (x, 1) if planes is None else (planes, 2)
    made = image.operation
    if made is None or not isinstance(made.operator, ConcatOperator):
        return None
    joined = made.operator.axis % x.ndim
    widths = [_margin(part, joined) for part in made.inputs]
    if widths.count(None) != 1 or not 0 <= (axis := joined - first_axis) < x.ndim - 2:
        return None
    middle = widths.index(None)
    before, after = list(op.window.before), list(op.window.after)
    before[axis] += sum(filter(None, widths[:middle]))
    after[axis] += sum(filter(None, widths[middle:]))
    window = op.window._replace(before=tuple(before), after=tuple(after))
    inner = made.inputs[middle]
    return [
        CorrelateOperator(window, op.groups)(inner if planes is None else channels_last(inner), w)
    ]


def _margin(x: Symbol, axis: int) -> int | None:
    """The length of `x` along `axis`, if that is fixed and `x` is known to be all zeros."""
    stored = input_of(ChannelsLastOperator, x)
    values, width = behind_views(x if stored is None else stored)[0].known, x.spec.dims[axis]
    is_zeros = values is not None and values.dtype != object and not values.any()
    return width if is_zeros and isinstance(width, int) else None


def slide_over_planes(trace: Trace, node: Node[CorrelateOperator | WindowReduction]) -> Outcome:
    """op(x) is from_planes(planar_op(x with its channels first)), where that is the faster."""
    if not trace.options.is_for_cpu or not _suits_planes(trace, node):
        return None
    x, *weights = node.inputs
    return _from_planes([PlanarOperator(node.op)(_as_planes(x), *weights)])


def _suits_planes(trace: Trace, node: Node[CorrelateOperator | WindowReduction]) -> bool:
    op, x, window = node.op, node.inputs[0], node.op.window
    if len(window.kernel) > 2 or max(window.strides) > _LONGEST_STRIDE:
        return False
    planes, is_few = _stored_planes(x), _are_few(x.spec.dims[-1], node.dims[-1])
    # A guard on an inner value's size would give a whole network several plans.
    is_fixed = all(isinstance(length, int) for length in x.spec.dims[1:])
    if not is_few and (planes is None or not (is_fixed or trace.is_feed(planes))):
        return False
    channels = 1
    if isinstance(op, CorrelateOperator):
        w = node.inputs[1]
        filters, given = (concrete(length) or 0 for length in w.spec.dims[:2])
        if x.dtype != w.dtype or x.dtype not in (FLOAT32, FLOAT64) or not filters * given:
            return False
        if not _suits_filters(window, channels := given, filters // op.groups):
            return False
    if channels * math.prod(map(max, window.extents, window.strides)) > _LARGEST_SPAN:
        return False
    lengths = node.dims[1:-1]
    return is_few or not (
        is_less(lengths[-1], _SHORTEST_LINE) or is_less(math.prod(lengths), _FEWEST_PIXELS)
    )


def _suits_filters(window: Window, channels: int, filters: int) -> bool:
    """Given the numbers in one group."""
    if window.kernel == (3, 3) and min(channels, filters) >= _MANY_FILTERS:
        return False
    return channels <= _MOST_CHANNELS and filters <= max(channels, _MANY_FILTERS)


def _are_few(*channels: Dim) -> bool:
    return all(isinstance(count, int) and count <= _FEW_CHANNELS for count in channels)


def _stored_planes(x: Symbol) -> Symbol | None:
    """What the image `x` is a transpose of, if that has its channels first in memory."""
    if (made := made_by(x, ChannelsLastOperator, FromPlanesOperator)) is None:
        return None
    source = made.inputs[0].operation
    return None if source and isinstance(source.operator, TransposeOperator) else made.inputs[0]


def keep_planes(trace: Trace, node: Node[FormulaOperator | TransposeOperator]) -> Outcome:
    """op(from_planes(x)) is from_planes(op(x)), until a transpose undoes the last from_planes."""
    op, inputs, dims = node.op, node.inputs, node.dims
    images = [x for x in inputs if made_by(x, FromPlanesOperator)]
    if not images:
        return None
    if isinstance(op, TransposeOperator):
        stored = _channels_last_order(len(dims))
        return [_as_planes(images[0]).transpose([stored[axis] for axis in op.order(len(dims))])]
    whole = [x for x in inputs if x.spec.dims == dims]
    if reads_rows(op) or not any(x is y for x in images for y in whole):
        return None
    if dims[-1] != 1 and any(_stored_planes(x) is None for x in whole):
        return None  # one or the other would be read across its layout
    planes = [_as_planes(x.reshape((1,) * (len(dims) - x.ndim) + x.spec.dims)) for x in inputs]
    formula = FormulaOperator(op.roots, (dims[0], dims[-1], *dims[1:-1]))
    return _from_planes(trace.add(formula, planes))


def _channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _as_planes(x: Symbol) -> Symbol:
    """By a plain transpose, since `keep_channels_last` would sink a `ChannelsFirst` back again."""
    planes = _stored_planes(x)
    return x.transpose([0, x.ndim - 1, *range(1, x.ndim - 1)]) if planes is None else planes


def _from_planes(images: Sequence[Symbol]) -> list[Symbol]:
    return [FromPlanesOperator(_channels_last_order(y.ndim))(y) for y in images]
