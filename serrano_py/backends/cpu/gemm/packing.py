"""Packing B as panels: NR columns each, with the rows of a panel one after another.

A micro-kernel then reads B in one unbroken stream, whatever strides it came with. A weight is
packed once, by NumPy, and a matrix that a run computes is packed by a launch before its product.

For a dot instruction, which multiplies several neighbouring elements along K at once, a `group` of
rows is interleaved. A panel is then (K / group, NR, group). Panels are padded with zeros.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.gemm.operands import Stack, stacks
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Grid, Strided
from serrano_py.codegen.shuffles import transposed
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import Array, DType, aligned_empty
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Options
from serrano_py.core.sizes import Dim, Dims, ceil_divide, larger, product, round_up, smaller
from serrano_py.core.specs import TensorSpec
from serrano_py.plan.constants import ConstantExpr, Derived, Repacking
from serrano_py.plan.steps import Home, View
from serrano_py.scalar.expression import Scalar, argument, ordered

#: The rows in a tile and in one call of the routine, so that memory is read in few, long streams.
#: The second pair is for a source that is stored transposed.
_ROWS, _TRANSPOSED_ROWS = (64, 8), (512, 256)
#: Why a weight has to be packed again in each run.
NOT_CONSTANT = "runs change it, or it is a view that depends on their sizes"


class PackOperator(Repacking):
    """Matrices (..., K, N) as (..., panels, K / group, nr, group): how a weight is kept."""

    def __init__(self, nr: int, group: int = 1, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.nr, self.group = nr, group

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [x.with_dims(self._packed_dims(x.dims))]

    def _packed_dims(self, dims: Dims) -> Any:
        *batch, depth, columns = dims
        groups, panels = ceil_divide(depth, self.group), ceil_divide(columns, self.nr)
        return *batch, panels, groups, self.nr, self.group

    def forward(self, x: Array) -> list[Array]:
        packed = aligned_empty(self._packed_dims(x.shape), x.dtype)
        *batch, _, groups, nr, group = packed.shape
        if missing := groups * group - x.shape[-2]:
            x = np.pad(x, [*[(0, 0)] * len(batch), (0, missing), (0, 0)])
        # In the order of x's axes, and split as x is: (..., groups, group, panels, nr).
        target, x = (
            np.moveaxis(packed, (-4, -2), (-2, -1)),
            x.reshape(*batch, groups, group, x.shape[-1]),
        )
        whole, rest = divmod(x.shape[-1], nr)
        target[..., :whole, :] = x[..., : whole * nr].reshape(*x.shape[:-1], whole, nr)
        if rest:
            target[..., whole, :rest], target[..., whole, rest:] = x[..., whole * nr :], 0
        return [packed]

    def restore(self, packed: Array, spec: TensorSpec, index: int) -> Array:
        *batch, panels, groups, nr, group = packed.shape
        shape: Any = spec.dims
        padded = np.moveaxis(packed, (-4, -2), (-2, -1)).reshape(
            *batch, groups * group, panels * nr
        )
        return padded[..., : shape[-2], : shape[-1]]


def constant_panels(weight: ConstantExpr, batch: Dims, nr: int, group: int = 1) -> Stack:
    """The panels of these matrices, packed ahead of the runs, with strides for the `batch` axes."""
    expr = Derived(PackOperator(nr, group), [weight])
    packed = View.whole(Home.FIXED, expr.spec.dims, expr.spec.dtype, expr)
    return _stack(packed, weight.spec.dims, batch, nr, group)


def panels_of(b: View, batch: Dims, nr: int, group: int, routine: Call, step: Emitter) -> Stack:
    """The same for any `b`. If it is not one constant matrix, `routine` packs it in each run."""
    *outer, depth, columns = b.dims
    if not outer and (weight := step.expression_of(b)) is not None:
        return constant_panels(weight, batch, nr, group)
    if b.buffer.expr is not None:
        step.missed("packed weights", "it is a stack of matrices" if outer else NOT_CONSTANT)
    # A matrix that is broadcast over the batch is packed once.
    own = [1 if s == 0 else n for n, s in zip(outer, b.layout.strides, strict=False)]
    padded = round_up(depth, group), round_up(columns, nr)
    packed = step.allocate((*own, *padded), b.dtype)
    source = b.laid_out(b.layout._replace(dims=(*own, depth, columns)))
    launch(source, packed, Panels(nr, padded[0] * nr, nr, padded[1]), routine, step)
    step.last.is_packing = True
    return _stack(packed, source.dims, batch, nr, group)


def _stack(packed: View, dims: Dims, batch: Dims, nr: int, group: int) -> Stack:
    """How to find the panels in `packed`, which were made of matrices with these `dims`."""
    padded = round_up(dims[-2], group), round_up(dims[-1], nr)
    layout = Layout.dense((*dims[:-2], *padded)).broadcast((*batch, *padded))
    return Stack(packed, layout.strides[:-2], nr, padded[0])


def with_unit_step(view: View, step: Emitter) -> View:
    """`view` with the elements of each row side by side, as a micro-kernel needs them in A."""
    if view.layout.strides[-1] == 1 or view.dims[-1] == 1:
        return view
    target = step.allocate(view.dims, view.dtype)
    transpose(view, target, step)
    return target


def transpose(source: View, target: View, step: Emitter) -> None:
    """Copy matrices into dense rows. That is packing into panels which lie side by side."""
    width = 2 * step.target.lanes(source.dtype)
    panels = Panels(width, width, target.layout.strides[-2], source.dims[-1])
    launch(source, target, panels, Call(pack, dtype=source.dtype), step)


class Panels(NamedTuple):
    """Panels of `width` columns that start `spacing` apart, and whose rows are `pitch` apart."""

    width: Any
    spacing: Any
    pitch: Any
    #: The columns of all of them together, with their padding.
    padded: Any


class Matrix(NamedTuple):
    """What a packing routine reads: a first element, two strides and two lengths."""

    start: Any
    down: Any
    across: Any
    rows: Any
    columns: Any


def launch(source: View, target: View, panels: Panels, routine: Call, step: Emitter) -> None:
    """Pack each matrix of `source` into the one of `target`, by a `routine` like `pack`."""
    batch, (read, written) = stacks(source.dims[:-2], source, target)
    rows, columns = source.dims[-2:]
    height, rows_at_once = _TRANSPOSED_ROWS if source.layout.strides[-2] == 1 else _ROWS
    cycles: Dim = larger(smaller(rows, height), 1)
    grid = Grid(rows, columns, height, tiling.split(tiling.STREAM, columns, cycles, panels.width))
    call = Call(
        pack_tile, batch=batch, source=read, target=written, grid=grid, panels=panels,
        rows_at_once=rows_at_once, routine=routine,
    )  # fmt: skip
    step.launch(call, tiles=product(batch) * grid.tiles, cost=source.size)


def pack_tile(
    k: Kernel, number: Value, /, batch: tuple[Value, ...], source: Stack, target: Stack, grid: Grid,
    panels: Panels, rows_at_once: Value, routine: Routine,
) -> None:  # fmt: skip
    matrix, tile = grid.locate(k, number)
    index, (width, spacing, pitch, padded) = k.unravel(matrix, batch), panels
    start, end = source.matrix(k, index), target.matrix(k, index)
    for row, rows in k.blocks(tile.top, tile.top + tile.height, rows_at_once):
        for column, columns in k.blocks(tile.left, tile.left + tile.width, width):
            first = start + (row * source.down + column * source.across)
            routine(
                Matrix(first, source.down, source.across, rows, columns),
                Strided(end + (column // width * spacing + row * pitch), pitch),
                k.minimum(width, padded - column),
            )


def pack(
    k: Kernel, source: Matrix, target: Strided, width: Value, /, dtype: DType,
    ahead: Value | None = None, prologue: Scalar | None = None,
) -> None:  # fmt: skip
    """Copy a matrix of any strides into rows, and pad those with zeros to `width`.

    Each element goes through the `prologue`. For a large matrix that comes from memory, what lies
    so many elements `ahead` is prefetched.
    """
    root = argument(0, dtype) if prologue is None else prologue
    lanes = min(k.target.lanes(root.dtype), 8 if ahead is None else 16)
    (_, down, across, rows, columns), pitch = source, target.pitch
    start, end = source.start.pointer(dtype), target.start.pointer(root.dtype)

    def converted(x: Value) -> Value:
        return elements.evaluate(k, ordered([root]), lambda _: x, x.lanes)[root]

    def load(offset: Value) -> Value:
        if ahead is not None:
            (start + (offset + ahead)).prefetch()
        return converted((start + offset).load(lanes))

    # A transposed source is read along its columns, and transposed in registers a square at a time.
    done_rows, done_columns = k.variable(0), k.variable(0)
    with k.when((down == 1) & (across != 1)):
        # Where the padding has room, zeros fill up the last square, as for a short text's keys.
        filled = k.minimum(columns + lanes - 1, width) & -lanes
        done_rows.value, zeros = rows & -lanes, k.constant(0, root.dtype, lanes)
        for column in k.range(0, filled, lanes):
            for row in k.range(0, done_rows.value, lanes):
                square = [
                    k.select(j < columns, load(k.minimum(j, columns - 1) * across + row), zeros)
                    for j in (column + i for i in range(lanes))
                ]
                for i, vector in enumerate(transposed(square)):
                    (end + ((row + i) * pitch + column)).store(vector)
        # The columns that are left, such as the three of an RGB image, are read in vectors too.
        for column in k.range(filled, columns):
            for row in k.range(0, done_rows.value, lanes):
                vector = load(column * across + row)
                for i in range(lanes):
                    end[(row + i) * pitch + column] = vector.lane(i)
        done_columns.value = k.maximum(filled, columns)
    for row in k.range(k.select(done_columns.value == width, done_rows.value, 0), rows):
        line: Pointer = end + row * pitch
        done = k.variable(k.select(row < done_rows.value, done_columns.value, 0))
        with k.when(across == 1):
            done.value = columns & -lanes
            for column in k.range(0, done.value, lanes):
                (line + column).store(load(row * down + column))
        for column in k.range(done.value, columns):
            line[column] = converted(start[row * down + column * across])
        for column, mask in k.vectors(width - (first := k.maximum(done.value, columns)), lanes):
            (line + (first + column)).store(k.constant(0, root.dtype, lanes), mask)


@dataclass(frozen=True)
class Groups:
    """Panels of `nr` columns of `dtype`, in which each `group` of rows is interleaved."""

    dtype: DType
    nr: int
    group: int


def pack_groups(
    k: Kernel, source: Matrix, target: Strided, width: Value, /, layout: Groups
) -> None:
    """As `pack`, for a dot instruction."""
    (_, down, across, depth, columns), nr, group = source, layout.nr, layout.group
    start, panel = source.start.pointer(layout.dtype), target.start.pointer(layout.dtype)
    done = k.variable(0)
    with k.when((across == 1) & (columns == nr)):
        done.value = depth & -group
        for top in k.range(0, done.value, group):
            rows = [(start + (top + i) * down).load(nr) for i in range(group)]
            while half := len(rows) // 2:
                rows = [*map(_interleaved, rows[:half], rows[half:])]
            (panel + top * nr).store(rows[0])
    for top in k.range(done.value, depth, group):
        (panel + top * nr).store(k.constant(0, layout.dtype, nr * group))
        for row in k.range(top, k.minimum(top + group, depth)):
            line = panel + (top * nr + (row - top))
            for column in k.range(0, columns):
                line[column * group] = start[row * down + column * across]


def _interleaved(a: Value, b: Value) -> Value:
    return a.shuffle(b, [lane // 2 + lane % 2 * a.lanes for lane in range(2 * a.lanes)])
