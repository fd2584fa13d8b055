"""One conversation with a decoder: prefill, then one decode step for each token.

A generator keeps the KV cache of its last conversation. A new prompt reuses the prefix that the two
have in common, as far as that is provably safe. Each step is an ordinary run of the model, so the
steps of different generators are batched like any other runs, which is continuous batching.
"""

from __future__ import annotations

import contextlib
import math
import operator
import threading
import traceback
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from serrano_py.core.delegation import Delegates
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.forking import restart_after_fork
from serrano_py.core.tensor import as_array
from serrano_py.generation.decoders import KVCache, decoder_of
from serrano_py.generation.reuse import UnprovedError
from serrano_py.generation.sampling import Sampler, require
from serrano_py.models.model import Model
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
    #: The end position of each run that is still needed before the next token.
    ends: list[int] = field(default_factory=list)
    has_begun: bool = False
    is_computing: bool = False


class _Ownership:
    """The stream that may extend a generator's KV cache, and the lock that guards both."""

    def __init__(self) -> None:
        self.stream: _Stream | None = None
        self.lock = threading.Lock()
        restart_after_fork(self)

    def _restart(self) -> None:
        """A step that was under way at a fork never ends in the child, which must not wait for it.

        The KV cache needs no repair, even if the lock was held: after each single assignment it is
        still that of a prefix of the tokens.
        """
        self.lock = threading.Lock()
        if self.stream is not None:
            self.stream.is_computing = False


