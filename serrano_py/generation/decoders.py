"""A decoder's inputs and outputs, its KV cache, and how a text is split into runs.

Exporters call the cache's tensors `past_key_values.*` as inputs and `present.*` as outputs. In an
encoder-decoder model, those with `.encoder.` in their names are the keys and values of
cross-attention. A run from an empty cache computes them from the context, and later runs only read
them: what those give as their presents is a placeholder.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.modes import ComputationMode
from serrano_py.core.specs import TensorSpec
from serrano_py.executor.growing import GrowingArray, shortened
from serrano_py.generation.context import Context, context_of
from serrano_py.generation.reuse import Proofs, Prover
from serrano_py.generation.summaries import CacheTensor, EncoderTensor, Summarizer
from serrano_py.graph.graph import Graph
from serrano_py.models.calls import Call
from serrano_py.models.model import Model, derived_from, runner_of
from serrano_py.models.requests import inputs_for
from serrano_py.models.state import check_pair
from serrano_py.onnx_io.contrib import ContribOperator
from serrano_py.runs.active import ActiveRun

_PAST, _PRESENT, _ENCODER = "past_key_values.", "present.", ".encoder."
_LOGITS = ("logits",)
#: The inputs that a generator feeds, from a run's tokens and the number of cached ones before them.
_FED: dict[str, Callable[[Sequence[int], int], Array]] = {
    "input_ids": lambda tokens, start: np.array([tokens]),
    "attention_mask": lambda tokens, start: np.ones((1, start + len(tokens)), np.int64),
    "position_ids": lambda tokens, start: np.arange(start, start + len(tokens))[None],
    "cache_position": lambda tokens, start: np.arange(start, start + len(tokens)),
    "use_cache_branch": lambda tokens, start: np.array([start > 0]),
}
#: Chunked prefill: the most tokens of a prompt in one run, which bounds its working memory.
_CHUNK = 1024
#: About how many tokens of prefill take the time of one decode step.
_TOKENS_PER_STEP = 8
#: The keys and values of about so many of the encoder's positions take as long as a prompt's token.
_POSITIONS_PER_TOKEN = 7


def kv_cache_names(inputs: Iterable[str]) -> dict[str, str]:
    """The inputs that are a KV cache by their names, each with the output that would extend it."""
    return {x: _PRESENT + x.removeprefix(_PAST) for x in inputs if x.startswith(_PAST)}


class KVCache(NamedTuple):
    """The keys and values of `length` tokens, by the inputs that they are for.

    Neither they nor the dictionary ever change, so generators share a cache with no lock.
    """

    values: Mapping[str, Any]
    length: int
    #: Where the run that made it ended. That exceeds `length` if it has been truncated since.
    origin: int


class Decoder:
    """A model that takes tokens and a KV cache, and gives logits and the extended cache."""

    def __init__(self, model: Model) -> None:
        inputs, outputs = model.inputs, model.outputs
        self.runner, self._inputs = runner_of(model), inputs
        caches = kv_cache_names(inputs)
        #: The tensors that grow with the tokens, which are all but the encoder's.
        self._carry = {x: y for x, y in caches.items() if _ENCODER not in x}
        encoder_caches = {x: y for x, y in caches.items() if _ENCODER in x}
        self._context_inputs = {
            name: x for name, x in self.runner.graph.inputs.items() if name not in (*_FED, *caches)
        }
        self._check_interface(caches, encoder_caches.values())
        self._vocabulary = outputs["logits"].shape[-1]
        self._tensors: list[CacheTensor] = []
        self._proofs: Proofs = []
        self._slides, initial = False, {}
        for x, y in self._carry.items():
            shape = _shape_of(inputs[x], outputs[y])
            axis = _token_axis(x, shape)
            slides = inputs[x].dims[axis] == outputs[y].dims[axis]
            shape[axis] = 0
            self._tensors.append(
                CacheTensor(x, y, tuple(1 if n is None else n for n in shape), axis)
            )
            shape[axis] = _window_of(self.runner.graph, x) if slides else 0
            initial[x] = np.zeros([1 if n is None else n for n in shape], inputs[x].dtype)
            self._slides |= slides
        self._encoder_tensors = [
            EncoderTensor(x, y, _empty_shape(inputs[x], outputs[y]))
            for x, y in encoder_caches.items()
        ]
        initial |= {x: np.zeros(shape, inputs[x].dtype) for x, _, shape in self._encoder_tensors}
        for x, y in caches.items():
            check_pair(self.runner.graph.inputs, self.runner.graph.outputs, x, y)
        self.empty = KVCache(initial, 0, 0)
        self._carried_first, self._carried_later = tuple(caches.items()), tuple(self._carry.items())

    def _check_interface(self, caches: Mapping[str, str], of_encoder: Collection[str]) -> None:
        """Refuse a model that is no decoder, or that is one half of a merged one."""
        graph = self.runner.graph
        is_half = of_encoder or "encoder_hidden_states" in graph.inputs
        advice = " Of Optimum's files, use decoder_model_merged.onnx." if is_half else ""
        missing = [
            *(["the input input_ids"] if "input_ids" not in graph.inputs else []),
            *([f"the inputs {_PAST}*"] if not self._carry else []),
            *(f"the output {y}" for y in ("logits", *caches.values()) if y not in graph.outputs),
        ]
        if missing:
            raise ModelError(
                f"Generator needs a decoder, and this lacks {', '.join(missing)}.{advice}"
            )
        if isinstance(length := graph.inputs["input_ids"].shape[-1], int):
            raise ModelError(
                f"Generator needs input_ids to take any number of tokens, not {length}."
            )
        # A decoder that only hands on the encoder's keys would attend to none, with no error.
        for name in of_encoder:
            if inputs_for(graph, [name]).isdisjoint(self._context_inputs):
                raise ModelError(
                    f"Generator needs a decoder that computes {name!r} from the encoder's hidden"
                    f" states, and this one does not.{advice}"
                )

    def checked_context(self, given: Any) -> Context:
        return context_of(given, self._context_inputs, self._inputs["input_ids"].dims[0])

    async def extend(
        self, run: ActiveRun, kv_cache: KVCache, tokens: Sequence[int], context: Context
    ) -> tuple[KVCache, Any]:
        """One run: `kv_cache` with `tokens` after it, and the logits for the last of those."""
        runner, start, end = self.runner, kv_cache.length, kv_cache.length + len(tokens)
        feeds = {x: make(tokens, start) for x, make in _FED.items() if x in self._inputs}
        # Only a run from the empty cache sets the encoder's tensors.
        carry = self._carried_later if start else self._carried_first
        call = Call({**feeds, **context.feeds}, _LOGITS, carry=carry, last_position=True)
        call.feed_carried(kv_cache.values, runner.options.mode is ComputationMode.GPU)
        outputs, _ = await runner.answer(run, call)
        values = {**kv_cache.values, **{x: outputs[y] for x, y in carry}}
        if not start:  # only a carried input can be fed an array with room to grow
            for x, _, _ in self._encoder_tensors:
                if type(values[x]) is GrowingArray:
                    values[x] = values[x].array.copy()
        return KVCache(values, end, end), outputs["logits"]

    def check(self, tokens: Sequence[int]) -> None:
        """Refuse a token outside the vocabulary. Some lookups would give zeros, and no error."""
        if isinstance(self._vocabulary, int) and max(tokens) >= self._vocabulary:
            raise InputError(f"The model has {self._vocabulary} tokens, and not {max(tokens)}.")

    def can_truncate(self, kv_cache: KVCache, length: int) -> bool:
        """Whether `kv_cache` can be truncated to its first `length` tokens."""
        if length == kv_cache.length:
            return True
        held = {kv_cache.values[name].shape[axis] for name, _, _, axis in self._tensors}
        return length > 0 and not self._slides and held == {kv_cache.length}

    def truncated(self, kv_cache: KVCache, length: int) -> KVCache:
        """`kv_cache` truncated to `length` tokens, or the empty cache if that is impossible."""
        if not self.can_truncate(kv_cache, length):
            return self.empty
        if length == kv_cache.length:
            return kv_cache
        shorter = {
            x: shortened(kv_cache.values[x], axis, length) for x, _, _, axis in self._tensors
        }
        return KVCache({**kv_cache.values, **shorter}, length, kv_cache.origin)

    def prover(self, context: Context, may_trace: bool) -> Prover:
        """One for the model's current weights."""
        graph, weights = self.runner.graph, self.runner.parameters.weights
        summarizer = Summarizer(graph, weights, self._tensors, self._encoder_tensors, context)
        return Prover(summarizer, self._proofs, may_trace)

    def schedule(
        self, kv_cache: KVCache, context: Context, total: int, *, is_prompt: bool, may_trace: bool
    ) -> tuple[KVCache, list[int]]:
        """The cheapest safe way to `total` tokens: a KV cache to start from, and each run's end.

        In order of preference, that is a chunked prefill after `kv_cache`, one token at a time
        after it, a chunked prefill from the start, or one run over the whole text. If the answer
        needs a new proof and `may_trace` is false, it raises `UnprovedError`.
        """
        prover = self.prover(context, may_trace)

        def is_alike(length: int) -> bool:
            return prover.have_same_keys(length, total)

        def is_safe(start: int, ends: list[int]) -> bool:
            runs = itertools.pairwise([start, *ends])
            return all(map(is_alike, ends[:-1])) and all(
                a == 0 or prover.is_safe(a, b) for a, b in runs
            )

        def chunks(start: int) -> list[int]:
            """The ends of the prefill's chunks, less those at which a run would give other keys."""
            return [*filter(is_alike, range(start + _CHUNK, total, _CHUNK)), total]

        # With one dynamic quantization scale for all of a run's tokens, the result depends on how a
        # prompt is split. So it is never split.
        shares_scales = prover.shares_scales(total)
        if is_prompt and shares_scales:
            return self.empty, [total]
        if kv_cache.length and is_alike(kv_cache.origin):
            if is_safe(kv_cache.length, ends := chunks(kv_cache.length)):
                return kv_cache, ends
            ends = list(range(kv_cache.length + 1, total + 1))
            # Starting again would compute the encoder's keys and values too.
            prefill = total + self._encoder_length(kv_cache) // _POSITIONS_PER_TOKEN
            if len(ends) <= prefill // _TOKENS_PER_STEP and is_safe(kv_cache.length, ends):
                return kv_cache, ends
        if not shares_scales and is_safe(0, ends := chunks(0)):
            return self.empty, ends
        return self.empty, [total]

    def _encoder_length(self, kv_cache: KVCache) -> int:
        """How many positions the encoder's keys have: the length of the axis that was empty."""
        for name, _, empty in self._encoder_tensors:
            if 0 in empty:
                return int(kv_cache.values[name].shape[empty.index(0)])
        return 0


