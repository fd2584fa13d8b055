"""The passes of a formula along its rows.

What is the same all along a row is computed once for it. Each reduction takes a pass, and a last
pass stores the results. A costly value that two passes need waits in scratch memory between them.

The lanes of a vector can lie either way. `OneRow` has them along a row, which suits long rows of
adjacent elements. `RowsInLanes` gives each lane a row of its own. That suits rows which are short,
such as the three channels of a pixel, and rows which run down the columns of a matrix.
"""

from __future__ import annotations

import abc
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from serrano_py.backends.cpu.elementwise import elements
from serrano_py.backends.cpu.elementwise.cursors import Cursor, Stage, is_staged
from serrano_py.backends.cpu.routines import Kernel
from serrano_py.backends.rows import Fixed, Template, is_fixed
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import CACHE_LINE, FLOAT64
from serrano_py.scalar.expression import Scalar

#: The elements of a row between two looks at whether the run has been stopped.
_POLL_ELEMENTS = 1 << 16
#: A row of a fixed length is unrolled if that makes no more instructions than this.
_MOST_UNROLLED = 96


class Sweep(NamedTuple):
    """What all the rows of one call have in common."""

    formula: Template
    #: The part of each row to compute. A `Fixed` length is that of the whole row.
    start: Any
    length: Any
    lanes: int
    #: The parts of the formula that differ from lane to lane.
    by_lane: set[Scalar]
    hoisted: dict[Scalar, Value]
    scratch: Value


class _Step(NamedTuple):
    """One iteration of a pass."""

    at: Any
    mask: Value | None
    cursors: Sequence[Cursor]


class _Passes(abc.ABC):
    """Writes the code. The `cursors` are those of the inputs, and then those of the outputs."""

    def __init__(
        self, k: Kernel, sweep: Sweep, cursors: list[Cursor], mask: Value | None, spill_pitch: int
    ) -> None:
        self.k, self.sweep, self.formula, self.lanes = k, sweep, sweep.formula, sweep.lanes
        self.cursors, self.mask = cursors, mask
        #: The values that are the same all along the row.
        self.uniform = dict(sweep.hoisted)
        self.spilled: set[Scalar] = set()
        self.spills: dict[Scalar, Cursor] = {}
        scratch = sweep.scratch
        for part in self.formula.kept:
            self.spills[part] = Cursor(scratch.pointer(part.dtype), spill_pitch, Fixed(1))
            room = (sweep.length + CACHE_LINE - 1 & -CACHE_LINE) * spill_pitch
            scratch = scratch + room * part.dtype.itemsize

    @abc.abstractmethod
    def _steps(self, read: Sequence[int], written: Sequence[int]) -> Iterator[_Step]:
        """A loop along the row, whose body reads and writes the operands with these numbers."""

    @abc.abstractmethod
    def _position(self, index: Any) -> Value: ...

    @abc.abstractmethod
    def _result(self, total: elements.Total) -> Value: ...

    @abc.abstractmethod
    def _store_once(self, cursor: Cursor, value: Value) -> None: ...

    def write(self) -> None:
        for reduction in self.formula.reductions:
            self._reduce(reduction)
        along: dict[int, Scalar] = {}
        for number, root in enumerate(self.formula.roots, -len(self.formula.roots)):
            cursor = self.cursors[number]
            if is_fixed(cursor.along, 0) and root not in self.formula.varying:
                self._prepare([root])
                self._store_once(cursor, self.uniform[root])
            else:
                along[number] = root
        if along:
            for values, (index, mask, cursors) in self._pass(along.values(), list(along)):
                for number, root in along.items():
                    cursors[number].store(index, values[root], mask)

    def _reduce(self, reduction: Scalar) -> None:
        kind, (x,) = reduction.primitive.removeprefix("row_"), reduction.args
        total = elements.Total(self.k, kind, x.dtype, self.lanes)
        for values, step in self._pass([x]):
            total.take(values[x], step.mask)
        result = self._result(total)
        if kind == "mean":
            result = result / self.k.size(self.sweep.length).to(FLOAT64)
        self.uniform[reduction] = result.to(reduction.dtype).splat(self.lanes)

    def _pass(
        self, roots: Iterable[Scalar], written: Sequence[int] = ()
    ) -> Iterator[tuple[Mapping[Scalar, Value], _Step]]:
        """A loop along the row, whose body gets the values of `roots`."""
        parts = self._prepare(roots)
        for step in self._steps([p.detail for p in parts if p.primitive == "argument"], written):
            values: MutableMapping[Scalar, Value] = ChainMap({}, self.uniform)
            for part in parts:
                values[part] = self._value(part, values, step)
            yield values, step
        self.spilled.update(part for part in parts if part in self.spills)

    def _prepare(self, roots: Iterable[Scalar]) -> list[Scalar]:
        """Compute what `roots` need that is uniform. Returns the rest of what they need."""
        needed = set(roots)
        for part in reversed(self.formula.parts):
            if part in needed and part not in self.uniform and part not in self.spilled:
                needed.update(part.args[1:] if part.primitive == "load" else part.args)
        parts = [p for p in self.formula.parts if p in needed and p not in self.uniform]
        first = _Step(0, self.mask, self.cursors)
        for part in parts:
            if part not in self.formula.varying:
                self.uniform[part] = self._value(part, self.uniform, first)
        return [part for part in parts if part in self.formula.varying]

    def _value(self, part: Scalar, values: Mapping[Scalar, Value], step: _Step) -> Value:
        index, mask, cursors = step
        if part in self.spilled:
            return self.spills[part].load(index, self.lanes)
        match part.primitive:
            case "constant":
                return self.k.constant(part.detail, part.dtype, self.lanes)
            case "position":
                return self._position(index + self.sweep.start)
            case "argument":
                return cursors[int(part.detail)].load(index, self.lanes, mask)
            case "load":
                table, offset = part.args
                offsets = values[offset] if offset in self.sweep.by_lane else values[offset].lane(0)
                value = self.cursors[int(table.detail)].load(index, self.lanes, mask, offsets)
            case _:
                value = elements.compute(self.k, part, [values[arg] for arg in part.args], mask)
        if part in self.spills:
            self.spills[part].store(index, value)
        return value


