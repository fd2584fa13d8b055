"""A stable sort or argsort along an axis: which kernel takes it, and what follows that."""

from __future__ import annotations

import math

from serrano_py.backends.cpu.reductions.lines import around, polled
from serrano_py.backends.cpu.routines import Emitter, Kernel
from serrano_py.backends.cpu.sorting import columns, merge_sort
from serrano_py.backends.cpu.sorting.keys import PACKED_INDICES, Encoding, ordinal
from serrano_py.backends.cpu.sorting.operands import Lines
from serrano_py.backends.cpu.sorting.searching import partition_point
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core import sizes
from serrano_py.core.assumptions import is_less
from serrano_py.core.dtypes import BOOL
from serrano_py.operators.ranking import SortOperator
from serrano_py.plan.steps import View


def lower(op: SortOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    """If the sizes are open, both kernels are launched, and one of them has no tiles in a run."""
    x = step.dense(inputs[0])
    outer, length, inner = around(x.dims, op.axis)
    indices_pack = op.gives_indices and bool(is_less(length, PACKED_INDICES))
    encoding = Encoding.of(x.dtype, op.descending, op.gives_indices, indices_pack)
    runs = sizes.apply(merge_sort.count_runs, length, nonnegative=True)
    is_damaged = step.allocate((outer * inner, runs), BOOL) if encoding.is_lossy else None
    lines = Lines(x, outputs[0], length, None if inner == 1 else inner, is_damaged)
    lanes = encoding.key_type.lanes(step.target)
    by_lane = sizes.apply(columns.suits, length, inner, lanes, nonnegative=True)
    if by_lane != 0:
        columns.launch(lines, outer * by_lane, encoding, step)
    if by_lane != 1:
        merge_sort.launch(lines, outer * inner * (1 - by_lane), encoding, step)
    if encoding.is_lossy:
        # Its cost is that of finding nothing to do, and its tiles are sized for having to do it.
        units = Units.of(outer * inner, 4 * length)._replace(cycles=runs)
        step.launch_over(units, restore_ties, lines=lines, runs=runs, encoding=encoding)


def restore_ties(
    k: Kernel, tile: Value, /, lines: Lines, runs: Value, encoding: Encoding, units: Units
) -> None:
    """Put a line's own zeros and NaNs, in their order, where the sort has left +0 and NumPy's NaN.

    They are the only elements that are equal as keys and differ in their bits.
    """
    ties = [ordinal(k.constant(x, encoding.dtype), encoding.descending) for x in (0, math.nan)]
    elsewhere = k.array(1, encoding.dtype).integer()
    for line in units.in_tile(k, tile):
        is_damaged = k.variable(k.constant(False, BOOL))
        for run in k.range(0, runs):
            is_damaged.value = is_damaged.value | lines.is_damaged[line * runs + run]
        with k.when(is_damaged.value):
            x, y = (each + lines.offset(line, 0) for each in (lines.x, lines.y))
            places = [k.variable(_first_tied(k, y, lines, tie, encoding)) for tie in ties]
            for index in polled(k, lines.length):
                value, target = x[index * lines.stride], elsewhere
                for tie, place in zip(ties, places, strict=True):
                    is_tied = ordinal(value, encoding.descending) == tie
                    target = k.pick(is_tied, (y + place.value * lines.stride).integer(), target)
                    place.value = place.value + k.size(is_tied)
                target.pointer(encoding.dtype).store(value)


def _first_tied(k: Kernel, y: Pointer, lines: Lines, tie: Value, encoding: Encoding) -> Value:
    def is_before(index: Value) -> Value:
        return ordinal(y[index * lines.stride], encoding.descending) < tie

    return partition_point(k, k.size(0), lines.length, is_before)
