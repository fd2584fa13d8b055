"""Taking rows down the trees of an ensemble, with no branch that depends on a feature.

A walk is a chain of loads, each of which waits for the one before, and a processor cannot predict
which way it turns. So the turn is arithmetic (`packing.py`), and a row goes down eight trees at
once, whose chains the processor overlaps. All the rows of a tile go down one such group before the
next, which keeps its nodes in the cache. The trees are data, so every forest runs on the same code.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from serrano_py.backends.cpu import tiling
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.backends.cpu.trees.packing import GROUP, Packed, pack
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import FLOAT64, INT64, Array, frozen
from serrano_py.operators.trees import Forest, TreeEnsembleOperator, only_targets
from serrano_py.plan.constants import Literal
from serrano_py.plan.steps import Home, View

_CYCLES_PER_LEVEL = 2
_UINT32 = np.dtype(np.uint32)


class Votes(NamedTuple):
    """The leaves' rows of votes, where a leaf's slot cannot hold its own. The last only pads."""

    targets: Any
    weights: Any
    width: Any
    reduction: str


def forest_in(inputs: list[View]) -> Forest | None:
    """The tables, if they are constants, as they are in any file that does not feed them."""
    tables = [x.buffer.expr for x in inputs[1:] if x.fills_buffer]
    arrays = [x.array for x in tables if isinstance(x, Literal)]
    is_whole = [array.shape for array in arrays] == [x.dims for x in inputs[1:]]
    return Forest(*arrays) if is_whole else None


def _fixed(array: Array) -> View:
    literal = Literal(frozen(array))
    return View.whole(Home.FIXED, array.shape, array.dtype, literal)


def lower(op: TreeEnsembleOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    forest, x, votes = forest_in(inputs), step.dense(inputs[0]), None
    assert forest is not None
    op.check(forest)
    targets = only_targets(forest) if op.reduction == "add" else None
    if targets is None:
        table, weights = (np.pad(x, [(0, 1), (0, 0)], constant_values=-1) for x in forest[-2:])
        votes = Votes(_fixed(table), _fixed(weights), table.shape[1], op.reduction)
    packed = pack(forest, targets)
    columns, groups = len(packed.columns), len(packed.groups)
    levels = min(op.depth, 2 * math.log2(len(forest.targets) / len(forest.roots) + 2))
    each = _CYCLES_PER_LEVEL * (round(levels) + forest.targets.shape[1])
    cycles = groups * GROUP * each + 4 * (columns + op.targets)
    rows = Units(x.dims[0], cycles, tiling.split(tiling.TREE_ROWS, x.dims[0], cycles))
    call = Call(
        _predict,
        rows=rows,
        x=tiling.Strided(x, x.dims[1]),
        y=tiling.Strided(outputs[0], op.targets),
        packed=Packed(*map(_fixed, packed)),  # type: ignore[arg-type]
        counts=(columns, groups),
        votes=votes,
    )
    scratch = rows.group * (columns + 1) * x.dtype.itemsize
    step.launch(call, tiles=rows.tiles, cost=rows.cost, scratch=scratch)


def _predict(
    k: Kernel,
    tile: Value,
    /,
    rows: Units,
    x: tiling.Strided,
    y: tiling.Strided,
    packed: Any,
    counts: tuple[Value, Value],
    votes: Votes | None,
) -> None:
    (first, end), (columns, groups) = rows.span(k, tile), counts
    scratch = k.scratch(np.dtype(f"u{x.start.dtype.itemsize}"))

    def keys_of(row: Value) -> Pointer:
        return scratch + (row - first) * (columns + 1)

    for row in k.range(first, end):
        _write_keys(k, x.start + row * x.pitch, packed.columns, columns, keys_of(row))
    for index in k.range(first * y.pitch, end * y.pitch):
        y.start[index] = 0.0 if votes is None or votes.reduction == "add" else math.nan
    for index in k.range(0, groups):
        group = packed.groups + index * (2 + GROUP)
        for row in k.range(first, end):
            leaves = _walk(k, packed.slots, group, keys_of(row))
            totals = y.start + row * y.pitch
            if votes is None:
                weights = [packed.slots[leaf].bits_as(FLOAT64) for leaf in leaves]
                totals[group[1]] = totals[group[1]] + functools.reduce(operator.add, weights)
            else:
                for leaf in leaves:
                    _count(k, votes, packed.slots[leaf].to(INT64), totals)
        k.leave_if_stopped()


def _write_keys(k: Kernel, x: Pointer, columns: Pointer, count: Value, keys: Pointer) -> None:
    """`packing.keys_of`, for each column of one row."""
    signed, bits = np.dtype(f"i{x.dtype.itemsize}"), 8 * x.dtype.itemsize
    keys[0] = 0
    for index, mask in k.vectors(count, lanes := k.target.lanes(INT64)):
        column = (columns + index).load(lanes, mask)
        value = x.gather(column >> 1, mask)
        whole = (k.select((column & 1) != 0, -value, value) + 0.0).bits_as(signed)
        flipped = whole ^ (whole >> (bits - 1) | -(1 << bits - 1))
        (keys + index + 1).store(k.select(value != value, 0, flipped).bits_as(keys.dtype), mask)


def _walk(k: Kernel, slots: Pointer, group: Pointer, keys: Pointer) -> list[Value]:
    """The slots of the leaves that one row reaches in a group's trees."""
    nodes = [k.variable(group[2 + index].to(INT64)) for index in range(GROUP)]

    def half(node: Value, which: int) -> Value:
        return (slots + node + 2).retyped(_UINT32)[which].to(INT64)

    def descend() -> None:
        for node in nodes:
            here = node.value
            is_greater = keys[half(here, 0)] > (slots + here).retyped(keys.dtype)[0]
            node.value = half(here, 1) + is_greater.to(INT64)

    for _ in k.range(0, group[0].to(INT64)):
        descend()
    with k.forever() as loop:  # only a leaf reads column 0
        loop.leave_if(functools.reduce(operator.or_, (half(each.value, 0) for each in nodes)) == 0)
        descend()
        descend()
    return [node.value for node in nodes]


def _count(k: Kernel, votes: Votes, leaf: Value, totals: Pointer) -> None:
    for index in k.range(leaf * votes.width, (leaf + 1) * votes.width):
        target, weight = votes.targets[index], votes.weights[index]
        with k.when(target >= 0):
            combine = {"add": operator.add, "min": k.minimum, "max": k.maximum}[votes.reduction]
            totals[target] = combine(totals[target], weight)
