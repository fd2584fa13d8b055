"""Ufuncs of complex arrays, as formulas over their parts, which the compiler fuses.

A real operand of a binary ufunc has a single 0 for its imaginary part. That 0 still enters sums and
products, as it does in NumPy: it decides the sign of a zero, and so the side of a branch cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.inference import blaming
from serrano_py.numpy_api import table
from serrano_py.numpy_api.complexes.pairs import (
    Complex,
    as_complex,
    in_precision,
    is_weak,
    result_type,
    swapped,
    xp,
)
from serrano_py.numpy_api.complexes.products import expanded
from serrano_py.numpy_api.operands import Operand, graph_among, holds_symbols, spread, where

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

#: NumPy multiplies out the whole powers below this, too.
_LARGE_EXPONENT = 100


def call(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A ufunc, or one of its methods, where an operand or the `dtype` is complex."""
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    if function in table.TABLE:
        return table.TABLE[function](*inputs, **options)
    with blaming(table.name_of(function)):
        if ufunc not in FORMULAS or method not in ("__call__", "outer"):
            raise table.real_only()
        if unknown := [key for key in options if key != "dtype"]:
            raise table.unsupported_keyword(unknown[0])
        graph, dtype = graph_among(inputs), options.get("dtype")
        dtype = result_type(*inputs) if dtype is None else dtype
        convert = as_complex if ufunc.nin == 1 else in_precision
        operands = [convert(graph, x, dtype) for x in inputs]
        if not any(isinstance(x, Complex) for x in operands):
            operands[0] = as_complex(graph, operands[0], dtype)
        if method == "outer":
            operands[0] = operands[0][(..., *[None] * operands[1].ndim)]
        if ufunc is np.power and (exponent := _plain_exponent(inputs[1])) is not None:
            return _plain_power(operands[0], exponent)
        return FORMULAS[ufunc](*operands)


