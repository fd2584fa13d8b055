"""ONNX's sequences and optionals, which travel through a graph as one boxed element.

To the graph and the compiler such a value is a tensor of rank 0 and dtype `object`, so nothing
but the few operators that open it, and a model's feeds and results, has to know of it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from serrano_py.core.dtypes import Array, DType
from serrano_py.core.specs import ShapeLike, TensorSpec

OBJECT: DType = np.dtype(object)


class ContainerSpec(TensorSpec):
    """A list of tensors, or a tensor or list that may be absent. `rank` is theirs, if known."""

    __slots__ = ("element", "is_optional", "is_sequence", "rank")

    def __init__(
        self, element: DType, rank: int | None, is_sequence: bool, is_optional: bool
    ) -> None:
        self.dims, self.dtype = (), OBJECT
        self.element, self.rank = element, rank
        self.is_sequence, self.is_optional = is_sequence, is_optional

    def with_dims(self, dims: ShapeLike) -> TensorSpec:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ContainerSpec, (self.element, self.rank, self.is_sequence, self.is_optional)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ContainerSpec) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.__reduce__())

    def __repr__(self) -> str:
        tensor = f"{self.element}" + ("" if self.rank is None else f" of rank {self.rank}")
        return f"<{'optional ' * self.is_optional}{'sequence of ' * self.is_sequence}{tensor}>"


class Box(NamedTuple):
    """Nothing ever writes to the arrays in it, so boxes share them."""

    value: tuple[Array, ...] | Array | None
    spec: ContainerSpec


def boxed(value: tuple[Array, ...] | Array | None, spec: ContainerSpec) -> Array:
    array = np.empty((), OBJECT)
    array[()] = Box(value, spec)
    return array


def unboxed(array: Array) -> Any:
    """A result as its caller gets it: an array, a list of arrays of its own, or None."""
    if array.dtype != OBJECT:
        return array
    value = array.item().value
    return (
        [item.copy() for item in value]
        if isinstance(value, tuple)
        else value
        if value is None
        else value.copy()
    )


def tensors_in(value: Array | list[Array] | None) -> list[Array]:
    """The arrays in a result: a sequence's are its items, and an absent optional has none."""
    return value if isinstance(value, list) else [] if value is None else [value]


def either(a: TensorSpec, b: TensorSpec) -> TensorSpec | None:
    """What describes both, with the lengths that differ left open; None if nothing does."""
    if isinstance(a, ContainerSpec) and isinstance(b, ContainerSpec):
        if (a.element, a.is_sequence) != (b.element, b.is_sequence):
            return None
        rank = b.rank if a.rank is None else a.rank
        return ContainerSpec(a.element, rank, a.is_sequence, a.is_optional or b.is_optional)
    if (a.dtype, a.ndim) != (b.dtype, b.ndim):
        return None
    return a.with_dims([m if m == n else None for m, n in zip(a.dims, b.dims, strict=True)])
