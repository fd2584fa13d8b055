"""Products of a tolerant weight of 2 or 4 bits, for which the left side is rounded to int8.

Each run of 16 in a row gets a scale of its own, so a run's sum is one of integers:

    sum(x * (level - zero) * scale) = (sum(q * level) * x_scale - zero * sum(x)) * scale

A row is rounded by itself, and its runs are added in order, whatever rows are beside it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.elementwise.formulas import Rows
from serrano_py.backends.cpu.gemm import dots, driver, microkernel
from serrano_py.backends.cpu.gemm.decoded import FETCHED_AHEAD, read_factors
from serrano_py.backends.cpu.gemm.dots import Dot
from serrano_py.backends.cpu.gemm.microkernel import Tile
from serrano_py.backends.cpu.gemm.narrow_weights import NarrowWeight, PackNarrowOperator
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.rows import Template
from serrano_py.codegen.values import BYTE, Pointer, Value
from serrano_py.core.dtypes import CACHE_LINE, FLOAT32, INT32, DType
from serrano_py.core.sizes import Dims, ceil_divide, product, round_up
from serrano_py.operators.quantization import INT8
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import Scalar, cast

#: The elements that share a scale. One outlier coarsens them all, so they are as few as in the
#: smallest block of a weight.
_RUN = 16
#: The words before a rounded run's bytes: its scale, and the sum that they stand for.
_HEADER = 2
_WORD = INT32.itemsize
_RUN_WORDS = _HEADER + _RUN // _WORD
_ROUNDED_IN_A_TILE = 1 << 14


@dataclass(frozen=True)
class _Blocks:
    """What the code knows of a weight's blocks."""

    size: int
    #: How many levels share a byte.
    group: int
    factors: tuple[DType, ...]
    zero_and_scale: Template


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
    driver.launch(step, tile, depth, summation, _rounded(a, blocks, step), b, dims, epilogue)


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
    words, rows = round_up(depth, blocks.size) // _RUN * _RUN_WORDS, product(outer)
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
    # A word of the weight gives the first level of each of its bytes, then the second, and so on.
    order = np.arange(_RUN).reshape(-1, _WORD, blocks.group).transpose(0, 2, 1).ravel().tolist()
    for row in k.range(index * height, k.minimum((index + 1) * height, rows)):
        for run in k.range(0, words // _RUN_WORDS):
            inside = k.first_lanes(k.minimum(depth - run * _RUN, _RUN), _RUN)
            x = (source + (row * depth + run * _RUN)).load(_RUN, inside)
            # Magnitudes are ordered as their bits are, and NaN comes last.
            scale = elements.across(abs(x).bits_as(INT32), k.maximum).bits_as(FLOAT32) / 127
            levels = (x / scale).intrinsic("rint").to(INT8)
            header = (target + (row * words + run * _RUN_WORDS)).retyped(FLOAT32)
            header[0] = scale
            header[1] = scale * elements.across(levels.to(INT32), operator.add).to(FLOAT32)
            (header + _HEADER).retyped(INT8).store(levels.shuffle(levels, order))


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
                    lines = microkernel.strip_of(k, a.pointer(INT32), a_pitch, a_list, first, each)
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
    runs, run_bytes = blocks.size // _RUN, _RUN // blocks.group * tile.width
    together = min(runs, 2)
    for number in k.range(0, count):
        start = panel + number * block_bytes
        factors, levels = read_factors(k, tile, blocks.zero_and_scale, (), blocks.factors, start)
        for offset in range(0, tile.width * sum(x.itemsize for x in blocks.factors), CACHE_LINE):
            (start + ahead + offset).prefetch(1)
        for first in k.range(0, runs, together):
            firsts = [line + (number * runs + first) * _RUN_WORDS for line in lines]
            headers = [[x + run * _RUN_WORDS for x in firsts] for run in range(together)]
            partial = [
                [known[zero] * -_sum_of(own) for known in factors]
                for own in zip(*headers, strict=True)
            ]
            for run, rows in enumerate(headers):
                exact = _dots(
                    k, tile, dot, blocks.group, rows, levels + (first + run) * run_bytes, ahead
                )
                for header, terms, found in zip(rows, partial, exact, strict=True):
                    x_scale = header.retyped(FLOAT32)[0]
                    terms[:] = [
                        a.to(FLOAT32).fma(x_scale, b) for a, b in zip(found, terms, strict=True)
                    ]
            for own, terms in zip(sums, partial, strict=True):
                for total, term, known in zip(own, terms, factors, strict=True):
                    total.value = term.fma(known[scale], total.value)
    return [[total.value for total in own] for own in sums]


def _sum_of(headers: Sequence[Pointer]) -> Value:
    return functools.reduce(operator.add, (header.retyped(FLOAT32)[1] for header in headers))


def _dots(
    k: Kernel, tile: Tile, dot: Dot, group: int, headers: list[Pointer], levels: Pointer,
    ahead: Value,
) -> list[list[Value]]:  # fmt: skip
    """sum(q * level) over one run, for each row and each vector of the panel."""
    bits = 8 // group
    mask = int.from_bytes(bytes([2**bits - 1] * _WORD))
    totals = [[k.constant(0, INT32, tile.lanes)] * tile.vectors for _ in headers]
    for word in range(_RUN // _WORD):
        row, place = divmod(word, group)
        if not place:
            start = levels.retyped(INT32) + row * tile.width
            vectors = [(start + v * tile.lanes).load(tile.lanes) for v in range(tile.vectors)]
            for line in range(0, tile.width * _WORD, CACHE_LINE):
                (start.retyped(BYTE) + ahead + line).prefetch(1)
        across = [vector >> place * bits & mask for vector in vectors]
        for header, own in zip(headers, totals, strict=True):
            factors = header[_HEADER + word].splat(tile.lanes)
            own[:] = [dot.add_small(a, b, factors) for a, b in zip(own, across, strict=True)]
    return [[each if dot.is_wide else dot.widened(each) for each in own] for own in totals]
