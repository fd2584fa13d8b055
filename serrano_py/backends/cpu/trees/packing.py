"""A forest, laid out so that one step down a tree is three loads, a comparison and an addition.

A row's features become unsigned *keys* in the same order, in which NaN is 0 and so is greater than
nothing. A branch that sends NaN the greater way reads the key of the negated feature instead, with
its children swapped. So no step tests for NaN.

A node has a *slot* of two words, at indices `n` and `n + 2`, and two siblings have neighbouring
slots. The next slot is then the first child's, plus the result of the comparison. A leaf is its own
first child, and reads the key in column 0, which is always 0. So a walk may go on past its leaf,
and the word that would be the threshold is free to hold the leaf's vote.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from serrano_py.core.dtypes import INT32, INT64, UINT64, Array
from serrano_py.operators.trees import Forest

#: The walks that go on together: a row in each of so many trees, or more rows in fewer trees.
WALKS = 8
#: So many levels are walked without asking whether all of a group have reached their leaves.
_MOST_BLIND_LEVELS = 10


class Packed(NamedTuple):
    """Arrays while it is made, and then views and pointers."""

    #: For each column of keys after the first, twice its feature, plus 1 if that is negated.
    columns: Array
    #: In each slot's first word a threshold's key, or a leaf's vote or its index. In the second, as
    #: two halves, the column and the first child.
    slots: Array
    #: For each group: the levels to walk blindly, its target if it has only one, and its roots.
    groups: Array


def keys_of(x: Array) -> Array:
    """As the kernel makes them: the sign bit is flipped, and so is all of a negative number."""
    signed = (x + 0).view(f"i{x.itemsize}")  # the sum makes -0 into 0
    flipped = signed ^ (signed >> (8 * x.itemsize - 1) | np.iinfo(signed.dtype).min)
    keys: Array = np.where(x != x, 0, flipped).view(f"u{x.itemsize}").astype(UINT64)
    return keys


def pack(forest: Forest, targets: Array | None) -> Packed:
    """With the trees' only `targets`, a leaf holds its weight. Else it holds its index."""
    branches, leaves = len(forest.children), len(forest.targets)
    is_negated = forest.nan_is_greater
    columns, column_of = np.unique(
        2 * forest.features.astype(INT64) + is_negated, return_inverse=True
    )
    # Keys are integers, so `x > t` is the opposite of `key(-x) > key(-t) - 1`. A threshold of NaN
    # sends every number the greater way, which its key of 0 does both directly and by wrapping.
    thresholds = np.where(is_negated, keys_of(-forest.thresholds) - 1, keys_of(forest.thresholds))
    children = np.where(is_negated[:, None], forest.children[:, ::-1], forest.children)

    # The node in each slot. Branch i has its children in pair i, and the roots come after those.
    # A group is filled up with a leaf of our own, whose index is `leaves`.
    heights = _capped_heights(forest)
    order, group_targets = _grouped(heights, targets)
    roots = np.append(forest.roots, ~leaves)[order]
    nodes = np.concatenate([children.ravel(), roots.ravel()])
    position = np.arange(len(nodes)) // 2 * 4 + np.arange(len(nodes)) % 2
    is_leaf, branch, leaf = nodes < 0, np.maximum(nodes, 0), np.maximum(~nodes, 0)
    votes = np.arange(leaves + 1) if targets is None else np.append(forest.weights, 0).view(INT64)

    slots = np.zeros(position[-1] + 3, UINT64)
    slots[position] = np.where(is_leaf, votes[leaf].view(UINT64), thresholds[branch])
    halves = slots.view(np.uint32).reshape(-1, 2)
    halves[position + 2, 0] = np.where(is_leaf, 0, column_of[branch] + 1)
    halves[position + 2, 1] = np.where(is_leaf, position, 4 * branch)

    blind = np.append(heights, 0)[order].max(1)
    groups = np.column_stack([blind, group_targets, position[2 * branches :].reshape(order.shape)])
    return Packed(columns, slots, groups.astype(INT32))


def _capped_heights(forest: Forest) -> Array:
    """The levels of each tree, or `_MOST_BLIND_LEVELS` if it has more."""
    heights = np.zeros(len(forest.children) + len(forest.targets), np.int8)
    for _ in range(_MOST_BLIND_LEVELS):
        heights[: len(forest.children)] = 1 + np.maximum(*heights[forest.children.T])
    found: Array = heights[forest.roots]
    return found


def _grouped(heights: Array, targets: Array | None) -> tuple[Array, Array]:
    """The trees in each group, with -1 for none, and its target. Like heights go together."""
    targets = np.zeros(len(heights), INT32) if targets is None else targets
    order = np.lexsort([heights, targets])
    names, starts, counts = np.unique(targets[order], return_index=True, return_counts=True)
    size = min(WALKS, 1 << int(counts.max() - 1).bit_length())
    parts = [
        np.append(trees, [-1] * (-len(trees) % size)).astype(INT64).reshape(-1, size)
        for trees in np.split(order, starts[1:])
    ]
    return np.concatenate(parts), np.repeat(names, [*map(len, parts)])


def pack_votes(forest: Forest, reduction: str) -> tuple[Array, Array, Array]:
    """The votes as compressed sparse rows: where each leaf's begin, their targets and weights.

    Votes that change nothing are dropped, and most of a random forest's are 0. One more leaf,
    without votes, fills up the groups.
    """
    weights = forest.weights
    kept = (forest.targets >= 0) & (weights != 0 if reduction == "add" else weights == weights)
    starts = np.cumsum(np.pad(kept.sum(1), 1))
    # No table may be empty.
    return starts, np.append(forest.targets[kept], INT32.type(0)), np.append(weights[kept], 0)
