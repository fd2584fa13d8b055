"""Reductions over one run of neighbouring axes."""

from __future__ import annotations

from serrano_py.backends.cpu.elements import Total
from serrano_py.backends.cpu.lines import columns, polled
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.totals import Pass, passes
from serrano_py.core.dtypes import FLOAT64
from serrano_py.core.sizes import ceil_divide, larger
from serrano_py.jit.values import Pointer, Value
from serrano_py.operators.reductions import Reduction, is_ordered
from serrano_py.plan.steps import View

_TILE_ELEMENTS = 1 << 16
_COLUMNS = 256  # in a tile


def lower(op: Reduction, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    for each in passes(op, step.dense(inputs[0]), outputs[0], step.allocate):
        _launch(each, is_ordered(op, each.x.dtype), step)


def _launch(reduction: Pass, in_order: bool, step: Emitter) -> None:
    kind, x, y, outer, length, inner, chunk, chunks, divisor = reduction
    across = 1 if inner == 1 else ceil_divide(inner, _COLUMNS)
    units = outer * chunks * across
    each = larger(length * inner // larger(chunks * across, 1), 16)
    group = ceil_divide(_TILE_ELEMENTS, each)
    step.launch(
        Call(
            reduce, kind=kind, by_row=inner == 1, in_order=in_order, x=x, y=y, length=length,
            inner=inner, chunk=chunk, chunks=chunks, across=across, units=units, group=group,
            divisor=divisor,
        ),
        tiles=ceil_divide(units, group),
        cost=outer * (length + 8) * inner // 2,
    )  # fmt: skip


def reduce(
    k: Kernel, tile: Value, /, kind: str, by_row: bool, in_order: bool, x: Pointer, y: Pointer,
    length: Value, inner: Value, chunk: Value, chunks: Value, across: Value, units: Value,
    group: Value, divisor: Value,
) -> None:  # fmt: skip
    """x is (outer, length, inner) and y is (outer, chunks, inner)."""
    lanes = 1 if by_row and in_order else 2 * k.target.vector_bytes // max(x.dtype.itemsize, 4)

    def finished(total: Value) -> Value:
        return (total / divisor.to(FLOAT64) if kind == "mean" else total).to(y.dtype)

    for unit in k.range(tile * group, k.minimum((tile + 1) * group, units)):
        line, left = unit // across, unit % across * _COLUMNS
        start = line % chunks * chunk
        count = k.minimum(chunk, length - start)
        source = x + ((line // chunks * length + start) * inner + left)
        if by_row and not in_order:
            total = Total(k, kind, x.dtype, lanes)
            for index, mask in k.vectors(count, lanes):
                total.take((source + index).load(lanes, mask), mask)
            y[line] = finished(total.overall)
            continue
        # Each lane goes down a column, in order. A row that is taken so is one column.
        for column, mask in columns(k, k.minimum(_COLUMNS, inner - left), lanes):
            total = Total(k, kind, x.dtype, lanes)
            for index in polled(k, count) if in_order else k.range(0, count):
                total.take((source + (index * inner + column)).load(lanes, mask))
            (y + (line * inner + left + column)).store(finished(total.by_lane), mask)
