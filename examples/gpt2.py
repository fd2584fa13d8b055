"""GPT-2, which takes the keys and values of earlier tokens so as not to compute them again."""

from pathlib import Path
from typing import Any

from layers import Weights, attention, layer_norm, read_config, split_heads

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
    """From `input_ids` to the `logits` of the token that follows them.

    Each output `present.*` is what the next run takes as `past.*`. At first those are empty.
    """
    graph = sr.Graph()
    weights = Weights(graph, path, prefix="transformer.")
    heads, epsilon = config["n_head"], config["layer_norm_epsilon"]
    ids = graph.input("input_ids", ("batch", "length"), "int64")
    shape = ("batch", heads, "past", config["n_embd"] // heads)
    pasts = [
        {part: graph.input(f"past.{layer}.{part}", shape) for part in ("keys", "values")}
        for layer in range(config["n_layer"])
    ]

    first = F.shape(pasts[0]["keys"])[2]
    end = first + F.shape(ids)[1]
    positions = F.range(first, end)
    visible = F.range(end) <= positions[:, None]

    x = F.gather(weights["wte.weight"], ids) + F.gather(weights["wpe.weight"], positions)
    for layer, past in enumerate(pasts):
        name = f"h.{layer}"
        normal = layer_norm(x, weights, f"{name}.ln_1", epsilon)
        joined = linear(normal, weights, f"{name}.attn.c_attn")
        q, k, v = (split_heads(part, heads) for part in F.split(joined, axis=-1, parts=3))
        k = graph.output(f"present.{layer}.keys", F.concat([past["keys"], k], axis=2))
        v = graph.output(f"present.{layer}.values", F.concat([past["values"], v], axis=2))
        x += linear(attention(q, k, v, visible), weights, f"{name}.attn.c_proj")
        x += feed_forward(layer_norm(x, weights, f"{name}.ln_2", epsilon), weights, f"{name}.mlp")

    last = layer_norm(x[:, -1], weights, "ln_f", epsilon)
    graph.output("logits", last @ weights["wte.weight"].T)
    return graph


def feed_forward(x: sr.Symbol, weights: Weights, name: str) -> sr.Symbol:
    hidden = F.gelu(linear(x, weights, f"{name}.c_fc"), approximate="tanh")
    return linear(hidden, weights, f"{name}.c_proj")


def linear(x: sr.Symbol, weights: Weights, name: str) -> sr.Symbol:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
