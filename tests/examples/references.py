"""The miniature networks in float64 NumPy: one text, one head and one position at a time."""

import numpy as np
from scipy.special import expit, ndtr, softmax

from tests.examples import miniatures

HEADS = 3


def distilbert(weights, ids):
    """The start logits and the end logits."""
    w = {name.removeprefix("distilbert."): a.astype(float) for name, a in weights.items()}

    def dense(x, name):
        return np.einsum("ti,oi->to", x, w[f"{name}.weight"]) + w[f"{name}.bias"]

    x = w["embeddings.word_embeddings.weight"][ids]
    x = x + w["embeddings.position_embeddings.weight"][: len(ids)]
    x = _normalized(x, w, "embeddings.LayerNorm", 1e-12)
    for name in ("transformer.layer.0", "transformer.layer.1"):
        mixed = _attend(*(dense(x, f"{name}.attention.{p}_lin") for p in "qkv"), causal=False)
        x = x + dense(mixed, f"{name}.attention.out_lin")
        x = _normalized(x, w, f"{name}.sa_layer_norm", 1e-12)
        h = dense(x, f"{name}.ffn.lin1")
        x = x + dense(h * ndtr(h), f"{name}.ffn.lin2")
        x = _normalized(x, w, f"{name}.output_layer_norm", 1e-12)
    return dense(x, "qa_outputs").T


def gpt2(weights, ids):
    """The logits of the next token, with nothing kept from earlier calls."""
    w = {name: a.astype(float) for name, a in weights.items()}

    def dense(x, name):
        return np.einsum("ti,io->to", x, w[f"{name}.weight"]) + w[f"{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    for name in ("h.0", "h.1"):
        joined = dense(_normalized(x, w, f"{name}.ln_1", 1e-5), f"{name}.attn.c_attn")
        x = x + dense(_attend(*np.hsplit(joined, 3), causal=True), f"{name}.attn.c_proj")
        h = dense(_normalized(x, w, f"{name}.ln_2", 1e-5), f"{name}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + dense(h, f"{name}.mlp.c_proj")
    return w["wte.weight"] @ _normalized(x, w, "ln_f", 1e-5)[-1]


def llama(weights, ids):
    """The logits of the next token. A rotation is a product of complex numbers."""
    w = {name.removeprefix("model."): a.astype(float) for name, a in weights.items()}

    def dense(x, name):
        return np.einsum("ti,oi->to", x, w[f"{name}.weight"])

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    def rotated(x):
        rotations = np.exp(1j * np.arange(len(x))[:, None, None] * [1, 0.1])
        z = (x[..., :2] + 1j * x[..., 2:]) * rotations
        return np.concatenate([z.real, z.imag], -1)

    x = w["embed_tokens.weight"][ids]
    for name in ("layers.0", "layers.1"):
        h = norm(x, f"{name}.input_layernorm")
        q, k, v = (dense(h, f"{name}.self_attn.{p}_proj").reshape(len(x), -1, 4) for p in "qkv")
        heads = rotated(q), rotated(k).repeat(2, 1), v.repeat(2, 1)
        mixed = _attend(*(each.reshape(x.shape) for each in heads), causal=True, heads=4)
        x = x + dense(mixed, f"{name}.self_attn.o_proj")
        h = norm(x, f"{name}.post_attention_layernorm")
        gate, up = dense(h, f"{name}.mlp.gate_proj"), dense(h, f"{name}.mlp.up_proj")
        x = x + dense(gate * expit(gate) * up, f"{name}.mlp.down_proj")
    return dense(norm(x, "norm"), "lm_head")[-1]


def reply(weights, prompt, count):
    """The text of the Llama's `count` likeliest tokens."""
    tokenizer = miniatures.byte_tokenizer()
    ids = tokenizer.encode(prompt).ids
    for _ in range(count):
        ids.append(int(llama(weights, ids).argmax()))
    return tokenizer.decode(ids[-count:])


def _normalized(x, w, name, epsilon):
    unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + epsilon)
    return unit * w[f"{name}.weight"] + w[f"{name}.bias"]


def _attend(q, k, v, causal, heads=HEADS):
    mixed = np.empty_like(q)
    for head in np.split(np.arange(q.shape[1]), heads):
        for t in range(len(q)):
            seen = t + 1 if causal else len(q)
            shares = softmax(k[:seen, head] @ q[t, head] / np.sqrt(len(head)))
            mixed[t, head] = shares @ v[:seen, head]
    return mixed
