"""Proving that a run from a KV cache gives what one run over the whole text would.

Nothing in a graph promises that. Its keys may depend on the length of the run, as with Phi-3's long
rotary positions, and its mask may be right for only one token. So it is proved, by symbolic
execution and induction:

1. A *whole* run, with an empty cache, is executed on symbols. That gives each key as a term in its
   position and the tokens. The keys can serve a longer or a shorter text if they read no later
   token, and if whatever they say of the run's length has the same value for both.
2. A *continuation* is executed with those very terms as its cache. It is safe if its keys, and its
   logits for the last token, are again the terms of the whole run.

`summaries.py` executes both. The context is an uninterpreted function of its indices, and the same
in both runs. The encoder's keys and values are handed from the one to the other unchanged, so they
must depend neither on a token nor on the length of the whole run.

Layers repeat, so most are left out of both runs (`layers.py`). That is an induction too: one layer
is shown to hand on a hidden state of the form that it was given, in both kinds of run.

Each proof holds for all lengths that pass the guards of its trace, so a model needs only a few.
Terms that differ may still have one value, so a safe run can be refused. The proof takes for
granted that values are finite, that rounding does not matter, that -10,000 masks a score, and that
only a condition on positions could mask a whole row.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.sizes import Dim, of_atom
from serrano_py.core.text import printable
from serrano_py.generation import terms
from serrano_py.generation.elements import Elements
from serrano_py.generation.indices import (
    NEW,
    indices,
    is_nonnegative,
    variables_of,
)
from serrano_py.generation.layers import Abridgement
from serrano_py.generation.summaries import CacheTensor, Summarizer, Summary, part_of
from serrano_py.generation.terms import Term

_log = logging.getLogger("serrano_py")

#: How many proofs are kept, each for another range of lengths.
_MOST_VARIANTS = 16
_NEW = of_atom(NEW)


class UnprovedError(Exception):
    """The answer needs a trace, which would take too long for an event loop."""


class _Continuation(NamedTuple):
    run: Summary
    is_safe: bool


@dataclass
class _Whole:
    run: Summary
    #: The whole KV cache as one function of the run's length, or None if it cannot be reused.
    keys: Term | None
    #: The proved continuations, by the number of their new tokens, which is open or 1.
    continuations: dict[Dim, list[_Continuation]] = field(default_factory=lambda: defaultdict(list))


_Variant = TypeVar("_Variant", _Whole, _Continuation)

#: What has been proved of one model. There is no lock: a race only repeats some work.
Proofs = list[_Whole]


class Prover:
    """Proofs for the weights and context of `summarizer`. Without `may_trace`, no new ones."""

    def __init__(self, summarizer: Summarizer, proofs: Proofs, may_trace: bool) -> None:
        self._summarizer, self._wholes, self._may_trace = summarizer, proofs, may_trace
        self._by_length: dict[int, _Whole] = {}

    def have_same_keys(self, a: int, b: int) -> bool:
        """Whether whole runs over `a` and `b` tokens give the same cache for a common prefix."""
        first, second = self._whole(a).keys, self._whole(b).keys
        if first is None or second is None:
            return False
        if first is second and all(NEW not in x.variables for x in first.args):
            return True  # most decoders' keys say nothing of the run's length
        first, second = (terms.substituted(x, ((NEW, n),)) for x, n in [(first, a), (second, b)])
        return (first.detail, first.args) == (second.detail, second.args)

    def is_safe(self, start: int, end: int) -> bool:
        """Whether a run from a cache of `start` tokens to `end` equals a whole run to `end`."""
        reference, count = self._whole(end), end - start

        def is_safe_with(new: Dim) -> bool:
            known = reference.continuations[new]
            return self._found(
                known,
                start,
                count,
                lambda: self._prove_continuation(reference.run, new, start, count),
            ).is_safe

        # A graph that was exported with one token may have no mask, and be safe only with one.
        return reference.keys is not None and (
            is_safe_with(_NEW) or (count == 1 and is_safe_with(1))
        )

    def shares_scales(self, length: int) -> bool:
        """Whether a token's rounding depends on the other tokens of its run."""
        return self._whole(length).run.shares_scales

    def _whole(self, length: int) -> _Whole:
        if length not in self._by_length:
            found = self._found(self._wholes, 0, length, lambda: self._prove_whole(length))
            self._by_length[length] = found
        return self._by_length[length]

    def _found(
        self, known: list[_Variant], past: int, new: int, prove: Callable[[], _Variant]
    ) -> _Variant:
        for variant in known[:]:
            if variant.run.accepts(past, new, self._summarizer.context, self._summarizer.weights):
                return variant
        if not self._may_trace:
            raise UnprovedError
        variant = prove()
        known.insert(0, variant)
        del known[_MOST_VARIANTS:]
        return variant

    def _prove_whole(self, length: int) -> _Whole:
        abridgement = self._summarizer.abridgement()
        run = self._summarizer.whole_run(length, abridgement)
        if abridgement.skipped and not _speaks_for_all_layers(run):
            run = self._summarizer.whole_run(length, Abridgement())
        if run.refusal:
            self._require_a_start()
        presents = list(zip(run.outputs[1:], run.caches, strict=False))
        is_causal = all(
            is_nonnegative(indices(present.dims)[cache.axis] - position)
            for present, cache in presents
            for position in present.term.reads
        )
        if not is_causal and run.is_unmasked:
            raise ModelError(
                "Generator needs a decoder with a causal mask, and this one lets a token attend to"
                " later ones. Of Optimum's files, decoder_with_past_model.onnx does that: use"
                " decoder_model_merged.onnx or model.onnx."
            )
        if reason := run.obstacle or _why_not_reusable(run, is_causal):
            _log.info("Generator computes the whole text for each token: %s.", printable(reason))
            return _Whole(run, None)
        each = [terms.closed("present", [x.term], INT64, indices(x.dims)) for x, _ in presents]
        each += [
            terms.closed("encoder", [x.term, *map(terms.size, x.dims)], INT64, indices(x.dims))
            for x in run.encoder_cache.values()
        ]
        return _Whole(run, terms.closed("presents", each, INT64))

    def _require_a_start(self) -> None:
        """If the decoder refuses even one token, blame the empty cache and not the prompt."""
        if refusal := self._summarizer.whole_run(1, Abridgement()).refusal:
            if context := self._summarizer.context.feeds:
                shapes = {name: np.shape(x) for name, x in context.items()}
                raise InputError(
                    f"The decoder cannot start from an empty KV cache with a context of the shapes"
                    f" {shapes}: {refusal}"
                )
            cache = self._summarizer.caches[0]
            raise ModelError(
                "Generator needs a decoder that can start from an empty KV cache for a batch of"
                f" one, such as {cache.shape} for {cache.past!r}, and this one cannot: {refusal}"
                " Old exports of BLOOM have the heads on the batch's axis: use"
                " decoder_model_merged.onnx, or export the model again."
            )

    def _prove_continuation(
        self, reference: Summary, new: Dim, start: int, count: int
    ) -> _Continuation:
        run = self._summarizer.continuation(reference, new, start, count)
        if reason := run.obstacle or _difference(run, reference):
            what = "one token" if new == 1 else "several tokens"
            _log.info("Generator cannot run %s from a KV cache: %s.", what, printable(reason))
        return _Continuation(run, is_safe=not reason)


