"""GPT-2, which takes the keys and values of earlier tokens so as not to compute them again."""

from pathlib import Path
from typing import Any

from layers import Weights, attention, causal_inputs, layer_norm, read_config, remember, split_heads

import serrano_py as sr
from serrano_py import functions as F

REPO = "openai-community/gpt2"


def settings(path: Path) -> dict[str, Any]:
    return read_config(
        path,
        model_type="gpt2",
        activation_function="gelu_new",
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        tie_word_embeddings=True,
    )


def build(config: dict[str, Any], path: Path) -> sr.Graph:
    """From `input_ids` to the `logits` of the token after each, as a `Generator` takes it."""
    graph = sr.Graph()
    weights = Weights(graph, path, prefix="transformer.")
    layers, heads, epsilon = config["n_layer"], config["n_head"], config["layer_norm_epsilon"]
    ids, positions, visible = causal_inputs(graph, layers, heads, config["n_embd"] // heads)

    x = weights.rows("wte.weight", ids) + weights.rows("wpe.weight", positions)
    for layer in range(layers):
        name = f"h.{layer}"
        normal = layer_norm(x, weights, f"{name}.ln_1", epsilon)
        joined = linear(normal, weights, f"{name}.attn.c_attn")
        q, k, v = (split_heads(part, heads) for part in F.split(joined, axis=-1, parts=3))
        k, v = remember(graph, layer, k, v)
        x += linear(attention(q, k, v, visible), weights, f"{name}.attn.c_proj")
        x += feed_forward(layer_norm(x, weights, f"{name}.ln_2", epsilon), weights, f"{name}.mlp")

    graph.output("logits", layer_norm(x, weights, "ln_f", epsilon) @ weights["wte.weight"].T)
    return graph


def feed_forward(x: sr.Symbol, weights: Weights, name: str) -> sr.Symbol:
    hidden = F.gelu(linear(x, weights, f"{name}.c_fc"), approximate="tanh")
    return linear(hidden, weights, f"{name}.c_proj")


def linear(x: sr.Symbol, weights: Weights, name: str) -> sr.Symbol:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
