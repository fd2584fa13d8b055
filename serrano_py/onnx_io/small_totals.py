"""Sums and products of integers under 32 bits, which mean one thing in a file and another here.

Our operators widen such terms to 64 bits, as NumPy does. In a file a total has the type of its
terms and wraps around, as in ONNX, whether the node is a standard one or describes an operator of
ours. So a save writes the widening as a Cast before the node, and a load casts the result back.
"""

from __future__ import annotations

from collections.abc import Sequence

from serrano_py.core import settings
from serrano_py.core.dtypes import is_small_integer, summed_in
from serrano_py.core.operator import Operator
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.reductions import CumSumOperator, ReduceProdOperator, ReduceSumOperator


def is_small_total(op: Operator, inputs: Sequence[Symbol]) -> bool:
    is_total = isinstance(op, ReduceSumOperator | ReduceProdOperator | CumSumOperator)
    return is_total and bool(inputs) and is_small_integer(inputs[0].dtype)


def with_wide_terms(op: Operator, terms: Symbol) -> tuple[Operator, Symbol]:
    """The operator that a save writes, and a stand-in for the widened terms that it reads."""
    wide = TensorSpec(terms.spec.dims, summed_in(terms.dtype))
    return settings.replace(op, _input_type=None), Graph().placeholder(wide)


def wrapped_total(op: Operator, inputs: Sequence[Symbol], name: str | None) -> Symbol:
    """Add the node that a file describes. Narrowing a total is the same as wrapping each step."""
    terms = inputs[0]
    (total,) = terms.graph.add(settings.replace(op, _output_type=None), inputs, name)
    return total.astype(terms.dtype).astype(op.output_type or terms.dtype)
