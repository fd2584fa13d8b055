"""Reading slices at indices, and adding them back. Every index is checked before it is used."""

from __future__ import annotations

from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.core.sizes import ceil_divide, product
from serrano_py.jit.values import Pointer, Value
from serrano_py.operators.indexing import GatherOperator, ScatterAddOperator
from serrano_py.plan.steps import View

_TILE_BYTES = 1 << 17
_SCATTER_COLUMNS = 64


def lower_gather(
    op: GatherOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    data, indices = map(step.dense, inputs)
    axis = op.axis % len(data.dims)
    inner, slices = product(data.dims[axis + 1 :]), product(data.dims[:axis]) * indices.size
    each = inner * data.dtype.itemsize + 16
    group = ceil_divide(_TILE_BYTES, each)
    step.launch(
        Call(
            gather, single=inner == 1, data=data, indices=indices, result=outputs[0],
            length=data.dims[axis], inner=inner, count=indices.size, slices=slices, group=group,
        ),
        tiles=ceil_divide(slices, group),
        cost=slices * each // 4,
    )  # fmt: skip


def gather(
    k: Kernel, tile: Value, /, single: bool, data: Pointer, indices: Pointer, result: Pointer,
    length: Value, inner: Value, count: Value, slices: Value, group: Value,
) -> None:  # fmt: skip
    """data is (outer, length, inner), and the result is (outer, count, inner)."""
    first, end = tile * group, k.minimum((tile + 1) * group, slices)
    for outer in k.range(first // count, (end - 1) // count + 1):
        base = outer * count
        for place in k.range(k.maximum(first - base, 0), k.minimum(end - base, count)):
            row = outer * length + k.checked_index(indices[place], length)
            if single:
                result[base + place] = data[row]
            else:
                (result + (base + place) * inner).copy_from(data + row * inner, inner)


def lower_scatter_add(
    op: ScatterAddOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    updates, indices = map(step.dense, inputs)
    (result,), axis = outputs, op.axis % len(op.shape)
    inner = product(result.dims[axis + 1 :])
    step.launch(
        Call(clear, x=result, size=result.size),
        tiles=ceil_divide(result.size, _TILE_BYTES),
        cost=result.size,
    )
    step.launch(
        Call(
            scatter_add, updates=updates, indices=indices, result=result, length=result.dims[axis],
            inner=inner, count=indices.size,
        ),
        tiles=product(result.dims[:axis]) * ceil_divide(inner, _SCATTER_COLUMNS),
        cost=updates.size,
    )  # fmt: skip


def clear(k: Kernel, tile: Value, /, x: Pointer, size: Value) -> None:
    start = tile * _TILE_BYTES
    (x + start).clear(k.minimum(_TILE_BYTES, size - start))


def scatter_add(
    k: Kernel, tile: Value, /, updates: Pointer, indices: Pointer, result: Pointer, length: Value,
    inner: Value, count: Value,
) -> None:  # fmt: skip
    """A tile owns some columns of the result, so repeated indices add up in their own order."""
    across, lanes = (inner + _SCATTER_COLUMNS - 1) // _SCATTER_COLUMNS, k.target.lanes(result.dtype)
    outer, left = tile // across, tile % across * _SCATTER_COLUMNS
    for place in k.range(0, count):
        k.leave_if_stopped()
        row = outer * length + k.checked_index(indices[place], length)
        source = updates + ((outer * count + place) * inner + left)
        target = result + (row * inner + left)
        for column, mask in k.vectors(k.minimum(_SCATTER_COLUMNS, inner - left), lanes):
            total = (target + column).load(lanes, mask) + (source + column).load(lanes, mask)
            (target + column).store(total, mask)
