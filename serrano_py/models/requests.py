"""What a call asks of a model, and the program that answers it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from serrano_py.backends.devices import DeviceIndex, backend_for
from serrano_py.compiler.variants import PlanVariants
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.modes import Precision
from serrano_py.core.operator import Operator
from serrano_py.graph.autodiff import as_upstream, weighted_gradients
from serrano_py.graph.control import all_operations
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.models.unpadding import Unpadding
from serrano_py.operators.creation import ones_like
from serrano_py.operators.layers import RunningStatisticOperator
from serrano_py.operators.random import RandomOperator
from serrano_py.plan.segment import CompileOptions, Rounding, whole


class Request(NamedTuple):
    """All that decides a call's program. It is the key of the model's cache of programs."""

    device: DeviceIndex = None
    optimize: bool = True
    fast_math: bool = False
    precision: Precision = "float32"
    training: bool = False
    #: None for the graph's own outputs, with its assignments.
    outputs: tuple[str, ...] | None = None
    #: Those of the graph's defaults that the call feeds.
    fed: frozenset[str] = frozenset()
    #: What to differentiate: names, and whether each comes with an upstream gradient.
    of: tuple[tuple[str, bool], ...] = ()
    wrt: tuple[str, ...] | None = None
    #: The inputs that come from a state, each with the output that goes back to it.
    carry: tuple[tuple[str, str], ...] = ()
    #: Whether to cut sequences among the outputs, of shape (batch, length, width), to their ends.
    last_position: bool = False


class Program(NamedTuple):
    """Plans, with the names that a caller knows their inputs and outputs by."""

    plans: PlanVariants
    inputs: dict[str, Symbol]
    needed: list[str]
    upstream: dict[str, Symbol]
    #: The names of the plans' outputs, in order: these three, one after another.
    outputs: list[str]
    gradients: list[str]
    assignments: list[str]
    #: Whether a run advances the model's random counter. One with dropout off does not.
    draws: bool
    #: Whether any two axes of the needed inputs have one name.
    shares_axes: bool
    #: How to run the plans for one row at a time, if the model unpads.
    unpadding: Unpadding | None


def program_for(graph: Graph, request: Request, unpad: str | None = None) -> Program:
    if unpad is not None:
        _check_unpadded(graph, request)
    graph = (
        graph.feeding(request.fed) if request.of or request.fed or request.last_position else graph
    )
    inputs, training = dict(graph.inputs), request.training
    assigned = assignments_of(graph, training)
    if request.outputs is None:
        outputs, assignments = dict(graph.outputs), assigned
    else:
        outputs, assignments = {name: value_named(graph, name) for name in request.outputs}, {}
    if request.last_position:
        outputs = {name: y[:, -1:] if y.ndim == 3 else y for name, y in outputs.items()}
    outputs |= {name: value_named(graph, name) for name, _ in request.of}
    outputs |= {name: graph.outputs[name] for _, name in request.carry}
    carried = {inputs[name]: outputs[output] for name, output in request.carry}
    upstream, gradients = _differentiate(graph, request) if request.of else ({}, {})

    segment = whole([*outputs.values(), *gradients.values(), *assignments.values()])
    trains = any(name in graph.parameters for name in gradients)
    trained = [n for n, w in graph.parameters.items() if trains and (w.trainable or n in gradients)]
    volatile = frozenset([*trained, *assigned])
    options = CompileOptions(
        request.optimize,
        request.fast_math,
        training,
        volatile,
        gradients,
        carried,
        Rounding(request.precision),
    )
    needed = [
        name
        for name, x in inputs.items()
        if request.outputs is None or x in segment.inputs or name == unpad
    ]
    axes = [dim for name in needed for dim in inputs[name].spec.dims if not isinstance(dim, int)]
    if unpad is not None and _draws_in(segment.operations):  # each row would get the same numbers
        raise _cannot_unpad("random draws")
    return Program(
        PlanVariants(segment, options, backend_for(request.device)),
        inputs,
        needed,
        upstream,
        list(outputs),
        list(gradients),
        list(assignments),
        any(
            each.operator._is_random and not _is_off(each.operator, training)
            for each in segment.operations
        ),
        len(set(axes)) < len(axes),
        None if unpad is None else Unpadding(graph, unpad, outputs),
    )


def _check_unpadded(graph: Graph, request: Request) -> None:
    """Refuse what cannot be done row by row on the CPU."""
    asked = {
        "gradients": request.of,
        "training": request.training,
        "a state": request.carry,
        "a GPU": request.device is not None,
        "feeds for its defaults": request.fed,
        "assignments": request.outputs is None and assignments_of(graph, training=False),
    }
    for what, is_asked in asked.items():
        if is_asked:
            raise _cannot_unpad(what)


def _cannot_unpad(what: str) -> ModelError:
    return ModelError(f"A model with unpad cannot be used with {what}: load it without.")


def assignments_of(graph: Graph, training: bool) -> dict[str, Symbol]:
    """By the names of the parameters, the assignments that change anything in such a call."""
    return {x.name: y for x, y in graph.assignments.items() if not _is_idle(y, training)}


def inputs_for(graph: Graph, outputs: Sequence[str]) -> frozenset[str]:
    read = set(whole([value_named(graph, name) for name in outputs]).inputs)
    return frozenset(name for name, x in graph.inputs.items() if x in read).union(graph.defaults)


def depends_on_order(graph: Graph, outputs: Sequence[str] | None) -> bool:
    """Whether runs that do not train could tell which came first: they assign, or draw by seed."""
    if outputs is None and assignments_of(graph, training=False):
        return True
    return any(
        (graph.seed is not None or op.seed is not None) and not op.has_traced_seed
        for op in _draws_in(graph.operations)
    )


def _draws_in(operations: Iterable[Operation]) -> list[RandomOperator]:
    """The operators that draw in a call that does not train, in loops and branches too."""
    operators = (each.operator for each in all_operations(operations))
    return [op for op in operators if isinstance(op, RandomOperator) and not _is_off(op, False)]


def keep_only(graph: Graph, outputs: Sequence[str]) -> None:
    """Make these values all that `graph` gives, and what they read all that it takes."""
    if not outputs:
        raise InputError(f"Name at least one value to keep. The outputs are {list(graph.outputs)}.")
    graph.outputs, graph.assignments = {name: value_named(graph, name) for name in outputs}, {}
    roots = list(graph.outputs.values())
    read = {*roots, *(x for operation in ancestors(roots) for x in operation.inputs)}
    graph.inputs, graph.parameters, graph.defaults = (
        {name: x for name, x in named.items() if x in read}
        for named in (graph.inputs, graph.parameters, graph.defaults)
    )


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


def value_named(graph: Graph, name: str) -> Symbol:
    if name not in graph:
        raise InputError(f"The model has no value {name!r}. Its outputs are {list(graph.outputs)}.")
    return graph[name]


def _differentiate(graph: Graph, request: Request) -> tuple[dict[str, Symbol], dict[str, Symbol]]:
    names: Sequence[str] | None = request.wrt
    if names is None:
        names = [name for name, w in graph.parameters.items() if w.trainable and is_float(w.dtype)]
    wrt = [value_named(graph, name) for name in names]
    start, upstream, seeds = len(graph.operations), {}, []
    for name, given in request.of:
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
