"""The tree ensembles of `ai.onnx.ml`: TreeEnsemble, and the regressor and classifier before it.

A saved file holds our tables under a Scan of standard nodes, since TreeEnsemble has one vote for
each leaf, and the older operators give only float32. They do so here too, even where a file for
float64 rows declares double.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT64, Array, is_float
from serrano_py.core.errors import ModelError
from serrano_py.graph.graph import Graph
from serrano_py.graph.scans import closed_scan
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.families.classifiers import (
    POST_TRANSFORMS,
    class_labels,
    labels_at,
    post_transformed,
)
from serrano_py.onnx_io.forests import COMPARISONS, Branches, by_ids, forest_of, vote_rows
from serrano_py.onnx_io.nodes import ML, Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators.scattering import ScatterElementsOperator
from serrano_py.operators.trees import Forest, TreeEnsembleOperator, depth_of, only_targets

#: In the order of TreeEnsemble's codes for them.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MOST_TARGETS = 1 << 24
#: The older operators name their nodes' modes. They have leaves, and no test of membership.
_LEAF = -1
_CODES = {b"LEAF": _LEAF} | {name.encode(): code for code, name in enumerate(COMPARISONS[:-1])}


def _column(node: OnnxNode, name: str) -> Array:
    """An attribute as a vector of numbers, which is empty if it is absent. Modes become codes."""
    if (given := node.attribute(name)) is None:
        return np.zeros(0, INT64)
    if given.type == given.STRINGS:
        if wrong := set(given.strings) - _CODES.keys():
            mode = min(wrong).decode(errors="replace")
            raise ModelError(f"its nodes' mode {mode!r} is not supported.")
        return np.fromiter(map(_CODES.__getitem__, given.strings), np.int8)
    if given.type != given.TENSOR:
        return np.array(given.floats, FLOAT32) if given.floats else np.array(given.ints, INT64)
    column = np.ravel(node[name])
    if not (is_float(column.dtype) or column.dtype.kind in "iu"):
        raise ModelError(f"its attribute {name!r} must hold numbers, not {column.dtype}.")
    return column


def _columns(node: OnnxNode, *names: str, optional: Sequence[str] = ()) -> list[Array]:
    """Attributes that have one item for each row of a table. Floats may come as a tensor too."""
    found: list[Array] = []
    for name in (*names, *optional):
        found.append(max(_column(node, f"{name}_as_tensor"), _column(node, name), key=len))
        if name in optional and not found[-1].size:
            found[-1] = np.zeros(len(found[0]), INT64)
        if len(found[-1]) != len(found[0]):
            raise ModelError(f"its attributes {names[0]!r} and {name!r} differ in length.")
    return found


def _rows(node: OnnxNode) -> Symbol:
    """The input as a matrix of float32 or float64, which is how it is compared."""
    x = node.input(0)
    if x.ndim not in (1, 2) or not (is_float(x.dtype) or x.dtype.kind == "i"):
        raise ModelError(f"takes rows of numbers, not {x.dtype} {x.shape}.")
    return (x if x.ndim == 2 else x[None]).astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32)


def _totals(node: OnnxNode, x: Symbol, forest: Forest, aggregate: str, targets: int) -> Symbol:
    if not 0 < targets <= _MOST_TARGETS:
        raise ModelError(f"cannot have {targets} targets.")
    reduction = {"MIN": "min", "MAX": "max"}.get(aggregate, "add")
    depth, columns = depth_of(forest.children), int(forest.features.max()) + 1
    (op := TreeEnsembleOperator(reduction, targets, columns, depth)).check(forest)
    totals: Symbol = node.apply(op, x, *forest)
    if reduction != "add":
        return np.where(totals != totals, 0.0, totals)  # type: ignore[return-value]
    return totals / len(forest.roots) if aggregate == "AVERAGE" else totals


@converts("TreeEnsemble", domain=ML)
def _read_ensemble(node: OnnxNode) -> Converted:
    names = "modes featureids splits falsenodeids falseleafs truenodeids trueleafs"
    modes, features, values, *sides, nan_is_true = _columns(
        node,
        *(f"nodes_{name}" for name in names.split()),
        optional=["nodes_missing_value_tracks_true"],
    )
    targets, weights = _columns(node, "leaf_targetids", "leaf_weights")
    _columns(node, "nodes_hitrates")  # a hint, which changes no result
    if not (roots := _column(node, "tree_roots")).size:
        raise ModelError("has no trees.")
    if not is_float(dtype := node.input(0).dtype):
        raise ModelError(f"takes rows of floats, not {dtype}.")
    if min(each.min(initial=0) for each in (roots, *sides)) < 0:
        raise ModelError("a root or a child of its trees is negative.")
    children = [np.where(is_leaf, ~child, child) for child, is_leaf in (sides[:2], sides[2:])]
    branches = Branches(modes, features, values, np.stack(children, 1), nan_is_true != 0)
    votes = vote_rows(np.arange(len(targets)), len(targets), targets, weights)
    x = _rows(node)
    forest = forest_of(roots, branches, votes, x.dtype, _column(node, "membership_values"))
    aggregate = _AGGREGATES[node.choice("aggregate_function", range(len(_AGGREGATES)))]
    totals = _totals(node, x, forest, aggregate, node.get("n_targets", 1))
    transform = POST_TRANSFORMS[node.choice("post_transform", range(len(POST_TRANSFORMS)))]
    return _regressed(totals.astype(x.dtype), transform).astype(dtype)


def _regressed(scores: Symbol, transform: str) -> Symbol:
    """Of the transforms, ONNX Runtime applies only the probit to a single target."""
    is_idle = scores.shape[1] == 1 and transform != "PROBIT"
    return scores if is_idle else post_transformed(scores, transform)


def _older_forest(node: OnnxNode, x: Symbol, prefix: str) -> Forest:
    """That of the older operators, whose nodes have ids, and whose leaves are nodes too."""
    names = "treeids nodeids modes featureids values falsenodeids truenodeids"
    trees, ids, modes, features, values, *children, nan_is_true = _columns(
        node,
        *(f"nodes_{name}" for name in names.split()),
        optional=["nodes_missing_value_tracks_true"],
    )
    _columns(node, "nodes_hitrates")  # a hint, which changes no result
    voting, voters, targets, weights = _columns(
        node, *(f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights"))
    )
    if not modes.size:
        raise ModelError("has no trees.")
    is_branch, find = modes != _LEAF, by_ids(trees, ids)
    # Branches and leaves are numbered apart. The first node of each tree is its root.
    nodes = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    roots = nodes[np.sort(np.unique(trees, return_index=True)[1])]
    below = [nodes[find(trees[is_branch], each[is_branch])] for each in children]
    tests = features[is_branch], values[is_branch], np.stack(below, 1), nan_is_true[is_branch] != 0
    leaves = ~nodes[find(voting, voters)]
    kept = leaves >= 0  # old converters gave votes to branches too
    votes = vote_rows(leaves[kept], np.sum(~is_branch), targets[kept], weights[kept])
    return forest_of(roots, Branches(modes[is_branch], *tests), votes, x.dtype)


def _base_values(node: OnnxNode, *counts: int) -> Array:
    (base,) = _columns(node, "base_values")
    if len(base) not in (0, *counts):
        raise ModelError(f"has {len(base)} base values for {counts[0]} targets.")
    return base.astype(FLOAT64)


def _plus(totals: Symbol, base: Array) -> Symbol:
    return (totals + base if base.any() else totals).astype(FLOAT32)


@converts("TreeEnsembleRegressor", domain=ML)
def _read_regressor(node: OnnxNode) -> Converted:
    x, targets = _rows(node), node.get("n_targets", 1)
    aggregate = node.choice("aggregate_function", _AGGREGATES)
    totals = _totals(node, x, _older_forest(node, x, "target"), aggregate, targets)
    scores = _plus(totals, _base_values(node, targets))
    return _regressed(scores, node.choice("post_transform", POST_TRANSFORMS))


@converts("TreeEnsembleClassifier", domain=ML)
def _read_classifier(node: OnnxNode) -> Converted:
    x, transform = _rows(node), node.choice("post_transform", POST_TRANSFORMS)
    count = len(class_labels(node))
    forest = _older_forest(node, x, "class")
    base = _base_values(node, count, *[1] * (count == 2))
    voted = np.unique(forest.targets[forest.targets >= 0]).tolist() if count == 2 else []
    # Given two base values, ONNX Runtime drops the second class's votes. We keep them.
    if voted == [0] or (voted == [1] and len(base) < 2):
        winners, scores = _by_one_score(node, x, forest, voted[0], base, transform)
        return labels_at(node, winners), scores
    scores = _plus(_totals(node, x, forest, "SUM", count), np.pad(base, (0, count - len(base))))
    ranked: Any = scores
    if not base.size and forest.weights.min() < 0 and not _always_votes_for_all(forest, count):
        # A class that gets no vote has a score of 0, and yet loses to any that has one.
        ones = forest._replace(weights=np.ones_like(forest.weights))
        ranked = np.where(_totals(node, x, ones, "SUM", count) > 0, scores, -np.inf)
    return labels_at(node, ranked.argmax(1)), post_transformed(scores, transform)


def _always_votes_for_all(forest: Forest, count: int) -> bool:
    """Whether every leaf votes for each class, or each class has a tree of its own."""
    if (own := only_targets(forest)) is not None:
        return len(np.unique(own)) == count
    is_full = forest.targets.shape[1] == count
    return is_full and bool((np.sort(forest.targets) == range(count)).all())


def _by_one_score(
    node: OnnxNode, x: Symbol, forest: Forest, voted: int, base: Array, transform: str
) -> tuple[Symbol, Symbol]:
    """Two classes, of which the trees score one, whichever they name: the second.

    The specification is silent, and converters rely on ONNX Runtime's rule. The score is taken for
    a probability if no weight is negative, and else for a margin.
    """
    is_probability = forest.weights.min() >= 0
    single = forest._replace(targets=np.minimum(forest.targets, 0))
    score = _plus(_totals(node, x, single, "SUM", 1), base[voted : voted + 1])
    winners = (score[:, 0] > (0.5 if is_probability else 0)).astype(INT64)
    pair: list[Any]
    if voted == 1:
        pair = [np.zeros_like(score), score]
    elif len(base) == 2:
        pair = [score, np.zeros_like(score)]
    else:  # what converters write
        pair = [1 - score if is_probability and transform != "LOGISTIC" else -score, score]
        transform = "NONE" if transform.startswith("SOFTMAX") else transform
    scores: Any = np.concatenate(pair, 1)
    return winners, post_transformed(scores, transform)


@writes(TreeEnsembleOperator)
def _write_ensemble(w: Writer, op: TreeEnsembleOperator, *inputs: Symbol) -> Any:
    """As a Scan over the levels, in which any runtime reads the tables that we do."""

    def level(nodes: list[Symbol], _: list[Symbol], given: list[Symbol]) -> list[Symbol]:
        return [Forest(*given[1:]).descended(given[0], nodes[0])]

    def by_scan(graph: Graph, x: Any, *tables: Symbol) -> list[Symbol]:
        forest, rows = Forest(*tables), x.lengths[0]
        roots: Any = np.broadcast_to(forest.roots, (rows, forest.roots.size))
        levels = graph.constant(np.zeros(op.depth, bool))
        leaves = -1 - closed_scan(level, [roots], [levels], [x, *tables], reverse=False)[0]
        count = forest.roots.size * forest.targets.lengths[1]
        targets, weights = (table[leaves].reshape(rows, count) for table in forest[-2:])
        start = {"add": 0, "min": np.inf, "max": -np.inf}[op.reduction]
        totals: Any = np.full((rows, op.targets + 1), start, FLOAT64, like=x)
        totals = ScatterElementsOperator(1, op.reduction)(totals, targets, weights)[:, :-1]
        if op.reduction != "add":
            totals = np.where(totals == start, np.nan, totals)
        return [totals]

    return w.composed(by_scan, inputs)
