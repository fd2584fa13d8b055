"""Weights that stay as narrow as they were stored: finding them, and packing them.

Such a weight is a formula of its *quantized values*, one for each element, and of *factors* such as
a scale and a zero point, which each serve a block of rows in one column. That covers integers of 2,
4 and 8 bits, code books, and plain float16 or bfloat16. No file format is recognised: the formula
is whatever the graph's constant expression computes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from serrano_py.backends.cpu.elementwise.elements import evaluate
from serrano_py.backends.cpu.gemm.operands import RegisterTile, Stack
from serrano_py.backends.cpu.routines import Kernel
from serrano_py.backends.rows import Template
from serrano_py.backends.scope import CPU_TYPES
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import FLOAT32, INT32, Array, DType, aligned_empty, dense, is_float
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Options
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.quantization import INT8, UINT8, AllowInt8ActivationsOperator
from serrano_py.operators.small_types import UnpackBitsOperator, bits_in
from serrano_py.operators.views import ReshapeOperator, SliceOperator, TransposeOperator
from serrano_py.plan.constants import ConstantExpr, Derived, Repacking
from serrano_py.plan.steps import Home, View
from serrano_py.scalar.expression import (
    ROW_REDUCTIONS,
    Scalar,
    argument,
    can_fail,
    ordered,
    substitute,
)

#: A weight of fewer elements stays in the cache as floats, and is not worth a kernel of its own.
_SMALLEST = 1 << 14
_PACKED_AT_ONCE = 1 << 20  # elements
#: How many bytes ahead a micro-kernel prefetches, as it streams through such a weight.
LOOKAHEAD = 8192


@dataclass(frozen=True)
class Storage:
    """A block of a panel is a row of each factor, and then its rows of quantized values."""

    dtype: DType
    factors: tuple[DType, ...]
    #: How many rows' values share a byte.
    group: int

    def factor_bytes(self, nr: int, count: int | None = None) -> int:
        """Of the first `count` factors in a block, or of all."""
        return nr * sum(dtype.itemsize for dtype in self.factors[:count])

    def read_factors(
        self, k: Kernel, tile: RegisterTile, formula: Template, constants: Sequence[Value],
        block: Pointer,
    ) -> tuple[list[dict[Scalar, Value]], Pointer]:  # fmt: skip
        """What the rows of a block share: for each vector, the parts of `formula` that do not vary.

        Also returns where the block's quantized values begin.
        """

        def read(vector: int, part: Scalar) -> Any:
            if part.primitive == "hoisted":
                return constants[part.detail].splat(tile.lanes)
            row = block + self.factor_bytes(tile.nr, part.detail - 1)
            start = row.retyped(self.factors[part.detail - 1]) + vector * tile.lanes
            return start.load(tile.lanes)

        shared = [part for part in formula.parts if part not in formula.varying]
        known = [evaluate(k, shared, partial(read, i), tile.lanes) for i in range(tile.vectors)]
        return known, block + self.factor_bytes(tile.nr)


class Encoding(NamedTuple):
    """`formula` reads a quantized value, as int32 or float32, and then the factors."""

    formula: Scalar
    storage: Storage


class Blocks(NamedTuple):
    """A panel is `count` blocks, each of so many `rows` and `nbytes`."""

    storage: Storage
    count: Any
    rows: Any
    nbytes: Any


class NarrowWeight(NamedTuple):
    """The quantized values, and then the factors, of a weight whose K is cut into blocks of rows.

    The `operands` broadcast to (blocks, block, columns), or if `transposed` to (columns, blocks,
    block). With a single block they lack that axis. The values may be grouped into bytes already.
    """

    encoding: Encoding
    operands: tuple[ConstantExpr, ...]
    transposed: bool
    block: int
    allows_int8_activations: bool = False

    def packed(self, nr: int, batch_rank: int, word: int = 1) -> tuple[Stack, Blocks]:
        storage = self.encoding.storage
        expr = Derived(PackNarrowOperator(storage, self.transposed, nr, word), self.operands)
        _, count, nbytes = _lengths(expr)
        view = View.whole(Home.FIXED, expr.spec.dims, UINT8, expr)
        panels = Stack(view, (0,) * batch_rank, 0, count * nbytes // nr)
        return panels, Blocks(storage, count, self.block, nbytes)


def narrow_weight(expr: ConstantExpr | None) -> NarrowWeight | None:
    """What the float32 matrix `expr` is decoded from, if it is that kind of weight."""
    if not isinstance(expr, Derived):
        return None
    if isinstance(expr.operator, AllowInt8ActivationsOperator):
        found = narrow_weight(expr.inputs[0])
        return found and found._replace(allows_int8_activations=True)
    is_matrix = expr.spec.ndim == 2 and expr.spec.dtype == FLOAT32
    return _behind(expr, False) if is_matrix and _lengths(expr, "size") >= _SMALLEST else None


def is_stored_narrow(expr: ConstantExpr) -> bool:
    """Whether `expr` is a large weight that is mostly made from narrow values, in whatever way."""
    if _lengths(expr, "size") < _SMALLEST:
        return False
    while isinstance(expr, Derived) and expr.inputs:
        expr = max(expr.inputs, key=lambda x: _lengths(x, "size"))
    return _is_narrow(expr.spec.dtype)


def _lengths(expr: ConstantExpr, name: str = "dims") -> Any:
    return getattr(expr.spec, name)  # a constant's are all numbers


def _behind(expr: ConstantExpr, transposed: bool) -> NarrowWeight | None:
    """Look for the decoding formula behind the views that make a matrix of its result."""
    if not isinstance(expr, Derived) or not expr.inputs:
        return None
    op, source, dims = expr.operator, expr.inputs[0], _lengths(expr)
    whole, columns = _lengths(source), 0 if transposed else -1
    if isinstance(op, FormulaOperator):
        return _decoded(op.roots[expr.output], expr, transposed)
    if len(dims) != 2:
        return None
    if isinstance(op, AllowInt8ActivationsOperator):  # but not of this product
        return _behind(source, transposed)
    if isinstance(op, TransposeOperator):
        return _behind(source, not transposed)
    if isinstance(op, SliceOperator):  # the padding of a short last block is cut off
        cut = op.view(Layout.dense(whole), dims)
        is_start = (cut.offset, cut.strides) == (0, Layout.dense(whole).strides)
        return _behind(source, transposed) if is_start and whole[columns] == dims[columns] else None
    if isinstance(op, ReshapeOperator) and len(whole) == 3 and whole[columns] == dims[columns]:
        return _behind(source, transposed)
    return None


def _decoded(root: Scalar, expr: Derived, transposed: bool) -> NarrowWeight | None:
    """The formula `root` of `expr` as an encoding, if just one narrow operand changes along K."""
    dims = _lengths(expr)
    # A formula of one operand, such as a cast of the decoded weight, joins the formula before it.
    only_converts = len(expr.inputs) == 1 and _lengths(expr.inputs[0]) == dims
    if only_converts and (found := _behind(expr.inputs[0], transposed)):
        formula = found.encoding.formula
        (formula,) = substitute([root], {argument(0, formula.dtype): formula})
        if _has_kernel(formula):
            return found._replace(encoding=found.encoding._replace(formula=formula))
    axis = -1 if transposed else -2
    is_quantized = [(1, 1, *_lengths(x))[axis] != 1 for x in expr.inputs]
    order = sorted(range(len(is_quantized)), key=lambda index: not is_quantized[index])
    values, *factors = operands = tuple(expr.inputs[index] for index in order)
    dtype = values.spec.dtype
    if sum(is_quantized) != 1 or _lengths(values) != dims or not _is_narrow(dtype):
        return None
    kept = tuple(_kept_as(x.spec.dtype) for x in factors)
    read = (FLOAT32 if is_float(dtype) else INT32, *kept)
    renamed = {
        argument(old, x.spec.dtype): argument(new, wide)
        for new, (old, x, wide) in enumerate(zip(order, operands, read, strict=True))
    }
    # A value is read as a wider type, which is the same thing only where it is cast at once.
    readers = [part for part in ordered([root]) if argument(order[0], dtype) in set(part.args)]
    (root,) = substitute([root], renamed)
    if not all(part.primitive == "cast" for part in readers) or not _has_kernel(root):
        return None
    group, block = max(8 // bits_in(dtype), 1), dims[axis]
    if block % group and len(dims) == 3:
        group = 1
    if transposed and group > 1 and not block % group and (stored := _bytes_behind(values)):
        values = Derived(ReshapeOperator((*dims[:-1], block // group)), [stored])
    encoding = Encoding(root, Storage(dtype, kept, group))
    return NarrowWeight(encoding, (values, *factors), transposed, block)


def _bytes_behind(values: ConstantExpr) -> ConstantExpr | None:
    """The bytes that `values` were unpacked from, which can go into the panels as they are."""
    while isinstance(values, Derived) and isinstance(values.operator, ReshapeOperator):
        values = values.inputs[0]
    if isinstance(values, Derived) and isinstance(values.operator, UnpackBitsOperator):
        return values.inputs[0]
    return None


def _is_narrow(dtype: DType) -> bool:
    return dtype.itemsize == 2 if is_float(dtype) else dtype.itemsize == 1 and dtype.kind != "b"


def _kept_as(dtype: DType) -> DType:
    return dtype if dtype in CPU_TYPES else FLOAT32 if is_float(dtype) else INT8


def _has_kernel(root: Scalar) -> bool:
    """Nothing in it may fail, since it also decodes the padding."""
    return all(
        part.dtype in CPU_TYPES
        and part.primitive not in (*ROW_REDUCTIONS, "position")
        and not can_fail(part)
        for part in ordered([root])
    )


class PackNarrowOperator(Repacking):
    """A narrow weight's operands as one array of bytes: (panels, blocks, bytes of a block).

    Values that are `transposed` and come in bytes may keep a `word` of those side by side, as a
    dot instruction reads them.
    """

    def __init__(
        self,
        storage: Storage,
        transposed: bool,
        nr: int,
        word: int = 1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.storage, self.transposed, self.nr, self.word = storage, transposed, nr, word

    def _sizes(self, shape: Any) -> tuple[int, int, int]:
        """The blocks, the rows in each, and the columns."""
        *rows, columns = (*shape[1:], shape[0]) if self.transposed else shape
        return (1, *rows)[-2], rows[-1], columns

    def infer(self, values: TensorSpec, *factors: TensorSpec) -> list[TensorSpec]:
        blocks, block, columns = self._sizes(values.dims)
        rows = -(-block // self.storage.group) if bits_in(values.dtype) < 8 else block
        nbytes = self.storage.factor_bytes(self.nr) + rows * self.nr * values.dtype.itemsize
        return [TensorSpec((-(-columns // self.nr), blocks, nbytes), UINT8)]

    def forward(self, values: Array, *factors: Array) -> list[Array]:
        (blocks, block, columns), nr = self._sizes(values.shape), self.nr
        shape: Any = self.infer(TensorSpec(values.shape, values.dtype))[0].dims
        packed = aligned_empty(shape, UINT8)
        values = dense(values).view(f"u{self.word}") if self.word > 1 else values
        rows = [
            np.broadcast_to(self._upright(x, values.ndim), (blocks, 1, columns)) for x in factors
        ]
        upright = self._upright(values, values.ndim)
        count = _PACKED_AT_ONCE // (blocks * block * nr) + 1
        for first in range(0, len(packed), count):
            span = slice(first * nr, (first + count) * nr)
            parts = [
                x[..., span].astype(t) for x, t in zip(rows, self.storage.factors, strict=True)
            ]
            parts.append(self._grouped(upright[..., span]))
            np.concatenate([*map(self._panels, parts)], axis=2, out=packed[first : first + count])
        return [packed]

    def _upright(self, x: Array, rank: int) -> Array:
        """An operand as (blocks, rows, columns)."""
        x = x.reshape((1,) * (rank - x.ndim) + x.shape)
        x = np.moveaxis(x, 0, -1) if self.transposed else x
        return x if rank == 3 else x[None]

    def _grouped(self, values: Array) -> Array:
        """Values of 2 or 4 bits from neighbouring rows in one byte, the first row lowest."""
        bits, group = bits_in(values.dtype), self.storage.group
        if bits >= 8:
            return values
        low: Array = values.view(UINT8) & (2**bits - 1)
        grouped = low[:, ::group].copy(order="K")
        for index in range(1, group):
            part = low[:, index::group]
            grouped[:, : part.shape[1]] |= part << index * bits
        return grouped

    def _panels(self, x: Array) -> Array:
        """(blocks, rows, columns) as (panels, blocks, bytes)."""
        x = x.view(f"u{x.itemsize}")
        if missing := -x.shape[2] % self.nr:
            x = np.pad(x, ((0, 0), (0, 0), (0, missing)))
        panels = x.reshape(*x.shape[:2], -1, self.nr).transpose(2, 0, 1, 3)
        flat: Array = np.ascontiguousarray(panels).view(UINT8).reshape(*panels.shape[:2], -1)
        return flat

    def can_restore(self, specs: Sequence[TensorSpec], index: int) -> bool:
        x, (blocks, _, columns) = specs[index], self._sizes(specs[0].dims)
        if not index:
            return bits_in(x.dtype) >= 8
        is_whole = x.ndim == specs[0].ndim and x.size == blocks * columns
        return is_whole and x.dtype == self.storage.factors[index - 1]

    def restore(self, packed: Array, spec: TensorSpec, index: int) -> Array:
        shape: Any = spec.dims
        if not index and spec.dtype.itemsize < self.word:
            words = TensorSpec((*shape[:-1], shape[-1] // self.word), f"u{self.word}")
            return dense(self.restore(packed, words, index)).view(spec.dtype)
        blocks, rows, columns = self._sizes(shape)
        start = self.storage.factor_bytes(self.nr, index - 1 if index else None)
        part = packed[..., start : start + rows * self.nr * spec.dtype.itemsize]
        panels = part.view(spec.dtype).reshape(-1, blocks, rows, self.nr)
        if self.transposed:  # either way, the reshape makes the only copy
            matrix = panels.transpose(0, 3, 1, 2).reshape(-1, blocks * rows)[:columns]
        else:
            matrix = panels.transpose(1, 2, 0, 3).reshape(blocks * rows, -1)[:, :columns]
        operand: Array = matrix.reshape(shape)
        return operand
