"""Keeping a KV cache from being copied.

To the compiler, a KV cache is a feed that the graph extends by a Concat, returns, and multiplies
by. The Concat can append in place (`compiler/growth.py`). But if the graph also widens or scales
the cache, each new token would still cost a pass over all the earlier ones.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import (
    VIEWS,
    Declined,
    Node,
    Outcome,
    before_narrowing,
    before_widening,
    behind_views,
    made_by,
    reads_rows,
    through_views,
)
from serrano_py.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.scalar.expression import argument, ordered, substitute

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

_FLOATS = (BFLOAT16, FLOAT16, FLOAT32)


def keep_narrow(trace: Trace, node: Node[ConcatOperator]) -> Outcome:
    """concat(widen(cache), new) becomes widen(concat(cache, narrow(new))).

    That rounds the new entries for every reader, as returning the cache does for later runs.
    """
    wide, *new = node.inputs
    if (cache := before_widening(wide)) is None or not trace.is_feed(cache):
        return None
    if not trace.provenance.returns(cache.dtype):
        return Declined("the graph does not return the result in the type of the feed")
    return [node.op(cache, *(x.astype(cache.dtype) for x in new)).astype(FLOAT32)]


def round_to_bfloat16(trace: Trace, node: Node[ConcatOperator]) -> Outcome:
    """Under `precision="int8"`, a state's keys and values are bfloat16, which halves their reading.

    That has the exponents of float32, so it needs no scale. The cast of the old entries costs
    nothing where the cache grows in place, since it is then stored so. A Concat that is not the
    state's next value, as in the sliding buffer of a convolution, would gain nothing.
    """
    cache = node.inputs[0]
    if trace.options.rounding.precision != "int8" or cache.dtype != FLOAT32 or cache.ndim < 3:
        return None
    for x, y in trace.options.carried.items():
        is_next_value = trace.feeds.get(x) is cache and trace.provenance.is_making(y)
        if is_next_value and not isinstance(x.spec.dims[node.op.axis], int):
            return [node.op(*(each.astype(BFLOAT16) for each in node.inputs)).astype(FLOAT32)]
    return None


def fuse_into_attention(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """The formulas and views between a cache and its product become views, and then one formula.

    That formula is marked as a *prologue*, which attention applies to each key or value as it reads
    it. A device with narrow factors multiplies by a library, which applies no formula.
    """
    if trace.options.narrow_factors:
        return None
    a, b = node.inputs
    source, chain = b, list[Operation]()
    while (made := made_by(source, FormulaOperator, *VIEWS)) and trace.provenance.may_redo(made):
        source, chain = made.inputs[0], [made, *chain]
    if not _is_cache(trace, source):
        if _combines_a_cache(trace, source):
            return Declined("a formula reads another tensor beside the KV cache")
        return None
    root, views = argument(0, source.dtype), []
    for made in chain:
        op, (x,) = made.operator, made.inputs
        if not isinstance(op, FormulaOperator):
            views.append(op)
        elif len(op.roots) > 1 or reads_rows(op) or x.spec.dims != made.outputs[0].spec.dims:
            return Declined("a formula of the KV cache does not map one element to one element")
        else:
            (root,) = substitute(op.roots, {argument(0, root.dtype): root})
    if len(views) == len(chain):
        return None
    if not all(part.dtype in _FLOATS for part in ordered([root])):
        return Declined("a formula of the KV cache needs a type other than floats of 16 or 32 bits")
    view = through_views(views, source)
    (y,) = trace.primitive(FormulaOperator([root], view.spec.dims), [view], [b.spec])
    trace.prologues.add(y)
    return Node(node.op, [a, y], node.specs)


def _is_cache(trace: Trace, x: Symbol) -> bool:
    made = x.operation
    if made is None:  # a generator's run may also be fed caches that do not grow: an encoder's
        return bool(trace.options.carried) and trace.is_feed(x) and x.ndim > 2
    if not isinstance(made.operator, ConcatOperator):
        return False
    past, wide = made.inputs[0], before_narrowing(made.inputs[0])
    return trace.is_feed(past if wide is None else wide)


def _combines_a_cache(trace: Trace, x: Symbol) -> bool:
    made = x.operation
    if made is None or type(made.operator) is not FormulaOperator or len(made.inputs) < 2:
        return False
    return any(_is_cache(trace, behind_views(each)[0]) for each in made.inputs)
