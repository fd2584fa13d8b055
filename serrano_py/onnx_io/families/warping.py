"""Reading images between their pixels, and grids of their coordinates."""

from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import ModelError
from serrano_py.core.inference import check_shape
from serrano_py.core.settings import length_of
from serrano_py.onnx_io.alike import mirrors, writes_alike
from serrano_py.onnx_io.families.windows import window_of
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.operators import warping
from serrano_py.operators.arithmetic import MaxOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.creation import RangeOperator

mirrors("GridSample", warping.GridSampleOperator)
mirrors("Col2Im", warping.Col2ImOperator)
writes_alike("DeformConv", warping.DeformConvOperator)


@converts("DeformConv")
def _read_deform_conv(node: OnnxNode) -> Converted:
    x, weight, mask = node.input(0), node.input(1), node.optional(4)
    op = node.operator(warping.DeformConvOperator, kernel_shape=window_of(node, weight).kernel)
    bias = node.input_or_filled(3, weight.lengths[:1], 0, x.dtype)
    return node.apply(op, x, weight, node.input(2), bias, *([] if mask is None else [mask]))


@converts("AffineGrid")
def _read_affine_grid(node: OnnxNode) -> Converted:
    theta, size, aligned = widen(node.input(0)), node.input(1), bool(node["align_corners"])
    if (rank := length_of(size) - 2) not in (2, 3):
        raise ModelError(f"its size must have 4 or 5 lengths, not {rank + 2}.")
    check_shape(theta.spec, "theta", None, rank, rank + 1)
    theta = theta.reshape([size[0], *[1] * rank, rank, rank + 1])
    grid = theta[..., rank]
    for axis in range(rank):
        length = size[2 + axis]
        steps = RangeOperator(length, dtype=INT64)().reshape([length, *[1] * (rank - axis)])
        span = MaxOperator()(length - aligned, 1).astype(theta.dtype)
        coordinates = (2 * steps + (not aligned)).astype(theta.dtype) / span - 1
        grid = grid + theta[..., rank - 1 - axis] * coordinates
    return grid.astype(node.input(0).dtype)
