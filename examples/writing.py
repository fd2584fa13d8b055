"""Text in and text out, around the tokens of a `Generator`."""

from collections.abc import AsyncIterable, AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import serrano_py as sr
from serrano_py.generation import Generator


class TooLongError(sr.InputError):
    """A prompt leaves too little of the model's window."""


class Completion:
    """The text of `tokens`, piece by piece, up to the first of the `stop` strings.

    A character that takes several tokens comes when it is whole, and what may be the start of a
    stop string comes when it has turned out not to be.
    """

    def __init__(
        self, tokens: AsyncIterable[int], tokenizer: Tokenizer, limit: int, stop: Sequence[str] = ()
    ) -> None:
        self.tokens, self.tokenizer, self.limit, self.stop = tokens, tokenizer, limit, stop
        #: How many tokens have come, and whether it was their limit that ended the text.
        self.count, self.is_cut_short = 0, False

    async def __aiter__(self) -> AsyncIterator[str]:
        decoder, held = DecodeStream(skip_special_tokens=False), ""
        async for token in self.tokens:
            self.count += 1
            text = held + (decoder.step(self.tokenizer, token) or "")
            if stops := [text.index(each) for each in self.stop if each in text]:
                held = text[: min(stops)]
                break
            sure = next((i for i in range(len(text)) if self._may_stop(text[i:])), len(text))
            held = text[sure:]
            if sure:
                yield text[:sure]
        else:
            self.is_cut_short = self.count == self.limit
        if held:
            yield held

    def _may_stop(self, start: str) -> bool:
        return any(each.startswith(start) for each in self.stop)


@dataclass
class Writer:
    """A decoder and its tokenizer. Each text has a generator, so many can share one writer."""

    model: sr.Model
    tokenizer: Tokenizer
    #: The most tokens of a prompt and its completion together.
    window: int
    #: The tokens with which the model ends a text.
    ends: Collection[int]

    async def warm_up(self) -> None:
        """Compile what a first prompt, a token and a next turn need, so that no reply waits."""
        generator = Generator(self.model)
        for length in (4, 8):
            async for _ in generator.stream_async([min(self.ends)] * length, max_tokens=2):
                pass

    def tokenize(self, prompt: str, count: int) -> list[int]:
        """The tokens of a text that is to be continued, if they leave room for `count` more."""
        # Unlike encode, this releases the GIL.
        (encoding,) = self.tokenizer.encode_batch_fast([prompt], add_special_tokens=False)
        return self.fitted(encoding.ids, count)

    def fitted(self, ids: list[int], count: int) -> list[int]:
        """`ids`, if they leave room for `count` more. An empty prompt begins a text."""
        ids = ids or [min(self.ends)]
        if len(ids) + count > self.window:
            raise TooLongError(
                f"The prompt's {len(ids)} tokens and {count} new ones"
                f" are more than the model's window of {self.window}."
            )
        return ids

    def complete(
        self,
        ids: list[int],
        count: int | None = None,
        stop: Sequence[str] = (),
        generator: Generator | None = None,
        **sampling: Any,
    ) -> Completion:
        """Up to `count` tokens after `ids`, or a full window. A bad setting is refused at once."""
        count, generator = count or self.window - len(ids), generator or Generator(self.model)
        tokens = generator.stream_async(ids, count, stop=self.ends, **sampling)
        return Completion(tokens, self.tokenizer, count, stop)
