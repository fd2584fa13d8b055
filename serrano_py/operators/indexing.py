"""Reading and writing a tensor at indices. A negative index counts from the end."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core.assumptions import all_fit, concrete, show
from serrano_py.core.dtypes import INT64, Array, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options
from serrano_py.core.settings import axis_in, integer, integers
from serrano_py.core.sizes import product
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import RangeOperator
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.operators.views import checked_shape
from serrano_py.scalar import numpy_form, primitives
from serrano_py.scalar.expression import Scalar

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def check_indices(indices: TensorSpec) -> None:
    if indices.dtype.kind not in "iu":
        raise InputError(f"indices must be integers, not {indices.dtype}.")


def wrapped(indices: Array, length: int) -> Array:
    """`indices` counted from the front, or an `InputError` for one that is out of range."""
    return numpy_form.checked_index(indices.astype(INT64), length)


class GatherOperator(Operator):
    """The slices of data at the indices along `axis`, like `np.take`."""

    index_inputs = (1,)
    moves_elements = True

    def __init__(self, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")

    def infer(self, data: TensorSpec, indices: TensorSpec) -> list[TensorSpec]:
        check_indices(indices)
        axis = axis_in(self.axis, data.ndim)
        return [TensorSpec(data.dims[:axis] + indices.dims + data.dims[axis + 1 :], data.dtype)]

    def forward(self, data: Array, indices: Array) -> list[Array]:
        return [data.take(wrapped(indices, data.shape[self.axis]), self.axis)]

    def gradient(
        self, inputs: list[Symbol], outputs: list[Symbol], upstream: list[Symbol]
    ) -> Gradients:
        data, indices = inputs
        return [ScatterAddOperator(data.lengths, self.axis)(upstream[0], indices), None]


class ScatterAddOperator(Operator):
    """Zeros of the given shape, plus each update at its index: the transpose of a gather."""

    symbolic_settings = ("shape",)
    index_inputs = (1,)

    def __init__(self, shape: Any, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.shape, self.axis = integers(shape, "shape"), integer(axis, "axis")

    def infer(self, updates: TensorSpec, indices: TensorSpec) -> list[TensorSpec]:
        result = TensorSpec(checked_shape(self.shape), updates.dtype)
        (wanted,) = GatherOperator(self.axis).infer(result, indices)
        if not all_fit(updates.dims, wanted.dims):
            raise InputError(f"the updates must be {show(wanted.dims)}, not {show(updates.dims)}.")
        return [result]

    def infer_open(self, updates: TensorSpec, indices: TensorSpec) -> list[TensorSpec]:
        return [unknown(updates.ndim - indices.ndim + 1, updates.dtype)]

    def forward(self, updates: Array, indices: Array) -> list[Array]:
        result, axis = np.zeros(self.shape, widened(updates.dtype)), self.axis % len(self.shape)
        places: Any = (*[slice(None)] * axis, wrapped(indices, self.shape[axis]))
        np.add.at(result, places, updates)
        return [result]

    def gradient(
        self, inputs: list[Symbol], outputs: list[Symbol], upstream: list[Symbol]
    ) -> Gradients:
        return [GatherOperator(self.axis)(upstream[0], inputs[1]), None]


class CheckedIndexOperator(ElementwiseOperator):
    """An index counted from the front of an axis of the given length, which it must lie in."""

    def formula(self, index: Scalar, length: Scalar) -> Scalar:
        return primitives.checked_index(index, length)


def flat_index(coordinates: list[Any], lengths: tuple[Any, ...]) -> Symbol:
    """The place of each element at `coordinates` in a flattened tensor of these lengths."""
    flat: Any = 0
    for coordinate, length in zip(coordinates, lengths, strict=True):
        flat = flat * length + CheckedIndexOperator()(coordinate, length)
    result: Symbol = flat
    return result


def positions(x: Symbol, axis: int, rank: int) -> Symbol:
    """0, 1, 2, ... along one axis of `x`, in a shape that broadcasts to the given rank."""
    steps = x.record(RangeOperator(x.lengths[axis], dtype=INT64), [])[0]
    return steps.reshape([x.lengths[axis], *[1] * (rank - axis - 1)])


class GatherNDOperator(Composite):
    """The slices of data at the coordinates on the last axis of the indices.

    The first `batch_dims` axes of the two correspond.
    """

    index_inputs = (1,)

    def __init__(self, batch_dims: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.batch_dims = integer(batch_dims, "batch_dims")

    def compose(self, data: Symbol, indices: Symbol) -> list[Symbol]:
        check_indices(indices.spec)
        shared = self.batch_dims
        depth = concrete(indices.spec.dims[-1]) if 0 <= shared < indices.ndim else None
        if not (
            depth
            and shared + depth <= data.ndim
            and all_fit(data.spec.dims[:shared], indices.spec.dims[:shared])
        ):
            raise InputError(f"cannot index {show(data.spec.dims)} by {show(indices.spec.dims)}.")
        coordinates = [positions(indices, axis, indices.ndim - 1) for axis in range(shared)]
        coordinates += [indices[..., axis] for axis in range(depth)]
        indexed, rest = data.lengths[: shared + depth], data.lengths[shared + depth :]
        rows = data.reshape([product(indexed), *rest])
        return [GatherOperator()(rows, flat_index(coordinates, indexed))]


class GatherElementsOperator(Composite):
    """One element of data for each index, which replaces its own coordinate along `axis`."""

    index_inputs = (1,)

    def __init__(self, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")

    def compose(self, data: Symbol, indices: Symbol) -> list[Symbol]:
        return [GatherOperator()(data.reshape(-1), element_index(data, indices, self.axis))]


def element_index(data: Symbol, indices: Symbol, axis: int) -> Symbol:
    """The place in the flattened `data` of each element that `indices` picks along `axis`."""
    check_indices(indices.spec)
    if indices.ndim != data.ndim:
        raise InputError(f"cannot index {show(data.spec.dims)} by {show(indices.spec.dims)}.")
    axis = axis_in(axis, data.ndim)
    coordinates = [
        indices if each == axis else positions(indices, each, data.ndim)
        for each in range(data.ndim)
    ]
    return flat_index(coordinates, data.lengths)


class NonZeroOperator(Operator):
    """The coordinates of the nonzero elements of x: a row for each axis, a column for each."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec((x.ndim, None), INT64)]

    def forward(self, x: Array) -> list[Array]:
        return [np.argwhere(x != 0).T]
