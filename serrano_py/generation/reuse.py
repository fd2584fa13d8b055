"""Proving that a run from a KV cache gives what one run over the whole text would.

Nothing in a graph promises that. Its keys may depend on the length of the run, as with Phi-3's long
rotary positions, and its mask may be right for only one token. So it is proved, by symbolic
execution and induction:

1. A *whole* run, with an empty cache, is executed on symbols. That gives each key as a term in its
   position and the tokens. The keys can serve a longer or a shorter text if they read no later
   token, and if whatever they say of the run's length has the same value for both.
2. A *continuation* is executed with those very terms as its cache. It is safe if its keys, and its
   logits for the last token, are again the terms of the whole run.

The context is an uninterpreted function of its indices, and the same in both runs. So are the
encoder's keys and values, if they depend on no token, and not on the length of the whole run.

Layers repeat, so most are left out of both runs (`layers.py`). That is an induction too: one layer
is shown to hand on a hidden state of the form that it was given, in both kinds of run.

Each proof holds for all lengths that pass the guards of its trace, so a model needs only a few.
Terms that differ may still have one value, so a safe run can be refused. The proof takes for
granted that values are finite, that rounding does not matter, that -10,000 masks a score, and that
only a condition on positions could mask a whole row.
"""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from serrano_py.core.assumptions import Assumptions, concrete
from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.sizes import Dim, Dims, of_atom
from serrano_py.core.stored_arrays import Weight
from serrano_py.core.text import printable
from serrano_py.generation import terms
from serrano_py.generation.context import Context
from serrano_py.generation.elements import Elements
from serrano_py.generation.indices import (
    NEW,
    PAST,
    are_lengths,
    binding,
    index,
    indices,
    is_nonnegative,
    variables_of,
)
from serrano_py.generation.layers import Abridgement, abridge
from serrano_py.generation.symbolic import SymbolicRun
from serrano_py.generation.terms import Term
from serrano_py.graph.traversal import ancestors
from serrano_py.models.runner import Runner
from serrano_py.plan.evaluators import Evaluator, checker
from serrano_py.plan.segment import whole

_log = logging.getLogger("serrano_py")

#: How many proofs are kept, each for another range of lengths.
_MOST_VARIANTS = 16
_PAST, _NEW = of_atom(PAST), of_atom(NEW)
_NO_CONTEXT = Context()


class CacheTensor(NamedTuple):
    """One tensor of a KV cache: its input and output names, its empty shape and its token axis."""

    past: str
    present: str
    shape: tuple[int, ...]
    axis: int


class EncoderTensor(NamedTuple):
    """The keys or the values of cross-attention, which do not grow: its names and empty shape."""

    past: str
    present: str
    shape: tuple[int, ...]


class UnprovedError(Exception):
    """The answer needs a trace, which would take too long for an event loop."""


@dataclass
class _Run:
    """What a run gives, for the lengths and the weights that it accepts."""

    passes_guards: Evaluator
    #: The outcome of each branch whose condition depends on the lengths.
    decisions: Mapping[Term, Term]
    #: The weights whose values the proof has read. An update of one invalidates the proof.
    weights: Mapping[str, Weight]
    #: The numbers of cached and of new tokens, as far as the guards fix them.
    past: Dim
    new: Dim
    #: The shapes of the contexts that it is for, and those shapes as far as the guards fix them.
    context_form: Mapping[str, Dims]
    context_dims: Mapping[str, Dims]
    abridgement: Abridgement
    #: The caches of the layers that are not left out.
    caches: Sequence[CacheTensor]
    #: The last token's logits, and then the presents. Empty if they could not be followed.
    outputs: Sequence[Elements]
    #: The encoder's keys and values that a whole run gives, by the inputs that they go to.
    encoder_cache: Mapping[str, Elements]
    #: Why the outputs could not be followed, or "".
    obstacle: str
    #: The error, if the obstacle is that the graph does not take inputs of these shapes.
    refusal: str
    #: The values of the abridgement's hidden states.
    hidden: Sequence[Elements]
    shares_scales: bool
    is_unmasked: bool

    def accepts(self, past: int, new: int, context: Context, weights: Mapping[str, Weight]) -> bool:
        if context.dims != self.context_form:
            return False
        if not self.passes_guards((past, new, *context.lengths.values())):
            return False
        for predicate, way in self.decisions.items():
            lengths = ((PAST, past), (NEW, new), *context.lengths.items())
            if terms.substituted(predicate, lengths) is not way:
                return False
        return not self.weights or all(weights[x] is weight for x, weight in self.weights.items())