def decoder_of(model: Model) -> Decoder:
    """A decoder is slow to make and gathers proofs, so all of a model's generators share one."""
    if not isinstance(model, Model):
        raise InputError(f"Generator takes a Model, such as a session's `model`, not {model!r}.")
    return derived_from(model, Decoder)


def _shape_of(past: TensorSpec, present: TensorSpec) -> list[int | None]:
    """The lengths that either spec fixes. Some files leave the head size open in the input."""
    pairs = itertools.zip_longest(past.shape, present.shape)
    return [next((n for n in pair if isinstance(n, int)), None) for pair in pairs]


def _empty_shape(past: TensorSpec, present: TensorSpec) -> tuple[int, ...]:
    """For a batch of one, with nothing on any other open axis."""
    return tuple(
        int(not axis) if n is None else n for axis, n in enumerate(_shape_of(past, present))
    )


def _token_axis(name: str, shape: Sequence[int | None]) -> int:
    axes = [axis for axis, length in enumerate(shape) if axis and length is None]
    if len(axes) != 1:
        raise ModelError(
            f"Generator needs {name!r} to have one open axis for its tokens, besides the batch,"
            f" and its shape is {tuple(shape)}."
        )
    return axes[0]


def _window_of(graph: Graph, name: str) -> int:
    """The number of slots in a sliding-window cache, from the attention node that reads it."""
    past = graph.inputs[name]
    for node in graph.operations:
        if isinstance(node.operator, ContribOperator) and any(x is past for x in node.inputs):
            attributes = dict(node.operator.attributes)
            if attributes.get("sliding_window_cache"):
                return int(attributes["local_window_size"])
    raise ModelError(
        f"Generator needs {name!r} to grow with its tokens, or to be a sliding_window_cache."
    )
