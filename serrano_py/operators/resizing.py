"""Resizing as a separable filter: one axis after another, by gathers and weighted sums."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from serrano_py.core import settings, sizes
from serrano_py.core.assumptions import concrete, is_equal, is_less, show
from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT64, DType, is_float, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Options, Symbols
from serrano_py.core.settings import axes_in, integers, is_pending, number
from serrano_py.core.sizes import Dim, Dims
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.arithmetic import (
    CeilOperator,
    ClampOperator,
    FloorOperator,
    MaxOperator,
    MinOperator,
    RoundOperator,
)
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import RangeOperator
from serrano_py.operators.indexing import GatherOperator, ScatterAddOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.views import checked_shape

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol

_MOST_UNROLLED = 4  # taps that are gathered one by one, so that their sum is a single formula

_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinate_transformation_mode": (
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
        "tf_half_pixel_for_nn", "tf_crop_and_resize",
    ),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "inward"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}  # fmt: skip


class Sampling(NamedTuple):
    """How to resize. The fields are the attributes of ONNX's Resize, with their defaults."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    #: Or "inward", the rule before opset 11: the floor when enlarging, and else the ceiling.
    nearest_mode: str = "round_prefer_floor"
    keep_aspect_ratio_policy: str = "stretch"
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    extrapolation_value: float = 0.0

    def checked(self) -> Sampling:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        return self

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"


class _Stretch(NamedTuple):
    """What happens to one axis. Without a `scale` of its own, that is `new / old`."""

    axis: int
    old: Dim
    new: Dim
    scale: float | None
    region: tuple[float, ...]


class _Taps(NamedTuple):
    """Where each element of a resized axis comes from: (new, taps) indices and their weights."""

    indices: Symbol
    weights: Symbol | None
    #: The elements that lie beyond the input, if any can.
    beyond: Symbol | None


