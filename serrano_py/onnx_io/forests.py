"""From the trees of a file to the tables of a `Forest`, which has only the test `x > threshold`.

Floats are discrete, so `x < t` is `x <= t'` for the float `t'` just below `t`. A test of equality,
or of membership in a set, becomes a binary search among the edges of the members.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from serrano_py.core.dtypes import FLOAT64, INT32, Array, DType
from serrano_py.core.errors import ModelError
from serrano_py.operators.trees import Forest

#: In the order of TreeEnsemble's codes for them.
COMPARISONS = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")]
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER = range(len(COMPARISONS))
#: Every leaf's row of votes is as long as the longest, which may take this many times the room.
_MOST_PADDING, _FEW_VOTES = 64, 1 << 22


class Branches(NamedTuple):
    """As a file has them. `children` has the node for false, and then that for true."""

    modes: Array
    features: Array
    values: Array
    children: Array
    nan_is_true: Array


def by_ids(trees: Array, ids: Array) -> Callable[[Array, Array], Array]:
    """A function that finds where nodes are in these columns, given their trees and their ids."""
    (tree_names, tree_of), (id_names, id_of) = (
        np.unique(x, return_inverse=True) for x in (trees, ids)
    )
    keys, places = np.unique(tree_of * len(id_names) + id_of, return_index=True)
    if len(keys) < len(ids):
        raise ModelError("two nodes of one tree have the same id.")

    def find(tree: Array, node: Array) -> Array:
        key = np.searchsorted(tree_names, tree) * len(id_names) + np.searchsorted(id_names, node)
        found: Array = places[np.minimum(np.searchsorted(keys, key), len(keys) - 1)]
        if (is_missing := (trees[found] != tree) | (ids[found] != node)).any():
            raise ModelError(f"its tree {tree[is_missing][0]} has no node {node[is_missing][0]}.")
        return found

    return find


def vote_rows(leaves: Array, count: int, targets: Array, weights: Array) -> tuple[Array, Array]:
    """A row of targets and one of weights for each of `count` leaves, from a list of votes."""
    order, sizes = np.argsort(leaves, kind="stable"), np.bincount(leaves, minlength=count)
    width = sizes.max(initial=1)
    if count * width > max(_MOST_PADDING * len(leaves), _FEW_VOTES):
        raise ModelError(f"one of its leaves has {width:,} votes, far more than the others.")
    places = leaves[order], np.arange(len(leaves)) - (np.cumsum(sizes) - sizes)[leaves[order]]
    rows = np.full((count, width), -1, INT32), np.zeros((count, width), FLOAT64)
    rows[0][places], rows[1][places] = _as_indices(targets[order], "a target"), weights[order]
    return rows


def _as_indices(numbers: Array, name: str) -> Array:
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < 2**31 - 1:
        raise ModelError(f"{name} of its trees is out of range.")
    return numbers.astype(INT32)


def forest_of(
    roots: Array, branches: Branches, votes: tuple[Array, Array], dtype: DType, members: Any = ()
) -> Forest:
    """For features of this `dtype`. `members` has the sets of categories, each ended by NaN."""
    modes, features, values, children, nan_is_true = branches
    if not np.isin(modes, range(len(COMPARISONS))).all():
        raise ModelError("one of its nodes has a mode that is not supported.")
    for nodes in (roots, children):
        if nodes.size and not -len(votes[0]) <= nodes.min() <= nodes.max() < len(modes):
            raise ModelError("a root or a child of its trees is out of range.")
    values = values.astype(FLOAT64)
    # No comparison with NaN holds, but for `!=`.
    is_turned = np.isin(modes, [_LEQ, _LT]) | (np.isin(modes, [_GTE, _GT]) & (values != values))
    forest = Forest(
        roots,
        features,
        _at_most(values, dtype, is_strict=np.isin(modes, [_LT, _GTE])),
        (nan_is_true | (modes == _NEQ)) != is_turned,
        np.where(is_turned[:, None], children[:, ::-1], children),
        *votes,
    )
    forest = _with_searches(forest, branches._replace(values=values), _sets(modes, members))
    return forest._replace(
        roots=roots.astype(INT32),
        features=_as_indices(forest.features, "a feature"),
        children=forest.children.astype(INT32),
    )


def _at_most(values: Array, dtype: DType, is_strict: Any) -> Array:
    """The largest floats of `dtype` that are at most, or below, the `values`; NaN if none is."""
    with np.errstate(over="ignore"):
        near = values.astype(dtype)
    is_over = (near > values) | (is_strict & (near == values))
    below = np.where(near == -np.inf, dtype.type(np.nan), np.nextafter(near, dtype.type(-np.inf)))
    return np.where(is_over, below, near)


def _sets(modes: Array, members: Any) -> dict[int, Array]:
    """The categories of each branch that tests for membership."""
    members, testing = np.asarray(members, FLOAT64), np.flatnonzero(modes == _MEMBER)
    sets = np.split(members, np.flatnonzero(members != members))  # the last NaN may be left out
    sets = sets if members.size else []
    if len(sets) < len(testing) or any((each == each).any() for each in sets[len(testing) :]):
        raise ModelError(f"its membership_values do not hold {len(testing)} sets.")
    return dict(zip(testing.tolist(), sets, strict=False))


def _with_searches(forest: Forest, branches: Branches, sets: dict[int, Array]) -> Forest:
    """`forest`, with more branches below each one that tests for equality or for membership."""
    dtype, count = forest.thresholds.dtype, len(branches.modes)
    #: The feature, the threshold, NaN's side and the children of each branch that is added.
    #: A forest of lone leaves gets one that no tree has, so that no table is empty.
    added: list[tuple[Any, ...]] = [] if count else [(0, np.nan, False, -1, -1)]

    def search(feature: int, edges: list[float], outcomes: list[int]) -> int:
        """The node that picks the outcome before the first edge that x is at most."""
        if not edges:
            return outcomes[0]
        half = len(edges) // 2
        low = search(feature, edges[:half], outcomes[: half + 1])
        high = search(feature, edges[half + 1 :], outcomes[half + 1 :])
        added.append((feature, edges[half], False, low, high))
        return count + len(added) - 1

    for index in np.flatnonzero(branches.modes >= _EQ).tolist():
        mode, (if_false, if_true) = branches.modes[index], branches.children[index].tolist()
        members = np.unique(sets[index] if mode == _MEMBER else branches.values[index])
        members = members[_at_most(members, dtype, is_strict=False) == members]
        edges = np.column_stack([_at_most(members, dtype, is_strict=True), members]).ravel()
        outside, inside = (if_true, if_false) if mode == _NEQ else (if_false, if_true)
        outcomes = [outside, inside] * len(members) + [outside]
        # The branch itself only sets NaN aside.
        if_nan = if_true if branches.nan_is_true[index] or mode == _NEQ else if_false
        forest.thresholds[index], forest.nan_is_greater[index] = np.nan, False
        forest.children[index] = if_nan, search(branches.features[index], edges.tolist(), outcomes)
    if not added:
        return forest
    features, thresholds, sides, *children = zip(*added, strict=True)
    return forest._replace(
        features=np.append(forest.features, features),
        thresholds=np.append(forest.thresholds, np.array(thresholds, dtype)),
        nan_is_greater=np.append(forest.nan_is_greater, sides),
        children=np.concatenate([forest.children, np.transpose(children)]),
    )
