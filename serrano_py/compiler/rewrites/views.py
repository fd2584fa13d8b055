"""Removing views, and moving them to where they cancel, so that none stands in fusion's way."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from serrano_py.compiler.rewrites.matching import (
    Node,
    Outcome,
    before_regrouping,
    input_of,
    reads_rows,
)
from serrano_py.core.assumptions import is_less
from serrano_py.core.operator import Operator
from serrano_py.core.settings import axis_in
from serrano_py.core.sizes import Dims
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import ElementwiseOperator, FormulaOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.reductions import Reduction
from serrano_py.operators.views import (
    BroadcastOperator,
    ReshapeOperator,
    StridedOperator,
    TransposeOperator,
)
from serrano_py.plan.constants import Literal

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

_FEWEST_STRIDED = 1024


def absorb_broadcasts(trace: Trace, node: Node[ElementwiseOperator]) -> Outcome:
    """f(broadcast(x)) is f(x), since a formula broadcasts its inputs to its own shape."""
    sources = [x if (s := input_of(BroadcastOperator, x)) is None else s for x in node.inputs]
    return Node(node.op, sources, node.specs)


def merge_reshapes(trace: Trace, node: Node[ReshapeOperator]) -> Outcome:
    """reshape(reshape(x)) is reshape(x)."""
    source = input_of(ReshapeOperator, node.inputs[0])
    return None if source is None else Node(node.op, [source], node.specs)


def remove_no_op(trace: Trace, node: Node[Operator]) -> Outcome:
    """A node whose result is its only input."""
    if len(node.inputs) != 1:
        return None
    op, (x,), _ = node
    match op:
        case FormulaOperator():
            is_copy = len(op.roots) == 1 and op.roots[0].primitive == "argument"
            is_no_op = is_copy and x.spec.dims == node.dims
        case ReshapeOperator() | BroadcastOperator():
            is_no_op = x.spec.dims == node.dims
        case TransposeOperator():
            is_no_op = op.order(x.ndim) == tuple(range(x.ndim))
        case _:
            is_no_op = isinstance(op, ConcatOperator)
    return [x] if is_no_op else None


def sink_below_matmul(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """reshape(a) @ b is reshape(a @ b), if the reshape only regroups the rows of a.

    Exporters flatten a batch before a Gemm and restore it afterwards. Once the first reshape has
    sunk below the product and its bias, it meets the second, and they cancel.
    """
    a, b = node.inputs
    if b.ndim != 2 or (source := before_regrouping(a, 1)) is None:
        return None
    return [(source @ b).reshape(node.dims)]


def sink_below_elementwise(trace: Trace, node: Node[FormulaOperator]) -> Outcome:
    """f(reshape(x), bias) is reshape(f(x, bias)), if the reshape only regroups the rows of x."""
    if not node.inputs:
        return None
    x, *others = node.inputs
    if x.spec.dims != node.dims or any(each.ndim > 1 for each in others):
        return None
    if (source := before_regrouping(x, 1)) is None:
        return None
    results = trace.add(FormulaOperator(node.op.roots, source.spec.dims), [source, *others])
    return [y.reshape(node.dims) for y in results]


def keep_reduced_axes(trace: Trace, node: Node[FormulaOperator]) -> Outcome:
    """f(squeeze(x)) is squeeze(f(x)), where x is a reduction's result or a product with a vector.

    The formula can then be that product's epilogue. And in `x / norm(x, axis=1)[:, None]` the
    squeeze meets the new axis, they cancel, and all of it is one formula.
    """
    sources = (input_of(ReshapeOperator, x) for x in node.inputs if x.spec.dims == node.dims)
    source = next((x for x in sources if x is not None and _has_reduced_axes(x, node.dims)), None)
    if source is None or reads_rows(node.op):
        return None
    if any(x.spec.dims != node.dims and x.spec.size != 1 for x in node.inputs):
        return None
    inputs = [x.reshape(source.spec.dims if x.spec.dims == node.dims else ()) for x in node.inputs]
    results = trace.add(FormulaOperator(node.op.roots, source.spec.dims), inputs)
    return [y.reshape(node.dims) for y in results]


def _has_reduced_axes(x: Symbol, squeezed: Dims) -> bool:
    maker = None if x.operation is None else x.operation.operator
    if x.ndim <= len(squeezed) or not isinstance(
        maker, Reduction | MatMulOperator | FormulaOperator
    ):
        return False
    return [n for n in x.spec.dims if n != 1] == [n for n in squeezed if n != 1]


def gather_by_strides(trace: Trace, node: Node[GatherOperator]) -> Outcome:
    """Constant indices in even steps, such as those of a signal's frames, only make a view."""
    op, (x, indices), _ = node
    table = trace.constant_exprs.get(indices)
    if not isinstance(table, Literal) or x in trace.constant_exprs or not trace.options.is_for_cpu:
        return None
    if indices.ndim < 2 or (values := table.array).size < _FEWEST_STRIDED:
        return None
    start = int(values.flat[0])
    seconds = np.diag(np.minimum(values.shape, 2) - 1)  # the next element along each axis, if any
    steps = [int(values[tuple(second)]) - start for second in seconds]
    strided = StridedOperator(axis := axis_in(op.axis, x.ndim), start, values.shape, steps)
    if min(start, *steps) < 0 or not np.array_equal(values, strided.indices()):
        return None
    return [strided(x)] if is_less(int(values.flat[-1]), x.spec.dims[axis]) else None
