"""Operators on strings. They exist for ONNX files, and have no kernels and no gradients.

A tensor of strings has NumPy's `StringDType`, whose characters lie outside the array. So it is
never in an arena or viewed: each step on it calls a NumPy form, which allocates the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np

from serrano_py.core.assumptions import broadcast
from serrano_py.core.dtypes import (
    BOOL,
    FLOAT64,
    INT64,
    STRING,
    Array,
    as_element_type,
    dtype_name,
    is_float,
    is_string,
)
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.specs import TensorSpec

_NOT_FINITE = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


class StringOperator(Operator):
    _takes_strings = _is_quick = True


def check_strings(*specs: TensorSpec) -> None:
    for spec in specs:
        if not is_string(spec.dtype):
            raise InputError(f"takes strings, not {spec.dtype}.")


class StringEqualOperator(StringOperator):
    """a == b."""

    def infer(self, a: TensorSpec, b: TensorSpec) -> list[TensorSpec]:
        check_strings(a, b)
        return [TensorSpec(broadcast(a.dims, b.dims), BOOL)]

    def forward(self, a: Array, b: Array) -> list[Array]:
        # NumPy compares its own strings only as far as the first NUL.
        return [a.astype(object) == b.astype(object)]


class StringWhereOperator(StringOperator):
    """a where the condition is true, and b elsewhere."""

    def infer(self, condition: TensorSpec, a: TensorSpec, b: TensorSpec) -> list[TensorSpec]:
        check_strings(a, b)
        return [TensorSpec(broadcast(condition.dims, a.dims, b.dims), STRING)]

    def forward(self, condition: Array, a: Array, b: Array) -> list[Array]:
        return [np.where(condition, a, b)]


class StringCastOperator(StringOperator):
    """Numbers as strings, floats with 8 significant digits; or strings as numbers of type `to`."""

    def __init__(self, to: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.to = as_element_type(to)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if is_string(x.dtype) == is_string(self.to) or x.dtype == object:
            raise InputError(f"cannot cast {dtype_name(x.dtype)} to {dtype_name(self.to)}.")
        return [TensorSpec(x.dims, self.to)]

    def forward(self, x: Array) -> list[Array]:
        if not is_string(x.dtype):
            return [np.array(_written(x.ravel()), STRING).reshape(x.shape)]
        try:
            with np.errstate(over="ignore"):
                return [self._parsed(x.ravel().tolist()).reshape(x.shape).astype(self.to)]
        except (ValueError, OverflowError) as error:
            raise InputError(f"cannot read a string as {self.to}: {error}") from None

    def _parsed(self, texts: list[str]) -> Array:
        if is_float(self.to):
            return np.array([*map(float, texts)], FLOAT64)
        return np.array([*map(_integer, texts)], np.uint64 if self.to == np.uint64 else np.int64)


def _written(x: Array) -> list[str]:
    if not is_float(x.dtype):
        return [str(int(number)) for number in x.tolist()]
    texts = [f"{number:.8g}" for number in x.astype(FLOAT64).tolist()]
    return [_NOT_FINITE.get(text, text) for text in texts]


def _integer(text: str) -> int:
    """A fraction is cut off."""
    try:
        return int(text)
    except ValueError:
        return int(float(text))


class StringConcatOperator(StringOperator):
    """Each string of a, followed by that of b."""

    def infer(self, a: TensorSpec, b: TensorSpec) -> list[TensorSpec]:
        check_strings(a, b)
        return [TensorSpec(broadcast(a.dims, b.dims), STRING)]

    def forward(self, a: Array, b: Array) -> list[Array]:
        return [np.add(a, b)]


class StringLookupOperator(StringOperator):
    """For each string, the int64 among `values` of the last of `keys` that it is, or `default`."""

    def __init__(
        self, keys: Sequence[str], values: Sequence[int], default: int, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self._table, self.default = dict(zip(keys, values, strict=True)), default
        self.keys, self.values = tuple(self._table), tuple(self._table.values())

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_strings(x)
        return [TensorSpec(x.dims, INT64)]

    def forward(self, x: Array) -> list[Array]:
        return [self.values_of(x.ravel().tolist()).reshape(x.shape)]

    def values_of(self, texts: Iterable[str]) -> Array:
        return np.fromiter(map(self._table.get, texts, itertools.repeat(self.default)), INT64)
