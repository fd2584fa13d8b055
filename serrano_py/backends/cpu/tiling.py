"""How a kernel's work is cut into tiles, which are what the pool's threads claim.

A tile must be small enough that a cancellation or a shorter run need not wait long for its end, and
that all threads finish at about the same time. It must be large enough to repay its claim, and
whatever each tile does anew, such as packing. One function, `split`, weighs these for every kernel,
and one table says how much each counts for which.

Tiling never changes a result. What does, such as the order of a sum, is fixed by the kernel itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from serrano_py.codegen.builder import Function
from serrano_py.codegen.values import Value
from serrano_py.core import sizes
from serrano_py.core.sizes import Dim, ceil_divide
from serrano_py.plan.steps import WORKERS

_NO_LIMIT = 1 << 60


class Grain(NamedTuple):
    """The granularity of one kind of tile. Where these conflict, the upper limits win."""

    #: The most and the least work in a tile, in the kernel's own unit.
    most: Dim = _NO_LIMIT
    least: Dim = 0
    #: The tiles to aim at for each worker. With 0, every tile has about the `most` work.
    per_worker: Dim = 0
    #: The most and the fewest items along the axis that is cut.
    longest: Dim = _NO_LIMIT
    shortest: int = 0


#: Whatever streams through memory and prepares nothing. Work is in cycles.
STREAM = Grain(most=60_000)
#: The iterations that the head of a loop runs inline, in cycles.
INLINE_ITERATIONS = Grain(most=1_000_000)
#: The columns of a product, in multiply-adds.
GEMM_COLUMNS = Grain(most=45_000_000, least=250_000, per_worker=4, longest=384)
#: Those of a product that a batch shares. Each tile fetches every member's rows, from whichever
#: core wrote them, and calls every member's epilogue.
SHARED_COLUMNS = Grain(most=12_000_000, least=250_000, per_worker=2, longest=384)
#: A convolution's filters. Each tile gathers its patches anew, so the tiles are fewer and wider.
CONV_FILTERS = Grain(most=45_000_000, least=500_000, per_worker=2, longest=512)
#: Its output pixels, if the filters are so few that the image is what comes from memory.
CONV_PIXELS = Grain(most=11_000_000, per_worker=4, longest=1920, shortest=108)
#: The filters under Winograd's method, in which each tile transforms its pixels anew.
WINOGRAD_FILTERS = Grain(most=45_000_000, per_worker=2)
#: The output pixels of pooling, in elements read. Neighbouring lines share their input.
DEPTHWISE_PIXELS = Grain(most=1 << 21, least=1 << 16, per_worker=4)
#: The queries of one head in prefill. Each tile packs that head's keys and values anew.
ATTENTION_QUERIES = Grain(per_worker=4, longest=384, shortest=48)
#: Heads, or such parts of them, in cycles. Only the smallest share a tile.
ATTENTION_HEADS = Grain(most=5_000)
#: The keys in decoding. The work of each is the number of heads in the tile.
ATTENTION_KEYS = Grain(most=4096, per_worker=2)
#: The rows that go down a forest, in cycles. Each tile reads all the trees.
TREE_ROWS = Grain(most=2_000_000, least=40_000, per_worker=2, longest=256)


def split(grain: Grain, length: Dim, work: Dim, multiple: int = 1, others: Dim = 1) -> Dim:
    """How many of the `length` items along an axis go in a tile, as a `multiple`.

    Each item is so much `work`, and the other axes are cut into so many `others` tiles already.
    """
    if grain.per_worker == 0:  # a polynomial, which is the quickest to evaluate for a new shape
        return ceil_divide(grain.most, work * multiple) * multiple
    arguments = length, work, multiple, others, WORKERS, *grain
    return sizes.apply(_balanced, *arguments, nonnegative=True)


# Each token of a stream binds its plan anew, and few of its tiles depend on the stream's length.
@functools.lru_cache(1024)
def _balanced(length: int, work: int, multiple: int, others: int, workers: int, *row: Any) -> int:
    """`split` in numbers: as many tiles as are wanted, within the grain's limits, all alike."""
    grain: Any = Grain(*row)
    units, work = max(1, -(-length // multiple)), max(1, work * multiple)
    wanted = -(-workers * grain.per_worker // max(1, others)) if workers > 1 else 1
    each = max(units // wanted, -(-grain.least // work), -(-grain.shortest // multiple))
    largest = max(1, min(grain.most // work, grain.longest // multiple))
    count = -(-units // max(1, min(each, largest)))
    # Three tiles take two workers as long as four do, so the tiles are made to come out even.
    step = workers // math.gcd(workers, others)
    if count > step and (extra := count % step):
        count += -extra if (count - extra) * largest >= units else step - extra
    return -(-units // count) * multiple


def block_length(length: Dim, most: Dim, multiple: int) -> Dim:
    """For cache blocking: the length of the fewest equal blocks that are at most about `most`."""
    return sizes.apply(_even, length, most, multiple, nonnegative=True)


def _even(length: int, most: int, multiple: int) -> int:
    each = -(-length // max(1, -(-length // most)))
    return max(1, -(-each // multiple)) * multiple


# The records below hold sizes while a plan is made, and `Value`s inside a kernel.


class Units(NamedTuple):
    """`total` independent pieces of work that cost `cycles` each. A tile takes a `group`."""

    total: Any
    cycles: Any
    group: Any

    @staticmethod
    def of(total: Dim, cycles: Dim, overhead: int = 30) -> Units:
        """`overhead` is for finding where a unit lies."""
        return Units(total, cycles + overhead, split(STREAM, total, cycles + overhead))

    @property
    def cost(self) -> Dim:
        cost: Dim = self.total * self.cycles
        return cost

    @property
    def tiles(self) -> Dim:
        return ceil_divide(self.total, self.group)

    def span(self, k: Function, tile: Value) -> tuple[Value, Value]:
        """The first unit of a tile, and the end of its units."""
        return tile * self.group, k.minimum((tile + 1) * self.group, self.total)

    def in_tile(self, k: Function, tile: Value) -> Iterator[Value]:
        return k.range(*self.span(k, tile))


class Region(NamedTuple):
    """A rectangle in a matrix."""

    top: Any
    height: Any
    left: Any
    width: Any


class Grid(NamedTuple):
    """Matrices of `rows` by `columns`, in tiles of `height` by `width`."""

    rows: Any
    columns: Any
    height: Any
    width: Any

    @property
    def tiles(self) -> Dim:
        """Of one matrix."""
        return ceil_divide(self.rows, self.height) * ceil_divide(self.columns, self.width)

    def locate(self, k: Function, tile: Value) -> tuple[Value, Region]:
        """The number of a tile's matrix, and its region of that."""
        rows, columns, height, width = self
        across, down = (columns + width - 1) // width, (rows + height - 1) // height
        top, left = tile // across % down * height, tile % across * width
        region = Region(top, k.minimum(height, rows - top), left, k.minimum(width, columns - left))
        return tile // across // down, region


class Strided(NamedTuple):
    """Rows in memory, each of which starts `pitch` elements after the one before."""

    start: Any
    pitch: Any