class _Continuation(NamedTuple):
    run: _Run
    is_safe: bool


@dataclass
class _Whole:
    run: _Run
    #: The whole KV cache as one function of the run's length, or None if it cannot be reused.
    keys: Term | None
    #: The proved continuations, by the number of their new tokens, which is open or 1.
    continuations: dict[Dim, list[_Continuation]] = field(default_factory=lambda: defaultdict(list))


_Variant = TypeVar("_Variant", _Whole, _Continuation)

#: What has been proved of one model. There is no lock: a race only repeats some work.
Proofs = list[_Whole]


class Prover:
    """Proofs for a model with its current weights. Without `may_trace`, only earlier proofs."""

    def __init__(
        self,
        runner: Runner,
        caches: Sequence[CacheTensor],
        proofs: Proofs,
        may_trace: bool,
        context: Context = _NO_CONTEXT,
        encoder_caches: Sequence[EncoderTensor] = (),
    ) -> None:
        self._context, self._encoder_caches = context, encoder_caches
        self._graph, self._weights = runner.graph, runner.parameters.weights
        self._caches, self._wholes, self._may_trace = caches, proofs, may_trace
        self._all_caches: list[CacheTensor | EncoderTensor] = [*caches, *encoder_caches]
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
            if variant.run.accepts(past, new, self._context, self._weights):
                return variant
        if not self._may_trace:
            raise UnprovedError
        variant = prove()
        known.insert(0, variant)
        del known[_MOST_VARIANTS:]
        return variant

    def _prove_whole(self, length: int) -> _Whole:
        inputs, outputs = self._graph.inputs, self._graph.outputs
        cache_tensors = {inputs[x.past]: outputs[x.present] for x in self._all_caches}
        operations = ancestors([outputs["logits"], *cache_tensors.values()])
        abridgement = abridge(operations, outputs["logits"], cache_tensors)
        run = self._execute(0, _NEW, (0, length), abridgement, None)
        if abridgement.skipped and not _speaks_for_all_layers(run):
            run = self._execute(0, _NEW, (0, length), Abridgement(), None)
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
        if refusal := self._execute(0, _NEW, (0, 1), Abridgement(), None).refusal:
            if self._context.feeds:
                shapes = {name: np.shape(x) for name, x in self._context.feeds.items()}
                raise InputError(
                    f"The decoder cannot start from an empty KV cache with a context of the shapes"
                    f" {shapes}: {refusal}"
                )
            cache = self._caches[0]
            raise ModelError(
                "Generator needs a decoder that can start from an empty KV cache for a batch of"
                f" one, such as {cache.shape} for {cache.past!r}, and this one cannot: {refusal}"
                " Old exports of BLOOM have the heads on the batch's axis: use"
                " decoder_model_merged.onnx, or export the model again."
            )

    def _prove_continuation(
        self, reference: _Run, new: Dim, start: int, count: int
    ) -> _Continuation:
        run = self._execute(_PAST, new, (start, count), reference.abridgement, reference)
        if reason := run.obstacle or _difference(run, reference):
            what = "one token" if new == 1 else "several tokens"
            _log.info("Generator cannot run %s from a KV cache: %s.", what, printable(reason))
        return _Continuation(run, is_safe=not reason)

    def _execute(
        self,
        past: Dim,
        new: Dim,
        example: tuple[int, int],
        abridgement: Abridgement,
        reference: _Run | None,
    ) -> _Run:
        """Execute a run on symbols, with the KV cache of `reference`, or else an empty one.

        Where the trace needs concrete lengths it takes the `example`, and records guards.
        """
        outputs, skipped = self._graph.outputs, abridgement.skipped
        encoder_caches = self._encoder_caches if reference is None else ()
        given = self._all_caches if reference is None else self._caches
        segment = whole([outputs["logits"], *(outputs[cache.present] for cache in given)])
        encoder_caches = [x for x in encoder_caches if outputs[x.present].operation not in skipped]
        caches = [x for x in self._caches if outputs[x.present].operation not in skipped]
        results = [outputs["logits"], *(outputs[cache.present] for cache in caches)]
        segment = replace(
            segment,
            operations=[node for node in segment.operations if node not in skipped],
            outputs=[*results, *abridgement.hidden, *(outputs[x.present] for x in encoder_caches)],
        )
        hidden_end = len(results) + len(abridgement.hidden)
        examples = {PAST: example[0], NEW: example[1], **self._context.lengths}
        assumptions = Assumptions(examples, real=True)
        context_dims = self._context.dims if reference is None else reference.context_dims
        while True:
            equalities = len(assumptions.known)
            trace = SymbolicRun(self._weights, assumptions, abridgement.stand_ins)
            past, new = assumptions.simplify(past), assumptions.simplify(new)
            feeds = self._feeds(past, new, context_dims, reference)
            try:
                with assumptions.active():
                    found = trace.outputs_for(segment, feeds)
                obstacle, refusal = "" if found else trace.obstacle(), ""
            except InputError as error:
                found, refusal = [], str(error)
                obstacle = f"it does not take those lengths ({refusal})"
            if _ties(assumptions, context_dims):
                # An equality would give a length of the context another form in each kind of run.
                if reference is None:
                    context_dims = _fixed(context_dims, assumptions)
                else:
                    found, obstacle = [], "it needs a context of one particular length"
            # A guard on any other length comes with an obstacle, and no run could check it.
            guards = [x for x in assumptions.guards if are_lengths(variables_of(x.size))]
            run = _Run(
                passes_guards=checker([*map(of_atom, examples)], guards),
                decisions=trace.decisions,
                weights=trace.weights_read,
                past=past,
                new=new,
                context_form=self._context.dims,
                context_dims=context_dims,
                abridgement=abridgement,
                caches=caches,
                outputs=[*map(_last_row, found[:1]), *found[1 : len(results)]],
                encoder_cache={
                    x.past: y for x, y in zip(encoder_caches, found[hidden_end:], strict=False)
                },
                obstacle=obstacle,
                refusal=refusal,
                hidden=found[len(results) : hidden_end],
                shares_scales=trace.shares_scales,
                is_unmasked=trace.has_unmasked_attention(),
            )
            trace.dismantle()
            # An equality that is found halfway leaves one size in two forms, so trace again.
            if len(assumptions.known) == equalities:
                return run

    def _feeds(
        self, past: Dim, new: Dim, context: Mapping[str, Dims], reference: _Run | None
    ) -> dict[str, Elements]:
        """The terms of what `Decoder.feeds` gives, of the context and of the KV cache."""
        inputs, position = self._graph.inputs, past + index(1, new)
        known = {
            "input_ids": ((1, new), terms.opaque("token", [position], INT64, [position])),
            "attention_mask": ((1, past + new), terms.size(1)),
            "position_ids": ((1, new), terms.size(position)),
            "cache_position": ((new,), terms.size(past + index(0, new))),
            "use_cache_branch": ((1,), terms.constant(past != 0)),
        }
        feeds = {
            name: Elements(terms.combined("cast", [term], inputs[name].dtype), dims)
            for name, (dims, term) in known.items()
            if name in inputs
        }
        for name, dims in context.items():
            term = terms.opaque(("context", name), indices(dims), inputs[name].dtype)
            feeds[name] = Elements(term, dims)
        if reference is None:
            return feeds | {c.past: Elements(terms.size(0), c.shape) for c in self._all_caches}
        feeds |= reference.encoder_cache
        for cache, present in zip(reference.caches, reference.outputs[1:], strict=True):
            shape = (*present.dims[: cache.axis], past, *present.dims[cache.axis + 1 :])
            feeds[cache.past] = Elements(_element(present, shape, past + new), shape)
        return feeds


