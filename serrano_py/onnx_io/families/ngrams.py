"""Counting n-grams."""

from serrano_py.onnx_io.alike import mirrors
from serrano_py.operators import ngrams

mirrors("TfIdfVectorizer", ngrams.TfIdfVectorizerOperator)
