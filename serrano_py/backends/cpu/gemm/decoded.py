"""Products with a narrow weight, whose decoding is the product's prologue.

A few rows take each vector of the weight straight from the register that it was decoded in. More
rows share a slab that is decoded into the first-level cache. The sums are the same either way.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.elementwise.formulas import Rows
from serrano_py.backends.cpu.gemm import driver, microkernel
from serrano_py.backends.cpu.gemm.microkernel import Tile
from serrano_py.backends.cpu.gemm.narrow_weights import NarrowWeight, PackNarrowOperator
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.rows import Template, without_constants
from serrano_py.codegen.values import BYTE, Pointer, Value
from serrano_py.core.dtypes import CACHE_LINE, FLOAT32, INT32, DType, is_float
from serrano_py.core.sizes import Dims
from serrano_py.operators.small_types import bits_in, limits_of
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import Scalar

_SLAB_SHARE = 1 / 2  # of the first-level cache
_ROWS_IN_REGISTERS = 3
FETCHED_AHEAD = 8192  # bytes


def launch(step: Emitter, weight: NarrowWeight, a: View, dims: Dims, epilogue: Rows) -> None:
    tile, depth = Tile.best(step.target, FLOAT32, dims[-1]), a.dims[-1]
    packing = PackNarrowOperator(weight.encoding, weight.turned, tile.width)
    b, blocks, block_bytes = weight.packed(packing)
    row_bytes = tile.width * FLOAT32.itemsize
    slab = int(_SLAB_SHARE * step.target.first_cache) // row_bytes // 32 * 32
    (formula,), constants = without_constants([weight.encoding.formula])
    summation = Call(
        sum_block, tile=tile, template=Template((formula,), frozenset([0])), constants=constants,
        storage=_Storage(*weight.encoding[1:]), depth=depth, slab=slab, block=weight.block,
        block_bytes=block_bytes, blocks=blocks, multiply=Call(microkernel.multiply, tile=tile),
    )  # fmt: skip
    driver.launch(step, tile, depth, summation, a, b, dims, epilogue, (slab + 8) * row_bytes)


@dataclass(frozen=True)
class _Storage:
    """An encoding without its formula, as a constant of the code."""

    level: DType
    factors: tuple[DType, ...]
    group: int


def sum_block(
    k: Kernel, a: Value, a_pitch: Value, a_list: Value, count: Value, b: Value, left: Value,
    length: Value, c: Value, c_pitch: Value, spare: Value, /, tile: Tile, template: Template,
    constants: tuple[Value, ...], storage: _Storage, depth: Value, slab: Value, block: Value,
    block_bytes: Value, blocks: Value, multiply: Routine,
) -> None:  # fmt: skip
    lines, decoded = a.pointer(FLOAT32), spare.pointer(FLOAT32)
    for column in k.range(0, length, tile.width):  # a panel at a time, which is one stream
        panel = b.pointer() + (left + column) // tile.width * blocks * block_bytes
        decoder = _Decoder(k, tile, template, constants, storage, panel, block, block_bytes)
        sums = c.pointer(FLOAT32) + column
        for start, thickness in driver.slabs(k, depth, slab):
            for height in range(1, _ROWS_IN_REGISTERS + 1):
                with k.when(count == height):
                    strip = microkernel.strip_of(k, lines, a_pitch, a_list, k.size(0), height)
                    _sum_in_registers(k, decoder, strip, start, thickness, sums, c_pitch)
            with k.when(count > _ROWS_IN_REGISTERS):
                for row, vectors in decoder.rows(start, thickness):
                    for index, vector in enumerate(vectors):
                        (decoded + ((row - start) * tile.width + index * tile.lanes)).store(vector)
                multiply(
                    lines + start, a_pitch, a_list, decoded, sums, c_pitch, count, thickness, start,
                    decoder.position.value,
                )  # fmt: skip


def _sum_in_registers(
    k: Kernel, decoder: _Decoder, lines: list[Pointer], start: Value, thickness: Value,
    sums: Pointer, pitch: Value,
) -> None:  # fmt: skip
    tile = decoder.tile
    zero = k.constant(0, FLOAT32, tile.lanes)
    totals = [[k.variable(zero) for _ in range(tile.vectors)] for _ in lines]
    for row, vectors in decoder.rows(start, thickness):
        for line, own in zip(lines, totals, strict=True):
            factor = line[row].splat(tile.lanes)
            for total, vector in zip(own, vectors, strict=True):
                total.value = factor.fma(vector, total.value)
    for number, own in enumerate(totals):
        for index, total in enumerate(own):
            place = sums + (number * pitch + index * tile.lanes)
            with k.when(start != 0):
                total.value = total.value + place.load(tile.lanes)
            place.store(total.value)


class _Decoder:
    """Writes loops over the rows of one panel."""

    def __init__(
        self, k: Kernel, tile: Tile, template: Template, constants: tuple[Value, ...],
        storage: _Storage, panel: Pointer, block: Value, block_bytes: Value,
    ) -> None:  # fmt: skip
        self.tile, self._k, self._template, self._constants = tile, k, template, constants
        self._storage, self._panel = storage, panel
        self._block, self._block_bytes = block, block_bytes
        #: The address up to which it has read.
        self.position = k.variable(panel.integer())

    def rows(self, start: Value, count: Value) -> Iterator[tuple[Value, list[Value]]]:
        """A loop whose body gets a row's number and its vectors. `start` is that of a group."""
        k, group, end = self._k, self._storage.group, start + count
        row_bytes = self.tile.width * self._storage.level.itemsize
        for number in k.range(start // self._block, (end + self._block - 1) // self._block):
            top = number * self._block
            block = self._panel + number * self._block_bytes
            uniform, levels = read_factors(
                k, self.tile, self._template, self._constants, self._storage.factors, block
            )
            first, last = k.maximum(start, top), k.minimum(end, top + self._block)
            self.position.value = (levels + (first - top) // group * row_bytes).integer()
            for row in k.range(first, last - (group - 1), group):
                stored = self._next_group(row_bytes)
                for index in range(group):
                    yield row + index, self._decoded(stored, index, uniform)
            if group > 1:
                with k.when((rest := (last - first) % group) != 0):
                    stored = self._next_group(row_bytes)
                    for extra in k.range(0, rest):
                        yield last - rest + extra, self._decoded(stored, extra.to(INT32), uniform)

    def _next_group(self, row_bytes: int) -> list[Value]:
        level, tile = self._storage.level, self.tile
        here = self.position.value.pointer()
        self.position.value = (here + row_bytes).integer()
        for line in range(0, row_bytes, CACHE_LINE):
            (here + (FETCHED_AHEAD + line)).prefetch()
        stored = BYTE if bits_in(level) < 8 else level
        return [
            (here.retyped(stored) + v * tile.lanes).load(tile.lanes) for v in range(tile.vectors)
        ]

    def _decoded(
        self, stored: list[Value], index: Value | int, uniform: list[dict[Scalar, Value]]
    ) -> list[Value]:
        template, vectors = self._template, []
        for vector, known in zip(stored, uniform, strict=True):
            values = dict(known)
            for part in (each for each in template.parts if each in template.varying):
                is_level = part.primitive == "argument"
                values[part] = (
                    self._level(vector, index) if is_level else _computed(self._k, part, values)
                )
            vectors.append(values[template.roots[0]])
        return vectors

    def _level(self, stored: Value, index: Value | int) -> Value:
        """The one at `index` in its group."""
        level = self._storage.level
        if (bits := bits_in(level)) >= 8:
            return stored.to(FLOAT32 if is_float(level) else INT32)
        if limits_of(level).min < 0:
            return (stored.to(INT32) << (32 - bits - index * bits)) >> (32 - bits)
        return (stored.to(INT32) >> index * bits) & ((1 << bits) - 1)


def read_factors(
    k: Kernel, tile: Tile, template: Template, constants: tuple[Value, ...],
    dtypes: tuple[DType, ...], start: Pointer,
) -> tuple[list[dict[Scalar, Value]], Pointer]:  # fmt: skip
    """For each vector of a block, the parts that no level changes; and where the levels begin."""
    rows = []
    for dtype in dtypes:
        rows.append(start.retyped(dtype))
        start = start + tile.width * dtype.itemsize
    uniform: list[dict[Scalar, Value]] = [{} for _ in range(tile.vectors)]
    for index, values in enumerate(uniform):
        for part in (each for each in template.parts if each not in template.varying):
            if part.primitive == "argument":
                values[part] = (rows[part.detail - 1] + index * tile.lanes).load(tile.lanes)
            elif part.primitive == "hoisted":
                values[part] = constants[part.detail].splat(tile.lanes)
            elif part.primitive == "constant":
                values[part] = k.constant(part.detail, part.dtype, tile.lanes)
            else:
                values[part] = _computed(k, part, values)
    return uniform, start


def _computed(k: Kernel, part: Scalar, values: dict[Scalar, Value]) -> Value:
    return elements.compute(k, part, [values[arg] for arg in part.args], None)