def _ties(assumptions: Assumptions, context: Mapping[str, Dims]) -> bool:
    """Whether a variable of the `context` is in an equality that the trace has assumed."""
    own = {x for dims in context.values() for dim in dims for x in variables_of(dim)}
    return any(x in own or own & variables_of(y) for x, y in assumptions.known.items())


def _fixed(context: Mapping[str, Dims], assumptions: Assumptions) -> dict[str, Dims]:
    """The example's shapes, which the proof is then guarded by."""
    with assumptions.active():
        return {name: tuple(concrete(n) or n for n in dims) for name, dims in context.items()}


def _why_not_reusable(run: _Run, is_causal: bool) -> str:
    """What keeps the cache of a whole run from serving another, or "" if nothing does."""
    if not is_causal:
        return "a token's keys may depend on later tokens"
    if not all(_has_rows(*each, run.new) for each in zip(run.outputs[1:], run.caches, strict=True)):
        return "its presents do not hold one row for each token"
    for x in run.encoder_cache.values():
        if x.term.reads or NEW in x.term.variables.union(*map(variables_of, x.dims)):
            return "the encoder's keys and values may depend on the decoder's tokens"
    return ""


def _speaks_for_all_layers(run: _Run) -> bool:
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


def _difference(continuation: _Run, reference: _Run) -> str:
    """How `continuation` differs from a whole run to the same end, or "" if it does not."""
    total = continuation.past + continuation.new
    if not continuation.abridgement.weights.isdisjoint(continuation.weights):
        return "its branches depend on the weights of each layer"
    names = ["logits", *(cache.present for cache in continuation.caches)]
    for name, got, want in zip(names, continuation.outputs, reference.outputs, strict=True):
        dims = tuple(total if dim == _NEW else dim for dim in want.dims)
        if got.dims != dims or got.term is not _element(want, dims, total):
            return f"{name!r} may differ from that of a run over the whole text"
    for got, want in zip(continuation.hidden, reference.hidden, strict=True):
        dims = tuple(continuation.new if dim == _NEW else dim for dim in want.dims)
        starts = [continuation.past if dim == _NEW else 0 for dim in want.dims]
        if got.dims != dims or got.term is not _element(want, dims, total, starts):
            return "a hidden state may differ from that of a run over the whole text"
    return ""


def _has_rows(present: Elements, cache: CacheTensor, count: Dim) -> bool:
    """Whether it has `count` rows, of a size that is fixed."""
    dims = list(present.dims)
    return dims.pop(cache.axis) == count and all(isinstance(length, int) for length in dims)


def _last_row(logits: Elements) -> Elements:
    if len(logits.dims) != 3:
        return logits
    batch, length, width = logits.dims
    return Elements(logits.at([index(0, batch), length - 1, index(2, width)]), (batch, 1, width))


def _element(output: Elements, dims: Dims, total: Dim, starts: Sequence[Dim] = ()) -> Term:
    """A value of a whole run over `total` tokens, as a tensor of `dims` that begins at `starts`."""
    coordinates = [
        i + start for i, start in itertools.zip_longest(indices(dims), starts, fillvalue=0)
    ]
    values = binding([*indices(output.dims), _NEW], [*coordinates, total])
    return terms.substituted(output.term, values)
