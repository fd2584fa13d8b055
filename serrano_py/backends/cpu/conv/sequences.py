"""The convolution of two vectors of any lengths, as `np.convolve` has it.

The shorter vector gives the *taps*. Each is broadcast, and multiplied by a few vectors of the
longer one, for as many neighbouring results. Nothing is padded, since a zero times an infinite tap
would be NaN: where a tap hangs over an end, a mask leaves it out.

That needs enough results to fill the registers. If few are left and the taps are many, each result
is a dot product instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from serrano_py.backends.cpu.elementwise.elements import across
from serrano_py.backends.cpu.routines import Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import INT32
from serrano_py.core.sizes import ceil_divide, smaller
from serrano_py.operators.signals import ConvolveOperator
from serrano_py.plan.steps import View

_VECTORS = 8  # of results that are summed together
_DOT_VECTORS = 4  # of taps, so that a dot product does not wait for each sum
_FEWEST_FOR_DOTS = 64  # taps
#: So many terms are summed apart and then added to the total, which keeps a long sum accurate.
_CHUNK = 1024


def lower(op: ConvolveOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    (a, v), (y,) = map(step.dense, inputs), outputs
    block = _VECTORS * step.target.lanes(y.dtype)
    units = Units.of(ceil_divide(y.size, block), _VECTORS * (smaller(a.size, v.size) + 4))
    step.launch_over(
        units, convolve, a=a, v=v, lengths=(a.size, v.size), y=y, start=op.start, count=y.size
    )


class _Vectors(NamedTuple):
    """The longer and the shorter, with their lengths."""

    signal: Pointer
    samples: Value
    kernel: Pointer
    taps: Value

    def chunks(
        self, k: Kernel, first: Value, count: int, size: int
    ) -> Iterator[tuple[Value, Value]]:
        """A loop over the taps that meet the signal for any of `count` results from `first` on."""
        begin, end = k.maximum(first - self.samples + 1, 0), k.minimum(first + count, self.taps)
        for chunk in k.blocks(begin, end, size):
            k.leave_if_stopped()
            yield chunk


def convolve(
    k: Kernel, tile: Value, /, a: Pointer, v: Pointer, lengths: tuple[Value, Value], y: Pointer,
    start: Value, count: Value, units: Units,
) -> None:  # fmt: skip
    is_swapped, lanes = lengths[0] < lengths[1], k.target.lanes(y.dtype)
    signal, kernel = (
        k.select(is_swapped, other.integer(), own.integer()).pointer(y.dtype)
        for own, other in [(a, v), (v, a)]
    )
    vectors = _Vectors(signal, k.maximum(*lengths), kernel, k.minimum(*lengths))
    block = _VECTORS * lanes
    for unit in units.in_tile(k, tile):
        first = unit * block
        left = count - first
        by_dots = (left < block) & (vectors.taps >= _FEWEST_FOR_DOTS)
        with k.when(by_dots):
            for index in k.range(first, count):
                y[index] = _dot(k, vectors, start + index, _DOT_VECTORS * lanes)
        with k.when(~by_dots):
            totals = _neighbours(k, vectors, start + first, lanes)
            with k.when(left >= block):
                for i, total in enumerate(totals):
                    (y + (first + i * lanes)).store(total)
            with k.when(left < block):
                for i, total in enumerate(totals):
                    (y + (first + i * lanes)).store(total, k.first_lanes(left - i * lanes, lanes))


def _multiply_add(a: Value, b: Value, total: Value) -> Value:
    return a.fma(b, total) if a.is_float else a * b + total


def _neighbours(k: Kernel, vectors: _Vectors, first: Value, lanes: int) -> list[Value]:
    """Some vectors of the full convolution, from its element `first` on."""
    zeros, block = k.constant(0, vectors.signal.dtype, lanes), _VECTORS * lanes
    totals = [k.variable(zeros) for _ in range(_VECTORS)]
    for begin, count in vectors.chunks(k, first, block, _CHUNK):
        sums = [k.variable(zeros) for _ in range(_VECTORS)]
        for tap in k.range(begin, begin + count):
            weight, sample = vectors.kernel[tap].splat(lanes), first - tap
            sources = [vectors.signal + sample + i * lanes for i in range(_VECTORS)]
            is_clear = (sample >= 0) & (sample + block <= vectors.samples)
            with k.when(is_clear):
                for source, each in zip(sources, sums, strict=True):
                    each.value = _multiply_add(source.load(lanes), weight, each.value)
            with k.when(~is_clear):
                low, high = k.maximum(-sample, 0), k.minimum(vectors.samples - sample, block)
                for i, (source, each) in enumerate(zip(sources, sums, strict=True)):
                    lane = k.iota(lanes, INT32) + i * lanes
                    inside = (lane >= low.to(INT32)) & (lane < high.to(INT32))
                    added = _multiply_add(source.load(lanes, inside), weight, each.value)
                    each.value = k.select(inside, added, each.value)
        for total, each in zip(totals, sums, strict=True):
            total.value = total.value + each.value
    return [total.value for total in totals]


def _dot(k: Kernel, vectors: _Vectors, index: Value, lanes: int) -> Value:
    """One element of the full convolution. The signal is read backwards, a vector at a time."""

    def backwards(x: Value) -> Value:
        return x.shuffle(x, range(lanes)[::-1])

    zeros = k.constant(0, vectors.signal.dtype, lanes)
    total = k.variable(zeros)
    for begin, count in vectors.chunks(k, index, 1, _CHUNK * lanes):
        sums = k.variable(zeros)
        for offset, mask in k.vectors(count, lanes):
            source = vectors.signal + (index - begin - offset - (lanes - 1))
            seen = backwards(source.load(lanes, None if mask is None else backwards(mask)))
            weights = (vectors.kernel + (begin + offset)).load(lanes, mask)
            sums.value = _multiply_add(seen, weights, sums.value)
        total.value = total.value + sums.value
    return across(total.value, Value.__add__)
