"""Operators that work element by element. What ONNX lacks is saved as its formula, spelt out."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from serrano_py.core.dtypes import BOOL, FLOAT64, INT64, UINT64, DType, is_float, is_string
from serrano_py.core.operator import Operator
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import written_alike
from serrano_py.onnx_io.nodes import OnnxNode, converts
from serrano_py.onnx_io.writer import OPSET, Name, Writer, type_code, writes
from serrano_py.operators import activations, arithmetic, logic, strings, transcendental
from serrano_py.operators.composite import widen
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.scalar import gaussian
from serrano_py.scalar.expression import FUNCTIONS, Scalar, constant, ordered, rewrite
from serrano_py.scalar.numpy_form import highest, lowest

#: Operators whose settings are ONNX's attributes, name for name, and that are saved as ONNX's.
_STANDARD: dict[str, type[Operator]] = {
    "Abs": arithmetic.AbsOperator,
    "Add": arithmetic.AddOperator,
    "Ceil": arithmetic.CeilOperator,
    "Div": arithmetic.DivideOperator,
    "Floor": arithmetic.FloorOperator,
    "Mul": arithmetic.MultiplyOperator,
    "Neg": arithmetic.NegativeOperator,
    "Reciprocal": arithmetic.ReciprocalOperator,
    "Round": arithmetic.RoundOperator,
    "Sign": arithmetic.SignOperator,
    "Sqrt": arithmetic.SqrtOperator,
    "Sub": arithmetic.SubtractOperator,
    "Acos": transcendental.AcosOperator,
    "Acosh": transcendental.AcoshOperator,
    "Asin": transcendental.AsinOperator,
    "Asinh": transcendental.AsinhOperator,
    "Atan": transcendental.AtanOperator,
    "Atanh": transcendental.AtanhOperator,
    "Cos": transcendental.CosOperator,
    "Cosh": transcendental.CoshOperator,
    "Erf": transcendental.ErfOperator,
    "Exp": transcendental.ExpOperator,
    "Log": transcendental.LogOperator,
    "Sin": transcendental.SinOperator,
    "Sinh": transcendental.SinhOperator,
    "Tan": transcendental.TanOperator,
    "Tanh": transcendental.TanhOperator,
    "Elu": activations.ELUOperator,
    "Gelu": activations.GeluOperator,
    "LeakyRelu": activations.LeakyReLUOperator,
    "Relu": activations.ReLUOperator,
    "Selu": activations.SeluOperator,
    "Sigmoid": activations.SigmoidOperator,
    "Softplus": activations.SoftplusOperator,
    "Softsign": activations.SoftsignOperator,
    "ThresholdedRelu": activations.ThresholdedReLUOperator,
    "And": logic.LogicalAndOperator,
    "BitwiseAnd": logic.BitwiseAndOperator,
    "BitwiseNot": logic.BitwiseNotOperator,
    "BitwiseOr": logic.BitwiseOrOperator,
    "BitwiseXor": logic.BitwiseXorOperator,
    "Equal": logic.EqualOperator,
    "Greater": logic.GreaterOperator,
    "GreaterOrEqual": logic.GreaterEqualOperator,
    "Less": logic.LessOperator,
    "LessOrEqual": logic.LessEqualOperator,
    "Not": logic.LogicalNotOperator,
    "Or": logic.LogicalOrOperator,
    "Where": logic.WhereOperator,
    "Xor": logic.LogicalXorOperator,
}


#: Likewise, but saved as their formulas: not every runtime has them, or has them for every type.
_FORMULAS: dict[str, type[Operator]] = {
    "BitShift": logic.BitShiftOperator,
    "Expm1": transcendental.Expm1Operator,
    "HardSigmoid": activations.HardSigmoidOperator,
    "HardSwish": activations.HardSwishOperator,
    "IsInf": logic.IsInfOperator,
    "IsNaN": logic.IsNaNOperator,
    "Log1p": transcendental.Log1pOperator,
    "Mish": activations.MishOperator,
    "PRelu": activations.PReluOperator,
    "Swish": activations.SwishOperator,
}
_ON_STRINGS: dict[str, type[Operator]] = {
    "Equal": strings.StringEqualOperator,
    "Where": strings.StringWhereOperator,
}


@converts(*_STANDARD, *_FORMULAS)
def _read_alike(node: OnnxNode) -> Symbol:
    kind = _STANDARD.get(node.op_type) or _FORMULAS[node.op_type]
    if any(is_string(x.dtype) for x in node.inputs):
        kind = _ON_STRINGS.get(node.op_type, kind)
    y: Symbol = node.apply(node.operator(kind), *node.inputs)
    return y.astype(node.input(0).dtype) if node.op_type == "Erf" else y


@converts("Max", "Min", "Sum")
def _read_of_many(node: OnnxNode) -> Symbol:
    kinds = {"Max": arithmetic.MaxOperator, "Min": arithmetic.MinOperator}
    kind = kinds.get(node.op_type, arithmetic.AddOperator)
    return functools.reduce(lambda a, b: node.apply(kind(), a, b), node.inputs)


@converts("Mean")
def _read_mean(node: OnnxNode) -> Symbol:
    total = functools.reduce(arithmetic.AddOperator(), map(widen, node.inputs))
    y: Symbol = node.apply(arithmetic.DivideOperator(), total, len(node.inputs))
    return y.astype(node.input(0).dtype)


@converts("Clip", constant_inputs=(1, 2))
def _read_clip(node: OnnxNode) -> Symbol:
    x = node.input(0)

    def bound(name: str, widest: float) -> Symbol:
        value = node.setting(name, widest)
        with np.errstate(over="ignore"):  # a float32 attribute may lie beyond float16
            given = value if isinstance(value, Symbol) else np.array(value).astype(x.dtype)
        return node.graph.lift(given).reshape(())

    low, high = bound("min", lowest(x.dtype)), bound("max", highest(x.dtype))
    y: Symbol = node.apply(arithmetic.ClipOperator(), x, low, high)
    return y


@converts("Pow")
def _read_pow(node: OnnxNode) -> Symbol:
    base, exponent = node.input(0), node.input(1)
    if is_float(base.dtype) or not is_float(exponent.dtype):
        exponent = exponent.astype(base.dtype)
    y: Symbol = node.apply(arithmetic.PowOperator(), base, exponent)
    return y.astype(base.dtype)


@converts("Mod")
def _read_mod(node: OnnxNode) -> Symbol:
    y: Symbol = node.apply(arithmetic.ModOperator(floored=not node["fmod"]), *node.inputs)
    return y


_OP_TYPES: dict[type, str] = {kind: op_type for op_type, kind in _STANDARD.items()}
_OP_TYPES |= {arithmetic.MaxOperator: "Max", arithmetic.MinOperator: "Min"}
_OP_TYPES |= {arithmetic.PowOperator: "Pow", arithmetic.TrueDivideOperator: "Div"}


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
def _write_elementwise(w: Writer, op: ElementwiseOperator, *inputs: Symbol) -> Any:
    dtypes = [x.dtype for x in inputs]
    roots = op._expressions(dtypes)
    op_type = _OP_TYPES.get(type(op))
    if op_type and _takes(op_type, dtypes, roots[0].dtype):
        return written_alike(op_type, w, op, *inputs)
    if type(op) is arithmetic.CastOperator:
        return w.node("Cast", *inputs, to=type_code(op.to))
    roots = rewrite(roots, _without_float64_erf)
    values: dict[Scalar, Name] = {}
    for part in ordered(roots):
        args = [values[arg] for arg in part.args]
        values[part] = (
            w.name(inputs[part.detail]) if part.primitive == "argument" else _part(w, part, args)
        )
    results = [values[root] for root in roots]
    read = {part.detail for part in values if part.primitive == "argument"}
    for index, x in enumerate(inputs):
        if index not in read:  # an input that the formula does not read still broadcasts
            results = [w.node("Expand", y, w.node("Shape", x)) for y in results]
    return results


def _without_float64_erf(part: Scalar, args: tuple[Scalar, ...]) -> Scalar | None:
    return gaussian.erf(*args) if part.primitive == "erf" and part.dtype == FLOAT64 else None


def _takes(op_type: str, dtypes: Sequence[DType], result: DType) -> bool:
    """Whether ONNX's operator is defined from these types to that one, with no promotion."""
    schema = onnx.defs.get_schema(op_type, OPSET)
    formals = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(dtypes))]
    bound: dict[str, DType] = {}
    return len(set(dtypes[op_type == "Where" :])) == 1 and all(
        bound.setdefault(formal.type_str, dtype) == dtype
        and f"tensor({onnx.TensorProto.DataType.Name(type_code(dtype)).lower()})" in formal.types
        and not (op_type == "Where" and result in (BOOL, UINT64))  # ONNX Runtime lacks them
        for formal, dtype in zip([*formals, schema.outputs[0]], [*dtypes, result], strict=True)
    )


