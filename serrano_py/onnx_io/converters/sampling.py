"""Random operators, and those that behave differently in training. They keep the file's mode."""

from typing import Any

import numpy as np

from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, widened
from serrano_py.core.errors import ModelError
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.operators import layers, random
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import SoftmaxOperator
from serrano_py.operators.reductions import CumSumOperator


def _seed(node: Node) -> int | None:
    seed = node["seed"]
    return int(np.float32(seed).view(np.uint32)) if isinstance(seed, float) else seed


def _like(node: Node) -> tuple[Any, Any]:
    """The shape and the dtype of what is drawn."""
    if not node.inputs:
        return node["shape"], node.dtype("dtype", FLOAT32)
    return node.input(0).lengths, node.dtype("dtype", node.input(0).dtype)


@converts("RandomUniform", "RandomUniformLike")
def _uniform(node: Node) -> Converted:
    shape, dtype = _like(node)
    return node.apply(
        random.RandomUniformOperator(shape, node["low"], node["high"], dtype, _seed(node))
    )


@converts("RandomNormal", "RandomNormalLike")
def _normal(node: Node) -> Converted:
    shape, dtype = _like(node)
    return node.apply(
        random.RandomNormalOperator(shape, node["mean"], node["scale"], dtype, _seed(node))
    )


@converts("Bernoulli")
def _bernoulli(node: Node) -> Converted:
    (shape, dtype), p = _like(node), node.input(0)
    uniform = node.apply(
        random.RandomUniformOperator(shape, dtype=widened(p.dtype), seed=_seed(node))
    )
    return (uniform < p).astype(dtype)


@converts("Dropout", constant_inputs=(1,))
def _dropout(node: Node) -> Converted:
    x, ratio, training = (
        node.input(0),
        node.setting("ratio", 0.5),
        node.setting("training_mode", False),
    )
    seed = _seed(node)
    if isinstance(training, Symbol):  # outside training it is as if nothing were dropped
        ratio, training = WhereOperator()(training.reshape(()), ratio, 0.0), True
    if not training:
        y, mask = node.apply(random.DropoutOperator(0.0, training=False), x)
    elif isinstance(ratio, Symbol):
        y, mask = node.apply(random.DropoutOperator(None, True, seed), x, ratio)
    else:
        y, mask = node.apply(random.DropoutOperator(np.asarray(ratio), True, seed), x)
    return y, mask.astype(x.dtype) if node.opset < 10 and node.wants(1) else mask


@converts("BatchNormalization")
def _batch_normalization(node: Node) -> Converted:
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


@converts("Multinomial")
def _multinomial(node: Node) -> Converted:
    logits, dtype = node.input(0), node.dtype("dtype")
    if logits.ndim != 2 or dtype not in (INT32, INT64):
        raise ModelError(f"draws int32 or int64 from a matrix, not {dtype} from {logits.shape}.")
    shape = [logits.lengths[0], node["sample_size"], 1]
    uniform = node.apply(random.RandomUniformOperator(shape, dtype=FLOAT64, seed=_seed(node)))
    ends = CumSumOperator(2)(SoftmaxOperator()(logits[:, None].astype(FLOAT64)))
    return (ends[..., :-1] <= uniform * ends[..., -1:]).sum(-1).astype(dtype)
