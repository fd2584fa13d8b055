"""What the kernels share that work along one axis: they see a tensor as (outer, length, inner)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from serrano_py.backends.cpu.routines import Kernel
from serrano_py.codegen.values import Operand, Value
from serrano_py.core.sizes import Dim, Dims, product

_POLL_PERIOD = 1 << 12


def around(dims: Dims, axis: int) -> tuple[Dim, Dim, Dim]:
    """How many elements the axes before `axis` have, its own length, and those of the rest."""
    axis %= len(dims)
    return product(dims[:axis]), dims[axis], product(dims[axis + 1 :])


def polled(k: Kernel, count: Value) -> Iterator[Value]:
    """A long loop within one tile, which looks now and then whether the run has been stopped."""
    for first, size in k.blocks(0, count, _POLL_PERIOD):
        k.leave_if_stopped()
        yield from k.range(first, first + size)


def columns(k: Kernel, width: Value, lanes: int) -> Iterable[tuple[Operand, Value | None]]:
    """A loop over the vectors of `width` columns. One lane says that there is only one column."""
    return [(0, None)] if lanes == 1 else k.vectors(width, lanes)
