"""What the linear, support vector and tree models of `ai.onnx.ml` share."""

import math
from collections.abc import Mapping

import numpy as np

from serrano_py.core.assumptions import fits, show
from serrano_py.core.dtypes import FLOAT32, INT64, STRING, Array, DType, is_float, is_integer
from serrano_py.core.errors import ModelError
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import OnnxNode
from serrano_py.operators.activations import SigmoidOperator
from serrano_py.operators.arithmetic import SqrtOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import SoftmaxOperator
from serrano_py.operators.transcendental import ExpOperator, LogOperator

#: In the order of the numbers by which TreeEnsemble names them.
POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")

_LABELS = {"classlabels_strings": STRING, "classlabels_ints": INT64, "classlabels_int64s": INT64}
_LARGEST_ZERO = 1e-7
_WINITZKI = 0.147


def one_list(node: OnnxNode, dtypes: Mapping[str, DType | None]) -> Array:
    """The one of these attributes that the node has, as a vector. A tensor has its own dtype."""
    given = {name: items for name in dtypes if np.size(items := node.get(name, ()))}
    if len(given) != 1:
        names = " or ".join(repr(name) for name in dtypes if name in node.schema.attributes)
        raise ModelError(f"needs exactly one attribute of {names}, and has {len(given)}.")
    ((name, items),) = given.items()
    return np.array(items, dtypes[name]).ravel()


def floats_of(node: OnnxNode, name: str, count: int | None = None) -> Array:
    """An attribute that holds `count` floats, or else at least one."""
    floats = np.array(node.get(name, ()), FLOAT32)
    if not floats.size or count not in (None, floats.size):
        raise ModelError(f"its {name} must be {count or 'some'} numbers, not {floats.size}.")
    return floats


def matrix_of(node: OnnxNode, name: str, rows: int) -> Array:
    floats = floats_of(node, name)
    if rows < 1 or floats.size % rows:
        raise ModelError(f"its {floats.size} {name} do not make {rows} rows.")
    return floats.reshape(rows, -1)


def numbers_of(x: Symbol) -> Symbol:
    if not (is_float(x.dtype) or is_integer(x.dtype)):
        raise ModelError(f"takes floats or integers, not {x.spec}.")
    return x


def rows_of(node: OnnxNode, features: int | None = None) -> Symbol:
    """The first input as a matrix of float32, with that many columns. A vector is one row."""
    x = numbers_of(node.input(0))
    if x.ndim not in (1, 2) or not (features is None or fits(x.spec.dims[-1], features)):
        raise ModelError(f"takes rows of {features or 'its'} features, not {show(x.spec.dims)}.")
    return (x if x.ndim == 2 else x[None]).astype(FLOAT32)


def class_labels(node: OnnxNode) -> Array:
    """The node's labels, as int64 or as strings, whichever attribute holds them."""
    return one_list(node, _LABELS)


def labels_at(node: OnnxNode, indices: Symbol) -> Symbol:
    """The node's labels at these indices, which must lie between 0 and the last."""
    labels = class_labels(node)
    if labels.dtype == INT64 and np.array_equal(labels, np.arange(len(labels))):
        return indices.astype(INT64)
    return GatherOperator()(node.graph.constant(labels), indices)


def post_transformed(scores: Symbol, name: str) -> Symbol:
    """Scores of the shape (N, C) after one of the `POST_TRANSFORMS`.

    It transforms a single column like any others. Where ONNX Runtime leaves one as it is, or makes
    two of it, that is for the caller to do.
    """
    match name:
        case "NONE":
            return scores
        case "SOFTMAX":
            return SoftmaxOperator(-1)(scores)
        case "LOGISTIC":
            return SigmoidOperator()(scores)
        case "SOFTMAX_ZERO":
            return _softmax_of_nonzero(scores)
        case "PROBIT":
            return _probit(scores.astype(FLOAT32)).astype(scores.dtype)
    raise ModelError(f"its attribute post_transform={name!r} is not supported.")


def transformed_if_several(scores: Symbol, name: str) -> Symbol:
    """As in ONNX Runtime's linear models, only PROBIT changes a single column."""
    is_left = scores.spec.dims[-1] == 1 and name in POST_TRANSFORMS and name != "PROBIT"
    return scores if is_left else post_transformed(scores, name)


def two_scores(node: OnnxNode, first: Symbol, second: Symbol) -> Symbol:
    """The two columns of a linear model or an SVM that has one score, which is the `second`.

    ONNX Runtime applies no softmax to them, and with PROBIT it leaves some unwritten.
    """
    if node.choice("post_transform", POST_TRANSFORMS[:-1]) == "LOGISTIC":
        return SigmoidOperator()(ConcatOperator(1)(-second, second))
    return ConcatOperator(1)(first, second)


def _softmax_of_nonzero(scores: Symbol) -> Symbol:
    """A score of 0 stays 0, and has no part in the sum. So a row of zeros gives NaN."""
    terms = ExpOperator()(scores - scores.max(-1, keepdims=True))
    terms = WhereOperator()(abs(scores) <= _LARGEST_ZERO, 0, terms)
    return terms / terms.sum(-1, keepdims=True)


def _probit(p: Symbol) -> Symbol:
    """The normal quantile, by Winitzki's approximation of the inverse of erf.

    That is good to three digits only. It is what ONNX Runtime computes, with pi to six digits.
    """
    x, root = 2 * p - 1, SqrtOperator()
    log = LogOperator()((1 - x) * (1 + x))
    middle = 2 / (3.14159 * _WINITZKI) + log / 2
    magnitude = math.sqrt(2) * root(root(middle * middle - log / _WINITZKI) - middle)
    return WhereOperator()(x < 0, -magnitude, magnitude)
