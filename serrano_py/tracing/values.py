"""What a handle stands for at one moment: a symbol, a complex pair of them, or NumPy's own value.

Whatever follows from constants alone is left to NumPy, and stays a real array until it meets a
symbol. So all of NumPy works on constants, and Python may count and branch with them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.complexes.pairs import Complex
from serrano_py.operators.views import IdentityOperator

Symbolic: TypeAlias = Symbol | Complex
Value: TypeAlias = Any


def is_symbolic(value: Value) -> bool:
    return type(value) is Symbol or type(value) is Complex


def parts_of(value: Symbolic) -> list[Symbol]:
    """The real symbols that it is made of, which is all that graphs and loops know."""
    return [value.real, value.imag] if isinstance(value, Complex) else [value]


def rebuilt(like: Value, parts: Iterator[Any]) -> Value:
    """The inverse of `parts_of`, from the next one or two `parts`."""
    return Complex(next(parts), next(parts)) if isinstance(like, Complex) else next(parts)


def each_in(function: Callable[[Any], Any], operand: Any) -> Any:
    """`operand`, with `function` applied to whatever is in its sequences, dicts and slices."""
    kind = type(operand)
    if kind is dict:
        return {key: each_in(function, item) for key, item in operand.items()}
    if kind is slice:
        return slice(function(operand.start), function(operand.stop), function(operand.step))
    if kind is list or issubclass(kind, tuple):
        items = [each_in(function, item) for item in operand]
        return items if isinstance(operand, list) else getattr(kind, "_make", tuple)(items)
    return function(operand)


def all_in(operand: Any) -> list[Any]:
    found: list[Any] = []
    each_in(found.append, operand)
    return found


def snapshot(operand: Any) -> Any:
    """`operand` with copies of its arrays. A view is taken again later, when they may differ."""
    return each_in(lambda x: x.copy() if type(x) is np.ndarray else x, operand)


def as_number(value: Symbolic) -> Symbolic:
    """`value.item()`: a new symbol, which takes the dtype of what it meets."""
    dtype = np.dtype(type(parts_of(value)[0].dtype.type().item()))
    parts = [IdentityOperator()(x.astype(dtype)) for x in parts_of(value)]
    for x in parts:
        x.is_number = True
    number: Symbolic = rebuilt(value, iter(parts))
    return number
