"""Calling LAPACK, through NumPy, on a stack of matrices from a thread of the pool.

NumPy releases the GIL for such a call, but the call cannot be interrupted, and one singular matrix
makes it raise for the whole stack. So a stack goes in tiles, and a tile that fails is halved until
the culprits are alone. Their results are NaN.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import threadpoolctl

from serrano_py.core.cancellation import cancellable_tiles, check_cancelled
from serrano_py.core.dtypes import FLOAT64, Array

# Work is counted as rows x columns x the shorter of the two, which is about the multiply-adds.
_TILE_WORK = 1 << 18
#: For a matrix whose work is in this range, BLAS is held to one thread. Its others would gain
#: little, and then spin for many milliseconds on the cores that the pool needs. A smaller matrix
#: does not wake them, and a larger one is worth it.
_ON_ONE_THREAD = range(1 << 15, 1 << 26)
_limiting = threading.Lock()


def on_each_matrix(
    routine: Callable[..., Sequence[Any]],
    operands: Sequence[Array],
    shapes: Sequence[tuple[int, ...]],
) -> list[Array]:
    """The results of `routine`, which have these `shapes`, for stacks of matrices that broadcast.

    The routine gets float64 stacks with one leading axis.
    """
    batches = {x.shape[:-2] for x in operands}
    batch = np.broadcast_shapes(*batches) if len(batches) > 1 else batches.pop()
    count, stacks = math.prod(batch), [_as_stack(x, batch) for x in operands]
    row_shapes = [shape[len(batch) :] for shape in shapes]
    work = min(operands[0].shape[-2:]) * sum(math.prod(x.shape[-2:]) for x in operands)

    def computed(start: int, stop: int) -> Iterator[Sequence[Array]]:
        try:
            yield routine(*(x[start:stop] for x in stacks))
        except np.linalg.LinAlgError:
            if stop - start == 1:
                yield [np.full((1, *shape), np.nan) for shape in row_shapes]
            else:
                check_cancelled()
                yield from computed(start, middle := (start + stop) // 2)
                yield from computed(middle, stop)

    size = max(_TILE_WORK // max(work, 64), 1)
    with _one_blas_thread() if work in _ON_ONE_THREAD else contextlib.nullcontext():
        tiles = [
            tile
            for part in cancellable_tiles(count, size)
            for tile in computed(part.start, part.stop)
        ]
    if not tiles:
        return [np.empty(shape) for shape in shapes]
    joined = tiles[0] if len(tiles) == 1 else map(np.concatenate, zip(*tiles, strict=True))
    return [y.reshape(shape) for y, shape in zip(joined, shapes, strict=True)]


def _as_stack(x: Array, batch: tuple[int, ...]) -> Array:
    x, matrix = x.astype(FLOAT64, copy=False), x.shape[-2:]
    whole = x if x.shape[:-2] == batch else np.broadcast_to(x, batch + matrix)
    return whole.reshape(math.prod(batch), *matrix)


def finite(a: Array) -> Array:
    """`a`, for a routine that iterates: on an infinity those may never end."""
    if not np.isfinite(a).all():
        raise np.linalg.LinAlgError
    return a


@functools.cache
def _blas() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit holds for the whole process, so one call at a time sets it and restores it."""
    with contextlib.ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_blas().limit(limits=1))
        yield
