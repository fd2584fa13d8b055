"""What a rewrite takes and gives, and the questions that several of them ask of a value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from serrano_py.core.dtypes import widened
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dims, product
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.views import BroadcastOperator, ReshapeOperator, TransposeOperator
from serrano_py.scalar.expression import ROW_REDUCTIONS, argument, cast, ordered

_Op = TypeVar("_Op", bound=Operator, covariant=True)

#: The views that keep every element, so that an elementwise function commutes with them.
VIEWS = (BroadcastOperator, ReshapeOperator, TransposeOperator)
_ALONG_ROWS = frozenset({*ROW_REDUCTIONS, "position"})


class Node(NamedTuple, Generic[_Op]):
    """A node that is about to be added to the trace, and the `specs` of its outputs."""

    op: _Op
    inputs: Sequence[Symbol]
    specs: Sequence[TensorSpec]

    @property
    def dims(self) -> Dims:
        return self.specs[0].dims


class Declined(NamedTuple):
    """A near miss: the node is what the rewrite is for, but for one condition."""

    reason: str


#: The values that replace the node's outputs; or the node in another form, on which the later
#: rewrites are tried; or why it is a near miss; or None, if the rewrite has nothing to do with it.
Outcome: TypeAlias = Sequence[Symbol] | Node[Operator] | Declined | None


def made_by(x: Symbol, *kinds: type) -> Operation | None:
    """The node that made `x`, if it is of one of these kinds, has one input and casts nothing."""
    made = x.operation
    if made is None or type(made.operator) not in kinds or len(made.inputs) != 1:
        return None
    return made if made.operator.output_type is None else None


def input_of(kind: type[Operator], x: Symbol) -> Symbol | None:
    """What `x` was made from, if it was made by this kind of operator."""
    made = made_by(x, kind)
    return None if made is None else made.inputs[0]


def behind_views(x: Symbol) -> tuple[Symbol, list[Operator]]:
    """What `x` is a view of, and the operators that lead from there to it."""
    views: list[Operator] = []
    while (view := made_by(x, *VIEWS)) is not None:
        x, views = view.inputs[0], [view.operator, *views]
    return x, views


def through_views(views: Iterable[Operator], x: Symbol) -> Symbol:
    for op in views:
        x = op(x)
    return x


def before_regrouping(x: Symbol, kept: int) -> Symbol | None:
    """The tensor that `x` reshapes, if only the axes in front of the last `kept` ones change.

    With 1, both are made of the same rows. With 2, both are stacks of the same matrices.
    """
    source = input_of(ReshapeOperator, x)
    if source is None or min(source.ndim, x.ndim) <= kept:
        return None
    old, new = source.spec.dims, x.spec.dims
    is_alike = old[-kept:] == new[-kept:] and product(old[:-kept]) == product(new[:-kept])
    return source if is_alike else None


def before_widening(wide: Symbol) -> Symbol | None:
    """The narrow floats that `wide` is a cast of."""
    x = _before_cast(wide)
    return x if x is not None and widened(x.dtype) == wide.dtype else None


def before_narrowing(narrow: Symbol) -> Symbol | None:
    """The float32 that the narrow floats are a cast of."""
    x = _before_cast(narrow)
    return x if x is not None and widened(narrow.dtype) == x.dtype else None


def _before_cast(y: Symbol) -> Symbol | None:
    made = made_by(y, FormulaOperator)
    if made is None or (x := made.inputs[0]).spec.dims != y.spec.dims or x.dtype == y.dtype:
        return None
    assert isinstance(made.operator, FormulaOperator)
    (root, *others) = made.operator.roots
    return x if root is cast(argument(0, x.dtype), y.dtype) and not others else None


def reads_rows(op: FormulaOperator) -> bool:
    """Whether it matters to `op` which axis is the last."""
    return any(part.primitive in _ALONG_ROWS for part in ordered(op.roots))
