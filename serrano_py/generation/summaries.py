"""A decoder's run as symbolic execution sums it up: its outputs as terms, and when those hold.

`reuse.py` compares two kinds of run. A *whole* run starts from an empty KV cache. A *continuation*
starts from the cache that a whole run, its *reference*, has left. This file feeds each kind its
symbols, and `symbolic.py` follows those through the graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from serrano_py.core.assumptions import Assumptions, concrete
from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import InputError
from serrano_py.core.sizes import Dim, Dims, of_atom
from serrano_py.core.stored_arrays import Weight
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
    variables_of,
)
from serrano_py.generation.layers import Abridgement, abridge
from serrano_py.generation.symbolic import SymbolicRun
from serrano_py.generation.terms import Term
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.plan.evaluators import Evaluator, checker
from serrano_py.plan.segment import Segment, whole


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


@dataclass
class Summary:
    """What a run gives, for the lengths, the contexts and the weights that it accepts."""

    passes_guards: Evaluator
    #: The outcome of each branch whose condition depends on the lengths.
    decisions: Mapping[Term, Term]
    #: The weights whose values the proof has read. An update of one invalidates the proof.
    weights: Mapping[str, Weight]
    #: The numbers of cached and of new tokens, as far as the guards fix them.
    past: Dim
    new: Dim
    #: The `dims` of the contexts that it is for.
    context_dims: Mapping[str, Dims]
    #: The shapes that the trace was fed: those `dims`, or numbers if the guards fix one of them.
    traced_context_dims: Mapping[str, Dims]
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
        if context.dims != self.context_dims:
            return False
        if not self.passes_guards((past, new, *context.lengths.values())):
            return False
        lengths = ((PAST, past), (NEW, new), *context.lengths.items())
        for predicate, way in self.decisions.items():
            if terms.substituted(predicate, lengths) is not way:
                return False
        return not self.weights or all(weights[x] is weight for x, weight in self.weights.items())


class Summarizer(NamedTuple):
    """Executes the runs of one conversation on symbols.

    Where a trace needs a concrete length, it takes that of the actual run and records a guard.
    """

    graph: Graph
    weights: Mapping[str, Weight]
    caches: Sequence[CacheTensor]
    encoder_caches: Sequence[EncoderTensor]
    context: Context

    def abridgement(self) -> Abridgement:
        """The layers that repeat, which a summary may leave out."""
        inputs, outputs = self.graph.inputs, self.graph.outputs
        presents = {inputs[x.past]: outputs[x.present] for x in self._all_caches}
        logits = outputs["logits"]
        return abridge(ancestors([logits, *presents.values()]), logits, presents)

    def whole_run(self, length: int, abridgement: Abridgement) -> Summary:
        return self._execute(0, of_atom(NEW), (0, length), abridgement, None)

    def continuation(self, reference: Summary, new: Dim, start: int, count: int) -> Summary:
        """A run of `count` tokens after `start`. The summary has `new` for that count."""
        return self._execute(of_atom(PAST), new, (start, count), reference.abridgement, reference)

    @property
    def _all_caches(self) -> list[CacheTensor | EncoderTensor]:
        return [*self.caches, *self.encoder_caches]

    def _execute(
        self,
        past: Dim,
        new: Dim,
        example: tuple[int, int],
        abridgement: Abridgement,
        reference: Summary | None,
    ) -> Summary:
        def is_kept(cache: CacheTensor | EncoderTensor) -> bool:
            return self.graph.outputs[cache.present].operation not in abridgement.skipped

        # A continuation gives only placeholders for the encoder's keys and values.
        computed = self.encoder_caches if reference is None else ()
        caches, encoder_caches = [*filter(is_kept, self.caches)], [*filter(is_kept, computed)]
        segment = self._segment([*self.caches, *computed], [*caches, *encoder_caches], abridgement)
        examples = {PAST: example[0], NEW: example[1], **self.context.lengths}
        assumptions = Assumptions(examples, real=True)
        context_dims = self.context.dims if reference is None else reference.traced_context_dims
        while True:
            equalities = len(assumptions.known)
            trace = SymbolicRun(self.weights, assumptions, abridgement.stand_ins)
            past, new = assumptions.simplify(past), assumptions.simplify(new)
            feeds = self._feeds(past, new, context_dims, reference)
            try:
                with assumptions.active():
                    found = trace.outputs_for(segment, feeds)
                obstacle, refusal = "" if found else trace.obstacle(), ""
            except InputError as error:
                found, refusal = [], str(error)
                obstacle = f"it does not take those lengths ({refusal})"
            # If a length of the context has been equated with another, the two kinds of run might
            # spell it differently. So a whole run is traced again with numbers for those lengths,
            # which its continuations inherit. For a continuation it is too late to do that.
            if _equates_a_length(assumptions, context_dims):
                if reference is None:
                    context_dims = _as_numbers(context_dims, assumptions)
                else:
                    found, obstacle = [], "it needs a context of one particular length"
            # A guard on any other length comes with an obstacle, and no run could check it.
            guards = [x for x in assumptions.guards if are_lengths(variables_of(x.size))]
            presents, hidden = found[1:], found[1 + len(caches) + len(encoder_caches) :]
            encoder_presents = zip(encoder_caches, presents[len(caches) :], strict=False)
            summary = Summary(
                passes_guards=checker([*map(of_atom, examples)], guards),
                decisions=trace.decisions,
                weights=trace.weights_read,
                past=past,
                new=new,
                context_dims=self.context.dims,
                traced_context_dims=context_dims,
                abridgement=abridgement,
                caches=caches,
                outputs=[*map(_last_row, found[:1]), *presents[: len(caches)]],
                encoder_cache={cache.past: present for cache, present in encoder_presents},
                obstacle=obstacle,
                refusal=refusal,
                hidden=hidden,
                shares_scales=trace.shares_scales,
                is_unmasked=trace.has_unmasked_attention(),
            )
            trace.dismantle()
            # An equality that is found halfway leaves one size in two forms, so trace again.
            if len(assumptions.known) == equalities:
                return summary

    def _segment(
        self,
        computed: Sequence[CacheTensor | EncoderTensor],
        kept: Sequence[CacheTensor | EncoderTensor],
        abridgement: Abridgement,
    ) -> Segment:
        """The abridged run. It gives the logits, the `kept` presents and the hidden states."""

        def logits_and(caches: Sequence[CacheTensor | EncoderTensor]) -> list[Symbol]:
            return [self.graph.outputs[y] for y in ("logits", *(x.present for x in caches))]

        segment = whole(logits_and(computed))
        return replace(
            segment,
            operations=[node for node in segment.operations if node not in abridgement.skipped],
            outputs=[*logits_and(kept), *abridgement.hidden],
        )

    def _feeds(
        self, past: Dim, new: Dim, context: Mapping[str, Dims], reference: Summary | None
    ) -> dict[str, Elements]:
        """The terms of what `Decoder.feeds` gives, of the context and of the KV cache."""
        inputs, position = self.graph.inputs, past + index(1, new)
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
            feeds[cache.past] = Elements(part_of(present, shape, past + new), shape)
        return feeds


def _equates_a_length(assumptions: Assumptions, context: Mapping[str, Dims]) -> bool:
    """Whether a variable of the `context` is in an equality that the trace has assumed."""
    own = {x for dims in context.values() for dim in dims for x in variables_of(dim)}
    return any(x in own or own & variables_of(y) for x, y in assumptions.known.items())


def _as_numbers(context: Mapping[str, Dims], assumptions: Assumptions) -> dict[str, Dims]:
    """The shapes of the actual context. Reading them records a guard for each length."""
    with assumptions.active():
        return {name: tuple(concrete(n) or n for n in dims) for name, dims in context.items()}


def _last_row(logits: Elements) -> Elements:
    if len(logits.dims) != 3:
        return logits
    batch, length, width = logits.dims
    return Elements(logits.at([index(0, batch), length - 1, index(2, width)]), (batch, 1, width))


def part_of(output: Elements, dims: Dims, total: Dim, starts: Sequence[Dim] = ()) -> Term:
    """A value of a whole run over `total` tokens, as a tensor of `dims` that begins at `starts`."""
    coordinates = [
        i + start for i, start in itertools.zip_longest(indices(dims), starts, fillvalue=0)
    ]
    values = binding([*indices(output.dims), of_atom(NEW)], [*coordinates, total])
    return terms.substituted(output.term, values)
