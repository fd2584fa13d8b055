"""Convolution, Fourier transforms and the mel scale.

A complex number is a last axis of length 2.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core.assumptions import concrete, is_less, show
from serrano_py.core.cancellation import cancellable_tiles
from serrano_py.core.dtypes import FLOAT64, Array, widened
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import axis_in, integer, is_pending
from serrano_py.core.sizes import Dim
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import widen
from serrano_py.operators.indexing import GatherOperator, ScatterAddOperator, positions
from serrano_py.operators.joining import ConcatOperator, StackOperator
from serrano_py.operators.normalization import check_float
from serrano_py.operators.transcendental import CosOperator, SinOperator
from serrano_py.operators.views import BroadcastOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_TILE_POINTS = 1 << 16  # that NumPy transforms in one call


def _check_signal(x: TensorSpec, *parts: int) -> None:
    """Refuse a signal whose numbers do not have one of these counts of parts."""
    check_float(x)
    if x.ndim < 2 or concrete(x.dims[-1]) not in (None, *parts):
        wanted = " or ".join(map(str, parts))
        raise InputError(f"takes a signal whose last axis is {wanted} long, not {show(x.dims)}.")


def _positive(length: Dim, name: str) -> Dim:
    if is_less(length, 1):
        raise InputError(f"{name} must be at least 1, not {show(length)}.")
    return length


def _numbers(x: Array) -> Array:
    """The signal as real or complex numbers: a view, if its parts lie side by side."""
    wide = x.astype(widened(x.dtype), copy=False)
    if x.shape[-1] == 2:
        wide = wide if wide.strides[-1] == wide.itemsize else wide.copy()
        wide = wide.view(np.result_type(wide, 1j))
    return wide[..., 0]


def _parts(z: Array) -> Array:
    return z[..., None].view(z.real.dtype)


def _two_sided(z: Array, length: int | None, inverse: bool = False) -> Array:
    """The transform with all its bins. A real signal's is its one-sided half and a mirror of that.

    A complex transform would leave rounding errors in the imaginary parts of the first and the
    middle bin, which are exactly 0. Where the real part is negative, the sign of such an error
    decides between a phase of pi and one of -pi.
    """
    if np.iscomplexobj(z):
        return (np.fft.ifft if inverse else np.fft.fft)(z, length)
    length = z.shape[-1] if length is None else length
    half = (np.fft.ihfft if inverse else np.fft.rfft)(z, length)
    mirrored = half[..., (length - 1) // 2 : 0 : -1].conj()
    return np.concatenate([half, mirrored], -1)


def _along_rows(transform: Callable[[Array], Array], z: Array) -> Array:
    """The `transform` of `z`, a few rows at a time, so that it can be cancelled."""
    if z.ndim == 1 or z.size <= _TILE_POINTS:
        return transform(z)
    result = None
    for tile in cancellable_tiles(len(z), max(_TILE_POINTS // z[0].size, 1)):
        rows = _along_rows(transform, z[tile] if tile.stop - tile.start > 1 else z[tile.start])
        if result is None:  # laid out like `z`, whose axes the caller may move back
            result = np.empty_like(z, rows.dtype, shape=(*z.shape[:-1], rows.shape[-1]))
        result[tile] = rows
    assert result is not None
    return result


class ConvolveOperator(Operator):
    """`count` elements of the full convolution of two vectors, from its element `start` on.

    Element i of that is the sum of a[i - j] * v[j], over the j for which both exist. Nothing is
    padded with zeros, since a zero times a NaN would carry that NaN to other results.
    """

    _symbolic_settings = ("start", "count")

    def __init__(self, start: Any, count: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.start, self.count = integer(start, "start"), integer(count, "count")

    def infer(self, a: TensorSpec, v: TensorSpec) -> list[TensorSpec]:
        if (a.ndim, v.ndim, a.dtype) != (1, 1, v.dtype):
            raise InputError(f"takes two vectors of one type, not {a} and {v}.")
        return [a.with_dims([None if is_pending(self.count) else self.count])]

    _infer_open = infer

    def forward(self, a: Array, v: Array) -> list[Array]:
        y, full = np.zeros(self.count, a.dtype), np.convolve(a, v)
        part = full[max(self.start, 0) : max(self.start + self.count, 0)]
        y[max(-self.start, 0) :][: len(part)] = part
        return [y]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        """For each vector, the upstream gradient's correlation with the other."""
        return [
            ConvolveOperator(other.lengths[0] - 1 - self.start, own.lengths[0])(
                *upstream, other[::-1]
            )
            for own, other in (inputs, inputs[::-1])
        ]


