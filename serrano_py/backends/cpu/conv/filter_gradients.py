"""The gradient of a convolution for its filters: the result's gradient, transposed, times patches.

The product is small, and its K, the output pixels, is long. So it is one for `gemm/split_k.py`.
"""

from __future__ import annotations

from serrano_py.backends.cpu.conv import im2col
from serrano_py.backends.cpu.conv.im2col import MOST_LANES, Image, Patches
from serrano_py.backends.cpu.gemm import split_k
from serrano_py.backends.cpu.gemm.operands import Stack
from serrano_py.backends.cpu.reductions import totals
from serrano_py.backends.cpu.routines import Emitter
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import product, smaller
from serrano_py.operators.convolution import FilterGradientOperator
from serrano_py.operators.reductions import ReduceSumOperator
from serrano_py.plan.steps import View


def lower(
    op: FilterGradientOperator, inputs: list[View], outputs: list[View], step: Emitter
) -> None:
    x, g, (result,) = inputs[0], step.dense(inputs[1]), outputs
    pixels, filters, channels = product(g.dims[:-1]), result.dims[0], result.dims[2]
    rows, columns = filters // op.groups, op.window.taps * channels
    slides = op.window.slides(x.dims[1:-1], g.dims[1:-1])
    gather = im2col.gatherer(Image.of(x, step), slides, channels)
    patches = Patches(gather, channels, smaller(columns, split_k.WIDEST) + MOST_LANES, x.dtype)
    gradient = Stack(g, batch=(rows,), down=1, across=filters)
    chunks = split_k.count_chunks(pixels)
    parts = result if chunks == 1 else step.allocate((chunks, result.size), x.dtype)
    factors = split_k.Factors(gradient, patches, 1, pixels, op.groups)
    split_k.launch(factors, rows, columns, parts, step)
    if parts is not result:
        flat = result.laid_out(Layout.dense((1, result.size)))
        totals.lower(ReduceSumOperator(0, keepdims=True), [parts], [flat], step)
