"""Operators that are written in terms of other operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from serrano_py.core import inference
from serrano_py.core.dtypes import Array, widened
from serrano_py.core.engine import engine
from serrano_py.core.operator import Operator
from serrano_py.core.specs import TensorSpec

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol


class Composite(Operator):
    """An operator defined by `compose`. The compiler replaces it with the nodes that this adds.

    Its inference, NumPy form and gradient follow from those of its parts. It may still define
    `infer`, for better messages, and `gradient`, for a cheaper or more stable one.
    """

    def compose(self, *inputs: Any, **_: Any) -> list[Symbol]:
        """The outputs, built from the input symbols."""
        raise NotImplementedError

    def expand(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        """`compose` in `graph`. An operator without inputs overrides this instead."""
        inference.check_count(self.compose, len(inputs))
        return self.compose(*inputs)

    def infer(self, *inputs: Any, **_: Any) -> list[TensorSpec]:
        outputs = self._sketch(inputs)[1]
        specs = [output.spec for output in outputs]
        if outputs:
            outputs[0].graph.dismantle()
        return specs

    def forward(self, *inputs: Any, **_: Any) -> list[Array]:
        symbols, outputs = self._sketch([inference.spec_of(array) for array in inputs])
        return engine().interpret(outputs, dict(zip(symbols, inputs, strict=True)))

    def _sketch(self, specs: Sequence[TensorSpec]) -> tuple[list[Symbol], list[Symbol]]:
        graph = engine().new_graph()
        symbols = [graph.input(f"x{i}", spec.dims, spec.dtype) for i, spec in enumerate(specs)]
        return symbols, self.expand(graph, symbols)


def widen(x: Symbol) -> Symbol:
    """`x` in the type that its arithmetic is done in."""
    return x.astype(widened(x.dtype))
