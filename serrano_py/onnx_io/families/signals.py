"""Convolution of vectors, Fourier transforms and the mel scale."""

from typing import Any

from serrano_py.core.dtypes import INT64
from serrano_py.core.inference import check_shape
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.numpy_api.operands import larger, smaller, steps, where
from serrano_py.onnx_io.alike import writes_alike, written_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import signals

writes_alike("DFT", signals.DFTOperator)
writes_alike("MelWeightMatrix", signals.MelWeightMatrixOperator)


@converts("DFT")
def _read_dft(node: OnnxNode) -> Converted:
    op = node.operator(signals.DFTOperator, axis=node.setting("axis", -2))
    return node.apply(op, node.input(0))


@converts("STFT", constant_inputs=(2,))
def _read_stft(node: OnnxNode) -> Converted:
    x, length = node.input(0), node.optional(3)
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch exports a real signal
    check_shape(x.spec, "the signal", None, None, None)
    shape = x.lengths[1:2] if length is None else length.astype(INT64).reshape(1)
    window = node.input_or_filled(2, shape, 1, x.dtype)
    if length is not None and node.optional(2) is not None:
        window = window.reshape(shape)  # which fails if the two disagree
    return node.apply(node.operator(signals.STFTOperator), x, window)


@writes(signals.STFTOperator)
def _write_stft(w: Writer, op: signals.STFTOperator, x: Symbol, window: Symbol) -> Any:
    return written_alike("STFT", w, op, x, w.cast(window, x.dtype))


@writes(signals.ConvolveOperator)
def _write_convolution(w: Writer, op: signals.ConvolveOperator, a: Symbol, v: Symbol) -> Any:
    """ONNX's Conv would pad with zeros, and has no integers. So each term is gathered."""

    def build(graph: Graph, a: Symbol, v: Symbol, start: Symbol, count: Symbol) -> list[Symbol]:
        # The terms of a result are counted along the shorter vector, so that they are few.
        results = (start + steps(a, count))[:, None]
        of_v = larger(results - (a.size - 1), 0) + steps(a, smaller(a.size, v.size))
        of_a = results - of_v
        exists = (of_a >= 0) & (of_v < v.size)
        terms = a[where(exists, of_a, 0)] * v[where(exists, of_v, 0)]
        return [where(exists, terms, 0).sum(-1).astype(a.dtype)]

    return w.composed(build, [a, v, *map(a.graph.lift, (op.start, op.count))])


@converts("MelWeightMatrix", constant_inputs=(3, 4))
def _read_mel_weight_matrix(node: OnnxNode) -> Converted:
    rate, low, high = (node.input(index).reshape(()) for index in (2, 3, 4))
    op = node.operator(signals.MelWeightMatrixOperator)
    return node.apply(op, rate.astype(INT64), low, high).astype(node.dtype("output_datatype"))
