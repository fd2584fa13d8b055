"""Loops: one node on symbols, however many iterations, and Python's own loop on arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, overload

import numpy as np
from numpy import ndarray
from typing_extensions import TypeVar

from serrano_py.core.annotations import SupportsDLPack
from serrano_py.core.dtypes import Array, DType, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.inference import blaming, spec_of
from serrano_py.core.specs import TensorSpec
from serrano_py.core.tensor import as_array
from serrano_py.graph import loops, scans
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.lengths import OpenAxis, is_number
from serrano_py.operators.random import drawing_in
from serrano_py.scalar.expression import Scalar

#: What a step gives back: a tensor or a tuple of them, which is also what the loop then gives.
Carry = TypeVar("Carry", default=Any)
Stacked = TypeVar("Stacked", default=Any)
Plain: TypeAlias = SupportsDLPack | np.generic | float | OpenAxis
Group: TypeAlias = tuple[Any, ...] | list[Any] | None


@overload
def scan(
    step: Callable[[Symbol, Symbol], tuple[Symbol, Stacked]],
    initial: Symbol | Plain,
    xs: Symbol,
    reverse: bool = False,
) -> tuple[Symbol, Stacked]: ...
@overload
def scan(
    step: Callable[[Any, Symbol], tuple[Carry, Stacked]],
    initial: Group,
    xs: Symbol,
    reverse: bool = False,
) -> tuple[Carry, Stacked]: ...
@overload
def scan(
    step: Callable[[Any, Any], tuple[Carry, Stacked]],
    initial: Symbol | Plain | Group,
    xs: SupportsDLPack | Group,
    reverse: bool = False,
) -> tuple[Carry, Stacked]: ...
def scan(step: Callable[..., Any], initial: Any, xs: Any, reverse: bool = False) -> Any:
    """The last carry and the stacked ys of `carry, y = step(carry, x)`, for each row x of `xs`.

    A carry, `xs` and a y are each a tensor or a tuple of them, and a y may be None. A carry keeps
    its shape and dtype. `ys[i]` belongs to `xs[i]`, even if `reverse` starts from the last row.
    """
    if not callable(step):
        raise InputError("scan: step is a callable that takes the carry and a row.")
    count, y = len(_leaves(initial)), None
    is_grouped = _is_group(initial) or _is_group(xs)

    def iteration(*values: Any) -> list[Any]:
        nonlocal y
        grouped = (
            (_like(initial, values[:count]), _like(xs, values[count:])) if is_grouped else values
        )
        pair = step(*grouped)
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise InputError(f"scan: step must return a pair of the carry and a y, not {pair!r}.")
        carry, y = pair
        if (
            not is_grouped and type(carry) is ndarray
        ):  # the usual loop on arrays: nothing to regroup
            return [carry, *_leaves(y)]
        return [*_next_carry("scan", initial, carry, values[:count]), *_leaves(y)]

    def on_arrays() -> Sequence[Any]:
        return _scan_arrays(
            iteration, _leaves(initial), [as_array(x) for x in _leaves(xs)], reverse
        )

    def on_symbols(graph: Graph) -> Sequence[Symbol]:
        scanned = [graph.lift(x) for x in _leaves(xs)]
        return _typing_numbers(
            graph, initial, iteration, lambda first, body: scans.scan(body, first, scanned, reverse)
        )

    if not _leaves(xs):
        raise InputError("scan: xs holds no tensor. To repeat n times, scan F.range(n).")
    results = _either_way([initial, xs], on_arrays, on_symbols)
    return _like(initial, results[:count]), _like(y, results[count:])


@overload
def while_loop(
    condition: Callable[[Symbol], Symbol], body: Callable[[Symbol], Symbol], initial: Symbol
) -> Symbol: ...
@overload
def while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Carry], initial: Plain | Group
) -> Carry: ...
def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any) -> Any:
    """The carry after `carry = body(carry)` has run for as long as `condition(carry)` is nonzero.

    The carry is a tensor or a tuple of them. Each keeps its dtype and rank, and its lengths may
    change. There is no gradient: `scan` has one.
    """
    if not callable(condition) or not callable(body):
        raise InputError("while_loop: condition and body are callables that take the carry.")

    def holds(*carry: Any) -> Any:
        return condition(_like(initial, carry))

    def iteration(*carry: Any) -> list[Any]:
        return _next_carry("while_loop", initial, body(_like(initial, carry)), carry)

    def on_symbols(graph: Graph) -> Sequence[Symbol]:
        return _typing_numbers(
            graph,
            initial,
            iteration,
            lambda first, body: loops.while_loop(graph, holds, body, first),
        )

    results = _either_way(
        [initial], lambda: _repeat_arrays(holds, iteration, _leaves(initial)), on_symbols
    )
    return _like(initial, results)


# Tuples of tensors.


def _is_group(value: Any) -> bool:
    """A list of numbers is one tensor."""
    if isinstance(value, list):
        return any(_is_group(item) or not _is_plain(item) for item in value)
    return value is None or isinstance(value, tuple)


def _is_plain(item: Any) -> bool:
    return isinstance(item, list | int | float | np.generic)


def _leaves(value: Any) -> list[Any]:
    if type(value) is ndarray:
        return [value]
    return [x for item in value or () for x in _leaves(item)] if _is_group(value) else [value]


def _like(pattern: Any, leaves: Iterable[Any]) -> Any:
    """`leaves`, grouped as those of `pattern` are."""
    supply: Iterator[Any] = iter(leaves)
    if not _is_group(pattern):
        return next(supply)
    items = [_like(item, supply) for item in pattern or ()]
    return None if pattern is None else getattr(pattern, "_make", type(pattern))(items)


def _outline(value: Any) -> str:
    return f"({', '.join(map(_outline, value or ()))})" if _is_group(value) else "tensor"


def _next_carry(name: str, initial: Any, returned: Any, before: Sequence[Any]) -> list[Any]:
    """The carry that an iteration returned. A Python number takes the dtype that it replaces."""
    if _outline(returned) != _outline(initial):
        raise InputError(
            f"{name}: the carry starts as {_outline(initial)}, and an iteration returns"
            f" {_outline(returned)}."
        )
    return [
        _typed(new, old.dtype) if is_number(new) and not is_number(old) else new
        for new, old in zip(_leaves(returned), before, strict=True)
    ]


def _typed(number: Any, dtype: DType) -> Any:
    """`number` in `dtype`, unless that is of a lower kind, as an integer is to a float."""
    number = number.length if isinstance(number, OpenAxis) else number
    own = number.dtype if isinstance(number, Symbol) else np.dtype(type(number))
    if not (is_float(dtype) or own.kind == "b" or (own.kind in "iu" and dtype.kind in "iu")):
        return number
    try:
        return number.astype(dtype) if isinstance(number, Symbol) else np.array(number, dtype)
    except OverflowError:
        raise InputError(f"The carried number {number} does not fit in {dtype}.") from None


# On symbols.


class _SymbolFoundError(Exception):
    """What began as a loop on arrays has read a symbol of `graph` from outside."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph


