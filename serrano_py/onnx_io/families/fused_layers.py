"""What ONNX Runtime's optimizer fuses around activations, products and normalizations."""

from collections.abc import Callable, Sequence
from typing import Any

from serrano_py.core.dtypes import INT32
from serrano_py.core.errors import ModelError
from serrano_py.core.inference import check_shape
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.families.strictness import check_shared, rows_at
from serrano_py.onnx_io.families.windows import window_of
from serrano_py.onnx_io.nodes import Converted
from serrano_py.operators import activations
from serrano_py.operators.arithmetic import ClampOperator
from serrano_py.operators.composite import widen
from serrano_py.operators.convolution import ConvOperator
from serrano_py.operators.creation import FillOperator
from serrano_py.operators.indexing import positions
from serrano_py.operators.linear import GemmOperator
from serrano_py.operators.normalization import LayerNormOperator, RMSNormOperator
from serrano_py.operators.transcendental import TanhOperator

_softplus, _tanh = activations.SoftplusOperator(), TanhOperator()

#: What makes each activation that a product or a convolution may end in, and of how many numbers.
_ACTIVATIONS: dict[str, tuple[Callable[..., Callable[[Symbol], Any]], int]] = {
    "Celu": (lambda alpha: lambda x: activations.ELUOperator()(x / alpha) * alpha, 1),
    "Clip": (ClampOperator, 2),
    "Elu": (activations.ELUOperator, 1),
    "HardSigmoid": (activations.HardSigmoidOperator, 2),
    "HardSwish": (activations.HardSwishOperator, 0),
    "LeakyRelu": (activations.LeakyReLUOperator, 1),
    "ParametricSoftplus": (lambda alpha, beta: lambda x: alpha * _softplus(beta * x), 2),
    "Relu": (activations.ReLUOperator, 0),
    "ScaledTanh": (lambda alpha, beta: lambda x: alpha * _tanh(beta * x), 2),
    "Selu": (activations.SeluOperator, 2),
    "Sigmoid": (activations.SigmoidOperator, 0),
    "Softplus": (activations.SoftplusOperator, 0),
    "Softsign": (activations.SoftsignOperator, 0),
    "Tanh": (TanhOperator, 0),
    "ThresholdedRelu": (activations.ThresholdedReLUOperator, 1),
}


def _biased(x: Symbol, bias: Symbol | None) -> Symbol:
    if bias is None:
        return x
    check_shape(bias.spec, "the bias", *x.spec.dims[-1:])
    return x + bias


@converts_contrib("Gelu", "X")
def _read_gelu(node: ContribNode) -> Converted:
    return activations.GeluOperator()(node.input("X"))


@converts_contrib("BiasGelu", "A B", "C")
def _read_bias_gelu(node: ContribNode) -> Converted:
    return activations.GeluOperator()(_biased(node.input("A"), node.input("B")))


@converts_contrib("FastGelu", "X bias?")
def _read_fast_gelu(node: ContribNode) -> Converted:
    return activations.GeluOperator("tanh")(_biased(node.input("X"), node.optional("bias")))


@converts_contrib("QuickGelu", "X", alpha=1.702)
def _read_quick_gelu(node: ContribNode) -> Converted:
    return activations.SwishOperator(node["alpha"])(node.input("X"))


