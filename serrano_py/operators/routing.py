"""Dealing the rows of a tensor out to several, and merging them again.

Data decides the shapes of these results, so a plan calls each operator's NumPy form. That form and
the inference are written out, since deriving them from `compose` builds a graph at every call.
Gradients and saved files still come from `compose`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar, Unpack

import numpy as np

from serrano_py.core import inference, settings
from serrano_py.core.assumptions import all_fit, show
from serrano_py.core.dtypes import INT64, Array
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, Options
from serrano_py.core.sizes import product
from serrano_py.core.specs import Shape, ShapeLike, TensorSpec, unknown
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import FillOperator
from serrano_py.operators.indexing import (
    CheckedClassOperator,
    GatherOperator,
    NonZeroOperator,
    check_indices,
)
from serrano_py.operators.joining import ConcatOperator, with_length
from serrano_py.operators.views import BroadcastOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


Input = TypeVar("Input")


def _some_rows(data: TensorSpec, indices: TensorSpec) -> TensorSpec:
    """Any number of the rows of `data`, which has one for each of the `indices`."""
    check_indices(indices)
    if not all_fit(data.dims[: indices.ndim], indices.dims):
        raise InputError(
            f"the shape of the data, {show(data.dims)}, must begin with that of its indices,"
            f" {show(indices.dims)}."
        )
    return data.with_dims([None, *data.dims[indices.ndim :]])


def _rows(data: Symbol, indices: Symbol) -> Symbol:
    """`data` with one row for each of the `indices`, whose shape its own begins with."""
    _some_rows(data.spec, indices.spec)
    return data.reshape((product(indices.lengths), *data.lengths[indices.ndim :]))


def _array_rows(data: Array, indices: Array) -> Array:
    return data.reshape(indices.size, *data.shape[indices.ndim :])


def _indices_and_data(inputs: Sequence[Input]) -> tuple[Sequence[Input], Sequence[Input]]:
    count, odd = divmod(len(inputs), 2)
    if odd or not count:
        raise InputError(f"takes indices and then as many data, not {len(inputs)} inputs.")
    return inputs[:count], inputs[count:]


def _row_count(targets: Array) -> int:
    """The length that has a row for each of the `targets`."""
    if targets.min(initial=0) < 0:
        raise InputError(f"an index cannot be negative, as {targets.min()} is.")
    return int(targets.max(initial=-1)) + 1


class DynamicPartitionOperator(Composite):
    """For each p below `num_partitions`, data[partitions == p]. Any other p is an `InputError`."""

    _index_inputs = (1,)

    def __init__(self, num_partitions: int, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.num_partitions = settings.integer(num_partitions, "num_partitions")
        if not isinstance(self.num_partitions, int) or self.num_partitions < 1:
            raise InputError(
                f"DynamicPartition: num_partitions is a positive int, not {num_partitions!r}."
            )

    def infer(self, data: TensorSpec, partitions: TensorSpec) -> list[TensorSpec]:
        return [_some_rows(data, partitions) for _ in range(self.num_partitions)]

    def forward(self, data: Array, partitions: Array) -> list[Array]:
        rows = np.ascontiguousarray(_array_rows(data, partitions))  # or each `compress` would copy
        (owners,) = CheckedClassOperator(self.num_partitions, "partition").forward(
            partitions.ravel()
        )
        return [rows.compress(owners == partition, 0) for partition in range(self.num_partitions)]

    def compose(self, data: Symbol, partitions: Symbol) -> list[Symbol]:
        rows = _rows(data, partitions)
        owners = CheckedClassOperator(self.num_partitions, "partition")(partitions.reshape(-1))
        return [
            GatherOperator()(rows, NonZeroOperator()(owners == partition)[0])
            for partition in range(self.num_partitions)
        ]


class DynamicStitchOperator(Composite):
    """result[indices[n]] = data[n], of n tensors of indices followed by n tensors of data.

    Later writes win, and they alone get a gradient. A row that nothing writes is zero.
    """

    def output_shape(self, shapes: Sequence[ShapeLike]) -> list[Shape] | None:
        typed = settings.replace(self, _index_inputs=tuple(range(len(shapes) // 2)))
        return Operator.output_shape(typed, shapes)

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        indices, data = _indices_and_data(inputs)
        rows = [
            with_length(_some_rows(each, targets), 0, targets.size)
            for each, targets in zip(data, indices, strict=True)
        ]
        return [with_length(ConcatOperator().infer(*rows)[0], 0, None)]

    def forward(self, *inputs: Array) -> list[Array]:
        indices, data = _indices_and_data(inputs)
        rows = list(map(_array_rows, data, indices))
        targets = [each.astype(INT64, copy=False).ravel() for each in indices]
        # Through `inference`, so that an index too large for the memory is refused.
        blank = BroadcastOperator((max(map(_row_count, targets)), *rows[0].shape[1:]))
        result = inference.forward(blank, [np.zeros((), rows[0].dtype)])[0].copy()
        for places, written in zip(targets, rows, strict=True):
            result[places] = written
        return [result]

    def compose(self, *inputs: Symbol) -> list[Symbol]:
        indices, data = _indices_and_data(inputs)
        rows = list(map(_rows, data, indices))
        blank = data[0].record(FillOperator((1, *rows[0].lengths[1:]), 0, rows[0].dtype), [])
        targets = ConcatOperator()(*(each.astype(INT64).reshape(-1) for each in indices))
        return [GatherOperator()(ConcatOperator()(*rows, *blank), LastWriterOperator()(targets))]


class LastWriterOperator(Operator):
    """For each row up to the largest of the targets, the last index that names it, or -1."""

    def infer(self, targets: TensorSpec) -> list[TensorSpec]:
        return [unknown(1, INT64)]

    def forward(self, targets: Array) -> list[Array]:
        writers = np.full(_row_count(targets), -1)
        np.maximum.at(writers, targets, np.arange(targets.size))
        return [writers]