class Generator:
    """Streams the tokens that follow a prompt, and keeps their KV cache for the next prompt.

    It is cheap, so make one for each conversation. The steps of one model's generators are batched.
    `context` has the inputs that stay the same throughout, such as an encoder's hidden states.
    """

    def __init__(self, model: Model, *, context: Mapping[str, Any] | None = None) -> None:
        self._decoder = decoder_of(model)
        self._context = self._decoder.checked_context(context)
        self._tokens: list[int] = []
        #: The KV cache of a prefix of the tokens, and the parameters that it was computed with.
        self._kv_cache = self._decoder.empty
        self._parameters = weakref.ref(self._decoder.runner.parameters)
        self._reused = 0
        self._owner = _Ownership()

    @property
    def tokens(self) -> list[int]:
        """The last prompt, and the tokens given out since."""
        return list(self._tokens)

    @property
    def reused(self) -> int:
        """How many tokens of the last prompt its stream has not had to compute again."""
        return self._reused

    def copy(self) -> Generator:
        """Another generator with the same KV cache, whose memory they share until both go on."""
        clone = Generator.__new__(Generator)
        with self._owner.lock:
            vars(clone).update(vars(self), _tokens=self.tokens, _owner=_Ownership())
        return clone

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> Generator:
        return self.copy()

    def cached(self, prompt: Iterable[int]) -> int:
        """How many tokens of `prompt` a stream that began now would take from the KV cache.

        The first calls for a model study its graph, so keep them off an event loop.
        """
        tokens = self._checked(prompt)
        with self._owner.lock:
            kv_cache, shared = self._kv_cache, self._shared_with(tokens)
            if not (self._is_current() and self._decoder.can_truncate(kv_cache, shared)):
                return 0
        kv_cache = kv_cache._replace(length=shared)
        start, _ = self._decoder.schedule(
            kv_cache, self._context, len(tokens), is_prompt=True, may_trace=True
        )
        return start.length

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
        with self._owner.lock:
            if self._owner.stream is not None and self._owner.stream.is_computing:
                raise InputError(
                    "This generator is computing a token for another stream: make one generator"
                    " for each conversation."
                )
            self._kv_cache = self._decoder.truncated(self._kv_cache, self._shared_with(tokens))
            self._tokens, self._owner.stream, self._reused = tokens, stream, self._kv_cache.length
        return stream

    def _checked(self, prompt: Any) -> list[int]:
        if not (tokens := _ids(prompt, "prompt")):
            raise InputError("The prompt is empty, and it needs at least one token.")
        self._decoder.check(tokens)
        return tokens

    def _shared_with(self, prompt: list[int]) -> int:
        # The last token is computed even if it is known, for its logits.
        most = min(self._kv_cache.length, len(prompt) - 1)
        return next((i for i in range(most) if prompt[i] != self._tokens[i]), most)

    def _is_current(self) -> bool:
        return self._parameters() is self._decoder.runner.parameters

    # A step's results are local to `_step`, so a stream that is left half read keeps no cache.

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
            # A cancelled task keeps its traceback, whose frames must not keep the cache alive.
            if not isinstance(error, Exception):
                traceback.clear_frames(error.__traceback__)
            raise
        finally:
            stream.is_computing = False
            del self

    def _step(self, stream: _Stream) -> list[int]:
        return self._accept(stream, *run_blocking(self._new_run(stream), self._compute, stream))

    async def _step_async(self, stream: _Stream) -> list[int]:
        kv_cache, token = await run_awaiting(self._new_run(stream), self._compute, stream)
        return self._accept(stream, kv_cache, token)

    def _claim(self, stream: _Stream) -> bool:
        """Whether `stream` has another step to take. If so, no other can begin meanwhile."""
        with self._owner.lock:
            stream.is_computing = self._owner.stream is stream and stream.tokens_left > 0
            if not stream.is_computing:
                return False
            if not self._is_current():
                self._kv_cache = self._decoder.empty
                self._parameters = weakref.ref(self._decoder.runner.parameters)
                if stream.has_begun:
                    # The weights have changed, so recompute the whole text in one run. That run
                    # pins one set of parameters, so frequent updates cannot starve the stream.
                    stream.ends = [len(self._tokens)]
            return True

    def _new_run(self, stream: _Stream) -> ActiveRun:
        run = self._decoder.runner.new_run(stream.delegate)
        run.is_continuation = stream.has_begun
        return run

    async def _compute(self, run: ActiveRun, stream: _Stream) -> tuple[KVCache, int | None]:
        """Make one run. Returns the new KV cache, and the token, or None if prefill goes on."""
        decoder, total = self._decoder, len(self._tokens)
        while not stream.ends:
            try:
                self._schedule(stream, False)
            except UnprovedError:
                await build(run, decoder, self._schedule, stream, True)
        start, end = self._kv_cache.length, stream.ends.pop(0)
        self._reused = min(self._reused, start)
        try:
            tokens = self._tokens[start:end]
            kv_cache, logits = await decoder.extend(run, self._kv_cache, tokens, self._context)
        except InputError as error:
            error.add_note(f"The model was given the tokens at positions {start} to {end - 1}.")
            raise
        if start and not self._is_current():  # the run may have read newer weights than the cache
            return self._kv_cache, None
        if end < total:
            return kv_cache, None
        await run.leave_loop()
        token = stream.sampler.choose(_row(logits), self._tokens)
        return kv_cache, token

    def _schedule(self, stream: _Stream, may_trace: bool) -> None:
        self._kv_cache, stream.ends = self._decoder.schedule(
            self._kv_cache,
            self._context,
            len(self._tokens),
            is_prompt=not stream.has_begun,
            may_trace=may_trace,
        )

    def _accept(self, stream: _Stream, kv_cache: KVCache, token: int | None) -> list[int]:
        """Take note of a step that has succeeded. Returns its token, if it has one to give out."""
        with self._owner.lock:
            self._kv_cache, stream.has_begun = kv_cache, True
            if token is None:
                return []
            stream.is_computing = False
            if token in stream.stop:
                stream.tokens_left = 0
                return []
            stream.tokens_left -= 1
            self._tokens.append(token)
            return [token]


def _row(logits: Any) -> Array:
    array = as_array(logits)
    if math.prod(array.shape[:-1]) != 1:
        raise InputError(
            f"The logits for one token have the shape {array.shape}, which is not one row."
            " A context must be that of a batch of one."
        )
    return array.reshape(-1)


def _ids(tokens: Any, name: str) -> list[int]:
    with contextlib.suppress(TypeError):
        ids = list(map(operator.index, tokens))
        if not isinstance(tokens, str | bytes) and all(0 <= token < 2**63 for token in ids):
            return ids
    raise InputError(f"{name} must be a flat list of token ids, which are integers from 0.")
