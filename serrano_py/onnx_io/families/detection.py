"""Pooling regions of an image, and choosing among boxes."""

from typing import Any

from serrano_py.core.dtypes import FLOAT32, INT64
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import mirrors, writes_alike, written_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import detection

mirrors("MaxRoiPool", detection.MaxRoiPoolOperator)
writes_alike("RoiAlign", detection.RoiAlignOperator)


@converts("RoiAlign")
def _read_roi_align(node: OnnxNode) -> Converted:
    mode = node.get("coordinate_transformation_mode", "output_half_pixel")
    op = node.operator(detection.RoiAlignOperator, coordinate_transformation_mode=mode)
    return node.apply(op, *node.inputs)


@converts("NonMaxSuppression", constant_inputs=(3, 4))
def _read_non_max_suppression(node: OnnxNode) -> Converted:
    most = node.input_or_filled(2, (), 0, INT64).astype(INT64)
    limits = most, node.input_or_filled(3, (), 0, FLOAT32), node.optional(4)
    scalars = [limit.reshape(()) for limit in limits if limit is not None]
    op = node.operator(detection.NonMaxSuppressionOperator)
    return node.apply(op, node.input(0), node.input(1), *scalars)


@writes(detection.NonMaxSuppressionOperator)
def _write_non_max_suppression(w: Writer, op: Any, *inputs: Symbol) -> Any:
    typed = map(w.cast, inputs, (FLOAT32, FLOAT32, INT64, FLOAT32, FLOAT32))
    return written_alike("NonMaxSuppression", w, op, *typed)
