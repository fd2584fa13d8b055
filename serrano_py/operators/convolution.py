"""Convolutions over any number of axes, and their transposes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Unpack

from serrano_py.core.assumptions import all_fit, fits, show
from serrano_py.core.dtypes import Array, promoted, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options
from serrano_py.core.settings import integer, integers
from serrano_py.core.sizes import product
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.windows import (
    FoldOperator,
    UnfoldOperator,
    Window,
    channels_first,
    channels_last,
    checked,
)

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class Filtering(Operator):
    """The settings of a convolution, whose channels form `groups` that do not mix."""

    def __init__(self, window: Window, groups: int = 1, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.window = Window.restored(window)
        (self.groups,) = checked([integer(groups, "groups")], 1, 1, "groups")

    def check_weight(self, w: TensorSpec) -> None:
        if not all_fit(w.dims[2:], self.window.kernel) or not fits(w.dims[0] % self.groups, 0):
            raise InputError(
                f"the weight must be (a multiple of {self.groups}, any, *{self.window.kernel}),"
                f" not {show(w.dims)}."
            )

    def is_depthwise(self, w: TensorSpec) -> bool:
        """Whether each channel has one filter to itself, so that no matrix product is left."""
        return self.groups > 1 and w.dims[:2] == (self.groups, 1)

    def spread(self, y: Symbol, w: Symbol) -> Symbol:
        """The patches that the filters `w` paint, given how much of each there is at each place."""
        *places, _ = y.lengths
        taps, channels = self.window.taps, w.lengths[1]
        if self.is_depthwise(w.spec):
            return y[..., None, :] * w.reshape(self.groups, taps).T
        filters = w.reshape(self.groups, w.lengths[0] // self.groups, channels, taps).mT
        painted = self._by_group(y) @ filters.reshape(*filters.lengths[:2], taps * channels)
        painted = painted.reshape(self.groups, product(places), taps, channels)
        return painted.transpose(1, 2, 0, 3).reshape(*places, taps, self.groups * channels)

    def _by_group(self, y: Symbol) -> Symbol:
        """An image as (groups, pixels, channels of a group)."""
        *pixels, channels = y.lengths
        return y.reshape(product(pixels), self.groups, channels // self.groups).transpose(1, 0, 2)


class CorrelateOperator(Filtering):
    """Each of the filters (filters, channels, *kernel) times each patch of x, channels last."""

    def infer(self, x: TensorSpec, w: TensorSpec) -> list[TensorSpec]:
        self.window.check_rank(x)
        self.check_weight(w)
        if not fits(x.dims[-1], w.dims[1] * self.groups):
            raise InputError(
                f"the input has {show(x.dims[-1])} channels, but the weight {show(w.dims)}"
                f" with groups={self.groups} needs {show(w.dims[1] * self.groups)}."
            )
        places = self.window.places(x.dims[1:-1])
        return [TensorSpec((x.dims[0], *places, w.dims[0]), promoted(x.dtype, w.dtype))]

    def forward(self, x: Array, w: Array) -> list[Array]:
        (patches,) = UnfoldOperator(self.window).forward(x)
        *places, taps, _ = patches.shape
        count, filters, channels = math.prod(places), w.shape[0] // self.groups, w.shape[1]
        left = patches.reshape(count, taps, self.groups, channels).transpose(2, 0, 3, 1)
        right = w.reshape(self.groups, filters, channels * taps).swapaxes(1, 2)
        y = left.reshape(self.groups, count, channels * taps) @ right
        return [y.swapaxes(0, 1).reshape(*places, w.shape[0])]

    def gradient(
        self, inputs: list[Symbol], outputs: list[Symbol], upstream: list[Symbol]
    ) -> Gradients:
        (x, w), (g,) = inputs, upstream
        for_x = FoldOperator(self.window, x.lengths[1:-1])(self.spread(g, w))
        return [for_x, self._for_weight(UnfoldOperator(self.window)(x), g, w).reshape(w.lengths)]

    def _for_weight(self, patches: Symbol, g: Symbol, w: Symbol) -> Symbol:
        if self.is_depthwise(w.spec):
            return (patches * g[..., None, :]).sum(range(g.ndim - 1)).T
        count, taps, channels = product(g.lengths[:-1]), self.window.taps, w.lengths[1]
        seen = patches.reshape(count, taps, self.groups, channels).transpose(2, 0, 1, 3)
        totals = self._by_group(g).mT @ seen.reshape(self.groups, count, taps * channels)
        return totals.reshape(w.lengths[0], taps, channels).mT


class ConvOperator(Filtering, Composite):
    """ONNX's Conv: x is (batch, channels, *lengths), and w is (filters, channels, *kernel)."""

    def compose(self, x: Symbol, w: Symbol, bias: Symbol | None = None) -> list[Symbol]:
        self.window.check_rank(x.spec)
        dtype = promoted(x.dtype, w.dtype)
        x, w = x.astype(widened(dtype)), w.astype(widened(dtype))
        y = CorrelateOperator(self.window, self.groups)(channels_last(x), w)
        return [channels_first(_biased(y, bias).astype(dtype))]


class ConvTransposeOperator(Filtering, Composite):
    """ONNX's ConvTranspose: the gradient of a convolution for its input.

    The result is longer by `output_padding`. If `lengths` gives its lengths, the window must be
    one that finds its own pads.
    """

    def __init__(
        self,
        window: Window,
        groups: int = 1,
        output_padding: Any = None,
        lengths: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(window, groups, **options)
        rank = len(window.kernel)
        self.output_padding = checked(integers(output_padding, "pads"), rank, 0, "output_padding")
        self.lengths = None if lengths is None else checked(lengths, rank, 0, "output_shape")

    def compose(self, x: Symbol, w: Symbol, bias: Symbol | None = None) -> list[Symbol]:
        self.window.check_rank(x.spec)
        self.check_weight(w.spec)
        if not fits(x.spec.dims[1], w.spec.dims[0]):
            raise InputError(
                f"the input has {show(x.spec.dims[1])} channels, but the weight"
                f" {show(w.spec.dims)} needs {show(w.spec.dims[0])}."
            )
        dtype = promoted(x.dtype, w.dtype)
        x, w = x.astype(widened(dtype)), w.astype(widened(dtype))
        lengths = self.lengths or [self._length(*each) for each in enumerate(x.lengths[2:])]
        fold = FoldOperator(self.window._replace(after=self.output_padding), lengths)
        return [channels_first(_biased(fold(self.spread(channels_last(x), w)), bias).astype(dtype))]

    def _length(self, axis: int, places: Any) -> Any:
        window = self.window
        if window.same is not None:
            return places * window.strides[axis]
        covered = (places - 1) * window.strides[axis] + window.extents[axis]
        return covered + (self.output_padding[axis] - window.before[axis] - window.after[axis])


def _biased(y: Symbol, bias: Symbol | None) -> Symbol:
    if bias is None:
        return y
    if not all_fit(bias.spec.dims, y.spec.dims[-1:]):
        raise InputError(f"the bias must be {show(y.spec.dims[-1:])}, not {show(bias.spec.dims)}.")
    return y + bias.astype(y.dtype)
