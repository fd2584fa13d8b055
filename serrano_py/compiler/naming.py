"""What a step that holds several nodes, and each of its results, is called in a profile."""

from collections.abc import Sequence
from itertools import takewhile

from serrano_py.compiler.fused import (
    FusedAttentionOperator,
    FusedFormulaOperator,
    FusedMatMulOperator,
    FusedWindowOperator,
)
from serrano_py.compiler.fusion import FusedNode
from serrano_py.compiler.trace import Trace
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.views import ViewOperator
from serrano_py.scalar.expression import ROW_REDUCTIONS, ordered

_ROW_KINDS: dict[tuple[str, ...], str] = {
    ("row_max", "row_sum"): "Softmax",
    ("row_mean", "row_mean"): "LayerNorm",
}


def kind_of(node: FusedNode, kinds: Sequence[str]) -> str:
    """The kind of a step whose nodes have these `kinds`. It names, and decides nothing."""
    op = node.operator
    if isinstance(op, FusedAttentionOperator):
        return "Attention"
    if isinstance(op, FusedMatMulOperator):
        return "MatMul"
    if isinstance(op, FusedWindowOperator):
        return kinds[0]
    if len(kinds) == 1 or not isinstance(op, FormulaOperator | FusedFormulaOperator):
        return kinds[-1]
    if not isinstance(node.members[-1].operator, FormulaOperator):  # a reduction or a gather
        return kinds[-1]
    rows = tuple(part.primitive for part in ordered(op.roots) if part.primitive in ROW_REDUCTIONS)
    if rows:
        return _ROW_KINDS.get(rows, "Rowwise")
    if "MatMul" in kinds:  # a thin product, which has been unrolled
        return "MatMul"
    return "Elementwise" if isinstance(op, FormulaOperator) else "Gather"


def label_of(names: Sequence[str]) -> str:
    """The nodes' names, with the path that they share written once."""
    if len(names) == 1:
        return names[0]
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    shared = "/".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
    if not shared:
        return "+".join(names)
    return f"{shared}/{{{'+'.join(name[len(shared) + 1 :] for name in names)}}}"


def sources_of(trace: Trace) -> dict[Symbol, tuple[Symbol, list[Operation]]]:
    """What the trace's values are in the graph, and by way of which views.

    A reduction keeps its axes here, and an image has its channels last.
    """
    found: dict[Symbol, tuple[Symbol, list[Operation]]] = {}
    for source, y in trace.values.items():
        found[y] = source, []
        views: list[Operation] = []
        while (
            (view := y.operation) is not None
            and isinstance(view.operator, ViewOperator)
            and view not in trace.as_written  # which is a step, with a result of its own
            and trace.provenance.origins.get(view) is source.operation
        ):
            y, views = view.inputs[0], [view, *views]
            found.setdefault(y, (source, views))
    return found
