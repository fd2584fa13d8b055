"""Slicing rows before they are computed.

A language model's prefill needs the logits of its last token only, and a classifier reads only the
first token of a text. Everything after the last attention treats each token's row by itself:
products with a weight, norms, activations and residual sums. So the slice is pushed up through all
of that, which saves the product by the vocabulary and most of the last layer.

This is a backward demand analysis. Going up from the slice, each value is wanted either whole or
only in the slice's rows. A node of the second kind is added again for those rows, and the original
is left without a reader. The slice itself ends up on the values where the two kinds meet.
"""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING

from serrano_py.compiler.primitives import can_refuse
from serrano_py.compiler.rewrites.matching import Declined, Node, Outcome, before_regrouping
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dims, nominal
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.integer_products import ByteMatMulOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.reductions import Reduction
from serrano_py.operators.rounding import RoundRowsOperator
from serrano_py.operators.views import BroadcastOperator, ReshapeOperator, SliceOperator

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

_PRODUCTS = MatMulOperator | ByteMatMulOperator
#: The nodes of the graph to look back over, so that planning a chain of slices takes linear time.
_MOST_NODES = 256


def push_through(trace: Trace, node: Node[SliceOperator | GatherOperator]) -> Outcome:
    """f(a @ b, c)[rows] is f(a[rows] @ b, c[rows]), if nothing else reads the other rows."""
    op, (x, *index), (spec,) = node
    axes = (
        [cut.axis for cut in op.cuts(x.spec.dims)] if isinstance(op, SliceOperator) else [op.axis]
    )
    if any(axis % x.ndim == x.ndim - 1 for axis in axes):
        return None  # columns, as where a Split parts queries, keys and values: all are needed
    if x.operation is None or 2 * nominal(spec.size) >= nominal(x.spec.size):
        return None
    if isinstance(x.operation.operator, _PRODUCTS) and x.operation.inputs[1].ndim != 2:
        return Declined("the product's right side is a stack of matrices")
    nodes = _wanted_in_part(trace, x)
    if not any(isinstance(each.operator, _PRODUCTS) for each in nodes):
        return None  # a formula fuses with its slice as it is
    if any(each.ndim for each in index):
        return Declined("its indices are a tensor, and not one number")
    slicer = _Slicer(trace, node)
    for each in nodes:
        with trace.provenance.redoing(each):
            slicer.redo(each)
    return [slicer.sliced[x].reshape(spec.dims)]


def _wanted_in_part(trace: Trace, x: Symbol) -> list[Operation]:
    """The nodes of which a slice of the rows of `x` leaves only those rows to compute, in order.

    Nodes are visited from the latest back, so each comes after all its readers that matter.
    """
    last, provenance = x.operation, trace.provenance
    if last is None or not _row_operands(last):
        return []
    only_for_slice = provenance.read_only_by_origin(_MOST_NODES)

    def can_shrink(made: Operation) -> bool:
        is_free = provenance.may_redo(made) and provenance.origins[made] in only_for_slice
        is_plain = made not in trace.as_written and made.outputs[0] not in trace.constant_exprs
        return is_free and is_plain and bool(_row_operands(made))

    nodes, queue, seen = [], [-last.position], {last}
    in_part = {last} if can_shrink(last) else set()  # the others in the queue are wanted whole
    while in_part:
        made, operands = trace.operations[-heapq.heappop(queue)], []
        if made in in_part:
            in_part.remove(made)
            nodes.append(made)
            operands = _row_operands(made)
        for index, each in enumerate(made.inputs):
            if (maker := each.operation) is None:
                continue
            if maker not in seen:
                seen.add(maker)
                heapq.heappush(queue, -maker.position)
                in_part.update([maker] if can_shrink(maker) else [])
            if index not in operands:
                in_part.discard(maker)
    return nodes[::-1]


def _row_operands(made: Operation) -> list[int]:
    """The inputs that have a row for each of the result's, if no row depends on any other."""
    op, inputs, y = made.operator, made.inputs, made.outputs[0]
    if isinstance(op, _PRODUCTS):
        return [0] if inputs[1].ndim == 2 else []
    if isinstance(op, ReshapeOperator):
        return [] if before_regrouping(y, 1) is None else [0]
    if isinstance(op, Reduction):
        return [0] if op.reduced(y.ndim) == (y.ndim - 1,) else []
    if isinstance(op, FormulaOperator | RoundRowsOperator) and not can_refuse(op):
        return [index for index, x in enumerate(inputs) if x.spec.dims[:-1] == y.spec.dims[:-1]]
    return []


class _Slicer:
    """Adds nodes again for the rows that a slice keeps. They are primitives already."""

    def __init__(self, trace: Trace, node: Node[SliceOperator | GatherOperator]) -> None:
        self._trace, self._node = trace, node
        #: The leading axes of each new value. A product needs at least one.
        self._rows = node.dims[:-1] or (1,)
        self.sliced: dict[Symbol, Symbol] = {}

    def redo(self, made: Operation) -> None:
        op: Operator = made.operator
        dims, (first, *others) = made.outputs[0].spec.dims, made.inputs
        if isinstance(op, ReshapeOperator):
            self.sliced[made.outputs[0]] = self._rows_of(first, first.spec.dims[:-1])
            return
        if not isinstance(op, _PRODUCTS):
            others = [self._rows_of(x, dims[:-1]) for x in others]
        if isinstance(op, FormulaOperator):
            op = FormulaOperator(op.roots, (*self._rows, dims[-1]))
        elif isinstance(op, Reduction):
            op = type(op)([len(self._rows)], keepdims=True)
        specs = [y.spec.with_dims((*self._rows, y.spec.dims[-1])) for y in made.outputs]
        results = self._trace.primitive(op, [self._rows_of(first, dims[:-1]), *others], specs)
        self.sliced.update(zip(made.outputs, results, strict=True))

    def _rows_of(self, value: Symbol, leading: Dims) -> Symbol:
        """The kept rows of an operand, which is broadcast to these `leading` axes."""
        if value in self.sliced:
            return self.sliced[value]
        width = value.spec.dims[-1:]
        if all(length == 1 for length in value.spec.dims[:-1]):  # one row serves all
            return value.reshape(width)
        op, (x, *index), (spec,) = self._node
        spread = BroadcastOperator((*leading, *width))(value).reshape((*x.spec.dims[:-1], *width))
        kept = value.spec.with_dims((*spec.dims[:-1], *width))
        (rows,) = self._trace.primitive(op, [spread, *index], [kept])
        return rows.reshape((*self._rows, *width))
