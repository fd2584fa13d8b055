"""Convolution, pooling, padding and resizing, and the operators in their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.core import inference
from serrano_py.core.dtypes import FLOAT32, INT64, is_float, promoted
from serrano_py.core.errors import ModelError
from serrano_py.core.sizes import product
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import convolution, pooling, resizing, windows
from serrano_py.operators.arithmetic import MaxOperator
from serrano_py.operators.creation import RangeOperator
from serrano_py.operators.indexing import GatherOperator, ScatterAddOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.padding import PadOperator
from serrano_py.operators.windows import Window
from serrano_py.scalar.numpy_form import lowest

_AUTO_PADS = {"first": "SAME_LOWER", "last": "SAME_UPPER"}


def _attributes(window: Window) -> dict[str, Any]:
    pads = {"pads": window.before + window.after}
    return {
        "kernel_shape": window.kernel,
        "strides": window.strides,
        "dilations": window.dilations,
        "ceil_mode": int(window.ceil) or None,
        **(pads if window.same is None else {"auto_pad": _AUTO_PADS[window.same]}),
    }


def _explicit(window: Window, x: Symbol) -> Window:
    """`window` with its own pads if they are known: ONNX Runtime cannot find dilated ones."""
    lengths = [1 if s == 1 else n for n, s in zip(x.shape[2:], window.strides, strict=True)]
    known = tuple(n for n in lengths if isinstance(n, int))
    if window.same is None or len(known) < len(lengths):
        return window
    slides = window.slides(known, window.places(known))
    ends = ((s.places - 1) * s.stride + (s.taps - 1) * s.dilation + 1 - s.before for s in slides)
    after = tuple(max(end - length, 0) for end, length in zip(ends, known, strict=True))
    return window._replace(before=tuple(s.before for s in slides), after=after, same=None)


@writes(convolution.ConvOperator)
def _conv(w: Writer, op: convolution.ConvOperator, x: Symbol, *weights: Symbol) -> Any:
    dtype, attributes = promoted(x.dtype, weights[0].dtype), _attributes(_explicit(op.window, x))
    working = dtype if is_float(dtype) else np.dtype(np.float64)
    inputs = (w.cast(each, working) for each in (x, *weights))
    y = w.node("Conv", *inputs, group=op.groups, **attributes)
    return y if working == dtype else w.cast(y, dtype)


@writes(convolution.ConvTransposeOperator)
def _conv_transpose(w: Writer, op: convolution.ConvTransposeOperator, *inputs: Symbol) -> Any:
    return w.node(
        "ConvTranspose", *inputs, group=op.groups, output_padding=op.output_padding,
        output_shape=op.lengths, **_attributes(op.window),
    )  # fmt: skip


@writes(convolution.CorrelateOperator)
def _correlate(w: Writer, op: convolution.CorrelateOperator, *inputs: Symbol) -> Any:
    def build(graph: Graph, x: Symbol, weight: Symbol) -> list[Symbol]:
        conv = convolution.ConvOperator(op.window, op.groups)
        return [windows.channels_last(conv(windows.channels_first(x), weight))]

    return w.composed(build, inputs)


@writes(convolution.FilterGradientOperator)
def _filter_gradient(w: Writer, op: convolution.FilterGradientOperator, *inputs: Symbol) -> Any:
    def build(graph: Graph, x: Symbol, g: Symbol) -> list[Symbol]:
        patches = windows.UnfoldOperator(op.window)(x)
        return [op.of_patches(patches, g, patches.lengths, g.lengths[-1])]

    return w.composed(build, inputs)


@writes(pooling.MaxPoolOperator)
def _max_pool(w: Writer, op: pooling.MaxPoolOperator, x: Symbol) -> Any:
    if not _is_usual(op.window, x):
        return w.composed(lambda graph, own: op.compose(own), [x])
    return w.node("MaxPool", x, **_attributes(_explicit(op.window, x)))


@writes(pooling.AveragePoolOperator)
def _average_pool(w: Writer, op: pooling.AveragePoolOperator, x: Symbol) -> Any:
    if not _is_usual(op.window, x):
        return w.composed(lambda graph, own: op.compose(own), [x])
    attributes = _attributes(_explicit(op.window, x))
    return w.node("AveragePool", x, count_include_pad=int(op.count_include_pad), **attributes)


@writes(pooling.SumPoolOperator)
def _sum_pool(w: Writer, op: pooling.SumPoolOperator, x: Symbol) -> Any:
    def build(graph: Graph, x: Symbol) -> list[Symbol]:
        if op.window.ceil or not _is_usual(op.window, x):
            return op.compose(x)
        return [pooling.AveragePoolOperator(op.window, count_include_pad=True)(x) * op.window.taps]

    return w.composed(build, [x])


def _is_usual(window: Window, x: Symbol) -> bool:
    """Whether runtimes pool this: they take floats, and only pads that are below the kernel."""
    pads = zip(window.before + window.after, window.kernel * 2, strict=True)
    return is_float(x.dtype) and all(pad < length for pad, length in pads)


@writes(pooling.WindowReduction)
def _window_reduction(w: Writer, op: pooling.WindowReduction, x: Symbol) -> Any:
    def build(graph: Graph, x: Symbol) -> list[Symbol]:
        if isinstance(op, pooling.WindowMaxOperator):
            return [windows.UnfoldOperator(op.window, fill=lowest(x.dtype))(x).max(-2)]
        return [windows.UnfoldOperator(op.window)(x).sum(-2).astype(x.dtype)]

    return w.composed(build, [x])


@writes(pooling.MaxUnpoolOperator)
def _max_unpool(w: Writer, op: pooling.MaxUnpoolOperator, x: Symbol, indices: Symbol) -> Any:
    shape = w.vector(op.shape)
    zeros = w.node("ConstantOfShape", shape, value=np.zeros(1, x.dtype))
    flat = (w.node("Reshape", each, np.array([-1], INT64)) for each in (zeros, indices, x))
    return w.node("Reshape", w.node("ScatterElements", *flat), shape, allowzero=1)


@writes(windows.UnfoldOperator)
def _unfold(w: Writer, op: windows.UnfoldOperator, x: Symbol) -> Any:
    def build(graph: Graph, x: Symbol, *given: Symbol) -> list[Symbol]:
        batch, *lengths, channels = x.lengths
        places = given[0] if given else op.places or _places(graph, op.window, lengths)
        pixels = x.reshape(batch, product(lengths), channels)
        padded = PadOperator([0, 1], constant_value=op.fill, axes=[1])(pixels)
        return [GatherOperator(1)(padded, _pixels_seen(graph, op.window, lengths, places))]

    return w.composed(build, [x, op.places] if isinstance(op.places, Symbol) else [x])


@writes(windows.FoldOperator)
def _fold(w: Writer, op: windows.FoldOperator, x: Symbol) -> Any:
    def build(graph: Graph, x: Symbol, *given: Symbol) -> list[Symbol]:
        batch, *places, _, channels = x.lengths
        lengths: Any = [(given[0] if given else op.lengths)[axis] for axis in range(len(places))]
        seen = _pixels_seen(graph, op.window, lengths, places)
        padded = ScatterAddOperator([batch, product(lengths) + 1, channels], 1)(x, seen)
        return [padded[:, :-1].reshape(batch, *lengths, channels)]

    return w.composed(build, [x, op.lengths] if isinstance(op.lengths, Symbol) else [x])


def _places(graph: Graph, window: Window, lengths: Sequence[Any]) -> list[Symbol]:
    """`Window.places` as nodes."""
    counts = []
    for axis, stride in enumerate(window.strides):
        inside = graph.lift(lengths[axis] + window.before[axis])
        room = inside + (window.after[axis] - window.extents[axis])
        if window.same is not None:
            room = inside - 1
        last = (room + (stride - 1) * window.ceil) // stride
        counts.append(last + (last * stride < inside).astype(INT64) if window.ceil else last + 1)
    return counts


def _pixels_seen(graph: Graph, window: Window, lengths: Sequence[Any], places: Any) -> Symbol:
    """The pixel under each tap, (*places, taps). One past the last pixel stands for the padding."""
    rank, taps = len(lengths), np.indices(window.kernel, INT64).reshape(len(lengths), -1)
    number, inside = graph.lift(0), graph.lift(True)
    for axis, length in enumerate(lengths):
        count, stride, before = graph.lift(places[axis]), window.strides[axis], window.before[axis]
        if window.same is not None:
            covered = (count - 1) * stride + window.extents[axis] + window.after[axis]
            before = (MaxOperator()(covered - length, 0) + int(window.same == "first")) // 2
        starts = RangeOperator(count, dtype=INT64)().reshape(count, *[1] * (rank - axis)) * stride
        coordinate = starts + taps[axis] * window.dilations[axis] - before
        number = number * length + coordinate
        inside = inside & (coordinate >= 0) & (coordinate < length)
    return graph.apply(WhereOperator(), [inside, number, product(lengths)])[0]


@writes(PadOperator)
def _pad(w: Writer, op: PadOperator, x: Symbol) -> Any:
    value = w.scalar(op.constant_value, x.dtype) if op.mode == "constant" else None
    return w.node("Pad", x, w.vector(op.pads), value, w.vector(op.axes), mode=op.mode)


@writes(resizing.ResizeOperator)
def _resize(w: Writer, op: resizing.ResizeOperator, x: Symbol) -> Any:
    sampling = op.sampling
    if sampling.nearest_mode == "inward" and isinstance(op.scales, tuple) and min(op.scales) >= 1:
        sampling = sampling._replace(nearest_mode="floor")
    is_retired = sampling.coordinate_transformation_mode == "tf_half_pixel_for_nn" or (
        sampling.nearest_mode == "inward" and sampling.mode == "nearest"
    )
    if is_retired:
        return _by_tables(w, op, x)
    attributes = sampling._asdict()
    if sampling.mode != "nearest":
        del attributes["nearest_mode"]
    roi, scales = w.vector(op.roi, FLOAT32), w.vector(op.scales, FLOAT32)
    return w.node("Resize", x, roi, scales, w.vector(op.sizes), axes=op.axes, **attributes)


@writes(resizing.UnresizeOperator)
def _by_tables(w: Writer, op: resizing.Resampling, *inputs: Symbol) -> Any:
    """As the gathers and sums that it stands for, whose tables need the lengths to be known."""
    x, given = inputs[-1], (op.scales, op.sizes, op.roi)
    is_fixed = not any(isinstance(each, Symbol) for each in given) and all(
        isinstance(n, int) for each in op.stretches(x.spec.dims) for n in (each.old, each.new)
    )
    if not is_fixed:
        raise ModelError(
            f"{inference.title(op)} can be saved only if the axes that it resizes have fixed"
            f" lengths before and after, but its input is {x.shape}."
        )
    return w.composed(lambda graph, *own: op.compose(*own), inputs)
