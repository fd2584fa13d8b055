"""Choosing a token from logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError, NumericsError


class Sampler:
    """Applies the penalty, the temperature, `top_k` and `top_p`, in that order."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        repetition_penalty: float,
        seed: int | None,
    ) -> None:
        require("temperature", temperature, Real, 0, math.inf)
        require("top_k", top_k or 0, Integral, 0, math.inf)
        require("top_p", top_p or 0, Real, 0, 1)
        require("repetition_penalty", repetition_penalty, Real, 1e-30, 1e30)
        require("seed", seed or 0, Integral, 0, math.inf)
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._penalty = repetition_penalty
        self._random = np.random.default_rng(seed) if temperature else None

    def choose(self, logits: Array, earlier: Sequence[int]) -> int:
        scores = logits.astype(np.float32)
        if self._penalty != 1:
            ids = np.array(earlier)
            seen = scores[ids := ids[ids < len(scores)]]
            scores[ids] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)
        best = int(scores.argmax())
        if not math.isfinite(scores[best]):
            raise NumericsError(f"The model's greatest logit is {scores[best]}.")
        if self._random is None:
            return best

        if self._top_k and self._top_k < len(scores):
            ids = np.flatnonzero(scores >= np.partition(scores, -self._top_k)[-self._top_k])
        else:
            ids = np.arange(len(scores))
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((scores[ids] - scores[best]) / np.float64(self._temperature))
        if self._top_p is not None and self._top_p < 1:
            kept = _nucleus(weights, self._top_p)
            ids, weights = ids[kept], weights[kept]
        totals = weights.cumsum()
        return int(ids[totals.searchsorted(self._random.random() * totals[-1], "right")])


def _nucleus(weights: Array, share: float) -> Array:
    """The places of the fewest weights that make up `share` of the total."""
    total = weights.sum()
    # All that are lighter than this come to less than is left out, so they need no sorting.
    heavy = np.flatnonzero(weights >= min((1 - share) * total / len(weights), weights.max()))
    order: Array = heavy[np.argsort(-weights[heavy])]
    return order[: weights[order].cumsum().searchsorted(share * total) + 1]


def require(name: str, value: float, kind: type, least: float, most: float) -> None:
    if not (isinstance(value, kind) and least <= value <= most and value < math.inf):
        what = "an integer" if kind is Integral else "a finite number"
        limits = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {what} {limits}, not {value!r}.")
