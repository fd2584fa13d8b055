"""Products of a tolerant weight of 2 or 4 bits, for which the left side is rounded to int8.

Each block of a row gets a scale of its own, so a block's sum is one of integers:

    sum(x * (level - zero) * scale) = (sum(q * level) - zero * sum(q)) * x_scale * scale

A row is rounded by itself, and its blocks are added in order, whatever rows are beside it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from serrano_py.backends.cpu import dots, elements, panels, products
from serrano_py.backends.cpu.dots import Dot
from serrano_py.backends.cpu.formulas import Rows
from serrano_py.backends.cpu.narrow_matmul import FETCHED_AHEAD, read_factors
from serrano_py.backends.cpu.narrow_weights import NarrowWeight, PackNarrowOperator
from serrano_py.backends.cpu.panels import Tile
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.rows import Template
from serrano_py.core.dtypes import CACHE_LINE, FLOAT32, INT32, DType
from serrano_py.core.sizes import Dims, ceil_divide, product
from serrano_py.jit.values import BYTE, Pointer, Value
from serrano_py.operators.quantization import INT8
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import Scalar, cast

#: The words before a rounded block's bytes: its scale, and their sum as a float.
_HEADER = 2
_WORD = INT32.itemsize
_LONGEST_RUN = 32  # elements of a block that are spelt out in the code
_ROUNDED_IN_A_TILE = 1 << 14


@dataclass(frozen=True)
class _Blocks:
    """What the code knows of a weight's blocks."""

    size: int
    #: How many levels share a byte.
    group: int
    factors: tuple[DType, ...]
    zero_and_scale: Template

    @property
    def run(self) -> int:
        return min(self.size, _LONGEST_RUN)

    @property
    def words(self) -> int:
        """Of a rounded block."""
        return _HEADER + self.size // _WORD


def suits(weight: NarrowWeight) -> bool:
    is_in_bytes = weight.operands[0].spec.dtype == BYTE and weight.encoding.group > 1
    return weight.is_tolerant and is_in_bytes and bool(_zero_and_scale(weight.encoding.formula))


def launch(step: Emitter, weight: NarrowWeight, a: View, dims: Dims, epilogue: Rows) -> None:
    encoding, dot = weight.encoding, dots.of_bytes(step.target)
    template = Template(_zero_and_scale(encoding.formula), frozenset())
    blocks = _Blocks(weight.block, encoding.group, encoding.factors, template)
    tile = Tile(FLOAT32, step.target.lanes(FLOAT32), vectors=2, rows=4)
    b, count, block_bytes = weight.packed(PackNarrowOperator(encoding, True, tile.width, _WORD))
    summation = Call(
        sum_block, tile=tile, dot=dot, blocks=blocks, count=count, block_bytes=block_bytes
    )
    depth = count * blocks.size // 2  # twice the instructions, for decoding and scaling
    products.launch(step, tile, depth, summation, _rounded(a, blocks, step), b, dims, epilogue)


def _zero_and_scale(formula: Scalar) -> tuple[Scalar, ...]:
    """Of (level - zero) * scale, with whatever casts. Nothing, if it was simplified from that."""

    def uncast(x: Scalar) -> Scalar:
        return uncast(x.args[0]) if x.primitive == "cast" else x

    scaled = uncast(formula)
    if scaled.primitive != "multiply" or (steps := uncast(scaled.args[0])).primitive != "subtract":
        return ()
    return cast(steps.args[1], FLOAT32), cast(scaled.args[1], FLOAT32)


def _rounded(a: View, blocks: _Blocks, step: Emitter) -> View:
    *outer, depth = a.dims
    words, rows = ceil_divide(depth, blocks.size) * blocks.words, product(outer)
    source, target = step.dense(a), step.allocate((*outer, words), INT32)
    height = ceil_divide(_ROUNDED_IN_A_TILE, depth)
    step.launch(
        Call(
            round_rows, blocks=blocks, source=source, target=target, rows=rows, depth=depth,
            words=words, height=height,
        ),
        tiles=ceil_divide(rows, height),
        cost=a.size,
    )  # fmt: skip
    return target


