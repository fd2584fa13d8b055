"""Changing a node that is already in a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from serrano_py.core import inference, settings
from serrano_py.core.assumptions import all_fit
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.traversal import descendants
from serrano_py.graph.values import known_outputs

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.operation import Operation
    from serrano_py.graph.symbol import Symbol


def rewire(operation: Operation, op: Operator, inputs: Sequence[Symbol]) -> None:
    """Give `operation` another operator or other inputs, if all that follows it still fits."""
    affected, graph = descendants(operation), operation.graph
    following = set(affected)
    for x in inputs:
        if x.operation in following:
            raise InputError(f"{operation.name!r} cannot read {x.name!r}, which depends on it.")
    old = operation.operator, operation.inputs
    built_for = {each: _specs_read(each) for each in affected if each.operator._holds_graphs}
    connect(operation, op, inputs)
    try:
        _infer_again(affected)
        for each, specs in built_for.items():
            if _specs_read(each) != specs:
                raise InputError(
                    f"The branches or the body of {each.name!r} were built for {specs},"
                    f" and cannot take {_specs_read(each)}: build that node again."
                )
        for target, value in graph.assignments.items():
            if value.dtype != target.dtype or not all_fit(value.spec.dims, target.spec.dims):
                raise InputError(f"{value!r} could no longer be assigned to {target!r}.")
    except BaseException:
        connect(operation, *old)
        _infer_again(affected)
        raise
    if any(x.operation and x.operation.position > operation.position for x in inputs):
        graph.operations[:] = [
            each for each in graph.operations if each not in following
        ] + affected
        for position, each in enumerate(graph.operations):
            each.position = position


def settle(graph: Graph, constants: Sequence[Symbol]) -> None:
    """Treat the values of `constants` as known from now on, and infer the graph's shapes again."""
    for x in constants:
        assert x.array is not None
        x.known, x.spec = x.array, inference.spec_of(x.array)
    for operation in {reader: None for x in constants for reader in x.readers}:
        data, fed = settings.data_and_fed(operation.operator, operation.inputs)
        values = [x.known for x in fed if x.is_const and x.known is not None]
        if fed and len(values) == len(fed):
            connect(operation, settings.fill(operation.operator, values), data)
    _infer_again(graph.operations)


def _specs_read(operation: Operation) -> list[TensorSpec]:
    return [x.spec for x in operation.inputs]


def connect(operation: Operation, op: Operator, inputs: Sequence[Symbol]) -> None:
    for x in operation.inputs:
        x.readers.pop(operation, None)
    operation.operator, operation.inputs = op, tuple(inputs)
    for x in inputs:
        x.readers[operation] = None


def _infer_again(operations: Sequence[Operation]) -> None:
    for operation in operations:
        op, inputs, outputs = operation.operator, operation.inputs, operation.outputs
        specs = inference.infer(op, [x.spec for x in inputs], [x.known for x in inputs])
        if len(specs) != len(outputs):
            raise InputError(
                f"{operation.name!r} would have {len(specs)} outputs, not {len(outputs)}."
            )
        values = known_outputs(op, inputs, specs)
        for index, (y, spec) in enumerate(zip(outputs, specs, strict=True)):
            y.spec, y.dtype, y.known = spec, spec.dtype, values[index] if values else None
