"""Writing slices at indices. Every index is checked before it is used."""

from __future__ import annotations

from serrano_py.backends.cpu.elementwise.elements import combiner
from serrano_py.backends.cpu.reductions.lines import around, columns, polled
from serrano_py.backends.cpu.routines import Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.sizes import ceil_divide, larger, smaller
from serrano_py.operators.indexing import ScatterOperator
from serrano_py.plan.steps import View

_SCATTER_COLUMNS = 64
_TOTALS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


def lower(op: ScatterOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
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
