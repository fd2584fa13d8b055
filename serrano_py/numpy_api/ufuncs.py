"""Ufuncs. Each is an operator or a formula, and NumPy itself says which types it works in."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.dtypes import BOOL, FLOAT16, FLOAT64, DType, is_float, widened
from serrano_py.core.errors import InputError
from serrano_py.core.inference import blaming
from serrano_py.core.operator import Operator
from serrano_py.core.settings import Traced
from serrano_py.core.sizes import Size
from serrano_py.numpy_api import special, table
from serrano_py.numpy_api.lengths import is_number
from serrano_py.numpy_api.operands import (
    Operand,
    cast,
    common,
    graph_among,
    lift,
    where,
)
from serrano_py.operators import arithmetic, linear, logic, transcendental, views
from serrano_py.operators.composite import widen
from serrano_py.operators.elementwise import NamedFormulaOperator
from serrano_py.operators.signs import is_nonnegative
from serrano_py.operators.small_types import limits_of
from serrano_py.scalar import expression
from serrano_py.scalar import primitives as p
from serrano_py.scalar.derivatives import Partials, guided
from serrano_py.scalar.expression import Scalar
from serrano_py.scalar.expression import where as choose

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

_USER_DEFINED = 2  # what `dtype.isbuiltin` is for the types of ml_dtypes
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_OPERATORS: dict[np.ufunc, Callable[[], Operator]] = {
    np.add: arithmetic.AddOperator,
    np.subtract: arithmetic.SubtractOperator,
    np.multiply: arithmetic.MultiplyOperator,
    np.divide: arithmetic.TrueDivideOperator,
    np.floor_divide: arithmetic.FloorDivideOperator,
    np.remainder: lambda: arithmetic.ModOperator(floored=True),
    np.fmod: arithmetic.ModOperator,
    np.maximum: arithmetic.MaxOperator,
    np.minimum: arithmetic.MinOperator,
    np.negative: arithmetic.NegativeOperator,
    np.positive: views.IdentityOperator,
    np.conjugate: views.IdentityOperator,
    np.isnan: logic.IsNaNOperator,
    np.isinf: lambda: logic.IsInfOperator(True, True),
    np.fabs: arithmetic.AbsOperator,
    np.sign: arithmetic.SignOperator,
    np.square: arithmetic.SquareOperator,
    np.sqrt: arithmetic.SqrtOperator,
    np.floor: arithmetic.FloorOperator,
    np.ceil: arithmetic.CeilOperator,
    np.rint: arithmetic.RoundOperator,
    np.degrees: arithmetic.DegreesOperator,
    np.rad2deg: arithmetic.DegreesOperator,
    np.radians: arithmetic.RadiansOperator,
    np.deg2rad: arithmetic.RadiansOperator,
    np.matmul: linear.MatMulOperator,
    np.exp: transcendental.ExpOperator,
    np.expm1: transcendental.Expm1Operator,
    np.log: transcendental.LogOperator,
    np.log1p: transcendental.Log1pOperator,
    np.log2: transcendental.Log2Operator,
    np.log10: transcendental.Log10Operator,
    np.sin: transcendental.SinOperator,
    np.cos: transcendental.CosOperator,
    np.tan: transcendental.TanOperator,
    np.arcsin: transcendental.AsinOperator,
    np.arccos: transcendental.AcosOperator,
    np.arctan: transcendental.AtanOperator,
    np.sinh: transcendental.SinhOperator,
    np.cosh: transcendental.CoshOperator,
    np.tanh: transcendental.TanhOperator,
    np.arcsinh: transcendental.AsinhOperator,
    np.arccosh: transcendental.AcoshOperator,
    np.arctanh: transcendental.AtanhOperator,
    np.equal: logic.EqualOperator,
    np.not_equal: logic.NotEqualOperator,
    np.less: logic.LessOperator,
    np.less_equal: logic.LessEqualOperator,
    np.greater: logic.GreaterOperator,
    np.greater_equal: logic.GreaterEqualOperator,
    np.logical_not: logic.LogicalNotOperator,
    np.logical_and: logic.LogicalAndOperator,
    np.logical_or: logic.LogicalOrOperator,
    np.logical_xor: logic.LogicalXorOperator,
    np.bitwise_and: logic.BitwiseAndOperator,
    np.bitwise_or: logic.BitwiseOrOperator,
    np.bitwise_xor: logic.BitwiseXorOperator,
    np.invert: logic.BitwiseNotOperator,
    np.left_shift: lambda: logic.BitShiftOperator("LEFT"),
    np.right_shift: lambda: logic.BitShiftOperator("RIGHT"),
}


def call(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A ufunc, or one of its methods, on operands of which some are symbols."""
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    if function in table.TABLE:
        return table.TABLE[function](*inputs, **options)
    if not (ufunc in UFUNCS or special.is_known(ufunc)) or method not in ("__call__", "outer"):
        raise table.unsupported(table.name_of(function))
    with blaming(table.name_of(function)):
        if unknown := [key for key in options if key != "dtype"]:
            raise table.unsupported_keyword(unknown[0])
    if method == "outer":
        rows, columns = (lift(graph_among(inputs), x) for x in inputs)
        inputs = [rows[(..., *[None] * columns.ndim)], columns]
    return applied(ufunc, inputs, options.get("dtype"))


