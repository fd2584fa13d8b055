"""Reading slices at indices. Every index is checked before it is used."""

from __future__ import annotations

import numpy as np

from serrano_py.backends.cpu.reductions.lines import around
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import INT64
from serrano_py.core.faults import Fault
from serrano_py.operators.indexing import CheckedClassOperator, GatherOperator
from serrano_py.plan.steps import View
from serrano_py.scalar.numpy_form import LARGEST_INDEX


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
