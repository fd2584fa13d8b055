"""Operators on ONNX's maps, with which tabular models begin and end. They have no gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from serrano_py.core.assumptions import fits, show
from serrano_py.core.containers import Maps, MapSpec, boxed
from serrano_py.core.dtypes import FLOAT32, INT64, STRING, Array, DType
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.specs import TensorSpec

Keys = Sequence[int | str]


def key_type(keys: Keys) -> DType:
    return STRING if keys and isinstance(keys[0], str) else INT64


class ZipMapOperator(Operator):
    """A map for each row of x, from the `keys` to that row's elements. A vector is one row.

    The result holds the rows as they are. They become dictionaries when a caller gets them.
    """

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
