"""Writing slices at indices. Every index is checked before it is used.

Updates of one element must take effect in their order, so threads cannot simply divide the updates.
They divide the result: each owns some columns of it, or a band of its rows, and goes through all
the indices. Sums of integers are the exception, since their order does not matter. There each
thread counts a share of the updates in a table of its own, and the tables are added up.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from serrano_py.backends.cpu.elementwise.elements import combiner
from serrano_py.backends.cpu.reductions.lines import around
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.dtypes import INT64, UINT64, is_integer
from serrano_py.core.sizes import ceil_divide, larger, smaller
from serrano_py.operators.indexing import ScatterOperator
from serrano_py.plan.steps import WORKERS, View

_TOTALS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}
#: The columns that a unit owns.
_COLUMNS = 256
#: The indices that are looked at between two polls, and those of them in one unrolled iteration.
_BATCH, _UNROLLED = 1024, 4
#: The fewest elements of updates that repay a table or a band of their own.
_LEAST_SHARE = 1 << 16
_MOST_TABLES = 8
#: How many updates before its own a row of the result is prefetched.
_AHEAD = 12


class Updates(NamedTuple):
    """Slices of `values` for `count` indices into an axis of this `length`."""

    indices: Any
    count: Any
    length: Any
    values: Any
    #: Whether one number stands for all of the `values`, as when occurrences are counted.
    is_uniform: bool
    #: How they combine with what is there, or None if they replace it.
    kind: str | None

    def row(self, k: Kernel, number: Value) -> Value:
        """The index of this `number`, counted from the front. One comparison passes most."""
        index = self.indices[number]
        row = k.variable(index.to(INT64))
        if index.dtype.kind == "i":
            row.value = row.value + (self.length & row.value >> 63)
        with k.when(row.value.to(UINT64) >= self.length.to(UINT64)):
            k.checked_index(self.indices[number], self.length)
        return row.value

    def apply(self, target: Pointer, new: Value, mask: Value | None = None) -> None:
        if self.kind is not None:
            new = combiner(self.kind, new.dtype)(target.load(new.lanes, mask), new)
        target.store(new, mask)


def lower(op: ScatterOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    """The result holds the data already."""
    (data, indices, values), (result,) = inputs, outputs
    outer, length, inner = around(data.dims, op.axis)
    is_uniform = inner == 1 and bool(values.dims) and all(n == 0 for n in values.layout.strides)
    updates = Updates(
        step.dense(indices), indices.size, length, values if is_uniform else step.dense(values),
        is_uniform, _TOTALS.get(op.reduction),
    )  # fmt: skip
    if inner != 1:
        across = larger(ceil_divide(inner, _COLUMNS), 1)  # empty slices have indices to check
        width = smaller(inner, _COLUMNS)
        bands = sizes.apply(_count_bands, outer * across, indices.size, width, WORKERS)
        units = Units.of(outer * across, indices.size * (4 + width // 2))
        cost, units = units.cost, units._replace(total=units.total * bands)
        call = Call(
            scatter_slices, updates=updates, result=result, inner=inner, across=across,
            bands=bands, units=units,
        )  # fmt: skip
        step.launch(call, tiles=units.tiles, cost=cost)
    elif outer == 1 and op.reduction == "add" and is_integer(data.dtype):
        _count(updates, result, step)
    else:
        units = Units.of(outer, 2 * indices.size)
        step.launch_over(units, scatter_elements, updates=updates, result=result)


def _count_bands(units: int, count: int, width: int, workers: int) -> int:
    """Each band reads every index, so there are only enough to give each thread a unit."""
    if width < 8:
        return 1
    return max(1, min(-(-workers // max(units, 1)), count * width // _LEAST_SHARE))


def _count_tables(count: int, length: int) -> int:
    return max(1, min(_MOST_TABLES, count // max(_LEAST_SHARE, 4 * length)))


def _count(updates: Updates, result: View, step: Emitter) -> None:
    """The result is the first table."""
    tables = sizes.apply(_count_tables, updates.count, updates.length, nonnegative=True)
    others = step.allocate((tables - 1, updates.length), result.dtype)
    call = Call(count_in_table, updates=updates, result=result, others=others, tables=tables)
    step.launch(call, tiles=tables, cost=2 * updates.count)
    if tables != 1:
        units = Units.of(updates.length * smaller(tables - 1, 1), tables, overhead=0)
        step.launch_over(units, add_tables, result=result, others=others, tables=tables)


def count_in_table(
    k: Kernel, tile: Value, /, updates: Updates, result: Pointer, others: Pointer, tables: Value
) -> None:
    own = others + (tile - 1) * updates.length
    with k.when(tile > 0):
        own.clear(updates.length)
    table = k.select(tile > 0, own.integer(), result.integer()).pointer(result.dtype)
    start, end = (updates.count * number // tables for number in (tile, tile + 1))
    _update_elements(k, updates, updates.values, table, start, end)


def add_tables(
    k: Kernel, tile: Value, /, result: Pointer, others: Pointer, tables: Value, units: Units
) -> None:
    (start, end), lanes = units.span(k, tile), k.target.lanes(result.dtype)
    for table in k.range(0, tables - 1):
        for index, mask in k.vectors(end - start, lanes):
            total, part = result + (start + index), others + (table * units.total + start + index)
            total.store(total.load(lanes, mask) + part.load(lanes, mask), mask)


def scatter_elements(
    k: Kernel, tile: Value, /, updates: Updates, result: Pointer, units: Units
) -> None:
    """The result is (outer, length), and a unit is one line of it."""
    for line in units.in_tile(k, tile):
        values = updates.values + (0 if updates.is_uniform else line * updates.count)
        target = result + line * updates.length
        _update_elements(k, updates, values, target, k.size(0), updates.count)


def _update_elements(
    k: Kernel, updates: Updates, values: Pointer, target: Pointer, start: Value, end: Value
) -> None:
    for first, size in k.blocks(start, end, _BATCH):
        k.leave_if_stopped()
        uniform = values.load() if updates.is_uniform else None
        for number in _unrolled(k, first, size):
            new = values[number] if uniform is None else uniform
            updates.apply(target + updates.row(k, number), new)


def _unrolled(k: Kernel, start: Value, count: Value) -> Iterator[Value]:
    rest = start + (count & -_UNROLLED)
    for first in k.range(start, rest, _UNROLLED):
        yield from (first + offset for offset in range(_UNROLLED))
    yield from k.range(rest, start + count)


def scatter_slices(
    k: Kernel, tile: Value, /, updates: Updates, result: Pointer, inner: Value, across: Value,
    bands: Value, units: Units,
) -> None:  # fmt: skip
    """The result is (outer, length, inner), cut into `bands` of rows and `across` its columns."""
    lanes, numbers, rows = k.target.lanes(result.dtype), *(k.array(_BATCH, INT64) for _ in range(2))
    for unit in units.in_tile(k, tile):
        outer, column, band = k.unravel(unit, [units.total, across, bands])
        top, bottom = (updates.length * number // bands for number in (band, band + 1))
        left = column * _COLUMNS
        sources = updates.values + (outer * updates.count * inner + left)
        targets = result + (outer * updates.length * inner + left)
        for first, size in k.blocks(0, updates.count, _BATCH):
            k.leave_if_stopped()
            # Listing the band's own updates first spares a branch that could not be predicted.
            own = k.variable(0)
            for number in k.range(first, first + size):
                row = updates.row(k, number)
                numbers[own.value], rows[own.value] = number, row
                own.value = own.value + k.size((row >= top) & (row < bottom))
            for listed in k.range(0, own.value):
                source, target = sources + numbers[listed] * inner, targets + rows[listed] * inner
                ahead = targets + rows[k.minimum(listed + _AHEAD, own.value - 1)] * inner
                for index, mask in k.vectors(k.minimum(_COLUMNS, inner - left), lanes):
                    (ahead + index).prefetch(level=1)
                    updates.apply(target + index, (source + index).load(lanes, mask), mask)
