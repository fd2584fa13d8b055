"""Transcendental functions of vectors.

Each reduces its argument to a short interval and takes a polynomial there. The coefficients come
from `tests/backends/cpu/fit.py`, and `sweep.py` beside it checks the error bounds. These hold
whether or not `fma` rounds twice, and no lane's result depends on another lane. The C library
takes huge arguments, one lane at a time, and stands in for the two forms that need a fused `fma`
on a processor without one.
"""

from __future__ import annotations

from collections.abc import Callable

from serrano_py.backends.cpu.mathematics import (
    division,
    exponentials,
    logarithms,
    powers,
    trigonometry,
)
from serrano_py.backends.cpu.mathematics.exponentials import exp_of_nonpositive
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import FLOAT32, FLOAT64

__all__ = ["apply", "exp_of_nonpositive"]

_ANY_FLOAT: dict[str, Callable[..., Value]] = {
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "erf": exponentials.erf,
    "log": logarithms.log,
    "log1p": logarithms.log1p,
    "asinh": logarithms.asinh,
    "acosh": logarithms.acosh,
    "atanh": logarithms.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "pow": powers.power,
    "fmod": division.fmod,
}
_FLOAT32: dict[str, Callable[..., Value]] = {
    **_ANY_FLOAT,
    "fast_exp": exponentials.fast_exp,
    "fast_tanh": exponentials.fast_tanh,
    "fast_erf": exponentials.fast_erf,
}
_FORMS = {FLOAT32: _FLOAT32, FLOAT64: _ANY_FLOAT}


def apply(name: str, *arguments: Value) -> Value:
    """The function that C calls `name`, or its fast form."""
    operands = arguments[0].fn.unify(*arguments)
    forms = _FORMS[operands[0].dtype]
    return (forms.get(name) or forms[name.removeprefix("fast_")])(*operands)
