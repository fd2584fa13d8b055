"""Derivatives of formulas, which are formulas again."""

import math
from collections.abc import Callable, Sequence

from serrano_py.core.dtypes import is_float
from serrano_py.scalar import primitives as p
from serrano_py.scalar.expression import (
    ORDERS,
    ROUNDINGS,
    Operand,
    Scalar,
    argument,
    cast,
    common,
    node,
    ordered,
    rewrite,
    substitute,
    where,
)

Partials = Sequence["Operand | None"]

_GUARD = "guard"


def guided(value: Scalar, inputs: Sequence[Scalar], derivative: Callable[..., Partials]) -> Scalar:
    """`value` with a custom derivative: `derivative(value, *inputs)`, not that of its parts.

    The partials are stored in the node as its *guide*, which `simplified` drops for a kernel.
    """
    partials = derivative(*_placeholders([value, *inputs]))
    guide = tuple(None if each is None else common(each, value)[0] for each in partials)
    return node("guided", (value, *inputs), value.dtype, guide)


def _placeholders(values: Sequence[Scalar]) -> list[Scalar]:
    return [argument(index, value.dtype) for index, value in enumerate(values)]


def adjoints(root: Scalar, seed: Scalar) -> dict[Scalar, Scalar]:
    """`seed` times the derivative of `root` by each part of it that has one.

    This is reverse mode, as between a graph's nodes, so one formula gives what several nodes do.
    """
    totals = {root: cast(seed, root.dtype)} if is_float(root.dtype) else {}
    for y in reversed(ordered([root])):
        if y in totals and y.args and y.primitive not in ROUNDINGS:
            for x, g in zip(y.args, _through(y, totals[y]), strict=True):
                if g is not None and is_float(x.dtype):
                    g = cast(g, x.dtype)
                    totals[x] = totals[x] + g if x in totals else g
    return totals


def chained(g: Scalar, partial: Operand) -> Scalar:
    """The chain rule's product, in which a zero outweighs what would make it NaN.

    A gradient of 0 stays 0 whatever the partial, so what a mask left out adds nothing. A partial of
    0 stops an infinite gradient, as the squares under a norm stop its root's, but not a NaN. Any
    other product is left alone: that of 0 and a finite number has a derivative that is not 0.
    """
    if isinstance(partial, int) and abs(partial) == 1:
        return g if partial == 1 else -g
    g, partial = common(g, partial)
    is_flat = (partial == 0) & (abs(g) == math.inf)
    return guard(is_unused(partial, g) | is_flat, 0, g * partial)


def is_unused(x: Scalar, g: Scalar) -> Scalar:
    """Whether `x` is infinite or NaN where the gradient `g` is 0."""
    return (g == 0) & ~(abs(x) < math.inf)


def unguarded(root: Scalar) -> Scalar:
    """A derivative as people write it, without its care for infinities and NaNs."""
    return rewrite([root], lambda old, args: args[2] if is_guard(old) else None)[0]


def is_guard(x: Scalar) -> bool:
    return x.primitive == "where" and x.detail == _GUARD


def guard(condition: Scalar, special: float, value: Scalar) -> Scalar:
    """A `where` for infinities and NaNs alone, marked so that `unguarded` finds it."""
    return node("where", (condition, *common(special, value)), value.dtype, _GUARD)


def _through(y: Scalar, g: Scalar) -> Sequence[Scalar | None]:
    """The gradient for each argument of `y`. A side that it did not choose gets exactly 0."""
    match y.primitive, y.args:
        case "where", (condition, _, _):
            at_a_tie = _off_kink(g, *condition.args) if condition.primitive in ORDERS else g
            first, second = (g, at_a_tie) if condition.primitive == "less" else (at_a_tie, g)
            return None, where(condition, first, 0), where(condition, 0, second)
        case "maximum", (a, b):
            return _share(g, a, b), _share(g, b, a)
        case "minimum", (a, b):
            return _share(g, b, a), _share(g, a, b)
        case "guided", (_, *inputs):
            actual = dict(zip(_placeholders([y, *inputs]), [y, *inputs], strict=True))
            guide = (None if each is None else substitute([each], actual)[0] for each in y.detail)
            partials: Partials = [None, *guide]
        case _:
            partials = _PARTIALS[y.primitive](y, *y.args)
    return [None if partial is None else chained(g, partial) for partial in partials]


def _share(g: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """The part of a maximum's gradient that goes to `a`: half of it on a tie."""
    return where(a < b, 0, _off_kink(where(a == b, 0.5 * g, g), a, b))


def _off_kink(g: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """`g`, but 0 where it is infinite at a tie.

    A clamp before a square root is there to avoid its pole, so it must not pass that infinity on.
    """
    return guard((a == b) & (abs(g) == math.inf), 0, g) if is_float(a.dtype) else g


def _factor(a: Scalar, b: Scalar) -> Scalar:
    """The partial of a * b by `a`, which is b. It is NaN where b is 0 and a is not finite.

    The product is NaN there, and a partial of 0 would hide where that came from.
    """
    return b if a is b else guard(is_unused(a, b), math.nan, b)


def _power(y: Scalar, a: Scalar, b: Scalar) -> Partials:
    lowered = b.detail - 1 if b.primitive == "constant" else b - 1
    return where(b == 0, 0, b * a**lowered), where((a == 0) & (b >= 0), 0, y * p.log(a))


def _erf(exp: Callable[[Scalar], Scalar]) -> Callable[..., Partials]:
    return lambda y, x: [2 / math.sqrt(math.pi) * exp(-x * x)]


_PARTIALS: dict[str, Callable[..., Partials]] = {
    "cast": lambda y, x: [1],
    "negative": lambda y, x: [-1],
    "abs": lambda y, x: [where(x > 0, 1, where(x < 0, -1, y))],
    "add": lambda y, a, b: [1, 1],
    "subtract": lambda y, a, b: [1, -1],
    "multiply": lambda y, a, b: [_factor(a, b), _factor(b, a)],
    "divide": lambda y, a, b: [1 / b, -y / b],
    "remainder": lambda y, a, b: [1, -p.round_even((a - y) / b)],
    "power": _power,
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
