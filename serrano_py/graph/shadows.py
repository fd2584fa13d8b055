"""Taking dependence (`graph/poles.py`) across the edge of a node that is made of other nodes.

A branch, a loop or a composite is differentiated by a backward pass of its own, and only gradients
go in and come out. So dependence crosses as a gradient. The node is given a *shadow* for some of
its inputs and outputs: one more input or output, whose value nobody reads, and whose gradient is
the dependence of the original. A scan then carries, stacks and sums it as it does any other
gradient, and its rule needs to know nothing of poles. The node with shadows is only ever
differentiated: it joins no graph, and is never run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

from serrano_py.core import settings
from serrano_py.core.dtypes import is_float
from serrano_py.core.operator import Operator
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.bodies import Body, Build
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.composite import Composite

Item = TypeVar("Item")


class Layout:
    """Where the shadows stand among a node's inputs, or among its outputs.

    The originals come in groups of the given `sizes`, as a scan's carried, scanned and captured
    values do. Each group is followed by the shadows of its `chosen` members.
    """

    def __init__(self, sizes: Sequence[int], chosen: Container[int]) -> None:
        #: For each position, the index of the original, and whether this is its shadow.
        self._members: list[tuple[int, bool]] = []
        self.sizes: list[int] = []
        start = 0
        for size in sizes:
            group = range(start, start := start + size)
            shadows = [(index, True) for index in group if index in chosen]
            self._members += [*((index, False) for index in group), *shadows]
            self.sizes.append(size + len(shadows))
        self.chosen = [index for index, is_shadow in self._members if is_shadow]

    def join(self, originals: Sequence[Item], shadow_of: Callable[[int], Item]) -> list[Item]:
        return [shadow_of(i) if is_shadow else originals[i] for i, is_shadow in self._members]

    def split(self, values: Sequence[Item]) -> tuple[list[Item], dict[int, Item]]:
        """The originals, and the shadows by the index of their original."""
        pairs = list(zip(self._members, values, strict=True))
        originals = [value for (_, is_shadow), value in pairs if not is_shadow]
        return originals, {index: value for (index, is_shadow), value in pairs if is_shadow}


class Shadowed(NamedTuple):
    """An operator that has been given shadows, and where they stand."""

    operator: Operator
    inputs: Layout
    outputs: Layout


@runtime_checkable
class HoldsGraphs(Protocol):
    def with_shadows(self, inputs: set[int], outputs: set[int]) -> Shadowed:
        """The same branch or loop, with shadows for at least these inputs and outputs."""


class BuiltOperator(Composite):
    """The composite whose parts `build` makes."""

    def __init__(self, build: Build) -> None:
        super().__init__()
        self.build = build

    def expand(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        return list(self.build(graph, *inputs))


class EdgeOperator(Operator):
    """Tells a backward pass which of its values are shadows, and of what.

    It reads the `count` inputs that have shadows, those shadows, and the outputs that need one.
    Its results are the shadows of those outputs.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def split(self, values: Sequence[Item]) -> tuple[Sequence[Item], ...]:
        return values[: self.count], values[self.count : 2 * self.count], values[2 * self.count :]

    def infer(self, *values: TensorSpec) -> list[TensorSpec]:
        return list(self.split(values)[2])


def with_shadows(
    op: Operator, inputs: Sequence[Symbol], outputs: Sequence[Symbol], steep: set[int]
) -> Shadowed:
    """`op` with a shadow for each of its `steep` inputs, and for each of its floating outputs."""
    floating = {index for index, y in enumerate(outputs) if is_float(y.dtype)}
    if isinstance(op, HoldsGraphs):
        return op.with_shadows(steep, floating)
    op = op._for_call(training=True)  # in which a layer depends on the most
    assert isinstance(op, Composite)
    reads, gives = Layout([len(inputs)], steep), Layout([len(outputs)], floating)
    build = functools.partial(build_with_shadows, functools.partial(_expand, op), reads, gives)
    return Shadowed(BuiltOperator(build), reads, gives)


def _expand(op: Composite, graph: Graph, *inputs: Symbol) -> list[Symbol]:
    op, data = settings.with_fed_symbols(op, inputs)
    return op.expand(graph, data)


def body_with_shadows(original: Body, inputs: Layout, outputs: Layout) -> Body:
    body = original.copy()
    shadows = {index: body.graph.placeholder(body.inputs[index].spec) for index in inputs.chosen}
    results = _with_edge(body.graph, body.inputs, shadows, body.outputs, outputs)
    return Body(body.graph, inputs.join(body.inputs, shadows.__getitem__), results)


def build_with_shadows(
    build: Build, inputs: Layout, outputs: Layout, graph: Graph, *values: Symbol
) -> list[Symbol]:
    originals, shadows = inputs.split(values)
    return _with_edge(graph, originals, shadows, build(graph, *originals), outputs)


def _with_edge(
    graph: Graph,
    inputs: Sequence[Symbol],
    shadows: Mapping[int, Symbol],
    results: Sequence[Symbol],
    layout: Layout,
) -> list[Symbol]:
    """The `results` and their shadows."""
    read = [*(inputs[i] for i in shadows), *shadows.values(), *(results[i] for i in layout.chosen)]
    made = graph.add(EdgeOperator(len(shadows)), read)
    return layout.join(results, dict(zip(layout.chosen, made, strict=True)).__getitem__)
