"""Batching rules for gathers and scatters.

Indices that all rows share only need the axis shifted. Where each row has its own, the rows are put
end to end along the indexed axis, and each row's indices are offset to its part of that. They are
checked first, or one that is out of range would reach into a neighbouring row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from serrano_py.core.dtypes import INT64
from serrano_py.core.settings import axis_in
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.vectorizing.nodes import Node, batches, items, merged, moved
from serrano_py.operators.indexing import (
    CheckedIndexOperator,
    GatherOperator,
    ScatterAddOperator,
    positions,
)
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.scattering import ScatterNDOperator
from serrano_py.operators.updates import PutOperator
from serrano_py.operators.views import BroadcastOperator


def _offset(indices: Symbol, length: Any) -> Symbol:
    """Batched indices into rows of this `length`, as indices into those rows end to end."""
    starts: Symbol = positions(indices, 0, indices.ndim) * length
    checked: Symbol = CheckedIndexOperator()(indices, length)
    return starts + checked


def _unmerged(x: Symbol, size: Any, lengths: Sequence[Any], axis: int) -> Symbol:
    """The inverse of `merged`, for `size` rows of these `lengths`."""
    return moved(x.reshape([*lengths[:axis], size, *lengths[axis:]]), axis, 0)


@batches(GatherOperator)
def _gather(node: Node) -> Sequence[Symbol]:
    (data, indices), axis = node.inputs, axis_in(node.op.axis, node.rows[0].ndim)
    if not node.batched[1]:
        return node.apply(data, indices, axis=axis + 1)
    if node.batched[0]:
        data, indices = merged(data, axis), _offset(indices, data.lengths[axis + 1])
    return [moved(node.apply(data, indices)[0], axis, 0)]


@batches(ScatterAddOperator)
def _scatter_add(node: Node) -> Sequence[Symbol]:
    size, shape, indices = node.batch.size, items(node.op.shape), node.inputs[1]
    axis = axis_in(node.op.axis, len(shape))
    if not node.batched[1]:
        return node.apply(*node.inputs, shape=(size, *shape), axis=axis + 1)
    whole = (*shape[:axis], size * shape[axis], *shape[axis + 1 :])
    (y,) = node.apply(moved(node.stacked(0), 0, axis), _offset(indices, shape[axis]), shape=whole)
    return [_unmerged(y, size, shape, axis)]


@batches(PutOperator)
def _put(node: Node) -> Sequence[Symbol]:
    x, indices, axis = node.stacked(0), node.inputs[1], axis_in(node.op.axis, node.rows[0].ndim)
    rank = node.rows[0].ndim + node.rows[1].ndim - 1
    value = node.aligned(2, rank)
    if not node.batched[1]:
        return node.apply(x, indices, value, axis=axis + 1)
    size, *lengths = x.lengths
    value = moved(value[(None,) * (rank + 1 - value.ndim)], 0, axis)
    (y,) = node.apply(merged(x, axis), _offset(indices, lengths[axis]), value)
    return [_unmerged(y, size, lengths, axis)]


@batches(ScatterNDOperator)
def _scatter(node: Node) -> Sequence[Symbol]:
    """This one takes tuples of coordinates, so the row's number is simply the first of each."""
    data, indices, updates = map(node.stacked, range(3))
    numbers = BroadcastOperator([*indices.lengths[:-1], 1])(positions(indices, 0, indices.ndim))
    return node.apply(data, ConcatOperator(-1)(numbers, indices.astype(INT64)), updates)