class _NumbersRetypedError(Exception):
    """An iteration has given these `dtypes` to carried values that began as Python numbers."""

    def __init__(self, dtypes: dict[int, DType]) -> None:
        self.dtypes = dtypes


def _either_way(
    given: Sequence[Any],
    on_arrays: Callable[[], Sequence[Any]],
    on_symbols: Callable[[Graph], Sequence[Symbol]],
) -> Sequence[Any]:
    try:
        _without_symbols(_leaves(tuple(given)))
        return on_arrays()
    except _SymbolFoundError as found:
        graph = found.graph
    with drawing_in(graph):
        return on_symbols(graph)


def _without_symbols(values: Sequence[Any]) -> Sequence[Any]:
    for x in values:
        if isinstance(x, Scalar):
            raise InputError("A formula cannot hold a loop, which is not elementwise.")
        if isinstance(x, Symbol | OpenAxis):
            raise _SymbolFoundError((x.source if isinstance(x, OpenAxis) else x).graph)
    return values


def _typing_numbers(
    graph: Graph,
    initial: Any,
    iteration: Callable[..., list[Any]],
    build: Callable[[list[Symbol], Callable[..., list[Symbol]]], Sequence[Symbol]],
) -> Sequence[Symbol]:
    """`build(initial, iteration)`, repeated whenever the body shows an initial number's dtype."""
    first = _leaves(initial)

    def checked_iteration(*formals: Symbol) -> list[Symbol]:
        numbers = [index for index, x in enumerate(first) if is_number(x)]
        for index in numbers:
            formals[index].is_number = True
        results = [graph.lift(y) for y in iteration(*formals)]
        if changed := [index for index in numbers if results[index].dtype != formals[index].dtype]:
            raise _NumbersRetypedError({index: results[index].dtype for index in changed})
        return results

    while True:
        try:
            return build([graph.lift(x) for x in first], checked_iteration)
        except _NumbersRetypedError as retyped:
            for index, dtype in retyped.dtypes.items():
                typed = graph.lift(_typed(first[index], dtype))
                first[index] = typed.astype(typed.dtype)  # which is no longer a number


