"""The real models that the benchmark runs, their feeds, and the work that a run of each does."""

import os
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

FOLDER = Path(os.environ.get("SERRANO_BENCHMARK_MODELS", Path.home() / ".cache/serrano_py/models"))
DISTILBERT = "distilbert/distilbert-base-cased-distilled-squad"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISHED = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}
#: The models that ONNX Runtime's transformer optimizer knows: their kind, heads and width.
TRANSFORMERS = {
    "minilm": ("bert", 12, 384),
    "distilbert": ("bert", 12, 768),
    "distilbert-dynamo": ("bert", 12, 768),
    "gpt2": ("gpt2", 12, 768),
}
PAST = [f"past.{layer}.{part}" for layer in range(12) for part in ("key", "value")]


def path_of(name):
    """The hub's own ONNX file where it has one, and else an export, which is kept."""
    if name in PUBLISHED:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", PUBLISHED[name]))
    folder = FOLDER / name
    if not folder.exists():
        from tests.benchmarks import exports  # noqa: PLC0415  (PyTorch takes seconds to import)

        draft = FOLDER / f"{name}.partial"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        exports.EXPORTS[name](draft / "model.onnx")
        draft.rename(folder)
    return folder / "model.onnx"


def feeds_of(name, batch, length=0, seed=0):
    rng = np.random.default_rng(seed)
    if name == "resnet50":
        return {"pixels": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    ids = rng.integers(1000, 20_000, (batch, length))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if name in PUBLISHED:
        feeds["token_type_ids"] = np.zeros_like(ids)
    if name == "gpt2":
        feeds |= dict.fromkeys(PAST, np.zeros((batch, 12, 0, 64), np.float32))
    return feeds


def flop_of(name, batch, length=0):
    """Of the products alone, which is what the FMA peak limits."""
    if name == "resnet50":
        return batch * 2 * 4.09e9
    layers, width, words = {"gpt2": (12, 768, 50_257), "minilm": (6, 384, 0)}.get(name, (6, 768, 0))
    per_token = layers * (12 * width * width + 2 * length * width) + width * words
    return 2 * batch * length * per_token


def decode(run, count):
    """`count` greedy tokens of GPT-2 after one, each of which has a KV cache of a new length."""
    feeds, tokens = feeds_of("gpt2", 1, 1), []
    for _ in range(count):
        logits, *present = run(feeds)
        tokens.append(int(logits[0, -1].argmax()))
        feeds = dict(zip(PAST, present, strict=True))
        feeds["input_ids"] = np.array([tokens[-1:]])
        feeds["attention_mask"] = np.ones((1, len(tokens) + 1), np.int64)
    return tokens
