"""Argmax and argmin. A NaN wins, as in NumPy.

Each lane keeps its best value and that value's index, and the lanes are compared at the end.
"""

from __future__ import annotations

from serrano_py.backends.cpu.elementwise.elements import across
from serrano_py.backends.cpu.reductions.lines import around
from serrano_py.backends.cpu.routines import Emitter, Kernel
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import FLOAT32, INT32, INT64, DType, is_float
from serrano_py.core.sizes import Dim, ceil_divide, larger, smaller
from serrano_py.operators.ranking import ArgExtreme, ArgMaxOperator
from serrano_py.plan.steps import View
from serrano_py.scalar.numpy_form import highest, lowest

_ROW_CHUNK, _COLUMN_CHUNK = 16384, 256
_COLUMNS = 256  # in a unit
_INTERLEAVED = 2  # vectors of a row, since each comparison waits for the last


def lower(op: ArgExtreme, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    """A long axis is cut into chunks, whose winners meet in a second pass."""
    (x, axis), largest = _as_stored(inputs[0], op.axis, step), isinstance(op, ArgMaxOperator)
    outer, length, inner = around(x.dims, axis)

    def launch(length: Dim, chunk: Dim, **tensors: View | None) -> None:
        chunks, blocks = ceil_divide(length, chunk), ceil_divide(inner, _COLUMNS)
        cycles = smaller(length, chunk) * smaller(inner, _COLUMNS) // 4
        step.launch_over(
            Units.of(outer * chunks * blocks, cycles), find, largest=largest,
            last=op.select_last_index, by_row=inner == 1, length=length, inner=inner, chunk=chunk,
            chunks=chunks, blocks=blocks, **tensors,
        )  # fmt: skip

    chunk, positions = _ROW_CHUNK if inner == 1 else _COLUMN_CHUNK, None
    if not isinstance(length, int) or length > chunk:
        dims = (outer, ceil_divide(length, chunk), inner)
        winners, positions = step.allocate(dims, x.dtype), step.allocate(dims, INT64)
        launch(length, chunk, x=x, origins=None, winners=winners, y=positions)
        x, length = winners, dims[1]
    launch(length, larger(length, 1), x=x, origins=positions, winners=None, y=outputs[0])


def _as_stored(x: View, axis: int, step: Emitter) -> tuple[View, int]:
    """`x` made dense, and where `axis` is in it. Moving that axis may save the copy."""
    axis %= len(x.dims)
    others = [each for each in range(len(x.dims)) if each != axis]
    for position in (axis, *others):
        layout = x.layout.permute([*others[:position], axis, *others[position:]])
        if layout.is_dense:
            return x.laid_out(layout), position
    return step.dense(x), axis


def find(
    k: Kernel, tile: Value, /, largest: bool, last: bool, by_row: bool, length: Value, inner: Value,
    chunk: Value, chunks: Value, blocks: Value, units: Units, x: Pointer, origins: Pointer | None,
    winners: Pointer | None, y: Pointer,
) -> None:  # fmt: skip
    """y and `winners` are (outer, chunks, inner). Any `origins` say where x's elements were."""
    dtype = x.dtype if x.dtype.itemsize >= 4 else FLOAT32 if is_float(x.dtype) else INT32
    lanes = k.target.lanes(dtype) * (_INTERLEAVED if by_row else 1)

    def finish(target: Value, first: Value, start: Value, index: Value) -> None:
        source = first + (index := index.to(INT64)) * inner
        y[target] = start + index if origins is None else origins[source]
        if winners is not None:
            winners[target] = x[source]

    for unit in units.in_tile(k, tile):
        line, left = (unit, 0) if by_row else (unit // blocks, unit % blocks * _COLUMNS)
        start = line % chunks * chunk
        count = k.minimum(chunk, length - start)
        first = (line // chunks * length + start) * inner + left
        if by_row:
            best = _Best(k, dtype, lanes, largest, last)
            for index, mask in k.vectors(count, lanes):
                vector = (x + (first + index)).load(lanes, mask)
                best.take(vector, k.iota(lanes, INT32) + index.to(INT32), mask)
            finish(line, first, start, best.overall)
            continue
        for column, width in k.blocks(0, k.minimum(_COLUMNS, inner - left), lanes):
            best, mask = _Best(k, dtype, lanes, largest, last), k.first_lanes(width, lanes)
            for index in k.range(0, count):
                best.take((x + (first + index * inner + column)).load(lanes, mask), index.to(INT32))
            found = best.by_lane
            for lane in k.range(0, width):
                target = line * inner + left + column + lane
                finish(target, first + column + lane, start, found.lane(lane))


class _Best:
    """In each lane, the extreme so far and its first position, or its `last`.

    NaNs have positions of their own, so that no comparison has to wait for a test for them.
    """

    def __init__(self, k: Kernel, dtype: DType, lanes: int, largest: bool, last: bool) -> None:
        self._k, self._dtype, self._largest, self._last = k, dtype, largest, last
        self._better = k.maximum if largest else k.minimum
        self._preferred = k.maximum if last else k.minimum
        self._nowhere: int = -1 if last else highest(INT32)
        self._value = k.variable(k.constant((lowest if largest else highest)(dtype), dtype, lanes))
        self._position = k.variable(k.constant(0, INT32, lanes))
        self._nan = k.variable(k.constant(self._nowhere, INT32, lanes))

    def take(self, x: Value, position: Value, mask: Value | None = None) -> None:
        k, x, best, nan = self._k, x.to(self._dtype), self._value.value, self._nan.value
        low, high = (best, x) if self._largest else (x, best)
        wins = low <= high if self._last else low < high
        self._position.value = k.select(
            wins if mask is None else wins & mask, position, self._position.value
        )
        self._value.value = self._better(x if mask is None else k.select(mask, x, best), best)
        self._nan.value = k.select(x != x, self._preferred(position, nan), nan)

    @property
    def by_lane(self) -> Value:
        nan = self._nan.value
        return self._k.select(nan != self._nowhere, nan, self._position.value)

    @property
    def overall(self) -> Value:
        k, value, nan = self._k, self._value.value, self._nan.value
        positions = k.select(
            value == across(value, self._better), self._position.value, self._nowhere
        )
        return across(k.select((nan != self._nowhere).any(), nan, positions), self._preferred)
