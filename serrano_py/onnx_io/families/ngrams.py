"""Counting n-grams."""

import itertools
from typing import Any

from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import writes_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators.ngrams import TfIdfVectorizerOperator
from serrano_py.operators.strings import StringLookupOperator
from serrano_py.operators.text import TextVectorizerOperator, TokenizerOperator
from serrano_py.operators.views import FlattenOperator

writes_alike("TfIdfVectorizer", TfIdfVectorizerOperator)


@converts("TfIdfVectorizer")
def _read_vectorizer(node: OnnxNode) -> Converted:
    x, pool = node.input(0), node["pool_int64s"]
    if words := node["pool_strings"]:  # each gets a number, by which it is counted
        numbers = dict(zip(dict.fromkeys(words), itertools.count()))
        x = StringLookupOperator([*numbers], [*numbers.values()], -1)(x)
        pool = [numbers[word] for word in words]
    counter = node.operator(TfIdfVectorizerOperator, pool_int64s=pool)

    lookup, tokens = _made_by(StringLookupOperator, x)
    flatten, flattened = _made_by(FlattenOperator, tokens)
    tokenizer, texts = _made_by(TokenizerOperator, flattened)
    if lookup and tokenizer and texts.ndim == 1 and (flatten is None or flatten.axis == 1):
        return node.apply(TextVectorizerOperator(tokenizer, lookup, counter), texts)
    return node.apply(counter, x)


def _made_by(kind: type, y: Symbol) -> tuple[Any, Symbol]:
    """The operator of this kind that made `y`, and its input. If there is none, None and `y`."""
    if y.operation is not None and isinstance(y.operation.operator, kind):
        return y.operation.operator, y.operation.inputs[0]
    return None, y


@writes(TextVectorizerOperator)
def _write_text_vectorizer(w: Writer, op: TextVectorizerOperator, x: Symbol) -> Any:
    return w.composed(lambda _, texts: [op.counter(op.lookup(op.tokenizer(texts)))], [x])
