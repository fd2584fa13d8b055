"""Continue a text with GPT-2, printing each token as it comes. Ctrl-C stops it."""

import argparse
from pathlib import Path
from typing import Any

import checkpoints
import console
import gpt2
import layers
from writing import Writer

import serrano_py as sr
from serrano_py.delegates import Profiler

PROMPT = "The best thing about living by the sea is"
TOP_K = 50


def load(folder: Path | None = None, **options: Any) -> Writer:
    """GPT-2 from `folder`, or else from the hub. The `options` are those of `sr.Model`."""
    config, weights, tokenizer = checkpoints.find(gpt2.REPO, layers.FILES, folder)
    settings = gpt2.settings(config)
    model = sr.Model(gpt2.build(settings, weights), **options)
    window, ends = settings["n_positions"], [settings["eos_token_id"]]
    return Writer(model, checkpoints.read_tokenizer(tokenizer), window, ends)


async def main(arguments: argparse.Namespace) -> None:
    profiler = Profiler()
    writer = load(arguments.model, delegate=profiler if arguments.profile else None)
    ids = writer.tokenize(arguments.prompt, arguments.tokens)
    sampling = {name: getattr(arguments, name) for name in ("temperature", "top_k", "seed")}
    completion = writer.complete(ids, arguments.tokens, **sampling)
    print(console.printable(arguments.prompt), end="", flush=True)
    async for piece in completion:
        print(console.printable(piece), end="", flush=True)
    print(f"\n\n{profiler.table()}" if arguments.profile else "")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", type=console.text, default=PROMPT, help="the text to continue")
    add("-n", "--tokens", type=console.positive, default=40, help="the most to add (default: 40)")
    add("-t", "--temperature", type=float, default=0.0, help="0, the default, is greedy; try 0.8")
    add(
        "--top-k",
        type=console.positive,
        default=TOP_K,
        help=f"tokens to draw from (default: {TOP_K})",
    )
    add("--seed", type=int, help="makes sampling repeatable")
    add("--profile", action="store_true", help="print where the time went")
    add("--model", type=Path, metavar="FOLDER", help=f"a copy of {gpt2.REPO}, in place of the hub")
    return parser


if __name__ == "__main__":
    console.run(main(parser().parse_args()))
