"""Constant folding while a graph is built: small constants, and arithmetic on shapes.

A folded value is stored in `Symbol.known`, where shape inference reads it. The node stays.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from serrano_py.core import inference, settings
from serrano_py.core.dtypes import Array, is_string
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, follows_call
from serrano_py.core.sizes import Size
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.traversal import ancestors
from serrano_py.operators.creation import Measure, SizesOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

#: Shapes and settings are this small. Larger constants are folded once per model, not per plan.
SMALL = 256


def is_pure(op: Operator) -> bool:
    """Whether calls of `op` may be folded, merged and dropped."""
    return settings.is_builtin(op) and not op._has_effects


def is_determined(op: Operator) -> bool:
    """Whether the inputs alone decide the outputs."""
    return is_pure(op) and not op._is_random and not follows_call(op)


def is_small(spec: TensorSpec) -> bool:
    return (
        spec.dtype != object
        and not is_string(spec.dtype)
        and all(isinstance(dim, int) for dim in spec.dims)
        and spec.size <= SMALL  # type: ignore[operator]
    )


def known_outputs(
    op: Operator, inputs: Sequence[Symbol], specs: Sequence[TensorSpec]
) -> list[Array] | None:
    """The outputs of a node, if they are known. Those that hold sizes are arrays of objects."""
    values = [x.known for x in inputs if x.known is not None and x.known.size <= SMALL]
    if len(values) < len(inputs) and not isinstance(op, Measure):
        return None
    if not is_determined(op) or not all(map(is_small, specs)):
        return None
    try:
        results = _evaluate(op, inputs, values)
    except InputError:
        return None  # a bad index or a zero divisor is the run's error, if the run gets here
    if results is None or (op.output_type is not None and op.output_type.kind != "i"):
        return None
    return [
        result if _holds_sizes(result) else result.astype(spec.dtype, copy=False)
        for result, spec in zip(results, specs, strict=True)
    ]


def _evaluate(op: Operator, inputs: Sequence[Symbol], values: list[Array]) -> list[Array] | None:
    if isinstance(op, Measure | SizesOperator):
        return op._infer_values([x.spec for x in inputs], [])
    if not any(map(_holds_sizes, values)):
        return None if settings.holds_sizes(op) else inference.forward(op, values)
    data, fed = settings.data_and_fed(op, inputs)
    if fed:
        op = settings.fill(op, values[len(data) :])
    if settings.holds_sizes(op) or any(_holds_sizes(values[i]) for i in op._index_inputs):
        return None
    return op._infer_values([x.spec for x in data], [x.known for x in data])


def _holds_sizes(array: Array) -> bool:
    return array.dtype == object and any(isinstance(item, Size) for item in array.flat)


def interpret(outputs: Sequence[Symbol], feeds: Mapping[Symbol, Array]) -> list[Array]:
    """Evaluate `outputs` with the operators' NumPy forms, one node after another."""
    values = dict(feeds)

    def value(symbol: Symbol) -> Array:
        found = values.get(symbol, symbol.array)
        if found is None:
            raise InputError(f"The input {symbol.name!r} was not fed.")
        return found

    for operation in ancestors(outputs, feeds):
        results = inference.forward(operation.operator, [value(x) for x in operation.inputs])
        values.update(zip(operation.outputs, results, strict=True))
    return [value(symbol) for symbol in outputs]
