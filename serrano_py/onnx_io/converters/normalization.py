"""The normalizations that are not operators of ours, spelt so that their parts fuse."""

import functools
import math

from serrano_py.core.dtypes import FLOAT32, FLOAT64
from serrano_py.core.errors import ModelError
from serrano_py.core.settings import axis_in
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.operators.arithmetic import AddOperator, RsqrtOperator, SqrtOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import LayerNormOperator, check_float
from serrano_py.operators.views import UnsliceOperator


def _stashed(node: Node) -> Symbol:
    """The first input, in at least the precision that the node asks its statistics to have."""
    x = node.input(0)
    check_float(x.spec)
    return x.astype(FLOAT64) if node.dtype("stash_type", FLOAT32) == FLOAT64 else widen(x)


def _with_channels(node: Node) -> Symbol:
    if (x := _stashed(node)).ndim < 2:
        raise ModelError(f"takes (batch, channels, ...), not {x.shape}.")
    return x


@converts("InstanceNormalization", "GroupNormalization")
def _group_normalization(node: Node) -> Converted:
    x = _with_channels(node)
    batch, channels, *space = x.lengths
    if node.op_type == "InstanceNormalization" and space:
        # Without a reshape, the channels stay last from one convolution to the next.
        scale, bias = (node.input(i).reshape([channels, *[1] * len(space)]) for i in (1, 2))
        y = node.apply(LayerNormOperator(2, node["epsilon"]), x, scale, bias)
        return y.astype(node.input(0).dtype)
    groups = node.get("num_groups", channels)
    if isinstance(groups, int) and groups < 1:
        raise ModelError(f"cannot have {groups} groups.")
    members, pixels = channels // groups, math.prod(space)
    rows = x.reshape([batch, groups, members * pixels])
    y = node.apply(LayerNormOperator(2, node["epsilon"]), rows)
    y = y.reshape([batch, groups, members, pixels])
    # Until opset 21 a group shared one scale and one bias.
    per_group = node.op_type == "InstanceNormalization" or node.opset < 21
    shape = [groups, 1 if per_group else members, 1]
    scale, bias = (node.input(index).reshape(shape) for index in (1, 2))
    return (y * scale + bias).astype(node.input(0).dtype).reshape(x.lengths)


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_normalization(node: Node) -> Converted:
    x, scale = _stashed(node), node.input(1)
    power = (x * x).mean(range(axis_in(node["axis"], x.ndim), x.ndim), keepdims=True)
    y = x * node.apply(RsqrtOperator(), power + node["epsilon"])
    return (y.astype(node.input(0).dtype) * scale).astype(scale.dtype)


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node) -> Converted:
    x, axes = _stashed(node), node["axes"] or None
    centred = x - x.mean(axes, keepdims=True)
    deviation = node.apply(SqrtOperator(), (centred * centred).mean(axes, keepdims=True))
    return (centred / (deviation + node.get("epsilon", 1e-9))).astype(node.input(0).dtype)


@converts("LpNormalization")
def _lp_normalization(node: Node) -> Converted:
    x, p = _stashed(node), node.choice("p", [1, 2])
    total = (abs(x) ** p).sum(node["axis"], keepdims=True)
    total = node.apply(WhereOperator(), total == 0, 1, total)
    return (x / (total if p == 1 else SqrtOperator()(total))).astype(node.input(0).dtype)


@converts("LRN")
def _local_response_normalization(node: Node) -> Converted:
    x, size = _with_channels(node), node["size"]
    if not 1 <= size <= 1024:
        raise ModelError(f"its size must be from 1 to 1024, not {size}.")
    (batch, channels, *space), before = x.lengths, (size - 1) // 2
    pad = UnsliceOperator([batch, channels + size - 1, *space], [before], [before + channels], [1])
    squares = node.apply(pad, x * x)
    total = functools.reduce(AddOperator(), (squares[:, i : i + channels] for i in range(size)))
    y = x / (node["bias"] + node["alpha"] / size * total) ** node["beta"]
    return y.astype(node.input(0).dtype)
