"""Moving pixels between an image's space and its channels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from serrano_py.core.assumptions import fits, show
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Options
from serrano_py.core.settings import integer, one_of
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class PixelShuffle(Composite):
    """An operator on square blocks of pixels, each of which is one pixel of a deeper image."""

    def __init__(self, blocksize: int, mode: str = "DCR", **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.blocksize = integer(blocksize, "blocksize")
        self.mode = one_of(mode, "mode", "DCR", "CRD")
        if self.blocksize < 1:
            raise InputError(f"blocksize must be positive, not {blocksize}.")


class DepthToSpaceOperator(PixelShuffle):
    """Images whose sides are `blocksize` times as long, filled in from the channels.

    With the `mode` "CRD" the channels of a block are neighbours, as in PyTorch's `pixel_shuffle`.
    With "DCR" those of one position in the block are.
    """

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_shape(x, "its input", None, None, None, None)
        (batch, depth, height, width), side = x.dims, self.blocksize
        if not fits(depth % side**2, 0):
            raise InputError(f"{show(depth)} channels do not fill blocks of {side} by {side}.")
        return [x.with_dims([batch, depth // side**2, height * side, width * side])]

    def compose(self, x: Symbol) -> list[Symbol]:
        (batch, depth, height, width), side = x.lengths, self.blocksize
        channels = depth // side**2
        if self.mode == "CRD":
            y = x.reshape(batch, channels, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
        else:
            y = x.reshape(batch, side, side, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
        return [y.reshape(batch, channels, height * side, width * side)]


class SpaceToDepthOperator(PixelShuffle):
    """The inverse of `DepthToSpaceOperator`."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_shape(x, "its input", None, None, None, None)
        (batch, channels, height, width), side = x.dims, self.blocksize
        if not (fits(height % side, 0) and fits(width % side, 0)):
            raise InputError(f"{show(x.dims)} does not divide into blocks of {side} by {side}.")
        return [x.with_dims([batch, channels * side**2, height // side, width // side])]

    def compose(self, x: Symbol) -> list[Symbol]:
        (batch, channels, height, width), side = x.lengths, self.blocksize
        rows, columns = height // side, width // side
        order = [0, 1, 3, 5, 2, 4] if self.mode == "CRD" else [0, 3, 5, 1, 2, 4]
        y = x.reshape(batch, channels, rows, side, columns, side).transpose(order)
        return [y.reshape(batch, channels * side**2, rows, columns)]
