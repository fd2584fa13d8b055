"""What is known of a tensor before it has values."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

from serrano_py.core import sizes
from serrano_py.core.assumptions import name_of
from serrano_py.core.dtypes import DType, as_element_type, dtype_name
from serrano_py.core.errors import InputError
from serrano_py.core.sizes import Dim, Dims, Size

Shape: TypeAlias = tuple[int | str | None, ...]
ShapeLike: TypeAlias = Iterable[SupportsIndex | str | Size | None]

MAX_RANK = 32
_SEQUENCES = (tuple, list, Iterable)  # the abstract class is slow to test for, so it comes last


class TensorSpec:
    """A shape and a dtype. An axis is an int, a name such as `"batch"`, or None for unknown."""

    __slots__ = ("dims", "dtype")

    def __init__(self, shape: ShapeLike, dtype: Any) -> None:
        if isinstance(shape, str) or not isinstance(shape, _SEQUENCES):
            raise InputError(f"a shape is a sequence of axes, such as ({shape!r},), not {shape!r}.")
        self.dims: Dims = tuple(map(_as_dim, shape))
        self.dtype: DType = as_element_type(dtype)
        if len(self.dims) > MAX_RANK:
            raise InputError(f"a tensor has at most {MAX_RANK} axes, not {len(self.dims)}.")

    @property
    def shape(self) -> Shape:
        return tuple(map(name_of, self.dims))

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return sizes.product(self.dims)

    def with_dims(self, dims: ShapeLike) -> TensorSpec:
        return TensorSpec(dims, self.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and (self.shape, self.dtype) == (
            other.shape,
            other.dtype,
        )

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorSpec, (self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {dtype_name(self.dtype)!r})"


def unknown(rank: int, dtype: DType) -> TensorSpec:
    """A tensor whose lengths depend on data."""
    return TensorSpec([None] * rank, dtype)


def _as_dim(axis: SupportsIndex | str | Size | None) -> Dim:
    if isinstance(axis, Size) or (type(axis) is int and axis >= 0):
        return axis
    axis = getattr(axis, "axis_name", axis)  # a symbol's open axis stands for its name, or None
    if axis is None or isinstance(axis, str):
        return sizes.variable(None if axis is None else str(axis))
    try:
        length = operator.index(axis)
    except TypeError:
        raise InputError(f"an axis is an int, a name or None, not {axis!r}.") from None
    if length < 0:
        raise InputError(f"an axis cannot have the length {length}.")
    return length
