"""B as integers of 4 or 2 bits, with A quantized to int8 as it is read (W4A8).

That rounds A, so it is done only for a weight whose file allows it. Each *group* of 16 elements in
a row of A gets a scale of its own. With q for A's quantized values and w for B's, a group's sum is
then one of integers, which a dot instruction computes:

    sum(x * (w - zero) * scale) = (sum(q * w) * x_scale - zero * sum(x)) * scale

A row is quantized by itself, and its groups are added in order, whatever rows are beside it.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

import numpy as np

from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.gemm import dots
from serrano_py.backends.cpu.gemm.dots import Dot
from serrano_py.backends.cpu.gemm.microkernel import Accumulators
from serrano_py.backends.cpu.gemm.narrow_weights import LOOKAHEAD, Blocks, Storage, narrow_weight
from serrano_py.backends.cpu.gemm.operands import PackedB, Panel, RegisterTile, Rows
from serrano_py.backends.cpu.gemm.product import Product
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Strided, Units
from serrano_py.backends.rows import Template
from serrano_py.codegen.values import BYTE, Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import CACHE_LINE, FLOAT32, INT32
from serrano_py.core.sizes import round_up
from serrano_py.operators.quantization import INT8
from serrano_py.operators.rounding import INT8_LIMIT
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import Scalar, cast

#: The elements of A that share a scale. One outlier coarsens them all, so they are as few as in
#: the smallest block of a weight.
_GROUP = 16
_WORD = INT32.itemsize
#: A quantized group is two words, for its scale and for the sum that it stands for, and its bytes.
_HEADER = 2
_GROUP_WORDS = _HEADER + _GROUP // _WORD


def prepare(product: Product, step: Emitter) -> tuple[View, PackedB] | None:
    weight = narrow_weight(product.weight)
    if weight is None or not weight.allows_int8_activations:
        return None
    storage, roots = weight.encoding.storage, _zero_and_scale(weight.encoding.formula)
    if not roots or weight.operands[0].spec.dtype != BYTE or storage.group == 1:
        step.missed("int8 activations", "the weight is not (w - zero) * scale, packed into bytes")
        return None
    tile = RegisterTile(FLOAT32, step.target.lanes(FLOAT32), vectors=2, mr=4)
    panels, blocks = weight.packed(tile.nr, len(product.batch), _WORD)
    loops = _Loops(tile, dots.of_bytes(step.target), blocks.rows, Template(roots, frozenset()))
    a, kernel = _quantized(product.a, blocks, step), Call(multiply, loops=loops, blocks=blocks)
    work = blocks.count * blocks.rows // 2  # four products at once, and as much again for scaling
    return a, PackedB(panels, tile, a.dims[-1], a.dims[-1], kernel, work, lookahead=LOOKAHEAD)


def _zero_and_scale(formula: Scalar) -> tuple[Scalar, ...]:
    """Of (w - zero) * scale, with whatever casts. Nothing, if it was simplified from that."""

    def uncast(x: Scalar) -> Scalar:
        return uncast(x.args[0]) if x.primitive == "cast" else x

    scaled = uncast(formula)
    if scaled.primitive != "multiply" or (shift := uncast(scaled.args[0])).primitive != "subtract":
        return ()
    return cast(shift.args[1], FLOAT32), cast(scaled.args[1], FLOAT32)


def _quantized(a: View, blocks: Blocks, step: Emitter) -> View:
    """Launch the quantization of A, whose rows are padded to whole blocks of the weight."""
    *outer, depth = a.dims
    words = round_up(depth, blocks.rows) // _GROUP * _GROUP_WORDS
    source, target = step.dense(a), step.allocate((*outer, words), INT32)
    rows = Units.of(sizes.product(outer), 4 * depth)
    call = Call(
        quantize_rows, storage=blocks.storage, source=Strided(source, depth),
        target=Strided(target, words), rows=rows,
    )  # fmt: skip
    step.launch(call, tiles=rows.tiles, cost=a.size)
    return target


def quantize_rows(
    k: Kernel, tile: Value, /, storage: Storage, source: Strided, target: Strided, rows: Units
) -> None:
    # A word of B gives the lowest bits of each of its bytes, then the next, and so on.
    order = np.arange(_GROUP).reshape(-1, _WORD, storage.group).transpose(0, 2, 1).ravel().tolist()
    for row in rows.in_tile(k, tile):
        for group in k.range(0, target.pitch // _GROUP_WORDS):
            inside = k.first_lanes(k.minimum(source.pitch - group * _GROUP, _GROUP), _GROUP)
            x = (source.start + (row * source.pitch + group * _GROUP)).load(_GROUP, inside)
            # Magnitudes are ordered as their bits are, and NaN comes last.
            scale = elements.across(abs(x).bits_as(INT32), k.maximum).bits_as(FLOAT32) / INT8_LIMIT
            q = (x / scale).intrinsic("rint").to(INT8)
            header = (target.start + (row * target.pitch + group * _GROUP_WORDS)).retyped(FLOAT32)
            header[0] = scale
            header[1] = scale * elements.across(q.to(INT32), operator.add).to(FLOAT32)
            (header + _HEADER).retyped(INT8).store(q.shuffle(q, order))


def multiply(k: Kernel, a: Rows, b: Panel, c: Strided, /, loops: _Loops, blocks: Blocks) -> None:
    k.leave_if_stopped()
    for top, height in k.blocks(0, a.count, loops.tile.mr):
        # The row tiles after the first find this panel in the cache, and prefetch all of the next.
        ahead = k.select(top == 0, LOOKAHEAD, blocks.count * blocks.nbytes)
        for each in range(1, loops.tile.mr + 1):
            with k.when(height == each):
                rows = a.pointers(k, INT32, top, each)
                loops.sum(k, rows, b.start.pointer(), blocks, ahead).store(c, top)


@dataclass(frozen=True)
class _Loops:
    """What the micro-kernel is specialised on. `block` rows of B share a scale and a zero point."""

    tile: RegisterTile
    dot: Dot
    block: int
    zero_and_scale: Template

    def sum(
        self, k: Kernel, rows: list[Pointer], panel: Pointer, blocks: Blocks, ahead: Value
    ) -> Accumulators:
        """Some rows of A by a whole panel. What lies so many bytes `ahead` is prefetched.

        Two groups at a time make one term, sum(q * w) * x_scale - zero * sum(x), which is then
        multiplied by the block's scale.
        """
        tile, storage, (zero, scale) = self.tile, blocks.storage, self.zero_and_scale.roots
        sums, groups = Accumulators(k, tile, len(rows)), self.block // _GROUP
        group_bytes, together = _GROUP // storage.group * tile.nr, min(groups, 2)
        for number in k.range(0, blocks.count):
            start = panel + number * blocks.nbytes
            factors, values = storage.read_factors(k, tile, self.zero_and_scale, (), start)
            for offset in range(0, storage.factor_bytes(tile.nr), CACHE_LINE):
                (start + ahead + offset).prefetch(1)
            for first in k.range(0, groups, together):
                firsts = [row + (number * groups + first) * _GROUP_WORDS for row in rows]
                headers = [[x + i * _GROUP_WORDS for x in firsts] for i in range(together)]
                partial = [
                    [known[zero] * -_sum_of_a(own) for known in factors]
                    for own in zip(*headers, strict=True)
                ]
                for i, of_rows in enumerate(headers):
                    exact = self._dots(
                        k, of_rows, values + (first + i) * group_bytes, storage, ahead
                    )
                    for header, terms, found in zip(of_rows, partial, exact, strict=True):
                        x_scale = header.retyped(FLOAT32)[0]
                        pairs = zip(found, terms, strict=True)
                        terms[:] = [n.to(FLOAT32).fma(x_scale, term) for n, term in pairs]
                for totals, terms in zip(sums.rows, partial, strict=True):
                    for total, term, known in zip(totals, terms, factors, strict=True):
                        total.value = term.fma(known[scale], total.value)
        return sums

    def _dots(
        self, k: Kernel, headers: list[Pointer], values: Pointer, storage: Storage, ahead: Value
    ) -> list[list[Value]]:
        """sum(q * w) over one group, for each row of A and each vector of the panel."""
        tile, dot, bits = self.tile, self.dot, 8 // storage.group
        mask = int.from_bytes(bytes([2**bits - 1] * _WORD))
        totals = [[k.constant(0, INT32, tile.lanes)] * tile.vectors for _ in headers]
        for word in range(_GROUP // _WORD):
            row, field = divmod(word, storage.group)
            if not field:
                start = values.retyped(INT32) + row * tile.nr
                vectors = tile.load_row(start)
                for line in range(0, tile.nr * _WORD, CACHE_LINE):
                    (start.retyped(BYTE) + ahead + line).prefetch(1)
            unpacked = [vector >> field * bits & mask for vector in vectors]
            for header, own in zip(headers, totals, strict=True):
                q = header[_HEADER + word].splat(tile.lanes)
                own[:] = [
                    dot.add_small(total, w, q) for total, w in zip(own, unpacked, strict=True)
                ]
        return [[each if dot.is_wide else dot.widened(each) for each in own] for own in totals]


def _sum_of_a(headers: tuple[Pointer, ...]) -> Value:
    return functools.reduce(operator.add, (header.retyped(FLOAT32)[1] for header in headers))
