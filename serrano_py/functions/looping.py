"""Loops: one node on symbols, however many iterations, and Python's own loop on arrays."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, cast, overload

import numpy as np
from numpy import ndarray
from typing_extensions import TypeVar

from serrano_py.core import trees
from serrano_py.core.annotations import SupportsDLPack
from serrano_py.core.dtypes import Array, DType, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.inference import blaming, spec_of
from serrano_py.core.specs import TensorSpec
from serrano_py.core.tensor import as_array
from serrano_py.graph import loops, scans
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.arguments import whole
from serrano_py.numpy_api.complexes.pairs import is_complex, is_weak
from serrano_py.numpy_api.lengths import OpenAxis, is_number
from serrano_py.numpy_api.operands import larger, spread
from serrano_py.operators.random import drawing_in
from serrano_py.scalar.expression import Scalar
from serrano_py.tracing.control import Loop
from serrano_py.tracing.tracer import current

#: What a step gives back: a tensor or a nest of them, which is also what the loop then gives.
Carry = TypeVar("Carry", default=Any)
Stacked = TypeVar("Stacked", default=Any)
Plain: TypeAlias = SupportsDLPack | np.generic | float | OpenAxis
Group: TypeAlias = tuple[Any, ...] | list[Any] | dict[Any, Any] | None
#: The leaves of a nest, and a loop's body as a function of those.
Flat: TypeAlias = Sequence[Any]
Iteration: TypeAlias = Callable[..., list[Any]]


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

    A carry, `xs` and a y are each a tensor or a nest of them, and a y may be None. A carry keeps
    its shape and dtype. `ys[i]` belongs to `xs[i]`, even if `reverse` starts from the last row.
    """
    if not callable(step):
        raise InputError("scan: step is a callable that takes the carry and a row.")
    (first, carried), (given, scanned) = (trees.flatten(x, _is_tensor) for x in (initial, xs))
    count, stacked = len(first), None
    if not given:
        raise InputError("scan: xs holds no tensor. To repeat n times, use F.fori_loop.")

    def iteration(*values: Any) -> list[Any]:
        nonlocal stacked
        if carried or scanned:
            values = trees.unflatten(carried, values), trees.unflatten(scanned, values[count:])
        pair = step(*values)
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise InputError(f"scan: step must return a pair of the carry and a y, not {pair!r}.")
        ys, stacked = trees.flatten(pair[1], _is_tensor)
        return _next_carry("scan", carried, pair[0]) + ys

    def on_arrays() -> Sequence[Any]:
        return _scan_arrays(iteration, first, [*map(_array, given)], reverse)

    def on_symbols(graph: Graph, first: Flat, given: Flat, body: Iteration) -> Sequence[Symbol]:
        return scans.scan(body, first, [*map(graph.lift, given)], reverse)

    results = _either_way(on_arrays, on_symbols, first, given, len(given), iteration)
    return trees.unflatten(carried, results), trees.unflatten(stacked, results[count:])


