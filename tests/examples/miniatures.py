"""Tiny models with random weights, in folders like the hub's, and a way to run the examples."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

EXAMPLES = Path(__file__).parents[2] / "examples"
COLOURS = ["red", "green", "blue", "black", "white", "pink", "grey", "gold"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *COLOURS]
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}assistant:"


def run(script, *arguments, **environment):
    return subprocess.run(
        [sys.executable, EXAMPLES / script, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


def write_word_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.enable_padding(length=16)  # as the hub's file does, and the examples must undo
    tokenizer.enable_truncation(16)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_embedder(folder, name="model.onnx"):
    """A model whose state for a token is its one-hot vector, so that an embedding counts words."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        counts (int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids)
            => (float[b, n, {len(WORDS)}] last_hidden_state)
        {{ last_hidden_state = Gather(table, input_ids) }}
    """)
    table = np.eye(len(WORDS), dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    (folder / name).parent.mkdir(exist_ok=True)
    onnx.save(model, folder / name)
    write_word_tokenizer(folder)
    return folder


def write_distilbert(folder):
    """Two layers of three heads, with a window of 48 tokens. Returns the weights."""
    shapes = {
        "embeddings.word_embeddings.weight": (len(WORDS), 12),
        "embeddings.position_embeddings.weight": (48, 12),
        **_layer("embeddings.LayerNorm", 12),
    }
    for name in ("transformer.layer.0", "transformer.layer.1"):
        for part in ("q", "k", "v", "out"):
            shapes |= _layer(f"{name}.attention.{part}_lin", 12, (12, 12))
        shapes |= _layer(f"{name}.ffn.lin1", 20, (20, 12)) | _layer(
            f"{name}.ffn.lin2", 12, (12, 20)
        )
        shapes |= _layer(f"{name}.sa_layer_norm", 12) | _layer(f"{name}.output_layer_norm", 12)
    shapes = {f"distilbert.{name}": shape for name, shape in shapes.items()}
    write_word_tokenizer(folder)
    config = {"n_layers": 2, "n_heads": 3, "max_position_embeddings": 48}
    return _write_network(folder, config, shapes | _layer("qa_outputs", 2, (2, 12)))


def byte_tokenizer():
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def write_gpt2(folder):
    """Two layers of three heads, with a window of 64 one-byte tokens. Returns the weights."""
    shapes = {"wte.weight": (257, 12), "wpe.weight": (64, 12), **_layer("ln_f", 12)}
    sizes = {"attn.c_attn": (12, 36), "attn.c_proj": (12, 12)}
    sizes |= {"mlp.c_fc": (12, 20), "mlp.c_proj": (20, 12)}
    for name in ("h.0", "h.1"):
        shapes |= _layer(f"{name}.ln_1", 12) | _layer(f"{name}.ln_2", 12)
        for part, shape in sizes.items():
            shapes |= _layer(f"{name}.{part}", shape[1], shape)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    config = {"n_layer": 2, "n_head": 3, "n_embd": 12, "n_positions": 64, "eos_token_id": 256}
    return _write_network(folder, config | {"layer_norm_epsilon": 1e-5}, shapes)


def write_llama(folder):
    """Two layers of four heads that share two keys, with a window of 128. Returns the weights.

    It says only the first 94 tokens, which are printable ASCII, so a reply is its own tokens again.
    """
    sizes = {f"self_attn.{p}_proj": (16 if p in "qo" else 8, 16) for p in "qkvo"}
    sizes |= {"mlp.gate_proj": (20, 16), "mlp.up_proj": (20, 16), "mlp.down_proj": (16, 20)}
    sizes |= {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    shapes = {f"model.layers.{n}.{part}.weight": s for n in (0, 1) for part, s in sizes.items()}
    shapes |= {"model.embed_tokens.weight": (257, 16), "model.norm.weight": (16,)}
    config = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"hidden_size": 16, "rms_norm_eps": 1e-5, "max_position_embeddings": 128}
    weights = _write_network(folder, config | {"rope_parameters": {"rope_theta": 100}}, shapes)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"][::-1].copy()
    weights["lm_head.weight"][94:] = 0
    save_file(weights, folder / "model.safetensors")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return weights


def _layer(name, outputs, shape=None):
    return {f"{name}.weight": shape or (outputs,), f"{name}.bias": (outputs,)}


def _write_network(folder, config, shapes):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.7, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return weights
