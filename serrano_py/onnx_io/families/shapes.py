"""Operators that make, reshape, cut, join and pad tensors."""

from typing import Any

import numpy as np

from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, STRING, is_float
from serrano_py.core.errors import ModelError
from serrano_py.core.settings import length_of
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import mirrors, reads_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Input, Writer, writes
from serrano_py.operators import creation, debugging, joining, padding, views

mirrors("Concat", joining.ConcatOperator)
mirrors("Flatten", views.FlattenOperator)
mirrors("Shape", creation.ShapeOperator)
mirrors("Size", creation.SizeOperator)
reads_alike("Expand", views.BroadcastOperator)
reads_alike("Identity", views.IdentityOperator)
reads_alike("Reshape", views.ReshapeOperator)
reads_alike("Slice", views.SliceOperator)
reads_alike("Tile", joining.TileOperator)
reads_alike("Transpose", views.TransposeOperator)
reads_alike("Unsqueeze", views.UnsqueezeOperator)


@writes(views.BroadcastOperator)
def _write_broadcast(w: Writer, op: views.BroadcastOperator, x: Symbol) -> Any:
    known = op.shape if isinstance(op.shape, tuple) else op.shape.known
    if known is None or 0 not in known:
        return w.node("Expand", x, w.vector(op.shape))
    # ONNX Runtime's optimizer takes an Expand from 1 to 0 for one that does nothing, and drops it.
    # It keeps one that adds an axis.
    ones = (1,) * max(x.ndim + 1 - length_of(op.shape), 1)
    shape = w.node("Concat", w.vector(ones), w.vector(op.shape), axis=0)
    return w.node("Squeeze", w.node("Expand", x, shape), w.vector((0,)))


@writes(views.IdentityOperator, views.StopGradientOperator, debugging.Probe)
def _write_identity(w: Writer, op: Any, x: Symbol, *shown: Symbol) -> Any:
    return w.node("Identity", x)


@writes(views.ReshapeOperator)
def _write_reshape(w: Writer, op: views.ReshapeOperator, x: Symbol) -> Any:
    return w.node("Reshape", x, w.vector(op.shape), allowzero=int(op.allowzero))


@writes(views.SliceOperator)
def written_slice(w: Writer, op: views.Slicing, x: Input) -> Any:
    ends = op.ends
    if isinstance(ends, tuple) and isinstance(op.steps, tuple):
        # ONNX Runtime takes the largest integer to mean "the end" for a negative step too.
        ends = [min(e, 2**62) if step < 0 else e for e, step in zip(ends, op.steps, strict=True)]
    return w.node("Slice", x, *map(w.vector, (op.starts, ends, op.axes, op.steps)))


@writes(joining.TileOperator)
def _write_tile(w: Writer, op: joining.TileOperator, x: Symbol) -> Any:
    return w.node("Tile", x, w.vector(op.repeats))


@writes(views.TransposeOperator)
def _write_transpose(w: Writer, op: views.TransposeOperator, x: Symbol) -> Any:
    return w.node("Transpose", x, perm=op.order(x.ndim) if op.perm else None)


@converts("Squeeze")
def _read_squeeze(node: OnnxNode) -> Converted:
    axes = node.setting("axes")
    absent = axes is None or length_of(axes if not isinstance(axes, int) else (axes,)) == 0
    return node.apply(views.SqueezeOperator(None if absent else axes), node.input(0))


@writes(views.SqueezeOperator, views.UnsqueezeOperator)
def _write_squeeze(w: Writer, op: Any, x: Symbol) -> Any:
    if op.axes is not None and not length_of(op.axes):
        return w.node("Identity", x)
    op_type = "Squeeze" if isinstance(op, views.SqueezeOperator) else "Unsqueeze"
    return w.node(op_type, x, w.vector(op.axes))


@converts("Split")
def _read_split(node: OnnxNode) -> Converted:
    sizes, count = node.setting("split"), len(node.proto.output)
    node.choice("num_outputs", [None, count])
    op = joining.SplitOperator(node["axis"], sizes, count if sizes is None else None)
    return node.apply(op, node.input(0))


@writes(joining.SplitOperator)
def _write_split(w: Writer, op: joining.SplitOperator, x: Symbol) -> Any:
    count = op.parts or length_of(op.sizes)
    return w.node("Split", x, w.vector(op.sizes), outputs=count, axis=op.axis, num_outputs=op.parts)


@converts("Pad", constant_inputs=(2,))
def _read_pad(node: OnnxNode) -> Converted:
    value = node.setting("constant_value", node.get("value", 0))
    mode = node.choice("mode", padding.MODES)
    op = padding.PadOperator(node.setting("pads"), mode, value, node.setting("axes"))
    return node.apply(op, node.input(0))


@writes(padding.PadOperator)
def _write_pad(w: Writer, op: padding.PadOperator, x: Symbol) -> Any:
    value = w.scalar(op.constant_value, x.dtype) if op.mode == "constant" else None
    return w.node("Pad", x, w.vector(op.pads), value, w.vector(op.axes), mode=op.mode)


_CONSTANT_TYPES = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": STRING,
    "value_strings": STRING,
}


@converts("Constant")
def _read_constant(node: OnnxNode) -> Converted:
    given = [(node[name], dtype) for name, dtype in _CONSTANT_TYPES.items() if node.has(name)]
    found = [np.asarray(value, dtype) for value, dtype in given if value is not None]
    if len(found) != 1:
        raise ModelError("must have one value, which is a dense tensor, numbers or strings.")
    return node.graph.constant(found[0])


@converts("ConstantOfShape")
def _read_constant_of_shape(node: OnnxNode) -> Converted:
    return node.apply(creation.FillOperator(node.setting("input"), node.get("value", 0.0)))


@writes(creation.FillOperator)
def _write_fill(w: Writer, op: creation.FillOperator) -> Any:
    return w.node("ConstantOfShape", w.vector(op.shape), value=np.array([op.value]))


@converts("Range", constant_inputs=(0, 1, 2))
def _read_range(node: OnnxNode) -> Converted:
    node.choice("stash_type", [None, 1])
    start, limit, delta = map(node.setting, ("start", "limit", "delta"))
    return node.apply(creation.RangeOperator(start, limit, delta, node.input(0).dtype))


@writes(creation.RangeOperator)
def _write_range(w: Writer, op: creation.RangeOperator) -> Any:
    common = op.dtype in (FLOAT32, FLOAT64, INT32, INT64)
    dtype = op.dtype if common else FLOAT32 if is_float(op.dtype) else INT64
    steps = w.node("Range", *(w.scalar(bound, dtype) for bound in (op.start, op.limit, op.delta)))
    return steps if common else w.cast(steps, op.dtype)


@writes(creation.RankOperator)
def _write_rank(w: Writer, op: creation.RankOperator, x: Symbol) -> Any:
    return w.node("Size", w.node("Shape", x))
