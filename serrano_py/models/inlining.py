"""A model that is called in a traced function becomes a part of that function's graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from serrano_py.core.assumptions import all_fit
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError
from serrano_py.core.inference import blaming
from serrano_py.executor.feeds import as_dictionary, check_names, fitted
from serrano_py.executor.parameters import ParameterSet
from serrano_py.graph.bodies import Body
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.models.calls import names_in
from serrano_py.models.requests import assignments_of, value_named
from serrano_py.models.runner import Runner
from serrano_py.numpy_api.operands import lift, require
from serrano_py.operators.random import RandomOperator
from serrano_py.tracing.handles import owning, read
from serrano_py.tracing.tracer import Tracer
from serrano_py.tracing.values import all_in, is_symbolic


class Borrowed(NamedTuple):
    """The parameters of an inlined model: the set that was read, and its symbols in the trace."""

    parameters: ParameterSet
    symbols: dict[str, Symbol]


def inlined(
    runner: Runner, tracer: Tracer, feeds: Any, outputs: Iterable[str] | None
) -> dict[str, Any]:
    """What `Model.run` gives, as handles."""
    names = None if outputs is None else names_in(outputs)
    if runner.options.unpad is not None:
        raise InputError("A model that unpads cannot be inlined in a function: load it without.")
    if runner.options.precision != "float32":
        raise InputError(
            "A model with a precision cannot be inlined in a function: load it without."
        )
    if names is None and assignments_of(runner.graph, training=False):
        raise InputError(
            "A model that assigns to its parameters cannot do so in a traced function: name the"
            " outputs that you need, and it assigns nothing."
        )
    values = read(as_dictionary(feeds, runner.graph.inputs, runner.inputs_for(names)))
    source = runner.graph.feeding(runner.graph.defaults.keys() & values.keys())
    needed = [name for name in source.inputs if name in runner.inputs_for(names)]
    check_names(values, source.inputs, needed)
    results = source.outputs if names is None else {n: value_named(source, n) for n in names}
    if any(y.dtype == object for y in results.values()):
        raise InputError("A sequence or an optional cannot come out of a model in a function.")
    with tracer.recording():
        given = {source.inputs[n]: _fed(tracer, values[n], source.inputs[n]) for n in needed}
        for name, symbol in _borrowed(runner, tracer).symbols.items():
            if name in source.parameters:
                given[source.parameters[name]] = symbol
        _draw_anew(source, tracer.graph)
        tracer.graph.strict_axes &= source.strict_axes
        symbols = Body(source, [*given], [*results.values()]).inline(
            tracer.graph, [*given.values()]
        )
    return {name: owning(tracer, y, True, True) for name, y in zip(results, symbols, strict=True)}


def _borrowed(runner: Runner, tracer: Tracer) -> Borrowed:
    if runner not in tracer.models:
        graph, parameters = tracer.graph, runner.parameters
        symbols = {
            name: graph.stored_parameter(
                graph.unused_name(name), x.spec, parameters.weights[name], x.trainable
            )
            for name, x in runner.graph.parameters.items()
        }
        tracer.models[runner] = Borrowed(parameters, symbols)
    borrowed: Borrowed = tracer.models[runner]
    return borrowed


def _fed(tracer: Tracer, value: Any, formal: Symbol) -> Symbol:
    """`value` under the rules for a feed."""
    if not any(map(is_symbolic, all_in(value))):
        return tracer.constants.symbol_for(fitted(value, formal, "Input"))
    with blaming(f"Input {formal.name!r}"):
        x, dims = lift(tracer.graph, tracer.as_operands(value)), formal.spec.dims
        fixed = {axis: n for axis, n in enumerate(dims) if isinstance(n, int)}
        if x.ndim != len(dims) or not all_fit([x.spec.dims[i] for i in fixed], [*fixed.values()]):
            raise InputError(f"the shape must be {formal.shape}, not {x.shape}.")
        if is_float(x.dtype) and not is_float(formal.dtype):
            raise InputError(f"the dtype must be {formal.dtype}, and {x.dtype} would be truncated.")
    problem, result = f"Input {formal.name!r} must be {formal.spec}.", x.astype(formal.dtype)
    if not is_float(x.dtype) and x.dtype != formal.dtype:
        result = require(result, (result == x) & (result.astype(x.dtype) == x), problem)
    for axis, length in fixed.items():
        result = require(result, x.lengths[axis] == length, problem)
    shape = [fixed.get(axis, length) for axis, length in enumerate(x.lengths)]
    return result if all(x.spec.dims[i] == n for i, n in fixed.items()) else result.reshape(shape)


def _draw_anew(copy: Graph, target: Graph) -> None:
    """Give a model's random nodes other streams, or two calls of it would draw alike."""
    for operation in copy.operations:
        if isinstance(op := operation.operator, RandomOperator) and op.stream is not None:
            operation.operator = target.on_new_stream(op)


def is_behind(borrowed: Mapping[Runner, Borrowed]) -> bool:
    """Whether an inlined model has been updated since its parameters were read."""
    return any(model.parameters is not x.parameters for model, x in borrowed.items())


def catch_up(runner: Runner, borrowed: Mapping[Runner, Borrowed]) -> dict[Runner, Borrowed]:
    """Give a trace's `runner` the parameters that its inlined models have now."""
    latest = {model: Borrowed(model.parameters, old.symbols) for model, old in borrowed.items()}
    runner.commit(
        {
            symbol.name: weight.array
            for model, (parameters, symbols) in latest.items()
            for name, symbol in symbols.items()
            if (weight := parameters.weights[name]) is not borrowed[model].parameters.weights[name]
        }
    )
    return latest
