"""How much of a value an objective is sure to read, which decides where gradients need masking.

The gradient of a matrix product sums over all rows, including those that a mask left out. There an
upstream gradient of 0 may meet a NaN in an operand, and would spoil the whole sum. Zeroing the
unused rows first prevents that, but costs a pass over each operand. So a backward analysis finds
the values that are certainly read whole, and the zeroing is done only for the others.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

from serrano_py.core import settings
from serrano_py.core.operator import Operator
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.operators.arithmetic import CastOperator, SafeDivideOperator, SafeReciprocalOperator
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.elementwise import ElementwiseOperator, FormulaOperator, without_unused
from serrano_py.operators.joining import ConcatOperator, SplitOperator
from serrano_py.operators.layers import FullyConnectedOperator
from serrano_py.operators.linear import GemmOperator, MatMulOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.losses import SoftmaxCrossEntropyOperator
from serrano_py.operators.normalization import AlongAxis
from serrano_py.operators.pooling import WindowSumOperator
from serrano_py.operators.ranking import TopKOperator
from serrano_py.operators.reductions import SumToOperator
from serrano_py.operators.updates import UpdateSliceOperator
from serrano_py.operators.views import SliceOperator, ViewOperator
from serrano_py.scalar.expression import ordered


class Usage(enum.IntEnum):
    UNKNOWN = 0
    #: At least one element of each line along the last axis.
    EACH_ROW = 1
    WHOLE = 2


def usage_of_inputs(operation: Operation, outputs: Sequence[Usage]) -> list[Usage]:
    """What is read of each input, given what is of each output."""
    op, inputs, usage = operation.operator, operation.inputs, min(outputs)
    if any(0 in y.spec.dims for y in operation.outputs):
        return [Usage.UNKNOWN] * len(inputs)
    last = (-1, inputs[0].ndim - 1)
    first = others = Usage.WHOLE if usage is Usage.WHOLE else Usage.UNKNOWN
    match op:
        case ElementwiseOperator():
            first = others = Usage.UNKNOWN if _may_drop_a_nan(op, inputs) else usage
        case MatMulOperator() | GemmOperator() | FullyConnectedOperator():
            first = Usage.WHOLE if usage and inputs[1].ndim > 1 else first
        case AlongAxis() if usage and op.axis in last:
            first = Usage.WHOLE
        case SplitOperator() if usage is not Usage.WHOLE and op.axis in last:
            first = min(max(outputs), Usage.EACH_ROW)
        case SliceOperator() if op.axes in [(axis,) for axis in last]:
            first = min(usage, Usage.EACH_ROW)
        case SliceOperator() | TopKOperator():
            first = Usage.UNKNOWN
        case UpdateSliceOperator():
            first = Usage.UNKNOWN
        case _ if op._holds_graphs:
            first = others = Usage.UNKNOWN
        case _ if op._index_inputs and not isinstance(op, SoftmaxCrossEntropyOperator):
            first = others = Usage.UNKNOWN
    return [first, *[others] * (len(inputs) - 1)]


def _may_drop_a_nan(op: ElementwiseOperator, inputs: Sequence[Symbol]) -> bool:
    """Whether `op` may hide a NaN. Our activations and clamps select too, but they keep a NaN."""
    masks = WhereOperator | FormulaOperator | SafeDivideOperator | SafeReciprocalOperator
    if settings.is_ours(op.formula) and not isinstance(op, masks):
        return False
    parts = ordered(op._expressions([x.dtype for x in inputs]))
    return any(part.primitive == "where" for part in parts)


def used_operands(op: Operator, inputs: list[Symbol], g: Symbol, usage: Usage) -> list[Symbol]:
    """A product's `inputs`, without the infinities and NaNs that only meet zeros of `g`."""
    if usage is Usage.WHOLE or not isinstance(op, MatMulOperator | CorrelateOperator):
        return inputs
    (a, b), size = inputs, abs(g)
    if isinstance(op, CorrelateOperator):
        pixels = WindowSumOperator(op.window).spread(size.sum(-1, keepdims=True), a)
        return [without_unused(a, pixels), b]
    size = size[..., None] if b.ndim == 1 else size
    size = size[..., None, :] if a.ndim == 1 else size
    if usage is Usage.UNKNOWN or b.ndim == 1:
        a = without_unused(a, SumToOperator((*a.lengths[:-1], 1))(size))
    if not is_stored(b):  # a weight is packed ahead of the run, which this would prevent
        columns = (*b.lengths[:-2], 1, b.lengths[-1]) if b.ndim > 1 else (1,)
        b = without_unused(b, SumToOperator(columns)(size))
    return [a, b]


def is_stored(x: Symbol) -> bool:
    """Whether `x` only rearranges parameters and constants."""
    while x.operation and isinstance(x.operation.operator, ViewOperator | CastOperator):
        x = x.operation.inputs[0]
    if x.operation and isinstance(x.operation.operator, ConcatOperator):
        return all(map(is_stored, x.operation.inputs))
    return x.role in (Role.PARAMETER, Role.CONSTANT)
