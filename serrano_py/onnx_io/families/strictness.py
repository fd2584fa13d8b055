"""Checks for nodes that take less than the operators they are built from.

Arithmetic broadcasts an axis of length 1, and a gather counts a negative index from the end. A
fused node does neither: there a bias of one element or a token of -1 is the caller's mistake, and
must not become a plausible result.

A few inputs that ONNX Runtime refuses have one meaning, and so do run. The standard Attention takes
a mask that broadcasts or is short. GroupQueryAttention takes a batch of several new tokens after
cached ones without `query_seqlens`, and right padding in a sliding cache's first prompt. The
quantized operators take a scale or a zero point with further axes of length 1, or no zero point.
"""

from typing import Any

from serrano_py.core.assumptions import fits, is_equal, show
from serrano_py.core.errors import InputError
from serrano_py.core.sizes import Dim
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.indexing import CheckedClassOperator, GatherOperator, check_indices
from serrano_py.operators.requirements import require


def in_range(indices: Symbol, count: Any, noun: str) -> Symbol:
    """`indices` as int64, once each is known to be from 0 to `count` - 1."""
    check_indices(indices.spec)
    checked: Symbol = CheckedClassOperator(count, noun)(indices)
    return checked


def rows_at(table: Symbol, indices: Symbol, noun: str) -> Symbol:
    """The rows of `table` at `indices`, none of which counts from the end."""
    return GatherOperator()(table, in_range(indices, table.lengths[0], noun))


def check_shared(x: Symbol, name: str, axis: int, length: Dim) -> None:
    """Refuse an axis that has neither this length nor one element for all of them."""
    if not fits(x.spec.dims[axis], length) and is_equal(x.spec.dims[axis], 1) is False:
        raise InputError(
            f"axis {axis} of {name} must be {show(length)} or 1 long, not {show(x.spec.dims)}."
        )


def require_same(y: Symbol, a: Symbol, b: Symbol, axes: dict[int, int], problem: str) -> Symbol:
    """`y`, which was computed from `a` and `b`, unless one was broadcast along these `axes`.

    `axes` pairs an axis of `a` with one of `b`. This is for standard nodes: their converters run
    once, while axes are open, so the comparison has to stay in the graph. It comes after the
    computation, by when a plan has learnt that those lengths belong together.
    """
    for own, paired in axes.items():
        if a.spec.dims[own] != b.spec.dims[paired]:
            y = require(y, y.graph.lift(a.lengths[own] - b.lengths[paired]) == 0, problem)
    return y
