"""Sums, means, products and extremes over axes. A NaN survives each of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

import numpy as np

from serrano_py.core.assumptions import all_fit, broadcast, is_equal, show
from serrano_py.core.dtypes import (
    BOOL,
    FLOAT64,
    INT64,
    Array,
    DType,
    is_float,
    is_integer,
    summed_in,
)
from serrano_py.core.engine import engine
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.settings import axes_in, axis_in, integer, integers, is_pending, length_of
from serrano_py.core.specs import TensorSpec, unknown
from serrano_py.operators.arithmetic import MaxConstantOperator
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import FillOperator, RangeOperator, ShapeOperator, SizeOperator
from serrano_py.operators.elementwise import apply_formula
from serrano_py.operators.exponents import (
    chained_and_scaled,
    exponent_near,
    magnitude_of,
    scaled,
    scaled_sum,
)
from serrano_py.operators.indexing import ScatterAddOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.requirements import require
from serrano_py.operators.views import BroadcastOperator, UnsqueezeOperator
from serrano_py.scalar.derivatives import chained
from serrano_py.scalar.numpy_form import highest, lowest

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class Reduction(Operator):
    """Reduces the given axes, by default all. With `keepdims` they stay, with length 1."""

    _symbolic_settings = ("axes",)

    def __init__(
        self, axes: Any = None, keepdims: bool = False, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.axes, self.keepdims = integers(axes, "axes"), bool(keepdims)

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        """The NumPy form, without the reduced axes."""
        raise NotImplementedError

    def partial(self, x: Symbol, y: Symbol, g: Symbol) -> Symbol:
        """The gradient for `x`, up to broadcasting. `y` and its gradient `g` keep their axes."""
        raise NotImplementedError

    def _result_type(self, dtype: DType) -> DType:
        return dtype

    def reduced(self, rank: int) -> tuple[int, ...]:
        return tuple(range(rank) if self.axes is None else sorted(axes_in(self.axes, rank)))

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        axes = self.reduced(x.ndim)
        dims = [1 if axis in axes else dim for axis, dim in enumerate(x.dims)]
        kept = [dim for axis, dim in enumerate(dims) if self.keepdims or axis not in axes]
        return [TensorSpec(kept, self._result_type(x.dtype))]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        rank = x.ndim if self.keepdims else x.ndim - length_of(self.axes)
        return [unknown(rank, self._result_type(x.dtype))]

    def forward(self, x: Array) -> list[Array]:
        axes = self.reduced(x.ndim)
        result = np.asarray(self.reduce(x, axes))
        return [np.expand_dims(result, axes) if self.keepdims else result]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (x,), (y,), (g,) = inputs, outputs, upstream
        if not self.keepdims:
            restore = UnsqueezeOperator(
                self.axes if is_pending(self.axes) else self.reduced(x.ndim)
            )
            y, g = restore(y), restore(g)
        return [BroadcastOperator(x.lengths)(self.partial(x, y, g))]

    def total(self, x: Symbol) -> Symbol:
        """The sum of `x` over the same axes, which are kept."""
        return ReduceSumOperator(self.axes, keepdims=True)(x)

    def count(self, x: Symbol) -> Any:
        """How many elements of `x` each result takes in, as an int or a symbol."""
        if is_pending(self.axes) or any(map(is_pending, self.axes or ())):
            _, (axes,) = x.graph.with_fed_settings(self)
            return ShapeOperator()(x)[axes].prod()
        return math.prod(x.graph.length(x, axis) for axis in self.reduced(x.ndim))


def _shared(g: Symbol, count: Symbol) -> Symbol:
    """`g` divided by an integer, which its own type may not hold."""
    return apply_formula(lambda g, count: g / count.astype(g.dtype), g, count)


class Total(Reduction):
    """A reduction whose result can be far larger than its terms."""

    def _result_type(self, dtype: DType) -> DType:
        return summed_in(dtype)


class ReduceSumOperator(Total):
    """The sum over the given axes, by default all.

    Bools and integers of fewer than 32 bits give int64, or uint64 if they are unsigned.
    """

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return x.sum(axes, FLOAT64 if is_float(x.dtype) else self._result_type(x.dtype))

    def partial(self, x: Symbol, y: Symbol, g: Symbol) -> Symbol:
        return g


class ReduceMeanOperator(Reduction):
    """The mean over the given axes, by default all.

    That of integers truncates. That of no floats is NaN, and that of no integers an `InputError`.
    """

    def _behind_checks(self, inputs: Symbols) -> Symbols:
        problem = "an empty axis of integers has no mean: cast them to floats, which can be NaN."
        return [
            require(x, self.count(x) > 0, problem) if is_integer(x.dtype) else x for x in inputs
        ]

    def _result_type(self, dtype: DType) -> DType:
        return FLOAT64 if dtype == BOOL else dtype

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return x.sum(axes, FLOAT64) / math.prod(x.shape[axis] for axis in axes)

    def partial(self, x: Symbol, y: Symbol, g: Symbol) -> Symbol:
        return _shared(g, SizeOperator()(x) // MaxConstantOperator(1)(SizeOperator()(y)))


class ReduceProdOperator(Total):
    """The product over the given axes, by default all, taken in order and in a sum's dtype."""

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return x.prod(axes, FLOAT64 if is_float(x.dtype) else self._result_type(x.dtype))

    def partial(self, x: Symbol, y: Symbol, g: Symbol) -> Symbol:
        """The product of the other factors: that of those before, times that of those after.

        Dividing the whole product by the factor would fail at a zero or an infinity.
        """
        lines, restore = self._as_lines(x.astype(FLOAT64), y)
        mantissas, exponents = split_factors(lines, 1)
        before, after = (CumProdOperator(1, True, reverse)(mantissas) for reverse in (False, True))
        of_others = exponents.sum(1, keepdims=True) - exponents
        return chained_and_scaled(g, restore(before * after), restore(of_others))

    def _as_lines(self, x: Symbol, y: Symbol) -> tuple[Symbol, Callable[[Symbol], Symbol]]:
        """`x` with a row for each element of its product `y`, and the way back to its shape."""
        shape = (y.size, self.count(x))
        if is_pending(self.axes) or any(map(is_pending, self.axes or ())):
            # The axes are not known yet, so no transpose can be chosen. Instead, label each element
            # with its row and sort by that.
            (rows,) = x.record(RangeOperator(y.size, dtype=INT64), [])
            by_row = BroadcastOperator(x.lengths)(rows.reshape(y.lengths)).ravel().argsort()
            inverse = by_row.argsort().reshape(x.lengths)
            return x.ravel()[by_row].reshape(shape), lambda lines: lines.ravel()[inverse]
        order = sorted(range(x.ndim), key=lambda axis: axis in self.reduced(x.ndim))
        moved, back = x.transpose(order), np.argsort(order)
        return moved.reshape(shape), lambda lines: lines.reshape(moved.lengths).transpose(back)


