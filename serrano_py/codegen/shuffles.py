"""Rearranging the lanes of several vectors, in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from serrano_py.codegen.values import Value


def picked(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """The chosen elements of `vectors`, which are counted as if they lay end to end."""
    lanes = vectors[0].lanes
    result = vectors[0].shuffle(vectors[0], [pick % lanes for pick in picks])
    for number, vector in enumerate(vectors[1:], 1):
        order = [lanes + p % lanes if p // lanes == number else i for i, p in enumerate(picks)]
        result = result.shuffle(vector, order)
    return result


def deinterleaved(vectors: Sequence[Value]) -> list[Value]:
    """From n vectors that hold records of n fields, such as RGB pixels, a vector for each field.

    Picking each field out of all n vectors takes n² shuffles. If n is even, n shuffles part the
    even fields from the odd ones instead, and leave two problems of half the size.
    """
    n, lanes = len(vectors), vectors[0].lanes
    if n % 2:
        return [picked(vectors, range(field, n * lanes, n)) for field in range(n)]
    halves = [
        deinterleaved(
            [picked(vectors[i : i + 2], range(odd, 2 * lanes, 2)) for i in range(0, n, 2)]
        )
        for odd in (0, 1)
    ]
    return [field for pair in zip(*halves, strict=True) for field in pair]


def interleaved(fields: Sequence[Value]) -> list[Value]:
    """The inverse of `deinterleaved`."""
    n, lanes = len(fields), fields[0].lanes
    if n % 2 or n == 2:
        order = [i % n * lanes + i // n for i in range(n * lanes)]
        return [picked(fields, order[i * lanes : (i + 1) * lanes]) for i in range(n)]
    pairs = zip(interleaved(fields[::2]), interleaved(fields[1::2]), strict=True)
    return [vector for pair in pairs for vector in interleaved(pair)]


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """A square's columns. Swap the off-diagonal blocks, then those in each block, down to lanes."""
    lanes, size, square = len(vectors), len(vectors) // 2, list(vectors)
    while size:
        low = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
        high = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
        square = [
            square[i & ~size].shuffle(square[i | size], high if i & size else low)
            for i in range(lanes)
        ]
        size //= 2
    return square
