"""Reductions over neighbouring axes, in the one or two passes that `backends/totals.py` lays down.

Along the last axis, a vector runs down a row and its lanes are combined at the end. Along any
other, each lane keeps to a column of its own.
"""

from __future__ import annotations

from typing import Any

from serrano_py.backends.cpu.elementwise.elements import Total
from serrano_py.backends.cpu.reductions.lines import polled
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.backends.totals import passes
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import FLOAT64
from serrano_py.core.sizes import ceil_divide, larger
from serrano_py.operators.reductions import Reduction, is_ordered
from serrano_py.plan.steps import View

#: Widening takes so many instructions that the processor alone would not look far enough ahead.
_PREFETCH_BYTES = 4096
_COLUMNS = 256  # in a tile
_ROWS_AT_ONCE = 4  # as many multiplications as a core can have under way


def lower(op: Reduction, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    for each in passes(op, step.dense(inputs[0]), outputs[0], step.allocate):
        _, x, y, outer, length, inner, _, chunks, _ = each
        in_order, by_row = is_ordered(op, x.dtype), inner == 1
        if in_order and by_row:
            units = Units.of(ceil_divide(outer, _ROWS_AT_ONCE), _ROWS_AT_ONCE * length)
            step.launch_over(units, multiply_rows, x=x, y=y, rows=outer, length=length)
            continue
        across = 1 if by_row else ceil_divide(inner, _COLUMNS)
        cycles = larger(length * inner // larger(chunks * across, 1), 16)
        units = Units.of(outer * chunks * across, cycles, overhead=0)
        call = Call(
            reduce, reduction=each, by_row=by_row, in_order=in_order, across=across, units=units
        )
        step.launch(call, tiles=units.tiles, cost=outer * (length + 8) * inner // 2)


def reduce(
    k: Kernel, tile: Value, /, reduction: Any, by_row: bool, in_order: bool, across: Value,
    units: Units,
) -> None:  # fmt: skip
    """`reduction` is a `Pass`. A unit is one chunk of a row, or of some neighbouring columns."""
    kind, x, y, _, length, inner, chunk, chunks, divisor = reduction
    lanes = 2 * k.target.vector_bytes // max(x.dtype.itemsize, 4)

    def finished(total: Value) -> Value:
        return (total / divisor.to(FLOAT64) if kind == "mean" else total).to(y.dtype)

    for unit in units.in_tile(k, tile):
        line, left = unit // across, unit % across * _COLUMNS
        start = line % chunks * chunk
        count = k.minimum(chunk, length - start)
        source = x + ((line // chunks * length + start) * inner + left)
        if by_row:
            total = Total(k, kind, x.dtype, lanes)
            for index, mask in k.vectors(count, lanes):
                (source + (index + _PREFETCH_BYTES // x.dtype.itemsize)).prefetch()
                total.take((source + index).load(lanes, mask), mask)
            y[line] = finished(total.overall)
            continue
        # Each lane goes down a column, in order.
        for column, mask in k.vectors(k.minimum(_COLUMNS, inner - left), lanes):
            total = Total(k, kind, x.dtype, lanes)
            for index in polled(k, count) if in_order else k.range(0, count):
                total.take((source + (index * inner + column)).load(lanes, mask))
            (y + (line * inner + left + column)).store(finished(total.by_lane), mask)


def multiply_rows(
    k: Kernel, tile: Value, /, x: Pointer, y: Pointer, rows: Value, length: Value, units: Units
) -> None:
    """x is (rows, length), and y gets the product of each row, whose factors are taken in order.

    Each multiplication waits for the one before it, so several rows are interleaved to fill that
    time. A last group that is short repeats its last row.
    """
    for unit in units.in_tile(k, tile):
        group = [k.minimum(unit * _ROWS_AT_ONCE + i, rows - 1) for i in range(_ROWS_AT_ONCE)]
        products = [(row, Total(k, "prod", x.dtype, 1)) for row in group]
        for index in polled(k, length):
            for row, product in products:
                product.take(x[row * length + index])
        for row, product in products:
            y[row] = product.by_lane.to(y.dtype)
