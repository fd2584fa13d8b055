"""Convolution, and the operators in its gradients."""

from typing import Any

import numpy as np

from serrano_py.core.dtypes import is_float, promoted
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.families.windows import attributes_of, window_of, with_known_pads
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import convolution, windows


@converts("Conv")
def _read_conv(node: OnnxNode) -> Converted:
    op = convolution.ConvOperator(window_of(node, node.input(1)), node["group"])
    return node.apply(op, *node.inputs)


@writes(convolution.ConvOperator)
def _write_conv(w: Writer, op: convolution.ConvOperator, x: Symbol, *weights: Symbol) -> Any:
    attributes = attributes_of(with_known_pads(op.window, x))
    return _in_floats(w, "Conv", x, *weights, group=op.groups, **attributes)


def _in_floats(w: Writer, op_type: str, x: Symbol, *weights: Symbol, **attributes: Any) -> Any:
    dtype = promoted(x.dtype, weights[0].dtype)
    working = dtype if is_float(dtype) else np.dtype(np.float64)
    y = w.node(op_type, *(w.cast(each, working) for each in (x, *weights)), **attributes)
    return y if working == dtype else w.cast(y, dtype)


@converts("ConvTranspose")
def _read_conv_transpose(node: OnnxNode) -> Converted:
    window, lengths = window_of(node, node.input(1)), node["output_shape"]
    if lengths is not None:
        window = window._replace(same=window.same or "first")
        lengths = lengths[2:] if len(lengths) == len(window.kernel) + 2 else lengths
    op = convolution.ConvTransposeOperator(window, node["group"], node["output_padding"], lengths)
    return node.apply(op, *node.inputs)


@writes(convolution.ConvTransposeOperator)
def _write_conv_transpose(w: Writer, op: convolution.ConvTransposeOperator, *inputs: Symbol) -> Any:
    return _in_floats(
        w, "ConvTranspose", *inputs, group=op.groups, output_padding=op.output_padding,
        output_shape=op.lengths, **attributes_of(op.window),
    )  # fmt: skip


@writes(convolution.CorrelateOperator)
def _write_correlate(w: Writer, op: convolution.CorrelateOperator, *inputs: Symbol) -> Any:
    def build(graph: Graph, x: Symbol, weight: Symbol) -> list[Symbol]:
        conv = convolution.ConvOperator(op.window, op.groups)
        return [windows.channels_last(conv(windows.channels_first(x), weight))]

    return w.composed(build, inputs)


@writes(convolution.FilterGradientOperator)
def _write_filter_gradient(
    w: Writer, op: convolution.FilterGradientOperator, *inputs: Symbol
) -> Any:
    def build(graph: Graph, x: Symbol, g: Symbol) -> list[Symbol]:
        patches = windows.UnfoldOperator(op.window)(x)
        return [op.of_patches(patches, g, patches.lengths, g.lengths[-1])]

    return w.composed(build, inputs)
