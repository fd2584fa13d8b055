"""Where the elements of a tensor lie in a block of memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from serrano_py.core.sizes import Dim, Dims, product

#: An axis of at most this length is too short for a vector, and such a stride too small to gather.
SHORT = 8


class Layout(NamedTuple):
    """Lengths, with strides and an offset that count elements."""

    dims: Dims
    strides: Dims
    offset: Dim = 0

    @staticmethod
    def dense(dims: Dims, offset: Dim = 0) -> Layout:
        return Layout(dims, _dense_strides(dims, 1), offset)

    @staticmethod
    def stored_in(order: Sequence[int], dims: Dims) -> Layout:
        """The one that is dense once it is permuted by `order`."""
        stored = Layout.dense(tuple(dims[axis] for axis in order))
        return stored.permute([order.index(axis) for axis in range(len(dims))])

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.strides, _dense_strides(self.dims, 1), strict=True)
        return all(n == 1 or a == b for n, (a, b) in zip(self.dims, pairs, strict=True))

    def permute(self, order: Sequence[int]) -> Layout:
        dims, strides = (tuple(old[axis] for axis in order) for old in (self.dims, self.strides))
        return Layout(dims, strides, self.offset)

    def broadcast(self, dims: Dims) -> Layout:
        own = [0 if n == 1 else stride for n, stride in zip(self.dims, self.strides, strict=True)]
        return Layout(dims, (0,) * (len(dims) - len(own)) + tuple(own), self.offset)

    def slice(self, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Layout:
        dims, strides = list(self.dims), list(self.strides)
        dims[axis], strides[axis] = length, strides[axis] * step
        return Layout(tuple(dims), tuple(strides), self.offset + start * self.strides[axis])

    def reshape(self, dims: Dims) -> Layout | None:
        """The same elements under other lengths, or None if they would have to move."""
        if self.is_dense:
            return Layout.dense(dims, self.offset)
        runs, (run_strides,) = collapse(self.dims, [self.strides])
        strides: list[Dim] = []
        for length, stride in zip(runs, run_strides, strict=True):
            # Each evenly strided run of old axes must be spanned by whole new axes.
            start = len(strides)
            ends = range(start + 1, len(dims) + 1)
            end = next((end for end in ends if product(dims[start:end]) == length), None)
            if end is None:
                return None
            strides += _dense_strides(dims[start:end], stride)
        return Layout(dims, (*strides, *[0] * (len(dims) - len(strides))), self.offset)


def collapse(dims: Dims, strides: Sequence[Dims]) -> tuple[Dims, list[Dims]]:
    """The fewest axes that visit the same elements of several tensors in the same order."""
    lengths: list[Dim] = []
    steps: list[list[Dim]] = []
    for axis, length in enumerate(dims):
        if length == 1:
            continue
        inner = [each[axis] for each in strides]
        if steps and all(a == b * length for a, b in zip(steps[-1], inner, strict=True)):
            lengths[-1], steps[-1] = lengths[-1] * length, inner
        else:
            lengths.append(length)
            steps.append(inner)
    return tuple(lengths), [tuple(step[i] for step in steps) for i in range(len(strides))]


def _dense_strides(dims: Dims, innermost: Dim) -> Dims:
    strides = [innermost]
    for length in dims[:0:-1]:
        strides.append(strides[-1] * length)
    return tuple(strides[::-1][: len(dims)])
