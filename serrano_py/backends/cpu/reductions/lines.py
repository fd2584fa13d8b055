"""What the kernels share that work along one axis: they see a tensor as (outer, length, inner)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from serrano_py.backends.cpu.routines import Kernel
from serrano_py.codegen.values import Operand, Value
from serrano_py.core.sizes import Dim, Dims, ceil_divide, product

_TILE_CYCLES = 60_000
_UNIT_CYCLES = 30  # for finding where a unit lies
_POLL_TURNS = 1 << 12


def around(dims: Dims, axis: int) -> tuple[Dim, Dim, Dim]:
    """How many elements the axes before `axis` have, its own length, and those of the rest."""
    axis %= len(dims)
    return product(dims[:axis]), dims[axis], product(dims[axis + 1 :])


class Units(NamedTuple):
    """`total` independent pieces of work, that cost `cycles` each. A tile takes a `group`."""

    total: Any
    cycles: Any
    group: Any

    @staticmethod
    def of(total: Dim, cycles: Dim) -> Units:
        cycles = cycles + _UNIT_CYCLES
        return Units(total, cycles, ceil_divide(_TILE_CYCLES, cycles))

    @property
    def cost(self) -> Dim:
        cost: Dim = self.total * self.cycles
        return cost

    @property
    def tiles(self) -> Dim:
        return ceil_divide(self.total, self.group)

    def in_tile(self, k: Kernel, tile: Value) -> Iterator[Value]:
        return k.range(tile * self.group, k.minimum((tile + 1) * self.group, self.total))


def polled(k: Kernel, count: Value) -> Iterator[Value]:
    """A loop that no other thread can take a part of, and which ends if the run is stopped."""
    for first, size in k.blocks(0, count, _POLL_TURNS):
        k.leave_if_stopped()
        yield from k.range(first, first + size)


def columns(k: Kernel, width: Value, lanes: int) -> Iterable[tuple[Operand, Value | None]]:
    """A loop over the vectors of `width` columns. One lane says that there is only one column."""
    return [(0, None)] if lanes == 1 else k.vectors(width, lanes)
