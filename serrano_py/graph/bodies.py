"""Subgraphs inside a node: the branches of a conditional, and the body of a loop.

A user's function builds a body in the outer graph, where it can read any symbol in scope. `carve`
then moves the new nodes into a graph of their own, and makes each outer value that they read an
explicit input. That is closure conversion, and those inputs are the *captured* values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from serrano_py.core.operator import Operator
from serrano_py.core.settings import is_builtin
from serrano_py.core.sizes import Atom, Size, atoms_of
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.editing import connect
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import is_determined
from serrano_py.operators.creation import Measure
from serrano_py.operators.random import RandomOperator

#: `build(graph, *inputs)` adds nodes to the graph and returns their results.
Build = Callable[..., Sequence[Symbol]]


class Body:
    """A function of symbols, as a graph of its own. Nothing changes it once it is made."""

    def __init__(self, graph: Graph, inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> None:
        self.graph, self.inputs, self.outputs = graph, tuple(inputs), tuple(outputs)
        self.operations = ancestors(outputs, set(inputs))

    @staticmethod
    def of(function: Callable[..., Sequence[Symbol]], like: Sequence[Symbol]) -> Body:
        """Trace `function` in a new graph, on placeholders with the specs of `like`."""
        graph = Graph()
        graph.strict_axes = all(x.graph.strict_axes for x in like)
        inputs = [graph.placeholder(x.spec) for x in like]
        for own, x in zip(inputs, like, strict=True):
            own.known = x.known
        return Body(graph, inputs, function(graph, *inputs))

    @staticmethod
    def between(inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> Body:
        """A copy of what leads to `outputs` from `inputs`, which may be any values of a graph."""
        part = Body(inputs[0].graph, inputs, outputs)
        return Body.of(lambda graph, *own: part.inline(graph, own), inputs)

    def inline(self, graph: Graph, arguments: Sequence[Symbol]) -> list[Symbol]:
        """Add the body's nodes to `graph`."""
        values = dict(zip(self.inputs, arguments, strict=True))

        def value(symbol: Symbol) -> Symbol:
            if symbol not in values:
                values[symbol] = graph.constant(symbol.array)
            return values[symbol]

        for operation in self.operations:
            results = graph.replay(operation, [value(x) for x in operation.inputs])
            values.update(zip(operation.outputs, results, strict=True))
        return [value(y) for y in self.outputs]

    def applied(self, graph: Graph, *arguments: Symbol) -> list[Symbol]:
        """`inline`, in the form of a `Build`."""
        return self.inline(graph, arguments)

    def answers(self) -> list[Symbol]:
        """The values that might differ if the body ran again: results of users' code, and draws.

        A gradient must use the saved values of these, and never recompute them. Our own random
        draws would repeat, but those of another runtime that runs the saved gradient would not.
        """
        asked = (each for each in self.operations if _may_not_repeat(each.operator))
        return [y for each in asked for y in each.outputs if y.dtype != object]

    def giving(self, more: Sequence[Symbol]) -> Body:
        """The same body with `more` outputs."""
        return Body(self.graph, self.inputs, [*self.outputs, *more])

    def only(self, indices: Sequence[int]) -> Body:
        """The part of the body that computes the outputs at these `indices`."""
        return Body(self.graph, self.inputs, [self.outputs[index] for index in indices])

    def copy(self) -> Body:
        return _by_names(self.graph.copy(), *self._names())

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_names, (self.graph, *self._names())

    def __repr__(self) -> str:
        return f"<body of {len(self.operations)} operations>"

    def _names(self) -> tuple[list[str], list[str]]:
        return [x.name for x in self.inputs], [y.name for y in self.outputs]


def _may_not_repeat(op: Operator) -> bool:
    inner = (each.operator for body in getattr(op, "bodies", ()) for each in body.operations)
    return not is_builtin(op) or isinstance(op, RandomOperator) or any(map(_may_not_repeat, inner))


def _atoms(values: Sequence[Symbol]) -> set[Atom]:
    """The open lengths in the shapes of these values, and in those of them that are known."""
    dims = [dim for x in values for dim in x.spec.dims]
    known = (x.known for x in values if x.known is not None and x.known.dtype == object)
    dims += [n for array in known for n in array.flat]
    return {atom for dim in dims if isinstance(dim, Size) for atom in atoms_of(dim)}


def _by_names(graph: Graph, inputs: list[str], outputs: list[str]) -> Body:
    return Body(graph, [graph[name] for name in inputs], [graph[name] for name in outputs])


