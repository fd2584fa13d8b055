"""Taking dependence and doubt (`graph/poles.py`) across the boundary of a node made of other nodes.

A branch, a loop or a composite is differentiated by a backward pass of its own, and only gradients
go in and come out. So dependence crosses as a gradient. The node is given a *shadow* for some of
its inputs and outputs: one more input or output, whose value nobody reads, and whose gradient is
the dependence of the original, with NaN where that is in doubt. A scan then carries, stacks and
sums it as it does any other gradient, and its rule needs to know nothing of poles. The node with
shadows is only ever differentiated: it joins no graph, and is never run.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

from serrano_py.core import settings
from serrano_py.core.operator import Operator
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.bodies import Body, Build
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.composite import Composite

Item = TypeVar("Item")


class Cargo(enum.Flag):
    """What a shadow carries across the boundary. Each costs work, so it is asked for as needed."""

    NOTHING = 0
    DEPENDENCE = 1
    DOUBT = 2


#: The inputs or the outputs that get shadows, by their index.
Cargoes = Mapping[int, Cargo]


class Layout:
    """Where the shadows stand among a node's inputs, or among its outputs.

    The originals come in groups of the given `sizes`, as a scan's carried, scanned and captured
    values do. Each group is followed by the shadows of its `chosen` members.
    """

    def __init__(self, sizes: Sequence[int], chosen: Cargoes) -> None:
        #: For each position, the index of the original, and whether this is its shadow.
        self._members: list[tuple[int, bool]] = []
        self.sizes: list[int] = []
        start = 0
        for size in sizes:
            group = range(start, start := start + size)
            shadows = [(index, True) for index in group if index in chosen]
            self._members += [*((index, False) for index in group), *shadows]
            self.sizes.append(size + len(shadows))
        self.chosen = {index: chosen[index] for index, is_shadow in self._members if is_shadow}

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
    def with_shadows(self, inputs: Cargoes, outputs: Cargoes) -> Shadowed:
        """The same branch or loop, with shadows for at least these inputs and outputs."""


class BuiltOperator(Composite):
    """The composite whose parts `build` makes."""

    def __init__(self, build: Build) -> None:
        super().__init__()
        self.build = build

    def expand(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        return list(self.build(graph, *inputs))


class EdgeOperator(Operator):
    """A marker at the end of a body, which tells its backward pass which values are shadows.

    It reads the inputs that have shadows, the outputs that need one, and the shadows of those
    inputs. Its results are the shadows of those outputs.
    """

    def __init__(self, of_inputs: Sequence[Cargo], of_outputs: Sequence[Cargo]) -> None:
        super().__init__()
        self.count, self.cargoes = len(of_inputs), (*of_inputs, *of_outputs)

    def infer(self, *values: TensorSpec) -> list[TensorSpec]:
        return list(values[self.count : len(self.cargoes)])


def shadows_in(path: Sequence[Operation]) -> dict[Symbol, tuple[Symbol, Cargo]]:
    """The original and the cargo of each shadow, if `path` is the inside of a node with shadows."""
    if not path or not isinstance(edge := path[-1].operator, EdgeOperator):
        return {}
    shadows = [*path[-1].inputs[len(edge.cargoes) :], *path[-1].outputs]
    return dict(zip(shadows, zip(path[-1].inputs, edge.cargoes, strict=False), strict=True))


def with_shadows(op: Operator, node: Operation, inputs: Cargoes, outputs: Cargoes) -> Shadowed:
    """`op`, which stands for the operator of `node`, with shadows for these of its values."""
    if isinstance(op, HoldsGraphs):
        return op.with_shadows(inputs, outputs)
    # The mode in which a layer's output depends on the most inputs.
    op = op._for_call(training=True)
    assert isinstance(op, Composite)
    reads, gives = Layout([len(node.inputs)], inputs), Layout([len(node.outputs)], outputs)
    build = functools.partial(build_with_shadows, functools.partial(_expand, op), reads, gives)
    return Shadowed(BuiltOperator(build), reads, gives)


def _expand(op: Composite, graph: Graph, *inputs: Symbol) -> list[Symbol]:
    op, data = settings.with_fed_symbols(op, inputs)
    return op.expand(graph, data)


def body_with_shadows(original: Body, inputs: Layout, outputs: Layout) -> Body:
    body = original.copy()
    formals = inputs.join(body.inputs, lambda i: body.graph.placeholder(body.inputs[i].spec))
    results = build_with_shadows(lambda *_: body.outputs, inputs, outputs, body.graph, *formals)
    return Body(body.graph, formals, results)


def build_with_shadows(
    build: Build, inputs: Layout, outputs: Layout, graph: Graph, *values: Symbol
) -> list[Symbol]:
    """What `build` makes of the originals among `values`, and the shadows of that."""
    given, shadows = inputs.split(values)
    results = build(graph, *given)
    originals = [*(given[i] for i in inputs.chosen), *(results[i] for i in outputs.chosen)]
    edge = EdgeOperator([*inputs.chosen.values()], [*outputs.chosen.values()])
    made = graph.add(edge, [*originals, *shadows.values()])
    return outputs.join(results, dict(zip(outputs.chosen, made, strict=True)).__getitem__)
