"""What a batching rule works with: the batch, and a node that was built for one row of it.

A value that differs between rows is *batched*: it has the batch as its first axis, before the axes
of the row's value. Any other value is shared by all rows and stays as it was. So the ranks tell the
two apart, and no flag is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from serrano_py.core import settings
from serrano_py.core.operator import Operator
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.creation import ShapeOperator
from serrano_py.operators.views import BroadcastOperator, UnsqueezeOperator


def is_batched(x: Symbol, row: Symbol) -> bool:
    """Whether `x`, which stands for the value `row` of the traced function, has a batch axis."""
    return x.ndim > row.ndim


class Batch(NamedTuple):
    """The axis that is mapped over, which is the first of `like`."""

    like: Symbol

    @property
    def graph(self) -> Graph:
        return self.like.graph

    @property
    def size(self) -> Any:
        return self.graph.length(self.like, 0)

    def stacked(self, x: Symbol, row: Symbol) -> Symbol:
        """`x` with a batch axis, along which it is broadcast if it has none."""
        return x if is_batched(x, row) else BroadcastOperator([self.size, *[1] * x.ndim])(x)


class Node:
    """An operation of the traced function, with the values that its `inputs` now have.

    The settings that it is fed are not among those, but in `op`, as numbers or as symbols.
    """

    def __init__(self, batch: Batch, operation: Operation, inputs: Sequence[Symbol]) -> None:
        op = operation.operator
        self.batch, self.outputs = batch, operation.outputs
        self.inputs, fed = settings.data_and_fed(op, inputs)
        #: The inputs as they were for one row.
        self.rows = operation.inputs[: len(self.inputs)]
        self.batched = [*map(is_batched, self.inputs, self.rows)]
        given = dict(zip(settings.fed_names(op), map(_setting, fed), strict=True))
        self.op: Any = settings.rebuild(op, given) if given else op

    def apply(self, *inputs: Symbol, **changes: Any) -> Sequence[Symbol]:
        """The node's operator on other inputs, with some of its settings changed."""
        op, fed = self.batch.graph.with_fed_settings(settings.replace(self.op, **changes))
        return self.batch.graph.add(op, [*inputs, *fed])

    def stacked(self, index: int) -> Symbol:
        return self.batch.stacked(self.inputs[index], self.rows[index])

    def aligned(self, index: int, rank: int) -> Symbol:
        """An input that broadcasts against a batch of rows of this `rank` as its row did.

        Broadcasting matches axes from the last, so new axes of length 1 go after the batch axis.
        """
        x, missing = self.inputs[index], rank - self.rows[index].ndim
        return UnsqueezeOperator(range(1, 1 + missing))(x) if missing and self.batched[index] else x

    def blank(self, index: int) -> Symbol:
        """A tensor in the shape of one row of an input, which exists even if there are no rows."""
        x = self.inputs[index]
        if not self.batched[index]:
            return x
        return BroadcastOperator(ShapeOperator(1)(x))(x.graph.constant(np.zeros((), x.dtype)))


def _setting(x: Symbol) -> Any:
    return x if x.known is None or x.known.dtype == object else settings.plain(x.known)


def items(setting: Any) -> tuple[Any, ...]:
    """The numbers in a setting, each as an int or as a symbol."""
    if isinstance(setting, tuple):
        return setting
    return tuple(setting.reshape(-1)[index] for index in range(settings.length_of(setting)))


def moved(x: Symbol, source: int, destination: int) -> Symbol:
    """`x` with one axis in another position."""
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return x if source == destination else x.transpose(order)


def merged(x: Symbol, axis: int = 0) -> Symbol:
    """A batched `x` with all its rows end to end along their own `axis`."""
    size, *lengths = x.lengths
    lengths[axis] = size * lengths[axis]
    return moved(x, 0, axis).reshape(lengths)


#: Gives the node's outputs for the whole batch, or None for a case that it does not cover.
Rule = Callable[[Node], Sequence[Symbol] | None]

RULES: dict[type[Operator], Rule] = {}


def batches(*kinds: type[Operator]) -> Callable[[Rule], Rule]:
    """Make a function the batching rule of these classes, and of subclasses that have none."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register