def split_factors(x: Symbol, axis: int) -> tuple[Symbol, Symbol]:
    """Mantissas and exponents of `x`, such that any run of mantissas has a moderate product.

    Rounding each factor's own exponent would let the errors pile up along `axis`. So it is the
    running products whose exponents are rounded, and a factor gets the difference of two.
    """
    magnitudes = magnitude_of(x)
    before, after = (
        exponent_near(CumSumOperator(axis, exclusive)(magnitudes)) for exclusive in (True, False)
    )
    return scaled(x, before - after), after - before


def is_ordered(op: Reduction, dtype: DType) -> bool:
    """Whether the elements must be taken in order, as NumPy takes them.

    That holds for a product of floats. If large and small factors alternate, a partial product of
    every other one would overflow or underflow, although no running product does.
    """
    return isinstance(op, ReduceProdOperator) and is_float(dtype)


class Extreme(Reduction):
    """A reduction that picks one of its values. Those that tie share the gradient."""

    def _behind_checks(self, inputs: Symbols) -> Symbols:
        """Refuse an empty axis of integers, which have no infinity to stand for that case."""
        return [x if is_float(x.dtype) else self.nonempty(x) for x in inputs]

    def nonempty(self, x: Symbol) -> Symbol:
        """`x`, or an `InputError` if an axis to reduce has no elements."""
        problem = "an empty axis has no maximum or minimum: give np.max or np.min an initial=."
        return require(x, self.count(x) > 0, problem)

    def partial(self, x: Symbol, y: Symbol, g: Symbol) -> Symbol:
        chosen = (x == y) | (x != x)
        return WhereOperator()(chosen, _shared(g, self.total(chosen)), 0)


class ReduceMaxOperator(Extreme):
    """The maximum over the given axes, by default all.

    That of no floats is -inf, and that of no integers an `InputError`.
    """

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return x.max(axes, initial=lowest(x.dtype))


class ReduceMinOperator(Extreme):
    """The minimum over the given axes, by default all.

    That of no floats is inf, and that of no integers an `InputError`.
    """

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return x.min(axes, initial=highest(x.dtype))


