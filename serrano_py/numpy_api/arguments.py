"""Arguments that NumPy is strict about, and that an operator would round, wrap or broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import INT64, as_dtype
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced, integer
from serrano_py.numpy_api.operands import (
    Length,
    Operand,
    cast,
    common,
    graph_among,
    holds_symbols,
    is_single,
    lift,
    require,
)

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol


def whole(value: Any, name: str) -> Length:
    """An int, or a symbol of one int64, so that arithmetic on it cannot wrap."""
    if not isinstance(value, Traced):
        return integer(value, name)
    symbol: Any = value
    if symbol.dtype.kind not in "iu" or not is_single(symbol):
        raise InputError(f"{name} must be an integer, not {symbol!r}.")
    return symbol if symbol.dtype == INT64 else symbol.astype(INT64)


def as_indices(x: Symbol, name: str, kinds: str = "iub") -> Symbol:
    """`x` as int64, if its dtype is of these kinds or it is empty: `[]` is lifted as floats."""
    if x.dtype.kind not in kinds and x.spec.size != 0:
        raise InputError(f"{name} must be integers, not {x.dtype}.")
    return x.astype(INT64)


def converted(graph: Graph, value: Operand, dtype: Any) -> Symbol:
    """`np.asarray(value, dtype)`, which casts an array but refuses a number that does not fit."""
    if dtype is None or holds_symbols(value) or not isinstance(value, int | float | list | tuple):
        return cast(lift(graph, value), dtype)
    try:
        array = np.asarray(value, as_dtype(dtype))
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{error}.") from None
    return graph.lift(array)


def in_one_type(
    operands: Sequence[Operand], dtype: Any, casting: Literal["safe", "same_kind"]
) -> list[Symbol]:
    """The operands in their common type, or in a `dtype` that the rule lets each be cast to."""
    if dtype is None:
        return common(*operands)
    symbols = [lift(graph_among(operands), x) for x in operands]
    for x in symbols:
        if not np.can_cast(x.dtype, as_dtype(dtype), casting):
            raise InputError(
                f"cannot cast {x.dtype} to {as_dtype(dtype)} by the rule {casting!r}: use astype."
            )
    return [x.astype(dtype) for x in symbols]


def require_shape(x: Symbol, lengths: Sequence[Length], problem: str) -> Symbol:
    """`x`, which must have exactly these lengths. Open ones are compared in the run."""
    x = require(x, x.ndim == len(lengths), problem)
    for own, wanted in zip(x.lengths, lengths, strict=True):
        x = require(x, own == wanted, problem)
    return x.reshape(lengths)
