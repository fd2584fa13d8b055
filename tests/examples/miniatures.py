"""Tiny models with random weights, in folders like the hub's, and a way to run the examples."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

EXAMPLES = Path(__file__).parents[2] / "examples"
COLOURS = ["red", "green", "blue", "black", "white", "pink", "grey", "gold"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *COLOURS]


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
