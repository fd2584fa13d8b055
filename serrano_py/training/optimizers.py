"""SGD and AdamW, with PyTorch's formulas."""

from __future__ import annotations

import math

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.functions import sqrt
from serrano_py.graph.symbol import Symbol
from serrano_py.training.base import LearningRate, Optimizer, nonnegative


class SGD(Optimizer):
    """Gradient descent. `learning_rate` is a number, or a function of the step count from 0."""

    _slots = ("momentum",)

    def __init__(
        self,
        learning_rate: LearningRate,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate)
        self._momentum, self._nesterov = nonnegative(momentum, "momentum"), bool(nesterov)
        self._weight_decay = nonnegative(weight_decay, "weight_decay")
        if nesterov and not momentum:
            raise InputError("SGD: nesterov needs a momentum above 0.")

    @property
    def _slot_count(self) -> int:
        return int(self._momentum > 0)

    def _numbers(self, rate: float, steps: int) -> list[float]:
        return [rate]

    def _update(
        self, w: Symbol, g: Symbol, slots: list[Symbol], numbers: list[Symbol]
    ) -> list[Symbol]:
        if self._weight_decay:
            g = g + self._weight_decay * w
        if slots:
            slots = [self._momentum * slots[0] + g]
            g = g + self._momentum * slots[0] if self._nesterov else slots[0]
        return [w - numbers[0] * g, *slots]


class AdamW(Optimizer):
    """Adam with decoupled weight decay. `learning_rate` is as for `SGD`."""

    _slots = ("mean", "square")

    def __init__(
        self,
        learning_rate: LearningRate,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(learning_rate)
        self._betas = [nonnegative(b, "each of betas") for b in betas] if np.iterable(betas) else []
        self._eps = nonnegative(eps, "eps")
        self._weight_decay = nonnegative(weight_decay, "weight_decay")
        if len(self._betas) != 2 or max(self._betas) >= 1:
            raise InputError(f"AdamW: betas must be two numbers below 1, not {betas!r}.")

    def _numbers(self, rate: float, steps: int) -> list[float]:
        first, second = (1 - beta**steps for beta in self._betas)
        return [1 - rate * self._weight_decay, rate / first, 1 / math.sqrt(second)]

    def _update(
        self, w: Symbol, g: Symbol, slots: list[Symbol], numbers: list[Symbol]
    ) -> list[Symbol]:
        (first, second), (mean, square), (decay, pace, correction) = self._betas, slots, numbers
        mean = first * mean + (1 - first) * g
        square = second * square + (1 - second) * g * g
        return [w * decay - pace * mean / (sqrt(square) * correction + self._eps), mean, square]
