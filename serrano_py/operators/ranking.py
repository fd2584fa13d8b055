"""Finding the largest and the smallest elements along an axis, sorting, and searching."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from serrano_py.core.assumptions import is_equal, is_less, show
from serrano_py.core.dtypes import FLOAT64, INT64, Array, is_float, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import axis_in, integer
from serrano_py.core.sizes import Dim, product
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.indexing import ScatterAddOperator, element_index
from serrano_py.operators.joining import with_length


class ArgExtreme(Operator):
    """The index of an extreme along `axis`, which stays, with length 1, if `keepdims`."""

    def __init__(
        self,
        axis: int = 0,
        keepdims: bool = True,
        select_last_index: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.axis, self.keepdims = integer(axis, "axis"), bool(keepdims)
        self.select_last_index = bool(select_last_index)

    def first(self, x: Array) -> Any:
        """The index of the first extreme."""
        raise NotImplementedError

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        axis = axis_in(self.axis, x.ndim)
        if is_equal(x.dims[axis], 0):
            raise InputError(f"axis {axis} of {show(x.dims)} is empty, and so has no extreme.")
        return [TensorSpec([*x.dims[:axis], *[1] * self.keepdims, *x.dims[axis + 1 :]], INT64)]

    def forward(self, x: Array) -> list[Array]:
        x = x.astype(widened(x.dtype), copy=False)
        if self.select_last_index:
            return [x.shape[self.axis] - 1 - self.first(np.flip(x, self.axis))]
        return [self.first(x)]


class ArgMaxOperator(ArgExtreme):
    """The int64 index of the first, or the last, maximum along `axis`. A NaN wins."""

    def first(self, x: Array) -> Any:
        return x.argmax(self.axis, keepdims=self.keepdims)


class ArgMinOperator(ArgExtreme):
    """The int64 index of the first, or the last, minimum along `axis`. A NaN wins."""

    def first(self, x: Array) -> Any:
        return x.argmin(self.axis, keepdims=self.keepdims)


class TopKOperator(Operator):
    """The k largest, or smallest, elements along `axis`, and their int64 indices.

    Of equal elements the earlier comes first, and a NaN is larger than any number. Unless they are
    `sorted`, with the most extreme first, their order is not defined.
    """

    _symbolic_settings = ("k",)

    def __init__(
        self,
        k: Any,
        axis: int = -1,
        largest: bool = True,
        sorted: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.k, self.axis = integer(k, "k"), integer(axis, "axis")
        self.largest, self.sorted = bool(largest), bool(sorted)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        length = x.dims[axis_in(self.axis, x.ndim)]
        if is_less(self.k, 0) or is_less(length, self.k):
            raise InputError(f"k must be from 0 to the length {show(length)}, not {show(self.k)}.")
        return self._specs(x, self.k)

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return self._specs(x, None)

    def _specs(self, x: TensorSpec, count: Dim | None) -> list[TensorSpec]:
        values = with_length(x, axis_in(self.axis, x.ndim), count)
        return [values, TensorSpec(values.dims, INT64)]

    def forward(self, x: Array) -> list[Array]:
        keys = np.moveaxis(_ordinals(x), self.axis, -1)
        chosen = _lowest(~keys if self.largest else keys, self.k)
        indices = np.moveaxis(chosen, -1, self.axis)
        return [np.take_along_axis(x, indices, self.axis), indices]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (x,) = inputs
        offsets = element_index(x, outputs[1], self.axis)
        return [ScatterAddOperator([product(x.lengths)])(upstream[0], offsets).reshape(x.lengths)]


class SortOperator(Operator):
    """A stable sort along `axis`, or its indices: either result of a `TopK` of whole lines.

    Only plans hold it. A graph has the `TopK`, which is what is differentiated and saved.
    """

    def __init__(
        self, axis: int, descending: bool, gives_indices: bool, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.axis, self.descending, self.gives_indices = axis, descending, gives_indices

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(x.dims, INT64 if self.gives_indices else x.dtype)]

    def forward(self, x: Array) -> list[Array]:
        keys = _ordinals(x)
        order = (~keys if self.descending else keys).argsort(self.axis, stable=True)
        return [order if self.gives_indices else np.take_along_axis(x, order, self.axis)]


class SearchSortedOperator(Operator):
    """For each element of the second input, how many of the first come before it, in int64.

    The first is a vector in ascending order, with NaN last. Equal elements count if `right`.
    """

    def __init__(self, right: bool, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.right = bool(right)

    def infer(self, known: TensorSpec, sought: TensorSpec) -> list[TensorSpec]:
        if known.ndim != 1:
            raise InputError(f"searches in a vector, not in the shape {show(known.dims)}.")
        if known.dtype != sought.dtype:
            raise InputError(f"cannot search for {sought.dtype} in {known.dtype}.")
        return [TensorSpec(sought.dims, INT64)]

    def forward(self, known: Array, sought: Array) -> list[Array]:
        side: Any = "right" if self.right else "left"
        return [np.asarray(np.searchsorted(_ordinals(known), _ordinals(sought), side))]


def _ordinals(x: Array) -> Array:
    """Integers in the order of `x`, with NaN last. Inverting their bits reverses the order."""
    if not is_float(x.dtype):
        return x if x.dtype.kind in "iu" else x.astype(INT64)
    wide = x.astype(FLOAT64)
    magnitude = np.abs(wide).view(INT64)
    return np.where(np.isnan(wide), np.iinfo(INT64).max, np.where(wide < 0, -magnitude, magnitude))


def _lowest(keys: Array, count: int) -> Array:
    """The start of a stable argsort of each row, without sorting the rest of it."""
    if count == 0:
        return np.empty((*keys.shape[:-1], 0), INT64)
    last = np.partition(keys, count - 1)[..., count - 1, None]
    below, tied = keys < last, keys == last
    wanted = below | (tied & (tied.cumsum(-1) <= count - below.sum(-1, keepdims=True)))
    indices = wanted.nonzero()[-1].reshape(*keys.shape[:-1], count)
    order = np.take_along_axis(keys, indices, -1).argsort(stable=True)
    return np.take_along_axis(indices, order, -1)


class UniqueOperator(Operator):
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
