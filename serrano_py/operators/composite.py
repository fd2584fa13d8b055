"""Operators that are written in terms of other operators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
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
        with self._sketch(inputs) as (_symbols, outputs):
            return [output.spec for output in outputs]

    def forward(self, *inputs: Any, **_: Any) -> list[Array]:
        with self._sketch([inference.spec_of(array) for array in inputs]) as (symbols, outputs):
            return engine().interpret(outputs, dict(zip(symbols, inputs, strict=True)))

    @contextlib.contextmanager
    def _sketch(self, specs: Sequence[TensorSpec]) -> Iterator[tuple[list[Symbol], list[Symbol]]]:
        """Inputs and outputs of the parts, in a graph of their own that is freed afterwards."""
        graph = engine().new_graph()
        symbols = [graph.input(f"x{i}", spec.dims, spec.dtype) for i, spec in enumerate(specs)]
        yield symbols, self.expand(graph, symbols)
        graph.dismantle()


def widen(x: Symbol) -> Symbol:
    """`x` in the type that its arithmetic is done in."""
    return x.astype(widened(x.dtype))
