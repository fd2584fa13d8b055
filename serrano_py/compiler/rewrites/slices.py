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
from collections.abc import Container
from typing import TYPE_CHECKING

from serrano_py.compiler.primitives import can_refuse
from serrano_py.compiler.rewrites.matching import Declined, Node, Outcome, before_regrouping
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dims, nominal, product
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
    if x.operation is None or not 0 < 2 * nominal(spec.size) < nominal(x.spec.size):
        return None
    origin, last = trace.provenance.origin, x.operation
    if origin is None or not isinstance(origin.operator, SliceOperator | GatherOperator):
        return None  # a part of a larger node, such as a Split, which may read the other rows too
    only_for_slice = trace.provenance.read_only_by_origin(_MOST_NODES)
    if trace.provenance.origins.get(last) not in only_for_slice:
        return None
    if isinstance(last.operator, _PRODUCTS) and last.inputs[1].ndim != 2:
        return Declined("the product's right side is a stack of matrices")
    nodes = _wanted_in_part(trace, last, only_for_slice)
    if not any(isinstance(each.operator, _PRODUCTS) for each in nodes):
        return None  # a formula fuses with its slice as it is
    if any(each.ndim for each in index):
        return Declined("its indices are a tensor, and not one number")
    slicer = _Slicer(trace, node)
    for each in nodes:
        with trace.provenance.redoing(each):
            slicer.redo(each)
    return [slicer.sliced[x].reshape(spec.dims)]


def _wanted_in_part(
    trace: Trace, last: Operation, only_for_slice: Container[Operation]
) -> list[Operation]:
    """The nodes, up to the `last`, of which only the slice's rows are needed, in order.

    They must stem from nodes of the graph that are there `only_for_slice`. The walk goes from the
    latest node back, so when it comes to one, it has seen all of that one's readers.
    """

    def can_shrink(made: Operation) -> bool:
        provenance = trace.provenance
        is_free = provenance.may_redo(made) and provenance.origins[made] in only_for_slice
        is_plain = made not in trace.as_written and made.outputs[0] not in trace.constant_exprs
        return is_free and is_plain and bool(_row_operands(made))

    found, seen, latest_first = [], set[Operation](), list[int]()
    in_part = set[Operation]()  # of the nodes still to visit, those that no reader wants whole

    def want(made: Operation, is_whole: bool) -> None:
        if made not in seen:
            seen.add(made)
            heapq.heappush(latest_first, -made.position)
            if can_shrink(made):
                in_part.add(made)
        if is_whole:
            in_part.discard(made)

    want(last, is_whole=False)
    while in_part:
        made, by_rows = trace.operations[-heapq.heappop(latest_first)], []
        if made in in_part:
            in_part.remove(made)
            found.append(made)
            by_rows = _row_operands(made)
        for index, x in enumerate(made.inputs):
            if x.operation is not None:
                want(x.operation, is_whole=index not in by_rows)
    return found[::-1]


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
        if value.spec.dims[:-1] != leading and product(value.spec.dims[:-1]) == 1:  # a bias
            return value.reshape(width)
        op, (x, *index), (spec,) = self._node
        spread = BroadcastOperator((*leading, *width))(value).reshape((*x.spec.dims[:-1], *width))
        kept = value.spec.with_dims((*spec.dims[:-1], *width))
        (rows,) = self._trace.primitive(op, [spread, *index], [kept])
        return rows.reshape((*self._rows, *width))
