"""Operators on ONNX's maps, with which tabular models begin and end. They have no gradients."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np

from serrano_py.core.assumptions import fits, show
from serrano_py.core.containers import Maps, MapSpec, boxed
from serrano_py.core.dtypes import (
    FLOAT32,
    INT64,
    STRING,
    Array,
    DType,
    as_element_type,
    dtype_name,
    is_string,
)
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.strings import StringCastOperator

Keys = Sequence[int | str]


def key_type(keys: Keys) -> DType:
    return STRING if keys and isinstance(keys[0], str) else INT64


class ZipMapOperator(Operator):
    """A map for each row of x, from the `keys` to that row's elements. A vector is one row.

    The result holds the rows as they are. They become dictionaries when a caller gets them.
    """

    _is_quick = True

    def __init__(self, keys: Keys, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.keys = tuple(keys)
        self._spec = MapSpec(key_type(keys), FLOAT32, is_sequence=True)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if x.dtype != FLOAT32 or x.ndim not in (1, 2) or not fits(x.dims[-1], len(self.keys)):
            raise InputError(
                f"takes rows of {len(self.keys)} float32, one for each label,"
                f" not {x.dtype} {show(x.dims)}."
            )
        return [self._spec]

    def forward(self, x: Array) -> list[Array]:
        return [boxed(Maps(self.keys, x.reshape(-1, len(self.keys)).copy()), self._spec)]


def _one_map(spec: TensorSpec, key: DType) -> MapSpec:
    if not isinstance(spec, MapSpec) or spec.is_sequence or spec.key != key:
        raise InputError(f"takes a map with {dtype_name(key)} keys, not {spec}.")
    return spec


def _row(values: Array, positions: Iterable[int], length: int, absent: Any) -> Array:
    """One row of that `length` with the `values` at their `positions`. At -1 they are left out."""
    row = np.full(length + 1, absent, values.dtype)
    row[np.fromiter(positions, INT64, len(values))] = values
    return row[:length]


class DictVectorizerOperator(Operator):
    """One row of a map's values for the `keys`, with 0 or "" for those that it lacks."""

    _is_quick = True

    def __init__(self, keys: Keys, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.keys = tuple(keys)
        # A map has few of a vocabulary's keys, so it is the map's keys that are looked up.
        self._positions = {key: position for position, key in enumerate(keys)}
        is_repeating = len(self._positions) < len(keys)
        self._columns = [self._positions[key] for key in keys] if is_repeating else slice(None)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec((1, len(self.keys)), _one_map(x, key_type(self.keys)).element)]

    def forward(self, x: Array) -> list[Array]:
        own, (values,) = x.item().value
        positions = map(self._positions.get, own, itertools.repeat(-1))
        row = _row(values, positions, len(self.keys), "" if is_string(values.dtype) else 0)
        return [row[None, self._columns]]


class CastMapOperator(Operator):
    """One row of a map's values as the dtype `to`, in the order of its integer keys.

    With a `length` the keys are the positions, and the gaps hold 0. Strings are spelt as ONNX
    Runtime spells them: a float with six decimals, and a gap as "0.f".
    """

    def __init__(self, to: Any, length: int | None, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.to, self.length = as_element_type(to), length

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        _one_map(x, INT64)
        return [TensorSpec((1, self.length), self.to)]

    def forward(self, x: Array) -> list[Array]:
        own, (values,) = x.item().value
        if self.length is not None and min(own, default=0) < 0:
            raise InputError(f"a key is a position, and cannot be {min(own)}.")
        if is_string(values.dtype) and not is_string(self.to):
            (values,) = StringCastOperator(self.to).forward(values)
        elif is_string(self.to) and not is_string(values.dtype):
            values = np.array([f"{number:f}" for number in values.tolist()], STRING)
        if self.length is None:
            return [values.astype(self.to)[None, np.argsort(np.array(own, INT64))]]
        positions = [key if key < self.length else -1 for key in own]
        gap = "0.f" if is_string(self.to) else 0
        return [_row(values.astype(self.to), positions, self.length, gap)[None]]
