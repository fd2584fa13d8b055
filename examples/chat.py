"""Talk to SmolLM2, or to a chat model of your own. Ctrl-C stops a reply, and Ctrl-D leaves."""

import argparse
import asyncio
import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import assistants
import console
from templates import Message
from writing import TooLongError

import serrano_py as sr
from serrano_py.generation import Generator


class Chat:
    """One conversation. Its generator keeps the KV cache, so a turn computes only what is new."""

    def __init__(
        self, assistant: assistants.Assistant, system: str | None, count: int, **sampling: Any
    ) -> None:
        self.assistant, self.writer = assistant, assistant.writer
        self.count, self.sampling = min(count, self.writer.window // 2), sampling
        self.system = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []
        self.generator = Generator(self.writer.model)

    def hear(self, text: str) -> list[int]:
        """The prompt for a reply to `text`. The oldest turns are forgotten if it needs the room."""
        turns, room = [*self.turns, {"role": "user", "content": text}], self.count
        while True:
            wanted = room if len(turns) > 1 else self.count
            try:
                ids = self.assistant.tokenize(self.system + turns, wanted)
            except TooLongError:
                if len(turns) == 1:
                    raise
                # All that is left must be computed again, so make room for many turns at once.
                turns, room = turns[2:], self.writer.window // 2
            else:
                if len(turns) <= len(self.turns):
                    print("note: the oldest turns no longer fit, and are dropped", file=sys.stderr)
                self.turns = [*turns, {"role": "assistant", "content": ""}]
                return ids

    async def reply(self, ids: list[int]) -> None:
        """Print the reply. If it is stopped, what has been said stays in the conversation."""
        async for piece in self.writer.complete(
            ids, self.count, (), self.generator, **self.sampling
        ):
            self.turns[-1]["content"] += piece
            print(console.printable(piece), end="", flush=True)


def lines() -> Iterator[str]:
    sys.stdin.reconfigure(errors="replace")
    with contextlib.suppress(EOFError):
        while True:
            if line := input("\n> " if sys.stdin.isatty() else "").strip():
                yield line


def main(arguments: argparse.Namespace) -> None:
    assistant = assistants.Assistant.load(arguments.model)
    settings = ("temperature", "top_p", "repetition_penalty", "seed")
    sampling = {name: getattr(arguments, name) for name in settings}
    chat = Chat(assistant, arguments.system, arguments.tokens, **sampling)
    chat.generator.stream([0], **sampling)  # computes nothing, and refuses a bad setting
    asyncio.run(assistant.writer.warm_up())
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` its editing keys and its history
        print(f"{console.one_line(assistant.name)}. Ctrl-C stops a reply, and Ctrl-D leaves.")
    for line in lines():
        try:
            asyncio.run(chat.reply(chat.hear(line)))
        except sr.InputError as error:
            print(f"error: {console.one_line(str(error))}", end="", file=sys.stderr)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        print(flush=True)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--system", type=console.text, help="instructions, in place of the model's own")
    add("-n", "--tokens", type=console.positive, default=512, help="in a reply (default: 512)")
    add("-t", "--temperature", type=float, default=0.2, help="0 is greedy (default: 0.2)")
    add("--top-p", type=float, default=0.9, help="sample within this share (default: 0.9)")
    add("--repetition-penalty", type=float, default=1.0, help="try 1.1 if replies go in circles")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--model", type=Path, metavar="FOLDER", help=assistants.HELP)
    return parser


if __name__ == "__main__":
    with console.tidy_exit():
        main(parser().parse_args())
