"""Taking rows down the trees of an ensemble, with no branch that depends on a feature.

A walk is a chain of loads, each of which waits for the one before, and a processor cannot predict
which way it turns. So the turn is arithmetic (`packing.py`), and a row goes down eight trees at
once, whose chains the processor overlaps. All the rows of a tile go down one such group before the
next, which keeps its nodes in the cache. A forest of fewer trees takes several rows at once.
The trees are data, so no code is written for a model.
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
from serrano_py.backends.cpu.trees.packing import WALKS, Packed, pack, pack_votes
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import FLOAT64, INT64, Array, frozen
from serrano_py.operators.trees import IDENTITIES, Forest, TreeEnsembleOperator, only_targets
from serrano_py.plan.constants import Literal
from serrano_py.plan.steps import Home, View

_CYCLES_PER_LEVEL = 2
_UINT32 = np.dtype(np.uint32)


class Votes(NamedTuple):
    """Those of `pack_votes`, for leaves whose slots cannot hold their own."""

    starts: Any
    targets: Any
    weights: Any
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
    per_leaf = 1.0
    if targets is None:
        starts, voted, weights = pack_votes(forest, op.reduction)
        votes = Votes(_fixed(starts), _fixed(voted), _fixed(weights), op.reduction)
        per_leaf += len(voted) / len(forest.targets)
    packed = pack(forest, targets)
    columns, (groups, trees) = len(packed.columns), packed.groups[:, 2:].shape
    # A walk is about as long as in a bushy tree, unless the trees are far deeper than such a one.
    bushy = 2 * math.log2(len(forest.targets) / len(forest.roots) + 2)
    levels = max(min(op.depth, bushy), op.depth / 8)
    each = _CYCLES_PER_LEVEL * round(levels + per_leaf)
    cycles = groups * trees * each + 4 * (columns + op.targets)
    rows = Units(x.dims[0], cycles, tiling.split(tiling.TREE_ROWS, x.dims[0], cycles))
    call = Call(
        _predict,
        rows=rows,
        x=tiling.Strided(x, x.dims[1]),
        y=tiling.Strided(outputs[0], op.targets),
        packed=Packed(*map(_fixed, packed)),  # type: ignore[arg-type]
        counts=(columns, groups),
        trees=range(trees),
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
    trees: range,
    votes: Votes | None,
) -> None:
    """`trees` are those of a group. It is a range so that their number is fixed in the code."""
    (first, end), (columns, groups) = rows.span(k, tile), counts
    scratch = k.scratch(np.dtype(f"u{x.start.dtype.itemsize}"))

    def keys_of(row: Value) -> Pointer:
        return scratch + (row - first) * (columns + 1)

    for row in k.range(first, end):
        _write_keys(k, x.start + row * x.pitch, packed.columns, columns, keys_of(row))
    for index in k.range(first * y.pitch, end * y.pitch):
        y.start[index] = 0.0 if votes is None else IDENTITIES[votes.reduction]
    for index in k.range(0, groups):
        group, at_once = packed.groups + index * (2 + len(trees)), WALKS // len(trees)
        for top in k.range(first, end, at_once):
            # Walks beyond the end of the tile repeat its last row, and do not count.
            keys = [keys_of(k.minimum(top + offset, end - 1)) for offset in range(at_once)]
            reached = _walk(k, packed.slots, group, keys)
            for offset, leaves in enumerate(reached):
                with k.when(top + offset < end):
                    _count(k, leaves, group[1], votes, y.start + (top + offset) * y.pitch)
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


def _walk(k: Kernel, slots: Pointer, group: Pointer, rows: list[Pointer]) -> list[list[Value]]:
    """For each row of keys, the first word of each leaf that it reaches in a group's trees."""
    roots = [group[2 + index].to(INT64) for index in range(WALKS // len(rows))]
    walks = [[k.variable(root) for root in roots] for _ in rows]

    def half(node: Value, which: int) -> Value:
        return (slots + node + 2).retyped(_UINT32)[which].to(INT64)

    def descend() -> None:
        for keys, nodes in zip(rows, walks, strict=True):
            for node in nodes:
                here = node.value
                is_greater = keys[half(here, 0)] > (slots + here).retyped(keys.dtype)[0]
                node.value = half(here, 1) + is_greater.to(INT64)

    for _ in k.range(0, group[0].to(INT64)):
        descend()
    with k.forever() as loop:  # only a leaf reads column 0
        columns = (half(node.value, 0) for nodes in walks for node in nodes)
        loop.leave_if(functools.reduce(operator.or_, columns) == 0)
        descend()
        descend()
    return [[slots[node.value] for node in nodes] for nodes in walks]


def _count(
    k: Kernel, leaves: list[Value], target: Value, votes: Votes | None, totals: Pointer
) -> None:
    """Each of `leaves` is an index into `votes`, or without those a weight for the `target`."""
    if votes is None:
        weights = [leaf.bits_as(FLOAT64) for leaf in leaves]
        totals[target] = totals[target] + functools.reduce(operator.add, weights)
        return
    combine = {"add": operator.add, "min": k.minimum, "max": k.maximum}[votes.reduction]
    for leaf in leaves:
        starts = votes.starts + leaf.to(INT64)
        for index in k.range(starts[0], starts[1]):
            voted = votes.targets[index]
            totals[voted] = combine(totals[voted], votes.weights[index])
