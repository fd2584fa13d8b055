"""Formulas evaluated on symbolic sizes, which is how exported shape arithmetic disappears."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from serrano_py.core import assumptions
from serrano_py.core.dtypes import BOOL, INT64, Array
from serrano_py.core.sizes import Dim
from serrano_py.scalar.expression import Scalar, ordered


class _UndecidedError(Exception):
    """The result is no size, or depends on what is not known yet."""


def evaluate(roots: Sequence[Scalar], arrays: Sequence[Array]) -> list[Array] | None:
    """The roots as arrays of sizes, or None if they are not."""
    order = ordered(roots)
    if any(part.dtype != BOOL and part.dtype.kind != "i" for part in order):
        return None
    broadcast = np.broadcast_arrays(*(array.astype(object) for array in arrays))
    results = [np.empty(broadcast[0].shape, object) for _ in roots]
    try:
        for index in np.ndindex(broadcast[0].shape):
            values = _element(order, [array.item(index) for array in broadcast])
            for result, root in zip(results, roots, strict=True):
                result[index] = values[root]
    except _UndecidedError:
        return None
    return results


def _element(order: list[Scalar], arguments: list[Dim]) -> dict[Scalar, Dim]:
    values: dict[Scalar, Dim] = {}
    for part in order:
        args = [values[arg] for arg in part.args]
        if part.primitive == "argument":
            value = arguments[part.detail]
        elif part.primitive == "constant":
            value = part.detail.item()
        elif part.primitive == "cast":
            value = (
                not _decided(assumptions.is_equal(args[0], 0)) if part.dtype == BOOL else args[0]
            )
        elif part.primitive in _FORMS and (part.dtype == BOOL or part.primitive not in _LOGIC):
            value = _FORMS[part.primitive](*args)
        else:
            raise _UndecidedError
        if part.dtype != BOOL and (part.dtype != INT64 or isinstance(value, int)):
            limits = np.iinfo(part.dtype)  # arithmetic that wraps around is left to the kernels
            if _less(value, int(limits.min)) or _less(int(limits.max), value):
                raise _UndecidedError
        values[part] = int(value) if isinstance(value, bool) else value
    return values


def _decided(answer: bool | None) -> bool:
    if answer is None:
        raise _UndecidedError
    return answer


def _less(a: Dim, b: Dim) -> bool:
    return _decided(assumptions.is_less(a, b))


def _abs(a: Dim) -> Dim:
    return -a if _less(a, 0) else a


def _divide(a: Dim, b: Dim) -> Dim:
    if b == 0 or assumptions.is_equal(b, 0):
        raise _UndecidedError
    magnitude = _abs(a) // _abs(b)
    return magnitude if _less(a, 0) == _less(b, 0) else -magnitude


_LOGIC = ("and", "or", "xor")
_FORMS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "abs": _abs,
    "divide": _divide,
    "remainder": lambda a, b: a - _divide(a, b) * b,
    "maximum": assumptions.maximum,
    "minimum": assumptions.minimum,
    "less": _less,
    "less_equal": lambda a, b: not _less(b, a),
    "equal": lambda a, b: _decided(assumptions.is_equal(a, b)),
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "where": lambda condition, a, b: a if condition else b,
    "guided": lambda value, *_: value,
}