class DFTOperator(Operator):
    """The discrete Fourier transform along `axis`, or its inverse.

    If `onesided`, the signal is real and the spectrum lacks its redundant half.
    """

    _symbolic_settings = ("dft_length", "axis")

    def __init__(
        self, dft_length: Any, axis: Any, inverse: bool, onesided: bool, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.dft_length = None if dft_length is None else integer(dft_length, "dft_length")
        self.axis, self.inverse, self.onesided = (
            integer(axis, "axis"),
            bool(inverse),
            bool(onesided),
        )

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        _check_signal(x, *([2 if self.inverse else 1] if self.onesided else [1, 2]))
        to_real = self.onesided and self.inverse
        dims: list[Dim | None] = [*x.dims[:-1], 1 if to_real else 2]
        if is_pending(self.axis):
            return [x.with_dims([*[None] * (x.ndim - 1), dims[-1]])]
        if (axis := axis_in(self.axis, x.ndim)) == x.ndim - 1:
            raise InputError("the last axis holds the parts of each number, and is no signal.")
        dims[axis] = None if is_pending(self.dft_length) else self._result_length(x.dims[axis])
        return [x.with_dims(dims)]

    _infer_open = infer

    def _result_length(self, given: Dim) -> Dim:
        usual = 2 * (given - 1) if self.onesided and self.inverse else given
        length = _positive(usual if self.dft_length is None else self.dft_length, "the length")
        return length // 2 + 1 if self.onesided and not self.inverse else length

    def forward(self, x: Array) -> list[Array]:
        def transform(z: Array) -> Array:
            if not self.onesided:
                return _two_sided(z, self.dft_length, self.inverse)
            return (np.fft.irfft if self.inverse else np.fft.rfft)(z, self.dft_length)

        axis = self.axis % x.ndim
        y = _along_rows(transform, np.moveaxis(_numbers(x), axis, -1))
        return [_parts(np.moveaxis(y, -1, axis))]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        """The adjoint transform, cut or padded to the length of the signal."""
        if not isinstance(self.axis, int):
            raise InputError("has a gradient only along a fixed axis.")
        (x,), g, axis = inputs, widen(*upstream), self.axis % inputs[0].ndim
        given = x.lengths[axis]
        if not self.onesided:
            # The matrix is symmetric, so its adjoint is its conjugate: swap the parts, twice.
            y = DFTOperator(None, axis, self.inverse, False)(g[..., ::-1])[..., ::-1]
            y = y[..., : x.lengths[-1]]
        elif self.inverse:
            length = g.lengths[axis]
            y = DFTOperator(None, axis, False, True)(g)
            y = y * _bin_shares(y, axis, length)
        else:
            length = given if self.dft_length is None else self.dft_length
            y = DFTOperator(length, axis, True, True)(g / _bin_shares(g, axis, length))
        if self.dft_length is None:
            return [y]
        y = y[(*[slice(None)] * axis, slice(given))]
        missing = [*y.lengths[:axis], given - y.lengths[axis], *y.lengths[axis + 1 :]]
        zeros = BroadcastOperator(missing)(x.graph.constant(y.dtype.type(0)))
        return [ConcatOperator(axis)(y, zeros).reshape(x.lengths)]


def _bin_shares(half: Symbol, axis: int, length: Any) -> Symbol:
    """For each bin in half of a spectrum, the fraction of the whole spectrum that it stands for."""
    bins = positions(half, axis, half.ndim)
    is_mirrored: Symbol = (bins != 0) & (2 * bins != length)
    return (is_mirrored.astype(half.dtype) + 1) / half.graph.lift(length).astype(half.dtype)


class STFTOperator(Operator):
    """The Fourier transform of each frame of a signal, times a window as long as the frame.

    The signal is (batch, length, 1), or with 2 for its real and imaginary parts, and is not padded.
    The result is (batch, frames, bins, 2). If `onesided`, it lacks a real signal's redundant bins.
    """

    _symbolic_settings = ("frame_step",)

    def __init__(self, frame_step: Any, onesided: bool = True, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.frame_step, self.onesided = integer(frame_step, "frame_step"), bool(onesided)

    def infer(self, x: TensorSpec, window: TensorSpec) -> list[TensorSpec]:
        check_shape(x, "the signal", None, None, None)
        check_shape(window, "the window", None)
        _check_signal(x, *([1] if self.onesided else [1, 2]))
        (batch, length, _), frame = x.dims, _positive(window.dims[0], "a frame's length")
        if is_less(length, frame):
            raise InputError(f"a frame of {show(frame)} does not fit in {show(x.dims)}.")
        step = None if is_pending(self.frame_step) else _positive(self.frame_step, "frame_step")
        frames = None if step is None else (length - frame) // step + 1
        return [x.with_dims([batch, frames, frame // 2 + 1 if self.onesided else frame, 2])]

    _infer_open = infer

    def forward(self, x: Array, window: Array) -> list[Array]:
        def transform(frames: Array) -> Array:
            # In float32 a nearly constant frame cancels to exactly 0, whose phase, 0 / 0, is NaN.
            windowed = frames * window.astype(FLOAT64)
            return np.fft.rfft(windowed) if self.onesided else _two_sided(windowed, None)

        frames = np.lib.stride_tricks.sliding_window_view(_numbers(x), len(window), axis=1)
        return [_parts(_along_rows(transform, frames[:, :: self.frame_step]))]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (x, window), g = map(widen, inputs), widen(*upstream)
        taps, bins = positions(window, 0, 1), positions(g, 2, 4)
        length = x.graph.lift(window.lengths[0])
        angles = (bins * taps % length).astype(FLOAT64) * (2 * np.pi) / length.astype(FLOAT64)
        cos, sin = (wave(angles).astype(g.dtype) for wave in (CosOperator(), SinOperator()))
        real, imaginary = g[..., 0], g[..., 1]
        parts = StackOperator(-1)(real @ cos - imaginary @ sin, real @ sin + imaginary @ cos)
        for_frames = parts[..., : x.lengths[-1]]
        samples = positions(g, 1, 3) * self.frame_step + taps
        return [
            ScatterAddOperator(x.lengths, 1)(for_frames * window[:, None], samples),
            (for_frames * GatherOperator(1)(x, samples)).sum([0, 1, 3]),
        ]


class MelWeightMatrixOperator(Operator):
    """Triangular filters, evenly spaced in mels, whose corners are rounded down to whole bins."""

    _symbolic_settings = ("num_mel_bins", "dft_length")

    def __init__(self, num_mel_bins: Any, dft_length: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.num_mel_bins = integer(num_mel_bins, "num_mel_bins")
        self.dft_length = integer(dft_length, "dft_length")

    def infer(self, rate: TensorSpec, low: TensorSpec, high: TensorSpec) -> list[TensorSpec]:
        bins = _positive(self.dft_length, "dft_length") // 2 + 1
        return [TensorSpec([bins, self.num_mel_bins], "float32")]

    def _infer_open(self, rate: TensorSpec, low: TensorSpec, high: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec([None, None], "float32")]

    def forward(self, rate: Array, low: Array, high: Array) -> list[Array]:
        if not (0 <= low <= high <= rate / 2 and rate > 0):
            raise InputError(f"{low} to {high} Hz is not a band of a signal sampled at {rate} Hz.")
        first, last = 2595 * np.log10(1 + np.array([low, high], FLOAT64) / 700)
        mels = np.linspace(first, last, self.num_mel_bins + 2, endpoint=False)
        corners = (self.dft_length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
        left, peak, right = corners[:-2], corners[1:-1], corners[2:]
        bins = np.arange(self.dft_length // 2 + 1)[:, None]
        slopes = np.where(
            bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak)
        )
        return [np.where(bins == peak, 1, slopes.clip(0))]
