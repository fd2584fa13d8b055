"""Batching rules for the families of operators that take no indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from serrano_py.core.settings import is_pending, length_of
from serrano_py.graph.autodiff import UpstreamOperator
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.vectorizing.nodes import Node, batches, items, merged
from serrano_py.numpy_api.subscripts import MaskOperator
from serrano_py.operators import (
    convolution,
    creation,
    distributions,
    dropout,
    joining,
    normalization,
    pooling,
    ranking,
    reductions,
    signals,
    trees,
    views,
    windows,
)
from serrano_py.operators.activations import PReluOperator
from serrano_py.operators.elementwise import ElementwiseOperator, FormulaOperator
from serrano_py.operators.indexing import CheckedClassOperator
from serrano_py.operators.linalg.base import MatrixOperator
from serrano_py.operators.linalg.determinants import CofactorsDerivativeOperator
from serrano_py.operators.linalg.pseudoinverse import PseudoinverseOperator, TripleProductOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.losses import SoftmaxCrossEntropyOperator
from serrano_py.operators.requirements import RequireOperator
from serrano_py.operators.resizing import Resampling

Results = Sequence[Symbol] | None


@batches(ElementwiseOperator, CheckedClassOperator, MatrixOperator, TripleProductOperator)
@batches(views.BroadcastOperator, views.IdentityOperator, views.StopGradientOperator)
def _broadcasting(node: Node) -> Results:
    """Leading axes broadcast, so the batch is one more of them."""
    if isinstance(node.op, FormulaOperator) and node.op.shape is not None:
        return None
    rank = max(x.ndim for x in (*node.rows, *node.outputs))
    return node.apply(*(node.aligned(index, rank) for index in range(len(node.inputs))))


@batches(PReluOperator)
def _broadcasting_to_the_first(node: Node) -> Results:
    return node.apply(node.stacked(0), node.aligned(1, node.rows[0].ndim))


@batches(SoftmaxCrossEntropyOperator, UpstreamOperator)
@batches(PseudoinverseOperator, CofactorsDerivativeOperator)
def _with_equal_leading_axes(node: Node) -> Results:
    return node.apply(*map(node.stacked, range(len(node.inputs))))


@batches(RequireOperator)
def _requirement(node: Node) -> Results:
    """The condition may have any shape, and must hold in every row."""
    return node.apply(*node.inputs)


@batches(ranking.SearchSortedOperator)
def _search(node: Node) -> Results:
    return None if node.batched[0] else node.apply(*node.inputs)


@batches(creation.Measure, creation.FillLike, MaskOperator)
def _reading_a_shape(node: Node) -> Results:
    """Only the shape of the last input is read, and all its rows have the same."""
    return None if any(node.batched[:-1]) else node.apply(*node.inputs[:-1], node.blank(-1))


@batches(reductions.Reduction, reductions.Cumulative, ranking.ArgExtreme, ranking.TopKOperator)
@batches(normalization.AlongAxis, normalization.TrailingNorm, signals.DFTOperator, Resampling)
@batches(views.Slicing, joining.ConcatOperator, joining.SplitOperator)
def _along_axes(node: Node) -> Results:
    """The same operator, with each axis that counts from the front shifted by one."""
    op, rank = node.op, node.rows[0].ndim
    name = "axis" if hasattr(op, "axis") else "axes"
    if is_pending(axes := getattr(op, name)):
        return None
    if axes is None:
        axes = range(length_of(op.starts) if isinstance(op, views.Slicing) else rank)
    changes: dict[str, Any] = {
        name: axes + (axes >= 0) if name == "axis" else tuple(a + (a >= 0) for a in axes)
    }
    if isinstance(op, views.UnsliceOperator):
        changes["shape"] = (node.batch.size, *items(op.shape))
    # Further inputs, such as a norm's weight, broadcast against the first. A Concat's do not.
    others = (
        node.stacked(index) if isinstance(op, joining.ConcatOperator) else node.aligned(index, rank)
        for index in range(1, len(node.inputs))
    )
    return node.apply(node.stacked(0), *others, **changes)


@batches(views.TransposeOperator)
def _transpose(node: Node) -> Results:
    order = node.op.order(node.rows[0].ndim)
    return [node.inputs[0].transpose([0, *(axis + 1 for axis in order)])]


@batches(views.Reshaping)
def _reshape(node: Node) -> Results:
    """An open shape is found on a blank row, since -1 would be ambiguous in an empty batch."""
    lengths = node.outputs[0].spec.dims
    if not all(isinstance(length, int) for length in lengths):
        lengths = node.apply(node.blank(0))[0].lengths
    return [node.inputs[0].reshape([node.batch.size, *lengths])]


@batches(reductions.SumToOperator)
def _sum_to(node: Node) -> Results:
    size, shape = node.batch.size, items(node.op.shape)
    summed_away = [1] * (node.rows[0].ndim - len(shape))
    (y,) = node.apply(*node.inputs, shape=(size, *summed_away, *shape))
    return [y.reshape([size, *shape]) if summed_away else y]


@batches(MatMulOperator)
def _product(node: Node) -> Results:
    """A batch of vectors is a matrix, so with a shared operand it makes one plain product."""
    (a, b), (left, right) = node.inputs, (row.ndim for row in node.rows)
    if not node.batched[1] and right <= 2:
        return node.apply(a, b)
    if not node.batched[0] and left <= 2 and right == 1:
        return node.apply(b, a.T)
    # Otherwise vectors become matrices, as in np.matmul, and the batch is a leading axis.
    rank = max(left, right, 2)
    a = node.aligned(0, rank)
    if right > 1:
        b = node.aligned(1, rank)
    elif node.batched[1]:
        b = node.aligned(1, rank - 1)[..., None]
    (y,) = node.apply(a, b)
    added = [-2] * (left == 1 and node.batched[0]) + [-1] * (right == 1 and node.batched[1])
    return [views.SqueezeOperator(added)(y) if added else y]


@batches(convolution.ConvOperator, convolution.ConvTransposeOperator, convolution.CorrelateOperator)
@batches(pooling.Pooling, pooling.AveragePoolOperator, normalization.ChannelNorm)
@batches(windows.UnfoldOperator, windows.FoldOperator, signals.STFTOperator)
@batches(trees.TreeEnsembleOperator)
def _with_a_batch_axis(node: Node) -> Results:
    """The operator has a batch axis of its own, into which ours is folded if weights are shared."""
    x, *weights = node.inputs
    if any(node.batched[1:]):
        return None
    (y,) = node.apply(merged(x), *weights)
    return [y.reshape([*x.lengths[:2], *y.lengths[1:]])]


@batches(distributions.Distribution)
def _draw(node: Node) -> Results:
    """One larger draw. That would change a traced seed's numbers, and Glorot's variance."""
    if node.op.has_traced_seed or isinstance(node.op, distributions.GlorotUniformOperator):
        return None
    shape = items(node.op.shape)
    bounds = (node.aligned(index, len(shape)) for index in range(len(node.inputs)))
    return node.apply(*bounds, shape=(node.batch.size, *shape))


@batches(dropout.DropoutOperator)
def _dropout(node: Node) -> Results:
    if node.op.has_traced_seed or any(node.batched[1:]):
        return None
    return node.apply(node.stacked(0), *node.inputs[1:])
