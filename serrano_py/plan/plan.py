"""A plan, and the same bound to the sizes of one run, which is all that a new shape costs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from serrano_py.core import settings
from serrano_py.core.assumptions import Guard
from serrano_py.core.caches import cached_property
from serrano_py.core.dtypes import Array, is_string
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dim, Size, total
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.constants import ConstantExpr
from serrano_py.plan.evaluators import checker, evaluator
from serrano_py.plan.misses import Miss
from serrano_py.plan.segment import Segment
from serrano_py.plan.steps import (
    WORKERS,
    Buffer,
    Growth,
    Home,
    KernelLaunch,
    PythonLaunch,
    Step,
    View,
    Word,
)

if TYPE_CHECKING:
    from serrano_py.compiler.backend import Backend


class Plan:
    """The steps that compute a segment, for any sizes that pass its guards.

    A run addresses memory through a list of arrays: the arena, the feeds, the results, and then
    what is fixed. Every argument of every kernel is a word in one table.
    """

    def __init__(
        self,
        segment: Segment,
        backend: Backend,
        guards: Sequence[Guard],
        steps: Sequence[Step],
        feeds: Mapping[Symbol, View],
        results: Mapping[Symbol, View],
        arena: Dim,
        rest: Segment | None,
        growths: Sequence[Growth] = (),
        carried: Collection[Symbol] = (),
    ) -> None:
        self.segment, self.backend, self.steps, self.rest = segment, backend, steps, rest
        self.feeds, self.results, self.growths = list(feeds), results, growths
        by_shape = defaultdict(list)
        for growth in growths:
            by_shape[growth.axis, growth.present.dims, growth.present.dtype].append(growth)
        #: The same in groups of one shape and type, such as the keys and values of all layers.
        self.alike_growths = list(by_shape.values())
        #: The inputs that it appends to; and the other feeds that a state may hold.
        self.growing = {growth.input for growth in growths}
        appended = self.growing | {growth.output for growth in growths}
        self.carried_as_they_are = [x for x in feeds if x in carried and x not in appended]
        #: The inputs and outputs that a state holds.
        self.carried = carried
        #: The speed paths that it does not take, and why.
        self.misses: Sequence[Miss] = ()
        self.accepts = checker(segment.variables, guards)
        self.launches = [launch for step in steps for launch in step.launches]
        #: Whether a run might raise an error. A loop and a step of Python's are taken to.
        self.can_fail = any(step.suspect or step.source for step in steps) or not all(
            isinstance(launch, KernelLaunch) and launch.closes is None for launch in self.launches
        )
        self.constants = self._assign_bases(feeds)
        #: A place for each array that a run makes, between its feeds and its constants.
        self.blanks = (None,) * (len(self.bases) - len(feeds))
        #: Where those who run the plan keep what they derive from it, for as long as it lives.
        self.derived: dict[Any, Any] = {}

        words: list[Dim] = []
        #: Where each launch's words begin in the table: its tiles, its scratch, and its code.
        self.offsets: list[int] = []
        for launch in self.launches:
            self.offsets.append(len(words))
            if isinstance(launch, KernelLaunch):
                words += [launch.tiles, launch.scratch, *map(_number, launch.words)]
        #: Where the words are for a batch, by the number of each launch that one can share.
        self.shared_offsets: dict[int, int] = {}
        for number, launch in enumerate(self.launches):
            if isinstance(launch, KernelLaunch) and (shared := launch.shared):
                words += [shared.rows, shared.weight.base]
                self.shared_offsets[number] = len(words)
                words += [shared.tiles, shared.scratch, *map(_number, shared.words)]
        costs = [launch.cost for launch in self.launches]
        # Layers repeat, and each token of a stream binds the plan anew: equal sizes are taken once.
        self.cost = total([cost * count for cost, count in Counter(costs).items()])
        self.work_counts = Counter(
            (launch.cost, launch.tiles if isinstance(launch, KernelLaunch) else 1)
            for launch in self.launches
        )
        self.shared_counts = Counter(
            (launch.shared.rows, launch.shared.cost, launch.tiles)
            for launch in self.launches
            if isinstance(launch, KernelLaunch) and launch.shared
        )
        shown = [*results.values(), *(view for step in steps for view in _shown(step))]
        numbers = [*words, arena, *(dim for view in shown for dim in _numbers_of(view))]
        numbers += [dim for growth in growths for dim in growth.present.dims]
        distinct = dict.fromkeys(n for n in numbers if isinstance(n, Size))
        #: How many of the sizes must fit in 64 bits. The estimates of work, which follow them, need
        #: not: those of nested while loops multiply.
        self._counted = len(distinct)
        estimates = [*costs, *(each.effort for each in self.launches if each.effort is not None)]
        estimates += [self.cost, *(cost for _, cost, _ in self.shared_counts)]
        distinct |= dict.fromkeys(n for n in estimates if isinstance(n, Size))
        slots = {size: i for i, size in enumerate(distinct)}
        self._evaluate = evaluator([*segment.variables, WORKERS], slots)
        # By identity too, since comparing two large sizes takes far longer than evaluating them.
        self._numbers = [n for n in (*numbers, *estimates) if isinstance(n, Size)]
        self._slots: dict[Size | int, int] = {id(size): slots[size] for size in self._numbers}
        self._slots |= slots.items()
        self._arena = arena
        self._words = words
        self._template: Array | None = None
        self._open = np.array(
            [i for i, word in enumerate(words) if isinstance(word, Size)], np.intp
        )
        self._sources = np.array([self._slots[w] for w in words if isinstance(w, Size)], np.intp)

    def _assign_bases(self, feeds: Mapping[Symbol, View]) -> list[ConstantExpr]:
        written = [buffer for step in self.steps for buffer in step.writes]
        owned = [view.buffer for view in (*feeds.values(), *self.results.values())]
        owned += [buffer for buffer in written if buffer.home is Home.LATE]
        self.bases = list(dict.fromkeys(owned))
        for base, buffer in enumerate(self.bases, 1):
            buffer.base = base
        constants: dict[ConstantExpr, int] = {}
        for step in self.steps:
            for buffer in step.buffers:
                if buffer.expr is not None:
                    buffer.base = constants.setdefault(
                        buffer.expr, 1 + len(self.bases) + len(constants)
                    )
        return list(constants)

    def bind(self, sizes: tuple[int, ...], workers: int) -> BoundPlan:
        values = self._evaluate((*sizes, workers))
        try:
            if self._template is None:
                fixed = [word if isinstance(word, int) else 0 for word in self._words]
                self._template = np.array(fixed, np.int64)
            table = self._template.copy()
            table[self._open] = np.array(values[: self._counted], np.int64)[self._sources]
        except OverflowError:
            raise InputError(
                "A tensor in this computation has too many elements to count."
            ) from None
        return BoundPlan(self, sizes, table, self._slots, values, self._arena)


class Sharing(NamedTuple):
    """The launches of a run that a batch could share: their most rows, cost, and typical tiles."""

    rows: int
    cost: int
    tiles: int


class BoundPlan:
    """A plan's numbers for one set of input sizes. They never change, so runs share it."""

    def __init__(
        self,
        plan: Plan,
        sizes: tuple[int, ...],
        table: Array,
        slots: Mapping[Size | int, int],
        values: Sequence[int],
        arena: Dim,
    ) -> None:
        self.plan, self.sizes, self.table = plan, sizes, table
        self._slots, self._values = slots, values
        #: What the layers above make of it, and keep for as long as it lives.
        self.derived: dict[object, Any] = {}
        self._widths: dict[int, float] = {}
        self.table_address: int = table.ctypes.data
        self.arena_bytes = self.value(arena)
        self.cost = self.value(plan.cost)
        fresh = (view for view in plan.results.values() if view.buffer.home is Home.RESULT)
        #: The base, shape and dtype of each array that a run allocates for its results.
        self.allocations = [(view.buffer.base, self.shape(view), view.dtype) for view in fresh]
        self.nbytes = self.arena_bytes + sum(
            math.prod(shape) * dtype.itemsize for _, shape, dtype in self.allocations
        )

    def arrays_for(self, feeds: Iterable[Array], constants: list[Any]) -> list[Any]:
        """A run's memory on the CPU, with new results. The first place is left for the arena."""
        arrays = [None, *feeds, *self.plan.blanks, *constants]
        for base, shape, dtype in self.allocations:
            arrays[base] = np.empty(shape, dtype)
        return arrays

    @cached_property
    def costs(self) -> list[int]:
        return [self.value(launch.cost) for launch in self.plan.launches]

    @cached_property
    def shared(self) -> Sharing:
        most, work, weighted = 0, 0, 0
        for sizes, count in self.plan.shared_counts.items():
            rows, cost, tiles = map(self.value, sizes)
            if rows:
                most, work = max(most, rows), work + count * cost
                weighted += count * cost * tiles
        return Sharing(most, work, weighted // max(work, 1))

    def width(self, threads: int) -> float:
        """How many of the `threads` a run keeps busy: its work over its span.

        The launches are taken to come one after another.
        """
        if threads not in self._widths:
            span = 0.0
            for sizes, count in self.plan.work_counts.items():
                cost, tiles = map(self.value, sizes)
                span += count * cost / min(tiles or 1, threads)
            self._widths[threads] = self.cost / span if span else 1
        return self._widths[threads]

    def value(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        slot = self._slots.get(id(dim))
        return self._values[self._slots[dim] if slot is None else slot]

    def operator_of(self, launch: PythonLaunch) -> Operator:
        """Its operator, with numbers for any sizes in the settings."""
        if not launch.holds_sizes:
            return launch.operator
        variables = (size.atom for size in self.plan.segment.variables if size.atom)
        return settings.with_sizes(launch.operator, dict(zip(variables, self.sizes, strict=True)))

    def shape(self, view: View) -> tuple[int, ...]:
        return tuple(map(self.value, view.dims))

    def extent(self, view: View) -> tuple[int, int]:
        """The offset of the first byte that `view` reaches, and the bytes up to its last."""
        shape, itemsize = self.shape(view), view.dtype.itemsize
        if 0 in shape:
            return 0, 0
        reaches = [(n - 1) * self.value(s) for n, s in zip(shape, view.layout.strides, strict=True)]
        back = sum(reach for reach in reaches if reach < 0)
        return self.value(view.byte_offset) + back * itemsize, (
            sum(map(abs, reaches)) + 1
        ) * itemsize

    def array(self, view: View, arrays: Sequence[Any] | Mapping[int, Any], start: int = 0) -> Array:
        """The tensor that `view` describes, among a run's `arrays`, which begin at `start`."""
        base: Array = arrays[view.buffer.base]
        if view.buffer.home is Home.LATE or is_string(view.dtype):
            return base
        shape, itemsize = self.shape(view), view.dtype.itemsize
        if 0 in shape:
            return np.empty(shape, view.dtype)
        strides = [self.value(stride) * itemsize for stride in view.layout.strides]
        memory, first = _bytes_around(base)
        offset = first + self.value(view.byte_offset) - start
        return np.ndarray(shape, view.dtype, memory, offset, strides)


def _bytes_around(array: Array) -> tuple[Array, int]:
    """The memory that `array` spans, and where its first element is in that."""
    if array.flags.c_contiguous:
        return array.reshape(-1).view(np.uint8), 0
    low, high = np.lib.array_utils.byte_bounds(array)
    lowest = array[tuple(slice(-1, None) if s < 0 else slice(1) for s in array.strides)]
    memory = np.lib.stride_tricks.as_strided(lowest.reshape(1).view(np.uint8), (high - low,), (1,))
    return memory, array.ctypes.data - low


def _number(word: Word) -> Dim:
    if isinstance(word, int | Size):
        return word
    if isinstance(word, Buffer):
        return word.base
    return word.byte_offset if isinstance(word, View) else word.address


def _shown(step: Step) -> list[View]:
    """The views of a step that Python code may look at."""
    views = [value.view for value in (*step.inputs, *step.outputs)]
    for launch in step.launches:
        if not isinstance(launch, KernelLaunch):
            views += [*launch.inputs, *launch.outputs]
    return views


def _numbers_of(view: View) -> list[Dim]:
    return [*view.dims, *view.layout.strides, view.byte_offset]
