"""The support vector machines of `ai.onnx.ml`, which hold their models as LIBSVM does.

A classifier of k classes is one machine for each pair of them, and the label is the class that
wins the most pairs. The machines share the support vectors, which are sorted by class, and each
vector has a coefficient for each of the k - 1 other classes.

For probabilities, each machine's score goes through a sigmoid (Platt scaling), and the pairs are
then *coupled* by the second method of Wu, Lin and Weng: the probabilities p that sum to 1 and
minimize the quadratic form p Q p, by coordinate descent.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT64, Array
from serrano_py.core.errors import ModelError
from serrano_py.functions.looping import scan
from serrano_py.graph.loops import loop
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.families.classifiers import (
    class_labels,
    floats_of,
    labels_at,
    matrix_of,
    post_transformed,
    rows_of,
    transformed_if_several,
    two_scores,
)
from serrano_py.onnx_io.nodes import ML, Converted, OnnxNode, converts
from serrano_py.operators.activations import SigmoidOperator
from serrano_py.operators.arithmetic import ClipOperator, MaxOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.transcendental import ExpOperator, TanhOperator

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
#: The largest exponent of an RBF kernel's terms that float32 can cancel and keep five digits.
_LARGEST_CANCELLED = 32
#: A distance beyond this is as good as infinite, and below it the terms do not meet as inf - inf.
_FARTHEST = {FLOAT32: 1e18, FLOAT64: 1e150}
#: With a smaller gamma, the farthest distance of float32 would be too near to count as infinite.
_LEAST_GAMMA = 1e-24
#: Coupling stops where LIBSVM's does. That is far from the minimum, so the results depend on it.
_MOST_SWEEPS, _TOLERANCE, _LEAST_PROBABILITY = 100, 0.005, 1e-7

_where = WhereOperator()


@converts("SVMRegressor", domain=ML)
def _read_regressor(node: OnnxNode) -> Converted:
    node.choice("post_transform", ("NONE",))
    rho = floats_of(node, "rho", 1)
    if count := node["n_supports"]:
        coefficients = floats_of(node, "coefficients", count).astype(FLOAT64)
        y = _decisions(node, count, lambda kernels: kernels @ coefficients[:, None], rho)
    else:
        y = _without_vectors(node, matrix_of(node, "coefficients", 1), rho)
    if node["one_class"]:  # a NaN is neither an inlier nor an outlier, and stays
        return _where(y > 0, 1, _where(y <= 0, -1, y))
    return y


@converts("SVMClassifier", domain=ML)
def _read_classifier(node: OnnxNode) -> Converted:
    k, counts = len(class_labels(node)), node.get("vectors_per_class", ())
    if not any(counts):
        return _linear_classifier(node, k)
    if k < 2 or len(counts) != k or min(counts) < 0:
        raise ModelError(f"its vectors_per_class {counts} do not count those of {k} classes.")
    coefficients = floats_of(node, "coefficients", (k - 1) * sum(counts)).reshape(k - 1, -1)
    rho = floats_of(node, "rho", k * (k - 1) // 2)
    scores = _decisions(node, sum(counts), lambda x: _by_pair(x, coefficients, counts), rho)

    # The machine for each two classes, in either order. It favours the first if it is positive.
    is_first, machines = np.triu(np.ones((k, k), bool), 1), np.zeros((k, k), INT64)
    machines[is_first] = np.arange(len(rho))
    machines += machines.T
    wins = (GatherOperator(1)(scores, machines) > 0) == is_first  # the diagonal adds alike to all
    labels = labels_at(node, wins.astype(FLOAT32).sum(-1).argmax(-1))

    transform, has_probabilities = node["post_transform"], any([node["prob_a"], node["prob_b"]])
    if has_probabilities:
        a, b = (floats_of(node, name, len(rho)) for name in ("prob_a", "prob_b"))
        firsts = SigmoidOperator()(-(scores * a + b))
        firsts = ClipOperator()(firsts, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        odds = GatherOperator()(firsts.T, machines)
        scores = _coupled(_where(is_first[..., None], odds, 1 - odds), k).T
    elif k == 2:
        return labels, two_scores(node, -scores if transform == "NONE" else 1 - scores, scores)
    return labels, post_transformed(scores, transform)


def _linear_classifier(node: OnnxNode, k: int) -> Converted:
    """A row of coefficients for each class, and one rho for all."""
    if any([node["prob_a"], node["prob_b"]]):
        raise ModelError("has prob_a and prob_b, but no support vectors.")
    weights = matrix_of(node, "coefficients", k)
    scores = _without_vectors(node, weights, floats_of(node, "rho")[:1])
    best = scores.argmax(-1)
    if k == 2:  # ONNX Runtime takes a high score for a vote for the second class, whosever it is
        top = scores.max(-1)
        best = _where(top >= 0.5 if (weights >= 0).all() else top > 0, 1, best)
    return labels_at(node, best), transformed_if_several(scores, node["post_transform"])


def _without_vectors(node: OnnxNode, weights: Array, rho: Array) -> Symbol:
    """The machine is linear then, whatever it says of a kernel."""
    _kernel_of(node)
    node.get("support_vectors")
    return rows_of(node, weights.shape[1]) @ weights.T + rho


def _kernel_of(node: OnnxNode) -> tuple[str, float, float, float]:
    """Its kind, gamma, coef0 and degree."""
    parameters = floats_of(node, "kernel_params", 3) if node["kernel_params"] else np.zeros(3)
    gamma, coef0, degree = parameters.tolist()
    return node.choice("kernel_type", _KERNELS), gamma, coef0, degree


def _decisions(node: OnnxNode, count: int, combined: Callable[[Any], Any], rho: Array) -> Symbol:
    """The machines' scores. `combined` is the linear map to them from the `count` kernels.

    That is in float64, since the terms for the two classes are large and nearly cancel.
    """
    vectors = matrix_of(node, "support_vectors", count)
    x, (kind, gamma, coef0, degree) = rows_of(node, vectors.shape[1]), _kernel_of(node)
    match kind:
        case "LINEAR":  # two linear maps are one
            weights: Array = combined(vectors.T.astype(FLOAT64))
            return (x.astype(FLOAT64) @ weights + rho).astype(FLOAT32)
        case "RBF":
            kernels = _gaussians(x, vectors, gamma)
        case "POLY":  # unscaled features give powers beyond float32, and tiny coefficients
            kernels = (gamma * (x @ vectors.T).astype(FLOAT64) + coef0) ** degree
        case _:
            kernels = TanhOperator()(gamma * (x @ vectors.T) + coef0)
    scores: Symbol = combined(kernels.astype(FLOAT64)) + rho
    return scores.astype(FLOAT32)


def _gaussians(x: Symbol, vectors: Array, gamma: float) -> Symbol:
    """exp(-gamma |x - v|^2) for each vector v, by a matrix product: |x|^2 - 2 x v + |v|^2.

    Those terms cancel where x is near v. They are made small by moving the origin to the vectors'
    mean, and if the vectors are still far apart for this gamma, the product is in float64.
    """
    mean = vectors.mean(0, FLOAT64).astype(FLOAT32)
    centred = vectors.astype(FLOAT64) - mean
    squares = (centred * centred).sum(1)
    fits = gamma >= _LEAST_GAMMA and gamma * squares.max() <= _LARGEST_CANCELLED
    dtype = FLOAT32 if fits else FLOAT64
    x = ClipOperator()(x.astype(dtype) - mean, -_FARTHEST[dtype], _FARTHEST[dtype])
    distances: Symbol = x @ (-2 * centred.T).astype(dtype) + squares.astype(dtype)
    distances += (x * x).sum(-1, keepdims=True)
    exponents: Symbol = -gamma * MaxOperator()(distances, 0)
    return ExpOperator()(exponents.astype(FLOAT32))


def _by_pair(kernels: Any, coefficients: Array, counts: Sequence[int]) -> Any:
    """For each pair of classes, the weighted sum of the columns of their vectors."""
    k, weights = len(counts), coefficients.T.astype(FLOAT64)
    ends = pairwise(np.cumsum([0, *counts]).tolist())
    sums = np.concatenate([kernels[:, start:end] @ weights[start:end] for start, end in ends], 1)
    i, j = np.triu_indices(k, 1)  # a class has no coefficient for itself, so j is i's (j - 1)th
    return np.take(sums, i * (k - 1) + j - 1, 1) + np.take(sums, j * (k - 1) + i, 1)


def _coupled(r: Symbol, k: int) -> Symbol:
    """(k, N) probabilities, from the (k, k, N) chances that one class beats another.

    Each row of the batch stops changing once it has converged, whatever the others do.
    """
    eye = np.eye(k, dtype=FLOAT32)[..., None]
    r = r * (1 - eye)
    diagonal = (r * r).sum(0)
    q = _where(eye, diagonal, -r * r.transpose(1, 0, 2))

    def measured(p: Symbol) -> list[Symbol]:
        """Whether to go on, p, Q p, and the open rows. At the minimum all of Q p is p Q p."""
        qp = (q * p).sum(1)
        is_open = abs(qp - (p * qp).sum(0)).max(0) >= _TOLERANCE / k
        return [is_open.any(), p, qp, is_open]

    def descend(carry: Any, coordinate: Any) -> Any:
        (p, qp), (unit, row, own) = carry, coordinate
        step = ((p - unit) * qp).sum(0) / own
        return ((p + step * unit) / (1 + step), (qp + step * row) / (1 + step)), ()

    def sweep(_number: Symbol, _going: Symbol, p: Symbol, qp: Symbol, is_open: Symbol) -> Any:
        (moved, _), _ = scan(descend, (p, qp), (eye, q, diagonal))
        return measured(_where(is_open, moved, p))

    going, *start = measured(diagonal * 0 + 1 / k)
    return loop(r.graph.constant(np.int64(_MOST_SWEEPS)), going, start, sweep)[0]
