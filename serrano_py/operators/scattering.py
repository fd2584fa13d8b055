"""Writing updates into a copy of a tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core import inference
from serrano_py.core.assumptions import fits, show
from serrano_py.core.dtypes import BOOL, FLOAT64, INT64, Array, is_float, widened
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Gradients, Operator, Options
from serrano_py.core.settings import integer, one_of
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import zeros_like
from serrano_py.operators.indexing import GatherNDOperator, check_indices, element_index, wrapped

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_REDUCTIONS = ("none", *_COMBINERS, "mean")


class ScatterNDOperator(Operator):
    """data, with an update put in, or combined with, the slice at each tuple of coordinates."""

    _index_inputs = (1,)

    def __init__(self, reduction: str = "none", **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.reduction = one_of(reduction, "reduction", *_REDUCTIONS)

    def infer(self, data: TensorSpec, indices: TensorSpec, updates: TensorSpec) -> list[TensorSpec]:
        check_indices(indices)
        depth = _depth(data, indices, updates)
        if not (indices.ndim and 0 <= depth <= data.ndim and fits(indices.dims[-1], depth)):
            raise InputError(
                f"cannot put {show(updates.dims)} at {show(indices.dims)} in {show(data.dims)}."
            )
        check_shape(updates, "the updates", *indices.dims[:-1], *data.dims[depth:])
        if updates.dtype != data.dtype:
            raise InputError(f"cannot update {data.dtype} with {updates.dtype}.")
        if self.reduction == "mean" and data.dtype == BOOL:
            raise InputError("cannot take the mean of bool.")
        return [data]

    def forward(self, data: Array, indices: Array, updates: Array) -> list[Array]:
        # Under a new first axis, a tuple of no coordinates is no special case.
        places: Any = (
            np.zeros(indices.shape[:-1], INT64),
            *map(wrapped, np.moveaxis(indices, -1, 0), data.shape),
        )
        if self.reduction == "mean":
            return [_mean(data[None], places, updates)[0]]
        if self.reduction == "none":
            result = data[None].copy()
            result[places] = updates
        else:
            result = data[None].astype(widened(data.dtype))
            _COMBINERS[self.reduction].at(result, places, updates.astype(result.dtype))
        return [result[0]]

    def gradient(
        self, inputs: list[Symbol], outputs: list[Symbol], upstream: list[Symbol]
    ) -> Gradients:
        if self.reduction not in ("none", "add"):
            raise ModelError(f"{inference.title(self)} has no gradient with {self.reduction!r}.")
        (data, indices, updates), (g,) = inputs, upstream
        depth = _depth(data.spec, indices.spec, updates.spec)
        indices = indices.reshape([*indices.lengths[:-1], depth])
        kept = g if self.reduction == "add" else self(g, indices, zeros_like(updates))
        return [kept, None, GatherNDOperator()(g, indices)]


def _depth(data: TensorSpec, indices: TensorSpec, updates: TensorSpec) -> int:
    """How many coordinates a tuple has. The ranks say so even while the lengths are open."""
    return data.ndim + indices.ndim - 1 - updates.ndim


def _mean(data: Array, places: Any, updates: Array) -> Array:
    """Each term is divided before it is added, so that no sum overflows where the mean does not."""
    counts = np.ones(data.shape, INT64)
    np.add.at(counts, places, 1)
    if is_float(data.dtype):
        result: Array = data.astype(FLOAT64) / counts
        np.add.at(result, places, updates.astype(FLOAT64) / counts[places])
        return result
    exact = data.astype(object)
    np.add.at(exact, places, updates.astype(object))
    return np.asarray(exact // counts.astype(object), data.dtype)


class ScatterElementsOperator(Composite):
    """data, with each update at its own coordinates, but for its index along `axis`."""

    _index_inputs = (1,)

    def __init__(self, axis: int = 0, reduction: str = "none", **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")
        self.reduction = one_of(reduction, "reduction", *_REDUCTIONS)

    def compose(self, data: Symbol, indices: Symbol, updates: Symbol) -> list[Symbol]:
        check_shape(updates.spec, "the updates", *indices.spec.dims)
        places = element_index(data, indices, self.axis)[..., None]
        flat = ScatterNDOperator(self.reduction)(data.reshape(-1), places, updates)
        return [flat.reshape(data.lengths)]