def operate(ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
    """One of Python's operators. If all operands act as Python numbers, so does the result."""
    result = call(ufunc, "__call__", inputs, {})
    if all(map(is_weak, inputs)):
        for x in (result, *_parts(result)) if isinstance(result, Complex) else (result,):
            x.is_number = True
    return result


def _parts(x: Operand) -> tuple[Any, Any]:
    return (x.real, x.imag) if isinstance(x, Complex) else (x, x.graph.constant(x.dtype.type(0)))


def _termwise(combine: Callable[[Any, Any], Any]) -> Callable[..., Complex]:
    def formula(z: Operand, w: Operand) -> Complex:
        real, imag = map(combine, _parts(z), _parts(w))
        if isinstance(z, Complex) and isinstance(w, Complex):
            return Complex(real, imag)
        is_spread = imag.spec.dims == real.spec.dims and None not in real.spec.dims
        return Complex(real, imag if is_spread else spread(imag, real.lengths))

    return formula


def _multiply(z: Operand, w: Operand) -> Complex:
    (a, b), (c, d) = _parts(z), _parts(w)
    return Complex(a * c - b * d, a * d + b * c)


def _divide(z: Operand, w: Operand) -> Complex:
    """Smith's method divides through by the divisor's larger part, so that nothing is squared."""
    (a, b), (c, d) = _parts(z), _parts(w)
    if not isinstance(w, Complex):
        return Complex((a + b * d) / c, (b - a * d) / c)
    is_flat = abs(c) >= abs(d)
    long, short = where(is_flat, c, d), where(is_flat, d, c)
    ratio = short / where(long == 0, 1, long)
    scale = long + short * ratio
    real = where(is_flat, a + b * ratio, a * ratio + b)
    imag = where(is_flat, b - a * ratio, b * ratio - a)
    return Complex(real / scale, imag / scale)


def _reciprocal(z: Complex) -> Complex:
    return _divide(z.graph.constant(z.real.dtype.type(1)), z)


def _square(z: Complex) -> Complex:
    return _multiply(z, z)


def _plain_exponent(exponent: Operand) -> float | None:
    """The exponent, if it is one number whose power needs no logarithm."""
    if holds_symbols(exponent) or not isinstance(exponent, int | float | np.integer | np.floating):
        return None
    value = float(exponent)
    return value if value == 0.5 or (value.is_integer() and abs(value) < _LARGE_EXPONENT) else None


def _plain_power(z: Complex, exponent: float) -> Complex:
    """By repeated squaring, which is exact for Gaussian integers."""
    if exponent == 0.5:
        return _sqrt(z)
    if exponent < 0:
        return _reciprocal(_plain_power(z, -exponent))
    if exponent < 2:
        return z if exponent else as_complex(z.graph, xp.ones_like(z.real))
    even = _plain_power(_square(z), exponent // 2)
    return _multiply(even, z) if exponent % 2 else even


def _power(z: Operand, w: Operand) -> Complex:
    """exp(w log z). A power of 0 is 1 for w = 0, is 0 right of the imaginary axis, and else NaN."""
    (a, b), (c, d) = _parts(z), _parts(w)
    is_zero = (a == 0) & (b == 0)
    a = where(is_zero, 1, a)
    y = _exp(_multiply(w, Complex(xp.log(xp.hypot(a, b)), xp.arctan2(b, a))))
    vanishes = is_zero & ((c != 0) | (d != 0))
    y = y.map(lambda part: where(vanishes, where(c > 0, a.dtype.type(0), math.nan), part))
    # The first power is `z` itself, and so has a slope at 0 too.
    is_first = (c == 1) & (d == 0)
    return Complex(*(where(is_first, *pair) for pair in zip(_parts(z), _parts(y), strict=True)))


def _abs(z: Complex) -> Any:
    return xp.hypot(z.real, z.imag)


def _sign(z: Complex) -> Complex:
    radius = _abs(z)
    return z.map(lambda part: part / where(radius == 0, math.inf, radius))


def _sqrt(z: Complex) -> Complex:
    """The root's larger part comes from a sum, which cannot cancel, and the other from that."""
    # A power of 4 keeps the sum from overflowing, and lifts subnormals.
    number = z.real.dtype.type
    unit = where((abs(z.real) > 1) | (abs(z.imag) > 1), number(0.5), number(2.0**27))
    a, b = z.real * (unit * unit), z.imag * (unit * unit)
    # Signs are chosen and not taken by `abs`, whose slope on an axis would be 0.
    is_right, side = z.real >= 0, xp.copysign(1, z.imag)
    long = xp.sqrt((where(is_right, a, -a) + xp.hypot(a, b)) * 0.5) / unit
    short = side * z.imag / where(long == 0, 1, 2 * long)
    long, short = (where(abs(z.imag) == math.inf, math.inf, x) for x in (long, short))
    return Complex(where(is_right, long, short), side * where(is_right, short, long))


def _times(growth: Symbol, wave: Symbol) -> Symbol:
    """Their product, in which a wave at 0 outweighs a growth that has overflowed."""
    return where((wave == 0) & (abs(growth) == math.inf), 0, growth) * wave


def _exp(z: Complex) -> Complex:
    radius = xp.exp(z.real)
    return Complex(radius * xp.cos(z.imag), _times(radius, xp.sin(z.imag)))


def _expm1(z: Complex) -> Complex:
    versine = 2 * xp.sin(z.imag / 2) ** 2
    return Complex(xp.expm1(z.real) * xp.cos(z.imag) - versine, _exp(z).imag)


def _log(z: Complex) -> Complex:
    return Complex(xp.log(_abs(z)), xp.arctan2(z.imag, z.real))


def _scaled(z: Complex, factor: float) -> Complex:
    return z.map(lambda part: part * factor)


def _sinh(z: Complex) -> Complex:
    a, b = z.real, z.imag
    return Complex(xp.sinh(a) * xp.cos(b), _times(xp.cosh(a), xp.sin(b)))


def _cosh(z: Complex) -> Complex:
    a, b = z.real, z.imag
    return Complex(xp.cosh(a) * xp.cos(b), _times(xp.sinh(a), xp.sin(b)))


def _tanh(z: Complex) -> Complex:
    # Beyond this the result is 1 or -1, and the squares would soon overflow.
    limit = math.log(np.finfo(z.real.dtype).max) / 2 - 1
    a = z.real.clip(-limit, limit)
    sinh, cos = xp.sinh(a), xp.cos(z.imag)
    scale = sinh * sinh + cos * cos
    return Complex(sinh * xp.cosh(a) / scale, xp.sin(z.imag) * cos / scale)


def _roots_about_one(z: Complex) -> tuple[Complex, Complex]:
    """The roots of 1 - z and 1 + z, from which Kahan's formulas make the inverse sine and cosine.

    They cancel nothing, and the sign of a zero picks the side of each branch cut.
    """
    return _sqrt(Complex(1 - z.real, -z.imag)), _sqrt(Complex(1 + z.real, z.imag))


def _arcsin(z: Complex) -> Complex:
    u, v = _roots_about_one(z)
    return Complex(xp.arctan2(z.real, (u * v).real), xp.arcsinh((u.conj() * v).imag))


def _arccos(z: Complex) -> Complex:
    u, v = _roots_about_one(z)
    return Complex(2 * xp.arctan2(u.real, v.real), xp.arcsinh((v.conj() * u).imag))


def _arccosh(z: Complex) -> Complex:
    """The inverse cosine times i or -i, whichever makes the real part positive."""
    y, side = _arccos(z), xp.copysign(1, z.imag)
    return Complex(-side * y.imag, side * y.real)


def _arctanh(z: Complex) -> Complex:
    """log((1 + z) / (1 - z)) / 2. It is odd, and is taken where the `log1p` cannot cancel."""
    side = xp.copysign(1, z.real)
    a, b = side * z.real, z.imag
    distance = xp.hypot(1 - a, b)
    # Near the pole at 1, the square of the distance would underflow.
    is_near = distance < 0.5
    near = xp.log(xp.hypot(1 + a, b)) - xp.log(distance)
    distance = where(is_near, 1, distance)
    real = side * where(is_near, near, xp.log1p(a / distance * 4 / distance) / 2) / 2
    return Complex(real, xp.arctan2(b, ((1 - a) * (1 + a) - b * b) / 2) / 2)


def _equal(z: Operand, w: Operand) -> Any:
    (a, b), (c, d) = _parts(z), _parts(w)
    return (a == c) & (b == d)


FORMULAS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: _termwise(lambda a, b: a + b),
    np.subtract: _termwise(lambda a, b: a - b),
    np.multiply: _multiply,
    np.divide: _divide,
    np.matmul: lambda z, w: expanded(lambda a, b: a @ b, [z, w]),
    np.power: _power,
    np.negative: lambda z: Complex(-z.real, -z.imag),
    np.positive: lambda z: z,
    np.conjugate: lambda z: Complex(z.real, -z.imag),
    np.rint: lambda z: z.map(lambda part: xp.rint(part)),
    np.absolute: _abs,
    np.sign: _sign,
    np.square: _square,
    np.reciprocal: _reciprocal,
    np.sqrt: _sqrt,
    np.exp: _exp,
    np.exp2: lambda z: _exp(_scaled(z, math.log(2))),
    np.expm1: _expm1,
    np.log: _log,
    np.log1p: lambda z: _log(Complex(z.real + 1, z.imag)),
    np.log2: lambda z: _scaled(_log(z), 1 / math.log(2)),
    np.log10: lambda z: _scaled(_log(z), 1 / math.log(10)),
    np.sinh: _sinh,
    np.cosh: _cosh,
    np.tanh: _tanh,
    # With the parts swapped before and after, sinh becomes sin, and so on.
    np.sin: lambda z: swapped(_sinh(swapped(z))),
    np.cos: lambda z: _cosh(Complex(-z.imag, z.real)),
    np.tan: lambda z: swapped(_tanh(swapped(z))),
    np.arcsin: _arcsin,
    np.arccos: _arccos,
    np.arctan: lambda z: swapped(_arctanh(swapped(z))),
    np.arcsinh: lambda z: swapped(_arcsin(swapped(z))),
    np.arccosh: _arccosh,
    np.arctanh: _arctanh,
    np.equal: _equal,
    np.not_equal: lambda z, w: ~_equal(z, w),
    np.logical_not: lambda z: z == 0,
    np.logical_and: lambda z, w: (z != 0) & (w != 0),
    np.logical_or: lambda z, w: (z != 0) | (w != 0),
    np.logical_xor: lambda z, w: (z != 0) ^ (w != 0),
    np.isnan: lambda z: xp.isnan(z.real) | xp.isnan(z.imag),
    np.isinf: lambda z: xp.isinf(z.real) | xp.isinf(z.imag),
    np.isfinite: lambda z: xp.isfinite(z.real) & xp.isfinite(z.imag),
}
