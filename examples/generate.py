"""Continue a text with GPT-2, printing each token as it comes. Ctrl-C stops it."""

import argparse
import math
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import checkpoints
import console
import gpt2
import layers
import numpy as np
from tokenizers.decoders import DecodeStream

import serrano_py as sr
from serrano_py.delegates import Profiler

PROMPT = "The best thing about living by the sea is"

Choice = Callable[[np.ndarray], int]


def greedy(logits: np.ndarray) -> int:
    return int(logits.argmax())


def sampler(temperature: float, top_k: int = 50, seed: int | None = None) -> Choice:
    """Draws one of the `top_k` likeliest tokens. At temperature 0 it takes the likeliest."""
    if not 0 <= temperature < math.inf:
        raise sr.InputError(f"The temperature must be 0 or more, and finite, not {temperature}.")
    if seed is not None and seed < 0:
        raise sr.InputError(f"The seed must be 0 or more, not {seed}.")
    rng = np.random.default_rng(seed)

    def sample(logits: np.ndarray) -> int:
        count = min(top_k, len(logits))
        best = np.argpartition(logits, -count)[-count:]
        # With Gumbel noise added, each comes first as often as the softmax says.
        return int(best[greedy(logits[best] + temperature * rng.gumbel(size=count))])

    return sample if temperature else greedy


class Writer:
    """Continues texts. Each stream holds its own keys and values, so many can share one writer."""

    def __init__(self, folder: Path | None = None, **options: Any) -> None:
        """From `folder`, or else from the hub. The `options` are those of `sr.Model`."""
        config, weights, tokenizer = checkpoints.find(gpt2.REPO, layers.FILES, folder)
        settings = gpt2.settings(config)
        self.window, self.boundary = settings["n_positions"], settings["eos_token_id"]
        self.tokenizer = checkpoints.read_tokenizer(tokenizer)
        self.model = sr.Model(gpt2.build(settings, weights), **options)

    def tokenize(self, prompt: str, count: int) -> list[int]:
        """The prompt's tokens, if they leave room for `count` more. An empty one begins a text."""
        (encoding,) = self.tokenizer.encode_batch([prompt])  # unlike encode, it releases the GIL
        ids = encoding.ids or [self.boundary]
        if len(ids) + count > self.window:
            raise sr.InputError(
                f"The prompt's {len(ids)} tokens and {count} new ones"
                f" are more than the model's window of {self.window}."
            )
        return ids

    async def tokens(
        self, ids: list[int], count: int, choose: Choice = greedy
    ) -> AsyncIterator[int]:
        """Up to `count` tokens that follow `ids`: fewer, if the model ends the text."""
        past = {
            name: np.zeros((1, spec.shape[1], 0, spec.shape[3]), spec.dtype)
            for name, spec in self.model.inputs.items()
            if name.startswith("past.")
        }
        for _ in range(count):
            outputs = await self.model.run_async({"input_ids": [ids], **past})
            token = choose(outputs.pop("logits")[0])
            if token == self.boundary:
                return
            yield token
            ids, past = [token], {name.replace("present", "past"): a for name, a in outputs.items()}

    async def text(self, ids: list[int], count: int, choose: Choice = greedy) -> AsyncIterator[str]:
        """The same as text. A character that takes several tokens comes when it is whole."""
        decoder = DecodeStream(skip_special_tokens=False)
        async for token in self.tokens(ids, count, choose):
            if piece := decoder.step(self.tokenizer, token):
                yield piece


async def main(arguments: argparse.Namespace) -> None:
    choose, profiler = sampler(arguments.temperature, arguments.top_k, arguments.seed), Profiler()
    writer = Writer(arguments.model, delegate=profiler if arguments.profile else None)
    ids = writer.tokenize(arguments.prompt, arguments.tokens)
    print(console.printable(arguments.prompt), end="", flush=True)
    async for piece in writer.text(ids, arguments.tokens, choose):
        print(console.printable(piece), end="", flush=True)
    print(f"\n\n{profiler.table()}" if arguments.profile else "")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", type=console.text, default=PROMPT, help="the text to continue")
    add("-n", "--tokens", type=console.positive, default=40, help="the most to add (default: 40)")
    add("-t", "--temperature", type=float, default=0.0, help="0, the default, is greedy; try 0.8")
    add("--top-k", type=console.positive, default=50, help="sample among this many (default: 50)")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--profile", action="store_true", help="print where the time went")
    add("--model", type=Path, metavar="FOLDER", help=f"a copy of {gpt2.REPO}, in place of the hub")
    return parser


if __name__ == "__main__":
    console.run(main(parser().parse_args()))
