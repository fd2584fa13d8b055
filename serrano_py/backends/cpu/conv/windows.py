"""Whatever slides a window over an image: binding its epilogue, and choosing its kernel.

If channels mix, it is a product (`direct.py`). If each keeps to itself, it is not (`depthwise.py`).
Both take images with their channels last. The compiler leaves some with them first (`planar.py`).
"""

from __future__ import annotations

from serrano_py.backends.cpu.conv import depthwise, direct, filters, planar
from serrano_py.backends.cpu.conv.im2col import within_lines
from serrano_py.backends.cpu.elementwise import formulas
from serrano_py.backends.cpu.elementwise.formulas import BoundFormula
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Region, Strided
from serrano_py.backends.rows import Block
from serrano_py.codegen.values import Value
from serrano_py.compiler.fused import Convolving, FusedWindowOperator, Windowed
from serrano_py.core.dtypes import INT32, DType, widened
from serrano_py.core.layout import Layout
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.planes import PlanarOperator
from serrano_py.operators.quantization import UINT8
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import argument


def lower(op: FusedWindowOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    first, x, dims = op.first, inputs[0], outputs[0].dims
    if isinstance(first, PlanarOperator):
        epilogue = formulas.bind(op.epilogue, dims, [Block(x.dtype), *inputs[op.count :]], outputs)
        planar.launch(first.inner, x, inputs[1] if op.count > 1 else None, dims, epilogue, step)
        return
    if not isinstance(first, Convolving):
        depthwise.launch(first, x, None, dims, _epilogue(op, x.dtype, inputs[1:], outputs), step)
        return
    epilogue = _epilogue(op, INT32 if x.dtype == UINT8 else widened(x.dtype), inputs[2:], outputs)
    if isinstance(first, CorrelateOperator) and first.is_depthwise(
        TensorSpec(inputs[1].dims, x.dtype)
    ):
        # As one panel with a column for each channel, the weights are a matrix (taps, channels).
        weights = filters.packed(inputs[1], nr=first.groups, groups=1, step=step).data
        depthwise.launch(first, x, weights, dims, epilogue, step)
    else:
        direct.launch(first, x, inputs[1], epilogue, [*outputs, *inputs[2:]], step)


def lower_alone(op: Windowed, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    """One that was fused with nothing gets an epilogue that only stores."""
    lower(FusedWindowOperator(op, (argument(0, outputs[0].dtype),)), inputs, outputs, step)


def _epilogue(
    op: FusedWindowOperator, dtype: DType, others: list[View], outputs: list[View]
) -> BoundFormula:
    """A formula's vectors lie along the channels, or along a line if there is only one channel."""
    dims = outputs[0].dims
    if dims[-1] != 1:
        return formulas.bind(op.epilogue, dims, [Block(dtype), *others], outputs)

    def squeezed(x: View) -> View:
        return x.laid_out(Layout(dims[:-1], x.layout.broadcast(dims).strides[:-1], x.layout.offset))

    read, written = [*map(squeezed, others)], [*map(squeezed, outputs)]
    lines = formulas.bind(op.epilogue, dims[:-1], [Block(dtype), *read], written)
    call = Call(along_lines, dtype=dtype, line=dims[-2], rows=lines.call)
    return lines._replace(call=call)


def along_lines(
    k: Kernel, part: Region, block: Strided, scratch: Value, /, dtype: DType, line: Value,
    rows: Routine,
) -> None:  # fmt: skip
    """Close up a block of pixels with one channel, for a formula whose `rows` are lines."""
    first, count, pixels, pitch = part.top, part.height, block.start.pointer(dtype), block.pitch
    for index in k.range(0, count):
        pixels[index] = pixels[index * pitch]
    for pixel, run in within_lines(k, first, first + count, line):
        piece = Region(pixel // line, 1, pixel % line, run)
        rows(piece, Strided(pixels + (pixel - first), 0), scratch)
