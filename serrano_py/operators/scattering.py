"""Writing updates into a copy of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np

from serrano_py.core.assumptions import fits, show
from serrano_py.core.dtypes import BOOL, FLOAT64, INT64, DType, is_float, widened
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Gradients, Options, Symbols
from serrano_py.core.settings import integer, one_of
from serrano_py.core.sizes import product
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.creation import FillOperator, RangeOperator, zeros_like
from serrano_py.operators.exponents import chained_and_scaled, exponent_near, magnitude_of, scaled
from serrano_py.operators.indexing import (
    COMBINERS,
    GatherNDOperator,
    ScatterOperator,
    check_indices,
    element_index,
    flat_index,
)
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.reductions import split_factors
from serrano_py.operators.views import BroadcastOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_REDUCTIONS = ("none", *COMBINERS, "mean")


class ScatterNDOperator(Composite):
    """data, with an update put in, or combined with, the slice at each tuple of coordinates.

    The inputs are data, indices whose last axis holds the coordinates, and updates. The `reduction`
    is "none", "add", "mul", "max", "min" or "mean", and data takes part in it. With "none" the last
    update of an element wins, and alone gets a gradient. Ties for an extreme share it.
    """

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

    def compose(self, data: Symbol, indices: Symbol, updates: Symbol) -> list[Symbol]:
        if self.reduction == "mean":
            return [_mean(Targets(data, indices, updates), data, updates).astype(data.dtype)]
        depth = _depth(data.spec, indices.spec, updates.spec)
        indexed, rest = data.lengths[:depth], data.lengths[depth:]
        if depth == 0:
            (targets,) = data.record(FillOperator(indices.lengths[:-1], 0, INT64), [])
        else:
            coordinates = [indices[..., axis] for axis in range(depth)]
            targets = coordinates[0] if depth == 1 else flat_index(coordinates, indexed)
        rows = data.reshape([product(indexed), *rest])
        if self.reduction != "none":
            rows, updates = widen(rows), widen(updates)
        result = ScatterOperator(self.reduction)(rows, targets, updates)
        return [result.astype(data.dtype).reshape(data.lengths)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (data, indices, updates), (y,), (g,) = inputs, outputs, upstream
        targets, where = Targets(data, indices, updates), WhereOperator()
        match self.reduction:
            case "none":
                kept = self(g, indices, zeros_like(updates))
                return [kept, None, where(targets.is_last(), targets.read(g), 0)]
            case "add" | "mean":
                g = g if self.reduction == "add" else widen(g) / targets.counts(widened(g.dtype))
                return [g, None, targets.read(g)]
            case "mul":
                for_data, for_updates = _products_of_others(targets, data, updates)
                return [
                    chained_and_scaled(g, *for_data),
                    None,
                    chained_and_scaled(targets.read(g), *for_updates),
                ]
        stays = (data == y) | (data != data)
        wins = (updates == targets.read(y)) | (updates != updates)
        share = widen(g) / targets.added(stays, wins, widened(g.dtype))
        return [where(stays, share, 0), None, where(wins, targets.read(share), 0)]


class Targets:
    """The targets of the updates of a `ScatterND`, and what its gradient needs to know of them."""

    def __init__(self, data: Symbol, indices: Symbol, updates: Symbol) -> None:
        self._data, self._depth = data, _depth(data.spec, indices.spec, updates.spec)
        self.indices = indices.reshape([*indices.lengths[:-1], self._depth])

    def read(self, x: Symbol) -> Symbol:
        """For each update, the slice of `x` at its target."""
        if not self._depth:
            return BroadcastOperator([*self.indices.lengths[:-1], *x.lengths])(x)
        return GatherNDOperator()(x, self.indices)

    def added(self, data: Symbol, updates: Symbol, dtype: DType) -> Symbol:
        return ScatterNDOperator("add")(data.astype(dtype), self.indices, updates.astype(dtype))

    def counts(self, dtype: DType) -> Symbol:
        """How many terms each target has, data's included, in a shape that broadcasts to data."""
        ones = self._for_each_target(1, dtype)
        return self.added(ones, self.read(ones), dtype)

    def exponents(self, updates: Symbol) -> Symbol:
        """Powers of two to take out of `updates`, so that no target's product leaves the range.

        Sorted by target, the updates of each are a run of factors, as `split_factors` needs.
        """
        targets = self.read(_numbered(self._for_each_target(0, INT64))).ravel()
        rows = updates.reshape([targets.size, *self._data.lengths[self._depth :]])
        _, exponents = split_factors(rows[order := targets.argsort()], 0)
        return exponents[order.argsort()].reshape(updates.lengths)

    def is_last(self) -> Symbol:
        """Whether no later update has the same target, in a shape that broadcasts to updates."""
        nobody = self._for_each_target(-1, INT64)
        numbers = _numbered(self.read(nobody))
        return self.read(ScatterNDOperator("max")(nobody, self.indices, numbers)) == numbers

    def _for_each_target(self, value: int, dtype: DType) -> Symbol:
        data, depth = self._data, self._depth
        shape = [*data.lengths[:depth], *[1] * (data.ndim - depth)]
        return data.record(FillOperator(shape, value, dtype), [])[0]