class Resampling(Composite):
    """The settings of ONNX's Resize: `scales` or `sizes` for the given axes, by default all."""

    _symbolic_settings = ("scales", "sizes", "roi")

    def __init__(
        self,
        sampling: Sampling,
        scales: Any = None,
        sizes: Any = None,
        roi: Any = None,
        axes: Any = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.sampling, self.axes = Sampling(*sampling).checked(), integers(axes, "axes")
        self.scales, self.roi = numbers(scales, "scales"), numbers(roi, "roi")
        self.sizes = integers(sizes, "sizes")

    def named_axes(self, rank: int) -> tuple[int, ...]:
        return axes_in(range(rank) if self.axes is None else self.axes, rank)

    def stretches(self, dims: Dims) -> Iterator[_Stretch]:
        """The axes that change."""
        axes = self.named_axes(len(dims))
        olds, count = [dims[axis] for axis in axes], len(axes)
        if bool(self.scales) == bool(self.sizes) or len(self.scales or self.sizes) != count:
            raise InputError(f"needs either {count} scales or {count} sizes for {show(dims)}.")
        roi = self.roi if self.sampling.crops and self.roi else (0.0,) * count + (1.0,) * count
        if len(roi) != 2 * count or not all(map(math.isfinite, roi)):
            raise InputError(f"the region must be {2 * count} finite numbers, not {roi}.")
        targets = map(_scaled, olds, self.scales) if self.scales else self._fitted(olds)
        for index, (new, scale) in enumerate(targets):
            stretch = _Stretch(axes[index], olds[index], new, scale, roi[index::count])
            if is_equal(stretch.old, 0) and is_less(0, new):
                raise InputError(f"cannot resize the empty axis {stretch.axis} of {show(dims)}.")
            if scale not in (None, 1) or stretch.region != (0, 1) or not is_equal(stretch.old, new):
                yield stretch

    def _fitted(self, olds: list[Dim]) -> list[tuple[Dim, float | None]]:
        policy, wanted = self.sampling.keep_aspect_ratio_policy, checked_shape(self.sizes)
        if policy == "stretch":
            return [(new, None) for new in wanted]
        known = [n for n in map(concrete, (*olds, *wanted)) if n is not None]
        if len(known) < 2 * len(olds):
            return [(sizes.variable(), None) for _ in olds]
        lengths, bounds = known[: len(olds)], known[len(olds) :]
        if not all(lengths):
            raise InputError(f"the lengths {show(olds)} have no aspect ratio to keep.")
        scale = (min if policy == "not_larger" else max)(map(Fraction, bounds, lengths))
        return [(int(scale * old + Fraction(1, 2)), float(scale) or None) for old in lengths]

    def taps(self, graph: Graph, stretch: _Stretch, dtype: DType) -> _Taps:
        old = graph.lift(stretch.old).astype(FLOAT64)
        source = self._source(graph, stretch, old)[:, None]
        beyond = ((source < 0) | (source > old - 1))[:, 0] if self.sampling.crops else None
        if self.sampling.mode == "nearest":
            return _Taps(_clamped(self._nearest(source, stretch), old), None, beyond)
        narrowing = self._narrowing(stretch)
        reach = math.ceil((1 if self.sampling.mode == "linear" else 2) / narrowing)
        coordinates = FloorOperator()(source) + np.arange(1 - reach, reach + 1, dtype=FLOAT64)
        weights = self._weights(abs(coordinates - source) * narrowing)
        if self.sampling.exclude_outside:
            weights = WhereOperator()((coordinates < 0) | (coordinates >= old), 0, weights)
        if self.sampling.exclude_outside or self.sampling.antialias:
            total = weights.sum(1, keepdims=True)
            weights = weights / WhereOperator()(total == 0, 1, total)
        return _Taps(_clamped(coordinates, old), weights.astype(dtype), beyond)

    def _source(self, graph: Graph, stretch: _Stretch, old: Symbol) -> Symbol:
        """The coordinate in the input of each element of the result."""
        mode, (start, end) = self.sampling.coordinate_transformation_mode, stretch.region
        new = graph.lift(stretch.new).astype(FLOAT64)
        (index,) = graph.apply(RangeOperator(stretch.new, dtype=FLOAT64), [])

        def unscaled(x: Symbol) -> Symbol:
            if stretch.scale is None:
                return x * old / new
            # A scale such as 0.6 is stored in float32, and only there does 3 / 0.6 give 5.
            precision = FLOAT32 if self.sampling.mode == "nearest" and self.scales else FLOAT64
            return (x / stretch.scale).astype(precision).astype(FLOAT64)

        def unless_single(x: Symbol, single: Any) -> Symbol:
            return x.record(WhereOperator(), [new > 1, x, single])[0]

        match mode:
            case "asymmetric":
                return unscaled(index)
            case "tf_half_pixel_for_nn":
                return unscaled(index + 0.5)
            case "align_corners" | "tf_crop_and_resize":
                along = start * (old - 1) + index * (end - start) * (old - 1) / (new - 1)
                return unless_single(along, (start + end) / 2 * (old - 1) * self.sampling.crops)
            case "pytorch_half_pixel":
                return unless_single(unscaled(index + 0.5) - 0.5, 0)
            case "half_pixel_symmetric":
                return unscaled(index - (new - 1) / 2) + (old - 1) / 2
        return unscaled(index + 0.5) - 0.5

    def _nearest(self, source: Symbol, stretch: _Stretch) -> Symbol:
        mode = self.sampling.nearest_mode
        if mode == "inward":
            mode = "ceil" if (stretch.scale or 1) < 1 else "floor"
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
        rounding = FloorOperator if mode in ("floor", "round_prefer_ceil") else CeilOperator
        return source.record(rounding(), [source + shift])[0]

    def _narrowing(self, stretch: _Stretch) -> float:
        """The factor for distances that widens the filter when an axis shrinks with `antialias`."""
        if not self.sampling.antialias:
            return 1
        old, new = concrete(stretch.old), concrete(stretch.new)
        return min(stretch.scale or (new or 1) / (old or 1), 1) if new else 1

    def _weights(self, distance: Symbol) -> Any:
        if self.sampling.mode == "linear":
            return MaxOperator()(1 - distance, 0)
        a, where = self.sampling.cubic_coeff_a, WhereOperator()
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        return where(distance <= 1, near, where(distance < 2, far, 0))


class ResampleOperator(Resampling):
    """x resampled as ONNX's Resize says. Integers that are interpolated round and saturate."""

    _operator_kind = "Resize"

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if self.sampling.mode != "nearest" and not is_float(x.dtype) and x.dtype.kind not in "iu":
            raise InputError(f"cannot interpolate {x.dtype}: use the mode 'nearest'.")
        news = {stretch.axis: stretch.new for stretch in self.stretches(x.dims)}
        return [TensorSpec([news.get(axis, dim) for axis, dim in enumerate(x.dims)], x.dtype)]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        axes = self.named_axes(x.ndim)
        return [TensorSpec([None if i in axes else d for i, d in enumerate(x.dims)], x.dtype)]

    def compose(self, x: Symbol) -> list[Symbol]:
        exact = self.sampling.mode == "nearest"
        y = x if exact else x.astype(widened(x.dtype) if is_float(x.dtype) else FLOAT64)
        outside = []
        for stretch in self.stretches(x.spec.dims):
            taps = self.taps(x.graph, stretch, y.dtype)
            y = _resampled(y, stretch.axis, taps)
            outside += [] if taps.beyond is None else [_along(taps.beyond, stretch.axis, y)]
        for beyond in outside:
            filler = np.array(self.sampling.extrapolation_value).astype(y.dtype)
            y = WhereOperator()(beyond, filler, y)
        if not exact and not is_float(x.dtype):
            limits = np.iinfo(x.dtype)
            y = ClampOperator(limits.min, limits.max)(RoundOperator()(y))
        return [y.astype(x.dtype)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [UnresizeOperator(**settings.settings_of(self))(*upstream, *inputs)]


class UnresizeOperator(Resampling):
    """The transpose of a resize of x, applied to g. Only the shape of x matters."""

    def infer(self, g: TensorSpec, x: TensorSpec) -> list[TensorSpec]:
        return [x]

    _infer_open = infer

    def compose(self, g: Symbol, x: Symbol) -> list[Symbol]:
        g = g.astype(widened(g.dtype))
        for stretch in self.stretches(x.spec.dims):
            axis, taps = stretch.axis, self.taps(x.graph, stretch, g.dtype)
            shape = [*g.lengths[:axis], stretch.old, *g.lengths[axis + 1 :]]
            if taps.beyond is not None:
                g = WhereOperator()(_along(taps.beyond, axis, g), 0, g)
            g = g.reshape(*g.lengths[: axis + 1], 1, *g.lengths[axis + 1 :])
            shares = g if taps.weights is None else g * _along(taps.weights, axis, g)
            g = ScatterAddOperator(shape, axis)(shares, taps.indices)
        return [g.astype(x.dtype)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        linear = self.sampling._replace(extrapolation_value=0.0)
        resize = ResampleOperator(linear, self.scales, self.sizes, self.roi, self.axes)
        return [resize(*upstream), None]


def _resampled(x: Symbol, axis: int, taps: _Taps) -> Any:
    gather, count = GatherOperator(axis), taps.indices.lengths[1]
    if taps.weights is None:
        return gather(x, taps.indices[:, 0])
    if count > _MOST_UNROLLED:
        gathered = gather(x, taps.indices)
        return (gathered * _along(taps.weights, axis, gathered)).sum(axis + 1)
    first, *rest = (
        gather(x, taps.indices[:, tap]) * _along(taps.weights[:, tap], axis, x)
        for tap in range(count)
    )
    return sum(rest, first)


def _along(table: Symbol, axis: int, x: Symbol) -> Symbol:
    """`table` in a shape that broadcasts against the axes of `x` from `axis` on."""
    return table.reshape(*table.lengths, *[1] * (x.ndim - axis - table.ndim))


def _clamped(coordinates: Symbol, length: Symbol) -> Symbol:
    return coordinates.record(MinOperator(), [MaxOperator()(coordinates, 0), length - 1])[0].astype(
        INT64
    )


def _scaled(old: Dim, scale: float) -> tuple[Dim, float]:
    if not 0 < scale < 2**31:
        raise InputError(f"a scale must be above 0 and below 2**31, not {scale}.")
    numerator, denominator = scale.as_integer_ratio()
    if denominator == 1:
        return old * numerator, scale
    return sizes.apply(_scaled_length, old, numerator, denominator, nonnegative=True), scale


def _scaled_length(length: int, numerator: int, denominator: int) -> int:
    """The floor of the product in float32, the type of the scale: 10 times 0.7 is 7, and not 6."""
    return int(np.float32(length * numerator / denominator))


def numbers(value: Any, name: str) -> Any:
    if value is None or is_pending(value):
        return value
    return tuple(float(number(item, name)) for item in np.ravel(value))
