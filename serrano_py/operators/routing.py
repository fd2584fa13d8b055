"""Dealing the rows of a tensor out to several, and merging them again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np

from serrano_py.core import settings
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
from serrano_py.operators.joining import ConcatOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def _rows(data: Symbol, indices: Symbol) -> Symbol:
    """`data` with one row for each of the `indices`, whose shape its own begins with."""
    check_indices(indices.spec)
    if not all_fit(data.spec.dims[: indices.ndim], indices.spec.dims):
        raise InputError(
            f"the shape of the data, {show(data.spec.dims)}, must begin with that of its indices,"
            f" {show(indices.spec.dims)}."
        )
    return data.reshape((product(indices.lengths), *data.lengths[indices.ndim :]))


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

    def compose(self, *inputs: Symbol) -> list[Symbol]:
        count, odd = divmod(len(inputs), 2)
        if odd or not count:
            raise InputError(f"takes indices and then as many data, not {len(inputs)} inputs.")
        indices, data = inputs[:count], inputs[count:]
        rows = list(map(_rows, data, indices))
        blank = data[0].record(FillOperator((1, *rows[0].lengths[1:]), 0, rows[0].dtype), [])
        targets = ConcatOperator()(*(each.astype(INT64).reshape(-1) for each in indices))
        return [GatherOperator()(ConcatOperator()(*rows, *blank), LastWriterOperator()(targets))]


class LastWriterOperator(Operator):
    """For each row up to the largest of the targets, the last index that names it, or -1."""

    def infer(self, targets: TensorSpec) -> list[TensorSpec]:
        return [unknown(1, INT64)]

    def forward(self, targets: Array) -> list[Array]:
        if targets.min(initial=0) < 0:
            raise InputError(f"an index cannot be negative, as {targets.min()} is.")
        writers = np.full(targets.max(initial=-1) + 1, -1)
        np.maximum.at(writers, targets, np.arange(targets.size))
        return [writers]