def fori_loop(
    start: Symbol | Plain, stop: Symbol | Plain, body: Callable[[Any, Carry], Carry], initial: Carry
) -> Carry:
    """The carry after `carry = body(i, carry)` has run for each `i` in `range(start, stop)`.

    The carry is a tensor or a nest of them, and keeps its shape and dtype. The loop is a scan, so
    it has a gradient.
    """
    if not callable(body):
        raise InputError("fori_loop: body is a callable that takes the index and the carry.")
    first, carried = trees.flatten(initial, _is_tensor)

    def iteration(*values: Any) -> list[Any]:
        return _next_carry("fori_loop", carried, body(values[-1], trees.unflatten(carried, values)))

    def on_arrays() -> Sequence[Any]:
        ends = (int(whole(end, "each end of fori_loop")) for end in (start, stop))
        return [*map(_array, _carried_through("fori_loop", iteration, first, zip(range(*ends))))]

    def on_symbols(graph: Graph, first: Flat, ends: Flat, body: Iteration) -> Sequence[Symbol]:
        def counting(*values: Symbol) -> list[Symbol]:
            *carry, index, _row = values
            index.is_number = True
            return [*body(*carry, index), index + 1]

        begin, end = (graph.lift(whole(x, "each end of fori_loop")) for x in ends)
        # The rows are empty and the index is carried, so that no memory grows with the count.
        rows = spread(graph.constant(np.zeros(0, bool)), [larger(end - begin, 0), 0])
        return scans.scan(counting, [*first, begin], [rows])[:-1]

    results = _either_way(on_arrays, on_symbols, first, [start, stop], 1, iteration)
    return cast(Carry, trees.unflatten(carried, results))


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

    The carry is a tensor or a nest of them. Each keeps its dtype and rank, and its lengths may
    change. There is no gradient: `scan` has one.
    """
    if not callable(condition) or not callable(body):
        raise InputError("while_loop: condition and body are callables that take the carry.")
    first, carried = trees.flatten(initial, _is_tensor)

    def holds(*carry: Any) -> Any:
        return condition(trees.unflatten(carried, carry))

    def iteration(*carry: Any) -> list[Any]:
        return _next_carry("while_loop", carried, body(trees.unflatten(carried, carry)))

    def on_arrays() -> Sequence[Any]:
        return _repeat_arrays(holds, iteration, first)

    def on_symbols(
        graph: Graph, first: Flat, _: Flat, body: Iteration, holds: Callable[..., Any]
    ) -> Sequence[Symbol]:
        return loops.while_loop(graph, holds, body, first)

    results = _either_way(on_arrays, on_symbols, first, [], 0, iteration, holds)
    return trees.unflatten(carried, results)


# Nests of tensors.


def _is_tensor(value: Any) -> bool:
    """Whether a container is one tensor, as a list of numbers is."""
    return isinstance(value, list) and all(
        isinstance(item, int | float | np.generic) or _is_tensor(item) for item in value
    )


def _next_carry(name: str, carried: trees.Structure, returned: Any) -> list[Any]:
    if carried is None and type(returned) is ndarray:  # the usual loop on arrays
        return [returned]
    starts = f"{name}: the carry starts as"
    return trees.like(carried, returned, starts, "an iteration returns", _is_tensor)


def _typed_like(before: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """An iteration's results. A Python number in the carry takes the dtype that it replaces."""
    typed = [
        _typed(new, old.dtype) if is_weak(new) and not is_weak(old) else new
        for old, new in zip(before, results, strict=False)
    ]
    return [*typed, *results[len(before) :]]


def _typed(number: Any, dtype: DType) -> Any:
    """`number` in `dtype`, unless that is of a lower kind, as an integer is to a float."""
    number = number.length if isinstance(number, OpenAxis) else number
    own = number.dtype if isinstance(number, Symbol) else np.dtype(type(number))
    if _kind_of(dtype) < _kind_of(own):
        return number
    try:
        return number.astype(dtype) if isinstance(number, Symbol) else np.array(number, dtype)
    except OverflowError:
        raise InputError(f"The carried number {number} does not fit in {dtype}.") from None


def _kind_of(dtype: DType) -> int:
    """Bools, integers, floats and complex numbers, in that order."""
    return 2 if is_float(dtype) else {"b": 0, "c": 3}.get(dtype.kind, 1)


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
    on_arrays: Callable[[], Sequence[Any]],
    on_symbols: Callable[..., Sequence[Symbol]],
    initial: Flat,
    others: Flat,
    rows: int,
    *functions: Callable[..., Any],
) -> Sequence[Any]:
    """Run a loop, or build it. The `functions` are its iteration, and any condition.

    An iteration takes the carry, and then one item for each of the first `rows` of the `others`.
    """
    build = functools.partial(_typing_numbers, on_symbols)
    if (tracer := current()) is not None:
        with tracer.surroundings.around_body(*functions):
            return Loop(tracer, initial, others, rows).run(build, *functions)
    try:
        _without_symbols([*initial, *others])
        return on_arrays()
    except _SymbolFoundError as found:
        graph = found.graph
    with drawing_in(graph):
        return build(graph, initial, others, *functions)


def _without_symbols(values: Sequence[Any]) -> Sequence[Any]:
    for x in values:
        if isinstance(x, Scalar):
            raise InputError("A formula cannot hold a loop, which is not elementwise.")
        if isinstance(x, Symbol | OpenAxis):
            raise _SymbolFoundError((x.source if isinstance(x, OpenAxis) else x).graph)
    return values


