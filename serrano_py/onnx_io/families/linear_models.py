"""The linear models of `ai.onnx.ml`."""

from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import ModelError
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
from serrano_py.operators.linear import MatMulOperator


def _scores(node: OnnxNode, count: int) -> Symbol:
    weights = matrix_of(node, "coefficients", count)
    scores: Symbol = node.apply(MatMulOperator(), rows_of(node, weights.shape[1]), weights.T)
    return scores + floats_of(node, "intercepts", count) if node["intercepts"] else scores


@converts("LinearRegressor", domain=ML)
def _read_regressor(node: OnnxNode) -> Converted:
    return transformed_if_several(_scores(node, node["targets"]), node["post_transform"])


@converts("LinearClassifier", domain=ML)
def _read_classifier(node: OnnxNode) -> Converted:
    labels, transform = class_labels(node), node["post_transform"]
    node.get("multi_class")  # how it was trained, which changes no score
    count = len(node["intercepts"] or labels)
    if len(labels) != max(count, 2):
        raise ModelError(f"has {count} intercepts for {len(labels)} labels.")
    scores = _scores(node, count)
    if count > 1:
        return labels_at(node, scores.argmax(-1)), post_transformed(scores, transform)
    return labels_at(node, (scores[:, 0] > 0).astype(INT64)), two_scores(node, 1 - scores, scores)
