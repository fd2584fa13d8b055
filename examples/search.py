"""Rank sentences by how well they match a query, with MiniLM.

Each sentence is a request of its own, with no padding. `map_async` keeps many under way, and they
share their passes over the weights, as the last column of the profile shows.
"""

import argparse
import sys
from pathlib import Path

import console
import numpy as np
from minilm import REPO, WINDOW, Embedder, feeds_of, unit

import serrano_py as sr
from serrano_py.delegates import Profiler, Progress

QUERY = "How do I stop a request that is taking too long?"
SENTENCES = [
    "Set a timeout, and the call is cancelled when it expires.",
    "Sourdough needs a long, cold rise to develop its flavour.",
    "The night train to Vienna leaves from platform nine.",
    "A progress bar shows how much of the job is left.",
    "Press Ctrl-C to interrupt the running program.",
    "Otters hold hands so that they do not drift apart.",
    "The server answers 503 when too many requests are waiting.",
    "Repot the fig tree in early spring, before it wakes.",
    "A profiler tells you where the time went.",
    "Her second novel is set in a lighthouse.",
    "Matrix products take most of a transformer's time.",
    "The river floods the lower meadows every March.",
]


async def embed_all(embedder: Embedder, texts: list[str], profiler: Profiler) -> np.ndarray:
    """A unit vector for each text."""
    rows = [fitted(text, row) for text, row in zip(texts, embedder.tokenize(texts), strict=True)]
    results = embedder.model.map_async(
        [feeds_of(row) for row in rows],
        ["last_hidden_state"],
        delegate=[Progress("embedding"), profiler],
    )
    sums = [outputs["last_hidden_state"][0].sum(axis=0) async for outputs in results]
    return unit(np.stack(sums))


def fitted(text: str, row: list[int]) -> list[int]:
    """`row` cut to the model's window. The token that closes it stays."""
    if len(row) <= WINDOW:
        return row
    start = console.one_line(text[:40])
    print(f"note: only {WINDOW} of {len(row)} tokens are read in: {start}...", file=sys.stderr)
    return [*row[: WINDOW - 1], row[-1]]


def sentences_of(arguments: argparse.Namespace) -> list[str]:
    if not arguments.sentences and arguments.file is None:
        return SENTENCES
    lines = console.read_text(arguments.file).split("\n") if arguments.file else []
    sentences = [line for line in (*arguments.sentences, *lines) if line.strip()]
    if not sentences:
        raise sr.InputError("There are no sentences to rank: every line is blank.")
    return sentences


async def main(arguments: argparse.Namespace) -> None:
    query, sentences, profiler = arguments.query, sentences_of(arguments), Profiler()
    if not query.strip():
        raise sr.InputError("The query is blank.")
    # A map takes at most half of a scheduler's `max_pending`.
    async with sr.Scheduler(sr.default_scheduler().workers, 2 * arguments.batch_size) as scheduler:
        embedder = await Embedder.load(arguments.model, scheduler=scheduler)
        vectors = await embed_all(embedder, [query, *sentences], profiler)
    scores = vectors[1:] @ vectors[0]
    ranking = np.argsort(-scores, kind="stable")[: arguments.top]
    print(f"\nThe best {len(ranking)} of {len(sentences)} for: {console.one_line(query)}\n")
    for index in ranking:
        print(f"{scores[index]:6.3f}  {console.one_line(sentences[index])}")
    print(f"\n{profiler.table()}")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sentences", nargs="*", type=console.text, help="the sentences to rank (default: a dozen)")
    add("-f", "--file", type=Path, help="a UTF-8 text file with a sentence on each line")
    add("-q", "--query", type=console.text, default=QUERY, help="what to look for")
    add("--top", type=console.positive, default=10, help="how many to print (default: 10)")
    add("--batch-size", type=console.positive, default=64, help="sentences at once (default: 64)")
    add("--model", type=Path, metavar="FOLDER", help=f"a copy of {REPO}, in place of the hub")
    return parser


if __name__ == "__main__":
    console.run(main(parser().parse_intermixed_args()))