def _typing_numbers(
    build: Callable[..., Sequence[Symbol]],
    graph: Graph,
    initial: Flat,
    others: Flat,
    iteration: Iteration,
    *condition: Callable[..., Any],
) -> Sequence[Symbol]:
    """`build` the loop, and again whenever its body shows the dtype of an initial number."""
    first = [*initial]

    def checked_iteration(*formals: Symbol) -> list[Symbol]:
        numbers = [index for index, x in enumerate(first) if is_number(x)]
        for index in numbers:
            formals[index].is_number = True
        results = [*map(graph.lift, _typed_like(formals[: len(first)], iteration(*formals)))]
        if changed := [index for index in numbers if results[index].dtype != formals[index].dtype]:
            raise _NumbersRetypedError({index: results[index].dtype for index in changed})
        return results

    while True:
        try:
            return build(graph, [*map(graph.lift, first)], others, checked_iteration, *condition)
        except _NumbersRetypedError as retyped:
            for index, dtype in retyped.dtypes.items():
                typed = graph.lift(_typed(first[index], dtype))
                first[index] = typed.astype(typed.dtype)  # which is no longer a number


# On arrays. A Python number stays one until it meets an array, whose dtype it then takes.


def _values(values: Sequence[Any]) -> list[Any]:
    return [x if is_weak(x) else _array(x) for x in _without_symbols(values)]


def _array(x: Any) -> Array:
    """It may be complex, since a function that can be traced must also run as it is."""
    return np.asarray(x) if is_complex(x) else as_array(x)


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


def _carried_through(
    name: str,
    iteration: Iteration,
    initial: Flat,
    rows: Iterable[tuple[Any, ...]],
    stacked: list[list[Array]] | None = None,
) -> list[Any]:
    """The carry after an iteration for each of the `rows`. Any further results go to `stacked`."""
    carry, count, checked = _values(initial), len(initial), None
    for row in rows:
        results = iteration(*carry, *row)
        # The checks cost several times what a small step does. Arrays that are just like those of
        # the iteration before have passed them already.
        if (layouts := _layouts(results)) is None or layouts != checked:
            results, checked = _values(_typed_like(carry, results)), layouts
            with blaming(name):
                for before, after in zip(carry, results, strict=False):
                    scans.check_carried(*_specs(before, after))
        carry = results[:count]
        if stacked is not None:  # copies, since a y may be a carry that the next iteration writes
            stacked.append([np.array(y) for y in results[count:]])
    return carry


def _scan_arrays(
    iteration: Iteration, initial: Flat, xs: list[Array], reverse: bool
) -> list[Array]:
    with blaming("scan"):
        scans.rows_of([spec_of(x.real) for x in xs])
    order, stacked = slice(None, None, -1 if reverse else 1), list[list[Array]]()
    rows = zip(*(_rows(x[order]) for x in xs), strict=True)
    carry = _carried_through("scan", iteration, initial, rows, stacked)
    if not stacked:  # only a call can tell the shapes of the ys
        zeros = (np.zeros(x.shape[1:], x.dtype) for x in xs)
        with np.errstate(all="ignore"):
            results = _values(iteration(*map(copy.copy, carry), *zeros))
        ys = (_array(y)[None][:0] for y in results[len(carry) :])
        return [*map(_array, _typed_like(results[: len(carry)], carry)), *ys]
    stacks = list(zip(*stacked[order], strict=True))
    if any(len({y.shape for y in ys}) > 1 for ys in stacks):
        raise InputError("scan: cannot stack ys whose shapes differ between iterations.")
    return [*map(_array, carry), *map(_stack, stacks)]


def _stack(ys: Sequence[Array]) -> Array:
    """`np.stack`, without its work in Python for each of the `ys`."""
    return np.array(ys) if len({y.dtype for y in ys}) == 1 else np.stack(ys)


def _repeat_arrays(holds: Callable[..., Any], iteration: Iteration, initial: Flat) -> list[Array]:
    carry = _values(initial)
    while True:
        going = as_array(*_without_symbols([holds(*carry)]))
        if going.size != 1:
            raise InputError(f"The condition of while_loop must be one value, not {going.shape}.")
        if not going.item():
            return [*map(_array, carry)]
        results = _values(_typed_like(carry, iteration(*carry)))
        for before, after in map(_specs, carry, results):
            if (before.dtype, before.ndim) != (after.dtype, after.ndim):
                raise InputError(
                    f"while_loop: an iteration changes a carried value from {before} to {after}."
                )
        carry = results


def _specs(before: Any, after: Any) -> tuple[TensorSpec, TensorSpec]:
    """Those of a carried value, before and after an iteration."""
    if is_complex(before) != is_complex(after) and not is_weak(before):
        raise InputError("a carry is complex in every iteration or in none: use astype.")
    new = spec_of(_array(after).real)
    return TensorSpec((), new.dtype) if is_weak(before) else spec_of(before.real), new
