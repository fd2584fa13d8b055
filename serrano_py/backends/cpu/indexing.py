"""Reading slices at indices, and writing them back. Every index is checked before it is used."""

from __future__ import annotations

import numpy as np

from serrano_py.backends.cpu.elementwise.elements import combiner
from serrano_py.backends.cpu.reductions.lines import around, columns, polled
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import INT64
from serrano_py.core.faults import Fault
from serrano_py.core.sizes import ceil_divide, larger, smaller
from serrano_py.operators.indexing import CheckedClassOperator, GatherOperator, ScatterOperator
from serrano_py.plan.steps import View
from serrano_py.scalar.numpy_form import LARGEST_INDEX

_SCATTER_COLUMNS = 64
_TOTALS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


def lower_gather(
    op: GatherOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    data, indices = map(step.dense, inputs)
    outer, length, inner = around(data.dims, op.axis)
    units = Units.of(outer * indices.size, inner * data.dtype.itemsize // 4, overhead=4)
    step.launch_over(
        units, gather, single=inner == 1, data=data, indices=indices, result=outputs[0],
        length=length, inner=inner, count=indices.size,
    )  # fmt: skip


def gather(
    k: Kernel, tile: Value, /, single: bool, data: Pointer, indices: Pointer, result: Pointer,
    length: Value, inner: Value, count: Value, units: Units,
) -> None:  # fmt: skip
    """data is (outer, length, inner), and the result is (outer, count, inner)."""
    first, end = units.span(k, tile)
    for outer in k.range(first // count, (end - 1) // count + 1):
        base = outer * count
        for index in k.range(k.maximum(first - base, 0), k.minimum(end - base, count)):
            row = outer * length + k.checked_index(indices[index], length)
            if single:
                result[base + index] = data[row]
            else:
                (result + (base + index) * inner).copy_from(data + row * inner, inner)


def lower_scatter(
    op: ScatterOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    (data, indices, updates), (result,) = inputs, outputs
    step.copy(data, result)
    outer, length, inner = around(data.dims, op.axis)
    across = larger(ceil_divide(inner, _SCATTER_COLUMNS), 1)  # empty slices have indices to check
    cycles = indices.size * (4 + smaller(inner, _SCATTER_COLUMNS) // 2)
    step.launch_over(
        Units.of(outer * across, cycles), scatter, kind=_TOTALS.get(op.reduction),
        single=inner == 1, indices=step.dense(indices), updates=step.dense(updates), result=result,
        length=length, inner=inner, count=indices.size, across=across,
    )  # fmt: skip


def scatter(
    k: Kernel, tile: Value, /, kind: str | None, single: bool, indices: Pointer, updates: Pointer,
    result: Pointer, length: Value, inner: Value, count: Value, across: Value, units: Units,
) -> None:  # fmt: skip
    """A unit owns some columns of the result, so repeated indices take effect in their order."""
    lanes = 1 if single else k.target.lanes(result.dtype)
    inner = k.size(1) if single else inner
    for unit in units.in_tile(k, tile):
        outer, left = unit // across, unit % across * _SCATTER_COLUMNS
        for index in polled(k, count):
            row = outer * length + k.checked_index(indices[index], length)
            source = updates + ((outer * count + index) * inner + left)
            target = result + (row * inner + left)
            for column, mask in columns(k, k.minimum(_SCATTER_COLUMNS, inner - left), lanes):
                new = (source + column).load(lanes, mask)
                if kind is not None:
                    new = combiner(kind, new.dtype)((target + column).load(lanes, mask), new)
                (target + column).store(new, mask)


def lower_checked_class(
    op: CheckedClassOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    x = step.dense(inputs[0])
    units = Units.of(x.size, 0)
    call = Call(check_classes, x=x, y=outputs[0], count=op.count, units=units)
    step.launch(call, tiles=units.tiles, cost=2 * x.size)
    step.last.noun = op.noun


def check_classes(
    k: Kernel, tile: Value, /, x: Pointer, y: Pointer, count: Value, units: Units
) -> None:
    for index in units.in_tile(k, tile):
        given = x[index]
        value = (k.minimum(given, LARGEST_INDEX) if x.dtype == np.uint64 else given).to(INT64)
        with k.when((given < 0) | (value >= count)):
            k.worker.bad_index, k.worker.bad_length = value, count
            k.leave(Fault.BAD_CLASS)
        y[index] = value
