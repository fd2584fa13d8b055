"""Layout propagation: keeping images channels-last (NHWC) from one convolution to the next.

Operators on windows work with the channels last, between two transposes. Here the second of those
sinks below whatever reads it, by making that work on the other layout, until it meets the first
transpose of the next window and they cancel. One that meets none is still only a view.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import Declined, Node, Outcome, reads_rows
from serrano_py.core import settings
from serrano_py.core.operator import Operator
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.reductions import Reduction, is_ordered
from serrano_py.operators.views import SliceOperator, TransposeOperator
from serrano_py.operators.windows import ChannelsFirstOperator, channels_first, channels_last

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

#: The operators that can work on either layout.
KINDS = (
    FormulaOperator,
    TransposeOperator,
    SliceOperator,
    GatherOperator,
    ConcatOperator,
    Reduction,
)


def keep_channels_last(trace: Trace, node: Node[Operator]) -> Outcome:
    """op(channels_first(x)) is channels_first(op(x)), with the axes of op renumbered."""
    op, inputs, dims = node.op, node.inputs, node.dims
    images = [x for x in inputs if _is_stored_channels_last(x)]
    if not images:
        return None
    x, rank = inputs[0], images[0].ndim

    def moved(axis: int) -> int:
        return [0, rank - 1, *range(1, rank - 1)][settings.axis_in(axis, rank)]

    match op:
        case FormulaOperator() if all(image.spec.dims != dims for image in images):
            return None  # the image is broadcast, so it is the smaller part of the work
        case FormulaOperator() if reads_rows(op):
            return Declined("the formula depends on where in its row an element is")
        case FormulaOperator():
            op = FormulaOperator(op.roots, (dims[0], *dims[2:], dims[1]))
            return _applied(op, inputs, len(dims))
        case TransposeOperator() if x.operation is not None:
            return [x.operation.inputs[0].transpose([*map(moved, op.order(rank))])]
        case SliceOperator():
            axes = range(len(op.starts)) if op.axes is None else op.axes
            return _applied(settings.replace(op, axes=tuple(map(moved, axes))), inputs, rank)
        case GatherOperator() if x is images[0] and inputs[1].ndim == 1:
            return [channels_first(GatherOperator(moved(op.axis))(channels_last(x), inputs[1]))]
        case ConcatOperator():
            return _applied(ConcatOperator(moved(op.axis)), inputs, rank)
        case Reduction() if is_ordered(op, x.dtype):
            return Declined("the reduction's result depends on the order of the elements")
        case Reduction():
            kept = settings.replace(op, axes=tuple(map(moved, op.reduced(rank))), keepdims=True)
            return [y.reshape(dims) for y in _applied(kept, inputs, rank)]
    return None


def _is_stored_channels_last(x: Symbol) -> bool:
    return x.operation is not None and type(x.operation.operator) is ChannelsFirstOperator


def _applied(op: Operator, inputs: Sequence[Symbol], rank: int) -> list[Symbol]:
    stored = [channels_last(x.reshape((1,) * (rank - x.ndim) + x.spec.dims)) for x in inputs]
    return [channels_first(y) for y in stored[0].record(op, stored)]