def applied(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any = None) -> Any:
    """The ufunc of `inputs`, computed in the types that NumPy would choose, or in `dtype`."""
    graph = graph_among(inputs)
    operands = [x if is_number(x) or x is None else lift(graph, x) for x in inputs]
    dtypes = {x.dtype for x in operands if x is not None and not is_number(x)}
    is_numpys = ufunc in UFUNCS  # SciPy's promote in other ways: float16 may become float64
    if any(x is None for x in operands) or (is_numpys and dtype is None and _need_no_cast(dtypes)):
        return UFUNCS[ufunc](*operands)
    if ufunc in _COMPARISONS and dtype is None and not any(map(is_float, dtypes)):
        # The operators compare integers exactly, so a length need not fit in the other's type.
        return UFUNCS[ufunc](*(_as_tensor(graph, x) for x in operands))
    with blaming(table.name_of(ufunc)):
        loop = _loop(ufunc, operands, dtype)
    if not dtypes:
        operands = [graph.lift(x).astype(each) for x, each in zip(operands, loop, strict=False)]
    typed = [x if is_number(x) else cast(x, each) for x, each in zip(operands, loop, strict=False)]
    name = ufunc.__name__
    result = (UFUNCS[ufunc] if is_numpys else _formula(name, special.FORMULAS[name]))(*typed)
    return result if ufunc.nout > 1 else cast(result, loop[-1])


def _need_no_cast(dtypes: set[DType]) -> bool:
    """Whether the operators' own promotion serves, as it does among most floats.

    It also knows the types that NumPy lacks, such as bfloat16. But it keeps float16 beside any
    integer, where NumPy takes a float that holds the integer.
    """
    if any(dtype.isbuiltin == _USER_DEFINED for dtype in dtypes):
        return True
    return any(map(is_float, dtypes)) and (FLOAT16 not in dtypes or dtypes <= {FLOAT16, BOOL})


def _as_tensor(graph: Graph, x: Operand) -> Operand:
    """A length as a tensor of its own type, which no longer takes that of the other operand."""
    return graph.lift(x).astype(x.dtype) if isinstance(x, Traced) and x.is_number else x


def _loop(ufunc: np.ufunc, operands: Sequence[Any], dtype: Any) -> list[Any]:
    """The types of the inputs and the outputs that NumPy would compute with."""

    def type_of(x: Any) -> Any:
        if not is_number(x):
            return x.dtype
        kind = type(x.dtype.type().item() if hasattr(x, "dtype") else x)
        kind = int if kind is Size else kind
        return BOOL if kind is bool else kind

    given = (*map(type_of, operands), *[None] * ufunc.nout)
    try:
        wanted = (*[None] * ufunc.nin, *[None if dtype is None else np.dtype(dtype)] * ufunc.nout)
        return list(ufunc.resolve_dtypes(given, signature=wanted))
    except TypeError as error:
        raise InputError(str(error)) from None


def _operator(make: Callable[[], Operator]) -> Callable[..., Symbol]:
    return lambda *operands: graph_among(operands).apply(make(), operands)[0]


