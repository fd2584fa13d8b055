"""How every device cuts up a reduction over one run of neighbouring axes.

A long run is cut into chunks of a fixed length, whose totals a second pass reduces. So threads
can share it, and the result still does not depend on how many there are. A product of floats
is not cut, since its factors are taken in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from serrano_py.core.dtypes import FLOAT64, DType, is_float
from serrano_py.core.sizes import Dim, Dims, ceil_divide, product
from serrano_py.operators.reductions import Reduction, is_ordered
from serrano_py.plan.steps import View
from serrano_py.scalar.numpy_form import highest, lowest

ROW_CHUNK, COLUMN_CHUNK = 16384, 256


class Pass(NamedTuple):
    """From x, which is (outer, length, inner), to y, which is (outer, chunks, inner)."""

    #: "sum", "mean", "prod", "max" or "min".
    kind: str
    x: View
    y: View
    outer: Dim
    length: Dim
    inner: Dim
    chunk: Dim
    chunks: Dim
    #: What a mean divides its total by.
    divisor: Dim


def passes(
    op: Reduction, x: View, y: View, allocate: Callable[[Dims, DType], View]
) -> Iterator[Pass]:
    kind = op._operator_kind.removeprefix("Reduce").lower()
    first, end = op.axes[0], op.axes[-1] + 1
    outer, length, inner = map(product, (x.dims[:first], x.dims[first:end], x.dims[end:]))
    chunk, divisor = ROW_CHUNK if inner == 1 else COLUMN_CHUNK, length
    if not is_ordered(op, x.dtype) and (not isinstance(length, int) or length > chunk):
        chunks, partial = ceil_divide(length, chunk), "sum" if kind == "mean" else kind
        totals = allocate((outer, chunks, inner), total_type(kind, x.dtype))
        yield Pass(partial, x, totals, outer, length, inner, chunk, chunks, 1)
        x, length = totals, chunks
    yield Pass(kind, x, y, outer, length, inner, length, 1, divisor)


def total_type(kind: str, dtype: DType) -> DType:
    """The accumulator's type: float64 for sums and products, so that small terms still count."""
    return FLOAT64 if is_float(dtype) and kind not in ("max", "min") else dtype


def neutral(kind: str, dtype: DType) -> Any:
    """The total of no values."""
    return {"max": lowest(dtype), "min": highest(dtype), "prod": 1}.get(kind, 0)
