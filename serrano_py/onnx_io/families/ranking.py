"""The largest, the smallest and the distinct elements."""

from typing import Any

from serrano_py.core.dtypes import BOOL, INT64, DType, is_float, widened
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import mirrors, reads_alike, written_alike
from serrano_py.onnx_io.families.reductions import nan_flags
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import ranking
from serrano_py.operators.indexing import ScatterAddOperator
from serrano_py.operators.joining import ConcatOperator

reads_alike("ArgMax", ranking.ArgMaxOperator)
reads_alike("ArgMin", ranking.ArgMinOperator)
mirrors("Unique", ranking.UniqueOperator)


@writes(ranking.ArgExtreme)
def _write_arg_extreme(w: Writer, op: ranking.ArgExtreme, x: Symbol) -> Any:
    op_type = "ArgMax" if isinstance(op, ranking.ArgMaxOperator) else "ArgMin"
    index = written_alike(op_type, w, op, w.cast(x, _working(x.dtype)))
    if op._follows_onnx or not is_float(x.dtype):
        return index
    # Here a NaN wins, and ONNX Runtime may pass over one.
    flags = nan_flags(w, x)
    has_nan = w.node("ReduceMax", flags, w.vector(op.axis), keepdims=int(op.keepdims))
    return w.node("Where", w.cast(has_nan, BOOL), written_alike("ArgMax", w, op, flags), index)


@converts("TopK")
def _read_top_k(node: OnnxNode) -> Converted:
    k = node.setting("K") if node.opset >= 10 else node["k"]
    op = ranking.TopKOperator(k, node["axis"], node.get("largest", True), node.get("sorted", True))
    return node.apply(op, node.input(0))


@writes(ranking.TopKOperator)
def _write_top_k(w: Writer, op: ranking.TopKOperator, x: Symbol) -> Any:
    if isinstance(op.k, int) and op.k == 0:  # which ONNX's TopK refuses
        nothing = w.node("Slice", x, *map(w.vector, (0, 0, op.axis)))
        return nothing, w.cast(nothing, INT64)
    working = _working(x.dtype)
    values, indices = w.node(
        "TopK", w.cast(x, working), w.vector(op.k),
        outputs=2, axis=op.axis, largest=int(op.largest), sorted=int(op.sorted),
    )  # fmt: skip
    return values if working == x.dtype else w.cast(values, x.dtype), indices


@writes(ranking.SearchSortedOperator)
def _write_search(w: Writer, op: ranking.SearchSortedOperator, *inputs: Symbol) -> Any:
    """ONNX has no search. Both are sorted as one, and each counts the known ones before it."""

    def counted(graph: Graph, known: Symbol, sought: Symbol) -> list[Symbol]:
        flat = sought.reshape(-1)
        # On a tie the sort keeps the order in which the two are joined.
        order = ConcatOperator()(*((known, flat) if op.right else (flat, known))).argsort()
        is_known = order < known.size if op.right else order >= flat.size
        counts = ScatterAddOperator(order.lengths)(is_known.cumsum(), order)
        return [(counts[known.size :] if op.right else counts[: flat.size]).reshape(sought.lengths)]

    return w.composed(counted, inputs)


def _working(dtype: DType) -> DType:
    """A type with the same order and sums as `dtype`, for which runtimes have these operators."""
    return widened(dtype) if is_float(dtype) else INT64 if dtype.itemsize < 8 else dtype
