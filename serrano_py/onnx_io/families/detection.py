"""Pooling regions of an image, and choosing among boxes."""

from serrano_py.core.dtypes import FLOAT32, INT64
from serrano_py.onnx_io.alike import mirrors, writes_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.operators import detection

mirrors("MaxRoiPool", detection.MaxRoiPoolOperator)
writes_alike("RoiAlign", detection.RoiAlignOperator)
writes_alike("NonMaxSuppression", detection.NonMaxSuppressionOperator)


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