def round_rows(
    k: Kernel, index: Value, /, blocks: _Blocks, source: Pointer, target: Pointer, rows: Value,
    depth: Value, words: Value, height: Value,
) -> None:  # fmt: skip
    run, group = blocks.run, blocks.group
    # A word of the weight gives the first level of each of its bytes, then the second, and so on.
    order = np.arange(run).reshape(-1, _WORD, group).transpose(0, 2, 1).ravel().tolist()
    for row in k.range(index * height, k.minimum((index + 1) * height, rows)):
        for start in k.range(0, depth, blocks.size):
            block = target + (row * words + start // blocks.size * blocks.words)

            def load(offset: Value, row: Value = row, start: Value = start) -> Value:
                inside = k.first_lanes(k.minimum(depth - start - offset, run), run)
                return (source + (row * depth + start + offset)).load(run, inside)

            # Magnitudes are ordered as their bits are, and NaN comes last.
            largest = elements.Total(k, "max", INT32, run)
            for offset in k.range(0, blocks.size, run):
                largest.take(abs(load(offset)).bits_as(INT32))
            scale = largest.overall.bits_as(FLOAT32) / 127
            total = k.variable(k.constant(0, INT32, run))
            for offset in k.range(0, blocks.size, run):
                levels = (load(offset) / scale).intrinsic("rint").to(INT8)
                total.value = total.value + levels.to(INT32)
                ((block + _HEADER).retyped(INT8) + offset).store(levels.shuffle(levels, order))
            block.retyped(FLOAT32)[0] = scale
            block.retyped(FLOAT32)[1] = elements.across(total.value, Value.__add__).to(FLOAT32)


def sum_block(
    k: Kernel, a: Value, a_pitch: Value, a_list: Value, rows: Value, b: Value, left: Value,
    length: Value, c: Value, c_pitch: Value, spare: Value, /, tile: Tile, dot: Dot, blocks: _Blocks,
    count: Value, block_bytes: Value,
) -> None:  # fmt: skip
    top = b.pointer() + left // tile.width * count * block_bytes
    for offset in k.range(0, FETCHED_AHEAD, CACHE_LINE):
        (top + offset).prefetch(1)
    for column in k.range(0, length, tile.width):
        k.leave_if_stopped()
        panel = top + column // tile.width * count * block_bytes
        for first, height in k.blocks(0, rows, tile.rows):
            ahead = _distance(k, first, count * block_bytes)
            for each in range(1, tile.rows + 1):
                with k.when(height == each):
                    lines = panels.strip_of(k, a.pointer(INT32), a_pitch, a_list, first, each)
                    sums = _strip(k, tile, dot, blocks, lines, panel, count, block_bytes, ahead)
                    for row, vectors in enumerate(sums):
                        line = c.pointer(FLOAT32) + ((first + row) * c_pitch + column)
                        for index, vector in enumerate(vectors):
                            (line + index * tile.lanes).store(vector)


def _distance(k: Kernel, first: Value, panel_bytes: Value) -> Value:
    """How far ahead a strip fetches. Those after the first have time for the whole next panel."""
    return k.select(first == 0, FETCHED_AHEAD, panel_bytes)


def _strip(
    k: Kernel, tile: Tile, dot: Dot, blocks: _Blocks, lines: list[Pointer], panel: Pointer,
    count: Value, block_bytes: Value, ahead: Value,
) -> list[list[Value]]:  # fmt: skip
    """The sums of some rows by a panel."""
    zero, scale = blocks.zero_and_scale.roots
    sums = [
        [k.variable(k.constant(0, FLOAT32, tile.lanes)) for _ in range(tile.vectors)] for _ in lines
    ]
    for number in k.range(0, count):
        start, headers = panel + number * block_bytes, [x + number * blocks.words for x in lines]
        factors, levels = read_factors(k, tile, blocks.zero_and_scale, (), blocks.factors, start)
        for offset in range(0, tile.width * sum(x.itemsize for x in blocks.factors), CACHE_LINE):
            (start + ahead + offset).prefetch(1)
        exact = _dots(k, tile, dot, blocks, [x + _HEADER for x in headers], levels, ahead)
        for header, own, found in zip(headers, sums, exact, strict=True):
            x_scale, x_sum = (header.retyped(FLOAT32)[i].splat(tile.lanes) for i in range(_HEADER))
            for total, product_, known in zip(own, found, factors, strict=True):
                centred = product_.to(FLOAT32) - known[zero] * x_sum
                total.value = centred.fma(known[scale] * x_scale, total.value)
    return [[total.value for total in own] for own in sums]


def _dots(
    k: Kernel, tile: Tile, dot: Dot, blocks: _Blocks, lines: list[Pointer], levels: Pointer,
    ahead: Value,
) -> list[list[Value]]:  # fmt: skip
    """sum(q * level) over one block, for each row and each vector of the panel."""
    bits, zeros = 8 // blocks.group, k.constant(0, INT32, tile.lanes)
    mask = int.from_bytes(bytes([2**bits - 1] * _WORD))
    totals = [[k.variable(zeros) for _ in range(tile.vectors)] for _ in lines]
    for offset in k.range(0, blocks.size // _WORD, blocks.run // _WORD):
        stored = levels.retyped(INT32) + offset // blocks.group * tile.width
        partial = [[total.value if dot.is_wide else zeros for total in own] for own in totals]
        for word in range(blocks.run // _WORD):
            row, place = divmod(word, blocks.group)
            if not place:
                start = stored + row * tile.width
                vectors = [(start + v * tile.lanes).load(tile.lanes) for v in range(tile.vectors)]
                for line in range(0, tile.width * _WORD, CACHE_LINE):
                    (start.retyped(BYTE) + ahead + line).prefetch(1)
            across = [vector >> place * bits & mask for vector in vectors]
            for x, own in zip(lines, partial, strict=True):
                factors = x[offset + word].splat(tile.lanes)
                own[:] = [dot.add_small(a, b, factors) for a, b in zip(own, across, strict=True)]
        for kept, found in zip(totals, partial, strict=True):
            for total, each in zip(kept, found, strict=True):
                total.value = each if dot.is_wide else total.value + dot.widened(each)
    return [[total.value for total in own] for own in totals]
