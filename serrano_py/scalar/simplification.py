"""Rewrites of formulas that keep every result, NaN and the sign of zero included."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from serrano_py.core.dtypes import BOOL, is_float
from serrano_py.core.errors import InputError
from serrano_py.scalar import numpy_form
from serrano_py.scalar.expression import (
    ROW_REDUCTIONS,
    Scalar,
    binary,
    constant,
    node,
    rewrite,
    where,
)


def simplified(roots: Sequence[Scalar]) -> tuple[Scalar, ...]:
    """`roots` for a kernel: constants folded, and derivatives left behind."""
    return _simplified(tuple(roots))


@functools.lru_cache(maxsize=1024)
def _simplified(roots: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
    return rewrite(roots, _simplify)


def _simplify(old: Scalar, args: tuple[Scalar, ...]) -> Scalar | None:
    if old.primitive == "guided":
        return args[0]
    constants = [arg.primitive == "constant" for arg in args]
    if not any(constants) or old.primitive in ROW_REDUCTIONS:
        return None
    if all(constants):
        return _folded(node(old.primitive, args, old.dtype, old.detail))
    if old.primitive == "power":
        return binary("power", *args)
    if old.primitive == "where":
        return where(*args)
    if old.primitive in ("and", "or") and old.dtype == BOOL:
        known, other = args if constants[0] else args[::-1]
        return other if known.detail == (old.primitive == "and") else known
    if old.primitive == "multiply" and constants[1] and args[1].detail == 1:
        return args[0]
    if old.primitive == "divide" and constants[1] and _has_exact_reciprocal(args[1]):
        return args[0] * constant(1 / args[1].detail, old.dtype)
    return None


def _folded(expression: Scalar) -> Scalar | None:
    try:
        with np.errstate(all="ignore"):
            return constant(numpy_form.evaluate([expression], [], ())[0], expression.dtype)
    except InputError:
        return None  # it is the run's error, if the run gets here


def _has_exact_reciprocal(x: Scalar) -> bool:
    fraction, exponent = math.frexp(x.detail)
    return is_float(x.dtype) and abs(fraction) == 0.5 and abs(exponent) < 100
