"""Multiplying the levels themselves where a graph multiplies what they were dequantized to.

Scales that do not change along the inner axis come out of the sum, and leave one of integers. It
is exact, so the result differs from the graph's only in having fewer roundings.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from serrano_py.core.dtypes import FLOAT32, INT32
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.integer_products import LARGEST_TERM, centred_product
from serrano_py.operators.quantization import INT8, UINT8
from serrano_py.operators.views import TransposeOperator
from serrano_py.scalar.expression import Scalar

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace

_DEEPEST = (2**31 - 1) // LARGEST_TERM  # a longer sum could wrap around
_LEVELS = {INT8: range(-128, 128), UINT8: range(256)}


class _Quantized(NamedTuple):
    """(levels - zero) * scale, all of one rank."""

    levels: Symbol
    zero: Symbol | None
    scale: Symbol | None

    def is_uniform_along(self, axis: int) -> bool:
        return all(each is None or each.spec.dims[axis] == 1 for each in (self.zero, self.scale))


def product_of_levels(trace: Trace, a: Symbol, b: Symbol) -> Symbol | None:
    """The product of the matrices `a` and `b`, if it can be done in integers."""
    depth = b.spec.dims[-2]
    if not isinstance(depth, int) or depth > _DEEPEST:
        return None
    if (left := _quantized(trace, a)) is None or (right := _quantized(trace, b)) is None:
        return None
    if not (left.is_uniform_along(-1) and right.is_uniform_along(-2)):
        return None
    y = centred_product(left.levels, right.levels, left.zero, right.zero).astype(FLOAT32)
    for scale in (left.scale, right.scale):
        y = y if scale is None else y * scale
    return y


def _quantized(trace: Trace, x: Symbol) -> _Quantized | None:
    """What `x` was dequantized from, and perhaps then transposed."""
    made = x.operation
    if made is None or made in trace.as_written or trace.origins.get(made) in trace.pinned:
        return None
    op = made.operator
    if isinstance(op, TransposeOperator):
        if (source := _quantized(trace, made.inputs[0])) is None:
            return None
        order = op.order(x.ndim)
        zero, scale = (None if each is None else each.transpose(order) for each in source[1:])
        return _Quantized(source.levels.transpose(order), zero, scale)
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
    return found if found.levels.spec.dims == x.spec.dims else None


def _parts(root: Scalar) -> tuple[Scalar, Scalar | None, Scalar | None] | None:
    """The leaves of float32(int32(level) - int32(zero)) * scale, which may lack the last two."""
    value, scale = root.args if root.primitive == "multiply" else (root, None)
    if value.primitive != "cast" or (steps := value.args[0]).dtype != INT32:
        return None
    wide, zero = steps.args if steps.primitive == "subtract" else (steps, None)
    level = _byte_in(wide)
    if level is None or (scale is not None and scale.args):
        return None
    if zero is None or (zero.primitive == "constant" and int(zero.detail) in _LEVELS[level.dtype]):
        return level, zero, scale
    zero = _byte_in(zero)
    return None if zero is None or zero.dtype != level.dtype else (level, zero, scale)


def _byte_in(wide: Scalar) -> Scalar | None:
    """The 8-bit input that `wide` is a cast of."""
    inner = wide.args[0] if wide.primitive == "cast" else wide
    return inner if inner.primitive == "argument" and inner.dtype in _LEVELS else None