def _formula(
    name: str, formula: Callable[..., Scalar], derivative: Callable[..., Partials] | None = None
) -> Callable[..., Symbol]:
    """A node that a file holds as its formula, so that it needs no operator class."""

    def apply(*operands: Operand) -> Symbol:
        symbols = common(*operands)
        dtype = symbols[0].dtype
        arguments = (expression.argument(index, dtype) for index in range(len(symbols)))
        elements = [expression.cast(x, widened(dtype)) for x in arguments]
        y = formula(*elements)
        y = y if derivative is None else guided(y, elements, derivative)
        root = expression.cast(y, dtype) if is_float(y.dtype) else y
        return NamedFormulaOperator([root], name)(*symbols)

    return apply


def _copysign(x: Scalar, sign: Scalar) -> Scalar:
    return choose(p.signbit(sign), -abs(x), abs(x))


def _arctan2(y: Scalar, x: Scalar) -> Scalar:
    # The quotient of two zeros, or of two infinities, is NaN, and their angle is not.
    slope = choose(abs(y) == abs(x), (y != 0).astype(y.dtype), abs(y / x))
    return _copysign(choose(p.signbit(x), math.pi - p.atan(slope), p.atan(slope)), y)


def _arctan2_partials(angle: Scalar, y: Scalar, x: Scalar) -> Partials:
    radius = _hypot(x, y)
    return [choose(radius == 0, 0, side / radius / radius) for side in (x, -y)]


