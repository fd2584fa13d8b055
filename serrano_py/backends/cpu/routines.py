"""How a kernel gets its arguments, and how it is compiled only once.

A routine is a Python function that writes native code. Its positional-only parameters are what
its native caller passes, each as a 64-bit `Value` or as a named tuple of those. A launch passes the
tile's number. Its other arguments are bound when a plan is made, and what they are decides what the
code sees:

    an int or a size    a `Value` that is read at run time, so any size runs on the same code
    a NumPy scalar      the same, with its dtype
    a `View`            a `Pointer` to its first element
    a `Call`            a `Routine`: another routine with its own arguments, called by address
    a tuple             a tuple of these
    anything else       itself, at compile time

So the structure of the arguments is the cache key, and a kernel and its launch cannot disagree.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.abi import RunState, WorkerState, claims_of
from serrano_py.codegen.builder import Function, Record, module_text
from serrano_py.codegen.linker import Library
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import BYTE, Operand, Pointer, Value
from serrano_py.compiler.lowering import Lowering
from serrano_py.core.caches import BoundedCache
from serrano_py.core.dtypes import BOOL, INT64, DType
from serrano_py.core.faults import Fault
from serrano_py.core.host import ARRAY_DATA_OFFSET
from serrano_py.core.sizes import Dim, Size, apply
from serrano_py.plan.steps import MOST_SHARED_ROWS, KernelLaunch, SharedLaunch, View, Word
from serrano_py.scalar.numpy_form import LARGEST_INDEX

#: A smaller weight is read sooner than runs can meet.
_LEAST_SHARED_BYTES = 32 << 10

_compiled = BoundedCache[Hashable, Library](1024)


class Kernel(Function):
    """A routine under construction."""

    def __init__(self, count: int, target: Target, arguments: Mapping[str, Any]) -> None:
        super().__init__("routine", count + 2, target)
        self.worker = Record(WorkerState, self.parameters[1])
        self._run, self._arguments = Record(RunState, self.worker.run), arguments

    def read_arguments(self, words: Pointer, claim: Record | None = None) -> dict[str, Any]:
        """The bound arguments, from the words of this run or of the one that has `claim`."""
        run = self._run if claim is None else Record(RunState, claim.run)
        positions = itertools.count(1)  # word 0 is the address of the code

        def read(value: Any) -> Any:
            """What the code sees of a bound `value`. This mirrors `Call.words`."""
            if isinstance(value, tuple):
                items = [read(item) for item in value]
                return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
            if not _width(value):
                return value
            word = words[next(positions)]
            if isinstance(value, View):  # the number of a NumPy array, and an offset into its data
                array = run.arrays.pointer(INT64)[word]
                start = (array + ARRAY_DATA_OFFSET).pointer(INT64)[0].pointer()
                return (start + words[next(positions)]).retyped(value.dtype)
            if isinstance(value, Call):
                return Routine(self, words + word, claim)
            if isinstance(value, np.generic):
                bits = word.to(np.dtype(f"i{value.itemsize}"))
                return bits.to(BOOL) if value.dtype == BOOL else bits.bits_as(value.dtype)
            return word

        return {name: read(value) for name, value in self._arguments.items()}

    def sharers(self) -> Iterator[Any]:
        """A loop over the runs that share the tile, whose body gets each one's own arguments.

        A routine that is called from those sees that run's arrays, and a fault in it is that run's.
        """
        for claim in claims_of(self, self.worker):
            self.worker.run = claim.run
            yield SimpleNamespace(**self.read_arguments(claim.code.pointer(INT64), claim))
        self.worker.run = self._run.address

    def own_task(self) -> tuple[Record, Value]:
        """The run and the task of the tile, which must not be a shared one."""
        return self._run, self.worker.task

    def scratch(self, dtype: DType = BYTE) -> Pointer:
        """The memory that the launch asked for, which is this thread's alone."""
        return self.worker.scratch.pointer(dtype)

    def leave_if_stopped(self) -> None:
        """Return if the run has been cancelled or has failed, unless other runs share the tile."""
        with self.when((self._run.stopped != 0) & (self.worker.claimed == 1)):
            self.leave(Fault.STOPPED)

    def checked_index(self, index: Value, length: Value, mask: Value | None = None) -> Value:
        """`index` counted from the front. The routine fails here if it is out of range."""
        index = self.minimum(index, LARGEST_INDEX) if index.dtype == np.uint64 else index
        index, length = self.unify(index.to(INT64), length)
        outside = (index < -length) | (index >= length)
        outside = outside if mask is None else outside & mask
        with self.when(outside.any()):
            for lane in self.range(0, outside.lanes):
                with self.when(outside.lane(lane)):
                    self.worker.bad_index = index.lane(lane)
                    self.worker.bad_length = length.lane(lane)
                    self.leave(Fault.BAD_INDEX)
        return self.select(index < 0, index + length, index)

    def unravel(self, index: Value, dims: Sequence[Value]) -> list[Value]:
        """The coordinates of the element at `index` in a tensor that is not empty."""
        coordinates = []
        for length in dims[:0:-1]:
            coordinates.append(index % length)
            index = index // length
        return [index, *reversed(coordinates)][: len(dims)]

    def offset(self, coordinates: Sequence[Value], strides: Sequence[Value]) -> Value:
        return sum((a * b for a, b in zip(coordinates, strides, strict=True)), self.size(0))


