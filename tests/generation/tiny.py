"""A decoder of one layer, written once for NumPy and for symbols."""

import numpy as np

import serrano_py as sr
from serrano_py import functions as F

VOCABULARY, HEADS, WIDTH, POSITIONS = 50, 2, 32, 400

_rng, _size = np.random.default_rng(0), HEADS * WIDTH
WEIGHTS = {
    "tokens": _rng.standard_normal((VOCABULARY, _size), np.float32),
    "positions": _rng.standard_normal((POSITIONS, _size), np.float32),
    "qkv": _rng.standard_normal((_size, 3 * _size), np.float32) / 8,
    "head": _rng.standard_normal((_size, VOCABULARY), np.float32) / 4,
}


def forward(w, ids, positions, past_keys, past_values, count_to):
    x = np.take(w["tokens"], ids, 0) + np.take(w["positions"], positions, 0)
    q, k, v = (x @ w["qkv"]).reshape(1, -1, 3, HEADS, WIDTH).transpose(2, 0, 3, 1, 4)
    k, v = np.concatenate([past_keys, k], 2), np.concatenate([past_values, v], 2)
    scores = np.where(count_to(k) <= positions[0][:, None], q @ k.swapaxes(2, 3) / 6, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = (weights / weights.sum(-1, keepdims=True)) @ v
    return (x + mixed.swapaxes(1, 2).reshape(1, -1, _size)) @ w["head"], k, v


def decoder(**options):
    graph = sr.Graph()
    w = {name: graph.parameter(name, array) for name, array in WEIGHTS.items()}
    ids, positions = (graph.input(x, (1, "new"), "int64") for x in ("input_ids", "position_ids"))
    past = [graph.input(f"past_key_values.0.{x}", (1, HEADS, "past", "width")) for x in "kv"]
    results = forward(w, ids, positions, *past, lambda k: F.range(F.shape(k)[2]))
    for name, y in zip(["logits", "present.0.k", "present.0.v"], results, strict=True):
        graph.output(name, y)
    return sr.Model(graph, **options)


def logits_after(tokens, weights=WEIGHTS):
    """By NumPy, with no KV cache."""
    positions, past = np.arange(len(tokens)), np.zeros((1, HEADS, 0, WIDTH))
    return forward(weights, [tokens], positions[None], past, past, lambda _: positions)[0][0, -1]


def greedy(prompt, count, weights=WEIGHTS):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens, weights).argmax()))
    return tokens[len(prompt) :]
