"""Operators in which channels do not mix: pooling, depthwise convolution and folding.

Each pixel of the result combines a few pixels of the input. The kernel lists where those are, and
then runs along the channels, so that borders and strides cost nothing in the inner loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from serrano_py.backends.cpu import convolution, filters, formulas
from serrano_py.backends.cpu.elements import Total
from serrano_py.backends.cpu.patches import MOST_LANES, Image, is_inside, origins
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.rows import Block
from serrano_py.compiler.fused import FusedWindowOperator, Windowed
from serrano_py.core.dtypes import BOOL, INT64
from serrano_py.core.sizes import Dims, ceil_divide, larger, product, round_up
from serrano_py.core.specs import TensorSpec
from serrano_py.jit.values import Pointer, Value
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.pooling import WindowMaxOperator
from serrano_py.operators.windows import FoldOperator, Slide
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import argument
from serrano_py.scalar.numpy_form import lowest

_TILE_ELEMENTS = 1 << 16  # that a tile reads
_UNROLL = 4  # vectors whose totals do not wait for one another


def lower(op: FusedWindowOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    first, x, dims = op.first, inputs[0], outputs[0].dims
    epilogue = formulas.bind(op.epilogue, dims, [Block(x.dtype), *inputs[op.count :]], outputs)
    if not isinstance(first, CorrelateOperator):
        _launch(op, x, None, dims, epilogue, step)
    elif first.is_depthwise(TensorSpec(inputs[1].dims, x.dtype)):
        _launch(op, x, filters.packed(inputs[1], first.groups, 1, step), dims, epilogue, step)
    else:
        convolution.launch(first, x, inputs[1], dims, epilogue, step)


def lower_alone(op: Windowed, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    lower(FusedWindowOperator(op, (argument(0, outputs[0].dtype),)), inputs, outputs, step)


def _launch(
    op: FusedWindowOperator, x: View, weights: View | None, dims: Dims, epilogue: formulas.Rows,
    step: Emitter,
) -> None:  # fmt: skip
    window, folds = op.first.window, isinstance(op.first, FoldOperator)
    lengths = (dims[1:-1], x.dims[1:-2]) if folds else (x.dims[1:-1], dims[1:-1])
    rows, pitch = product(dims[:-1]), round_up(larger(dims[-1], 1), MOST_LANES)
    height = ceil_divide(_TILE_ELEMENTS, pitch * window.taps)
    step.launch(
        Call(
            combine, kind="max" if isinstance(op.first, WindowMaxOperator) else "sum", folds=folds,
            image=Image.of(x, step), weights=weights, slides=window.slides(*lengths), rows=rows,
            channels=dims[-1], height=height, pitch=pitch, epilogue=epilogue.call,
        ),
        tiles=ceil_divide(rows, height),
        scratch=(height + 1) * pitch * x.dtype.itemsize + window.taps * INT64.itemsize,
        cost=rows * pitch * (window.taps + epilogue.cost) // 8,
    )  # fmt: skip


def combine(
    k: Kernel, tile: Value, /, kind: str, folds: bool, image: Image, weights: Pointer | None,
    slides: tuple[Slide, ...], rows: Value, channels: Value, height: Value, pitch: Value,
    epilogue: Routine,
) -> None:  # fmt: skip
    """`height` pixels of the result, which wait `pitch` apart in scratch for the epilogue."""
    dtype, first = image.data.dtype, tile * height
    block, count = k.scratch(dtype), k.minimum(height, rows - first)
    sources = _Sources(k, image, slides, block + height * pitch, pitch, kind)
    pixels = _Odometer(k, first, [s.length if folds else s.places for s in slides])
    lanes = k.target.vector_bytes // max(dtype.itemsize, 4)
    for row in k.range(0, count):
        k.leave_if_stopped()
        batch, *pixel = pixels.coordinates
        base = (sources.covering if folds else sources.under)(batch, pixel)
        for channel, width, mask in _spans(k, channels, lanes):
            if weights is None:
                total = Total(k, kind, dtype, width)
                for _, offset in sources.each():
                    total.take((base + (offset + channel)).load(width, mask))
                result = total.by_lane.to(dtype)
            else:
                running = k.variable(k.constant(0, dtype, width))
                for tap, offset in sources.each():
                    weight = (weights + (tap * channels + channel)).load(width, mask)
                    seen = (base + (offset + channel)).load(width, mask)
                    running.value = seen.fma(weight, running.value)
                result = running.value
            (block + (row * pitch + channel)).store(result)
        pixels.advance()
    epilogue(first, count, 0, channels, block, pitch, 0)


def _spans(k: Kernel, length: Value, lanes: int) -> Iterator[tuple[Value, int, Value | None]]:
    """Loops over several vectors at a time, then single ones, and then the masked tail."""
    wide = length & -(_UNROLL * lanes)
    for index in k.range(0, wide, _UNROLL * lanes):
        yield index, _UNROLL * lanes, None
    for index, mask in k.vectors(length - wide, lanes):
        yield wide + index, lanes, mask


class _Odometer:
    """The coordinates of one element after another, with divisions only for the first."""

    def __init__(self, k: Kernel, first: Value, lengths: Sequence[Value]) -> None:
        """There is no length for the first coordinate, which never turns over."""
        self._k, self._lengths = k, lengths
        self._digits = [k.variable(digit) for digit in k.unravel(first, [first, *lengths])]

    @property
    def coordinates(self) -> list[Value]:
        return [digit.value for digit in self._digits]

    def advance(self) -> None:
        carry = self._k.size(1)
        for digit, length in zip(self._digits[:0:-1], self._lengths[::-1], strict=True):
            raised = digit.value + carry
            digit.value = self._k.select(raised == length, 0, raised)
            carry = self._k.size(raised == length)
        self._digits[0].value = self._digits[0].value + carry


def _each_tap(k: Kernel, slides: Sequence[Slide]) -> Iterator[list[Value]]:
    """Nested loops over a window, whose body gets the tap's distances from the first."""
    if not slides:
        yield []
        return
    for outer in _each_tap(k, slides[:-1]):
        for tap in k.range(0, slides[-1].taps):
            yield [*outer, tap * slides[-1].dilation]


