"""One conversation with a decoder."""

from __future__ import annotations

import contextlib
import math
import operator
import threading
import traceback
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from serrano_py.core.delegation import Delegates
from serrano_py.core.errors import InputError
from serrano_py.core.tensor import as_array
from serrano_py.generation.decoders import Decoder, Past
from serrano_py.generation.sampling import Sampler, require
from serrano_py.models.model import Model
from serrano_py.models.state import StateTurn
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.awaiting import run_awaiting
from serrano_py.runs.blocking import run_blocking


@dataclass(eq=False)
class _Stream:
    sampler: Sampler
    stop: frozenset[int]
    delegate: Delegates
    tokens_left: int
    #: Whether the model is taken to accept several tokens after a past.
    in_chunks: bool
    #: Where the tokens of its step end.
    end: int = 0
    has_begun: bool = False
    is_computing: bool = False


class Generator:
    """Streams the tokens that follow a prompt, and remembers the past that they have in common.

    It is cheap, so make one for each conversation. Those of one model share their steps.
    """

    def __init__(self, model: Model) -> None:
        self._decoder = Decoder(model)
        self._tokens: list[int] = []
        #: The past of a start of the tokens, and the parameters that it was computed with.
        self._past, self._parameters = self._decoder.empty, weakref.ref(model._parameters)
        self._stream: _Stream | None = None
        self._lock = threading.Lock()

    @property
    def tokens(self) -> list[int]:
        """The last prompt, and the tokens given out since."""
        return list(self._tokens)

    def copy(self) -> Generator:
        """Another with the same past, which the two share until both have gone on."""
        twin = Generator.__new__(Generator)
        with self._lock:
            vars(twin).update(vars(self), _tokens=self.tokens, _stream=None, _lock=threading.Lock())
        return twin

    __copy__ = copy

    def stream(
        self,
        prompt: Iterable[int],
        max_tokens: int = 256,
        *,
        stop: Iterable[int] = (),
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        delegate: Delegates = None,
    ) -> Iterator[int]:
        """The tokens that follow `prompt`, which is the whole conversation, up to one in `stop`."""
        sampler = Sampler(temperature, top_k, top_p, repetition_penalty, seed)
        return self._iterate(self._begin(prompt, max_tokens, stop, sampler, delegate))

    def stream_async(
        self,
        prompt: Iterable[int],
        max_tokens: int = 256,
        *,
        stop: Iterable[int] = (),
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        delegate: Delegates = None,
    ) -> AsyncIterator[int]:
        """Like `stream`. Nothing runs between tokens, so leaving the loop stops the work."""
        sampler = Sampler(temperature, top_k, top_p, repetition_penalty, seed)
        return self._iterate_async(self._begin(prompt, max_tokens, stop, sampler, delegate))

    def _begin(
        self, prompt: Any, max_tokens: int, stop: Any, sampler: Sampler, delegate: Delegates
    ) -> _Stream:
        require("max_tokens", max_tokens, Integral, 0, math.inf)
        ends = frozenset(_ids(stop, "stop"))
        stream = _Stream(sampler, ends, delegate, max_tokens, self._decoder.takes_chunks)
        if not (tokens := _ids(prompt, "prompt")):
            raise InputError("The prompt is empty, and it needs at least one token.")
        self._decoder.check(tokens)
        with self._lock:
            if self._stream is not None and self._stream.is_computing:
                raise InputError(
                    "This generator is computing a token for another stream: make one generator"
                    " for each conversation."
                )
            # The last token is computed even if it is known, for its logits.
            most = min(self._past.length, len(tokens) - 1)
            shared = next((i for i in range(most) if tokens[i] != self._tokens[i]), most)
            self._past = self._decoder.rewound(self._past, shared)
            self._tokens, self._stream = tokens, stream
        return stream

    # A step's state is local to `_step`, so a stream that is left half read keeps no past alive.

    def _iterate(self, stream: _Stream) -> Iterator[int]:
        try:
            while self._claim(stream):
                yield from self._step(stream)
        finally:
            stream.is_computing = False

    async def _iterate_async(self, stream: _Stream) -> AsyncIterator[int]:
        try:
            while self._claim(stream):
                for token in await self._step_async(stream):
                    yield token
        except BaseException as error:
            # A cancelled task keeps its traceback, whose frames must not keep the past alive.
            if not isinstance(error, Exception):
                traceback.clear_frames(error.__traceback__)
            raise
        finally:
            stream.is_computing = False
            del self

    def _step(self, stream: _Stream) -> list[int]:
        state, run = self._past.state.copy(), self._new_run(stream)
        with StateTurn(state, self._decoder.model, run, blocks=True) as turn:
            length, token = run_blocking(run, self._compute, stream, turn)
        return self._accept(stream, Past(state, length), token)

    async def _step_async(self, stream: _Stream) -> list[int]:
        state, run = self._past.state.copy(), self._new_run(stream)
        with StateTurn(state, self._decoder.model, run, blocks=False) as turn:
            length, token = await run_awaiting(run, self._compute, stream, turn)
        return self._accept(stream, Past(state, length), token)

    def _claim(self, stream: _Stream) -> bool:
        """Whether `stream` has another step to take. If so, no other can begin meanwhile."""
        with self._lock:
            stream.is_computing = self._stream is stream and stream.tokens_left > 0
            if not stream.is_computing:
                return False
            decoder, parameters = self._decoder, self._decoder.model._parameters
            if not stream.has_begun and self._parameters() is not parameters:
                self._past, self._parameters = decoder.empty, weakref.ref(parameters)
            self._past, stream.end = decoder.next_run(
                self._past, len(self._tokens), stream.in_chunks
            )
            return True

    def _new_run(self, stream: _Stream) -> ActiveRun:
        run = self._decoder.model._new_run(stream.delegate)
        run.is_sequel = stream.has_begun
        return run

    async def _compute(
        self, run: ActiveRun, stream: _Stream, turn: StateTurn
    ) -> tuple[int, int | None]:
        """The new length of the past; and the next token, or None if the prompt has more."""
        start, end = self._past.length, stream.end
        feeds = self._decoder.feeds(self._tokens[start:end], start)
        try:
            outputs, _ = await self._decoder.model._compute(
                run, feeds, ["logits"], None, None, False, turn, last_position=True
            )
        except InputError as error:
            # Some exports have no plan for several tokens after a past, and do not declare it.
            if run.view.start is None and 0 < start < end - 1:
                stream.in_chunks = False
                return start, None
            error.add_note(f"The model was given the tokens at positions {start} to {end - 1}.")
            raise
        if end < len(self._tokens):
            return end, None
        await run.leave_loop()
        return end, stream.sampler.choose(as_array(outputs["logits"]).reshape(-1), self._tokens)

    def _accept(self, stream: _Stream, past: Past, token: int | None) -> list[int]:
        """Take note of a step that has succeeded. Returns its token, if it has one to give out."""
        with self._lock:
            self._past, stream.has_begun = past, True
            if token is None:
                return []
            stream.is_computing = False
            if token in stream.stop:
                stream.tokens_left = 0
                return []
            stream.tokens_left -= 1
            self._tokens.append(token)
            return [token]


def _ids(tokens: Any, name: str) -> list[int]:
    with contextlib.suppress(TypeError):
        ids = list(map(operator.index, tokens))
        if not isinstance(tokens, str | bytes) and all(0 <= token < 2**63 for token in ids):
            return ids
    raise InputError(f"{name} must be a flat list of token ids, which are integers from 0.")
