"""A formula that reads concatenations which are never made.

f(concat(a, b), c) is f(a, the first part of c) beside f(b, the rest of c). So the formula is cut at
each seam of its inputs, and launched once for each box in between, where every input is a plain
view. A stencil that is written with `np.roll` becomes its interior, its edges and its corners.

A concatenation is copied after all if its pieces come from far larger values, which would all be
kept until the formula ran.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from serrano_py.core import assumptions, sizes
from serrano_py.core.sizes import Dim, Dims
from serrano_py.plan.steps import View


class Joined(NamedTuple):
    """The concatenation of `pieces` along `axis`."""

    axis: int
    pieces: Sequence[View]


def boxes(dims: Dims, operands: Sequence[View | Joined]) -> Iterator[tuple[Dims, list[View]]]:
    """The shape of each box that is not empty, and the part of each operand that lies in it."""
    joined = next((x for x in operands if isinstance(x, Joined)), None)
    if joined is None:
        yield dims, [x for x in operands if isinstance(x, View)]
        return
    axis = joined.axis
    for piece, start, end in _spans(joined):
        if start != end:
            parts = [piece if x is joined else _part(x, dims, axis, start, end) for x in operands]
            yield from boxes((*dims[:axis], end - start, *dims[axis + 1 :]), parts)


def _spans(x: Joined) -> Iterator[tuple[View, Dim, Dim]]:
    """Each piece, with where it starts and ends."""
    lengths = [piece.dims[x.axis] for piece in x.pieces]
    for piece, start, length in zip(x.pieces, sizes.starts(lengths), lengths, strict=True):
        yield piece, start, start + length


def _part(x: View | Joined, dims: Dims, axis: int, start: Dim, end: Dim) -> View | Joined:
    """`x`, which broadcasts to `dims`, from `start` to `end` along `axis`."""
    if isinstance(x, View):
        return _sliced(x.laid_out(x.layout.broadcast(dims)), axis, start, end)
    if x.axis != axis:
        return x._replace(pieces=[_sliced(piece, axis, start, end) for piece in x.pieces])
    pieces = []
    for piece, first, last in _spans(x):
        low, high = assumptions.maximum(first, start), assumptions.minimum(last, end)
        if assumptions.is_less(low, high) is not False:
            pieces.append(_sliced(piece, axis, low - first, high - first))
    return x._replace(pieces=pieces)


def _sliced(x: View, axis: int, start: Dim, end: Dim) -> View:
    return x.laid_out(x.layout.slice(axis, start, end - start))