def _numbered(x: Symbol) -> Symbol:
    """0, 1, 2, ... in the shape of `x`."""
    return x.record(RangeOperator(x.size, dtype=INT64), [])[0].reshape(x.lengths)


def _products_of_others(
    targets: Targets, data: Symbol, updates: Symbol
) -> list[tuple[Symbol, Symbol]]:
    """For each factor, the product of the others at its target, as a mantissa and an exponent.

    It is the whole product over the factor, with zeros, infinities and NaNs left out of both, and
    then put back. Where there is exactly one such other factor it enters as itself, and not as a
    literal, so second derivatives hold too.
    """
    where, factors = WhereOperator(), [x.astype(FLOAT64) for x in (data, updates)]
    exponents = [exponent_near(magnitude_of(factors[0])), targets.exponents(factors[1])]
    is_finite = [abs(x) < math.inf for x in factors]
    mantissas = [
        where(finite & (x != 0), scaled(x, -e), where(x < 0, -1, 1).astype(FLOAT64))
        for x, e, finite in zip(factors, exponents, is_finite, strict=True)
    ]

    def of_others(terms: Sequence[Symbol], dtype: DType) -> list[Symbol]:
        total = targets.added(terms[0], terms[1], dtype)
        return [total - terms[0].astype(dtype), targets.read(total) - terms[1].astype(dtype)]

    whole = ScatterNDOperator("mul")(mantissas[0], targets.indices, mantissas[1])
    others = [whole / mantissas[0], targets.read(whole) / mantissas[1]]
    zeros = of_others([x == 0 for x in factors], INT64)
    one_zero = of_others([where(x == 0, x, 0) for x in factors], FLOAT64)
    others = [
        x * where(count == 0, 1, where(count == 1, zero, 0))
        for x, count, zero in zip(others, zeros, one_zero, strict=True)
    ]
    # The signs are in the mantissas, so a sum of sizes is inf or NaN just as their product is.
    sizes = [where(finite, 0, abs(x)) for x, finite in zip(factors, is_finite, strict=True)]
    size = targets.added(sizes[0], sizes[1], FLOAT64)
    counts = of_others([~each for each in is_finite], INT64)
    others = [
        x * where(count == 0, 1, total)
        for x, count, total in zip(others, counts, [size, targets.read(size)], strict=True)
    ]
    return list(zip(others, of_others(exponents, INT64), strict=True))


def _depth(data: TensorSpec, indices: TensorSpec, updates: TensorSpec) -> int:
    """How many coordinates a tuple has. The ranks say so even while the lengths are open."""
    return data.ndim + indices.ndim - 1 - updates.ndim


def _mean(targets: Targets, data: Symbol, updates: Symbol) -> Symbol:
    """Each term is divided before it is added, so that no sum overflows where the mean does not."""
    dtype = FLOAT64 if is_float(data.dtype) else data.dtype if data.dtype == np.uint64 else INT64
    counts = targets.counts(dtype)
    a, b, divisors = data.astype(dtype), updates.astype(dtype), targets.read(counts)
    if is_float(dtype):
        return targets.added(a / counts, b / divisors, dtype)
    remainders = targets.added(a % counts, b % divisors, dtype)
    return targets.added(a // counts, b // divisors, dtype) + remainders // counts


class ScatterElementsOperator(Composite):
    """data, with each update at its own coordinates, but for its index along `axis`.

    The indices have the shape of the updates. The `reduction` is as in `ScatterNDOperator`.
    """

    _index_inputs = (1,)

    def __init__(self, axis: int = 0, reduction: str = "none", **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")
        self.reduction = one_of(reduction, "reduction", *_REDUCTIONS)

    def compose(self, data: Symbol, indices: Symbol, updates: Symbol) -> list[Symbol]:
        check_shape(updates.spec, "the updates", *indices.spec.dims)
        # In a vector the indices are the offsets already, and the scatter checks them itself.
        is_flat = data.ndim == indices.ndim == 1 and self.axis in (0, -1)
        targets = indices if is_flat else element_index(data, indices, self.axis)
        flat = ScatterNDOperator(self.reduction)(data.reshape(-1), targets[..., None], updates)
        return [flat.reshape(data.lengths)]
