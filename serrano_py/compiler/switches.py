"""Branches that a run's feeds decide before it starts, such as on a flag or a sample rate.

Each way through such branches gets a plan of its own, so Python need not interpret them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.graph.control import IfOperator, is_watched
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import interpret, is_determined, is_small
from serrano_py.plan.segment import Segment

_MOST_PREDICATES = 3  # each doubles the plans that a model may need


class Switches(NamedTuple):
    """Predicates that follow from a few integer or boolean feeds, and those feeds."""

    predicates: Sequence[Symbol]
    feeds: Sequence[Symbol]

    def outcomes(self, values: Mapping[Symbol, Array]) -> tuple[bool, ...]:
        """The way that each branch goes."""
        results = interpret(self.predicates, {x: values[x] for x in self.feeds})
        return tuple(bool(result.item()) for result in results)

    def along(self, outcomes: Sequence[bool], segment: Segment) -> Segment:
        """`segment` with its predicates known, so that the trace inlines the branches taken."""
        pairs = zip(self.predicates, outcomes, strict=True)
        known = {**segment.known, **{x: np.full([1] * x.ndim, way) for x, way in pairs}}
        return replace(segment, known=known)


def switches_of(segment: Segment) -> Switches | None:
    found: dict[Symbol, list[Symbol]] = {}
    for operation in segment.operations:
        op = operation.operator
        if isinstance(op, IfOperator) and not op._has_effects and len(found) < _MOST_PREDICATES:
            predicate = operation.inputs[0]
            if predicate.dtype == bool and (feeds := _deciding_feeds(predicate, segment)):
                found[predicate] = feeds
    feeds = list(dict.fromkeys(x for each in found.values() for x in each))
    return Switches(list(found), feeds) if found else None


def _deciding_feeds(predicate: Symbol, segment: Segment) -> list[Symbol]:
    """Empty if it takes anything else to compute `predicate`: a float, a weight or real work."""
    if predicate in segment.known:
        return []
    operations = ancestors([predicate], segment.inputs)
    read = {predicate, *(x for each in operations for x in each.inputs)}
    is_light = all(is_small(x.spec) and x.dtype.kind in "biu" for x in read) and all(
        is_determined(each.operator) and not is_watched(each) and len(each.outputs) == 1
        for each in operations
    )
    leaves = [x for x in read if x.operation is None and x not in segment.inputs]
    if is_light and all(x.role is Role.CONSTANT for x in leaves):
        return [x for x in segment.inputs if x in read]
    return []
