"""The Llama architecture, which SmolLM2 has: rotary positions, and heads that share their keys."""

from pathlib import Path
from typing import Any

import numpy as np
from layers import Weights, causal_inputs, read_config, remember, split_heads

import serrano_py as sr
from serrano_py import functions as F


def settings(path: Path) -> dict[str, Any]:
    config = read_config(
        path,
        model_type="llama",
        hidden_act="silu",
        attention_bias=False,
        mlp_bias=False,
        rope_scaling=None,
    )
    rope = config.get("rope_parameters") or {}  # where Transformers 5 writes them
    if rope.get("rope_type", "default") != "default":
        raise sr.ModelError(f"{path} scales its rotary positions: export the model to ONNX.")
    return {"rope_theta": 10_000.0} | config | rope


def build(config: dict[str, Any], path: Path) -> sr.Graph:
    """From `input_ids` to the `logits` of the token after each, as a `Generator` takes it."""
    graph = sr.Graph()
    weights = Weights(graph, path, prefix="model.")
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    shared_heads = config.get("num_key_value_heads") or heads
    size = config.get("head_dim") or config["hidden_size"] // heads
    ids, positions, visible = causal_inputs(graph, layers, shared_heads, size)
    speeds = float(config["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    angles = positions.astype("float32")[:, None] * speeds.astype("float32")
    cos, sin = np.cos(angles), np.sin(angles)

    def norm(x: sr.Symbol, name: str) -> sr.Symbol:
        return F.rms_norm(x, weights[f"{name}.weight"], epsilon=config["rms_norm_eps"])

    def linear(x: sr.Symbol, name: str) -> sr.Symbol:
        return x @ weights[f"{name}.weight"].T

    def attend(x: sr.Symbol, name: str, layer: int) -> sr.Symbol:
        q = split_heads(linear(x, f"{name}.q_proj"), heads)
        k, v = (split_heads(linear(x, f"{name}.{part}_proj"), shared_heads) for part in "kv")
        q, k = (F.rotary_embedding(each, cos, sin) for each in (q, k))
        mixed = F.attention(q, *remember(graph, layer, k, v), visible).transpose(0, 2, 1, 3)
        return linear(mixed.reshape("batch", "length", heads * size), f"{name}.o_proj")

    def feed_forward(x: sr.Symbol, name: str) -> sr.Symbol:
        hidden = F.silu(linear(x, f"{name}.gate_proj")) * linear(x, f"{name}.up_proj")
        return linear(hidden, f"{name}.down_proj")

    x = weights.rows("embed_tokens.weight", ids)
    for layer in range(layers):
        name = f"layers.{layer}"
        x += attend(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", layer)
        x += feed_forward(norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
    head = "embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    graph.output("logits", linear(norm(x, "norm"), head))
    return graph
