"""Answer questions about a text with DistilBERT.

The questions are answered concurrently. A text that is longer than the model's window is read in
overlapping pieces, and the best answer of any piece wins.
"""

import argparse
import asyncio
from pathlib import Path
from typing import Any, NamedTuple

import checkpoints
import console
import distilbert
import layers
import numpy as np
from tokenizers import Encoding

import serrano_py as sr
from serrano_py.delegates import Profiler, Progress

#: Tokens in a run, as in the model's training. A third are shared with the next piece.
WINDOW = 384
LONGEST_ANSWER = 30

CONTEXT = """The lighthouse on Skerry Point was built in 1874 by the engineer Agnes Moray, after
three grain ships ran aground there in one winter. Its tower is 41 metres tall and is made of
granite from the island's own quarry. The lamp burned paraffin until 1952, when a cable from the
mainland brought electricity. The last keeper, Tomas Reid, left in 1989, and his cottage is now a
bird observatory."""
QUESTIONS = [
    "Who built the lighthouse?",
    "How tall is the tower?",
    "What did the lamp burn?",
    "When did the last keeper leave?",
]


class Span(NamedTuple):
    """Tokens of the context, from `first` to `last`. The higher the score, the better."""

    score: float
    first: int
    last: int


class Reader:
    """Finds the passage of a text that answers a question."""

    def __init__(self, folder: Path | None = None, **options: Any) -> None:
        """From `folder`, or else from the hub. The `options` are those of `sr.Model`."""
        config, weights, tokenizer = checkpoints.find(distilbert.REPO, layers.FILES, folder)
        settings = distilbert.settings(config)
        self.window = min(WINDOW, settings["max_position_embeddings"])
        self.tokenizer = checkpoints.read_tokenizer(tokenizer)
        self.model = sr.Model(distilbert.build(settings, weights), **options)

    async def answer(self, questions: list[str], context: str, delegate: Any = None) -> list[str]:
        tokens = self.tokenizer.encode(context, add_special_tokens=False)
        if not tokens:
            raise sr.InputError("The context is blank.")
        asked, ids = [self.tokenize(question) for question in questions], tokens.ids
        spans = await asyncio.gather(*(self.search(each, ids, delegate) for each in asked))
        return [whole_words(context, tokens, span) for span in spans]

    def tokenize(self, question: str) -> list[int]:
        """The question between the tokens that open and close it."""
        ids, most = self.tokenizer.encode(question).ids, self.window // 3
        if not question.strip():
            raise sr.InputError("A question is blank.")
        if len(ids) > most:
            raise sr.InputError(f"A question has {len(ids)} tokens, and may have {most}.")
        return ids

    async def search(self, question: list[int], context: list[int], delegate: Any) -> Span:
        room, overlap = self.window - len(question) - 1, self.window // 3
        starts = range(0, max(len(context) - overlap, 1), room - overlap)
        reads = (self.read(question, context[at : at + room], at, delegate) for at in starts)
        return max(await asyncio.gather(*reads))

    async def read(self, question: list[int], piece: list[int], at: int, delegate: Any) -> Span:
        """The best span in one piece of the context, which begins with token number `at`."""
        ids = np.array([[*question, *piece, question[-1]]])
        feeds = {"input_ids": ids, "attention_mask": np.ones(ids.shape, bool)}
        outputs = await self.model.run_async(feeds, delegate=delegate)
        starts, ends = (
            outputs[f"{edge}_logits"][0, len(question) : -1] for edge in ("start", "end")
        )
        score, first, last = best_span(starts, ends)
        return Span(score, at + first, at + last)


def best_span(starts: np.ndarray, ends: np.ndarray) -> Span:
    """The best start with an end that is neither before it nor too far after it."""
    positions = np.arange(len(starts))
    reach = positions - positions[:, None]
    scores = np.where((reach >= 0) & (reach < LONGEST_ANSWER), starts[:, None] + ends, -np.inf)
    first, last = divmod(int(scores.argmax()), len(positions))
    return Span(float(scores[first, last]), first, last)


def whole_words(context: str, tokens: Encoding, span: Span) -> str:
    """The text of `span`, widened where it begins or ends inside a word."""
    start, _ = tokens.word_to_chars(tokens.token_to_word(span.first))
    _, end = tokens.word_to_chars(tokens.token_to_word(span.last))
    return context[start:end]


async def main(arguments: argparse.Namespace) -> None:
    context = console.read_text(arguments.file) if arguments.file else arguments.context
    if context is not CONTEXT and not arguments.questions:
        raise sr.InputError("Give one or more questions about the context.")
    questions, profiler = arguments.questions or QUESTIONS, Profiler()
    answers = await Reader(arguments.model).answer(
        questions, context, [Progress("reading"), profiler]
    )
    for question, answer in zip(questions, answers, strict=True):
        print(f"{console.one_line(question)}\n    {console.one_line(answer)}")
    if arguments.profile:
        print(f"\n{profiler.table()}")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, add_source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("questions", nargs="*", type=console.text, help="what to ask, each in quotes")
    add_source("-c", "--context", type=console.text, default=CONTEXT, help="the text to ask about")
    add_source("-f", "--file", type=Path, help="a UTF-8 file with the text to ask about")
    add("--profile", action="store_true", help="print where the time went")
    add("--model", type=Path, metavar="FOLDER", help=f"a copy of {distilbert.REPO}")
    return parser


if __name__ == "__main__":
    console.run(main(parser().parse_intermixed_args()))
