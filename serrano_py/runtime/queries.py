"""What a call asks of a model, and the program that answers it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from serrano_py.compiler.backend import Backend
from serrano_py.compiler.program import Program
from serrano_py.compiler.section import Settings, whole
from serrano_py.core.containers import unboxed
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.graph.autodiff import as_upstream, weighted_gradients
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.operators.creation import ones_like
from serrano_py.operators.layers import RunningStatisticOperator


class Query(NamedTuple):
    """Each different one gets a program of its own, so the executor has no flags."""

    optimize: bool = True
    fast_math: bool = False
    training: bool = False
    #: None for the graph's own outputs, with its assignments.
    outputs: tuple[str, ...] | None = None
    #: Those of the graph's defaults that the call feeds.
    fed: frozenset[str] = frozenset()
    #: What to differentiate: names, and whether each comes with an upstream gradient.
    of: tuple[tuple[str, bool], ...] = ()
    wrt: tuple[str, ...] | None = None


class Answer(NamedTuple):
    """A program, and what its symbols mean to the caller."""

    program: Program
    inputs: dict[str, Symbol]
    needed: list[str]
    upstream: dict[str, Symbol]
    outputs: dict[str, Symbol]
    gradients: dict[str, Symbol]
    assignments: dict[str, Symbol]
    #: Whether a run uses up one of the model's draws. Evaluating between steps does not.
    draws: bool

    def results(self, values: Mapping[Symbol, Any]) -> list[dict[str, Any]]:
        """The outputs, the gradients and the assignments, no two of which share memory."""
        seen: set[Symbol] = set()
        groups: list[dict[str, Any]] = [{}, {}, {}]
        for group, symbols in zip(groups, (self.outputs, self.gradients, self.assignments)):  # noqa: B905
            for name in symbols:
                array = values[symbol := symbols[name]]
                group[name] = unboxed(array.copy() if symbol in seen else array)
                seen.add(symbol)
        return groups


def answer(graph: Graph, query: Query, backend: Backend) -> Answer:
    graph = graph.feeding(query.fed) if query.of or query.fed else graph
    inputs = dict(graph.inputs)
    training = query.training
    assigned = {
        x.name: value for x, value in graph.assignments.items() if not _is_idle(value, training)
    }
    if query.outputs is None:
        outputs = dict(graph.outputs)
        assignments = assigned
    else:
        outputs, assignments = {name: _value(graph, name) for name in query.outputs}, {}
    outputs |= {name: _value(graph, name) for name, _ in query.of}
    upstream, gradients = _differentiate(graph, query) if query.of else ({}, {})
    trained = graph.parameters if any(name in graph.parameters for name in gradients) else ()
    volatile = frozenset([*trained, *assigned])
    section = whole([*outputs.values(), *gradients.values(), *assignments.values()])
    program = Program(
        section, Settings(query.optimize, query.fast_math, training, volatile), backend
    )
    needed = [name for name, x in inputs.items() if query.outputs is None or x in section.inputs]
    draws = any(
        each.operator._is_random and not _is_off(each.operator, training)
        for each in section.operations
    )
    return Answer(program, inputs, needed, upstream, outputs, gradients, assignments, draws)


def inputs_for(graph: Graph, outputs: Sequence[str]) -> frozenset[str]:
    read = set(whole([_value(graph, name) for name in outputs]).inputs)
    return frozenset(name for name, x in graph.inputs.items() if x in read).union(graph.defaults)


def _is_off(op: Operator, training: bool) -> bool:
    return getattr(op._for_call(training), "training", None) is False


def _is_idle(value: Symbol, training: bool) -> bool:
    """Whether assigning `value` only keeps a running statistic as it is."""
    while value.operation and isinstance(op := value.operation.operator, RunningStatisticOperator):
        if not _is_off(op, training):
            return False
        value = value.operation.inputs[1]
        if value.role is Role.PARAMETER:
            return True
    return False


def _value(graph: Graph, name: str) -> Symbol:
    if name not in graph:
        raise InputError(f"The model has no value {name!r}. Its outputs are {list(graph.outputs)}.")
    return graph[name]


def _differentiate(graph: Graph, query: Query) -> tuple[dict[str, Symbol], dict[str, Symbol]]:
    names: Sequence[str] | None = query.wrt
    if names is None:
        names = [name for name, w in graph.parameters.items() if w.trainable and is_float(w.dtype)]
    wrt = [_value(graph, name) for name in names]
    start, upstream, seeds = len(graph.operations), {}, []
    for name, given in query.of:
        y = graph[name]
        if not is_float(y.dtype):
            raise InputError(f"Cannot differentiate {name!r}, which is {y.dtype}.")
        if given:
            shape = [dim if isinstance(dim, int) else None for dim in y.spec.dims]
            upstream[name] = graph.input(graph.fresh_name(f"{name}.grad"), shape, y.dtype)
        seeds.append((y, as_upstream(upstream[name], y) if given else ones_like(y)))
    gradients = dict(zip(names, weighted_gradients(seeds, wrt), strict=True))
    for operation in graph.operations[start:]:
        operation.is_backward = True
    return upstream, gradients
