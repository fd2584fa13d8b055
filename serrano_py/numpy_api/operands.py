"""Operands as symbols of one graph and one type, and the few steps that every family takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from serrano_py.core.dtypes import FLOAT64, INT64, is_float, promoted
from serrano_py.core.errors import InputError
from serrano_py.core.settings import Traced, axes_in, axis_in, integer, integers
from serrano_py.numpy_api.lengths import OpenAxis, typed_operands
from serrano_py.operators import arithmetic, creation, joining, logic, views
from serrano_py.operators.requirements import require as require

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

#: A symbol, an array, a list, or a Python number, which takes the dtype of what it meets.
Operand: TypeAlias = Any
#: An int, or a symbol that acts as one.
Length: TypeAlias = Any
Axes: TypeAlias = int | Sequence[int] | None

_WITH_DTYPE = (Traced, np.ndarray, np.generic)


def _traced_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, Traced):
            yield value
        elif isinstance(value, list | tuple):
            yield from _traced_in(value)


def holds_symbols(*values: Any) -> bool:
    return any(True for _ in _traced_in(values))


def is_complex(value: Any) -> bool:
    """Whether it is a complex number or array, traced or not, or a list that holds one."""
    if isinstance(value, _WITH_DTYPE):
        return value.dtype.kind == "c"
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    return isinstance(value, complex)


def is_complex_dtype(dtype: Any) -> bool:
    try:
        return dtype is not None and np.dtype(dtype).kind == "c"
    except (TypeError, ValueError):  # whoever uses it says that it is no dtype
        return False


def graph_among(values: Sequence[Any]) -> Graph:
    """The graph of the first symbol, however deep in lists. An axis may name another graph's."""
    symbols = (x for x in _traced_in(values) if not isinstance(x, OpenAxis))
    first = next(symbols, None)
    graph: Graph = (next(_traced_in(values)).source if first is None else first).graph
    return graph


def lift(graph: Graph, value: Operand) -> Symbol:
    """What `np.asarray` would make of `value`, as a symbol."""
    if isinstance(value, list | tuple) and holds_symbols(value):
        return joining.StackOperator()(*common(*(lift(graph, item) for item in value)))
    return graph.lift(value)


def common(*operands: Operand, like: Symbol | None = None) -> list[Symbol]:
    """The operands in the type that NumPy promotes them to. `like` serves if none is a symbol."""
    graph = graph_among([like, *operands])
    given = [lift(graph, x) if isinstance(x, list | tuple) else x for x in operands]
    symbols = typed_operands(graph, arithmetic.AddOperator(), given)
    dtype = promoted(*(x.dtype for x in symbols))
    return [x.astype(dtype) for x in symbols]


def cast(x: Symbol, dtype: Any) -> Symbol:
    """`x` in the `dtype` that a caller has asked for, if any."""
    return x if dtype is None else x.astype(dtype)


def inexact(x: Symbol) -> Symbol:
    return x if is_float(x.dtype) else x.astype(FLOAT64)


def where(condition: Operand, a: Operand, b: Operand) -> Symbol:
    return graph_among([condition, a, b]).apply(logic.WhereOperator(), [condition, a, b])[0]


def larger(a: Operand, b: Operand) -> Any:
    """Of symbols or lengths. That of two ints is an int."""
    return arithmetic.MaxOperator()(a, b) if holds_symbols(a, b) else max(a, b)


def smaller(a: Operand, b: Operand) -> Any:
    """Of symbols or lengths. That of two ints is an int."""
    return arithmetic.MinOperator()(a, b) if holds_symbols(a, b) else min(a, b)


def steps(like: Symbol, count: Length) -> Symbol:
    """0, 1, ... up to `count`, in the graph of `like`."""
    return like.record(creation.RangeOperator(count, dtype=INT64), [])[0]


def spread(x: Symbol, shape: Sequence[Length]) -> Symbol:
    """`x` broadcast against `shape`."""
    return views.BroadcastOperator(shape)(x)


def length(x: Symbol, axis: int) -> Length:
    return x.graph.length(x, axis_of(x, axis))


def count(x: Symbol, axis: Axes) -> Length:
    """How many elements a reduction over `axis` takes for each of its results."""
    return math.prod(length(x, each) for each in axes_of(x, axis))


def resized(x: Symbol, axis: int, *lengths: Length) -> list[Length]:
    """The shape of `x`, with these lengths in place of one axis."""
    axis, shape = axis_of(x, axis), x.lengths
    return [*shape[:axis], *lengths, *shape[axis + 1 :]]


def along(x: Symbol, axis: int, index: Any) -> Symbol:
    """`x` indexed on one axis."""
    return x[(*[slice(None)] * axis_of(x, axis), index)]


def axis_of(x: Symbol, axis: int) -> int:
    return axis_in(integer(axis, "axis"), x.ndim)


def axes_of(x: Symbol, axis: Axes) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else axes_in(integers(axis, "axis"), x.ndim)


def on_axis(x: Symbol, axis: int | None) -> tuple[Symbol, int]:
    """`x` and an axis counted from its front. With none, NumPy works on the flattened array."""
    return (x.reshape(-1), 0) if axis is None else (x, axis_of(x, axis))


def is_single(value: Any) -> bool:
    """Whether an argument is one item, as opposed to a sequence of them."""
    return isinstance(value, str) or getattr(value, "ndim", 1) == 0 or not np.iterable(value)


def listed(value: Any) -> list[Any]:
    """The items of an argument that may also be given as one item alone."""
    return [value] if is_single(value) else list(value)


def fixed_length(x: Symbol, axis: int) -> int:
    """The length of an axis that decides how many nodes or results there are."""
    if not isinstance(found := length(x, axis), int):
        raise InputError(f"axis {axis} of {x.shape} must have a fixed length.")
    return found


def check_rank(x: Symbol, least: int, most: float = math.inf) -> None:
    if not least <= x.ndim <= most:
        span = f"at least {least}" if most == math.inf else f"{least} to {most}"
        raise InputError(f"takes {least if least == most else span} axes, not the shape {x.shape}.")
