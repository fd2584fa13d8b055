"""Reading slices at indices, and adding them back. Every index is checked before it is used."""

from __future__ import annotations

from serrano_py.backends.cuda.kernels import CudaEmitter
from serrano_py.core.dtypes import FLOAT32, FLOAT64, DType
from serrano_py.core.sizes import larger, product
from serrano_py.operators.indexing import GatherOperator, ScatterOperator
from serrano_py.plan.steps import View

# `whole` is (outer, length, inner), and `slices` is (outer, count, inner).
_PAIRING = """\
const i64 column = peel(rest, maximum(inner, 1LL));
const i64 index = checked_index(report, indices[peel(rest, count)], length);
if (index < 0 || inner == 0) return;
whole += (rest * length + index) * inner + column;
"""


def lower_gather(
    op: GatherOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    data, indices = map(step.dense, inputs)
    _launch("gather", "slices[element] = *whole;", op.axis, data, indices, outputs[0], step)


def is_atomic(op: ScatterOperator, dtype: DType) -> bool:
    """Whether one atomic instruction combines an update with its target, as the kernel needs."""
    return op.reduction == "add" and dtype in (FLOAT32, FLOAT64)


def lower_scatter(
    op: ScatterOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    """The result holds the data already. Repeated indices add up in any order."""
    (indices, updates), (y,) = map(step.dense, inputs[1:]), outputs
    _launch("scatter_add", "atomicAdd(whole, slices[element]);", op.axis, y, indices, updates, step)


def _launch(
    name: str, action: str, axis: int, whole: View, indices: View, slices: View, step: CudaEmitter
) -> None:
    axis %= len(whole.dims)
    inner = product(whole.dims[axis + 1 :])
    size = product(whole.dims[:axis]) * indices.size * larger(inner, 1)
    step.for_each(
        name, _PAIRING + action, size, step.cost(4 * size * whole.dtype.itemsize), whole=whole,
        indices=indices, slices=slices, length=whole.dims[axis], inner=inner, count=indices.size,
    )  # fmt: skip
