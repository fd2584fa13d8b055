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
    if not modes.size:  # Lone leaves get a branch that no tree has, so that no table is empty.
        forest = _with_branches(forest, [0], [np.nan], [[-1, -1]])
    forest = _with_searches(forest, branches, *_members(modes, values, members))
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


def _members(modes: Array, values: Array, listed: Any) -> tuple[Array, Array]:
    """The pairs of a branch that tests for equality or for membership, and a value that passes."""
    listed = np.asarray(listed, FLOAT64)
    is_end, testing = listed != listed, np.flatnonzero(modes == _MEMBER)
    set_of = np.cumsum(is_end)[~is_end]
    count = is_end[:-1].sum() + (listed.size > 0)  # the last NaN may be left out
    if count < len(testing) or set_of.max(initial=-1) >= len(testing):
        raise ModelError(f"its membership_values do not hold {len(testing)} sets.")
    single = np.flatnonzero(np.isin(modes, [_EQ, _NEQ]))
    return np.append(single, testing[set_of]), np.append(values[single], listed[~is_end])


def _with_searches(forest: Forest, branches: Branches, owners: Array, members: Array) -> Forest:
    """`forest`, with a binary search in place of each test for equality or for membership.

    A member has two *edges*: the float below it, and itself. So x is in a set if it is greater than
    an odd number of that set's edges. Each edge becomes a branch, and all the searches are linked
    together, a level at a time.
    """
    if not (tests := np.flatnonzero(branches.modes >= _EQ)).size:
        return forest
    dtype, count = forest.thresholds.dtype, len(forest.children)
    order = np.lexsort([members, owners])
    order = order[(_at_most(members, dtype, is_strict=False) == members)[order]]  # x can be these
    owners, members = owners[order], members[order]
    is_first = (np.diff(owners, prepend=-1) != 0) | (members != np.roll(members, 1))
    owners, members = owners[is_first].repeat(2), members[is_first].repeat(2)
    edges = _at_most(members, dtype, is_strict=np.arange(len(members)) % 2 == 0)

    # For each branch, the node for an x outside its set, and that for one inside.
    is_unequal = branches.modes == _NEQ
    outcomes = np.where(is_unequal[:, None], branches.children[:, ::-1], branches.children)
    children = np.empty((len(edges), 2), outcomes.dtype)

    def searches(owner: Array, low: Array, high: Array) -> Array:
        """The first node of each search among the edges from `low` up to `high`."""
        nodes: Array = outcomes[owner, low % 2]
        if (is_open := low < high).any():
            owner, low, high = owner[is_open], low[is_open], high[is_open]
            middle = (low + high) // 2
            halves = np.tile(owner, 2), np.append(low, middle + 1), np.append(middle, high)
            children[middle], nodes[is_open] = searches(*halves).reshape(2, -1).T, count + middle
        return nodes

    tops = searches(tests, np.searchsorted(owners, tests), np.searchsorted(owners, tests, "right"))
    forest = _with_branches(forest, forest.features[owners], edges, children)
    # NaN passes no edge, and so ends outside. Where that is right, a test becomes a copy of the top
    # of its search. Any other sets NaN aside, and sends each number on to the search.
    is_nan_inside = (branches.nan_is_true & ~is_unequal)[tests]
    forest.thresholds[tests], forest.nan_is_greater[tests] = np.nan, False
    forest.children[tests] = np.column_stack([outcomes[tests, 1 * is_nan_inside], tops])
    is_copy = ~is_nan_inside & (tops >= count)
    for table in (forest.thresholds, forest.children):
        table[tests[is_copy]] = table[tops[is_copy]]
    return forest


def _with_branches(forest: Forest, features: Any, thresholds: Any, children: Any) -> Forest:
    """`forest` with more branches, each of which sends NaN to its first child."""
    return forest._replace(
        features=np.append(forest.features, features),
        thresholds=np.append(forest.thresholds, np.asarray(thresholds, forest.thresholds.dtype)),
        nan_is_greater=np.append(forest.nan_is_greater, np.zeros(len(features), bool)),
        children=np.concatenate([forest.children, children]),
    )
