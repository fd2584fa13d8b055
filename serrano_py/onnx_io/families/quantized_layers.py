"""ONNX Runtime's fused layers, after its dynamic quantizer has made bytes of their weights."""

from serrano_py.core.inference import check_shape
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.contrib import ContribNode, converts_contrib
from serrano_py.onnx_io.families.fused_attention import ATTENTION_ATTRIBUTES, self_attention
from serrano_py.onnx_io.families.fused_layers import embedded
from serrano_py.onnx_io.families.qlinear import Quantized, quantized
from serrano_py.onnx_io.families.scaled_products import scaled_product
from serrano_py.onnx_io.nodes import Converted


@converts_contrib(
    "QAttention",
    "input weight bias input_scale weight_scale mask_index? input_zero_point? weight_zero_point?"
    " past?",
    "output present?",
    frozen_inputs=(3, 4),
    **ATTENTION_ATTRIBUTES,
    past_present_share_buffer=0,
    do_rotary=0,
)
def _read_attention(node: ContribNode) -> Converted:
    x, weight = _named(node, "input"), _named(node, "weight")
    check_shape(x.q.spec, "the input", None, None, None)
    check_shape(weight.q.spec, "the weight", x.q.spec.dims[2], None)
    check_shape(node.input("bias").spec, "the bias", None)
    return self_attention(node, scaled_product(x, weight, node.input("bias")))


@converts_contrib(
    "QEmbedLayerNormalization",
    "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask?"
    " word_embedding_scale position_embedding_scale segment_embedding_scale? gamma_scale beta_scale"
    " word_embedding_zero_point position_embedding_zero_point segment_embedding_zero_point?"
    " gamma_zero_point beta_zero_point",
    "output mask_index",
    frozen_inputs=range(8, 13),
    epsilon=1e-12,
)
def _read_embed_layer_normalization(node: ContribNode) -> Converted:
    def decoded(name: str, rows: Symbol) -> Symbol:
        return _named(node, name)._replace(q=rows).value()

    return embedded(node, decoded, _named(node, "gamma").value(), _named(node, "beta").value())[:2]


def _named(node: ContribNode, name: str) -> Quantized:
    return quantized(node, name, f"{name}_scale", f"{name}_zero_point")
