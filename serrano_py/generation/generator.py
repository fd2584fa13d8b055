"""One conversation with a decoder."""

from __future__ import annotations

import contextlib
import math
import operator
import threading
import traceback
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from serrano_py.core.delegation import Delegates
from serrano_py.core.errors import InputError
from serrano_py.core.forking import restart_after_fork
from serrano_py.core.tensor import as_array
from serrano_py.generation.decoders import Decoder, Past
from serrano_py.generation.reuse import UnprovedError
from serrano_py.generation.sampling import Sampler, require
from serrano_py.models.calls import Call
from serrano_py.models.model import Model, new_run, parameters_of
from serrano_py.models.state import StateHold
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.awaiting import run_awaiting
from serrano_py.runs.blocking import run_blocking
from serrano_py.runs.builds import build


@dataclass(eq=False)
class _Stream:
    sampler: Sampler
    stop: frozenset[int]
    delegate: Delegates
    tokens_left: int
    #: Where the runs that are left before its next token end.
    ends: list[int] = field(default_factory=list)
    has_begun: bool = False
    is_computing: bool = False


class _Ownership:
    """The stream that may extend a generator's past, and the lock under which both change."""

    def __init__(self) -> None:
        self.stream: _Stream | None = None
        self.lock = threading.Lock()
        restart_after_fork(self)

    def _restart(self) -> None:
        """A step that was under way at a fork never ends in the child, which must not wait for it.

        The past needs no repair, even if the lock was held: after each single assignment it is
        still the past of a start of the tokens.
        """
        self.lock = threading.Lock()
        if self.stream is not None:
            self.stream.is_computing = False


class Generator:
    """Streams the tokens that follow a prompt, and remembers the past that they have in common.

    It is cheap, so make one for each conversation. Those of one model share their steps.
    """

    def __init__(self, model: Model) -> None:
        self._decoder = Decoder(model)
        self._tokens: list[int] = []
        #: The past of a start of the tokens, and the parameters that it was computed with.
        self._past, self._parameters = self._decoder.empty, weakref.ref(parameters_of(model))
        self._reused = 0
        self._turn = _Ownership()

    @property
    def tokens(self) -> list[int]:
        """The last prompt, and the tokens given out since."""
        return list(self._tokens)

    @property
    def reused(self) -> int:
        """How many tokens of the last prompt its stream has not had to compute again."""
        return self._reused

    def copy(self) -> Generator:
        """Another with the same past, which the two share until both have gone on."""
        twin = Generator.__new__(Generator)
        with self._turn.lock:
            vars(twin).update(vars(self), _tokens=self.tokens, _turn=_Ownership())
        return twin

    __copy__ = copy

    def cached(self, prompt: Iterable[int]) -> int:
        """How many tokens of `prompt` a stream that began now would take from the past.

        The first calls for a model study its graph, so keep them off an event loop.
        """
        tokens = self._checked(prompt)
        with self._turn.lock:
            past, shared = self._past, self._shared_with(tokens)
            if not (self._is_current() and self._decoder.can_cut(past, shared)):
                return 0
        past = past._replace(length=shared)
        return self._decoder.schedule(past, len(tokens), is_prompt=True, may_trace=True)[0].length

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
        tokens = self._checked(prompt)
        with self._turn.lock:
            if self._turn.stream is not None and self._turn.stream.is_computing:
                raise InputError(
                    "This generator is computing a token for another stream: make one generator"
                    " for each conversation."
                )
            self._past = self._decoder.rewound(self._past, self._shared_with(tokens))
            self._tokens, self._turn.stream, self._reused = tokens, stream, self._past.length
        return stream

    def _checked(self, prompt: Any) -> list[int]:
        if not (tokens := _ids(prompt, "prompt")):
            raise InputError("The prompt is empty, and it needs at least one token.")
        self._decoder.check(tokens)
        return tokens

    def _shared_with(self, prompt: list[int]) -> int:
        # The last token is computed even if it is known, for its logits.
        most = min(self._past.length, len(prompt) - 1)
        return next((i for i in range(most) if prompt[i] != self._tokens[i]), most)

    def _is_current(self) -> bool:
        return self._parameters() is parameters_of(self._decoder.model)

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
        return self._accept(stream, *run_blocking(self._new_run(stream), self._compute, stream))

    async def _step_async(self, stream: _Stream) -> list[int]:
        past, token = await run_awaiting(self._new_run(stream), self._compute, stream)
        return self._accept(stream, past, token)

    def _claim(self, stream: _Stream) -> bool:
        """Whether `stream` has another step to take. If so, no other can begin meanwhile."""
        with self._turn.lock:
            stream.is_computing = self._turn.stream is stream and stream.tokens_left > 0
            if not stream.is_computing:
                return False
            if not self._is_current():
                self._past = self._decoder.empty
                self._parameters = weakref.ref(parameters_of(self._decoder.model))
                if stream.has_begun:
                    # One run reads one set of parameters, so no rate of updates can starve it.
                    stream.ends = [len(self._tokens)]
            return True

    def _new_run(self, stream: _Stream) -> ActiveRun:
        run = new_run(self._decoder.model, stream.delegate)
        run.is_continuation = stream.has_begun
        return run

    async def _compute(self, run: ActiveRun, stream: _Stream) -> tuple[Past, int | None]:
        """The next past; and the next token, or None if that takes another run."""
        decoder, total = self._decoder, len(self._tokens)
        while not stream.ends:
            try:
                self._schedule(stream, False)
            except UnprovedError:
                await build(run, (decoder.model, Decoder), self._schedule, stream, True)
        state, start, end = self._past.state.copy(), self._past.length, stream.ends.pop(0)
        feeds = decoder.feeds(self._tokens[start:end], start)
        self._reused = min(self._reused, start)
        try:
            with StateHold(state, decoder.model, run, blocks=False) as turn:
                outputs = await turn.compute(run, Call(feeds, ["logits"], last_position=True))
        except InputError as error:
            error.add_note(f"The model was given the tokens at positions {start} to {end - 1}.")
            raise
        if start and not self._is_current():  # the run may have read newer weights than its past
            return self._past, None
        if end < total:
            return Past(state, end, end), None
        await run.leave_loop()
        logits = as_array(outputs["logits"]).reshape(-1)
        return Past(state, end, end), stream.sampler.choose(logits, self._tokens)

    def _schedule(self, stream: _Stream, may_trace: bool) -> None:
        self._past, stream.ends = self._decoder.schedule(
            self._past, len(self._tokens), is_prompt=not stream.has_begun, may_trace=may_trace
        )

    def _accept(self, stream: _Stream, past: Past, token: int | None) -> list[int]:
        """Take note of a step that has succeeded. Returns its token, if it has one to give out."""
        with self._turn.lock:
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
