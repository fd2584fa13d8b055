"""Convolution as an implicit GEMM: the patches of the image times the filters.

A has a row for each output pixel, and K runs over the window's *taps* (its positions) and the
channels. Each group of channels is one product. The driver asks `im2col.py` for a block of A at a
time. Under a 1 by 1 window the pixels are their own patches, and nothing is copied.
"""

from __future__ import annotations

from collections.abc import Sequence

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.conv import im2col, winograd
from serrano_py.backends.cpu.conv.filters import Convolution
from serrano_py.backends.cpu.conv.im2col import Image, Patches
from serrano_py.backends.cpu.elementwise.formulas import BoundFormula
from serrano_py.backends.cpu.gemm import driver, formats, microkernel
from serrano_py.backends.cpu.gemm.driver import Gemm, RowBlocking
from serrano_py.backends.cpu.gemm.operands import PackedB, Stack
from serrano_py.backends.cpu.routines import Emitter
from serrano_py.backends.cpu.tiling import Strided
from serrano_py.compiler.winograd import suits_winograd
from serrano_py.core import sizes
from serrano_py.core.dtypes import DType
from serrano_py.core.layout import collapse
from serrano_py.core.sizes import Dim, ceil_divide, product
from serrano_py.operators.convolution import Filtering
from serrano_py.operators.windows import Slide
from serrano_py.plan.steps import View

_MC = 108
#: Filters that fit in this part of the L2 cache need not be shared by many pixels. Then the images
#: are what must come from memory, so a tile is long, and is summed a few rows at a time.
_SMALL_FILTERS_SHARE, _MC_FOR_SMALL_FILTERS = 1 / 8, 24


def launch(
    op: Filtering, x: View, w: View, epilogue: BoundFormula, operands: Sequence[View],
    step: Emitter,
) -> None:  # fmt: skip
    """`operands` are what the `epilogue` writes, and then what it reads."""
    dims, columns, channels = operands[0].dims, w.dims[0] // op.groups, w.dims[1]
    is_wide, is_small = x.dtype.itemsize >= 4, _are_small(w, op.groups, step)
    by_winograd = suits_winograd(op, channels, dims) if is_wide else 0
    # Winograd's method transforms floats, and small filters would be decoded for too few rows.
    prefers_floats = by_winograd != 0 or is_small != 0
    x, b = formats.prepare(Convolution.of(x, w, op.groups, step, prefers_floats), step)
    image, slides = Image.of(x, step), op.window.slides(x.dims[1:-1], dims[1:-1])
    a = _in_place(image, slides, channels) or Patches(
        im2col.gatherer(image, slides, channels), channels, _pitch(b, x.dtype), x.dtype
    )
    if op.window.taps == 1 and isinstance(a, Patches):
        step.missed("1x1 convolution in place", "the image is strided, padded or a slice")
    gemm = Gemm(a, b, (op.groups,), product(dims[:-1]), columns, epilogue.call, side_by_side=True)

    # If the image's size is open, both methods are launched, and one of them gets no tiles.
    if by_winograd != 0 and b.microkernel.routine is not microkernel.multiply:
        by_winograd = 0
        step.missed("Winograd", "the filters are not packed as plain floats")
    elif by_winograd != 0:
        winograd.launch(
            step, gemm, image, slides, (dims[0] * by_winograd, *dims[1:]), epilogue.cost
        )
    elif is_wide and op.window.kernel == (3, 3):
        step.missed("Winograd", "it has a stride, a dilation, groups, or few channels or pixels")
    if by_winograd != 1:
        gemm = gemm._replace(m=gemm.m * (1 - by_winograd))
        images = [each for each in operands if each.dims == dims]
        images += [image.data] if isinstance(a, Stack) else []
        blocking = _blocking(gemm, w, is_small, images)
        driver.launch(step, gemm, blocking, tiling.CONV_FILTERS, epilogue.cost)


def _pitch(b: PackedB, dtype: DType) -> Dim:
    """The words of scratch memory for a row of patches, after which `gather` may store a vector."""
    return ceil_divide(b.kc, b.tile.dtype.itemsize // dtype.itemsize) + b.tile.lanes


def _in_place(image: Image, slides: tuple[Slide, ...], channels: Dim) -> Stack | None:
    """The image as A, if its pixels are evenly spaced and each is its own patch."""
    _, (pitches,) = collapse(image.data.dims[:-1], [(image.batch, *image.strides)])
    if len(pitches) <= 1 and all(s[:5] == (s.length, s.length, 1, 1, 1) for s in slides):
        return Stack(image.data, (channels,), sum(pitches), 1)
    return None


def _are_small(w: View, groups: int, step: Emitter) -> Dim:
    """1 if the filters are one matrix that stays in the cache, and else 0."""
    room = int(_SMALL_FILTERS_SHARE * step.target.l2_bytes) // w.dtype.itemsize
    return 0 if groups > 1 else sizes.apply(_fits, w.size, room, nonnegative=True)


def _blocking(gemm: Gemm, w: View, is_small: Dim, images: Sequence[View]) -> RowBlocking:
    """Tiles of at most `_MC` pixels; or for small filters, long ones that stream the `images`."""
    usual = tiling.block_length(gemm.m, _MC, gemm.b.tile.mr)
    if is_small == 0:
        return RowBlocking(usual, usual)
    height = tiling.split(tiling.CONV_PIXELS, gemm.m, w.size, _MC_FOR_SMALL_FILTERS)
    # Where the filters' size is open, `is_small` is 1 or 0 in each run.
    height, mc = (is_small * n + (1 - is_small) * usual for n in (height, _MC_FOR_SMALL_FILTERS))
    streams = tuple(Strided(x, x.dims[-1]) for x in images if x.layout.is_dense)
    return RowBlocking(height, mc, streams)


def _fits(size: int, room: int) -> int:
    return int(size <= room)