class Cumulative(Operator):
    """Running totals along `axis`, of floats in float64."""

    _symbolic_settings = ("axis",)
    #: "sum", "prod", "max" or "min".
    _kind: ClassVar[str]

    def __init__(
        self,
        axis: Any = 0,
        exclusive: bool = False,
        reverse: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.axis = integer(axis, "axis")
        self.exclusive, self.reverse = bool(exclusive), bool(reverse)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        axis_in(self.axis, x.ndim)
        return self._infer_open(x)

    def forward(self, x: Array) -> list[Array]:
        step = -1 if self.reverse else 1
        lines = np.moveaxis(x, self.axis, 0)[::step]
        running = np.cumulative_sum if self._kind == "sum" else np.cumulative_prod
        wide = FLOAT64 if is_float(x.dtype) else summed_in(x.dtype)
        totals = running(lines, axis=0, dtype=wide, include_initial=self.exclusive)
        return [np.moveaxis(totals[: len(lines)][::step], 0, self.axis)]


class CumSumOperator(Cumulative):
    """Running sums along `axis`: from its end if `reverse`, and without x itself if `exclusive`.

    Bools and integers of fewer than 32 bits give int64, or uint64 if they are unsigned.
    """

    _kind = "sum"

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(x.dims, summed_in(x.dtype))]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [CumSumOperator(self.axis, self.exclusive, not self.reverse)(*upstream)]


class CumProdOperator(Cumulative):
    """Running products along `axis`, with the settings of `CumSumOperator`."""

    _kind = "prod"

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [x]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        """A factor's gradient is the product before it, times the gradient of its own product.

        The gradient of each running product follows from the next one's, by a scan from the far
        end. Dividing the products by the factor would need no scan, but would fail at a zero.
        Either part may be out of range, so each keeps its exponent apart
        (`operators/exponents.py`).
        """
        if is_pending(self.axis):
            raise ModelError("CumProd has no gradient along an axis that is computed.")
        axis, rank = axis_in(self.axis, inputs[0].ndim), inputs[0].ndim
        order = [axis, *(each for each in range(rank) if each != axis)]
        x, g = (each.astype(FLOAT64).transpose(order) for each in (*inputs, *upstream))
        mantissas, exponents = split_factors(x, 0)

        def step(carried: Symbols, rows: Symbols, _: Symbols) -> Symbols:
            (later, scale), (mantissa, exponent, own) = carried, rows
            if not self.exclusive:
                later, scale = scaled_sum(later, scale, own)
            before = apply_formula(chained, later, mantissa), scale + exponent
            return [*(scaled_sum(*before, own) if self.exclusive else before), later, scale]

        zeros = [x.record(FillOperator(x.lengths[1:], 0, each), [])[0] for each in (FLOAT64, INT64)]
        *_, afters, scales = engine().scan(
            step, zeros, [mantissas, exponents, g], [], not self.reverse
        )
        slopes = scaled(
            apply_formula(chained, afters, CumProdOperator(0, True, self.reverse)(mantissas)),
            scales + CumSumOperator(0, True, self.reverse)(exponents),
        )
        return [slopes.transpose(np.argsort(order)).astype(inputs[0].dtype)]


class RunningExtreme(Cumulative):
    """The extreme so far along `axis`. Of elements that tie for it, the last gets the gradient."""

    _pick: ClassVar[np.ufunc]

    def __init__(self, axis: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(axis, **options)

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [x]

    def forward(self, x: Array) -> list[Array]:
        return [self._pick.accumulate(x, self.axis)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (x,), (y,), (g,) = inputs, outputs, upstream
        offsets = x.record(RangeOperator(x.size, dtype=INT64), [])[0].reshape(x.lengths)
        winners = CumMaxOperator(self.axis)(WhereOperator()((x == y) | (x != x), offsets, 0))
        return [ScatterAddOperator([x.size])(g, winners).reshape(x.lengths)]


class CumMaxOperator(RunningExtreme):
    """Running maxima along `axis`."""

    _kind, _pick = "max", np.maximum


class CumMinOperator(RunningExtreme):
    """Running minima along `axis`."""

    _kind, _pick = "min", np.minimum


class SumToOperator(Composite):
    """x summed down to `shape`, which it was broadcast from.

    Whether an axis was broadcast may be known only once it has a length, so the choice of axes
    waits until the operator is composed.
    """

    _symbolic_settings = ("shape",)

    def __init__(self, shape: Any, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.shape = integers(shape, "shape")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if not all_fit(broadcast(x.dims, self.shape), x.dims):
            raise InputError(f"cannot sum {show(x.dims)} down to {show(self.shape)}.")
        return [TensorSpec(self.shape, x.dtype)]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [unknown(length_of(self.shape), x.dtype)]

    def compose(self, x: Symbol) -> list[Symbol]:
        padded = (1,) * (x.ndim - len(self.shape)) + self.shape
        axes = [axis for axis, dim in enumerate(x.spec.dims) if not is_equal(dim, padded[axis])]
        return [(x.sum(axes, keepdims=True) if axes else x).reshape(self.shape)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [BroadcastOperator(inputs[0].lengths)(*upstream)]
