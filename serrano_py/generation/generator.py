"""One conversation with a decoder."""

from __future__ import annotations

import contextlib
import copy
import math
import threading
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from serrano_py.core.delegation import Delegates
from serrano_py.core.errors import InputError
from serrano_py.core.tensor import as_array
from serrano_py.generation.decoders import Decoder
from serrano_py.generation.sampling import Sampler, require
from serrano_py.models.model import Model
from serrano_py.models.state import StateTurn
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.awaiting import run_awaiting
from serrano_py.runs.blocking import run_blocking

#: The most tokens of a prompt in one run. Other streams get a step between any two.
_CHUNK = 128


@dataclass(eq=False)
class _Stream:
    sampler: Sampler
    stop: frozenset[int]
    delegate: Delegates
    tokens_left: int
    has_begun: bool = False


class Generator:
    """Streams the tokens that follow a prompt, and remembers the past that they have in common.

    It is cheap, so make one for each conversation. Those of one model share their steps.
    """

    def __init__(self, model: Model) -> None:
        self._decoder = Decoder(model)
        self._state = self._decoder.empty_state()
        self._tokens: list[int] = []
        #: How many of the tokens the state holds, and the parameters that it has them from.
        self._past, self._parameters = 0, weakref.ref(model._parameters)
        self._stream: _Stream | None = None
        self._is_computing = False
        self._lock = threading.Lock()

    @property
    def tokens(self) -> list[int]:
        """The last prompt, and the tokens given out since."""
        return list(self._tokens)

    def copy(self) -> Generator:
        """Another with the same past, which the two share until both have gone on."""
        with self._lock:  # a step may have left more in the state, which the next stream cuts off
            twin = copy.copy(self)
            twin._state, twin._tokens = self._state.copy(), self.tokens
        twin._stream, twin._is_computing, twin._lock = None, False, threading.Lock()
        return twin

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
        stream = _Stream(sampler, frozenset(_ids(stop, "stop")), delegate, max_tokens)
        if not (tokens := _ids(prompt, "prompt")):
            raise InputError("The prompt is empty, and it needs at least one token.")
        self._decoder.check(tokens)
        with self._lock:
            if self._is_computing:
                raise InputError(
                    "This generator is computing a token for another stream: make one generator"
                    " for each conversation."
                )
            parameters = self._decoder.model._parameters
            # The last token is computed even if it is known, for its logits.
            most = min(self._past, len(tokens) - 1) if self._parameters() is parameters else 0
            self._past = next((i for i in range(most) if tokens[i] != self._tokens[i]), most)
            self._state._shorten(self._decoder.axes, self._past)
            self._tokens, self._stream, self._parameters = tokens, stream, weakref.ref(parameters)
        return stream

    def _iterate(self, stream: _Stream) -> Iterator[int]:
        while self._claim(stream):
            with self._step(stream, blocks=True) as (run, turn):
                token = run_blocking(run, self._compute, stream, turn)
            if self._accept(stream, token):
                assert token is not None
                yield token

    async def _iterate_async(self, stream: _Stream) -> AsyncIterator[int]:
        while self._claim(stream):
            with self._step(stream, blocks=False) as (run, turn):
                token = await run_awaiting(run, self._compute, stream, turn)
            if self._accept(stream, token):
                assert token is not None
                yield token

    def _claim(self, stream: _Stream) -> bool:
        """Whether `stream` has another step to take. If so, no other can begin meanwhile."""
        with self._lock:
            goes_on = self._stream is stream and stream.tokens_left > 0
            self._is_computing |= goes_on
            return goes_on

    @contextlib.contextmanager
    def _step(self, stream: _Stream, *, blocks: bool) -> Iterator[tuple[ActiveRun, StateTurn]]:
        model = self._decoder.model
        try:
            run = model._new_run(stream.delegate)
            run.is_sequel = stream.has_begun
            with StateTurn(self._state, model, run, blocks=blocks) as turn:
                yield run, turn
        except BaseException:
            self._is_computing = False
            raise

    async def _compute(self, run: ActiveRun, stream: _Stream, turn: StateTurn) -> int | None:
        """The next token; None if the prompt has more chunks."""
        chunk = self._tokens[self._past : self._past + _CHUNK]
        feeds = self._decoder.feeds(chunk, self._past)
        outputs, _ = await self._decoder.model._compute(
            run, feeds, ["logits"], None, None, False, turn, last_position=True
        )
        if self._past + len(chunk) < len(self._tokens):
            return None
        await run.leave_loop()
        return stream.sampler.choose(as_array(outputs["logits"]).reshape(-1), self._tokens)

    def _accept(self, stream: _Stream, token: int | None) -> bool:
        """Take note of a step that has succeeded. Returns whether `token` is to be given out."""
        with self._lock:
            self._past = min(self._past + _CHUNK, len(self._tokens))
            self._is_computing, stream.has_begun = False, True
            if token is None:
                return False
            if token in stream.stop:
                stream.tokens_left = 0
                return False
            stream.tokens_left -= 1
            self._tokens.append(token)
            return True


def _ids(tokens: Any, name: str) -> list[int]:
    listed: list[Any] = list(tokens) if isinstance(tokens, Iterable) else [None]
    if isinstance(tokens, str | bytes) or not all(
        isinstance(token, Integral) and 0 <= int(token) < 2**63 for token in listed
    ):
        raise InputError(f"{name} must be a flat list of token ids, which are integers from 0.")
    return list(map(int, listed))
