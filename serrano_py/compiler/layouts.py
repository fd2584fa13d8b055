"""Keeping images channels-last from one convolution to the next.

Operators on windows work with the channels last, between two transposes. Here the second of those
moves past whatever reads it, by making that work on the other layout, until it meets the first
transpose of the next window and they cancel. One that meets none is still only a view.
"""

from __future__ import annotations

from collections.abc import Sequence

from serrano_py.core import settings
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dims
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.reductions import Reduction, is_ordered
from serrano_py.operators.views import SliceOperator, TransposeOperator
from serrano_py.operators.windows import ChannelsFirstOperator, channels_first, channels_last
from serrano_py.scalar.expression import ROW_REDUCTIONS, ordered

_ALONG_ROWS = frozenset({*ROW_REDUCTIONS, "position"})


def on_channels_last(op: Operator, inputs: Sequence[Symbol], dims: Dims) -> list[Symbol] | None:
    """The outputs of `op`, which have these `dims`, if it is better done in the other layout."""
    images = [x for x in inputs if _is_turned(x)]
    if not images:
        return None
    x, rank = inputs[0], images[0].ndim

    def moved(axis: int) -> int:
        return [0, rank - 1, *range(1, rank - 1)][settings.axis_in(axis, rank)]

    match op:
        case TransposeOperator() if x.operation is not None:
            return [x.operation.inputs[0].transpose([*map(moved, op.order(rank))])]
        case Reduction() if not is_ordered(op, x.dtype):
            kept = settings.replace(op, axes=tuple(map(moved, op.reduced(rank))), keepdims=True)
            return [y.reshape(dims) for y in _applied(kept, inputs, rank)]
        case ConcatOperator():
            return _applied(ConcatOperator(moved(op.axis)), inputs, rank)
        case SliceOperator():
            axes = range(len(op.starts)) if op.axes is None else op.axes
            return _applied(settings.replace(op, axes=tuple(map(moved, axes))), inputs, rank)
        case GatherOperator() if x is images[0] and inputs[1].ndim == 1:
            return [channels_first(GatherOperator(moved(op.axis))(channels_last(x), inputs[1]))]
        case FormulaOperator() if any(image.spec.dims == dims for image in images):
            if not reads_rows(op):
                turned = FormulaOperator(op.roots, (dims[0], *dims[2:], dims[1]))
                return _applied(turned, inputs, len(dims))
    return None


def reads_rows(op: FormulaOperator) -> bool:
    """Whether it matters to `op` which axis is the last."""
    return any(part.primitive in _ALONG_ROWS for part in ordered(op.roots))


def _is_turned(x: Symbol) -> bool:
    return x.operation is not None and type(x.operation.operator) is ChannelsFirstOperator


def _applied(op: Operator, inputs: Sequence[Symbol], rank: int) -> list[Symbol]:
    turned = [channels_last(x.reshape((1,) * (rank - x.ndim) + x.spec.dims)) for x in inputs]
    return [channels_first(y) for y in turned[0].record(op, turned)]