def _shifted(w: Writer, direction: str, dtype: DType, x: Name, count: Name) -> Any:
    """BitShift takes only unsigned integers, so a negative one goes right with its bits flipped."""
    is_negative = w.cast(w.node("Less", w.cast(x, INT64), np.int64(0)), INT64)
    fills_ones = np.int64(-(direction == "RIGHT" and dtype.kind == "i"))
    flip = w.cast(w.node("Mul", is_negative, fills_ones), UINT64)
    bits = w.node("BitwiseXor", w.cast(x, UINT64), flip)
    moved = w.node("BitShift", bits, w.cast(count, UINT64), direction=direction)
    return w.cast(w.node("BitwiseXor", moved, flip), dtype)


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
        case "where", [condition, a, b] if part.dtype == UINT64:
            return w.cast(w.node("Where", condition, w.cast(a, INT64), w.cast(b, INT64)), UINT64)
        case "where", _:
            return w.node("Where", *args)
        case "and" | "or" | "xor", _:
            return w.node(("" if is_bool else "Bitwise") + name.capitalize(), *args)
        case "shift_left" | "shift_right", [x, count]:
            return _shifted(w, name.removeprefix("shift_").upper(), part.dtype, x, count)
        case "remainder", _:
            return w.node("Mod", *args, fmod=1)
        case "signbit", [x]:  # 1 / x shows the sign of a zero. No node of ONNX's shows a NaN's.
            zero = np.zeros((), part.args[0].dtype)
            return w.node("Or", *(w.node("Less", y, zero) for y in (x, w.node("Reciprocal", x))))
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
