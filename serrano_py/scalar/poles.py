"""Where a formula's slope is infinite, and whether its result depends on a part at all."""

from __future__ import annotations

import math
from collections.abc import Container

from serrano_py.core.dtypes import is_float
from serrano_py.scalar.expression import ROUNDINGS, Scalar, argument, ordered, substitute


def pole_of(y: Scalar) -> tuple[Scalar, Scalar] | None:
    """The argument by which the derivative of `y` can be infinite, and a test of whether it is."""
    match y.primitive, y.args:
        case ("sqrt" | "log", (x,)) | ("divide", (_, x)):
            return x, x == 0
        case "log1p", (x,):
            return x, x == -1
        case "asin" | "acos" | "acosh" | "atanh", (x,):
            return x, abs(x) == 1
        case "power", (x, exponent) if exponent.primitive != "constant" or exponent.detail < 1:
            return x, (x == 0) & (exponent < 1) & (exponent != 0)
        case "guided", (_, x) if _is_reciprocal(slope := y.detail[0]):
            actual = {argument(index, each.dtype): each for index, each in enumerate([y, x])}
            return x, ~(abs(substitute(slope.args[1:], actual)[0]) > 0)
    return None


def _is_reciprocal(x: Scalar | None) -> bool:
    return x is not None and x.primitive == "divide" and x.args[0].primitive == "constant"


def dependence(root: Scalar, seed: Scalar, varying: Container[Scalar]) -> dict[Scalar, Scalar]:
    """For each part of `root`, whether `root` would notice a small change of it, if `seed` holds.

    This is reverse mode on bools. It differs from "the derivative is not 0" at a stationary point:
    cos(y) depends on y even at 0. Only a choice or a rounding cuts a part off, or else a factor of
    0 or a term of -inf that is not itself among the `varying` parts.
    """
    found = {root: seed}
    for y in reversed(ordered([root])):
        if y in found and y.primitive not in ROUNDINGS:
            for x, passes in zip(y.args, _passes(y, varying), strict=True):
                if passes is not False and is_float(x.dtype):
                    matters = found[y] if passes is True else found[y] & passes
                    found[x] = found[x] | matters if x in found else matters
    return found


def _passes(y: Scalar, varying: Container[Scalar]) -> list[Scalar | bool]:
    match y.primitive, y.args:
        case "where", (condition, _, _):
            return [False, condition, ~condition]
        case "maximum", (a, b):
            return [a >= b, b >= a]
        case "minimum", (a, b):
            return [a <= b, b <= a]
        case "add", (a, b):
            return [b in varying or b != -math.inf, a in varying or a != -math.inf]
        case "multiply", (a, b):
            return [b in varying or b != 0, a in varying or a != 0]
        case "divide", (a, _):
            return [True, a in varying or a != 0]
        case "guided", _:
            return [False, *(partial is not None for partial in y.detail)]
    return [True] * len(y.args)
