"""A node of a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from serrano_py.core import settings
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.text import printable
from serrano_py.graph import editing, printing
from serrano_py.numpy_api.lengths import typed_operands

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

    @property
    def options(self) -> dict[str, Any]:
        """The operator's settings. One that the graph computes is the symbol for it."""
        _, symbols = settings.data_and_fed(self.operator, self.inputs)
        fed = dict(zip(settings.fed_names(self.operator), symbols, strict=True))
        return settings.settings_of(self.operator) | fed

    def set_input(self, index: int, symbol: Any) -> None:
        """Read another value. Everything downstream is inferred again, or nothing changes."""
        if not -len(self.inputs) <= index < len(self.inputs):
            raise InputError(f"{self.name!r} has {len(self.inputs)} inputs, and no input {index}.")
        inputs: list[Any] = list(self.inputs)
        inputs[index] = symbol
        editing.rewire(self, self.operator, typed_operands(self.graph, self.operator, inputs))

    def set_option(self, key: str, value: Any) -> None:
        """Change a setting, on a copy of the operator. Otherwise it is like `set_input`."""
        options = self.options
        if key not in options:
            raise InputError(f"{self.name!r} has no option {key!r}. Its options are {[*options]}.")
        data, _ = settings.data_and_fed(self.operator, self.inputs)
        op, fed = self.graph.with_fed_settings(
            settings.rebuild(self.operator, options | {key: value})
        )
        editing.rewire(self, op, [*data, *fed])

    def to_dict(self) -> dict[str, Any]:
        """A description that `json.dumps` accepts."""
        return {
            "op": self.operator._operator_kind,
            "name": self.name,
            "data_type": self.outputs[0].dtype.name if self.outputs else None,
            "inputs": [x.name for x in self.inputs],
            "attrs": {key: printing.as_json(value) for key, value in self.options.items()},
        }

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
        return printable(f"<Operation {self.name!r}: {self.operator._operator_kind}({inputs})>")
