"""The inputs and outputs of a decoder, as exporters name them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.specs import TensorSpec
from serrano_py.models.model import Model
from serrano_py.models.state import State

_PAST, _PRESENT = "past_key_values.", "present."
_FED = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")


class Decoder:
    """A model that takes tokens and their past, and gives logits and the present."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Generator takes a Model, not a {type(model).__name__}.")
        inputs, outputs = model.inputs, model.outputs
        self.model, self._inputs = model, inputs
        self._carry = {x: _PRESENT + x.removeprefix(_PAST) for x in inputs if x.startswith(_PAST)}
        missing = [
            *(["the input input_ids"] if "input_ids" not in inputs else []),
            *([f"the inputs {_PAST}*"] if not self._carry else []),
            *(f"the output {y}" for y in ("logits", *self._carry.values()) if y not in outputs),
        ]
        if missing:
            raise ModelError(f"Generator needs a decoder, and this lacks {', '.join(missing)}.")
        if others := [x for x in inputs if x not in _FED and x not in self._carry]:
            raise ModelError(f"Generator has nothing to feed to the inputs {others}.")
        self._vocabulary = outputs["logits"].shape[-1]
        self._shapes = {x: _shape_of(inputs[x], outputs[y]) for x, y in self._carry.items()}
        #: The axis of each past that counts its tokens.
        self.axes = {name: _token_axis(name, shape) for name, shape in self._shapes.items()}

    def check(self, tokens: Sequence[int]) -> None:
        """Some lookups give zeros for a row that they lack, and no error."""
        if isinstance(self._vocabulary, int) and max(tokens) >= self._vocabulary:
            raise InputError(f"The model has {self._vocabulary} tokens, and not {max(tokens)}.")

    def empty_state(self) -> State:
        initial = {}
        for name, axis in self.axes.items():
            shape = [int(i != axis) if n is None else n for i, n in enumerate(self._shapes[name])]
            initial[name] = np.zeros(shape, self._inputs[name].dtype)
        return State(self.model, initial, self._carry)

    def feeds(self, tokens: Sequence[int], past: int) -> dict[str, Array]:
        """For `tokens` that follow `past` others."""
        end = past + len(tokens)
        values = (
            np.array([tokens]),
            np.ones((1, end), np.int64),
            np.arange(past, end)[None],
            np.array([past > 0]),
        )
        return {name: x for name, x in zip(_FED, values, strict=True) if name in self._inputs}


def _shape_of(past: TensorSpec, present: TensorSpec) -> list[int | None]:
    """The lengths that either one fixes. Some files leave a head's width open in the past."""
    pairs = itertools.zip_longest(past.shape, present.shape)
    return [next((n for n in pair if isinstance(n, int)), None) for pair in pairs]


def _token_axis(name: str, shape: Sequence[int | None]) -> int:
    axes = [axis for axis, length in enumerate(shape) if axis and length is None]
    if len(axes) != 1:
        raise ModelError(
            f"Generator needs {name!r} to have one open axis for its tokens, besides the batch,"
            f" and its shape is {tuple(shape)}."
        )
    return axes[0]
