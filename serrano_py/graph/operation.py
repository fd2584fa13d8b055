"""A node of a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from serrano_py.core.dtypes import Array
from serrano_py.core.operator import Operator

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

Breakpoint = Callable[["Operation", list[Array], list[Array]], Any]


class Operation:
    """One call of an operator in a graph."""

    def __init__(
        self, graph: Graph, name: str, operator: Operator, inputs: Sequence[Symbol], position: int
    ) -> None:
        self.graph, self.name, self.operator = graph, name, operator
        self.inputs: tuple[Symbol, ...] = tuple(inputs)
        self.outputs: tuple[Symbol, ...] = ()
        #: Called with the operation, its input arrays and its output arrays each time it runs.
        self.breakpoint: Breakpoint | None = None
        self.position = position
        #: Whether `Model.grad` made this node, which then reports as a gradient's work.
        self.is_backward = False

    def copy_into(self, graph: Graph, symbols: Mapping[Symbol, Symbol]) -> Operation:
        inputs = [symbols[x] for x in self.inputs]
        twin = Operation(graph, self.name, self.operator, inputs, self.position)
        twin.outputs, twin.breakpoint = tuple(symbols[y] for y in self.outputs), self.breakpoint
        for x in twin.inputs:
            x.readers[twin] = None
        for y in twin.outputs:
            y.operation = twin
        return twin

    def __repr__(self) -> str:
        inputs = ", ".join(x.name for x in self.inputs)
        return f"<Operation {self.name!r}: {self.operator.operator_kind}({inputs})>"
