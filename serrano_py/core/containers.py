"""ONNX's sequences, optionals and maps, which travel through a graph as one boxed element.

To the graph and the compiler such a value is a tensor of rank 0 and dtype `object`, so nothing
but the few operators that open it, and a model's feeds and results, has to know of it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from serrano_py.core.dtypes import FLOAT32, STRING, Array, DType, dtype_name, is_string
from serrano_py.core.specs import ShapeLike, TensorSpec

OBJECT: DType = np.dtype(object)
_BYTES_PER_ENTRY = 64  # of a dictionary, with the number that it holds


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
        tensor = dtype_name(self.element) + ("" if self.rank is None else f" of rank {self.rank}")
        return f"<{'optional ' * self.is_optional}{'sequence of ' * self.is_sequence}{tensor}>"


class MapSpec(ContainerSpec):
    """A dictionary from `key` to single `element`s, or a list of such dictionaries."""

    __slots__ = ("key",)

    def __init__(self, key: DType, element: DType, is_sequence: bool) -> None:
        super().__init__(element, 0, is_sequence, is_optional=False)
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return MapSpec, (self.key, self.element, self.is_sequence)

    def __repr__(self) -> str:
        kind = "sequence of maps" if self.is_sequence else "map"
        return f"<{kind} from {dtype_name(self.key)} to {dtype_name(self.element)}>"


class Maps(NamedTuple):
    """Maps that have the same `keys`, with a row of `values` for each. One map is one row."""

    keys: tuple[Any, ...]
    values: Array


class Box(NamedTuple):
    """Nothing ever writes to the arrays in it, so boxes share them."""

    value: tuple[Array, ...] | Maps | Array | None
    spec: ContainerSpec


def boxed(value: tuple[Array, ...] | Maps | Array | None, spec: ContainerSpec) -> Array:
    array = np.empty((), OBJECT)
    array[()] = Box(value, spec)
    return array


def unboxed(array: Array) -> Any:
    """A result as its caller gets it: an array, a dictionary, a list of either, or None.

    What was in a box is copied, and strings come as an array of objects.
    """
    kind = array.dtype.kind
    if kind != "O":
        return array.astype(OBJECT) if kind == "T" else array
    value, spec = array.item()
    if isinstance(value, Maps):
        maps = _dictionaries(*value)
        return maps if spec.is_sequence else maps[0]
    if isinstance(value, tuple):
        return [*map(_own, value)]
    return None if value is None else _own(value)


def _dictionaries(keys: tuple[Any, ...], values: Array) -> list[dict[Any, Any]]:
    """Many small ones take half the time if a blank one is copied, and filled key by key."""
    if len(values) < 4 * len(keys):
        return [dict(zip(keys, row)) for row in values.tolist()]  # noqa: B905
    blank = dict.fromkeys(keys)
    maps = [blank.copy() for _ in range(len(values))]
    for key, column in zip(keys, values.T.tolist(), strict=True):
        for each, value in zip(maps, column, strict=True):
            each[key] = value
    return maps


def _own(array: Array) -> Array:
    return array.astype(OBJECT) if is_string(array.dtype) else array.copy()


def tensors_in(value: Any) -> list[Array]:
    """The tensors in a result: a sequence's items, the values of maps, or none if it is absent."""
    items = value if isinstance(value, list) else [] if value is None else [value]
    if items and isinstance(items[0], dict):
        return [np.array([[*each.values()] for each in items], FLOAT32)]
    return [x.astype(STRING) if x.dtype == OBJECT else x for x in items]


def nbytes_of(value: Any) -> int:
    """Roughly the memory of a feed or a result, in the form that a caller has it in."""
    if isinstance(value, dict):
        return _BYTES_PER_ENTRY * len(value)
    if not isinstance(value, list):
        return 0 if value is None else int(value.nbytes)
    is_maps = value and isinstance(value[0], dict)  # which all have the same keys
    return len(value) * nbytes_of(value[0]) if is_maps else sum(map(nbytes_of, value))


def either(a: TensorSpec, b: TensorSpec) -> TensorSpec | None:
    """What describes both, with the lengths that differ left open; None if nothing does."""
    if isinstance(a, MapSpec) or isinstance(b, MapSpec):
        return a if a == b else None
    if isinstance(a, ContainerSpec) and isinstance(b, ContainerSpec):
        if (a.element, a.is_sequence) != (b.element, b.is_sequence):
            return None
        rank = b.rank if a.rank is None else a.rank
        return ContainerSpec(a.element, rank, a.is_sequence, a.is_optional or b.is_optional)
    if (a.dtype, a.ndim) != (b.dtype, b.ndim):
        return None
    return a.with_dims([m if m == n else None for m, n in zip(a.dims, b.dims, strict=True)])
