"""Maxima, sums and means over sliding windows of any number of axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core.assumptions import all_fit, show
from serrano_py.core.dtypes import BOOL, FLOAT64, INT64, Array, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import integers
from serrano_py.core.sizes import product
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.creation import FillOperator, RangeOperator
from serrano_py.operators.indexing import check_indices
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.scattering import ScatterNDOperator
from serrano_py.operators.views import BroadcastOperator, SliceOperator
from serrano_py.operators.windows import (
    FoldOperator,
    UnfoldOperator,
    Window,
    channels_first,
    channels_last,
    overlaps,
)
from serrano_py.scalar.numpy_form import lowest

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_NOWHERE = 2**62  # the number of a pixel in the padding, which every real one comes before


class Pooling(Operator):
    """An operator that makes an output pixel from each window, channel by channel."""

    def __init__(self, window: Window, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.window = Window.restored(window)


class WindowReduction(Pooling):
    """A reduction of the pixels under a window, channels last. Padding takes no part in it."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        self.window.check_rank(x)
        return [
            TensorSpec((x.dims[0], *self.window.output_lengths(x.dims[1:-1]), x.dims[-1]), x.dtype)
        ]

    def reduce(self, x: Array, combine: np.ufunc, start: Array) -> list[Array]:
        shape: Any = self.infer(TensorSpec(x.shape, x.dtype))[0].dims
        y = np.full(shape, start)
        for _, outputs, pixels in overlaps(self.window.slides(x.shape[1:-1], shape[1:-1])):
            combine(y[outputs], x[pixels], out=y[outputs])
        return [y]


class WindowSumOperator(WindowReduction):
    def forward(self, x: Array) -> list[Array]:
        return self.reduce(x, np.add, np.zeros((), FLOAT64 if is_float(x.dtype) else x.dtype))

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [self.spread(upstream[0], inputs[0])]

    def spread(self, g: Symbol, x: Symbol) -> Symbol:
        """For each pixel of `x`, the sum of `g` over the output pixels whose windows cover it."""
        shares = BroadcastOperator((self.window.taps, 1))(g[..., None, :])
        return FoldOperator(self.window, x.lengths[1:-1])(shares)


class WindowMaxOperator(WindowReduction):
    """Of several equal maxima the first gets the gradient: the one whose index is reported."""

    def forward(self, x: Array) -> list[Array]:
        return self.reduce(x, np.maximum, np.array(lowest(x.dtype), x.dtype))

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (x,), (y,), (g,) = inputs, outputs, upstream
        pixels, first = _first_maxima(self.window, x, y)
        shares = WhereOperator()(pixels == first, g[..., None, :], 0)
        return [FoldOperator(self.window, x.lengths[1:-1])(shares)]


def _first_maxima(window: Window, x: Symbol, y: Symbol) -> tuple[Symbol, Symbol]:
    """The flat index of the pixel under each tap, and of each window's first that equals `y`."""
    numbers = _numbers(x, x.lengths[1:-1]).reshape(1, *x.lengths[1:-1], 1)
    pixels = UnfoldOperator(window, fill=_NOWHERE)(numbers)
    seen = UnfoldOperator(window)(x)
    candidates = WhereOperator()((seen == y[..., None, :]) | (seen != seen), pixels, _NOWHERE)
    return pixels, candidates.min(-2, keepdims=True)


def _numbers(x: Symbol, lengths: tuple[Any, ...]) -> Symbol:
    """0, 1, 2, ... in a tensor of these lengths, in the graph of `x`."""
    return x.record(RangeOperator(product(lengths), dtype=INT64), [])[0].reshape(lengths)


class MaxPoolOperator(Pooling, Composite):
    """The maximum of each window on (batch, channels, *lengths)."""

    def compose(self, x: Symbol) -> list[Symbol]:
        self.window.check_rank(x.spec)
        y = WindowMaxOperator(self.window)(widen(channels_last(x)))
        return [channels_first(y.astype(x.dtype))]


class MaxPoolIndicesOperator(Composite):
    """Where in the flattened x each maximum of a `MaxPool` is, or -1 if it saw only padding."""

    def __init__(
        self, window: Window, column_major: bool = False, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.window, self.column_major = Window.restored(window), bool(column_major)

    def compose(self, x: Symbol) -> list[Symbol]:
        self.window.check_rank(x.spec)
        image, lengths = widen(channels_last(x)), x.lengths[2:]
        _, first = _first_maxima(self.window, image, WindowMaxOperator(self.window)(image))
        first = index = channels_first(first[..., 0, :])
        if self.column_major:
            rest, index = first, first * 0
            for length in reversed(lengths):
                rest, index = rest // length, index * length + rest % length
        planes = _numbers(x, (*x.lengths[:2], *[1] * len(lengths)))
        return [WhereOperator()(first == _NOWHERE, -1, planes * product(lengths) + index)]


class SumPoolOperator(Pooling, Composite):
    """The sum of each window on (batch, channels, *lengths)."""

    def compose(self, x: Symbol) -> list[Symbol]:
        self.window.check_rank(x.spec)
        x = x.astype(INT64) if x.dtype == BOOL else x
        y = WindowSumOperator(self.window)(widen(channels_last(x)))
        return [channels_first(y.astype(x.dtype))]


class AveragePoolOperator(Composite):
    """The mean of each window. Padding counts as zeros if `count_include_pad`."""

    def __init__(
        self, window: Window, count_include_pad: bool = False, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.window, self.count_include_pad = Window.restored(window), bool(count_include_pad)

    def compose(self, x: Symbol) -> list[Symbol]:
        self.window.check_rank(x.spec)
        if not is_float(x.dtype):
            raise InputError(f"takes floats, not {x.dtype}: cast the input.")
        image = widen(channels_last(x))
        totals = WindowSumOperator(self.window)(image)
        return [channels_first((totals / self._counts(image, totals)).astype(x.dtype))]

    def _counts(self, x: Symbol, totals: Symbol) -> Any:
        window, lengths = self.window, x.lengths[1:-1]
        is_padded = window.same is not None or any(window.before + window.after)
        if not window.ceil and (self.count_include_pad or not is_padded):
            return window.taps
        if self.count_include_pad:  # but not what `ceil` lets hang beyond the padding
            lengths = tuple(map(sum, zip(lengths, window.before, window.after, strict=True)))
            window = window._replace(before=(0,) * len(lengths), after=(0,) * len(lengths))
        (ones,) = x.record(FillOperator((1, *lengths, 1), 1, x.dtype), [])
        trim = SliceOperator([0] * len(lengths), totals.lengths[1:-1], range(1, x.ndim - 1))
        return trim(WindowSumOperator(window)(ones))


class MaxUnpoolOperator(Composite):
    """Zeros of the given shape, with each element of x at its index into them, flattened."""

    _symbolic_settings = ("shape",)
    _index_inputs = (1,)

    def __init__(self, shape: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.shape = integers(shape, "shape")

    def infer(self, x: TensorSpec, indices: TensorSpec) -> list[TensorSpec]:
        check_indices(indices)
        if not all_fit(x.dims, indices.dims) or len(self.shape) != x.ndim:
            raise InputError(
                f"cannot put {show(x.dims)} at {show(indices.dims)} indices of {show(self.shape)}."
            )
        return [TensorSpec(self.shape, x.dtype)]

    def compose(self, x: Symbol, indices: Symbol) -> list[Symbol]:
        (zeros,) = x.record(FillOperator([product(self.shape)], 0, x.dtype), [])
        return [ScatterNDOperator()(zeros, indices[..., None], x).reshape(self.shape)]
