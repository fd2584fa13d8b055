"""Choosing a token from logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError, NumericsError

_BLOCK = 512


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
        self._temperature, self._penalty = float(temperature), float(repetition_penalty)
        self._top_k, self._top_p = top_k, 1.0 if top_p is None else float(top_p)
        self._random = np.random.default_rng(seed) if temperature else None

    def choose(self, logits: Array, earlier: Sequence[int]) -> int:
        is_overwritten = self._penalty != 1 or self._random is not None
        scores = logits.astype(np.float32, copy=is_overwritten)
        if self._penalty != 1:
            ids = np.fromiter(earlier, np.int64, len(earlier))
            seen = scores[ids := ids[ids < len(scores)]]
            scores[ids] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)
        likeliest = int(scores.argmax())
        if not math.isfinite(best := scores[likeliest]):
            raise NumericsError(f"The model's greatest logit is {best}.")
        if self._random is None:
            return likeliest

        if not self._top_k or self._top_k >= len(scores):
            return _draw_from_top(self._weights(scores, best), self._top_p, self._random)
        ids = np.flatnonzero(scores >= np.partition(scores, -self._top_k)[-self._top_k])
        weights = self._weights(scores[ids], best)
        return int(ids[_draw_from_top(weights, self._top_p, self._random)])

    def _weights(self, scores: Array, best: float) -> Array:
        """Unnormalized probabilities, written over `scores`: allocating costs more than exp."""
        with np.errstate(over="ignore", under="ignore"):
            scores -= best
            scores *= min(max(1 / self._temperature, 1e-30), 1e30)
            return np.exp(scores, out=scores)


def _draw_from_top(weights: Array, share: float, random: np.random.Generator) -> int:
    """Nucleus (top-p) sampling by rejection, without a sort. It overwrites `weights`.

    The nucleus is the fewest of the largest weights that make up `share` of the total. An index is
    in it if all that rank above it come to less than that. If the index drawn is not, neither is
    any below it, so those are zeroed before the next draw. On average that halves the weight left.
    """
    index, limit = _draw(weights, random), share * weights.sum()
    while share < 1:
        is_above = weights > weights[index]
        is_above[:index] = weights[:index] >= weights[index]
        weights *= is_above
        if (above := weights.sum()) < limit or not above:
            break
        index = _draw(weights, random)
    return index


def _draw(weights: Array, random: np.random.Generator) -> int:
    """Draw an index in proportion to its weight.

    A cumulative sum of a whole vocabulary is slow, so it draws a block first, and then within that.
    """
    if len(weights) > _BLOCK:
        start = _BLOCK * _draw(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), random)
        return start + _draw(weights[start : start + _BLOCK], random)
    totals = weights.cumsum(dtype=np.float64)
    return int(totals.searchsorted(random.random() * totals[-1], "right"))


def require(name: str, value: float, kind: type, least: float, most: float) -> None:
    if not (isinstance(value, kind) and least <= value <= most and value < math.inf):
        what = "an integer" if kind is Integral else "a finite number"
        limits = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {what} {limits}, not {value!r}.")
