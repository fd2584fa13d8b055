"""Rules that put a node in its simplest form as it enters a trace.

None changes a result, but for the product of levels, which rounds less often than the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from serrano_py.compiler.kv_cache import computed_last, joined_narrow
from serrano_py.compiler.layouts import on_channels_last
from serrano_py.compiler.operands import (
    before_widening,
    computed_first,
    made_by,
    narrowed,
    turned_first,
)
from serrano_py.compiler.quantized import product_of_levels
from serrano_py.compiler.rows import chosen_first
from serrano_py.core.dtypes import FLOAT64, is_float, widened
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import product
from serrano_py.core.specs import TensorSpec
from serrano_py.graph import factorizations
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import ElementwiseOperator, FormulaOperator, renumbered
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linalg.base import MatrixOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.reductions import ReduceMeanOperator, Reduction, is_ordered
from serrano_py.operators.views import (
    BroadcastOperator,
    ReshapeOperator,
    Reshaping,
    SliceOperator,
    TransposeOperator,
)
from serrano_py.scalar.expression import argument, cast
from serrano_py.scalar.simplification import simplified

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace


def rewrite(
    trace: Trace, op: Operator, inputs: Sequence[Symbol], specs: Sequence[TensorSpec]
) -> Sequence[Symbol]:
    """The outputs of `op`, which is not composite, in terms of primitive nodes."""
    if isinstance(op, ElementwiseOperator):
        return _formula(trace, op, inputs, specs)
    if moved := on_channels_last(op, inputs, specs[0].dims if specs else ()):
        return moved
    match op:
        case Reshaping():
            return [_reshape(trace, inputs[0], specs[0])]
        case MatMulOperator():
            return [_matmul(trace, inputs[0], inputs[1], specs[0])]
        case MatrixOperator() if factorizations.suits_kernels(op, inputs):
            return factorizations.composed(op, trace, *inputs)
        case Reduction():
            return [_reduction(trace, op, inputs[0], specs[0])]
        case BroadcastOperator() if specs[0].dims == inputs[0].spec.dims:
            return inputs
        case GatherOperator() if (table := before_widening(inputs[0])) is not None:
            return [op(table, inputs[1]).astype(specs[0].dtype)]
        case SliceOperator() | GatherOperator() if (
            y := chosen_first(trace, op, *inputs)
        ) is not None:
            return [y]
        case ConcatOperator() if len(inputs) == 1:
            return inputs
        case ConcatOperator() if (y := joined_narrow(trace, op, inputs)) is not None:
            return [y]
        case TransposeOperator() if op.order(inputs[0].ndim) == tuple(range(inputs[0].ndim)):
            return inputs
        case TransposeOperator() if (y := turned_first(op, inputs[0])) is not None:
            return [y]
    return trace.primitive(op, inputs, specs)


def _input_of(kind: type[Operator], x: Symbol) -> Symbol | None:
    """What `x` was made from, if it was made by this kind of operator."""
    made = made_by(x, kind)
    return None if made is None else made.inputs[0]


def _reshape(trace: Trace, x: Symbol, spec: TensorSpec) -> Symbol:
    if (source := _input_of(ReshapeOperator, x)) is not None:
        x = source
    if x.spec.dims == spec.dims:
        return x
    return trace.primitive(ReshapeOperator(spec.dims, allowzero=True), [x], [spec])[0]


def _regrouped(x: Symbol) -> Symbol | None:
    """The tensor that `x` reshapes, if both are made of the same rows."""
    source = _input_of(ReshapeOperator, x)
    if source is None or min(source.ndim, x.ndim) < 2 or source.spec.dims[-1] != x.spec.dims[-1]:
        return None
    return source if product(source.spec.dims[:-1]) == product(x.spec.dims[:-1]) else None


def _formula(
    trace: Trace, op: ElementwiseOperator, inputs: Sequence[Symbol], specs: Sequence[TensorSpec]
) -> Sequence[Symbol]:
    """Any elementwise operator as bare expressions, with the scalars that are known put in."""
    dims = specs[0].dims
    inputs = [x if (s := _input_of(BroadcastOperator, x)) is None else s for x in inputs]
    roots, used = renumbered(simplified(op._expressions_at(inputs)))
    inputs = [inputs[index] for index in used]
    if len(roots) == 1 and roots[0].primitive == "argument" and inputs[0].spec.dims == dims:
        return inputs
    if len(roots) == len(inputs) == 1 and (narrow := before_widening(inputs[0])) is not None:
        goes_back = roots[0] is cast(argument(0, inputs[0].dtype), narrow.dtype)
        if goes_back and narrow.spec.dims == dims:
            return [narrow]
    if turned := on_channels_last(FormulaOperator(roots, dims), inputs, dims):
        return turned
    # Exporters flatten a batch around a Gemm. Working on the rows as they were grouped before
    # lets the reshapes on its two sides meet and cancel.
    if inputs and inputs[0].spec.dims == dims and all(x.ndim < 2 for x in inputs[1:]):
        source = _regrouped(inputs[0])
        if source is not None:
            moved = trace.add(FormulaOperator(roots, source.spec.dims), [source, *inputs[1:]])
            return [y.reshape(dims) for y in moved]
    return trace.primitive(FormulaOperator(roots, dims), inputs, specs)


def _matmul(trace: Trace, a: Symbol, b: Symbol, spec: TensorSpec) -> Symbol:
    """A product of matrices, or of stacks of them, of one type that has arithmetic."""
    wide = widened(spec.dtype)
    if not a.dtype == b.dtype == wide:
        return (a.astype(wide) @ b.astype(wide)).astype(spec.dtype)
    if a.ndim == 1 or b.ndim == 1:
        matrix = (a[None] if a.ndim == 1 else a) @ (b[:, None] if b.ndim == 1 else b)
        return matrix.reshape(spec.dims)
    if b.ndim == 2 and (source := _regrouped(a)) is not None:
        return (source @ b).reshape(spec.dims)
    if (y := product_of_levels(trace, a, b)) is not None:
        return y
    # A device with narrow factors multiplies by a library, which applies no formula.
    if not trace.options.narrow_factors and (right := computed_last(trace, b)) is not None:
        operands = [computed_first(trace, a), right]
    else:
        operands = [computed_first(trace, x) for x in narrowed(trace, a, b) or (a, b)]
    return trace.primitive(MatMulOperator(), operands, [spec])[0]


def _reduction(trace: Trace, op: Reduction, x: Symbol, spec: TensorSpec) -> Symbol:
    """A reduction of one run of neighbouring axes, which it keeps, in the type of its input."""
    kind = next(kind for kind in type(op).__mro__ if kind.__module__ == Reduction.__module__)
    axes = op.reduced(x.ndim)
    wide = FLOAT64 if kind is ReduceMeanOperator and not is_float(x.dtype) else widened(spec.dtype)
    if not axes:
        return x.astype(spec.dtype)
    if x.dtype == wide == spec.dtype and op.keepdims and axes[-1] - axes[0] < len(axes):
        return trace.primitive(kind(axes, keepdims=True), [x], [spec])[0]
    if is_ordered(op, x.dtype) and axes[-1] - axes[0] >= len(axes):
        # A product of one run at a time could overflow where the running product does not.
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        together = x.transpose([*kept, *axes])
        return trace.add(kind(range(len(kept), x.ndim)), [together])[0].reshape(spec.dims)
    y, run = x.astype(wide), []
    for axis in reversed(axes):
        run.append(axis)
        if axis - 1 not in axes:
            (y,), run = trace.add(kind(run, keepdims=True), [y]), []
    return y.astype(spec.dtype).reshape(spec.dims)
