"""Operators that make, reshape, cut, index and reduce tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from serrano_py.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, is_float
from serrano_py.core.settings import length_of
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.descriptions import op_type_of
from serrano_py.onnx_io.writer import Input, Writer, writes
from serrano_py.operators import creation, indexing, joining, reductions, views

_FLAT = np.array([-1], INT64)


@writes(views.IdentityOperator, views.StopGradientOperator)
def _identity(w: Writer, op: Any, x: Symbol) -> Any:
    return w.node("Identity", x)


@writes(views.ReshapeOperator)
def _reshape(w: Writer, op: views.ReshapeOperator, x: Symbol) -> Any:
    return w.node("Reshape", x, w.vector(op.shape), allowzero=int(op.allowzero))


@writes(views.FlattenOperator)
def _flatten(w: Writer, op: views.FlattenOperator, x: Symbol) -> Any:
    return w.node("Flatten", x, axis=op.axis)


@writes(views.SqueezeOperator, views.UnsqueezeOperator)
def _squeeze(w: Writer, op: Any, x: Symbol) -> Any:
    if op.axes is not None and not length_of(op.axes):
        return w.node("Identity", x)
    return w.node(op_type_of(op), x, w.vector(op.axes))


@writes(views.TransposeOperator)
def _transpose(w: Writer, op: views.TransposeOperator, x: Symbol) -> Any:
    return w.node("Transpose", x, perm=op.order(x.ndim) if op.perm else None)


@writes(views.BroadcastOperator)
def _broadcast(w: Writer, op: views.BroadcastOperator, x: Symbol) -> Any:
    return w.node("Expand", x, w.vector(op.shape))


@writes(views.SliceOperator)
def _slice(w: Writer, op: views.Slicing, x: Input) -> Any:
    ends = op.ends
    if isinstance(ends, tuple) and isinstance(op.steps, tuple):
        # ONNX Runtime takes the largest integer to mean "the end" for a negative step too.
        ends = [min(e, 2**62) if step < 0 else e for e, step in zip(ends, op.steps, strict=True)]
    return w.node("Slice", x, *map(w.vector, (op.starts, ends, op.axes, op.steps)))


@writes(joining.ConcatOperator)
def _concat(w: Writer, op: joining.ConcatOperator, *inputs: Symbol) -> Any:
    return w.node("Concat", *inputs, axis=op.axis)


@writes(joining.SplitOperator)
def _split(w: Writer, op: joining.SplitOperator, x: Symbol) -> Any:
    count = op.parts or length_of(op.sizes)
    return w.node("Split", x, w.vector(op.sizes), outputs=count, axis=op.axis, num_outputs=op.parts)


@writes(joining.TileOperator)
def _tile(w: Writer, op: joining.TileOperator, x: Symbol) -> Any:
    return w.node("Tile", x, w.vector(op.repeats))


@writes(creation.ShapeOperator)
def _shape(w: Writer, op: creation.ShapeOperator, x: Symbol) -> Any:
    return w.node("Shape", x, start=op.start, end=op.end)


@writes(creation.SizeOperator, creation.RankOperator)
def _size(w: Writer, op: Any, x: Symbol) -> Any:
    return w.node("Size", x if isinstance(op, creation.SizeOperator) else w.node("Shape", x))


@writes(creation.FillOperator)
def _fill(w: Writer, op: creation.FillOperator) -> Any:
    return w.node("ConstantOfShape", w.vector(op.shape), value=np.array([op.value]))


@writes(creation.RangeOperator)
def _range(w: Writer, op: creation.RangeOperator) -> Any:
    common = op.dtype in (FLOAT32, FLOAT64, INT32, INT64)
    dtype = op.dtype if common else FLOAT32 if is_float(op.dtype) else INT64
    steps = w.node("Range", *(w.scalar(bound, dtype) for bound in (op.start, op.limit, op.delta)))
    return steps if common else w.cast(steps, op.dtype)


def as_indices(w: Writer, x: Symbol) -> Input:
    return x if x.dtype == INT32 else w.cast(x, INT64)


@writes(indexing.GatherOperator, indexing.GatherElementsOperator)
def _gather(w: Writer, op: Any, data: Symbol, indices: Symbol) -> Any:
    op_type = "Gather" if isinstance(op, indexing.GatherOperator) else "GatherElements"
    return w.node(op_type, data, as_indices(w, indices), axis=op.axis)


@writes(indexing.GatherNDOperator)
def _gather_nd(w: Writer, op: indexing.GatherNDOperator, data: Symbol, indices: Symbol) -> Any:
    return w.node("GatherND", data, w.cast(indices, INT64), batch_dims=op.batch_dims)


@writes(indexing.NonZeroOperator)
def _nonzero(w: Writer, op: Any, x: Symbol) -> Any:
    return w.node("NonZero", x if x.dtype in (BOOL, FLOAT32, INT32, INT64) else w.cast(x, BOOL))


@writes(indexing.ScatterAddOperator)
def _scatter_add(
    w: Writer, op: indexing.ScatterAddOperator, updates: Symbol, indices: Symbol
) -> Any:
    def pick(places: Input) -> Any:
        return w.node("Gather", places, as_indices(w, indices), axis=op.axis)

    return added_back(w, w.vector(op.shape), pick, updates)


@writes(views.UnsliceOperator)
def _unslice(w: Writer, op: views.UnsliceOperator, x: Symbol) -> Any:
    return added_back(w, w.vector(op.shape), lambda places: _slice(w, op, places), x)


def added_back(w: Writer, shape: Input, pick: Callable[[Input], Input], updates: Symbol) -> Any:
    """The transpose of any `pick` of elements: it is applied to their own places, to find them."""
    zeros = w.node("ConstantOfShape", shape, value=np.zeros(1, updates.dtype))
    places = w.node("Range", np.int64(0), w.node("Size", zeros), np.int64(1))
    picked = pick(w.node("Reshape", places, shape, allowzero=1))
    flat = (w.node("Reshape", each, _FLAT) for each in (zeros, picked, updates))
    return w.node("Reshape", w.node("ScatterElements", *flat, reduction="add"), shape, allowzero=1)


@writes(reductions.Reduction)
def _reduction(w: Writer, op: reductions.Reduction, x: Symbol) -> Any:
    result: DType = op._result_type(x.dtype)
    working = INT32 if result.kind in "biu" and result.itemsize < 4 else result
    none = op.axes is not None and not length_of(op.axes)
    y = w.node(
        op_type_of(op), w.cast(x, working), w.vector(op.axes),
        keepdims=int(op.keepdims), noop_with_empty_axes=int(none) or None,
    )  # fmt: skip
    return y if working == result else w.cast(y, result)


@writes(reductions.SumToOperator)
def _sum_to(w: Writer, op: reductions.SumToOperator, x: Symbol) -> Any:
    shape = w.vector(op.shape)
    padded = w.node("Concat", np.ones(x.ndim - length_of(op.shape), INT64), shape, axis=0)
    differ = w.node("Not", w.node("Equal", padded, w.node("Shape", x)))
    axes = w.node("Reshape", w.node("NonZero", differ), _FLAT)
    total = w.node("ReduceSum", x, axes, keepdims=1, noop_with_empty_axes=1)
    return w.node("Reshape", total, shape, allowzero=1)
