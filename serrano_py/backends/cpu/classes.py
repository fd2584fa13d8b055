"""Checking that integers name classes, as a loss's labels must."""

from __future__ import annotations

import numpy as np

from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import INT64
from serrano_py.core.faults import Fault
from serrano_py.operators.indexing import CheckedClassOperator
from serrano_py.plan.steps import View
from serrano_py.scalar.numpy_form import LARGEST_INDEX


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
