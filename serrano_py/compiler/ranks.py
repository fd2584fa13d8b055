"""Nodes that a user has built on a value whose rank depends on the shapes fed.

A file's own nodes are built anew for each rank (`graph/deferred.py`). A user's were built once, for
the symbol's rank, and by then NumPy code has turned an axis such as -1 into one that counts from
the front. On a value of another rank such a node would work along the wrong axis.
"""

from __future__ import annotations

from collections.abc import Sequence

from serrano_py.core import settings
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.creation import ShapeOperator


def require_same_axes(operation: Operation, inputs: Sequence[Symbol]) -> None:
    """Raise if `operation` would mean other axes of `inputs` than it did of its own."""
    for source, x in zip(operation.inputs, inputs, strict=True):
        if source.spec.ndim != x.spec.ndim and _counts_from_the_front(operation.operator):
            raise InputError(
                f"it was built for {source.name!r} of rank {source.spec.ndim}, and these feeds give"
                f" that the rank {x.spec.ndim}. Feed shapes that keep the rank, or reshape the"
                " value before building on it."
            )


def _counts_from_the_front(op: Operator) -> bool:
    if isinstance(op, ShapeOperator):
        return op.start > 0 or (op.end is not None and op.end >= 0)
    named = [value for name, value in settings.settings_of(op).items() if name in ("axis", "axes")]
    axes = [axis for value in named for axis in (value if isinstance(value, tuple) else [value])]
    return any(isinstance(axis, int) and axis >= 0 for axis in axes)
