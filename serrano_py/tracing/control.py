"""Loops and branches in a trace: handles go in as symbols, and writes to a carry come out again.

On arrays, a loop hands its body the very arrays of `initial`, so a write to the carry reaches them.
Usually the body returns each array in the slot that it came in, and its last value is then the
loop's result for that slot. But a body may swap two buffers, or write to one and return another.
Every iteration moves the arrays alike, so where each ends follows from the number of iterations:
see `_Route`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from serrano_py.core import trees
from serrano_py.core.errors import InputError
from serrano_py.graph.control import choose
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.complexes.pairs import as_complex, is_complex
from serrano_py.numpy_api.lengths import is_number
from serrano_py.tracing import calls
from serrano_py.tracing.handles import Handle, TracedArray, TracedScalar, adopted, owning, read
from serrano_py.tracing.storage import Storage
from serrano_py.tracing.tracer import Scope, Tracer, making
from serrano_py.tracing.values import Value, as_number, parts_of, rebuilt

#: `build(graph, initial, others, iteration, *condition)` makes a loop on flat lists of symbols.
Build = Callable[..., Sequence[Symbol]]


def value_of(tracer: Tracer, operand: Any) -> Value:
    """A symbol or a pair of them; or a real Python number, whose dtype is yet to be decided."""
    value = read(calls.call(np.asarray, [operand], {}) if type(operand) is list else operand)
    if type(value) in (bool, int, float):
        tracer.constants.note(value)
        return value
    return as_number(tracer.lift(value)) if type(value) is complex else tracer.lift(value)


def flat(values: Sequence[Value]) -> list[Any]:
    return [part for value in values for part in parts_of(value)]


def read_only(tracer: Tracer, value: Value) -> Any:
    """A handle for a part of an array that lives outside the body."""
    if value.is_number:
        return owning(tracer, value)
    return TracedArray(Storage(tracer, value, is_c_ordered=False, is_outside=True))


@contextlib.contextmanager
def body_of(tracer: Tracer) -> Iterator[Scope]:
    """Go back to the user's code, from within the call that builds a node around it."""
    with making(tracer), tracer.scope() as scope:
        yield scope


def _storage(handle: Any) -> Storage | None:
    return handle.storage if type(handle) is TracedArray else None


def branched(
    tracer: Tracer, flag: Symbol, if_true: Callable[[], Any], if_false: Callable[[], Any]
) -> Any:
    """`F.cond`, on a condition that only a run knows."""
    sides: list[tuple[trees.Structure, list[Any], list[Value]]] = []

    def build(branch: Callable[[], Any]) -> list[Any]:
        with body_of(tracer):
            result = branch()
            leaves, structure = trees.flatten(result)
            if sides:
                leaves = trees.like(sides[0][0], result, "cond: one branch gives", "the other")
            values = [value_of(tracer, x) for x in leaves]
        if sides and [*map(is_complex, values)] != [*map(is_complex, sides[0][2])]:
            raise InputError("cond: one branch gives a complex array, and the other a real one.")
        sides.append((structure, [adopted(tracer, x) for x in leaves], values))
        return flat(values)

    with tracer.surroundings.around_body(if_true, if_false), tracer.recording():
        parts = iter(choose(flag, *(functools.partial(build, f) for f in (if_true, if_false))))
    (structure, first, values), (_, second, _) = sides
    results = []
    for like, *either in zip(values, first, second, strict=True):
        value, storages = rebuilt(like, parts), [*filter(None, map(_storage, either))]
        value = as_number(value) if all(map(is_number, either)) else value
        results.append(result := owning(tracer, value, is_array=bool(storages)))
        if storages:
            result.storage.suspect(storages)
    return trees.unflatten(structure, results)


class _Route(NamedTuple):
    """The slots of the carry that an array of `initial` is in, iteration by iteration.

    After the last it comes back to the first, or else it is dropped and no longer written. The
    loop then carries a copy of what it held at that moment.
    """

    slots: list[int]
    is_cycle: bool


class _MoreToCarryError(Exception):
    """The body has dropped an array that it wrote to, and must be traced again with its copy."""


