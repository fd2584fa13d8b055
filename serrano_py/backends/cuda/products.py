"""Matrix products, which go to cuBLAS, and attention, which is two of them around a formula."""

from __future__ import annotations

import functools
import itertools
from operator import mul
from typing import Any

from serrano_py.backends.cuda import formulas
from serrano_py.backends.cuda.blas import TYPE_CODES, ComputeType, Matrices
from serrano_py.backends.cuda.kernels import CudaEmitter
from serrano_py.backends.cuda.streams import CudaStream
from serrano_py.compiler.fused import (
    FusedAttentionOperator,
    FusedByteMatMulOperator,
    FusedMatMulOperator,
)
from serrano_py.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, widened
from serrano_py.core.layout import collapse
from serrano_py.core.sizes import Dim, Dims, is_nonnegative
from serrano_py.plan.steps import View, Word

_DOUBLE_SLOWNESS, _TENSOR_CORE_GAIN = 16, 4
_ITEMSIZES = {code: dtype.itemsize for dtype, code in TYPE_CODES.items()}


def lower(
    op: FusedMatMulOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    a, b, *others = inputs
    formulas.with_epilogue(
        functools.partial(multiply, a, b, step=step), widened(a.dtype), op.epilogue, others,
        outputs, step, takes=lambda y: y.dtype == a.dtype and y.layout.is_dense,
    )  # fmt: skip


def lower_attention(
    op: FusedAttentionOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    q, keys, values, *others = inputs
    dims = outputs[0].dims
    heads = (keys.dims if op.splits_heads else dims)[:-2]
    scores = step.allocate((*dims[:-1], keys.dims[-1]), values.dtype)

    def stacked(x: View) -> View | None:
        layout = x.layout.reshape((*heads, *x.dims[-2:])) if op.splits_heads else x.layout
        return None if layout is None else x.laid_out(layout)

    def dense_stacked(x: View) -> View:
        found = stacked(x) or stacked(step.dense(x))
        assert found is not None
        return found

    def takes(y: View) -> bool:
        found = stacked(y)
        return y.dtype == values.dtype and found is not None and _pitch(found, False) is not None

    multiply(dense_stacked(q), keys, dense_stacked(scores), step)
    formulas.launch([op.weights], scores.dims, [scores, *others[: op.count]], [scores], step)
    formulas.with_epilogue(
        lambda y: multiply(dense_stacked(scores), values, dense_stacked(y), step), values.dtype,
        op.epilogue, others[op.count :], outputs, step, takes=takes,
    )  # fmt: skip


def multiply(a: View, b: View, c: View, step: CudaEmitter) -> None:
    """c = a @ b. The elements of c fill its buffer, and those of a row lie side by side."""
    (a, a_transposed, a_pitch), (b, b_transposed, b_pitch) = _factor(a, step), _factor(b, step)
    c_pitch, (rows, columns), depth = _pitch(c, False), c.dims[-2:], a.dims[-1]
    assert c_pitch is not None
    batch, strides = _batch(c.dims[:-2], a, b, c)
    tall = [a_pitch * rows, 0, c_pitch * rows]
    if batch and not a_transposed and [each[-1] for each in strides] == tall:
        # Matrices that follow one another and share their right side are one tall matrix.
        rows, batch, strides = rows * batch[-1], batch[:-1], [each[:-1] for each in strides]
    compute_type = ComputeType.FLOAT64 if a.dtype == FLOAT64 else ComputeType.FLOAT32
    if step.fast_math and a.dtype == FLOAT32:
        compute_type = ComputeType.TENSOR_FLOAT32
    words: list[Word] = [int(compute_type), rows, columns, depth, c.buffer.nbytes]
    for view, pitch, transposed in (
        (a, a_pitch, a_transposed),
        (b, b_pitch, b_transposed),
        (c, c_pitch, 0),
    ):
        words += [view, TYPE_CODES[view.dtype], pitch, int(transposed)]
    words += [len(batch), *itertools.chain(*zip(batch, *strides, strict=True))]
    operations = 2 * c.size * depth * (_DOUBLE_SLOWNESS if a.dtype == FLOAT64 else 1)
    if a.dtype == FLOAT16 or compute_type == ComputeType.TENSOR_FLOAT32:
        operations //= _TENSOR_CORE_GAIN
    nbytes = sum(view.size * view.dtype.itemsize for view in (a, b, c))
    step.add(Gemm, words, c.size, step.cost(nbytes, operations))


class Gemm:
    """Stands for the code of a launch that `multiply` has made, and reads its words."""

    address, may_fault = 0, False

    @staticmethod
    def launch(stream: CudaStream, words: list[int]) -> None:
        compute_type, rows, columns, depth, nbytes = words[:5]
        operands = [words[start : start + 4] for start in (5, 9, 13)]
        if not depth:
            stream.clear(operands[2][0], nbytes)
            return
        # A strided-batched GEMM covers one batch axis, so it gets the longest. We loop over the
        # rest.
        axes = sorted(words[18 + 4 * axis : 22 + 4 * axis] for axis in range(words[17]))
        *outer, (count, *strides) = axes or [[1, 0, 0, 0]]
        for coordinates in itertools.product(*(range(axis[0]) for axis in outer)):
            matrices = []
            for index, (address, code, pitch, transposed) in enumerate(operands):
                address += _ITEMSIZES[code] * sum(
                    map(mul, coordinates, (a[1 + index] for a in outer))
                )
                matrices.append(Matrices(address, code, pitch, strides[index], transposed))
            a, b, c = matrices
            stream.blas.multiply(a, b, c, (count, rows, columns, depth), compute_type)


def _batch(batch: Dims, *views: View) -> tuple[Dims, list[Dims]]:
    """The fewest axes that reach the matrices of all `views`, and each one's strides."""
    return collapse(batch, [x.layout.broadcast((*batch, *x.dims[-2:])).strides[:-2] for x in views])


def _factor(x: View, step: CudaEmitter) -> tuple[View, bool, Dim]:
    """`x` where cuBLAS can read it, whether it lies there by columns, and its pitch."""
    for transposed in (False, True):
        if (pitch := _pitch(x, transposed)) is not None:
            return x, transposed, pitch
    return step.copy(x), False, x.dims[-1]


def _pitch(x: View, transposed: bool) -> Dim | None:
    """The distance between rows, or columns, if they are dense and surely do not overlap."""
    if x.layout.is_dense and not transposed:
        return x.dims[-1]
    order = -1 if transposed else 1
    (lines, length), (pitch, stride) = x.dims[-2:][::order], x.layout.strides[-2:][::order]
    pitch = length if lines == 1 else pitch
    forwards = all(map(is_nonnegative, (pitch - length, *x.layout.strides[:-2])))
    return pitch if forwards and 1 in (stride, length) else None


def lower_bytes(
    op: FusedByteMatMulOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    """cuBLAS has no product of unsigned by signed bytes. This one is exact, and not tuned."""
    a, b, *others = inputs

    def compute(c: View) -> None:
        batch, (a_strides, b_strides) = _batch(c.dims[:-2], a, b)
        axes = zip(
            (*batch, *c.dims[-2:]),
            (*a_strides, a.layout.strides[-2], 0),
            (*b_strides, 0, b.layout.strides[-1]),
            strict=True,
        )
        lines, numbers = [], dict[str, Any]()
        for n, axis in reversed(list(enumerate(axes))):
            lines.append(f"{{ i64 at = peel(rest, length{n}); a += at * a{n}, b += at * b{n}; }}")
            numbers |= zip((f"length{n}", f"a{n}", f"b{n}"), axis, strict=True)
        step.for_each(
            "multiply_bytes", "\n".join([*lines, _DOT_OF_BYTES]), c.size,
            step.cost(4 * c.size, 16 * c.size * a.dims[-1]), a=a, b=b, c=c, depth=a.dims[-1],
            a_step=a.layout.strides[-1], b_step=b.layout.strides[-2], **numbers,
        )  # fmt: skip

    formulas.with_epilogue(compute, INT32, op.epilogue, others, outputs, step)


_DOT_OF_BYTES = """\
u32 total = 0;
for (i64 k = 0; k < depth; ++k) total += u32(a[k * a_step] * b[k * b_step]);
c[element] = i32(total);
"""