class OneRow(_Passes):
    def __init__(self, k: Kernel, sweep: Sweep, cursors: list[Cursor]) -> None:
        super().__init__(k, sweep, cursors, mask=None, spill_pitch=1)

    def _steps(self, read: Sequence[int], written: Sequence[int]) -> Iterator[_Step]:
        k = self.k
        for index, mask in k.vectors(k.size(self.sweep.length), self.lanes):
            if mask is None and self.formula.reductions:  # only such rows can be of any length
                with k.when((index & (_POLL_ELEMENTS - 1)) == _POLL_ELEMENTS - self.lanes):
                    k.leave_if_stopped()
            yield _Step(index, mask, self.cursors)

    def _position(self, index: Any) -> Value:
        position: Value = self.k.iota(self.lanes) + index
        return position

    def _result(self, total: elements.Total) -> Value:
        return total.overall

    def _store_once(self, cursor: Cursor, value: Value) -> None:
        cursor.data.store(value.lane(0))


class RowsInLanes(_Passes):
    """The lanes outside the `mask` have no row."""

    def __init__(self, k: Kernel, sweep: Sweep, cursors: list[Cursor], mask: Value | None) -> None:
        super().__init__(k, sweep, cursors, mask, spill_pitch=sweep.lanes)
        self._stages: dict[int, Stage] = {}

    def _steps(self, read: Sequence[int], written: Sequence[int]) -> Iterator[_Step]:
        k, length, cursors = self.k, self.sweep.length, list(self.cursors)
        is_short = isinstance(length, Fixed)
        # A short row is staged whole, so that a later pass finds it there. Others go in squares.
        earlier = self._stages if is_short else {}
        stages = self._stages = earlier | {
            n: Stage(k, cursors[n], length if is_short else self.lanes, self.lanes, self.mask)
            for n in (*read, *written)
            if n not in earlier and is_staged(cursors[n].along, cursors[n].across, length)
        }
        is_unrolled = is_short and length * self.formula.instructions <= _MOST_UNROLLED
        block = self.lanes if stages else _POLL_ELEMENTS // self.lanes
        blocks: Iterable[tuple[Any, Any]] = (
            [(0, length)] if is_short else k.blocks(0, length, block)
        )
        for first, count in blocks:
            if self.formula.reductions and not is_short:
                k.leave_if_stopped()
            for number, stage in stages.items():
                cursors[number] = stage.cursor(first)
                if number in read and number not in earlier:
                    stage.fill(first, count)
            for index in range(count) if is_unrolled else k.range(first, first + count):
                yield _Step(index, self.mask, cursors)
            for number in filter(stages.__contains__, written):
                stages[number].drain(first, count)

    def _position(self, index: Any) -> Value:
        return self.k.size(index).splat(self.lanes)

    def _result(self, total: elements.Total) -> Value:
        return total.by_lane

    def _store_once(self, cursor: Cursor, value: Value) -> None:
        cursor.store(0, value, self.mask)
