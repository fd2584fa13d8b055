"""The rewrites that the trace applies to each node as it is added, in the order they are tried.

There is no pass that repeats until nothing changes. A node's inputs are in their final forms
already, so a rewrite only looks back at how they were made. The nodes that it builds go through
this table too, and those that it leaves without a reader are dropped before fusion.

A rewrite answers in one of four ways (`matching.Outcome`). If none replaces the node, it is a
primitive, and is added as it is. No rewrite changes a result, except that:

- those on "quantized values" round less often than the graph does;
- "keep the KV cache narrow" and "multiply narrow floats" round where the graph does, and the trace
  would not have;
- "add a sparse term in place" may change the sign of a zero in a gradient;
- those that `precision=` asks for round as it says.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from serrano_py.compiler.rewrites import (
    canonical,
    columns,
    kv_cache,
    layouts,
    less_precision,
    narrow_floats,
    operands,
    quantized,
    rematerializing,
    shared_matrices,
    slices,
    sparse_sums,
    views,
    windows,
)
from serrano_py.compiler.rewrites.matching import Declined, Node, Outcome
from serrano_py.core.operator import Operator
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.elementwise import ElementwiseOperator, FormulaOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.integer_products import ByteCorrelateOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linalg.base import MatrixOperator
from serrano_py.operators.linalg.qr import QROperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.pooling import WindowReduction
from serrano_py.operators.ranking import TopKOperator
from serrano_py.operators.reductions import Reduction
from serrano_py.operators.views import ReshapeOperator, Reshaping, SliceOperator, TransposeOperator

if TYPE_CHECKING:
    from serrano_py.compiler.trace import Trace


class Rewrite(NamedTuple):
    """`apply` is tried on the nodes of these `kinds`. `serrano inspect` shows the `name`."""

    name: str
    kinds: type[Operator] | tuple[type[Operator], ...]
    apply: Callable[[Trace, Node[Any]], Outcome]


REWRITES = (
    # Elementwise operators and reshapes each have one form, which all the later rows rely on.
    Rewrite("absorb broadcasts", ElementwiseOperator, views.absorb_broadcasts),
    Rewrite("canonicalize elementwise", ElementwiseOperator, canonical.elementwise),
    Rewrite("canonicalize reshape", Reshaping, canonical.reshape),
    # What cancels or does nothing.
    Rewrite("merge reshapes", ReshapeOperator, views.merge_reshapes),
    Rewrite("cancel casts", FormulaOperator, narrow_floats.cancel_casts),
    Rewrite("remove no-ops", Operator, views.remove_no_op),
    # Work that is cheaper on the other side of a view or a cast.
    Rewrite("keep channels last", layouts.KINDS, layouts.keep_channels_last),
    Rewrite("keep planes", (FormulaOperator, TransposeOperator), windows.keep_planes),
    Rewrite("sink a reshape below elementwise", FormulaOperator, views.sink_below_elementwise),
    Rewrite("keep reduced axes", FormulaOperator, views.keep_reduced_axes),
    Rewrite("rematerialize an outer product", FormulaOperator, rematerializing.outer_product),
    Rewrite("rematerialize a scaled constant", FormulaOperator, rematerializing.scaled_constant),
    Rewrite("add a sparse term in place", FormulaOperator, sparse_sums.add_in_place),
    Rewrite("transpose before restacking", TransposeOperator, operands.transpose_before_restacking),
    Rewrite("gather before widening", GatherOperator, narrow_floats.gather_before_widening),
    Rewrite("gather by strides", GatherOperator, views.gather_by_strides),
    Rewrite("push a slice through a matmul", (SliceOperator, GatherOperator), slices.push_through),
    Rewrite("keep the KV cache narrow", ConcatOperator, kv_cache.keep_narrow),
    Rewrite("round the KV cache", ConcatOperator, kv_cache.round_to_bfloat16),
    Rewrite("interleave columns", ConcatOperator, columns.interleave),
    Rewrite("pick a column", SliceOperator, columns.pick),
    Rewrite("compute by columns", FormulaOperator, columns.apply_to_each),
    # Matrix products.
    Rewrite("canonicalize matmul", MatMulOperator, canonical.matmul),
    Rewrite("share a masked operand", MatMulOperator, shared_matrices.share_masked_operand),
    Rewrite("multiply columns together", MatMulOperator, shared_matrices.multiply_columns_together),
    Rewrite("sink a reshape below a matmul", MatMulOperator, views.sink_below_matmul),
    Rewrite("multiply quantized values", MatMulOperator, quantized.multiply_in_integers),
    Rewrite("fuse into attention", MatMulOperator, kv_cache.fuse_into_attention),
    Rewrite("multiply narrow floats", MatMulOperator, narrow_floats.multiply_narrow),
    Rewrite("multiply in int8", MatMulOperator, less_precision.multiply_in_int8),
    Rewrite("multiply in bfloat16", MatMulOperator, less_precision.multiply_in_bfloat16),
    Rewrite("hoist elementwise", MatMulOperator, operands.hoist_elementwise),
    Rewrite("multiply a column by a row", MatMulOperator, rematerializing.multiply_elementwise),
    Rewrite("unroll a shallow matmul", MatMulOperator, canonical.unroll_matmul),
    # Windows.
    Rewrite("unfold bytes", ByteCorrelateOperator, quantized.unfold_bytes),
    Rewrite("convolve quantized values", CorrelateOperator, quantized.convolve_in_integers),
    Rewrite("absorb padding", CorrelateOperator, windows.absorb_padding),
    Rewrite("convolve in int8", CorrelateOperator, less_precision.convolve_in_int8),
    Rewrite("convolve in bfloat16", CorrelateOperator, less_precision.multiply_in_bfloat16),
    Rewrite("slide over planes", (CorrelateOperator, WindowReduction), windows.slide_over_planes),
    # Reductions, sorts and factorizations.
    Rewrite("canonicalize reduction", Reduction, canonical.reduction),
    Rewrite("canonicalize sort", TopKOperator, canonical.sort),
    Rewrite("take the top one by argmax", TopKOperator, canonical.top_one),
    Rewrite("skip an unread Q", QROperator, canonical.skip_q),
    Rewrite("interleave small matrices", MatrixOperator, canonical.interleave_matrices),
    Rewrite("inline a small factorization", MatrixOperator, canonical.inline_factorization),
)


def rewrite(
    trace: Trace, op: Operator, inputs: Sequence[Symbol], specs: Sequence[TensorSpec]
) -> Sequence[Symbol]:
    """The outputs of `op`, which is not composite, in terms of primitives."""
    node: Node[Any] = Node(op, inputs, specs)
    for name, kinds, apply in REWRITES:
        if not isinstance(node.op, kinds) or (outcome := apply(trace, node)) is None:
            continue
        if isinstance(outcome, Node):
            node = outcome
        elif isinstance(outcome, Declined):
            trace.missed(name, outcome.reason)
        else:
            return outcome
    return trace.primitive(*node)
