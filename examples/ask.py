"""Find the passages that answer many questions at once, with a database in the middle of the graph.

One model embeds a question with MiniLM, picks the nearest shelves of an index, awaits their rows
from SQLite, and scores those. While one question waits for its rows, the others' kernels run.
"""

import argparse
import asyncio
import contextlib
import sqlite3
from pathlib import Path

import console
import numpy as np
from minilm import REPO, WINDOW, Embedder, feeds_of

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
PROBED_SHELVES = 3


class Lookup(sr.Operator):
    """The ids and the vectors of the passages on some shelves."""

    def __init__(self, database: sqlite3.Connection, width: int) -> None:
        super().__init__(operator_label="lookup")
        self.database, self.width = database, width

    def infer(self, shelves: sr.TensorSpec) -> list[sr.TensorSpec]:
        return [sr.TensorSpec([None], "int64"), sr.TensorSpec([None, self.width], "float32")]

    async def forward(self, shelves: np.ndarray) -> list[np.ndarray]:
        query = f"SELECT id, vector FROM passages WHERE shelf IN ({','.join('?' * len(shelves))})"
        rows = await asyncio.to_thread(
            lambda: self.database.execute(query, shelves.tolist()).fetchall()
        )
        ids, vectors = zip(*rows, strict=True)
        return [np.array(ids), np.frombuffer(b"".join(vectors), "f").reshape(-1, self.width)]


def pipeline(embedder: Embedder, centres: np.ndarray, database: sqlite3.Connection) -> sr.Model:
    """MiniLM's own graph, extended to the best passage and its score."""
    graph = embedder.model.graph
    total = graph["last_hidden_state"][0].sum(axis=0)
    question = total / np.linalg.norm(total)
    shelves = np.argsort(-(centres @ question))[:PROBED_SHELVES]
    ids, vectors = Lookup(database, centres.shape[1])(shelves)
    scores = vectors @ question
    graph.output("passage", ids[scores.argmax()])
    graph.output("score", scores.max())
    return sr.Model(graph)


def shelve(vectors: np.ndarray, database: sqlite3.Connection) -> np.ndarray:
    """Store each vector on the shelf of the nearest of a few centres, which k-means finds."""
    centres = vectors[:: round(len(vectors) ** 0.5)]
    for _ in range(8):
        _, shelves = np.unique((vectors @ centres.T).argmax(axis=1), return_inverse=True)
        centres = np.stack([vectors[shelves == n].mean(axis=0) for n in range(shelves.max() + 1)])
    rows = zip(range(len(vectors)), shelves.tolist(), map(np.ndarray.tobytes, vectors), strict=True)
    database.execute("CREATE TABLE passages (id INTEGER PRIMARY KEY, shelf INTEGER, vector BLOB)")
    database.executemany("INSERT INTO passages VALUES (?, ?, ?)", rows)
    database.execute("CREATE INDEX by_shelf ON passages (shelf)")
    return centres


def passages_of(files: list[Path]) -> list[str]:
    paragraphs = (each for file in files for each in console.read_text(file).split("\n\n"))
    passages = [each for each in paragraphs if each.strip()]
    if not passages:
        raise sr.InputError("There are no passages to search: every file is blank.")
    return passages


async def main(arguments: argparse.Namespace) -> None:
    questions, passages = arguments.questions or QUESTIONS, passages_of(arguments.file or DOCUMENTS)
    embedder, profiler = await Embedder.load(arguments.model), Profiler()

    def tokens(texts: list[str]) -> list[list[int]]:
        """A text that is too long is cut, and keeps the token that closes it."""
        return [[*row[:-1][: WINDOW - 1], row[-1]] for row in embedder.tokenize(texts)]

    vectors = await embedder.embed(tokens(passages), Progress("indexing", runs=len(passages)))
    # Threads share the connection, which SQLite serialises, and so cannot share its statements.
    connection = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=0)
    with contextlib.closing(connection) as database:
        model = pipeline(embedder, shelve(vectors, database), database)
        wanted, asked = ["passage", "score"], [*map(feeds_of, tokens(questions))]
        await model.run_async(asked[0], wanted)  # so that the timeline shows no compiling
        watchers = [Progress("answering", runs=len(asked)), profiler]
        answers = await asyncio.gather(
            *(model.run_async(feeds, wanted, delegate=watchers) for feeds in asked)
        )
    for question, answer in zip(questions, answers, strict=True):
        passage = console.one_line(passages[answer["passage"]])
        print(f"\n{console.one_line(question)}\n{answer['score']:6.3f}  {passage[:180]}")
    print(f"\n{profiler.table(top=8)}")
    profiler.plot().savefig(arguments.timeline)
    print(f"\nThe timeline is in {console.one_line(str(arguments.timeline))}.")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("questions", nargs="*", type=console.text, help="what to ask (default: about this library)")
    add("-f", "--file", type=Path, action="append", help="UTF-8 text, searched by the paragraph")
    add("--timeline", type=picture, default=Path("timeline.png"), help="(default: timeline.png)")
    add("--model", type=Path, metavar="FOLDER", help=f"a copy of {REPO}, in place of the hub")
    return parser


def picture(argument: str) -> Path:
    if Path(argument).suffix not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError("a timeline is a .png, an .svg or a .pdf file")
    return Path(argument)


if __name__ == "__main__":
    console.run(main(parser().parse_intermixed_args()))
