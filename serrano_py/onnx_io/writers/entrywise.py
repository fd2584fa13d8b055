"""Elementwise operators: ONNX's own where it has the same one, and else the formula spelt out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from serrano_py.core import settings
from serrano_py.core.dtypes import BOOL, INT64, DType, is_float
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.converters.entrywise import ALIKE
from serrano_py.onnx_io.writer import OPSET, Name, Writer, type_code, writes
from serrano_py.operators import arithmetic
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.scalar.expression import FUNCTIONS, Scalar, constant, ordered

_STANDARD: dict[type, str] = {kind: op_type for op_type, kind in ALIKE.items()}
_STANDARD |= {arithmetic.MaxOperator: "Max", arithmetic.MinOperator: "Min"}
_STANDARD |= {arithmetic.PowOperator: "Pow", arithmetic.TrueDivideOperator: "Div"}

_PRIMITIVES = {
    **{name: name.removeprefix("fast_").capitalize() for name in FUNCTIONS - {"expm1", "log1p"}},
    **{
        name: name.capitalize()
        for name in ("abs", "floor", "ceil", "round", "add", "less", "equal")
    },
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
}


@writes(ElementwiseOperator)
def _elementwise(w: Writer, op: ElementwiseOperator, *inputs: Symbol) -> Any:
    dtypes = [x.dtype for x in inputs]
    roots = op._expressions(dtypes)
    op_type = _STANDARD.get(type(op))
    if op_type and _takes(op_type, dtypes, roots[0].dtype):
        given = settings.settings_of(op).items()
        attributes: dict[str, Any] = {k: v if isinstance(v, str) else float(v) for k, v in given}
        return w.node(op_type, *inputs, **attributes)
    if type(op) is arithmetic.CastOperator:
        return w.node("Cast", *inputs, to=type_code(op.to))
    values: dict[Scalar, Name] = {}
    for part in ordered(roots):
        args = [values[arg] for arg in part.args]
        values[part] = (
            w.name(inputs[part.detail]) if part.primitive == "argument" else _part(w, part, args)
        )
    results = [values[root] for root in roots]
    read = {part.detail for part in values if part.primitive == "argument"}
    for index, x in enumerate(inputs):
        if index not in read:  # it still has its say in the shape
            results = [w.node("Expand", y, w.node("Shape", x)) for y in results]
    return results


def _takes(op_type: str, dtypes: Sequence[DType], result: DType) -> bool:
    """Whether ONNX's operator is defined from these types to that one, with no promotion."""
    schema = onnx.defs.get_schema(op_type, OPSET)
    formals = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(dtypes))]
    bound: dict[str, DType] = {}
    return len(set(dtypes[op_type == "Where" :])) == 1 and all(
        bound.setdefault(formal.type_str, dtype) == dtype
        and f"tensor({onnx.TensorProto.DataType.Name(type_code(dtype)).lower()})" in formal.types
        and not (op_type == "Where" and result == BOOL)  # ONNX Runtime lacks it
        for formal, dtype in zip([*formals, schema.outputs[0]], [*dtypes, result], strict=True)
    )


def _part(w: Writer, part: Scalar, args: list[Name]) -> Any:
    def number(value: float) -> Any:
        return np.array(value, part.dtype)

    name, is_bool = part.primitive, part.dtype == BOOL
    if name in ("less", "less_equal") and part.args[0].dtype == BOOL:
        args = [w.cast(arg, INT64) for arg in args]
    if name == "divide" and is_float(part.dtype) and part.args[0] is constant(1, part.dtype):
        # ONNX Runtime's rewrite of x * (1 / y) can lose x, and then it refuses the whole file.
        return w.node("Reciprocal", args[1])
    if name in _PRIMITIVES:
        return w.node(_PRIMITIVES[name], *args)
    match name, args:
        case "constant", []:
            return w.name(part.detail)
        case "guided", [value, *_]:
            return value
        case "cast", [x]:
            return w.cast(x, part.dtype)
        case "negative", [x]:
            return w.node("Neg", x) if is_float(part.dtype) else w.node("Sub", number(0), x)
        case "where", [condition, a, b] if is_bool:
            otherwise = w.node("And", w.node("Not", condition), b)
            return w.node("Or", w.node("And", condition, a), otherwise)
        case "where", _:
            return w.node("Where", *args)
        case "and" | "or" | "xor", _:
            return w.node(("" if is_bool else "Bitwise") + name.capitalize(), *args)
        case "shift_left" | "shift_right", _:
            return w.node("BitShift", *args, direction=name.removeprefix("shift_").upper())
        case "remainder", _:
            return w.node("Mod", *args, fmod=1)
        case "trunc", [x]:
            return w.node(
                "Where", w.node("Less", x, number(0)), w.node("Ceil", x), w.node("Floor", x)
            )
        case "checked_index", [index, length]:
            return w.node(
                "Where", w.node("Less", index, number(0)), w.node("Add", index, length), index
            )
        case "expm1", [x]:  # tanh(x / 2) (e ** x + 1), which does not cancel near 0
            half = w.node("Tanh", w.node("Mul", x, number(0.5)))
            return w.node("Mul", half, w.node("Add", w.node("Exp", x), number(1)))
        case "log1p", [x]:  # the logarithm of the rounded sum, scaled by what the rounding did
            total = w.node("Add", x, number(1))
            scaled = w.node(
                "Mul", w.node("Log", total), w.node("Div", x, w.node("Sub", total, number(1)))
            )
            is_own = w.node(
                "Or", w.node("Equal", total, number(1)), w.node("Equal", x, number(math.inf))
            )
            return w.node("Where", is_own, x, scaled)
    raise AssertionError(f"The primitive {name} is made only by the compiler.")