@converts_contrib("FusedMatMul", "A B", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def _read_fused_matmul(node: ContribNode) -> Converted:
    def factor(name: str) -> Symbol:
        x = node.input(name)
        if node[f"transBatch{name}"]:
            a, b = node.input("A"), node.input("B")
            if not 3 <= a.ndim == b.ndim:
                raise ModelError(
                    f"transBatch{name} needs one rank of 3 or more, not {a.shape} and {b.shape}."
                )
            x = x.transpose(*range(1, x.ndim - 1), 0, x.ndim - 1)
        return x.mT if node[f"trans{name}"] and x.ndim > 1 else x

    y = factor("A") @ factor("B")
    return y if node["alpha"] == 1 else y * node["alpha"]


@converts_contrib(
    "FusedGemm",
    "A B C?",
    alpha=1.0,
    beta=1.0,
    transA=0,
    transB=0,
    activation=str | None,
    activation_alpha=float | None,
    activation_beta=float | None,
    activation_gamma=float | None,
)
def _read_fused_gemm(node: ContribNode) -> Converted:
    op = GemmOperator(node["alpha"], node["beta"], node["transA"], node["transB"])
    numbers = [node[f"activation_{name}"] for name in ("alpha", "beta", "gamma")]
    return _activated(node, op(*node.inputs), [x for x in numbers if x is not None])


@converts_contrib(
    "FusedConv",
    "X W B? Z?",
    auto_pad="NOTSET",
    group=1,
    kernel_shape=tuple[int, ...] | None,
    strides=tuple[int, ...] | None,
    dilations=tuple[int, ...] | None,
    pads=tuple[int, ...] | None,
    activation=str | None,
    activation_params=tuple[float, ...] | None,
)
def _read_fused_conv(node: ContribNode) -> Converted:
    x, weight, bias, addend = node.input("X"), node.input("W"), *map(node.optional, "BZ")
    op = ConvOperator(window_of(node, weight), node["group"])
    y = op(x, weight) if bias is None else op(x, weight, bias)
    if addend is not None:
        check_shape(addend.spec, "Z", *y.spec.dims)
        y = y + addend
    return _activated(node, y, node["activation_params"] or ())


def _activated(node: ContribNode, y: Symbol, numbers: Sequence[float]) -> Any:
    if (name := node.choice("activation", [None, *_ACTIVATIONS])) is None:
        return y
    make, count = _ACTIVATIONS[name]
    if len(numbers) < count:
        raise ModelError(f"its activation {name} takes {count} parameters, not {len(numbers)}.")
    return make(*numbers[:count])(y)


_SKIP_OUTPUTS = "output mean? inv_std_var? input_skip_bias_sum?"


def _epsilon(node: ContribNode) -> float:
    epsilon: float = node["epsilon"]
    if epsilon < 0:
        raise ModelError(f"its attribute epsilon cannot be negative, as {epsilon} is.")
    return epsilon


def _with_skip(node: ContribNode) -> Symbol:
    x, skip = widen(node.input("input")), node.input("skip")
    if not 2 <= skip.ndim <= x.ndim <= 3:
        raise ModelError(f"takes 2 or 3 axes, and no more in skip, not {x.shape} and {skip.shape}.")
    check_shape(skip.spec, "skip", *[None] * (skip.ndim - 2), *x.spec.dims[-2:])
    if skip.ndim == 3:
        check_shared(skip, "skip", 0, x.spec.dims[0])
    check_shape(node.input("gamma").spec, "gamma", x.spec.dims[-1])
    # Add the bias first, as before the fusion, so that it becomes the epilogue of x's product.
    return _biased(x, node.optional("bias")) + skip


@converts_contrib(
    "SkipLayerNormalization", "input skip gamma beta? bias?", _SKIP_OUTPUTS, epsilon=1e-12
)
def _read_skip_layer_normalization(node: ContribNode) -> Converted:
    op, x, dtype = LayerNormOperator(-1, _epsilon(node)), _with_skip(node), node.input(0).dtype
    gamma, beta = node.input("gamma"), node.optional("beta")
    if beta is not None:
        check_shape(beta.spec, "beta", *gamma.spec.dims)
    y = op(x, gamma) if beta is None else op(x, gamma, beta)
    mean = op.average(x) if node.wants(1) else None
    return y.astype(dtype), mean, op.standardize(x)[1] if node.wants(2) else None, x.astype(dtype)


@converts_contrib(
    "SkipSimplifiedLayerNormalization", "input skip gamma bias?", _SKIP_OUTPUTS, epsilon=1e-12
)
def _read_skip_rms_normalization(node: ContribNode) -> Converted:
    op, x, dtype = RMSNormOperator(-1, _epsilon(node)), _with_skip(node), node.input(0).dtype
    y = op(x, node.input("gamma"))
    mean = _zeros(node, [*x.lengths[:-1], 1], x.dtype) if node.wants(1) else None
    return y.astype(dtype), mean, op.standardize(x)[1] if node.wants(2) else None, x.astype(dtype)


@converts_contrib(
    "EmbedLayerNormalization",
    "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask?"
    " position_ids?",
    "output mask_index? embedding_sum?",
    epsilon=1e-12,
    mask_index_type=int | None,
)
def _read_embed_layer_normalization(node: ContribNode) -> Converted:
    node.get("mask_index_type")  # it is only a hint for shape inference
    gamma, beta, position_ids = (
        node.input("gamma"),
        node.input("beta"),
        node.optional("position_ids"),
    )
    y, counts, total = embedded(node, lambda _, rows: widen(rows), gamma, beta, position_ids)
    return y.astype(gamma.dtype), counts, total.astype(gamma.dtype)


def embedded(
    node: ContribNode,
    decoded: Callable[[str, Symbol], Symbol],
    gamma: Symbol,
    beta: Symbol,
    position_ids: Symbol | None = None,
) -> tuple[Symbol, Symbol, Symbol]:
    """The outputs of EmbedLayerNormalization. `decoded(table, rows)` makes floats of those rows."""
    ids, mask = node.input("input_ids"), node.optional("mask")
    check_shape(ids.spec, "input_ids", None, None)
    check_shape(gamma.spec, "gamma", None)
    check_shape(beta.spec, "beta", *gamma.spec.dims)

    def looked_up(table: str, indices: Symbol, noun: str) -> Symbol:
        check_shape(node.input(table).spec, table, None, gamma.spec.dims[0])
        return decoded(table, rows_at(node.input(table), indices, noun))

    position_ids = positions(ids, 1, 2)[None] if position_ids is None else position_ids
    check_shape(position_ids.spec, "position_ids", None, ids.spec.dims[1])
    check_shared(position_ids, "position_ids", 0, ids.spec.dims[0])
    total = looked_up("word_embedding", ids, "token")
    total = total + looked_up("position_embedding", position_ids, "position")
    if (segments := node.optional("segment_ids")) is not None:
        check_shape(segments.spec, "segment_ids", *ids.spec.dims)
        total = total + looked_up("segment_embedding", segments, "segment")
    if mask is None:
        counts = _zeros(node, ids.lengths[:1], INT32)
    else:
        check_shape(mask.spec, "the mask", *ids.spec.dims)
        counts = (mask == 1).astype(INT32).sum(1).astype(INT32)
    return LayerNormOperator(-1, _epsilon(node))(total, gamma, beta), counts, total


def _zeros(node: ContribNode, shape: Sequence[Any], dtype: Any) -> Symbol:
    return node.graph.apply(FillOperator(shape, 0, dtype), [])[0]
