"""Ensembles of decision trees, as gradient boosting and random forests make them.

There is one kind of test, `x > threshold`, and the trees are tables. ONNX's other comparisons and
its sets of categories are spelt in that test when a file is read (`onnx_io/families/trees.py`).
"""

from __future__ import annotations

from typing import Any, NamedTuple, Unpack

import numpy as np

from serrano_py.core.assumptions import is_less, show
from serrano_py.core.cancellation import cancellable_tiles, check_cancelled
from serrano_py.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, Array
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import integer, one_of
from serrano_py.core.specs import TensorSpec

#: The pairs of a row and a tree that the NumPy form takes down the trees at once.
_AT_ONCE = 1 << 18
#: For each way to combine votes, the weight that changes nothing.
IDENTITIES = {"add": 0.0, "min": np.nan, "max": np.nan}


class Forest(NamedTuple):
    """The tables of an ensemble, as arrays or as symbols.

    A *node* is the index of a branch, or else the complement `~i` of the index of a leaf. Branches
    may share their children.
    """

    #: The first node of each tree.
    roots: Any
    #: For each branch: the column that it tests, and the two nodes that follow it. A number takes
    #: the second unless it is at most the threshold, and NaN takes it if `nan_is_greater`.
    features: Any
    thresholds: Any
    nan_is_greater: Any
    children: Any
    #: For each leaf, a row of votes: the columns of the result, and their weights. A target of -1
    #: pads the row.
    targets: Any
    weights: Any

    def descended(self, x: Any, nodes: Any) -> Any:
        """The `nodes` of each row of x, one level further down. A leaf stays as it is."""
        branches = np.maximum(nodes, 0)
        values = np.take_along_axis(x, self.features[branches], 1)
        is_greater = (values == values) & ~(values <= self.thresholds[branches])
        is_greater = is_greater | ((values != values) & self.nan_is_greater[branches])
        return np.where(nodes < 0, nodes, self.children[branches, is_greater.astype(INT32)])


def depth_of(children: Array) -> int:
    """The most branches on a path, found by peeling off those without a parent (Kahn's method)."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level, depth, seen = np.flatnonzero(parents == 0), 0, 0
    while level.size:
        depth, seen, below = depth + 1, seen + level.size, children[level]
        below, counts = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= counts
        level = below[parents[below] == 0]
    if seen < len(children):
        raise ModelError("a tree has a cycle.")
    return depth


def only_targets(forest: Forest) -> Array | None:
    """The target of each tree, if each has just one and gives it one vote, as in boosting."""
    if forest.targets.shape[1] > 1:
        return None
    # A tree has one target if the two children of every branch agree. Follow each node's first
    # children to a leaf, in leaps that double.
    count = len(forest.children)
    onward = np.concatenate([forest.children[:, 0], -1 - np.arange(len(forest.targets))[::-1]])
    for _ in range(count.bit_length()):
        onward = onward[onward]
    target_of = forest.targets[~onward, 0]
    left, right = target_of[forest.children.T]
    found: Array = target_of[forest.roots]
    return found if (left == right).all() and found.min() >= 0 else None


class TreeEnsembleOperator(Operator):
    """For each row of x, the votes of the leaves that it reaches, combined for each target.

    The inputs are x and the tables of a `Forest`. The result is float64. A target that gets no vote
    is 0 under "add", and NaN under "min" and "max". No tree is deeper than `depth`, or tests a
    column beyond the first `columns`.
    """

    def __init__(
        self, reduction: str, targets: int, columns: int, depth: int, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.reduction = one_of(reduction, "reduction", *IDENTITIES)
        self.targets, self.columns = integer(targets, "targets"), integer(columns, "columns")
        self.depth = integer(depth, "depth")

    def infer(self, x: TensorSpec, *tables: TensorSpec) -> list[TensorSpec]:
        dtypes = INT32, INT32, x.dtype, BOOL, INT32, INT32, FLOAT64
        if x.dtype not in (FLOAT32, FLOAT64) or tuple(each.dtype for each in tables) != dtypes:
            raise InputError("takes float32 or float64, and the tables of a forest for that type.")
        if x.ndim != 2 or is_less(x.dims[1], self.columns):
            raise InputError(f"takes rows of at least {self.columns} features, not {show(x.dims)}.")
        forest = Forest(*tables)
        for name in ("features", "thresholds", "nan_is_greater", "children"):
            shape = (forest.features.size, 2) if name == "children" else (forest.features.size,)
            check_shape(getattr(forest, name), name, *shape)
        check_shape(forest.roots, "roots", None)
        check_shape(forest.targets, "targets", None, None)
        check_shape(forest.weights, "weights", *forest.targets.dims)
        return [TensorSpec((x.dims[0], self.targets), FLOAT64)]

    def check(self, forest: Forest) -> None:
        """Refuse tables that would lead outside themselves, or that have a cycle."""
        nodes = len(forest.features), len(forest.targets)
        for name, indices, low, high in [
            ("a root", forest.roots, -nodes[1], nodes[0]),
            ("a child", forest.children, -nodes[1], nodes[0]),
            ("a feature", forest.features, 0, self.columns),
            ("a target", forest.targets, -1, self.targets),
        ]:
            if not indices.size or indices.min() < low or indices.max() >= high:
                raise ModelError(f"{name} of its trees is missing or out of range.")
        if depth_of(forest.children) > self.depth:
            raise ModelError("a tree is deeper than the ensemble says.")

    def forward(self, x: Array, *tables: Array) -> list[Array]:
        self.check(forest := Forest(*tables))
        # The last column takes the votes that only pad.
        result = np.full((len(x), self.targets + 1), IDENTITIES[self.reduction], FLOAT64)
        combine = {"add": np.add, "min": np.fmin, "max": np.fmax}[self.reduction]
        votes = forest.roots.size * forest.targets.shape[1]
        for rows in cancellable_tiles(len(x), max(_AT_ONCE // votes, 1)):
            nodes = np.tile(forest.roots, (len(x[rows]), 1))
            while (nodes >= 0).any():
                check_cancelled()
                nodes = forest.descended(x[rows], nodes)
            each = np.arange(len(nodes))[:, None, None]
            combine.at(result[rows], (each, forest.targets[~nodes]), forest.weights[~nodes])
        return [result[:, :-1]]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        """The result is constant between thresholds, and the tables are not trained this way."""
        return [None] * len(inputs)
