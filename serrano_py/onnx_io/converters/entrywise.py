"""Operators that work element by element."""

import functools

import numpy as np

from serrano_py.core.dtypes import is_float
from serrano_py.core.operator import Operator
from serrano_py.core.settings import setting_names
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import Node, converts
from serrano_py.operators import activations, arithmetic, logic, transcendental
from serrano_py.operators.composite import widen
from serrano_py.operators.rare import entrywise as rare
from serrano_py.scalar.numpy_form import highest, lowest

#: Operators whose settings are ONNX's attributes, name for name.
ALIKE: dict[str, type[Operator]] = {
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
    "BitShift": rare.BitShiftOperator,
    "Expm1": transcendental.Expm1Operator,
    "HardSigmoid": rare.HardSigmoidOperator,
    "HardSwish": rare.HardSwishOperator,
    "IsInf": rare.IsInfOperator,
    "IsNaN": rare.IsNaNOperator,
    "Log1p": transcendental.Log1pOperator,
    "Mish": rare.MishOperator,
    "PRelu": rare.PReluOperator,
    "Swish": rare.SwishOperator,
}


@converts(*ALIKE, *_FORMULAS)
def _alike(node: Node) -> Symbol:
    kind = ALIKE.get(node.op_type) or _FORMULAS[node.op_type]
    y: Symbol = node.apply(kind(**{name: node[name] for name in setting_names(kind)}), *node.inputs)
    return y.astype(node.input(0).dtype) if node.op_type == "Erf" else y


@converts("Max", "Min", "Sum")
def _of_many(node: Node) -> Symbol:
    kinds = {"Max": arithmetic.MaxOperator, "Min": arithmetic.MinOperator}
    kind = kinds.get(node.op_type, arithmetic.AddOperator)
    return functools.reduce(lambda a, b: node.apply(kind(), a, b), node.inputs)


@converts("Mean")
def _mean(node: Node) -> Symbol:
    total = functools.reduce(arithmetic.AddOperator(), map(widen, node.inputs))
    y: Symbol = node.apply(arithmetic.DivideOperator(), total, len(node.inputs))
    return y.astype(node.input(0).dtype)


@converts("Clip", constant_inputs=(1, 2))
def _clip(node: Node) -> Symbol:
    x = node.input(0)

    def bound(name: str, widest: float) -> Symbol:
        value = node.setting(name, widest)
        with np.errstate(over="ignore"):  # a float32 attribute may lie beyond float16
            given = value if isinstance(value, Symbol) else np.array(value).astype(x.dtype)
        return node.graph.lift(given).reshape(())

    low, high = bound("min", lowest(x.dtype)), bound("max", highest(x.dtype))
    y: Symbol = node.apply(rare.ClipOperator(), x, low, high)
    return y


@converts("Pow")
def _pow(node: Node) -> Symbol:
    base, exponent = node.input(0), node.input(1)
    if is_float(base.dtype) or not is_float(exponent.dtype):
        exponent = exponent.astype(base.dtype)
    y: Symbol = node.apply(arithmetic.PowOperator(), base, exponent)
    return y.astype(base.dtype)


@converts("Mod")
def _mod(node: Node) -> Symbol:
    y: Symbol = node.apply(arithmetic.ModOperator(floored=not node["fmod"]), *node.inputs)
    return y