# On arrays. A Python number stays one until it meets an array, whose dtype it then takes.


def _values(values: Sequence[Any]) -> list[Any]:
    return [x if is_number(x) else as_array(x) for x in _without_symbols(values)]


def _layouts(values: Sequence[Any]) -> list[tuple[DType, tuple[int, ...]]] | None:
    """The dtype and shape of each value, if all are plain arrays."""
    found = []
    for x in values:
        if type(x) is not ndarray:
            return None
        found.append((x.dtype, x.shape))
    return found


def _rows(x: Array) -> Iterable[Array]:
    """Those of a vector are arrays without axes, and not NumPy's scalars."""
    return x if x.ndim > 1 else (x[index, ...] for index in range(len(x)))


def _scan_arrays(
    iteration: Callable[..., list[Any]], initial: list[Any], xs: list[Array], reverse: bool
) -> list[Array]:
    with blaming("scan"):
        scans.rows_of([spec_of(x) for x in xs])
    carry, count, stacked = _values(initial), len(initial), []
    order, checked = slice(None, None, -1 if reverse else 1), None
    for rows in zip(*(_rows(x[order]) for x in xs), strict=True):
        results = iteration(*carry, *rows)
        # The checks cost several times what a small step does. Arrays that are just like those of
        # the iteration before have passed them already.
        if (layouts := _layouts(results)) is None or layouts != checked:
            results, checked = _values(results), layouts
            with blaming("scan"):
                for before, after in zip(carry, results, strict=False):
                    scans.check_carried(*_specs(before, after))
            results[count:] = map(as_array, results[count:])
        carry = results[:count]
        stacked.append(results[count:])
    if not stacked:  # only a call can tell the shapes of the ys
        with np.errstate(all="ignore"):
            results = _values(iteration(*carry, *(np.zeros(x.shape[1:], x.dtype) for x in xs)))
        carry = _next_carry("scan", tuple(carry), tuple(carry), results[:count])
        return [*map(as_array, carry), *(as_array(y)[None][:0] for y in results[count:])]
    stacks = list(zip(*stacked[order], strict=True))
    if any(len({y.shape for y in ys}) > 1 for ys in stacks):
        raise InputError("scan: cannot stack ys whose shapes differ between iterations.")
    return [*map(as_array, carry), *map(_stack, stacks)]


def _stack(ys: Sequence[Array]) -> Array:
    """`np.stack`, without its work in Python for each of the `ys`."""
    return np.array(ys) if len({y.dtype for y in ys}) == 1 else np.stack(ys)


def _repeat_arrays(
    holds: Callable[..., Any], iteration: Callable[..., list[Any]], initial: list[Any]
) -> list[Array]:
    carry = _values(initial)
    while True:
        going = as_array(*_without_symbols([holds(*carry)]))
        if going.size != 1:
            raise InputError(f"The condition of while_loop must be one value, not {going.shape}.")
        if not going.item():
            return [as_array(x) for x in carry]
        results = _values(iteration(*carry))
        for before, after in map(_specs, carry, results):
            if (before.dtype, before.ndim) != (after.dtype, after.ndim):
                raise InputError(
                    f"while_loop: an iteration changes a carried value from {before} to {after}."
                )
        carry = results


def _specs(before: Any, after: Any) -> tuple[TensorSpec, TensorSpec]:
    new = spec_of(as_array(after))
    return TensorSpec((), new.dtype) if is_number(before) else spec_of(before), new
