"""Operators that pass a tensor on and report on it. They run every time, and are never fused."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from serrano_py.core import inference
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError, NumericsError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.specs import TensorSpec
from serrano_py.core.text import printable


class Probe(Operator):
    """An operator whose result, and whose gradient, is that of its first input unchanged."""

    _has_effects = True

    def __init__(self, message: str = "", **options: Unpack[Options]) -> None:
        super().__init__(**options)
        if not isinstance(message, str):
            raise InputError(f"{self._operator_kind}: message must be a string, not {message!r}.")
        self.message = message

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [*upstream, *[None] * (len(inputs) - 1)]


class PrintOperator(Probe):
    """x itself, after printing the message and the further inputs, or x if there are none."""

    def infer(self, x: TensorSpec, *data: TensorSpec) -> list[TensorSpec]:
        return [x]

    def forward(self, x: Array, *data: Array) -> list[Array]:
        words = [printable(self.message), *map(str, data or [x])]
        # One write, so that the lines of concurrent runs do not mingle.
        print(" ".join(filter(None, words)) + "\n", end="", flush=True)
        return [x]


class CheckNumericsOperator(Probe):
    """x itself, or a `NumericsError` with the message if it holds a NaN or an infinity."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [x]

    def forward(self, x: Array) -> list[Array]:
        if (finite := np.isfinite(x)).all():
            return [x]
        index = tuple(map(int, np.unravel_index(finite.argmin(), x.shape)))
        found = f"{x.size - finite.sum()} of {x.size} values are not finite: {x[index]} at {index}."
        words = [inference.title(self), printable(self.message), found]
        raise NumericsError(": ".join(filter(None, words)))
