"""Adding what is 0 outside a slice or a few rows, at the cost of only those.

The gradient of `x[1:]` or of `x[i]` has the shape of `x`, and a value that is read in several
places gets a sum of such terms. Done literally, each would be filled with zeros and then added
whole. As an update of the sum so far, it happens in place (`compiler/in_place.py`).

A sum that the user wrote is left alone, since there -0.0 + 0.0 must give 0.0.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.compiler.rewrites.matching import Node, Outcome, input_of
from serrano_py.core.sizes import nominal
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import ScatterOperator
from serrano_py.operators.updates import UpdateSliceOperator
from serrano_py.operators.views import (
    BroadcastOperator,
    ReshapeOperator,
    SliceOperator,
    UnsliceOperator,
)

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

#: A smaller sum is one formula, which costs less than a launch for each term.
_FEWEST_ELEMENTS = 256


def add_in_place(trace: Trace, node: Node[FormulaOperator]) -> Outcome:
    """x + (zeros, but for a part) is x with that part added to."""
    op, terms, (spec, *others) = node
    if (
        not trace.provenance.is_summing_gradients()
        or others
        or [x.spec for x in terms] != [spec, spec]
    ):
        return None
    if not (_is_sum(op) and trace.options.is_for_cpu) or nominal(spec.size) < _FEWEST_ELEMENTS:
        return None
    for total, term in (terms, terms[::-1]):
        if (result := _added(trace, total, term)) is not None:
            return [result]
    return None


def _is_sum(op: FormulaOperator) -> bool:
    """Whether it only adds two of its inputs."""
    root, *others = op.roots
    adds_inputs = root.primitive == "add" and all(x.primitive == "argument" for x in root.args)
    return adds_inputs and not others


def _added(trace: Trace, total: Symbol, term: Symbol) -> Symbol | None:
    """The sum as an update of `total`, if `term` is sparse."""
    made = term.operation
    if made is None or made in trace.as_written or not trace.provenance.may_redo(made):
        return None
    op = made.operator
    if isinstance(op, UnsliceOperator):
        window = op.starts, op.ends, op.axes, op.steps
        return UpdateSliceOperator(*window)(total, SliceOperator(*window)(total) + made.inputs[0])
    if _is_scattered(term):
        return op(total, *made.inputs[1:])
    if (flat := input_of(ReshapeOperator, term)) is not None and _is_scattered(flat):
        # Not a sum of the flat forms, which "keep reduced axes" may turn back into this one.
        result = _added(trace, total.reshape(flat.spec.dims), flat)
        return None if result is None else result.reshape(term.spec.dims)
    return None


def _is_scattered(x: Symbol) -> bool:
    """Whether `x` is zeros with updates added, no two of them to the same element."""
    made = x.operation
    if made is None or not isinstance(made.operator, ScatterOperator):
        return False
    data, indices, _ = made.inputs
    fill = input_of(BroadcastOperator, data)
    is_zeros = fill is not None and fill.known is not None and not fill.known.any()
    return made.operator.reduction == "add" and is_zeros and _are_distinct(indices)


def _are_distinct(indices: Symbol) -> bool:
    """Whether they are one index, constants that differ, or such constants plus one offset.

    The updates of a repeated index must be added to each other first. Added one by one to a large
    sum, each might be rounded away.
    """
    if indices.spec.size == 1:
        return True
    if (known := indices.known) is not None:
        return (
            known.dtype != object and known.min(initial=0) >= 0 and len({*known.flat}) == known.size
        )
    made = indices.operation
    if made is None or not isinstance(made.operator, FormulaOperator) or not _is_sum(made.operator):
        return False
    varying = [x for x in made.inputs if x.spec.size != 1]
    return len(varying) == 1 and _are_distinct(varying[0])
