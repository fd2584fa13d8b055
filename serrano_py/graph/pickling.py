"""A graph as flat lists. Pickling its linked objects would recurse as deep as the graph is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from serrano_py.core.operator import detached

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

_PLAIN = ("seed", "entropy", "draws", "streams", "strict_axes", "header")


def recording(graph: Graph, symbols: Iterable[Symbol]) -> dict[str, Any]:
    """All of `graph` but its delegates and breakpoints."""
    operators = {id(each.operator): detached(each.operator) for each in graph.operations}
    return {
        "attributes": {name: getattr(graph, name) for name in _PLAIN},
        "sources": [
            (x.name, x.role.value, x.spec, x.array, x.trainable, x.name in graph.inputs)
            for x in symbols
            if x.operation is None
        ],
        "nodes": [
            (each.name, operators[id(each.operator)], _names(each.inputs), _names(each.outputs))
            for each in graph.operations
        ],
        "defaults": list(graph.defaults),
        "outputs": {name: y.name for name, y in graph.outputs.items()},
        "assignments": {target.name: value.name for target, value in graph.assignments.items()},
    }


def restore(kind: type[Graph], record: dict[str, Any]) -> Graph:
    graph = kind()
    vars(graph).update(record["attributes"])
    values: dict[str, Symbol] = {}
    for name, role, spec, array, trainable, is_named in record["sources"]:
        if role == "parameter":
            values[name] = graph.parameter(name, array, trainable)
        elif role == "constant":
            values[name] = graph.constant(array, name)
        elif role == "default":
            values[name] = graph.default(name, spec, array)
        elif is_named:
            values[name] = graph.declare(name, spec)
        else:
            graph.rename(values.setdefault(name, graph.placeholder(spec)), name)
    for name, op, inputs, outputs in record["nodes"]:
        results = graph.add(op, [values[x] for x in inputs], name)
        for y, output in zip(results, outputs, strict=True):
            graph.rename(values.setdefault(output, y), output)
    for name, value in record["outputs"].items():
        graph.output(name, values[value])
    graph.defaults = {name: values[name] for name in record["defaults"]}
    graph.assignments = {values[a]: values[b] for a, b in record["assignments"].items()}
    return graph


def _names(symbols: Iterable[Symbol]) -> list[str]:
    return [symbol.name for symbol in symbols]