class Routine:
    """Another routine, as its caller sees it.

    If it fails, so does the caller. In a tile that a batch shares, only the run with the `claim`
    fails, and the tile goes on for the others.
    """

    def __init__(self, kernel: Kernel, words: Pointer, claim: Record | None) -> None:
        self._kernel, self._words, self._claim = kernel, words, claim

    def __call__(self, *arguments: Operand | Pointer | tuple[Any, ...]) -> None:
        k = self._kernel
        fault = k.call_address(self._words[0], self._words, k.worker.address, *_leaves(arguments))
        with k.when(fault != 0):
            if self._claim is None:
                k.leave(fault)
            else:
                self._claim.fault = fault


class Call:
    """A routine with the arguments that a plan binds."""

    def __init__(self, routine: Callable[..., None], /, **arguments: Any) -> None:
        self.routine, self.arguments = routine, arguments

    def words(self, target: Target) -> list[Word]:
        """The code, its arguments, and then those of the routines that it calls."""
        leaves = list(_leaves(tuple(self.arguments.values())))
        words: list[Word] = [self._compile(target)]
        count = 1 + sum(map(_width, leaves))
        nested: list[Word] = []
        for leaf in leaves:
            if isinstance(leaf, Call):
                words.append(count + len(nested))
                nested += leaf.words(target)
            elif isinstance(leaf, View):
                words += [leaf.buffer, leaf]
            elif isinstance(leaf, np.generic):
                words.append(int.from_bytes(leaf.tobytes(), "little", signed=True))
            elif _width(leaf):
                words.append(leaf)
        return words + nested

    def source(self, target: Target) -> str:
        kinds = _native_parameters(self.routine)
        count = sum(1 if kind is Value else len(kind._fields) for kind in kinds)
        kernel = Kernel(count, target, self.arguments)
        words = iter(kernel.parameters[2:])
        passed = [
            next(words) if kind is Value else kind(*itertools.islice(words, len(kind._fields)))
            for kind in kinds
        ]
        bound = kernel.read_arguments(kernel.parameters[0].pointer(INT64))
        self.routine(kernel, *passed, **bound)
        return module_text([kernel])

    def _compile(self, target: Target) -> Library:
        key = (self.routine, target, *self.arguments, _structure(tuple(self.arguments.values())))
        found = _compiled.get(key)
        return found or _compiled.put(key, Library(self.source(target), ["routine"], target))


class Emitter:
    """The step that is being built, as a kernel's lowering sees it: every `step` in this package.

    It launches `Call`s, and passes on what `compiler/lowering.py` offers any device: temporary
    buffers, dense copies, and weights that are derived once and not in each run.
    """

    def __init__(self, lowering: Lowering, target: Target) -> None:
        self.target, self._lowering = target, lowering
        self.allocate, self.dense, self.derive = lowering.allocate, lowering.dense, lowering.derive
        self.expression_of, self.is_in_loop = lowering.expression_of, lowering.is_in_loop
        self.copy, self.missed = lowering.copy, lowering.missed

    def launch(self, call: Call, *, tiles: Dim, cost: Dim, scratch: Dim = 0) -> None:
        self.last = KernelLaunch(call.words(self.target), tiles, scratch, cost)
        self._lowering.launch(self.last)

    def launch_over(self, units: Units, routine: Callable[..., None], /, **arguments: Any) -> None:
        """Launch a `routine` that takes these `units` as an argument of that name."""
        self.launch(Call(routine, **arguments, units=units), tiles=units.tiles, cost=units.cost)

    def may_share(self, weight: View, rows: Dim) -> bool:
        """Whether a product's `weight` is the same in every run, and its `rows` may be few."""
        is_large = isinstance(size := weight.buffer.nbytes, int) and size >= _LEAST_SHARED_BYTES
        return is_large and weight.buffer.expr is not None and apply(_few, rows) != 0

    def share(self, call: Call, *, weight: View, rows: Dim, tiles: Dim, scratch: Dim) -> None:
        """Say how a batch of runs does the last launch, in one pass over its `weight`."""
        words, rows = call.words(self.target), apply(_few, rows, nonnegative=True)
        self.last.shared = SharedLaunch(words, tiles, scratch, weight.buffer, rows, self.last.cost)


@functools.cache
def _native_parameters(routine: Callable[..., None]) -> list[Any]:
    """The types of those that are positional only, after the `Kernel`."""
    parameters = inspect.signature(routine, eval_str=True).parameters.values()
    return [each.annotation for each in parameters if each.kind is each.POSITIONAL_ONLY][1:]


def _few(rows: int) -> int:
    """The rows that a run brings to a batch: none, if it has too many to gain from one."""
    return rows if rows <= MOST_SHARED_ROWS else 0


def _is_size(value: Any) -> bool:
    return type(value) is int or isinstance(value, Size)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _width(leaf: Any) -> int:
    """How many words it takes. One that takes none is fixed in the code."""
    if isinstance(leaf, View):
        return 2
    return int(_is_size(leaf) or isinstance(leaf, Call | np.generic))


def _structure(value: Any) -> Hashable:
    """All that the code can know of an argument."""
    if isinstance(value, tuple):
        return type(value), *map(_structure, value)
    if isinstance(value, View | np.generic):
        return isinstance(value, View), value.dtype
    return int if _is_size(value) else Call if isinstance(value, Call) else (value,)
