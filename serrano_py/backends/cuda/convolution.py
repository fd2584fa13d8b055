"""Convolution and pooling. A convolution that mixes channels is an explicit im2col and a GEMM."""

from __future__ import annotations

import functools

from serrano_py.backends.cuda import windows
from serrano_py.backends.cuda.formulas import with_epilogue
from serrano_py.backends.cuda.kernels import CudaEmitter
from serrano_py.backends.cuda.products import multiply
from serrano_py.compiler.fused import FusedWindowOperator, Windowed
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import Dim, Dims, product
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.convolution import CorrelateOperator, FilterGradientOperator, Filtering
from serrano_py.operators.pooling import WindowMaxOperator
from serrano_py.operators.views import TransposeOperator
from serrano_py.operators.windows import FoldOperator
from serrano_py.plan.steps import View


def lower(
    op: FusedWindowOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    compute = functools.partial(_compute, op.first, inputs[: op.count], step=step)
    with_epilogue(compute, inputs[0].dtype, op.epilogue, inputs[op.count :], outputs, step)


def lower_alone(op: Windowed, inputs: list[View], outputs: list[View], step: CudaEmitter) -> None:
    _compute(op, inputs, outputs[0], step)


def _compute(op: Windowed, inputs: list[View], y: View, step: CudaEmitter) -> None:
    x = inputs[0]
    if isinstance(op, FoldOperator):
        windows.fold(op.window, x, y, step)
    elif not isinstance(op, CorrelateOperator):
        windows.pool("max" if isinstance(op, WindowMaxOperator) else "sum", op.window, x, y, step)
    elif op.is_depthwise(TensorSpec((w := inputs[1]).dims, w.dtype)):
        windows.depthwise(op.window, x, _permuted(w, [*range(1, len(w.dims)), 0], step), y, step)
    else:
        each, depth = w.dims[0] // op.groups, op.window.taps * w.dims[1]
        filters = _permuted(w, [0, *range(2, len(w.dims)), 1], step)
        multiply(
            _patches(op, x, y.dims, step), _seen_as(filters, (op.groups, each, depth), 0, 2, 1),
            _by_group(y, op.groups, each), step,
        )  # fmt: skip


def lower_filter_gradient(
    op: FilterGradientOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    x, g, (result,) = inputs[0], step.dense(inputs[1]), outputs
    each, patches = result.dims[0] // op.groups, _patches(op, x, g.dims, step)
    multiply(
        _seen_as(g, (product(g.dims[:-1]), op.groups, each), 1, 2, 0), patches,
        _seen_as(result, (op.groups, each, patches.dims[-1]), 0, 1, 2), step,
    )  # fmt: skip


def _patches(op: Filtering, x: View, dims: Dims, step: CudaEmitter) -> View:
    """The im2col matrix (groups, output pixels, taps * channels), for a result of `dims`."""
    slides = op.window.slides(x.dims[1:-1], dims[1:-1])
    depth = op.window.taps * (x.dims[-1] // op.groups)
    # A 1x1 convolution needs no copy.
    if all(s[:5] == (s.length, s.length, 1, 1, 1) for s in slides):
        return _by_group(step.dense(x), op.groups, depth)
    patches = step.allocate((*dims[:-1], op.groups * depth), x.dtype)
    windows.unfold(slides, x, patches, step, op.groups)
    return _by_group(patches, op.groups, depth)


def _by_group(image: View, groups: int, each: Dim) -> View:
    return _seen_as(image, (product(image.dims[:-1]), groups, each), 1, 0, 2)


def _seen_as(dense: View, dims: Dims, *order: int) -> View:
    return dense.laid_out(Layout.dense(dims, dense.layout.offset).permute(order))


def _permuted(w: View, order: list[int], step: CudaEmitter) -> View:
    """`w` made dense in this order of axes: once, ahead of the runs, if it is a constant."""
    permuted = w.laid_out(w.layout.permute(order))
    if permuted.layout.is_dense:
        return permuted
    return step.derive(w, TransposeOperator(order)) or step.copy(permuted)
