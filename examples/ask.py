"""Find the passages that answer many questions at once, with a database in the middle of the graph.

One model embeds a question with MiniLM, picks the nearest passages, awaits the vectors of their
tokens from SQLite, and ranks them again. While one question waits, the others' kernels run.

One vector for a whole passage blurs its details. So the second ranking adds late interaction
(ColBERT's MaxSim): each token of the question scores its best match among the passage's tokens.
That takes a vector for every token of the text, which is why they are kept in a database.
"""

import argparse
import asyncio
import contextlib
import sqlite3
from pathlib import Path

import console
import numpy as np
from minilm import REPO, WINDOW, Embedder, feeds_of, unit
from passages import passages_of

import serrano_py as sr
from serrano_py.delegates import Profiler, Progress

DOCUMENTS = [Path(__file__).parents[1] / "docs" / f"{page}.md" for page in ("guide", "serving")]
QUESTIONS = [
    "How do I stop a request that is taking too long?",
    "What happens when too many calls are waiting?",
    "Can I use it after a fork?",
    "How many threads does it start?",
    "Do concurrent requests share any work?",
    "How do I write an operator of my own?",
    "What may I feed to a model?",
    "Can a graph have axes of unknown length?",
]
CANDIDATES = 16


class Lookup(sr.Operator):
    """The vectors of the tokens of some passages, as (passages, tokens, width)."""

    def __init__(self, database: sqlite3.Connection, width: int) -> None:
        super().__init__(operator_label="lookup")
        self.database, self.width = database, width

    def infer(self, ids: sr.TensorSpec) -> list[sr.TensorSpec]:
        return [sr.TensorSpec([*ids.shape, WINDOW, self.width], "float32")]

    async def forward(self, ids: np.ndarray) -> list[np.ndarray]:
        return [
            await asyncio.to_thread(lambda: np.stack([self.read(each) for each in ids.tolist()]))
        ]

    def read(self, passage: int) -> np.ndarray:
        """A short passage is repeated to fill the window, which changes no token's best match."""
        query = "SELECT tokens FROM passages WHERE id = ?"
        (tokens,) = self.database.execute(query, [passage]).fetchone()
        return np.resize(np.frombuffer(tokens, np.float32), (WINDOW, self.width))


def pipeline(embedder: Embedder, vectors: np.ndarray, database: sqlite3.Connection) -> sr.Model:
    """MiniLM's own graph, extended to the best passage and its score."""
    graph = embedder.model.graph
    question = graph["last_hidden_state"][0]
    as_a_whole = vectors @ unit(question.sum(axis=0))
    candidates = np.argsort(-as_a_whole)[:CANDIDATES]
    tokens = Lookup(database, vectors.shape[1])(candidates)
    by_token = (tokens @ unit(question).T).max(axis=1).mean(axis=1)
    scores = (as_a_whole[candidates] + 2 * by_token) / 3
    graph.output("passage", candidates[scores.argmax()])
    graph.output("score", scores.max())
    return sr.Model(graph)


async def index(
    embedder: Embedder, passages: list[str], database: sqlite3.Connection
) -> np.ndarray:
    """Store the vectors of each passage's tokens, and return one vector for each passage."""
    database.execute("CREATE TABLE passages (id INTEGER PRIMARY KEY, tokens BLOB)")
    progress = Progress("indexing", runs=len(passages))

    async def store(passage: int, row: list[int]) -> np.ndarray:
        states = await embedder.states(row, progress)
        database.execute("INSERT INTO passages VALUES (?, ?)", [passage, unit(states).tobytes()])
        return unit(states.sum(axis=0))

    rows = enumerate(embedder.tokenize_whole(passages))
    return np.stack(await asyncio.gather(*(store(passage, row) for passage, row in rows)))


def read_passages(embedder: Embedder, files: list[Path]) -> list[str]:
    def count(text: str) -> int:
        return len(embedder.tokenizer.encode(text))

    texts = map(console.read_text, files)
    passages = [passage for text in texts for passage in passages_of(text, count, WINDOW)]
    if not passages:
        raise sr.InputError("There are no passages to search: every file is blank.")
    return passages


def question_feeds(embedder: Embedder, question: str) -> dict[str, np.ndarray]:
    (row,) = embedder.tokenize([question])
    if not question.strip():
        raise sr.InputError("A question is blank.")
    if len(row) > WINDOW:
        raise sr.InputError(
            f"A question has {len(row)} tokens, and may have {WINDOW}. Shorten: {question[:40]}..."
        )
    return feeds_of(row)


async def main(arguments: argparse.Namespace) -> None:
    questions, profiler = arguments.questions or QUESTIONS, Profiler()
    embedder = await Embedder.load(arguments.model)
    wanted, asked = ["passage", "score"], [question_feeds(embedder, each) for each in questions]
    passages = read_passages(embedder, arguments.file or DOCUMENTS)
    # A database without a name is a temporary file. Threads share the connection, which SQLite
    # serialises, and so cannot share its statements.
    connection = sqlite3.connect("", check_same_thread=False, cached_statements=0)
    with contextlib.closing(connection) as database:
        model = pipeline(embedder, await index(embedder, passages, database), database)
        await model.run_async(asked[0], wanted)  # so that the timeline shows no compiling
        watchers = [Progress("answering", runs=len(asked)), profiler]
        answers = await asyncio.gather(
            *(model.run_async(feeds, wanted, delegate=watchers) for feeds in asked)
        )
    for question, answer in zip(questions, answers, strict=True):
        passage = console.printable(passages[answer["passage"]]).replace("\n", "\n" + 8 * " ")
        print(f"\n{console.one_line(question)}\n{answer['score']:6.3f}  {passage}")
    print(f"\n{profiler.table(top=8)}")
    profiler.plot().savefig(arguments.timeline)
    print(f"\nThe timeline is in {console.one_line(str(arguments.timeline))}.")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("questions", nargs="*", type=console.text, help="what to ask (default: about this library)")
    add("-f", "--file", type=Path, action="append", help="UTF-8 text or Markdown to search")
    add("--timeline", type=console.picture, default="timeline.png", help="(default: timeline.png)")
    add("--model", type=Path, metavar="FOLDER", help=f"a copy of {REPO}, in place of the hub")
    return parser


if __name__ == "__main__":
    console.run(main(parser().parse_intermixed_args()))
