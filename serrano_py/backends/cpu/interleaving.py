"""Small independent problems side by side, one in each lane of a vector.

Short Fourier transforms and small matrices have little in them to vectorise, but they come in
stacks. So the rows that hold a few of them are transposed into scratch memory, where element i of
all of them is vector i. The scalar algorithm then runs on vectors, with no shuffle and no tail, and
no problem's result can depend on its neighbours. It computes in float64.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from serrano_py.backends.cpu.routines import Kernel
from serrano_py.codegen.shuffles import transposed
from serrano_py.codegen.values import Operand, Pointer, Value
from serrano_py.core.dtypes import FLOAT64


class Vectors:
    """An array in scratch memory whose elements are vectors of float64."""

    def __init__(self, k: Kernel, start: Pointer) -> None:
        self._k, self.start, self.lanes = k, start, k.target.lanes(FLOAT64)

    @staticmethod
    def in_scratch(k: Kernel) -> Vectors:
        return Vectors(k, k.scratch(FLOAT64))

    def __add__(self, offset: Operand) -> Vectors:
        return Vectors(self._k, self.start + self._k.size(offset) * self.lanes)

    def __getitem__(self, index: Operand) -> Value:
        return (self + index).start.load(self.lanes)

    def __setitem__(self, index: Operand, value: Value | float) -> None:
        vector = value if isinstance(value, Value) else self._k.constant(value, FLOAT64)
        (self + index).start.store(vector.splat(self.lanes))


def members(k: Kernel, group: Value, count: Value) -> list[Value]:
    """The problem in each lane. The last of the `count` fills the lanes that have none."""
    lanes = k.target.lanes(FLOAT64)
    return [k.minimum(group * lanes + lane, count - 1) for lane in range(lanes)]


def columns(k: Kernel, rows: Sequence[Pointer], length: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over the columns of `rows`, each with its index. Some zeros may follow the last."""
    for first, mask in k.vectors(length, len(rows)):
        square = transposed([(row + first).load(len(rows), mask) for row in rows])
        for offset, column in enumerate(square):
            yield first + offset, column.to(FLOAT64)


def store(k: Kernel, source: Vectors, rows: Sequence[Pointer], length: Value) -> None:
    """The reverse of `columns`. It may read a few vectors beyond the `length` of the `source`."""
    for first, mask in k.vectors(length, len(rows)):
        square = [(source + first)[offset].to(rows[0].dtype) for offset in range(len(rows))]
        for row, vector in zip(rows, transposed(square), strict=True):
            (row + first).store(vector, mask)
