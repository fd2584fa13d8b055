"""Softmax and normalization. What is no operator of ours is spelt so that its parts fuse."""

import functools
from typing import Any

from serrano_py.core.dtypes import FLOAT32, FLOAT64
from serrano_py.core.errors import ModelError
from serrano_py.core.settings import axis_in
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import writes_alike
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import layers, normalization
from serrano_py.operators.arithmetic import AddOperator, SqrtOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.indexing import positions
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import LayerNormOperator, check_float
from serrano_py.operators.ranking import ArgMaxOperator
from serrano_py.operators.views import BroadcastOperator, FlattenOperator, UnsliceOperator

writes_alike("Softmax", normalization.SoftmaxOperator)
writes_alike("LogSoftmax", normalization.LogSoftmaxOperator)


@converts("Softmax", "LogSoftmax", "Hardmax")
def _read_softmax(node: OnnxNode) -> Converted:
    x = node.input(0)
    axis = axis_in(node["axis"], x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return _along(node, x, axis)
    # Before opset 13 it is over all the axes from `axis` on, together.
    return _along(node, FlattenOperator(axis)(x), 1).reshape(x.lengths)


def _along(node: OnnxNode, x: Symbol, axis: int) -> Converted:
    if node.op_type == "Hardmax":
        return (node.apply(ArgMaxOperator(axis), x) == positions(x, axis, x.ndim)).astype(x.dtype)
    is_log = node.op_type == "LogSoftmax"
    kind = normalization.LogSoftmaxOperator if is_log else normalization.SoftmaxOperator
    return node.apply(kind(axis), x)


@converts("LayerNormalization")
def _read_layer_normalization(node: OnnxNode) -> Converted:
    op, x = LayerNormOperator(node["axis"], node["epsilon"]), node.input(0)
    stash = node.dtype("stash_type", FLOAT32)
    y = node.apply(op, *node.inputs)
    mean = op.average(widen(x)).astype(stash) if node.wants(1) else None
    return y, mean, op.standardize(x)[1].astype(stash) if node.wants(2) else None


@writes(LayerNormOperator)
def _write_layer_norm(w: Writer, op: LayerNormOperator, x: Symbol, *factors: Symbol) -> Any:
    usual = all(f.dtype == x.dtype and f.spec.shape == x.spec.shape[op.axis :] for f in factors)
    if not factors or not usual:
        return w.composed(lambda graph, *own: op.compose(*own), [x, *factors])
    return w.node("LayerNormalization", x, *factors, axis=op.axis, epsilon=float(op.epsilon))


@converts("BatchNormalization", frozen_inputs=(3, 4))
def _read_batch_normalization(node: OnnxNode) -> Converted:
    x, *vectors = node.inputs
    training, momentum = bool(node["training_mode"]), node["momentum"]
    if not training and any(map(node.wants, range(1, len(node.proto.output)))):
        raise ModelError(
            "outputs for training are supported only with training_mode, from opset 14."
        )
    op = layers.BatchNormOperator(momentum, node["epsilon"], training)
    op.operator_label = node.name or None
    flatten = x.ndim == 1 or not node.get("spatial", 1)  # then each element has its own statistics
    flat = x.reshape((x.lengths[0], -1) if x.ndim > 1 else (-1, 1)) if flatten else x
    given = [vector.reshape(-1) if flatten else vector for vector in vectors]
    # Added and not applied: a file returns the new statistics, and assigns nothing.
    (y,) = node.graph.add(op, [flat, *given])
    updates = op._running_updates().items()
    statistics = [node.graph.add(update, [flat, given[index - 1]])[0] for index, update in updates]
    return y.reshape(x.lengths) if flatten else y, *statistics


@writes(layers.BatchNormOperator)
def _write_batch_norm(w: Writer, op: layers.BatchNormOperator, x: Symbol, *vectors: Symbol) -> Any:
    usual = len(vectors) == 4 and all(vector.dtype == x.dtype for vector in vectors)
    if op.training or op.channels_last or not usual:
        return w.composed(lambda graph, *own: op.compose(*own), [x, *vectors])
    return w.node(
        "BatchNormalization", x, *vectors, epsilon=float(op.epsilon), momentum=float(op.momentum)
    )


def _stashed(node: OnnxNode) -> Symbol:
    """The first input, in at least the precision that the node asks its statistics to have."""
    x = node.input(0)
    check_float(x.spec)
    return x.astype(FLOAT64) if node.dtype("stash_type", FLOAT32) == FLOAT64 else widen(x)


def _with_channels(node: OnnxNode) -> Symbol:
    if (x := _stashed(node)).ndim < 2:
        raise ModelError(f"takes (batch, channels, ...), not {x.shape}.")
    return x


@converts("InstanceNormalization", "GroupNormalization")
def _read_group_normalization(node: OnnxNode) -> Converted:
    x, vectors = _with_channels(node), node.inputs[1:]
    if node.op_type == "InstanceNormalization":
        op = normalization.InstanceNormOperator(node["epsilon"])
        y = node.apply(op, x, *vectors) if x.ndim > 2 else op(x[..., None], *vectors)[..., 0]
        return y.astype(node.input(0).dtype)
    groups = normalization.GroupNormOperator(node["num_groups"], node["epsilon"])
    if node.opset < 21:  # a group shared one scale and one bias
        spread = BroadcastOperator([groups.num_groups, x.lengths[1] // groups.num_groups])
        vectors = [spread(v.reshape(groups.num_groups, 1)).reshape(x.lengths[1]) for v in vectors]
    return node.apply(groups, x, *vectors).astype(node.input(0).dtype)


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _read_rms_normalization(node: OnnxNode) -> Converted:
    op, scale = normalization.RMSNormOperator(node["axis"], node["epsilon"]), node.input(1)
    if node.optional(2) is not None:
        raise ModelError("takes no bias.")
    x = _stashed(node)
    op.infer(x.spec, scale.spec)  # the scale broadcasts to x, and not x to the scale
    y = (node.apply(op, x).astype(node.input(0).dtype) * scale).astype(scale.dtype)
    return y, op.standardize(x)[1] if node.wants(1) else None


@converts("MeanVarianceNormalization")
def _read_mean_variance_normalization(node: OnnxNode) -> Converted:
    x, axes = _stashed(node), node["axes"] or None
    centred = x - x.mean(axes, keepdims=True)
    deviation = node.apply(SqrtOperator(), (centred * centred).mean(axes, keepdims=True))
    return (centred / (deviation + node.get("epsilon", 1e-9))).astype(node.input(0).dtype)


@converts("LpNormalization")
def _read_lp_normalization(node: OnnxNode) -> Converted:
    x, p = _stashed(node), node.choice("p", [1, 2])
    total = (abs(x) ** p).sum(node["axis"], keepdims=True)
    total = node.apply(WhereOperator(), total == 0, 1, total)
    return (x / (total if p == 1 else SqrtOperator()(total))).astype(node.input(0).dtype)


@converts("LRN")
def _read_local_response_normalization(node: OnnxNode) -> Converted:
    x, size = _with_channels(node), node["size"]
    if not 1 <= size <= 1024:
        raise ModelError(f"its size must be from 1 to 1024, not {size}.")
    (batch, channels, *space), before = x.lengths, (size - 1) // 2
    pad = UnsliceOperator([batch, channels + size - 1, *space], [before], [before + channels], [1])
    squares = node.apply(pad, x * x)
    total = functools.reduce(AddOperator(), (squares[:, i : i + channels] for i in range(size)))
    y = x / (node["bias"] + node["alpha"] / size * total) ** node["beta"]
    return y.astype(node.input(0).dtype)
