"""Integer products and convolutions for the QDQ format, which dequantizes both of their sides.

A scale that does not change along the inner axis can be factored out of the sum, which leaves a sum
of integers. That one is exact, so the result differs from the graph's only by fewer roundings.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from serrano_py.compiler.rewrites.matching import Declined, Node, Outcome
from serrano_py.core.dtypes import FLOAT32, INT32
from serrano_py.core.sizes import product
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.integer_products import (
    LARGEST_TERM,
    ByteCorrelateOperator,
    ByteMatMulOperator,
    centred_convolution,
    centred_product,
)
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.quantization import INT8, UINT8
from serrano_py.operators.views import TransposeOperator
from serrano_py.operators.windows import UnfoldOperator
from serrano_py.scalar.expression import Scalar

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

_DEEPEST = (2**31 - 1) // LARGEST_TERM  # a longer sum could wrap around
_RANGES = {INT8: range(-128, 128), UINT8: range(256)}


class _Quantized(NamedTuple):
    """The operands of (values - zero) * scale, all of one rank."""

    values: Symbol
    zero: Symbol | None
    scale: Symbol | None

    def is_uniform_along(self, axis: int) -> bool:
        return all(each is None or each.spec.dims[axis] == 1 for each in (self.zero, self.scale))


def multiply_in_integers(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """dequantize(a) @ dequantize(b) is (a - zero) @ (b - zero) in int32, times both scales."""
    a, b = node.inputs
    if (left := _quantized(trace, a)) is None or (right := _quantized(trace, b)) is None:
        return None
    if not isinstance(depth := b.spec.dims[-2], int) or depth > _DEEPEST:
        return Declined("the inner axis is open, or so long that a sum could overflow int32")
    if not (left.is_uniform_along(-1) and right.is_uniform_along(-2)):
        return Declined("a scale or a zero point changes along the inner axis")
    sums = centred_product(left.values, right.values, left.zero, right.zero)
    return [_scaled(sums, left.scale, right.scale)]


def convolve_in_integers(trace: Trace, node: Node[CorrelateOperator]) -> Outcome:
    """The same for a convolution, whose image has one scale and whose filters may have one each."""
    op, (x, w), _ = node
    if (image := _quantized(trace, x)) is None or (filters := _quantized(trace, w)) is None:
        return None
    if op.groups > 1 or not trace.options.is_for_cpu:
        return None
    if not isinstance(depth := product(w.spec.dims[1:]), int) or depth > _DEEPEST:
        return Declined("a filter's size is open, or so large that a sum could overflow int32")
    is_uniform = all(map(image.is_uniform_along, range(x.ndim)))
    if not (is_uniform and all(map(filters.is_uniform_along, range(1, w.ndim)))):
        return Declined("a scale or a zero point changes within the image or within a filter")
    x_zero, x_scale = (None if each is None else each.reshape(()) for each in image[1:])
    w_zero, w_scale = (None if each is None else each.reshape(-1) for each in filters[1:])
    sums = centred_convolution(op.window, image.values, filters.values, x_zero, w_zero)
    return [_scaled(sums, x_scale, w_scale)]


def unfold_bytes(trace: Trace, node: Node[ByteCorrelateOperator]) -> Outcome:
    """Only the CPU convolves bytes. Elsewhere the patches are written out, and multiplied."""
    op, (x, w), _ = node
    if trace.options.is_for_cpu:
        return None
    patches, depth = UnfoldOperator(op.window)(x), product(w.spec.dims[1:])
    filters = w.reshape(*w.lengths[:2], op.window.taps).mT.reshape(w.lengths[0], depth)
    return [ByteMatMulOperator()(patches.reshape(*patches.lengths[:-2], depth), filters.T)]


def _scaled(sums: Symbol, *scales: Symbol | None) -> Symbol:
    y = sums.astype(FLOAT32)
    for scale in scales:
        y = y if scale is None else y * scale
    return y


def _quantized(trace: Trace, x: Symbol) -> _Quantized | None:
    """What `x` was dequantized from, and perhaps then transposed."""
    made = x.operation
    if made is None or made in trace.as_written or trace.provenance.is_pinned(made):
        return None
    op = made.operator
    if isinstance(op, TransposeOperator):
        if (source := _quantized(trace, made.inputs[0])) is None:
            return None
        order = op.order(x.ndim)
        zero, scale = (None if each is None else each.transpose(order) for each in source[1:])
        return _Quantized(source.values.transpose(order), zero, scale)
    if type(op) is not FormulaOperator or len(op.roots) > 1 or x.dtype != FLOAT32:
        return None
    if (parts := _parts(op.roots[0])) is None:
        return None

    def symbol(leaf: Scalar) -> Symbol:
        y = (
            made.inputs[leaf.detail]
            if leaf.primitive == "argument"
            else trace.constant(leaf.detail)
        )
        return y.reshape((1,) * (x.ndim - y.ndim) + y.spec.dims)

    zero, scale = (None if each is None else symbol(each) for each in parts[1:])
    found = _Quantized(symbol(parts[0]), zero, scale)
    return found if found.values.spec.dims == x.spec.dims else None


def _parts(root: Scalar) -> tuple[Scalar, Scalar | None, Scalar | None] | None:
    """The leaves of float32(int32(value) - int32(zero)) * scale. The last two are optional."""
    unscaled, scale = root.args if root.primitive == "multiply" else (root, None)
    if unscaled.primitive != "cast" or (centred := unscaled.args[0]).dtype != INT32:
        return None
    wide, zero = centred.args if centred.primitive == "subtract" else (centred, None)
    value = _byte_in(wide)
    if value is None or (scale is not None and scale.args):
        return None
    if zero is None or (zero.primitive == "constant" and int(zero.detail) in _RANGES[value.dtype]):
        return value, zero, scale
    zero = _byte_in(zero)
    return None if zero is None or zero.dtype != value.dtype else (value, zero, scale)


def _byte_in(wide: Scalar) -> Scalar | None:
    """The 8-bit input that `wide` is a cast of."""
    inner = wide.args[0] if wide.primitive == "cast" else wide
    return inner if inner.primitive == "argument" and inner.dtype in _RANGES else None
