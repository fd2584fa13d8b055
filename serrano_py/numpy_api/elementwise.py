"""Functions that work element by element and are no ufuncs, and questions about types."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import BOOL, INT64, DType, is_float, promoted
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced, integer
from serrano_py.numpy_api.lengths import is_number
from serrano_py.numpy_api.operands import (
    Operand,
    cast,
    check_rank,
    common,
    fixed_length,
    graph_among,
    inexact,
    is_complex,
    larger,
    lift,
    smaller,
    spread,
    where,
)
from serrano_py.numpy_api.table import implements
from serrano_py.operators import arithmetic, transcendental
from serrano_py.operators.composite import widen
from serrano_py.operators.small_types import limits_of
from serrano_py.scalar.numpy_form import highest

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


@implements(np.astype)
def astype(x: Symbol, dtype: Any, *, copy: bool = True) -> Symbol:
    return x.astype(dtype)


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> DType:
    return promoted(*map(_stand_in, arrays_and_dtypes))


@implements(np.can_cast)
def can_cast(from_: Symbol, to: Any, casting: Any = "safe") -> bool:
    return np.can_cast(from_.dtype, to, casting)


def _stand_in(x: Any) -> Any:
    """What NumPy would promote as it does the symbol `x`."""
    if not isinstance(x, Traced):
        return x if is_number(x) else np.result_type(x)
    return x.dtype.type().item() if x.is_number else x.dtype


@implements(np.iscomplexobj)
def iscomplexobj(x: Symbol) -> bool:
    return False


@implements(np.isrealobj)
def isrealobj(x: Symbol) -> bool:
    return True


@implements(np.iscomplex, takes_complex=True)
def iscomplex(x: Symbol) -> Symbol:
    return x.imag != 0


@implements(np.isreal, takes_complex=True)
def isreal(x: Symbol) -> Symbol:
    return x.imag == 0


@implements(np.angle, takes_complex=True)
def angle(z: Symbol, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag if is_complex(z) else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


@implements(np.real)
def real(val: Symbol) -> Symbol:
    return val


@implements(np.imag)
def imag(val: Symbol) -> Symbol:
    return spread(val.graph.constant(np.zeros((), val.dtype)), val.lengths)


@implements(np.clip)
def clip(
    a: Symbol,
    a_min: Operand = None,
    a_max: Operand = None,
    out: None = None,
    *,
    min: Operand = None,
    max: Operand = None,
) -> Symbol:
    if any(x is not None for x in (a_min, a_max)) and any(x is not None for x in (min, max)):
        raise InputError("takes a_min and a_max, or min and max, but not both.")
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if a.dtype.kind in "iu":  # an int beyond the type's range limits nothing, and is no error
        ends = np.iinfo(a.dtype)
        low, high = _limited(low, larger, ends.min), _limited(high, smaller, ends.max)
    a, *bounds = common(a, *(x for x in (low, high) if x is not None))
    a = a if low is None else larger(a, bounds[0])
    return a if high is None else smaller(a, bounds[-1])


def _limited(bound: Operand, limit: Callable[..., Any], end: int) -> Operand:
    """An int or a length, taken no further than `end`. Any other bound is left as it is."""
    if type(bound) is int:
        return limit(bound, end)
    if isinstance(bound, Traced) and bound.is_number and bound.dtype == INT64:
        bound = limit(bound, smaller(end, highest(INT64)))
        bound.is_number = True
    return bound


@implements(np.round, np.around)
def round(a: Symbol, decimals: int = 0, out: None = None) -> Symbol:
    nearest, decimals = arithmetic.RoundOperator(), integer(decimals, "decimals")
    if a.dtype == BOOL:
        if decimals:
            raise InputError("cannot round bools to decimals: cast them to numbers first.")
        return a.astype(np.float16)  # NumPy's least float
    if decimals == 0 or (decimals > 0 and not is_float(a.dtype)):
        return nearest(a)
    scale = 10.0 ** abs(decimals) if abs(decimals) <= sys.float_info.max_10_exp else math.inf
    return nearest(a * scale) / scale if decimals > 0 else cast(nearest(a / scale) * scale, a.dtype)


@implements(np.isposinf)
def isposinf(x: Symbol, out: None = None) -> Symbol:
    return x == math.inf


@implements(np.isneginf)
def isneginf(x: Symbol, out: None = None) -> Symbol:
    return x == -math.inf


@implements(np.nan_to_num)
def nan_to_num(
    x: Symbol,
    copy: Literal[True] = True,
    nan: Operand = 0.0,
    posinf: Operand = None,
    neginf: Operand = None,
) -> Symbol:
    if not is_float(x.dtype):
        return x
    most = float(limits_of(x.dtype).max)
    y = where(isposinf(x), most if posinf is None else posinf, where(x != x, nan, x))
    return where(isneginf(x), -most if neginf is None else neginf, y).astype(x.dtype)


@implements(np.isclose)
def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Symbol:
    graph = graph_among([a, b, rtol, atol])
    x, y, rtol, atol = (v if is_number(v) else lift(graph, v) for v in (a, b, rtol, atol))
    y = y * 1.0 if is_number(y) else inexact(y)
    is_near = (abs(x - y) <= atol + rtol * abs(y)) & (abs(y) < math.inf)
    close: Symbol = lift(graph, is_near | (x == y))
    return close | ((x != x) & (y != y)) if equal_nan else close


@implements(np.allclose)
def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Symbol:
    return isclose(a, b, rtol, atol, equal_nan).all()


@implements(np.array_equal)
def array_equal(a1: Symbol, a2: Symbol, equal_nan: bool = False) -> Symbol:
    if a1.ndim != a2.ndim:
        return a1.graph.constant(False)
    shared = tuple(slice(smaller(m, n)) for m, n in zip(a1.lengths, a2.lengths, strict=True))
    x, y = a1[shared], a2[shared]
    same = ((x == y) | ((x != x) & (y != y) & bool(equal_nan))).all()
    for m, n in zip(a1.lengths, a2.lengths, strict=True):
        same = same & (m == n)
    return same


@implements(np.select)
def select(
    condlist: Sequence[Symbol], choicelist: Sequence[Operand], default: Operand = 0
) -> Symbol:
    if len(condlist) != len(choicelist) or not condlist:
        raise InputError(
            f"takes a choice for each of {len(condlist)} conditions, and at least one."
        )
    if wrong := [condition.dtype for condition in condlist if condition.dtype != BOOL]:
        raise InputError(f"the conditions must be bool, not {wrong[0]}.")
    result, *choices = common(default, *choicelist, like=condlist[0])
    for condition, choice in zip(condlist[::-1], choices[::-1], strict=True):
        result = where(condition, choice, result)
    return result


@implements(np.sinc)
def sinc(x: Symbol) -> Symbol:
    angle = math.pi * widen(inexact(x))
    # The series stands in at 0, where its derivatives are the function's too.
    y = where(x == 0, 1 - angle * angle / 6, transcendental.SinOperator()(angle) / angle)
    return y.astype(inexact(x).dtype)


@implements(np.polyval)
def polyval(p: Symbol, x: Symbol) -> Symbol:
    check_rank(p, 1)
    y = imag(x)
    for power in range(fixed_length(p, 0)):
        y = y * x + p[power]
    return y
