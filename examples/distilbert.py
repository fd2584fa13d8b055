"""DistilBERT with a head that marks where an answer starts and ends."""

from pathlib import Path
from typing import Any

from layers import Weights, attention, layer_norm, read_config, split_heads

import serrano_py as sr
from serrano_py import functions as F

REPO = "distilbert/distilbert-base-cased-distilled-squad"
EPSILON = 1e-12


def settings(path: Path) -> dict[str, Any]:
    return read_config(path, model_type="distilbert", activation="gelu")


def build(config: dict[str, Any], path: Path) -> sr.Graph:
    """From `input_ids` and `attention_mask` to `start_logits` and `end_logits`."""
    graph = sr.Graph()
    weights = Weights(graph, path, prefix="distilbert.")
    ids = graph.input("input_ids", ("batch", "length"), "int64")
    mask = graph.input("attention_mask", ("batch", "length"), "bool")

    x = weights.rows("embeddings.word_embeddings.weight", ids)
    x += weights.rows("embeddings.position_embeddings.weight", F.range(F.shape(ids)[1]))
    x = layer_norm(x, weights, "embeddings.LayerNorm", EPSILON)
    for layer in range(config["n_layers"]):
        name = f"transformer.layer.{layer}"
        x = block(x, mask[:, None, None, :], weights, name, config["n_heads"])

    logits = linear(x, weights, "qa_outputs")
    graph.output("start_logits", logits[..., 0])
    graph.output("end_logits", logits[..., 1])
    return graph


def block(x: sr.Symbol, visible: sr.Symbol, weights: Weights, name: str, heads: int) -> sr.Symbol:
    q, k, v = (split_heads(linear(x, weights, f"{name}.attention.{p}_lin"), heads) for p in "qkv")
    x += linear(attention(q, k, v, visible), weights, f"{name}.attention.out_lin")
    x = layer_norm(x, weights, f"{name}.sa_layer_norm", EPSILON)
    x += linear(F.gelu(linear(x, weights, f"{name}.ffn.lin1")), weights, f"{name}.ffn.lin2")
    return layer_norm(x, weights, f"{name}.output_layer_norm", EPSILON)


def linear(x: sr.Symbol, weights: Weights, name: str) -> sr.Symbol:
    """The weight is (outputs, inputs). It is transposed once, when the model is made."""
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
