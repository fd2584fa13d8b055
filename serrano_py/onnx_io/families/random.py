"""Random operators. Other runtimes draw from the same distributions, but not the same numbers."""

from typing import Any

import numpy as np

from serrano_py.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, widened
from serrano_py.core.errors import ModelError
from serrano_py.core.settings import length_of
from serrano_py.core.specs import unknown
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import distributions, dropout
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import SoftmaxOperator
from serrano_py.operators.reductions import CumSumOperator


def _seed(node: OnnxNode) -> int | None:
    seed = node["seed"]
    return int(np.float32(seed).view(np.uint32)) if isinstance(seed, float) else seed


def _like(node: OnnxNode) -> tuple[Any, Any]:
    """The shape and the dtype of what is drawn."""
    if not node.inputs:
        return node["shape"], node.dtype("dtype", FLOAT32)
    return node.input(0).lengths, node.dtype("dtype", node.input(0).dtype)


def _drawn(w: Writer, op: distributions.Distribution, op_type: str, **parameters: float) -> Any:
    like = w.node("ConstantOfShape", w.vector(op.shape), value=np.zeros(1, widened(op.dtype)))
    attributes: dict[str, Any] = {name: float(value) for name, value in parameters.items()}
    return w.node(op_type, like, **attributes)


@converts("RandomUniform", "RandomUniformLike")
def _read_uniform(node: OnnxNode) -> Converted:
    shape, dtype = _like(node)
    return node.apply(
        distributions.RandomUniformOperator(shape, node["low"], node["high"], dtype, _seed(node))
    )


@writes(distributions.RandomUniformOperator)
def _write_uniform(w: Writer, op: distributions.RandomUniformOperator, *_seed: Symbol) -> Any:
    return w.cast(_drawn(w, op, "RandomUniformLike", low=op.low, high=op.high), op.dtype)


@converts("RandomNormal", "RandomNormalLike")
def _read_normal(node: OnnxNode) -> Converted:
    shape, dtype = _like(node)
    return node.apply(
        distributions.RandomNormalOperator(shape, node["mean"], node["scale"], dtype, _seed(node))
    )


@writes(distributions.RandomNormalOperator)
def _write_normal(w: Writer, op: distributions.RandomNormalOperator, *_seed: Symbol) -> Any:
    return w.cast(_drawn(w, op, "RandomNormalLike", mean=op.mean, scale=op.scale), op.dtype)


@writes(distributions.TruncatedNormalOperator, distributions.GlorotUniformOperator)
def _write_from_uniform(w: Writer, op: Any, *_seed: Symbol) -> Any:
    spec = unknown(length_of(op.shape), widened(op.dtype))
    uniform = w.as_symbol(_drawn(w, op, "RandomUniformLike"), spec)
    return w.composed(lambda graph, u: [op.from_uniform(u).astype(op.dtype)], [uniform])


@writes(distributions.RandomIntegersOperator)
def _write_integers(w: Writer, op: distributions.RandomIntegersOperator, *inputs: Symbol) -> Any:
    """ONNX draws only floats, so each word of 32 bits is the whole part of one."""
    shape = w.node("Concat", w.vector((4,)), w.vector(op.shape), axis=0)
    like = w.node("ConstantOfShape", shape, value=np.zeros(1, FLOAT64))
    drawn = w.node("RandomUniformLike", like, high=2.0**32)
    words = w.cast(w.node("Min", drawn, np.array(2.0**32 - 1)), UINT64)
    spec = unknown(length_of(op.shape), UINT64)
    rows = [w.as_symbol(w.node("Gather", words, w.scalar(row)), spec) for row in range(4)]

    def integers(graph: Graph, *symbols: Symbol) -> list[Symbol]:
        filled, words = op.with_operands(symbols)
        return [filled.from_words(words)]

    return w.composed(integers, [*rows, *inputs])


@converts("Bernoulli")
def _read_bernoulli(node: OnnxNode) -> Converted:
    (shape, dtype), p = _like(node), node.input(0)
    uniform = node.apply(
        distributions.RandomUniformOperator(shape, dtype=widened(p.dtype), seed=_seed(node))
    )
    return (uniform < p).astype(dtype)


@converts("Multinomial")
def _read_multinomial(node: OnnxNode) -> Converted:
    logits, dtype = node.input(0), node.dtype("dtype")
    if logits.ndim != 2 or dtype not in (INT32, INT64):
        raise ModelError(f"draws int32 or int64 from a matrix, not {dtype} from {logits.shape}.")
    shape = [logits.lengths[0], node["sample_size"], 1]
    uniform = node.apply(
        distributions.RandomUniformOperator(shape, dtype=FLOAT64, seed=_seed(node))
    )
    ends = CumSumOperator(2)(SoftmaxOperator()(logits[:, None].astype(FLOAT64)))
    return (ends[..., :-1] <= uniform * ends[..., -1:]).sum(-1).astype(dtype)


@converts("Dropout", constant_inputs=(1,))
def _read_dropout(node: OnnxNode) -> Converted:
    x, ratio, training = (
        node.input(0),
        node.setting("ratio", 0.5),
        node.setting("training_mode", False),
    )
    seed = _seed(node)
    if isinstance(training, Symbol):  # outside training it is as if nothing were dropped
        ratio, training = WhereOperator()(training.reshape(()), ratio, 0.0), True
    if not training:
        y, mask = node.apply(dropout.DropoutOperator(0.0, training=False), x)
    elif isinstance(ratio, Symbol):
        y, mask = node.apply(dropout.DropoutOperator(None, True, seed), x, ratio)
    else:
        y, mask = node.apply(dropout.DropoutOperator(np.asarray(ratio), True, seed), x)
    return y, mask.astype(x.dtype) if node.opset < 10 and node.wants(1) else mask


@writes(dropout.DropoutOperator)
def _write_dropout(w: Writer, op: dropout.DropoutOperator, *inputs: Symbol) -> Any:
    _, (x, *ratio) = op.with_operands(inputs)
    if not op.training:
        return w.node("Identity", x), w.node("Expand", np.ones((), BOOL), w.node("Shape", x))
    share = w.scalar(ratio[0] if ratio else op.ratio, widened(x.dtype))
    return w.node("Dropout", x, share, np.ones((), BOOL), outputs=2)
