"""Convolution as a matrix product whose left side, the patches, never exists as a whole.

A tile is some places by some filters of one group. For each slab of the inner axis it gathers that
much of its patches into the cache, and multiplies them by the packed filters. The slabs are the
same for every tiling, so a result does not depend on the number of threads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from serrano_py.backends.cpu import filters, panels, patches
from serrano_py.backends.cpu.formulas import Rows
from serrano_py.backends.cpu.panels import Tile
from serrano_py.backends.cpu.patches import Image
from serrano_py.backends.cpu.products import even_share, panels_of, shared_width, slabs
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.core import sizes
from serrano_py.core.layout import collapse
from serrano_py.core.sizes import Dim, Dims, ceil_divide, larger, product, round_up
from serrano_py.jit.abi import BATCH_ROWS
from serrano_py.jit.values import Pointer, Value
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.plan.steps import WORKERS, View

_SLAB_SHARE = 5 / 8  # of the first-level cache, where a panel stays while patches stream by
_MOST_ROWS, _MOST_COLUMNS = 108, 512
# Multiply-adds in a tile: few enough to cancel and to share out, enough to be worth a claim.
_LARGEST_TILE, _SMALLEST_TILE = 45_000_000, 500_000
_TILES_PER_WORKER = 4


class Pixels(NamedTuple):
    """An image that is its own patches: evenly spaced pixels under a window of one tap."""

    data: Any
    pitch: Any

    def at(self, pixel: Value, channel: Value) -> Pointer:
        element: Pointer = self.data + (pixel * self.pitch + channel)
        return element


def launch(
    op: CorrelateOperator, x: View, w: View, dims: Dims, epilogue: Rows, step: Emitter
) -> None:
    rows, columns, channels = product(dims[:-1]), w.dims[0] // op.groups, w.dims[1]
    tile, depth = Tile.best(step.target, x.dtype, columns), op.window.taps * channels
    height = sizes.apply(even_share, rows, _MOST_ROWS, tile.rows, nonnegative=True)
    strips = op.groups * ceil_divide(rows, height)
    width = sizes.apply(
        _width, strips, height, columns, depth, tile.width, WORKERS, nonnegative=True
    )
    deepest = int(_SLAB_SHARE * step.target.first_cache) // (tile.width * x.dtype.itemsize)
    slab = sizes.apply(even_share, depth, deepest, tile.lanes, nonnegative=True)
    weights = filters.packed(w, tile.width, op.groups, step)
    arguments = {
        "tile": tile, "source": _source(op, x, channels, dims, step), "weights": weights,
        "rows": rows, "columns": columns, "channels": channels, "depth": depth, "slab": slab,
        "multiply": Call(panels.multiply, tile=tile), "epilogue": epilogue.call,
    }  # fmt: skip
    step.launch(
        Call(block, height=height, width=width, **arguments),
        tiles=strips * ceil_divide(columns, width),
        scratch=height * (width + slab + tile.lanes) * x.dtype.itemsize,
        cost=op.groups * rows * round_up(columns, tile.width) * larger(depth, 1) // (2 * tile.lanes)
        + product(dims) * epilogue.cost // 8,
    )
    if step.may_share(weights, rows):
        width = shared_width(op.groups, columns, depth, tile)
        step.share(
            Call(shared_block, width=width, **arguments),
            weight=weights,
            rows=rows,
            tiles=op.groups * ceil_divide(columns, width),
            scratch=BATCH_ROWS * (width + slab + tile.lanes) * x.dtype.itemsize,
        )


def _source(
    op: CorrelateOperator, x: View, channels: Dim, dims: Dims, step: Emitter
) -> Pixels | Call:
    image, window = Image.of(x, step), op.window
    slides = window.slides(x.dims[1:-1], dims[1:-1])
    _, (pitches,) = collapse(x.dims[:-1], [(image.batch, *image.strides)])
    if len(pitches) <= 1 and all(s[:5] == (s.length, s.length, 1, 1, 1) for s in slides):
        return Pixels(image.data, sum(pitches))
    return patches.gatherer(image, slides, channels)


def _width(strips: int, height: int, columns: int, depth: int, panel: int, workers: int) -> int:
    """Filters in a tile, in whole panels. The more there are, the less is gathered twice."""
    work = max(1, height * depth)
    wanted = -(-workers * _TILES_PER_WORKER // max(1, strips)) if workers > 1 else 1
    most = min(max(columns // wanted, _SMALLEST_TILE // work), _LARGEST_TILE // work, _MOST_COLUMNS)
    return even_share(columns, max(most, panel), panel)


def block(
    k: Kernel, index: Value, /, tile: Tile, source: Pixels | Routine, weights: Pointer,
    rows: Value, columns: Value, channels: Value, depth: Value, height: Value, width: Value,
    slab: Value, multiply: Routine, epilogue: Routine,
) -> None:  # fmt: skip
    across, down = (columns + width - 1) // width, (rows + height - 1) // height
    group, strip, part = k.unravel(index, [index, down, across])
    top, left = strip * height, part * width
    count, length = k.minimum(height, rows - top), k.minimum(width, columns - left)
    panel, sums = _filters_of(group, weights, columns, depth, tile), k.scratch(tile.dtype)
    for start, thickness in slabs(k, depth, slab):
        if isinstance(source, Pixels):
            lines, pitch = source.at(top, group * channels + start), source.pitch
        else:
            lines, pitch = sums + height * width, slab + tile.lanes
            with k.when(thickness > 0):
                source(top, count, start, thickness, group * channels, lines, pitch)
        for column, here, upcoming in panels_of(k, left, length, depth, start, slab, tile):
            multiply(
                lines, pitch, 0, panel + here, sums + column, width, count, thickness, start,
                panel + upcoming,
            )  # fmt: skip
    epilogue(top, count, group * columns + left, length, sums, width, 0)


def shared_block(
    k: Kernel, index: Value, /, tile: Tile, weights: Pointer, columns: Value, channels: Value,
    depth: Value, width: Value, slab: Value, multiply: Routine, **_: Any,
) -> None:  # fmt: skip
    """Some filters by the places of all the runs of a batch, which gather their own patches."""
    group, part = k.unravel(index, [index, (columns + width - 1) // width])
    left, length = part * width, k.minimum(width, columns - part * width)
    panel, sums = _filters_of(group, weights, columns, depth, tile), k.scratch(tile.dtype)
    lines, pitch, count = sums + BATCH_ROWS * width, slab + tile.lanes, k.variable(0)
    for start, thickness in slabs(k, depth, slab):
        count.value = 0
        for own in k.sharers():
            target = lines + count.value * pitch
            if isinstance(own.source, Pixels):
                for row in k.range(0, own.rows):
                    pixel = own.source.at(row, group * channels + start)
                    (target + row * pitch).copy_from(pixel, thickness)
            else:
                own.source(0, own.rows, start, thickness, group * channels, target, pitch)
            count.value = count.value + own.rows
        for column, here, upcoming in panels_of(k, left, length, depth, start, slab, tile):
            multiply(
                lines, pitch, 0, panel + here, sums + column, width, count.value, thickness, start,
                panel + upcoming,
            )  # fmt: skip
    count.value = 0
    for own in k.sharers():
        own.epilogue(
            0, own.rows, group * columns + left, length, sums + count.value * width, width, 0
        )
        count.value = count.value + own.rows


def _filters_of(
    group: Value, weights: Pointer, columns: Value, depth: Value, tile: Tile
) -> Pointer:
    return weights + group * ((columns + tile.width - 1) // tile.width * tile.width) * depth