class _Sources:
    """The list of the pixels that make up one pixel of the result, as offsets from a base.

    A tap in the padding is listed too. It reads a blank pixel, which is in scratch memory.
    """

    def __init__(
        self, k: Kernel, image: Image, slides: Sequence[Slide], blank: Pointer, pitch: Value,
        kind: str,
    ) -> None:  # fmt: skip
        self._k, self._image, self._slides, self._blank = k, image, slides, blank
        self._offsets, self._count = (blank + pitch).retyped(INT64), k.variable(0)
        self._was_clear = k.variable(k.constant(False, BOOL))
        for index in k.range(0, pitch):
            blank[index] = lowest(blank.dtype) if kind == "max" else 0

    def each(self) -> Iterator[tuple[Value, Value]]:
        for index in self._k.range(0, self._count.value):
            yield index, self._offsets[index]

    def under(self, batch: Value, place: list[Value]) -> Pointer:
        """List the pixels under a window. Away from the borders the list stays as it is."""
        k, image, corner = self._k, self._image, origins(place, self._slides)
        base: Pointer = image.data + (batch * image.batch + k.offset(corner, image.strides))
        last = [(slide.taps - 1) * slide.dilation for slide in self._slides]
        is_clear = self._is_inside(corner, [0] * len(last)) & self._is_inside(corner, last)
        with k.when(~(is_clear & self._was_clear.value)):
            blank = (self._blank.integer() - base.integer()) // base.dtype.itemsize
            self._count.value = 0
            for shifts in _each_tap(k, self._slides):
                offset = k.offset(shifts, image.strides)
                self._append(k.select(self._is_inside(corner, shifts), offset, blank))
        self._was_clear.value = is_clear
        return base

    def covering(self, batch: Value, pixel: list[Value]) -> Pointer:
        """List the taps that fall on a pixel, in an image of patches."""
        *strides, between_taps = self._image.strides
        self._count.value = 0
        for places, tap in self._each_cover(pixel):
            self._append(self._k.offset(places, strides) + tap * between_taps)
        base: Pointer = self._image.data + batch * self._image.batch
        return base

    def _each_cover(self, pixel: list[Value]) -> Iterator[tuple[list[Value], Value]]:
        """Nested loops over the places whose windows have a tap on `pixel`, and that tap."""
        k = self._k
        if not pixel:
            yield [], k.size(0)
            return
        slide = self._slides[len(pixel) - 1]
        padded = pixel[-1] + slide.before
        earliest = k.maximum(padded - (slide.taps - 1) * slide.dilation, 0)
        first = (earliest + slide.stride - 1) // slide.stride
        end = k.minimum(padded // slide.stride + 1, slide.places)
        for places, tap in self._each_cover(pixel[:-1]):
            for place in k.range(first, end):
                distance = padded - place * slide.stride
                with k.when(distance % slide.dilation == 0):
                    yield [*places, place], tap * slide.taps + distance // slide.dilation

    def _is_inside(self, corner: list[Value], shifts: Sequence[Value | int]) -> Value:
        inside = self._k.constant(True, BOOL)
        for origin, shift, slide in zip(corner, shifts, self._slides, strict=True):
            inside &= is_inside(origin + shift, slide.length)
        return inside

    def _append(self, offset: Value) -> None:
        self._offsets[self._count.value] = offset
        self._count.value = self._count.value + 1
