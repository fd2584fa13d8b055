"""Weights that stay as narrow as they were stored: finding them, and packing them.

Such a weight is a formula of its *levels*, one for each element, and of *factors* such as a scale,
which each serve a block of rows in one column. That covers integers of 2, 4 and 8 bits with or
without zero points, code books, and plain float16 or bfloat16.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

from serrano_py.backends.scope import CPU_TYPES
from serrano_py.core.dtypes import FLOAT32, INT32, Array, DType, aligned_empty, dense, is_float
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Options
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.quantization import INT8, UINT8, TolerantOperator
from serrano_py.operators.small_types import UnpackBitsOperator, bits_in
from serrano_py.operators.views import ReshapeOperator, SliceOperator, TransposeOperator
from serrano_py.plan.constants import ConstantExpr, Derived, Repacking
from serrano_py.plan.steps import Home, View
from serrano_py.scalar.expression import ROW_REDUCTIONS, Scalar, argument, ordered, substitute

#: A weight of fewer elements stays in the cache as floats, and is not worth a kernel of its own.
_SMALLEST = 1 << 14
_PACKED_AT_ONCE = 1 << 20  # elements


class Encoding(NamedTuple):
    """`formula` reads a level, as int32 or float32, and then the factors."""

    formula: Scalar
    level: DType
    factors: tuple[DType, ...]
    #: How many rows' levels share a byte.
    group: int


class NarrowWeight(NamedTuple):
    """The operands broadcast to (blocks, block, columns); if `turned`, to (columns, blocks, block).

    With a single block they lack that axis. The levels may come grouped into bytes already.
    """

    encoding: Encoding
    operands: tuple[ConstantExpr, ...]
    turned: bool
    block: int
    #: Whether its product may round the other side to int8.
    is_tolerant: bool = False

    def packed(self, packing: PackNarrowOperator) -> tuple[View, int, int]:
        """Its panels as the rows of a matrix, the blocks in a panel, and the bytes in a block."""
        expr = Derived(packing, self.operands)
        panels, blocks, nbytes = _lengths(expr)
        view = View.whole(Home.FIXED, expr.spec.dims, UINT8, expr)
        return view.laid_out(Layout.dense((panels, blocks * nbytes))), blocks, nbytes


def narrow_weight(expr: ConstantExpr) -> NarrowWeight | None:
    """What the float32 matrix `expr` is decoded from, if it is that kind of weight."""
    if isinstance(expr, Derived) and isinstance(expr.operator, TolerantOperator):
        found = narrow_weight(expr.inputs[0])
        return found and found._replace(is_tolerant=True)
    is_matrix = expr.spec.ndim == 2 and expr.spec.dtype == FLOAT32
    return _behind(expr, False) if is_matrix and _lengths(expr, "size") >= _SMALLEST else None


def _lengths(expr: ConstantExpr, name: str = "dims") -> Any:
    return getattr(expr.spec, name)  # a constant's are all numbers


def _behind(expr: ConstantExpr, turned: bool) -> NarrowWeight | None:
    if not isinstance(expr, Derived) or not expr.inputs:
        return None
    op, source, dims = expr.operator, expr.inputs[0], _lengths(expr)
    whole, inner, outer = _lengths(source), int(turned), -1 + int(turned)
    if isinstance(op, FormulaOperator):
        return _decoded(op.roots[expr.output], expr, turned)
    if len(dims) != 2:
        return None
    if isinstance(op, TolerantOperator):  # but not of this product
        return _behind(source, turned)
    if isinstance(op, TransposeOperator):
        return _behind(source, not turned)
    if isinstance(op, SliceOperator):  # the padding of a short last block is cut off
        cut = op.view(Layout.dense(whole), dims)
        is_start = (cut.offset, cut.strides) == (0, Layout.dense(whole).strides)
        return _behind(source, turned) if is_start and dims[1 - inner] == whole[1 - inner] else None
    if isinstance(op, ReshapeOperator) and len(whole) == 3 and whole[outer] == dims[outer]:
        return _behind(source, turned)
    return None


def _decoded(root: Scalar, expr: Derived, turned: bool) -> NarrowWeight | None:
    dims = _lengths(expr)
    only_converts = len(expr.inputs) == 1 and _lengths(expr.inputs[0]) == dims
    if only_converts and (found := _behind(expr.inputs[0], turned)):
        formula = found.encoding.formula
        (formula,) = substitute([root], {argument(0, formula.dtype): formula})
        if _has_kernel(formula):
            return found._replace(encoding=found.encoding._replace(formula=formula))
    axis = -1 if turned else -2
    is_level = [(1, 1, *_lengths(x))[axis] != 1 for x in expr.inputs]
    order = sorted(range(len(is_level)), key=lambda index: not is_level[index])
    levels, *factors = operands = tuple(expr.inputs[index] for index in order)
    level = levels.spec.dtype
    if sum(is_level) != 1 or _lengths(levels) != dims or not _is_narrow(level):
        return None
    kept = tuple(_kept_as(x.spec.dtype) for x in factors)
    read = (FLOAT32 if is_float(level) else INT32, *kept)
    renamed = {
        argument(old, x.spec.dtype): argument(new, dtype)
        for new, (old, x, dtype) in enumerate(zip(order, operands, read, strict=True))
    }
    # A level is read as a wider type, which is the same thing only where it is cast at once.
    readers = [part for part in ordered([root]) if argument(order[0], level) in set(part.args)]
    (root,) = substitute([root], renamed)
    if not all(part.primitive == "cast" for part in readers) or not _has_kernel(root):
        return None
    group, block = max(8 // bits_in(level), 1), dims[axis]
    if block % group and len(dims) == 3:
        group = 1
    if turned and group > 1 and not block % group and (stored := _bytes_behind(levels)):
        levels = Derived(ReshapeOperator((*dims[:-1], block // group)), [stored])
    return NarrowWeight(Encoding(root, level, kept, group), (levels, *factors), turned, block)


def _bytes_behind(levels: ConstantExpr) -> ConstantExpr | None:
    while isinstance(levels, Derived) and isinstance(levels.operator, ReshapeOperator):
        levels = levels.inputs[0]
    if isinstance(levels, Derived) and isinstance(levels.operator, UnpackBitsOperator):
        return levels.inputs[0]
    return None


def _is_narrow(dtype: DType) -> bool:
    return dtype.itemsize == 2 if is_float(dtype) else dtype.itemsize == 1 and dtype.kind != "b"


def _kept_as(dtype: DType) -> DType:
    return dtype if dtype in CPU_TYPES else FLOAT32 if is_float(dtype) else INT8


def _has_kernel(root: Scalar) -> bool:
    """Nothing in it may fail, since it also decodes the padding."""
    return all(
        part.dtype in CPU_TYPES
        and part.primitive not in (*ROW_REDUCTIONS, "position", "checked_index")
        and (is_float(part.dtype) or part.primitive not in ("divide", "remainder"))
        for part in ordered([root])
    )


class PackNarrowOperator(Repacking):
    """A narrow weight's operands as one array of bytes: (panels, blocks, bytes of a block).

    A block is a row of each factor, and then the rows of levels. Levels that are `turned` and come
    in bytes may keep a `word` of those side by side, as a dot instruction reads them.
    """

    def __init__(
        self,
        encoding: Encoding,
        turned: bool,
        width: int,
        word: int = 1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.encoding, self.turned, self.width, self.word = encoding, turned, width, word

    def _sizes(self, shape: Any) -> tuple[int, int, int]:
        """The blocks, the rows in each, and the columns."""
        *rows, columns = (*shape[1:], shape[0]) if self.turned else shape
        return (1, *rows)[-2], rows[-1], columns

    def infer(self, levels: TensorSpec, *factors: TensorSpec) -> list[TensorSpec]:
        blocks, block, columns = self._sizes(levels.dims)
        rows = -(-block // self.encoding.group) if bits_in(levels.dtype) < 8 else block
        nbytes = self._start_of(0) + rows * self.width * levels.dtype.itemsize
        return [TensorSpec((-(-columns // self.width), blocks, nbytes), UINT8)]

    def _start_of(self, index: int) -> int:
        """Where an operand begins in a block."""
        before = self.encoding.factors[: index - 1] if index else self.encoding.factors
        return self.width * sum(dtype.itemsize for dtype in before)

    def forward(self, levels: Array, *factors: Array) -> list[Array]:
        (blocks, block, columns), width = self._sizes(levels.shape), self.width
        shape: Any = self.infer(TensorSpec(levels.shape, levels.dtype))[0].dims
        packed = aligned_empty(shape, UINT8)
        levels = dense(levels).view(f"u{self.word}") if self.word > 1 else levels
        rows = [
            np.broadcast_to(self._upright(x, levels.ndim), (blocks, 1, columns)) for x in factors
        ]
        upright = self._upright(levels, levels.ndim)
        count = _PACKED_AT_ONCE // (blocks * block * width) + 1
        for first in range(0, len(packed), count):
            span = slice(first * width, (first + count) * width)
            parts = [
                x[..., span].astype(t) for x, t in zip(rows, self.encoding.factors, strict=True)
            ]
            parts.append(self._grouped(upright[..., span]))
            np.concatenate([*map(self._panels, parts)], axis=2, out=packed[first : first + count])
        return [packed]

    def _upright(self, x: Array, rank: int) -> Array:
        x = x.reshape((1,) * (rank - x.ndim) + x.shape)
        x = np.moveaxis(x, 0, -1) if self.turned else x
        return x if rank == 3 else x[None]

    def _grouped(self, levels: Array) -> Array:
        bits, group = bits_in(levels.dtype), self.encoding.group
        if bits >= 8:
            return levels
        low: Array = levels.view(UINT8) & (2**bits - 1)
        grouped = low[:, ::group].copy(order="K")
        for index in range(1, group):
            part = low[:, index::group]
            grouped[:, : part.shape[1]] |= part << index * bits
        return grouped

    def _panels(self, x: Array) -> Array:
        """(blocks, rows, columns) as (panels, blocks, bytes)."""
        x = x.view(f"u{x.itemsize}")
        if missing := -x.shape[2] % self.width:
            x = np.pad(x, ((0, 0), (0, 0), (0, missing)))
        panels = x.reshape(*x.shape[:2], -1, self.width).transpose(2, 0, 1, 3)
        flat: Array = np.ascontiguousarray(panels).view(UINT8).reshape(*panels.shape[:2], -1)
        return flat

    def can_restore(self, specs: Sequence[TensorSpec], index: int) -> bool:
        x, (blocks, _, columns) = specs[index], self._sizes(specs[0].dims)
        if not index:
            return bits_in(x.dtype) >= 8
        is_whole = x.ndim == specs[0].ndim and x.size == blocks * columns
        return is_whole and x.dtype == self.encoding.factors[index - 1]

    def restore(self, packed: Array, spec: TensorSpec, index: int) -> Array:
        shape: Any = spec.dims
        if not index and spec.dtype.itemsize < self.word:
            words = TensorSpec((*shape[:-1], shape[-1] // self.word), f"u{self.word}")
            return dense(self.restore(packed, words, index)).view(spec.dtype)
        (blocks, rows, columns), start = self._sizes(shape), self._start_of(index)
        part = packed[..., start : start + rows * self.width * spec.dtype.itemsize]
        panels = part.view(spec.dtype).reshape(-1, blocks, rows, self.width)
        if self.turned:  # either way, the reshape makes the only copy
            matrix = panels.transpose(0, 3, 1, 2).reshape(-1, blocks * rows)[:columns]
        else:
            matrix = panels.transpose(1, 2, 0, 3).reshape(blocks * rows, -1)[:, :columns]
        operand: Array = matrix.reshape(shape)
        return operand
