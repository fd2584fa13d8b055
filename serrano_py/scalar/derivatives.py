"""Derivatives of formulas, which are formulas again."""

import math
from collections.abc import Callable, Sequence

from serrano_py.core.dtypes import is_float
from serrano_py.scalar import primitives as p
from serrano_py.scalar.expression import (
    ROUNDINGS,
    Operand,
    Scalar,
    argument,
    cast,
    common,
    node,
    ordered,
    substitute,
    where,
)

Partials = Sequence["Operand | None"]


def guided(value: Scalar, inputs: Sequence[Scalar], derivative: Callable[..., Partials]) -> Scalar:
    """`value`, to be differentiated by `derivative(value, *inputs)` and not through its parts."""
    partials = derivative(*_placeholders([value, *inputs]))
    guide = tuple(None if each is None else common(each, value)[0] for each in partials)
    return node("guided", (value, *inputs), value.dtype, guide)


def _placeholders(values: Sequence[Scalar]) -> list[Scalar]:
    return [argument(index, value.dtype) for index, value in enumerate(values)]


def tangent(root: Scalar, leaf: Scalar, seed: Scalar) -> Scalar | None:
    """`seed` times the derivative of `root` by `leaf`, or None where that is zero throughout.

    Between single numbers forward mode and reverse mode agree, and forward mode never multiplies
    by the derivative of a branch that `where` did not take, which may be a NaN.
    """
    tangents: dict[Scalar, Scalar] = {leaf: cast(seed, leaf.dtype)}
    for part in ordered([root]):
        incoming = [tangents.get(arg) for arg in part.args]
        if not is_float(part.dtype) or part.primitive in ROUNDINGS:
            continue
        if part.primitive == "guided":
            incoming = incoming[1:]
        if any(each is not None for each in incoming):
            found = _chain(part, incoming)
            if found is not None:
                tangents[part] = cast(found, part.dtype)
    return tangents.get(root)


def _chain(y: Scalar, incoming: list[Scalar | None]) -> Scalar | None:
    if y.primitive == "where":
        _, a, b = (0 if each is None else each for each in incoming)
        return where(y.args[0], a, b)
    if y.primitive == "guided":
        values = [y, *y.args[1:]]
        actual = dict(zip(_placeholders(values), values, strict=True))
        partials: Partials = [
            None if each is None else substitute([each], actual)[0] for each in y.detail
        ]
    else:
        partials = _PARTIALS[y.primitive](y, *y.args)
    total = None
    for change, partial in zip(incoming, partials, strict=True):
        if change is not None and partial is not None:
            unit = partial if isinstance(partial, int) else None
            term = change if unit == 1 else -change if unit == -1 else change * partial
            total = term if total is None else total + term
    return total


def _share(a: Scalar, b: Scalar) -> Scalar:
    """The part of a maximum's gradient that goes to `a`: half of it on a tie."""
    return where(a == b, 0.5, cast(~(a < b), a.dtype))


def _power(y: Scalar, a: Scalar, b: Scalar) -> Partials:
    lowered = b.detail - 1 if b.primitive == "constant" else b - 1
    return where(b == 0, 0, b * a**lowered), where((a == 0) & (b >= 0), 0, y * p.log(a))


def _erf(exp: Callable[[Scalar], Scalar]) -> Callable[..., Partials]:
    return lambda y, x: [2 / math.sqrt(math.pi) * exp(-x * x)]


_PARTIALS: dict[str, Callable[..., Partials]] = {
    "cast": lambda y, x: [1],
    "negative": lambda y, x: [-1],
    "abs": lambda y, x: [cast(x > 0, x.dtype) - cast(x < 0, x.dtype)],
    "add": lambda y, a, b: [1, 1],
    "subtract": lambda y, a, b: [1, -1],
    "multiply": lambda y, a, b: [b, a],
    "divide": lambda y, a, b: [1 / b, -y / b],
    "remainder": lambda y, a, b: [1, -p.round_even((a - y) / b)],
    "power": _power,
    "maximum": lambda y, a, b: [_share(a, b), _share(b, a)],
    "minimum": lambda y, a, b: [_share(b, a), _share(a, b)],
    "sqrt": lambda y, x: [0.5 / y],
    "exp": lambda y, x: [y],
    "fast_exp": lambda y, x: [y],
    "expm1": lambda y, x: [p.exp(x)],
    "log": lambda y, x: [1 / x],
    "log1p": lambda y, x: [1 / (1 + x)],
    "tanh": lambda y, x: [1 - y * y],
    "fast_tanh": lambda y, x: [1 - y * y],
    "erf": _erf(p.exp),
    "fast_erf": _erf(p.fast_exp),
    "sin": lambda y, x: [p.cos(x)],
    "cos": lambda y, x: [-p.sin(x)],
    "tan": lambda y, x: [1 + y * y],
    "asin": lambda y, x: [1 / p.sqrt((1 - x) * (1 + x))],
    "acos": lambda y, x: [-1 / p.sqrt((1 - x) * (1 + x))],
    "atan": lambda y, x: [1 / (1 + x * x)],
    "sinh": lambda y, x: [p.cosh(x)],
    "cosh": lambda y, x: [p.sinh(x)],
    "asinh": lambda y, x: [1 / p.cosh(y)],
    "acosh": lambda y, x: [1 / (p.sqrt(x - 1) * p.sqrt(x + 1))],
    "atanh": lambda y, x: [1 / ((1 - x) * (1 + x))],
}
