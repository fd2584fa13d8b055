"""The inputs and outputs of a decoder, as exporters name them."""

from __future__ import annotations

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
        #: The axis of each past that counts its tokens.
        self.axes = {name: _token_axis(name, inputs[name]) for name in self._carry}

    def check(self, tokens: Sequence[int]) -> None:
        """Some lookups give zeros for a row that they lack, and no error."""
        if isinstance(self._vocabulary, int) and max(tokens) >= self._vocabulary:
            raise InputError(f"The model has {self._vocabulary} tokens, and not {max(tokens)}.")

    def empty_state(self) -> State:
        initial = {}
        for name, axis in self.axes.items():
            spec = self._inputs[name]
            shape = [n if isinstance(n, int) else int(i != axis) for i, n in enumerate(spec.shape)]
            initial[name] = np.zeros(shape, spec.dtype)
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


def _token_axis(name: str, spec: TensorSpec) -> int:
    """The last open axis, since any other is the batch."""
    axes = [axis for axis, length in enumerate(spec.shape) if not isinstance(length, int)]
    if not 1 <= len(axes) <= 2 or axes[-1] == 0:
        raise ModelError(
            f"Generator needs one open axis for the tokens of {name!r}, and at most one more for"
            f" the batch, and its shape is {spec.shape}."
        )
    return axes[-1]
