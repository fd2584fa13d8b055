"""Sentence embeddings from MiniLM's ONNX file."""

import asyncio
from pathlib import Path
from typing import Any, Self

import checkpoints
import numpy as np
from tokenizers import Tokenizer
from writing import TooLongError

import serrano_py as sr

REPO = "Xenova/all-MiniLM-L6-v2"
FILES = ["onnx/model.onnx", "tokenizer.json"]
#: The most tokens of a text that the model's authors use. It was trained on shorter ones still.
WINDOW = 256


def feeds_of(row: list[int]) -> dict[str, np.ndarray]:
    ids = np.array([row])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def unit(vectors: Any) -> Any:
    """Arrays or symbols, scaled to a length of 1 along their last axis."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class Embedder:
    """Turns texts into unit vectors, which lie close together for texts of like meaning."""

    def __init__(self, model: sr.Model, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer

    @classmethod
    async def load(cls, folder: Path | None = None, **options: Any) -> Self:
        """From `folder`, or else from the hub. The `options` are those of `sr.load`."""
        model, tokenizer = checkpoints.find(REPO, FILES, folder)
        return cls(await sr.load_async(model, **options), checkpoints.read_tokenizer(tokenizer))

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch(texts)]

    def tokenize_whole(self, texts: list[str]) -> list[list[int]]:
        """The same, if each text fits the window."""
        rows = self.tokenize(texts)
        for index, row in enumerate(rows):
            if len(row) > WINDOW:
                raise TooLongError(f"Text {index} has {len(row)} tokens, and may have {WINDOW}.")
        return rows

    async def embed(self, rows: list[list[int]], delegate: Any = None) -> np.ndarray:
        """A vector for each row of tokens. Each is a run: runs that overlap share their work."""
        return np.stack(await asyncio.gather(*(self._embed_one(row, delegate) for row in rows)))

    async def states(self, row: list[int], delegate: Any = None) -> np.ndarray:
        """A vector for each token of `row`, which says what it means in this text."""
        outputs = await self.model.run_async(
            feeds_of(row), ["last_hidden_state"], delegate=delegate
        )
        return outputs["last_hidden_state"][0]

    async def _embed_one(self, row: list[int], delegate: Any) -> np.ndarray:
        return unit((await self.states(row, delegate)).sum(axis=0))