def _hypot(a: Scalar, b: Scalar) -> Scalar:
    """Scaled by a power of 2, which is exact, so that no square overflows or vanishes."""
    edge = 2.0 ** (np.finfo(a.dtype).maxexp * 3 // 8)
    long = p.maximum(abs(a), abs(b))
    one = expression.constant(1, a.dtype)

    def scaled(x: Scalar, factor: float) -> Scalar:
        return x * choose(long > edge, 1 / factor, choose(long < 1 / edge, factor, one))

    x, y = scaled(a, edge**2), scaled(b, edge**2)
    return _infinite_with_either(a, b, scaled(p.sqrt(x * x + y * y), edge**-2))


def _infinite_with_either(a: Scalar, b: Scalar, otherwise: Scalar) -> Scalar:
    """An infinite side makes a hypotenuse infinite, even if the other side is NaN."""
    return choose((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, otherwise)


def _cbrt(x: Scalar) -> Scalar:
    # A third is no float, so the power is off by several roundings. A Newton step takes them out.
    root = abs(x) ** (1 / 3)
    root = root - (root - abs(x) / (root * root)) / 3
    return choose((x == 0) | (abs(x) == math.inf), x, _copysign(root, x))


def _cube_root(x: Symbol) -> Symbol:
    """Its slope at 0 is NaN, unless x cannot be negative.

    A slope of 0 before an infinite one counts as 0. That is right for a norm, and not for the cube
    root of a cube, which passes through 0.
    """
    at_zero = 0 if is_nonnegative(x) else math.nan
    return _formula("Cbrt", _cbrt, lambda y, x: [1 / choose(x == 0, at_zero, 3 * y * y)])(x)


def _log_of_sum(
    name: str, power: Callable[[Scalar], Scalar], log_base: float
) -> Callable[..., Symbol]:
    def gap(a: Scalar, b: Scalar) -> Scalar:
        return choose((a == b) & (abs(a) == math.inf), 0, a - b)

    return _formula(
        name,
        lambda a, b: p.maximum(a, b) + p.log1p(power(-abs(gap(a, b)))) / log_base,
        lambda y, a, b: [1 / (1 + power(gap(b, a))), 1 / (1 + power(gap(a, b)))],
    )


def _nextafter(start: Operand, goal: Operand) -> Symbol:
    """A step of just over half a unit in the last place rounds to the neighbour."""
    x, goal = common(start, goal)
    info, dtype = limits_of(x.dtype), x.dtype
    half, least, most = float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)
    varying = widen(x)
    x, goal = map(views.StopGradientOperator(), (varying, widen(goal)))
    sign = (goal > x).astype(x.dtype) - (goal < x).astype(x.dtype)
    scale = where(abs(x) < 1, x.dtype.type(half**-2), 1)  # keeps the step out of the subnormals
    moved = (x * scale + sign * abs(x * scale) * (half * (1 + 2 * half))) / scale
    moved = where(abs(x) < 2 * float(info.smallest_normal), x + sign * least, moved)
    moved = where(moved == 0, x * 0, moved)  # a zero keeps the sign of the side it is met from
    moved = where(abs(x) == math.inf, -sign * most, moved)
    y = where((sign != 0) | (x != x), where(x != x, x, moved), goal)
    # What is taken off is exactly 0, and gives the result a slope of 1 by `start`.
    return (y - where(abs(x) < math.inf, x - varying, 0)).astype(dtype)


def _power(base: Operand, exponent: Operand) -> Symbol:
    """NumPy takes `x ** 0.5` for the square root, which differs from C's pow at -0 and -inf."""
    if type(exponent) is float and exponent == 0.5 and is_float(base.dtype):
        return _operator(arithmetic.SqrtOperator)(base)
    if type(exponent) in (int, float) and exponent == 2 and (sides := _sides(base)):
        return _formula("SquaredHypot", _squared_hypot, _squared_hypot_partials)(base, *sides)
    return _operator(arithmetic.PowOperator)(base, exponent)


def _sides(x: Operand) -> Sequence[Symbol]:
    """The operands of a `hypot`, if `x` is one, so that `abs(z) ** 2` need take no root."""
    op = x.operation.operator if getattr(x, "operation", None) else None
    if not isinstance(op, NamedFormulaOperator) or x.dtype != widened(x.dtype):
        return ()
    return x.operation.inputs if op.name == "Hypot" else ()


def _squared_hypot(radius: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """Only the derivative reads the `radius`, so a plan without gradients drops its node."""
    return _infinite_with_either(a, b, a * a + b * b)


def _squared_hypot_partials(square: Scalar, radius: Scalar, *sides: Scalar) -> Partials:
    """The gradient goes through the radius, which a caller may ask for, except at its kink.

    There the sides get it directly. That is 0 either way, but has the right second derivative.
    """
    return [2 * radius, *(choose(radius == 0, 2 * side, 0) for side in sides)]


def _float_power(base: Operand, exponent: Operand) -> Symbol:
    a, b = (lift(graph_among([base, exponent]), x).astype(FLOAT64) for x in (base, exponent))
    return a**b


def _reciprocal(x: Symbol) -> Symbol:
    """That of an integer is an integer, so 0 has none."""
    return (
        arithmetic.ReciprocalOperator()(x)
        if is_float(x.dtype)
        else arithmetic.DivideOperator()(1, x)
    )


def _fraction(x: Scalar) -> Scalar:
    return _copysign(choose(abs(x) == math.inf, 0, x - p.trunc(x)), x)


def _modf(x: Symbol) -> tuple[Symbol, Symbol]:
    return _formula("Fraction", _fraction, lambda y, x: [1])(x), UFUNCS[np.trunc](x)


def _ignoring_nan(pick: Callable[[Scalar, Scalar], Scalar], a: Scalar, b: Scalar) -> Scalar:
    return choose(a != a, b, choose(b != b, a, pick(a, b)))


UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    **{ufunc: _operator(make) for ufunc, make in _OPERATORS.items()},
    np.absolute: lambda x: (
        x if x.dtype == BOOL and not x.is_number else arithmetic.AbsOperator()(x)
    ),
    np.arctan2: _formula("Arctan2", _arctan2, _arctan2_partials),
    np.cbrt: _cube_root,
    np.copysign: _formula("Copysign", _copysign),
    np.divmod: lambda a, b: (UFUNCS[np.floor_divide](a, b), UFUNCS[np.remainder](a, b)),
    np.exp2: _formula("Exp2", lambda x: 2**x),
    np.float_power: _float_power,
    np.fmax: _formula("Fmax", functools.partial(_ignoring_nan, p.maximum)),
    np.fmin: _formula("Fmin", functools.partial(_ignoring_nan, p.minimum)),
    np.heaviside: _formula(
        "Heaviside", lambda x, at_0: choose(x == 0, at_0, choose(x != x, x, x > 0))
    ),
    np.hypot: _formula("Hypot", _hypot, lambda y, *xs: [choose(y == 0, 0, x / y) for x in xs]),
    np.isfinite: _formula("IsFinite", lambda x: abs(expression.to_float(x)) < math.inf),
    np.logaddexp: _log_of_sum("LogAddExp", p.exp, 1),
    np.logaddexp2: _log_of_sum("LogAddExp2", lambda x: 2**x, math.log(2)),
    np.modf: _modf,
    np.nextafter: _nextafter,
    np.power: _power,
    np.reciprocal: _reciprocal,
    np.signbit: _formula("Signbit", p.signbit),
    np.trunc: _formula("Trunc", p.trunc),
}
