"""Canonical forms: of all the ways to spell an operation, the one that later passes know."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import Node, Outcome
from serrano_py.core.dtypes import FLOAT64, INT32, is_float, widened
from serrano_py.core.layout import SHORT
from serrano_py.graph import factorizations
from serrano_py.operators.elementwise import ElementwiseOperator, FormulaOperator, renumbered
from serrano_py.operators.indexing import GatherElementsOperator
from serrano_py.operators.linalg.base import InterleavedOperator, MatrixOperator
from serrano_py.operators.linalg.qr import QROperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.ranking import ArgMaxOperator, SortOperator, TopKOperator
from serrano_py.operators.reductions import ReduceMeanOperator, Reduction, is_ordered
from serrano_py.operators.views import ReshapeOperator, Reshaping
from serrano_py.scalar.simplification import simplified

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

_MOST_UNROLLED = 4


def elementwise(trace: Trace, node: Node[ElementwiseOperator]) -> Outcome:
    """A simplified formula, in which the scalars that are known have become constants."""
    roots, used = renumbered(simplified(node.op._expressions_at(node.inputs)))
    return Node(FormulaOperator(roots, node.dims), [node.inputs[i] for i in used], node.specs)


def reshape(trace: Trace, node: Node[Reshaping]) -> Outcome:
    """Flatten, Squeeze, Identity and the like are each a Reshape to a shape that is spelt out."""
    return Node(ReshapeOperator(node.dims, allowzero=True), node.inputs, node.specs)


def matmul(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """A product of matrices, or of stacks of them, of one type that has a micro-kernel.

    A sum of small integers wraps round to the same number if it is taken in int32 and cast back.
    """
    (a, b), dtype = node.inputs, node.specs[0].dtype
    is_small_integer = dtype.kind in "biu" and dtype.itemsize < 4 and trace.options.is_for_cpu
    wide = INT32 if is_small_integer else widened(dtype)
    if not a.dtype == b.dtype == wide:
        return [(a.astype(wide) @ b.astype(wide)).astype(dtype)]
    if a.ndim == 1 or b.ndim == 1:
        matrix = (a[None] if a.ndim == 1 else a) @ (b[:, None] if b.ndim == 1 else b)
        return [matrix.reshape(node.dims)]
    return Node(MatMulOperator(), node.inputs, node.specs)


def unroll_matmul(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """Many points by a small matrix, as a sum of a few outer products: one elementwise formula."""
    (a, b), depth = node.inputs, node.inputs[0].spec.dims[-1]
    if not (trace.options.is_for_cpu and isinstance(depth, int) and 0 < depth <= _MOST_UNROLLED):
        return None
    if sum(isinstance(n, int) and n <= SHORT for n in node.dims[-2:]) != 1:
        return None
    terms = (a[..., index : index + 1] * b[..., index : index + 1, :] for index in range(depth))
    return [functools.reduce(operator.add, terms)]


def reduction(trace: Trace, node: Node[Reduction]) -> Outcome:
    """Reductions that each take one run of adjacent axes, keep those axes, and change no type."""
    op, (x,), (spec,) = node
    kind = next(kind for kind in type(op).__mro__ if kind.__module__ == Reduction.__module__)
    axes = op.reduced(x.ndim)
    wide = FLOAT64 if kind is ReduceMeanOperator and not is_float(x.dtype) else widened(spec.dtype)
    if not axes:
        return [x.astype(spec.dtype)]
    are_adjacent = axes[-1] - axes[0] < len(axes)
    if x.dtype == wide == spec.dtype and op.keepdims and are_adjacent:
        return Node(kind(axes, keepdims=True), [x], [spec])
    if is_ordered(op, x.dtype) and not are_adjacent:
        # A product of one run at a time could overflow where the running product does not.
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        together = x.transpose([*kept, *axes])
        return [trace.add(kind(range(len(kept), x.ndim)), [together])[0].reshape(spec.dims)]
    y, run = x.astype(wide), []
    for axis in reversed(axes):
        run.append(axis)
        if axis - 1 not in axes:
            (y,), run = trace.add(kind(run, keepdims=True), [y]), []
    return [y.astype(spec.dtype).reshape(spec.dims)]


def skip_q(trace: Trace, node: Node[QROperator]) -> Outcome:
    """Forming Q takes longer than finding R. A Q that nothing reads is dropped with its node."""
    op, inputs, _ = node
    if (
        op.mode != "reduced"
        or not trace.provenance.is_unread(0)
        or factorizations.suits_kernels(op, inputs)
    ):
        return None
    return [trace.primitive(*node)[0], QROperator("r")(*inputs)]


def interleave_matrices(trace: Trace, node: Node[MatrixOperator]) -> Outcome:
    """The CPU has a kernel for the commonest operators on the smallest matrices."""
    if not (trace.options.is_for_cpu and factorizations.fits_in_lanes(node.op, node.inputs)):
        return None
    return Node(InterleavedOperator(node.op), node.inputs, node.specs)


def sort(trace: Trace, node: Node[TopKOperator]) -> Outcome:
    """The top k of k elements are a sort and an argsort, and mostly only one of them is read."""
    (x,), op = node.inputs, node.op
    if node.dims != x.spec.dims:
        return None
    return [SortOperator(op.axis, op.largest, gives_indices)(x) for gives_indices in (False, True)]


def top_one(trace: Trace, node: Node[TopKOperator]) -> Outcome:
    """The largest alone is an argmax. In both, NaN beats a number and the first of equals wins."""
    (x,), op = node.inputs, node.op
    if not op.largest or node.dims[op.axis] != 1:
        return None
    indices = ArgMaxOperator(op.axis, keepdims=True)(x)
    return [GatherElementsOperator(op.axis)(x, indices), indices]


def inline_factorization(trace: Trace, node: Node[MatrixOperator]) -> Outcome:
    """For small matrices, a scan over the columns takes less time than a call of LAPACK."""
    if not factorizations.suits_kernels(node.op, node.inputs):
        return None
    return factorizations.composed(node.op, trace, *node.inputs)
