"""The operands of C = A @ B, as the driver and the micro-kernels pass them to each other.

Each record holds views and sizes while a plan is made, and pointers and `Value`s inside a kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from serrano_py.backends.cpu.routines import Kernel
from serrano_py.backends.cpu.tiling import Region, Strided
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import INT64, DType
from serrano_py.core.layout import collapse
from serrano_py.core.sizes import Dim, Dims
from serrano_py.plan.steps import View

_LARGEST_MR = 8  # each row needs an address register
_VECTORS = 3  # in a row of the usual register tile


@dataclass(frozen=True)
class RegisterTile:
    """The MR by NR block of C that a micro-kernel keeps in registers. NR is a few `vectors`."""

    dtype: DType
    lanes: int
    vectors: int
    mr: int

    @staticmethod
    def of(target: Target, dtype: DType, vectors: int = _VECTORS) -> RegisterTile:
        """The tallest that leaves registers for one row of B and one element of A."""
        mr = min(_LARGEST_MR, (target.vector_registers - vectors - 1) // vectors)
        return RegisterTile(dtype, target.lanes(dtype), vectors, mr)

    @staticmethod
    def best(
        target: Target, dtype: DType, columns: Dim, most_vectors: int = _VECTORS
    ) -> RegisterTile:
        """The one that gets through this many columns soonest, padding included."""
        if not isinstance(columns, int):
            return RegisterTile.of(target, dtype)
        tiles = [RegisterTile.of(target, dtype, vectors) for vectors in range(most_vectors, 0, -1)]
        return min(tiles, key=lambda tile: -(-columns // tile.nr) * tile.nr * tile.slowness)

    @property
    def slowness(self) -> float:
        """The time for a multiply-add, to which each load adds about half as much again."""
        return 1 + (self.mr + self.vectors) / (2 * self.mr * self.vectors)

    @property
    def nr(self) -> int:
        return self.lanes * self.vectors

    def load_row(self, start: Pointer) -> list[Value]:
        """NR elements, as vectors."""
        return [(start + index * self.lanes).load(self.lanes) for index in range(self.vectors)]


class Stack(NamedTuple):
    """Matrices: the first one, the strides of the batch axes, and those of the rows and columns."""

    data: Any
    batch: tuple[Any, ...]
    down: Any
    across: Any

    def matrix(self, k: Kernel, index: Sequence[Value]) -> Pointer:
        start: Pointer = self.data + k.offset(index, self.batch)
        return start

    # As a `RowSource` of the driver. Its rows are read where they are.

    @property
    def buffer_pitch(self) -> int:
        return 0

    def rows(self, k: Kernel, index: Sequence[Value], part: Region, buffer: Pointer) -> Strided:
        corner = part.top * self.down + part.left * self.across
        return Strided(self.matrix(k, index) + corner, self.down)


def stacks(batch: Dims, *views: View) -> tuple[Dims, list[Stack]]:
    """The fewest batch axes that reach the matrices of all `views`, which broadcast to `batch`."""
    spread = [view.layout.broadcast((*batch, *view.dims[-2:])).strides for view in views]
    batch, strides = collapse(batch, [each[:-2] for each in spread])
    return batch, [
        Stack(view, outer, *view.layout.strides[-2:])
        for view, outer in zip(views, strides, strict=True)
    ]


def tallest(batch: Dims, rows: Dim, a: Stack, *others: Stack) -> tuple[Dims, Dim, list[Stack]]:
    """The batch, the rows of A and all the stacks, with the last batch axis made rows if it can be.

    Matrices of A that follow one another in memory, and share the `others`, are one tall matrix.
    """
    is_shared = batch and all(each.batch[-1] == 0 for each in others)
    if not (is_shared and (rows == 1 or a.batch[-1] == a.down * rows)):
        return batch, rows, [a, *others]
    a = a._replace(down=a.batch[-1] if rows == 1 else a.down)
    return batch[:-1], batch[-1] * rows, [x._replace(batch=x.batch[:-1]) for x in (a, *others)]


class PackedB(NamedTuple):
    """B as panels of NR columns in some format, with the micro-kernel that can read those.

    The panel that begins at column j has its row p at `p * panels.down + j * panels.across`. In
    a format where that is not so, `down` is 0, and the micro-kernel finds the row `Panel.first`.
    """

    panels: Stack
    tile: RegisterTile
    #: K and KC, in elements of A as the micro-kernel reads it.
    depth: Any
    kc: Any
    #: A routine of (Rows, Panel, Strided), which sets or adds to that many rows of NR sums.
    microkernel: Any
    #: The multiply-adds, or their equivalent in time, for each element of C.
    work: Any
    #: The bytes at the start of scratch memory that the micro-kernel uses.
    scratch: Any = 0
    #: How far ahead of itself the micro-kernel prefetches. A tile starts by fetching that much.
    lookahead: int = 0


class Rows(NamedTuple):
    """`count` rows of A, which are `pitch` elements apart.

    The rows of a batch lie in different runs' memory. Then the pitch is 0, and `offsets` is the
    address of a list that has each row's distance from `start` in bytes.
    """

    start: Any
    pitch: Any
    count: Any
    offsets: Any = 0

    def pointers(self, k: Kernel, dtype: DType, first: Value, height: int) -> list[Pointer]:
        """Where `height` rows begin, from the row `first` on."""
        start = self.start.pointer(dtype)
        rows = [k.variable((start + (first + i) * self.pitch).integer()) for i in range(height)]
        with k.when(self.offsets != 0):
            for i, row in enumerate(rows):
                row.value = row.value + self.offsets.pointer(INT64)[first + i]
        return [row.value.pointer(dtype) for row in rows]


class Panel(NamedTuple):
    """One KC block of a panel of B: `depth` rows, from row `first` of the whole panel on.

    The first block sets the sums, and the others add to them.
    """

    start: Any
    depth: Any
    first: Any = 0
    #: The block that comes next, which may be prefetched meanwhile.
    upcoming: Any = 0