def _why_not_reusable(run: Summary, is_causal: bool) -> str:
    """What keeps the cache of a whole run from serving another, or "" if nothing does."""
    if not is_causal:
        return "a token's keys may depend on later tokens"
    if not all(_has_rows(*each, run.new) for each in zip(run.outputs[1:], run.caches, strict=True)):
        return "its presents do not hold one row for each token"
    for x in run.encoder_cache.values():
        if x.term.reads or NEW in x.term.variables.union(*map(variables_of, x.dims)):
            return "the encoder's keys and values may depend on the decoder's tokens"
    return ""


def _speaks_for_all_layers(run: Summary) -> bool:
    """The induction step: whether the sample layer's output has the form of its input.

    Both must be uninterpreted functions of the same arguments. No proof looks inside such a
    function, so what was proved for this layer's input then holds for the next layer's.
    """

    def form(x: Elements) -> object:
        return x.dims, x.term.dtype, set(x.term.args), x.term.reads

    if run.obstacle:  # more layers would not remove it
        return True
    return (
        run.abridgement.weights.isdisjoint(run.weights)
        and all(x.term.primitive == "opaque" and x.dims.count(_NEW) == 1 for x in run.hidden)
        and all(form(x) == form(y) for x, y in zip(run.hidden[::2], run.hidden[1::2], strict=True))
    )


def _difference(continuation: Summary, reference: Summary) -> str:
    """How `continuation` differs from a whole run to the same end, or "" if it does not."""
    total = continuation.past + continuation.new
    if not continuation.abridgement.weights.isdisjoint(continuation.weights):
        return "its branches depend on the weights of each layer"
    names = ["logits", *(cache.present for cache in continuation.caches)]
    for name, got, want in zip(names, continuation.outputs, reference.outputs, strict=True):
        dims = tuple(total if dim == _NEW else dim for dim in want.dims)
        if got.dims != dims or got.term is not part_of(want, dims, total):
            return f"{name!r} may differ from that of a run over the whole text"
    for got, want in zip(continuation.hidden, reference.hidden, strict=True):
        dims = tuple(continuation.new if dim == _NEW else dim for dim in want.dims)
        starts = [continuation.past if dim == _NEW else 0 for dim in want.dims]
        if got.dims != dims or got.term is not part_of(want, dims, total, starts):
            return "a hidden state may differ from that of a run over the whole text"
    return ""


def _has_rows(present: Elements, cache: CacheTensor, count: Dim) -> bool:
    """Whether it has `count` rows, of a size that is fixed."""
    dims = list(present.dims)
    return dims.pop(cache.axis) == count and all(isinstance(length, int) for length in dims)
