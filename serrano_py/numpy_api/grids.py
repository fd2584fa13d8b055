"""Arrays of indices: grids, triangles and diagonals, and flat offsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from serrano_py.core.dtypes import BOOL, INT64
from serrano_py.core.errors import InputError
from serrano_py.numpy_api.arguments import as_indices, whole
from serrano_py.numpy_api.creation import meshgrid, tri
from serrano_py.numpy_api.indexing import flatnonzero
from serrano_py.numpy_api.joining import stack
from serrano_py.numpy_api.operands import check_rank, larger, listed, require, smaller, steps
from serrano_py.numpy_api.table import implements

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


@implements(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False, *, like: Symbol) -> Any:
    counts = [whole(each, "dimensions") for each in dimensions]
    lines = [require(steps(like, n), n >= 0, "a length cannot be negative.") for n in counts]
    if not lines:
        return () if sparse else steps(like, 0).astype(dtype)
    grids = meshgrid(*(x.astype(dtype) for x in lines), sparse=sparse, indexing="ij")
    return grids if sparse else stack(grids)


@implements(np.ix_)
def ix_(*args: Symbol) -> tuple[Symbol, ...]:
    for x in args:
        check_rank(x, 1, 1)
    lines = (flatnonzero(x) if x.dtype == BOOL else x for x in args)
    # An empty list is lifted as floats.
    lines = (x.astype(INT64) if x.spec.size == 0 else x for x in lines)
    return meshgrid(*lines, sparse=True, indexing="ij")


@implements(np.diag_indices_from)
def diag_indices_from(arr: Symbol) -> tuple[Symbol, ...]:
    check_rank(arr, 2)
    side, *others = arr.lengths
    line = steps(arr, side)
    for other in others:
        line = require(line, other == side, "all axes must have one length.")
    return (line,) * arr.ndim


def _triangle(arr: Symbol, k: int) -> Symbol:
    """Which elements are on or below the diagonal `k`."""
    check_rank(arr, 2, 2)
    rows, columns = arr.lengths
    return tri(rows, columns, k, bool, like=arr)


@implements(np.tril_indices_from)
def tril_indices_from(arr: Symbol, k: int = 0) -> Any:
    return _triangle(arr, k).nonzero()


@implements(np.triu_indices_from)
def triu_indices_from(arr: Symbol, k: int = 0) -> Any:
    return (~_triangle(arr, whole(k, "k") - 1)).nonzero()


@implements(np.ravel_multi_index)
def ravel_multi_index(
    multi_index: Sequence[Symbol],
    dims: Any,
    mode: Literal["raise", "wrap", "clip"] = "raise",
    order: Literal["C", "F"] = "C",
) -> Symbol:
    lengths = [whole(each, "dims") for each in listed(dims)]
    if len(multi_index) != len(lengths):
        raise InputError(f"takes an index for each of {len(lengths)} axes, not {len(multi_index)}.")
    offset: Any = 0
    for given, count in [*zip(multi_index, lengths, strict=True)][:: 1 if order == "C" else -1]:
        index = as_indices(given, "multi_index").astype(INT64)
        if mode != "raise":
            index = index % count if mode == "wrap" else smaller(larger(index, 0), count - 1)
        is_within = (index >= 0) & (index < count)
        offset = offset * count + require(index, is_within, "an index is out of range.")
    result: Symbol = offset
    return result
