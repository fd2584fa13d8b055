"""Counting n-grams."""

import itertools

from serrano_py.onnx_io.alike import writes_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.operators.ngrams import TfIdfVectorizerOperator
from serrano_py.operators.strings import StringLookupOperator

writes_alike("TfIdfVectorizer", TfIdfVectorizerOperator)


@converts("TfIdfVectorizer")
def _read_vectorizer(node: OnnxNode) -> Converted:
    x, op = node.input(0), None
    if words := node["pool_strings"]:  # each gets a number, by which it is counted
        numbers = dict(zip(dict.fromkeys(words), itertools.count()))
        x = StringLookupOperator([*numbers], [*numbers.values()], -1)(x)
        op = node.operator(TfIdfVectorizerOperator, pool_int64s=[numbers[word] for word in words])
    return node.apply(op or node.operator(TfIdfVectorizerOperator), x)
