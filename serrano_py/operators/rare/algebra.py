"""Determinants, running products and distinct values."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from serrano_py.core.assumptions import fits, show
from serrano_py.core.dtypes import FLOAT64, INT64, Array, is_float, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options
from serrano_py.core.settings import axis_in, integer
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.joining import with_length
from serrano_py.operators.normalization import check_float
from serrano_py.operators.rare.base import RareOperator


class DetOperator(RareOperator):
    """The determinant of each matrix on the last two axes."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_float(x)
        if x.ndim < 2 or not fits(x.dims[-1], x.dims[-2]):
            raise InputError(f"takes square matrices, not {show(x.dims)}.")
        return [x.with_dims(x.dims[:-2])]

    def forward(self, x: Array) -> list[Array]:
        return [np.linalg.det(x.astype(FLOAT64))]


class CumProdOperator(RareOperator):
    """Running products along `axis`, with the settings of `CumSumOperator`."""

    _symbolic_settings = ("axis",)

    def __init__(
        self, axis: Any, exclusive: bool, reverse: bool, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")
        self.exclusive, self.reverse = bool(exclusive), bool(reverse)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        axis_in(self.axis, x.ndim)
        return [x]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [x]

    def forward(self, x: Array) -> list[Array]:
        step = -1 if self.reverse else 1
        lines = np.moveaxis(x.astype(FLOAT64) if is_float(x.dtype) else x, self.axis, 0)[::step]
        products = np.cumulative_prod(lines, axis=0, include_initial=self.exclusive)
        return [np.moveaxis(products[: len(lines)][::step], 0, self.axis)]


class UniqueOperator(RareOperator):
    """The distinct elements, or slices along `axis`, in ascending order or as they first occur.

    Then where each first occurs, which of them each element of x is, and how often each occurs.
    """

    def __init__(self, axis: int | None, sorted: bool, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.axis, self.sorted = None if axis is None else integer(axis, "axis"), bool(sorted)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        x = x.with_dims([x.size]) if self.axis is None else x
        axis = axis_in(self.axis or 0, x.ndim)
        values = with_length(x, axis, None)
        each = TensorSpec([values.dims[axis]], INT64)
        return [values, each, TensorSpec([x.dims[axis]], INT64), each]

    def forward(self, x: Array) -> list[Array]:
        _, first, inverse, counts = np.unique(
            x.astype(widened(x.dtype)), True, True, True, self.axis
        )
        order = np.arange(len(first)) if self.sorted else first.argsort()
        first = first[order]
        return [x.take(first, self.axis), first, order.argsort()[inverse.ravel()], counts[order]]
