"""Moving pixels between an image's space and its channels, and grids of their coordinates."""

from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import ModelError
from serrano_py.core.settings import length_of
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.operators.arithmetic import MaxOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.creation import RangeOperator
from serrano_py.operators.rare.base import check_shape
from serrano_py.operators.views import TransposeOperator


def _block(node: Node) -> tuple[int, bool]:
    """A block's side, and whether the channel varies more slowly than the place in the block."""
    check_shape(node.input(0).spec, "its input", None, None, None, None)
    if (side := node["blocksize"]) < 1:
        raise ModelError(f"its blocksize must be positive, not {side}.")
    return side, node.choice("mode", ["DCR", "CRD"], "DCR") == "CRD"


@converts("DepthToSpace")
def _depth_to_space(node: Node) -> Converted:
    (side, channel_first), x = _block(node), node.input(0)
    batch, depth, height, width = x.lengths
    channels = depth // side**2
    split = [channels, side, side] if channel_first else [side, side, channels]
    order = TransposeOperator([0, 1, 4, 2, 5, 3] if channel_first else [0, 3, 4, 1, 5, 2])
    y = node.apply(order, x.reshape([batch, *split, height, width]))
    return y.reshape([batch, channels, height * side, width * side])


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Converted:
    (side, channel_first), x = _block(node), node.input(0)
    batch, channels, height, width = x.lengths
    rows, columns = height // side, width // side
    order = TransposeOperator([0, 1, 3, 5, 2, 4] if channel_first else [0, 3, 5, 1, 2, 4])
    y = node.apply(order, x.reshape([batch, channels, rows, side, columns, side]))
    return y.reshape([batch, channels * side**2, rows, columns])


@converts("AffineGrid")
def _affine_grid(node: Node) -> Converted:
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
        places = (2 * steps + (not aligned)).astype(theta.dtype) / span - 1
        grid = grid + theta[..., rank - 1 - axis] * places
    return grid.astype(node.input(0).dtype)