Builder = Callable[..., Sequence[Any]]


def carve(
    graph: Graph,
    builders: Sequence[Builder],
    formals: Sequence[TensorSpec] = (),
    initial: Sequence[Symbol] | None = None,
) -> tuple[list[Body], list[Symbol]]:
    """Call each builder, and move the nodes that it adds to `graph` into a body.

    A body's inputs are the `formals`, which its builder is called with, and then the values of
    `graph` that any of the builders has read. Those are returned too.

    A loop that runs at least once passes the `initial` values of its carry, which is the first of
    the formals. Its loop-invariant nodes whose shapes depend on data then stay in `graph`.
    """
    parts = [_Part(graph, builder, formals, initial) for builder in builders]
    captured = list({x: None for part in parts for x in part.outside()})
    return [part.body(captured) for part in parts], captured


class _Part:
    """The nodes that one builder has added, moved into a new graph but not yet closed over."""

    def __init__(
        self,
        graph: Graph,
        builder: Builder,
        formals: Sequence[TensorSpec],
        initial: Sequence[Symbol] | None,
    ) -> None:
        start = len(graph.operations)
        self.formals = [graph.placeholder(spec) for spec in formals]
        graph.open_bodies += 1
        try:
            self.results = [graph.lift(y) for y in builder(*self.formals)]
            if initial is not None:
                start = self._hoist_lengths(graph, start, initial)
        finally:
            graph.open_bodies -= 1
            self._move(graph, start)

    def _hoist_lengths(self, graph: Graph, start: int, initial: Sequence[Symbol]) -> int:
        """Move the loop-invariant nodes whose shapes depend on data ahead of the body's others.

        Python would have to interpret a loop that holds `x[mask]` or a `bincount`. Ahead of the
        loop, such a length is one more open axis. Returns the position where the body now starts.
        """
        own, varying, sized = graph.operations[start:], set(self.formals), list[Symbol]()
        first = dict(zip(self.formals, initial, strict=False))  # a carry keeps its shape
        for each in own:
            op = each.operator
            is_watched = each.breakpoint or op.computation_delegate is not None
            read = () if isinstance(op, Measure) and each.inputs[0] in first else each.inputs
            if is_watched or not is_determined(op) or not varying.isdisjoint(read):
                varying.update(each.outputs)
            elif not _atoms(each.outputs) <= _atoms(each.inputs):
                sized += each.outputs
        needed = set(ancestors(self.results, since=start))
        sized = [y for y in sized if y.operation in needed]
        hoisted = dict.fromkeys(ancestors(sized, since=start))
        for each in hoisted:
            connect(each, each.operator, [first.get(x, x) for x in each.inputs])
        graph.operations[start:] = [*hoisted, *(each for each in own if each not in hoisted)]
        for position, each in enumerate(graph.operations[start:], start):
            each.position = position
        return start + len(hoisted)

    def _move(self, graph: Graph, start: int) -> None:
        self.graph = Graph()
        self.graph.strict_axes = graph.strict_axes
        self.graph.operations, graph.operations[start:] = graph.operations[start:], []
        for symbol in self.formals:
            self.graph.take(symbol)
        for position, operation in enumerate(self.graph.operations):
            operation.graph, operation.position = self.graph, position
            for symbol in operation.outputs:
                self.graph.take(symbol)
            for x in operation.inputs:
                if x.graph is graph:
                    x.readers.pop(operation, None)

    def _read(self) -> Iterator[Symbol]:
        operations: list[Operation] = self.graph.operations
        symbols = [*(x for operation in operations for x in operation.inputs), *self.results]
        return (x for x in symbols if x.graph is not self.graph)

    def outside(self) -> list[Symbol]:
        return [x for x in self._read() if x.role is not Role.CONSTANT]

    def body(self, captured: Sequence[Symbol]) -> Body:
        own = {x: self.graph.placeholder(x.spec) for x in captured}
        for x in list(self._read()):
            if x not in own:
                own[x] = self.graph.constant(x.array)
        for x in captured:
            own[x].known = x.known
        for operation in self.graph.operations:
            operation.inputs = tuple(own.get(x, x) for x in operation.inputs)
            for x in operation.inputs:
                x.readers[operation] = None
        inputs = [*self.formals, *(own[x] for x in captured)]
        return Body(self.graph, inputs, [own.get(y, y) for y in self.results])
