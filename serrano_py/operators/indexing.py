"""Reading and writing a tensor at indices. A negative index counts from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core.assumptions import all_fit, concrete, is_less, show
from serrano_py.core.dtypes import FLOAT32, INT64, Array
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import axis_in, integer, integers, number
from serrano_py.core.sizes import Dim, product
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.creation import FillOperator, RangeOperator
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.views import UnsqueezeOperator, checked_shape
from serrano_py.scalar import numpy_form, primitives
from serrano_py.scalar.expression import Scalar

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def check_indices(indices: TensorSpec) -> None:
    if indices.dtype.kind not in "iu":
        raise InputError(f"indices must be integers, not {indices.dtype}.")


def wrapped(indices: Array, length: int) -> Array:
    """`indices` counted from the front, or an `InputError` for one that is out of range."""
    return numpy_form.checked_index(numpy_form.as_index(indices), length)


class GatherOperator(Operator):
    """The slices of data at the indices along `axis`, like `np.take`."""

    _index_inputs = (1,)
    _moves_elements = True

    def __init__(self, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")

    def infer(self, data: TensorSpec, indices: TensorSpec) -> list[TensorSpec]:
        check_indices(indices)
        axis = axis_in(self.axis, data.ndim)
        return [TensorSpec(data.dims[:axis] + indices.dims + data.dims[axis + 1 :], data.dtype)]

    def forward(self, data: Array, indices: Array) -> list[Array]:
        if data.size:  # then NumPy checks the indices itself, and much faster
            try:
                return [data.take(numpy_form.as_index(indices), self.axis)]
            except IndexError:
                pass
        return [data.take(wrapped(indices, data.shape[self.axis]), self.axis)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        data, indices = inputs
        return [ScatterAddOperator(data.lengths, self.axis)(upstream[0], indices), None]


class ScatterOperator(Operator):
    """data, with each update put in, or combined with, the slice at its index along `axis`.

    The inputs are data, indices and updates. The `reduction` is "none" or one of `COMBINERS`, and
    updates of one index take effect in their order. Only composites use it, in their plans.
    """

    _index_inputs = (1,)

    def __init__(self, reduction: str, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.reduction, self.axis = reduction, axis

    def infer(self, data: TensorSpec, indices: TensorSpec, updates: TensorSpec) -> list[TensorSpec]:
        return [data]

    def forward(self, data: Array, indices: Array, updates: Array) -> list[Array]:
        result, axis = data.copy(), self.axis % data.ndim
        targets: Any = (*[slice(None)] * axis, wrapped(indices, data.shape[axis]))
        if self.reduction == "none":
            result[targets] = updates
        else:
            COMBINERS[self.reduction].at(result, targets, updates)
        return [result]


class ScatterAddOperator(Composite):
    """Zeros of the given shape, plus each update at its index: the transpose of a gather."""

    _symbolic_settings = ("shape",)
    _index_inputs = (1,)

    def __init__(self, shape: Any, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.shape, self.axis = integers(shape, "shape"), integer(axis, "axis")

    def infer(self, updates: TensorSpec, indices: TensorSpec) -> list[TensorSpec]:
        result = TensorSpec(checked_shape(self.shape), updates.dtype)
        (wanted,) = GatherOperator(self.axis).infer(result, indices)
        if not all_fit(updates.dims, wanted.dims):
            raise InputError(f"the updates must be {show(wanted.dims)}, not {show(updates.dims)}.")
        return [result]

    def _infer_open(self, updates: TensorSpec, indices: TensorSpec) -> list[TensorSpec]:
        return [unknown(updates.ndim - indices.ndim + 1, updates.dtype)]

    def compose(self, updates: Symbol, indices: Symbol) -> list[Symbol]:
        terms = widen(updates)
        (zeros,) = terms.record(FillOperator(self.shape, 0, terms.dtype), [])
        return [ScatterOperator("add", self.axis)(zeros, indices, terms).astype(updates.dtype)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [GatherOperator(self.axis)(upstream[0], inputs[1]), None]


class CheckedIndexOperator(ElementwiseOperator):
    """An index counted from the front of an axis of the given length, which it must lie in."""

    def formula(self, index: Scalar, length: Scalar) -> Scalar:
        return primitives.checked_index(index, length)

    def _type_numbers(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs  # the length need not fit in the type of the index


class CheckedClassOperator(Operator):
    """Integers as int64, each of which must name one of `count` classes: none counts from the end.

    The `noun` is what a message calls one of them.
    """

    _symbolic_settings = ("count",)
    _index_inputs = (0,)

    def __init__(self, count: Any, noun: str, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.count, self.noun = integer(count, "count"), noun

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(x.dims, INT64)]

    _infer_open = infer

    def forward(self, x: Array) -> list[Array]:
        if (outside := (x < 0) | (x >= self.count)).any():
            raise InputError(numpy_form.no_class(self.noun, x[outside][0], self.count))
        return [x]


def flat_index(coordinates: list[Any], lengths: tuple[Any, ...]) -> Symbol:
    """The offset of each element at `coordinates` in a flattened tensor of these lengths."""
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

    _takes_strings = True
    _index_inputs = (1,)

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

    _takes_strings = True
    _index_inputs = (1,)

    def __init__(self, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")

    def compose(self, data: Symbol, indices: Symbol) -> list[Symbol]:
        return [GatherOperator()(data.reshape(-1), element_index(data, indices, self.axis))]


def element_index(data: Symbol, indices: Symbol, axis: int) -> Symbol:
    """The offset in the flattened `data` of each element that `indices` picks along `axis`."""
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
        found = np.flatnonzero(x.astype(bool, copy=False))
        if x.ndim < 2:
            return [found[None][: x.ndim]]
        return [np.stack(np.unravel_index(found, x.shape))]


class OneHotOperator(Composite):
    """A new `axis` of length `depth` that is 1 at each index and 0 elsewhere, in float32.

    An optional second input, [off, on], gives other values and their dtype. A negative index counts
    from the end, and one that is out of range is off throughout.
    """

    _symbolic_settings = ("depth",)
    _index_inputs = (0,)

    def __init__(self, depth: Any, axis: int = -1, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        depth = number(depth, "depth")
        # ONNX allows a depth of any numeric type, and truncates it.
        whole = int(depth) if isinstance(depth, float) and math.isfinite(depth) else depth
        self.depth, self.axis = integer(whole, "depth"), integer(axis, "axis")

    def infer(self, indices: TensorSpec, values: TensorSpec | None = None) -> list[TensorSpec]:
        if is_less(self.depth, 0):
            raise InputError(f"depth cannot be negative, as {show(self.depth)} is.")
        return [self._result(indices, values, self.depth)]

    def _infer_open(
        self, indices: TensorSpec, values: TensorSpec | None = None
    ) -> list[TensorSpec]:
        return [self._result(indices, values, None)]

    def _result(
        self, indices: TensorSpec, values: TensorSpec | None, depth: Dim | None
    ) -> TensorSpec:
        if values is not None and not all_fit(values.dims, (2,)):
            raise InputError(f"the values are [off, on], of shape (2,), not {show(values.dims)}.")
        axis = axis_in(self.axis, indices.ndim + 1)
        dims = [*indices.dims[:axis], depth, *indices.dims[axis:]]
        return TensorSpec(dims, FLOAT32 if values is None else values.dtype)

    def compose(self, indices: Symbol, values: Symbol | None = None) -> list[Symbol]:
        axis, where = axis_in(self.axis, indices.ndim + 1), WhereOperator()
        depth = indices.graph.lift(self.depth).reshape(()).astype(INT64)
        classes = RangeOperator(depth)().reshape([depth, *[1] * (indices.ndim - axis)])
        chosen = UnsqueezeOperator(axis)(indices.astype(INT64))
        is_on = where(chosen < 0, chosen + depth, chosen) == classes
        return [is_on.astype(FLOAT32) if values is None else where(is_on, values[1], values[0])]
