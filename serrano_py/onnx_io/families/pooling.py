"""Pooling, and the operators in its gradients."""

from typing import Any

import numpy as np

from serrano_py.core.dtypes import INT64, is_float
from serrano_py.core.errors import ModelError
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.families.windows import attributes_of, window_of, with_known_pads
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import pooling, reductions, windows
from serrano_py.operators.composite import widen
from serrano_py.operators.normalization import norm_of
from serrano_py.operators.windows import Window
from serrano_py.scalar.numpy_form import lowest


@converts("MaxPool")
def _read_max_pool(node: OnnxNode) -> Converted:
    x, window = node.input(0), window_of(node)
    indices = pooling.MaxPoolIndicesOperator(window, node.choice("storage_order", [0, 1], 0))
    return node.apply(pooling.MaxPoolOperator(window), x), indices(x) if node.wants(1) else None


@writes(pooling.MaxPoolOperator)
def _write_max_pool(w: Writer, op: pooling.MaxPoolOperator, x: Symbol) -> Any:
    if not _is_usual(op.window, x):
        return w.composed(lambda graph, own: op.compose(own), [x])
    return w.node("MaxPool", x, **attributes_of(with_known_pads(op.window, x)))


@converts("AveragePool")
def _read_average_pool(node: OnnxNode) -> Converted:
    op = pooling.AveragePoolOperator(window_of(node), node["count_include_pad"])
    return node.apply(op, node.input(0))


@writes(pooling.AveragePoolOperator)
def _write_average_pool(w: Writer, op: pooling.AveragePoolOperator, x: Symbol) -> Any:
    if not _is_usual(op.window, x):
        return w.composed(lambda graph, own: op.compose(own), [x])
    attributes = attributes_of(with_known_pads(op.window, x))
    return w.node("AveragePool", x, count_include_pad=int(op.count_include_pad), **attributes)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _read_global_pool(node: OnnxNode) -> Converted:
    x, is_max = node.input(0), node.op_type == "GlobalMaxPool"
    kind = reductions.ReduceMaxOperator if is_max else reductions.ReduceMeanOperator
    return node.apply(kind(range(2, x.ndim), keepdims=True), x)


@converts("LpPool", "GlobalLpPool")
def _read_lp_pool(node: OnnxNode) -> Converted:
    x, p = node.input(0), node["p"]
    if p < 1:
        raise ModelError(f"its attribute p must be at least 1, not {p}.")
    total = (
        pooling.SumPoolOperator(window_of(node))
        if node.op_type == "LpPool"
        else reductions.ReduceSumOperator(range(2, x.ndim), keepdims=True)
    )
    return norm_of(node.apply(total, abs(widen(x)) ** p), p).astype(x.dtype)


@writes(pooling.SumPoolOperator)
def _write_sum_pool(w: Writer, op: pooling.SumPoolOperator, x: Symbol) -> Any:
    def build(graph: Graph, x: Symbol) -> list[Symbol]:
        if op.window.ceil or not _is_usual(op.window, x):
            return op.compose(x)
        return [pooling.AveragePoolOperator(op.window, count_include_pad=True)(x) * op.window.taps]

    return w.composed(build, [x])


def _is_usual(window: Window, x: Symbol) -> bool:
    """Whether runtimes pool this: they take floats, and only pads that are below the kernel."""
    return is_float(x.dtype) and window.pads_are_below_kernel


@writes(pooling.WindowReduction)
def _write_window_reduction(w: Writer, op: pooling.WindowReduction, x: Symbol) -> Any:
    def build(graph: Graph, x: Symbol) -> list[Symbol]:
        if isinstance(op, pooling.WindowMaxOperator):
            return [windows.UnfoldOperator(op.window, fill=lowest(x.dtype))(x).max(-2)]
        return [windows.UnfoldOperator(op.window)(x).sum(-2).astype(x.dtype)]

    return w.composed(build, [x])


@converts("MaxUnpool")
def _read_max_unpool(node: OnnxNode) -> Converted:
    x, window, shape = node.input(0), window_of(node), node.setting("output_shape")
    window.check_rank(x.spec)
    if shape is None:
        axes = zip(x.lengths[2:], window.strides, window.kernel, window.before, window.after)  # noqa: B905
        shape = [*x.lengths[:2], *((n - 1) * s + (k - a - b) for n, s, k, a, b in axes)]
    return node.apply(pooling.MaxUnpoolOperator(shape), x, node.input(1))


@writes(pooling.MaxUnpoolOperator)
def _write_max_unpool(w: Writer, op: pooling.MaxUnpoolOperator, x: Symbol, indices: Symbol) -> Any:
    shape = w.vector(op.shape)
    zeros = w.node("ConstantOfShape", shape, value=np.zeros(1, x.dtype))
    flat = (w.node("Reshape", each, np.array([-1], INT64)) for each in (zeros, indices, x))
    return w.node("Reshape", w.node("ScatterElements", *flat), shape, allowzero=1)
