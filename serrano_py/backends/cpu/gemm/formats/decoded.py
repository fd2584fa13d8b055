"""B as a narrow weight (`narrow_weights.py`), which is dequantized to float32 as it is read.

This is weight-only quantization. For a few rows, each vector of B is multiplied straight from the
register that it was decoded in. More rows share a KC block that is decoded into the L1 cache, where
the micro-kernel for floats reads it. The sums are the same either way. A matrix product reads a
panel from end to end in one stream, so its KC blocks are this file's own, and the driver sees one.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from serrano_py.backends.cpu.elementwise.elements import evaluate
from serrano_py.backends.cpu.gemm import driver, microkernel
from serrano_py.backends.cpu.gemm.microkernel import Accumulators
from serrano_py.backends.cpu.gemm.narrow_weights import (
    LOOKAHEAD,
    Blocks,
    is_stored_narrow,
    narrow_weight,
)
from serrano_py.backends.cpu.gemm.operands import PackedB, Panel, RegisterTile, Rows
from serrano_py.backends.cpu.gemm.product import Product
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Strided
from serrano_py.backends.rows import Template, without_constants
from serrano_py.codegen.values import BYTE, Pointer, Value
from serrano_py.core.dtypes import CACHE_LINE, FLOAT32, INT32, is_float
from serrano_py.operators.small_types import bits_in, limits_of
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import Scalar

_L1_SHARE = 1 / 2  # for a decoded KC block
_ROWS_IN_REGISTERS = 3


def prepare(product: Product, step: Emitter) -> tuple[View, PackedB] | None:
    if product.prefers_floats or not is_float(product.a.dtype):
        return None
    if (weight := narrow_weight(expr := product.weight)) is None:
        if expr is not None and is_stored_narrow(expr):
            step.missed("narrow weights", "it is not a float32 matrix scaled by blocks of a column")
        return None
    tile, depth = product.register_tile(step), product.depth
    row_bytes = tile.nr * FLOAT32.itemsize
    kc = product.kc(tile, int(_L1_SHARE * step.target.l1_bytes) // row_bytes // 32 * 32, step)
    panels, blocks = weight.packed(tile.nr, len(product.batch))
    roots, constants = without_constants([weight.encoding.formula])
    decoder = Decoder(tile, Template(roots, frozenset([0])), constants, blocks)
    kernel = Call(multiply, decoder=decoder, kc=kc, floats=Call(microkernel.multiply, tile=tile))
    at_once, scratch = product.kc(tile, depth, step), (kc + 8) * row_bytes
    return product.a, PackedB(panels, tile, depth, at_once, kernel, depth, scratch)


class Decoder(NamedTuple):
    """Writes the loops that decode a panel. The `formula`'s first argument is a quantized value."""

    tile: RegisterTile
    formula: Template
    constants: tuple[Any, ...]
    blocks: Blocks

    def rows(
        self, k: Kernel, panel: Pointer, first: Value, count: Value, position: Any
    ) -> Iterator[tuple[Value, list[Value]]]:
        """A loop over `count` rows of the panel, whose body gets a row's number and its vectors.

        The variable `position` is kept at the next byte to be read, for the caller to prefetch.
        """
        blocks, storage, end = self.blocks, self.blocks.storage, first + count
        group, group_bytes = storage.group, self.tile.nr * storage.dtype.itemsize

        def next_group() -> list[Value]:
            here = position.value.pointer()
            position.value = (here + group_bytes).integer()
            for line in range(0, group_bytes, CACHE_LINE):
                (here + (LOOKAHEAD + line)).prefetch()
            stored = BYTE if bits_in(storage.dtype) < 8 else storage.dtype
            return self.tile.load_row(here.retyped(stored))

        for number in k.range(first // blocks.rows, (end + blocks.rows - 1) // blocks.rows):
            top, block = number * blocks.rows, panel + number * blocks.nbytes
            known, values = storage.read_factors(k, self.tile, self.formula, self.constants, block)
            start, stop = k.maximum(first, top), k.minimum(end, top + blocks.rows)
            position.value = (values + (start - top) // group * group_bytes).integer()
            for row in k.range(start, stop - (group - 1), group):
                stored = next_group()
                for index in range(group):
                    yield row + index, self._decoded(k, stored, index, known)
            if group > 1:
                with k.when((rest := (stop - start) % group) != 0):
                    stored = next_group()
                    for extra in k.range(0, rest):
                        yield stop - rest + extra, self._decoded(k, stored, extra.to(INT32), known)

    def _decoded(
        self, k: Kernel, stored: list[Value], index: Value | int, known: list[dict[Scalar, Value]]
    ) -> list[Value]:
        """The row at `index` among those that share the `stored` vectors."""
        formula, (root,), lanes = self.formula, self.formula.roots, self.tile.lanes
        varying = [part for part in formula.parts if part in formula.varying]
        return [
            evaluate(k, varying, partial(self._unpacked, vector, index), lanes, shared)[root]
            for vector, shared in zip(stored, known, strict=True)
        ]

    def _unpacked(self, stored: Value, index: Value | int, _: Scalar) -> Value:
        dtype = self.blocks.storage.dtype
        if (bits := bits_in(dtype)) >= 8:
            return stored.to(FLOAT32 if is_float(dtype) else INT32)
        if limits_of(dtype).min < 0:
            return (stored.to(INT32) << (32 - bits - index * bits)) >> (32 - bits)
        return (stored.to(INT32) >> index * bits) & ((1 << bits) - 1)


def multiply(
    k: Kernel, a: Rows, b: Panel, c: Strided, /, decoder: Decoder, kc: Value, floats: Routine
) -> None:
    tile, panel, position = decoder.tile, b.start.pointer(), k.variable(b.start)
    a = a._replace(start=a.start - b.first * FLOAT32.itemsize)  # to be indexed as the panel is

    def kc_blocks() -> Iterator[tuple[Value, Value]]:
        for first, depth in driver.kc_blocks(k, b.depth, kc):
            yield b.first + first, depth

    for height in range(1, _ROWS_IN_REGISTERS + 1):
        with k.when(a.count == height):
            rows = a.pointers(k, FLOAT32, k.size(0), height)
            for first, depth in kc_blocks():
                sums = Accumulators(k, tile, height)
                for p, vectors in decoder.rows(k, panel, first, depth, position):
                    sums.add_outer_product((row[p] for row in rows), vectors)
                sums.store(c, k.size(0), adds=first)
    with k.when(a.count > _ROWS_IN_REGISTERS):
        block = k.scratch(FLOAT32)
        for first, depth in kc_blocks():
            for p, vectors in decoder.rows(k, panel, first, depth, position):
                for index, vector in enumerate(vectors):
                    (block + ((p - first) * tile.nr + index * tile.lanes)).store(vector)
            rest = a._replace(start=a.start + first * FLOAT32.itemsize)
            floats(rest, Panel(block, depth, first, upcoming=position.value), c)
