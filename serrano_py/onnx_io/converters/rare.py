"""Operators that we have only for ONNX, and so under its names."""

from typing import Any

from serrano_py.core.dtypes import FLOAT32, INT32, INT64
from serrano_py.core.errors import ModelError
from serrano_py.core.operator import Operator
from serrano_py.core.settings import setting_names
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.operators.creation import FillOperator
from serrano_py.operators.rare import algebra, detection, ngrams, recurrent, signals, warping
from serrano_py.operators.rare.base import check_shape

#: Operators that need no more than their settings, and how many data inputs each has.
_PLAIN: dict[str, tuple[type[Operator], int]] = {
    "Col2Im": (warping.Col2ImOperator, 1),
    "CumProd": (algebra.CumProdOperator, 1),
    "Det": (algebra.DetOperator, 1),
    "GridSample": (warping.GridSampleOperator, 2),
    "MaxRoiPool": (detection.MaxRoiPoolOperator, 2),
    "TfIdfVectorizer": (ngrams.TfIdfVectorizerOperator, 1),
    "Unique": (algebra.UniqueOperator, 1),
}


def _configured(node: Node, kind: type[Operator], **given: Any) -> Operator:
    """An operator with the node's settings of the same names, except for those that are `given`."""
    return kind(**{name: node.setting(name) for name in setting_names(kind)} | given)


def _input_or_filled(node: Node, index: int, shape: Any, value: Any, dtype: Any) -> Symbol:
    given = node.optional(index)
    return node.graph.apply(FillOperator(shape, value, dtype), [])[0] if given is None else given


@converts(*_PLAIN)
def _plain(node: Node) -> Converted:
    kind, count = _PLAIN[node.op_type]
    return node.apply(_configured(node, kind), *map(node.input, range(count)))


@converts("RoiAlign")
def _roi_align(node: Node) -> Converted:
    mode = node.get("coordinate_transformation_mode", "output_half_pixel")
    op = _configured(node, detection.RoiAlignOperator, coordinate_transformation_mode=mode)
    return node.apply(op, *node.inputs)


@converts("NonMaxSuppression", constant_inputs=(3, 4))
def _non_max_suppression(node: Node) -> Converted:
    most = _input_or_filled(node, 2, (), 0, INT64).astype(INT64)
    limits = most, _input_or_filled(node, 3, (), 0, FLOAT32), node.optional(4)
    scalars = [limit.reshape(()) for limit in limits if limit is not None]
    op = _configured(node, detection.NonMaxSuppressionOperator)
    return node.apply(op, node.input(0), node.input(1), *scalars)


@converts("DeformConv")
def _deform_conv(node: Node) -> Converted:
    x, weight, mask = node.input(0), node.input(1), node.optional(4)
    kernel = node["kernel_shape"] or weight.shape[2:]
    if not all(isinstance(length, int) for length in kernel):
        raise ModelError(f"needs kernel_shape, since its weight has the open lengths {kernel}.")
    op = _configured(node, warping.DeformConvOperator, kernel_shape=kernel)
    bias = _input_or_filled(node, 3, weight.lengths[:1], 0, x.dtype)
    return node.apply(op, x, weight, node.input(2), bias, *([] if mask is None else [mask]))


@converts("DFT")
def _dft(node: Node) -> Converted:
    op = _configured(node, signals.DFTOperator, axis=node.setting("axis", -2))
    return node.apply(op, node.input(0))


@converts("STFT", constant_inputs=(2,))
def _stft(node: Node) -> Converted:
    x, length = node.input(0), node.optional(3)
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch exports a real signal
    check_shape(x.spec, "the signal", None, None, None)
    shape = x.lengths[1:2] if length is None else length.astype(INT64).reshape(1)
    window = _input_or_filled(node, 2, shape, 1, x.dtype)
    if length is not None and node.optional(2) is not None:
        window = window.reshape(shape)  # which fails if the two disagree
    return node.apply(_configured(node, signals.STFTOperator), x, window)


@converts("MelWeightMatrix", constant_inputs=(3, 4))
def _mel_weight_matrix(node: Node) -> Converted:
    rate, low, high = (node.input(index).reshape(()) for index in (2, 3, 4))
    op = _configured(node, signals.MelWeightMatrixOperator)
    return node.apply(op, rate.astype(INT64), low, high).astype(node.dtype("output_datatype"))


@converts("RNN", "GRU", "LSTM")
def _recurrent(node: Node) -> Converted:
    x, w, r = map(node.input, range(3))
    check_shape(x.spec, "X", None, None, None)
    check_shape(r.spec, "R", None, None, None)
    batch_first = node.choice("layout", [0, 1], 0)

    def swapped(x: Symbol) -> Symbol:
        return x.transpose(1, 0, 2) if batch_first else x

    kind: type[recurrent.Recurrent] = getattr(recurrent, f"{node.op_type}Operator")
    activations = node["activations"]
    if node.op_type == "RNN" and node["direction"] != "bidirectional" and len(activations) == 2:
        activations = activations[:1]  # the default has two, whatever the direction
    hidden = node.get("hidden_size", r.shape[2])
    op = _configured(node, kind, hidden_size=hidden, activations=activations)
    x, (directions, width, _) = swapped(x), r.lengths
    steps, batch, _ = x.lengths
    bias = _input_or_filled(node, 3, [directions, 2 * width], 0, x.dtype)
    if (lengths := node.optional(4)) is None:
        lengths = (_input_or_filled(node, 4, [batch], 0, INT64) + steps).astype(INT32)
    state = [batch, directions, hidden] if batch_first else [directions, batch, hidden]
    states = [swapped(_input_or_filled(node, 5 + i, state, 0, x.dtype)) for i in range(kind.states)]
    peepholes = [p for p in [node.optional(7)] if p is not None]
    y, *last = node.apply(op, x, w, r, bias, lengths, *states, *peepholes)
    return y.transpose(2, 0, 1, 3) if batch_first else y, *map(swapped, last)
