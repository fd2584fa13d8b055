"""The loops around a formula that is a step of its own: their order, the vector axis, the tiles.

The order of a formula's axes says nothing of how its operands lie in memory. So the axes are
sorted by their strides, which is loop interchange, and neighbours that are evenly spaced in every
operand are collapsed. The vectors then lie along the innermost axis, unless that is known to be
short, or some operand is dense along another axis. In those cases that other axis becomes the row,
and each lane gets a row of its own (`passes.py`).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.elementwise import formulas
from serrano_py.backends.cpu.elementwise.formulas import LONGEST_FIXED_ROW, MOST_LANES
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Region, Strided
from serrano_py.codegen.values import Value
from serrano_py.core import sizes
from serrano_py.core.layout import SHORT, Layout, collapse
from serrano_py.core.sizes import Dim, Dims, ceil_divide
from serrano_py.operators.elementwise import renumbered
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import ROW_REDUCTIONS, Scalar, can_fail, ordered

_ROW_ELEMENTS = 16  # starting a row costs about as much as this many of its elements
#: The elements of each row in a tile, if the lanes lie across long rows and nothing is reduced.
_TILE_WIDTH = 64


class Nest(NamedTuple):
    """A formula over operands that broadcast to `dims`."""

    roots: Sequence[Scalar]
    dims: Dims
    inputs: Sequence[View]
    outputs: Sequence[View]
    #: The axes that make up a row, if the formula cares: a reduction takes in a row, `position`
    #: counts along it, and an output may have one number for it.
    axes: tuple[int, ...] = ()
    #: Whether each lane has a row of its own. `arranged` decides this.
    across_rows: bool = False

    @property
    def reductions(self) -> list[Scalar]:
        return [part for part in ordered(self.roots) if part.primitive in ROW_REDUCTIONS]

    def pruned(self) -> Nest:
        """Without the inputs that it does not read."""
        roots, used = renumbered(self.roots)
        return self._replace(roots=roots, inputs=[self.inputs[number] for number in used])


class _Axis(NamedTuple):
    length: Dim
    #: One for each operand.
    strides: Dims

    @property
    def span(self) -> int:
        """Roughly how far a step along it moves through memory."""
        return sum(abs(sizes.nominal(stride)) for stride in self.strides)

    def is_within(self, longest: int) -> bool:
        return isinstance(self.length, int) and self.length <= longest


def arranged(nest: Nest) -> Nest:
    """`nest` with its axes in the order of the loops, so that the last is the row.

    If the axes of a row do not collapse into one, the others come first.
    """
    views = [*nest.inputs, *nest.outputs]
    strides = zip(*(view.layout.broadcast(nest.dims).strides for view in views), strict=True)
    axes = [*map(_Axis, nest.dims, strides)]
    of_row = _collapsed(axis for number, axis in enumerate(axes) if number in nest.axes)
    outer = _collapsed(axis for number, axis in enumerate(axes) if number not in nest.axes)
    single = _Axis(1, (0,) * len(views))
    if nest.axes:
        row = _take_row(of_row) if of_row else single
        across_rows = bool(outer) and _lie_across(row, outer[-1], bool(nest.reductions))
    else:
        row, across_rows = _free_row(outer) if outer else (single, False)
    dims, columns = zip(*of_row, *outer, row, strict=True)
    laid_out = [
        view.laid_out(Layout(dims, own, view.layout.offset))
        for view, own in zip(views, zip(*columns, strict=True), strict=True)
    ]
    count, row_axes = len(nest.inputs), (*range(len(of_row)), len(dims) - 1)
    return Nest(nest.roots, dims, laid_out[:count], laid_out[count:], row_axes, across_rows)


def _collapsed(axes: Iterable[_Axis]) -> list[_Axis]:
    """The fewest axes that visit the same elements, with the innermost last."""
    if len(found := [axis for axis in axes if axis.length != 1]) < 2:
        return found
    lengths, strides = zip(*sorted(found, key=lambda axis: -axis.span), strict=True)
    lengths, by_operand = collapse(lengths, [*zip(*strides, strict=True)])
    return [*map(_Axis, lengths, zip(*by_operand, strict=True))]


def _take_row(axes: list[_Axis]) -> _Axis:
    """Remove and return the innermost axis that is not short, or else the innermost."""
    return axes.pop(max(range(len(axes)), key=lambda i: (not axes[i].is_within(SHORT), i)))


def _lie_across(row: _Axis, inner: _Axis, reduces: bool) -> bool:
    """Whether vectors had better lie along `inner`, the innermost of the other axes."""
    is_row_short = row.is_within(LONGEST_FIXED_ROW if reduces else SHORT)
    if is_row_short != inner.is_within(SHORT):
        return is_row_short
    return inner.span < row.span


def _free_row(axes: list[_Axis]) -> tuple[_Axis, bool]:
    """Remove the axis that is to be the row. Returns it, and whether the lanes lie across it."""
    inner = axes[-1]
    if inner.is_within(SHORT):
        return axes.pop(), bool(axes) and not axes[-1].is_within(SHORT)
    strided = [number for number, stride in enumerate(inner.strides) if stride not in (-1, 0, 1)]
    for index, axis in enumerate(axes[:-1]):
        if any(axis.strides[number] == 1 for number in strided):
            return axes.pop(index), True
    return axes.pop(), False


def launch(nest: Nest, step: Emitter, chunked: Dim | None = None) -> None:
    """Launch an `arranged` nest, whose row is one axis.

    If its first axis counts the chunks of rows that are `chunked` elements long, the last chunk of
    each gets only the elements that are left.
    """
    bound = formulas.bind(nest.roots, nest.dims, nest.inputs, nest.outputs, nest.across_rows)
    count, length, width = bound.height, bound.length, bound.length
    share = 8 * tiling.split(tiling.STREAM, length, bound.cost, multiple=128)  # elements
    pieces: Dim = 1
    multiple: Dim = MOST_LANES
    if chunked is not None:
        count, pieces, multiple = sizes.product(nest.dims[1:-1]), nest.dims[0], width
        length, width = chunked, sizes.smaller(chunked, width)
    elif not nest.reductions:
        pieces = ceil_divide(length, _TILE_WIDTH if nest.across_rows else share)
        width = sizes.smaller(length, _TILE_WIDTH) if nest.across_rows else length
        is_per_row = any(y.layout.strides[-1] == 0 for y in nest.outputs)
        if is_per_row or any(map(can_fail, ordered(nest.roots))):
            pieces = sizes.larger(pieces, 1)  # a row's own numbers are due even if it is empty
    overhead = 1 if nest.across_rows else _ROW_ELEMENTS
    height = ceil_divide(share, width + overhead)
    height = sizes.round_up(height, MOST_LANES) if nest.across_rows else height
    # With too few rows to fill a tile, it takes several pieces of each.
    each = sizes.larger(sizes.smaller(count, height) * (width + overhead), 1)
    cuts = _Cuts(count, height, length, pieces, multiple, sizes.larger(share // each, 1))
    step.launch(
        Call(tiles, cuts=cuts, is_chunked=chunked is not None, rows=bound.call),
        tiles=ceil_divide(count, height) * ceil_divide(pieces, cuts.group),
        scratch=bound.scratch,
        cost=count * (length + overhead) * bound.cost // 8,
    )


class _Cuts(NamedTuple):
    """A tile takes `height` of the `rows`, and a `group` of their `pieces`.

    The pieces of a row's `length` are equal, and a `multiple` of some power of two.
    """

    rows: Any
    height: Any
    length: Any
    pieces: Any
    multiple: Any
    group: Any


def tiles(k: Kernel, tile: Value, /, cuts: _Cuts, is_chunked: bool, rows: Routine) -> None:
    count, height, length, pieces, multiple, group = cuts
    width = ((length + pieces - 1) // pieces + multiple - 1) & -multiple
    across = (pieces + group - 1) // group
    top, first = tile // across * height, tile % across * group
    for piece in k.range(first, k.minimum(first + group, pieces)):
        left = piece * width
        part = Region(top, k.minimum(height, count - top), left, k.minimum(width, length - left))
        if is_chunked:
            part = part._replace(top=piece * count + top, left=0)
        rows(part, Strided(0, 0), k.scratch())
