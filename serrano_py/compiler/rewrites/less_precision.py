"""What `precision=` does to the products and convolutions that have a fixed weight.

The weight's side of each rewrite depends on parameters alone, so constant folding does it once for
each set of them. The other side is rounded in each run, with no scale shared between two rows of a
batch. Products that read one value, as those for queries, keys and values do, share its rounding.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from serrano_py.compiler.rewrites.matching import Declined, Node, Outcome
from serrano_py.compiler.winograd import suits_winograd
from serrano_py.core.dtypes import BFLOAT16, FLOAT32
from serrano_py.core.operator import Operator
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.integer_products import centred_convolution, centred_product
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.quantization import INT8, UINT8, AllowInt8ActivationsOperator
from serrano_py.operators.reductions import ReduceMaxOperator
from serrano_py.operators.rounding import INT8_LIMIT, UNSIGNED_ZERO, RoundRowsOperator
from serrano_py.operators.small_types import UnpackBitsOperator, bits_in
from serrano_py.operators.windows import Window
from serrano_py.plan.constants import ConstantExpr, Derived

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

#: With a smaller weight, or fewer columns, rounding the other side takes longer than it saves.
_SMALLEST, _FEWEST_COLUMNS = 1 << 12, 32
#: The elements that are rotated together. Fewer would not spread an outlier enough.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 64
_DEEPEST = (2**31 - 1) // INT8_LIMIT**2  # a longer sum could wrap around


def multiply_in_int8(trace: Trace, node: Node[MatMulOperator]) -> Outcome:
    """a @ b is the integer product of a's rows and b's columns, rounded, times their scales."""
    a, b = node.inputs
    if trace.options.rounding.precision != "int8" or not _is_worth_rounding(trace, node):
        return None
    if _has_few_bits(trace.constant_exprs[b]):  # it would only grow, and has a format of its own
        is_marked = b.operation and isinstance(b.operation.operator, AllowInt8ActivationsOperator)
        marked = b if is_marked else AllowInt8ActivationsOperator()(b)
        return Node(node.op, [a, marked], node.specs)
    if isinstance(block := _block_for(b.spec.dims[0], b.spec.dims[0]), Declined):
        return block
    rows, of_rows = RoundRowsOperator(UINT8, INT8_LIMIT, block)(a)
    columns, of_columns = _rounded_weight(trace, b.T, block)
    sums = centred_product(rows, columns.T, _zero(trace), None)
    return [sums.astype(FLOAT32) * of_columns * of_rows]


def convolve_in_int8(trace: Trace, node: Node[CorrelateOperator]) -> Outcome:
    """The same, with each pixel's channels as a row.

    A sum over several taps needs one scale for all their pixels, which is that of the whole image.
    """
    op, (x, w), _ = node
    if trace.options.rounding.precision != "int8" or not _is_worth_rounding(trace, node):
        return None
    dims: Any = w.spec.dims
    if isinstance(block := _block_for(dims[1], math.prod(dims[1:])), Declined):
        return block
    rounding = RoundRowsOperator(UINT8, INT8_LIMIT, block)
    pixels, of_pixels = rounding(x)
    if not _is_pointwise(op.window):
        of_pixels = ReduceMaxOperator(range(1, x.ndim), keepdims=True)(of_pixels)
        pixels, _ = rounding(x, of_pixels)
    upright = w.transpose([0, *range(2, w.ndim), 1])
    filters, of_filters = _rounded_weight(trace, upright.reshape(dims[0], -1), block)
    filters = filters.reshape(upright.lengths).transpose([0, w.ndim - 1, *range(1, w.ndim - 1)])
    sums = centred_convolution(op.window, pixels, filters, _zero(trace), None)
    return [sums.astype(FLOAT32) * of_filters * of_pixels]


def multiply_in_bfloat16(trace: Trace, node: Node[MatMulOperator | CorrelateOperator]) -> Outcome:
    """Both sides are rounded to bfloat16, and the kernel sums their products in float32."""
    op, (x, w), specs = node
    if trace.options.rounding.precision != "bfloat16" or not _is_worth_rounding(trace, node):
        return None
    if _has_few_bits(trace.constant_exprs[w]):
        return None
    if x.spec.dims[-1] % 2 != 0:
        return Declined("the inner axis is odd, and the instruction takes pairs")
    if isinstance(op, CorrelateOperator) and suits_winograd(op, w.spec.dims[1], node.dims) != 0:
        return None  # which saves as many multiplications, and rounds nothing
    return trace.primitive(op, [x.astype(BFLOAT16), w.astype(BFLOAT16)], specs)


def _is_worth_rounding(trace: Trace, node: Node[Operator]) -> bool:
    op, (x, w), _ = node
    if w not in trace.constant_exprs or x in trace.constant_exprs:
        return False
    is_one_matrix = op.groups == 1 if isinstance(op, CorrelateOperator) else w.ndim == 2
    size, columns = w.spec.size, node.dims[-1]
    if not (is_one_matrix and x.dtype == w.dtype == FLOAT32 and isinstance(size, int)):
        return False
    return size >= _SMALLEST and isinstance(columns, int) and columns >= _FEWEST_COLUMNS


def _has_few_bits(expr: ConstantExpr) -> bool:
    """Whether `expr` is decoded from values of less than a byte."""
    if isinstance(expr, Derived):
        is_unpacked = isinstance(expr.operator, UnpackBitsOperator)
        return is_unpacked or any(map(_has_few_bits, expr.inputs))
    return bits_in(expr.spec.dtype) < 8


def _block_for(length: Any, depth: Any) -> int | Declined:
    """For rows of this `length`, in sums of `depth` terms."""
    if depth > _DEEPEST:
        return Declined("the inner axis is so long that a sum could overflow int32")
    if (block := math.gcd(length, _LONGEST_BLOCK)) < _SHORTEST_BLOCK:
        return Declined(f"the inner axis is no multiple of {_SHORTEST_BLOCK}")
    return block


def _rounded_weight(trace: Trace, rows: Symbol, block: int) -> tuple[Symbol, Symbol]:
    """The weight's integers, and a scale for each row.

    A real dot product is the integer one, times that scale, times the other side's largest
    magnitude. So the scale also holds the other side's limit, and the `block` that rotating lost.
    """
    limit = trace.options.rounding.largest_weight
    rounded, largest = RoundRowsOperator(INT8, limit, block)(rows)
    return rounded, largest.reshape(-1) * (block / (limit * INT8_LIMIT))


def _zero(trace: Trace) -> Symbol:
    return trace.constant(UINT8.type(UNSIGNED_ZERO))


def _is_pointwise(window: Window) -> bool:
    """Whether each pixel of the result reads only the pixel in its own place."""
    return window.taps == 1 and max(window.strides) == 1 and not window.pads
