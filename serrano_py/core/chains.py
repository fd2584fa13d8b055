"""Operators that are the inputs of other operators."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from serrano_py.core import inference
from serrano_py.core.errors import InputError
from serrano_py.core.protocols import ComputableOperator
from serrano_py.core.specs import TensorSpec
from serrano_py.core.tensor import Tensor, as_data

Item = TypeVar("Item")


class OperatorOutput(NamedTuple):
    """One result of an operator, as an input of another. Without an `index`, its only one."""

    operator: ComputableOperator
    position: int | None = None

    def among(self, results: Sequence[Item]) -> Item:
        count, name = len(results), inference.title(self.operator)
        if self.position is None and count != 1:
            raise InputError(f"{name} has {count} outputs: give one of them, as in op.output(0).")
        if not -count <= (self.position or 0) < count:
            raise InputError(f"{name} has {count} outputs, and no output {self.position}.")
        return results[self.position or 0]


def source_of(value: Any) -> OperatorOutput | None:
    """What an input stands for, if it is not a tensor."""
    if isinstance(value, Tensor | np.ndarray):
        return None
    if isinstance(value, OperatorOutput):
        return value
    is_operator = hasattr(value, "_operator_kind") or isinstance(value, ComputableOperator)
    return OperatorOutput(value) if is_operator and not isinstance(value, type) else None


def sources_of(op: ComputableOperator) -> Iterator[tuple[int, OperatorOutput]]:
    """The inputs that are operators: the position of each, and the result that it stands for."""
    for position, value in enumerate(op.input_tensors):
        if (source := source_of(value)) is not None:
            yield position, source


def with_sources(operators: Iterable[ComputableOperator]) -> list[ComputableOperator]:
    """The operators, and after them each that they read, however indirectly, once."""
    found = list(operators)
    seen = set(map(id, found))
    for op in found:  # which grows meanwhile
        for _, source in sources_of(op):
            if id(source.operator) not in seen:
                seen.add(id(source.operator))
                found.append(source.operator)
    return found


def ordered(
    operators: Sequence[ComputableOperator], after: Mapping[int, Iterable[int]]
) -> graphlib.TopologicalSorter[int]:
    """Hands out the operators' indices, each once those that it comes `after` are done."""
    order = graphlib.TopologicalSorter(after)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        cycle = [inference.title(operators[index]) for index in error.args[1]]
        names = " -> ".join(cycle if len(cycle) < 12 else [*cycle[:8], "...", cycle[-1]])
        raise InputError(f"The operators read each other's outputs in a cycle: {names}.") from None
    return order


def input_specs(last: Any) -> tuple[list[TensorSpec], list[Any]]:
    """The specs of an operator's inputs, and the arrays of those that exist already."""
    operators: list[Any] = with_sources([last])
    numbers = {id(op): index for index, op in enumerate(operators)}
    after = {
        i: [numbers[id(s.operator)] for _, s in sources_of(op)] for i, op in enumerate(operators)
    }
    outputs: dict[int, list[TensorSpec]] = {}

    def inputs_of(op: Any) -> tuple[list[TensorSpec], list[Any]]:
        sources = dict(sources_of(op))
        arrays = [None if i in sources else as_data(x) for i, x in enumerate(op.input_tensors)]
        specs = [
            sources[i].among(outputs[id(sources[i].operator)])
            if x is None
            else inference.spec_of(x)
            for i, x in enumerate(arrays)
        ]
        return specs, arrays

    order = ordered(operators, after)
    while (ready := order.get_ready()) != (0,):
        for op in map(operators.__getitem__, ready):
            outputs[id(op)] = _infer(op, *inputs_of(op))
        order.done(*ready)
    return inputs_of(last)


def _infer(op: Any, specs: list[TensorSpec], arrays: list[Any]) -> list[TensorSpec]:
    if hasattr(op, "_operator_kind"):
        return inference.infer(op, specs, arrays)
    shapes = op.output_shape([spec.shape for spec in specs])  # the protocol says nothing of types
    if shapes is None:
        raise InputError(f"{inference.title(op)} does not accept its inputs.")
    return [TensorSpec(shape, specs[0].dtype if specs else "float32") for shape in shapes]