class Loop:
    """One call of `F.scan`, `F.fori_loop` or `F.while_loop`, whose trees are flat lists by now."""

    def __init__(
        self, tracer: Tracer, initial: Sequence[Any], others: Sequence[Any], rows: int
    ) -> None:
        """`others` are the arrays to scan, or a range's ends. The body takes `rows` of them."""
        self._tracer = tracer
        self._initial, self._others = ([adopted(tracer, x) for x in xs] for xs in (initial, others))
        self._first, self._scanned = ([value_of(tracer, x) for x in xs] for xs in (initial, others))
        self._rows = self._scanned[:rows]
        #: For each array of `initial` that the body writes to, by its first slot.
        self._routes: dict[int, _Route] = {}
        # What the latest trace of the body was given as its carry, gave as that, and gave to stack.
        self._formals: list[Any] = []
        self._returned: list[Any] = []
        self._ys: list[Value] = []

    @property
    def _dropped(self) -> list[int]:
        return [slot for slot, route in self._routes.items() if not route.is_cycle]

    def run(self, build: Build, iteration: Callable[..., list[Any]], *condition: Any) -> list[Any]:
        """Add the loop to the graph, and return handles for its last carry and its stacked ys."""
        tracer = self._tracer
        functions = [functools.partial(self._iterate, iteration)]
        functions += [functools.partial(self._test, holds) for holds in condition]
        while True:
            carried = [*self._first, np.int64(0), *(self._first[slot] for slot in self._dropped)]
            with contextlib.suppress(_MoreToCarryError), tracer.recording():
                parts = iter(build(tracer.graph, flat(carried), flat(self._scanned), *functions))
                break
        last, count, copies = self._carried_in(parts)
        results = [self._result(slot, value) for slot, value in enumerate(last)]
        self._write_back(last, count, copies)
        for slot, result in enumerate(results):
            if type(result) is TracedArray and result is not self._initial[slot]:
                result.storage.suspect(self._origins(slot))
        return results + [owning(tracer, rebuilt(y, parts), is_c_ordered=True) for y in self._ys]

    def _write_back(self, last: list[Value], count: Symbol, copies: dict[int, Value]) -> None:
        """Give each written array of `initial` what is in the place where its route has ended."""
        for slot, (slots, is_cycle) in self._routes.items():
            places = [last[each] for each in slots] + ([] if is_cycle else [copies[slot]])
            with self._tracer.recording():
                step, value = count % len(slots) if is_cycle else count, places.pop()
                for index, place in enumerate(places):
                    value = np.where(step == index, place, value)
            self._initial[slot][...] = owning(self._tracer, value)

    def _carried_in(self, parts: Iterator[Symbol]) -> tuple[list[Value], Any, dict[int, Value]]:
        """The user's carry, the number of iterations so far, and the copies of dropped arrays."""
        carry, count = [rebuilt(like, parts) for like in self._first], next(parts)
        return carry, count, {slot: rebuilt(self._first[slot], parts) for slot in self._dropped}

    def _test(self, holds: Callable[..., Any], *formals: Symbol) -> Any:
        with body_of(self._tracer):
            carry, _, _ = self._carried_in(iter(formals))
            return value_of(self._tracer, holds(*(read_only(self._tracer, x) for x in carry)))

    def _iterate(self, iteration: Callable[..., list[Any]], *formals: Symbol) -> list[Any]:
        tracer, parts = self._tracer, iter(formals)
        before, count, copies = self._carried_in(parts)
        with body_of(tracer) as self._scope:
            self._formals = [*map(self._formal, self._initial, before)]
            rows = [read_only(tracer, rebuilt(like, parts)) for like in self._rows]
            for counter in filter(is_number, rows):
                counter.bound = max(map(_bound_on_end, self._others))
            results = iteration(*self._formals, *rows)
            self._returned = [adopted(tracer, x) for x in results[: len(before)]]
            values, written = [value_of(tracer, x) for x in results], read(self._formals)
            after, self._ys = values[: len(before)], values[len(before) :]
        with making(tracer):
            self._routes = self._find_routes()
        if self._dropped != [*copies]:
            raise _MoreToCarryError
        for slot, copy in copies.items():
            slots = self._routes[slot].slots
            copies[slot] = np.where(count == len(slots) - 1, written[slots[-1]], copy)
        return flat([*map(_of_one_kind, before, after), count + 1, *copies.values(), *self._ys])

    def _formal(self, initial: Any, value: Value) -> Any:
        """The handle that the body gets for one slot of the carry."""
        is_array = type(initial) is TracedArray
        return owning(self._tracer, value, is_array, is_array and initial.is_contiguous)

    def _source_of(self, slot: int) -> int | None:
        """The slot whose array the body returns in this one, be it only a view of that."""
        storage = _storage(self._returned[slot])
        own = enumerate(map(_storage, self._formals))
        return next((i for i, x in own if x and storage and x.may_overlap(storage)), None)

    def _is_handed_on(self, slot: int) -> bool:
        """Whether the body returns, in this slot, the whole of an array that it was given."""
        source, returned = self._source_of(slot), self._returned[slot]
        return (
            source is not None
            and returned.storage is self._formals[source].storage
            and not returned.views
        )

    def _find_routes(self) -> dict[int, _Route]:
        storages = map(_storage, self._formals)
        exposed = [slot for slot, storage in enumerate(storages) if storage and storage.version]
        onward: dict[int, int] = {}
        for slot in exposed:  # what is moved to a slot that is written will be written in its turn
            self._check_is_alone(slot)
            if (source := self._source_of(slot)) is not None:
                onward[source] = slot
                exposed += [source] * (source not in exposed)
        routes = {}
        for slot in exposed:
            slots = [slot]
            while onward.get(slots[-1], slot) != slot:
                slots.append(onward[slots[-1]])
            routes[slot] = _Route(slots, is_cycle=slots[-1] in onward)
        return routes

    def _check_is_alone(self, slot: int) -> None:
        """Refuse a write to a carried array that the loop can also reach by another name."""
        first, following = self._initial[slot].storage, _storage(self._returned[slot])
        first.check_is_writable()
        given = [*self._initial[:slot], *self._initial[slot + 1 :], *self._others]
        if any(x and first.may_overlap(x) for x in [*map(_storage, given), *self._scope.captured]):
            raise InputError(
                "The body of a loop writes to a carried array that is given twice, or that it also"
                " reads from outside. Read it from the carry, or start from a .copy() of it."
            )
        others = map(_storage, self._returned[:slot] + self._returned[slot + 1 :])
        is_new = following is None or (following.scope is self._scope and not following.is_outside)
        is_whole = self._is_handed_on(slot) or (is_new and self._source_of(slot) is None)
        if not is_whole or any(x and following and following.may_overlap(x) for x in others):
            raise InputError(
                "The body of a loop writes to its carry, and returns in that place an array from"
                " outside, a view of the carry, or one array twice. Return a .copy() of it."
            )

    def _result(self, slot: int, value: Value) -> Any:
        if self._source_of(slot) == slot and self._is_handed_on(slot):
            return self._initial[slot]
        return owning(self._tracer, value, is_c_ordered=False)

    def _origins(self, slot: int) -> list[Storage]:
        """The storages that the loop's result in this slot may be, for all that is known."""
        found, visited = [_storage(self._returned[slot])], {slot}
        while (source := self._source_of(slot)) is not None:
            found.append(self._initial[source].storage)
            if source in visited:
                break
            visited.add(slot := source)
            if (storage := _storage(self._returned[slot])) and storage.scope is not self._scope:
                found.append(storage)
        return [*filter(None, found)]


def _bound_on_end(end: Any) -> int:
    """On the magnitude of one end of a range. One that data gives is taken to fit 32 bits."""
    if type(end) is TracedScalar and end.is_number:
        return end.bound
    return 2**31 if isinstance(end, Handle) else int(abs(end))


def _of_one_kind(before: Value, after: Value) -> Value:
    """A carried value `after` an iteration, which is complex if it was so `before`."""
    if is_complex(after) and not is_complex(before):
        raise InputError("A carry that becomes complex must start so: write 0j, or use astype.")
    if is_complex(before) and not is_complex(after):
        return as_complex(before.graph, after, before.dtype)
    return after
