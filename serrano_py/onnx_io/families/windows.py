"""The sliding window of a convolution or a pool, and the patches that it sees."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import ModelError
from serrano_py.core.sizes import product
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import OnnxNode
from serrano_py.onnx_io.writer import Writer, writes
from serrano_py.operators import windows
from serrano_py.operators.arithmetic import MaxOperator
from serrano_py.operators.creation import RangeOperator
from serrano_py.operators.indexing import GatherOperator, ScatterAddOperator
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.padding import PadOperator
from serrano_py.operators.windows import OddPad, Window

_ODD_PADS: dict[str, OddPad | None] = {
    "NOTSET": None,
    "VALID": None,
    "SAME_UPPER": "last",
    "SAME_LOWER": "first",
}
_AUTO_PADS = {"first": "SAME_LOWER", "last": "SAME_UPPER"}


def window_of(node: OnnxNode, weight: Symbol | None = None) -> Window:
    """The window in a node's attributes. A `weight` gives the kernel's shape if they do not."""
    kernel: Any = node["kernel_shape"] or (() if weight is None else weight.spec.shape[2:])
    if not all(isinstance(length, int) for length in kernel):
        raise ModelError(f"needs kernel_shape, since its weight has the open lengths {kernel}.")
    automatic, pads = node.choice("auto_pad", list(_ODD_PADS), "NOTSET"), node["pads"]
    if automatic != "NOTSET" and any(pads or ()):
        raise ModelError(f"cannot have both auto_pad={automatic!r} and the pads {pads}.")
    ceil = node.flag("ceil_mode") and automatic == "NOTSET"
    return Window.of(kernel, node["strides"], node["dilations"], pads, _ODD_PADS[automatic], ceil)


def attributes_of(window: Window) -> dict[str, Any]:
    pads = {"pads": window.before + window.after}
    return {
        "kernel_shape": window.kernel,
        "strides": window.strides,
        "dilations": window.dilations,
        "ceil_mode": int(window.ceil) or None,
        **(pads if window.same is None else {"auto_pad": _AUTO_PADS[window.same]}),
    }


def with_known_pads(window: Window, x: Symbol) -> Window:
    """`window` with its own pads if they are known: ONNX Runtime cannot find dilated ones."""
    lengths = [1 if s == 1 else n for n, s in zip(x.spec.shape[2:], window.strides, strict=True)]
    known = tuple(n for n in lengths if isinstance(n, int))
    if window.same is None or len(known) < len(lengths):
        return window
    slides = window.slides(known, window.output_lengths(known))
    ends = ((s.outputs - 1) * s.stride + (s.taps - 1) * s.dilation + 1 - s.before for s in slides)
    after = tuple(max(end - length, 0) for end, length in zip(ends, known, strict=True))
    return window._replace(before=tuple(s.before for s in slides), after=after, same=None)


@writes(windows.UnfoldOperator)
def _write_unfold(w: Writer, op: windows.UnfoldOperator, x: Symbol) -> Any:
    def build(graph: Graph, x: Symbol, *given: Symbol) -> list[Symbol]:
        batch, *lengths, channels = x.lengths
        outputs = given[0] if given else op.places or _output_lengths(graph, op.window, lengths)
        pixels = x.reshape(batch, product(lengths), channels)
        padded = PadOperator([0, 1], constant_value=op.fill, axes=[1])(pixels)
        return [GatherOperator(1)(padded, _pixels_seen(graph, op.window, lengths, outputs))]

    return w.composed(build, [x, op.places] if isinstance(op.places, Symbol) else [x])


@writes(windows.FoldOperator)
def _write_fold(w: Writer, op: windows.FoldOperator, x: Symbol) -> Any:
    def build(graph: Graph, x: Symbol, *given: Symbol) -> list[Symbol]:
        batch, *outputs, _, channels = x.lengths
        lengths: Any = [(given[0] if given else op.lengths)[axis] for axis in range(len(outputs))]
        seen = _pixels_seen(graph, op.window, lengths, outputs)
        padded = ScatterAddOperator([batch, product(lengths) + 1, channels], 1)(x, seen)
        return [padded[:, :-1].reshape(batch, *lengths, channels)]

    return w.composed(build, [x, op.lengths] if isinstance(op.lengths, Symbol) else [x])


def _output_lengths(graph: Graph, window: Window, lengths: Sequence[Any]) -> list[Symbol]:
    """`Window.output_lengths` as nodes."""
    counts = []
    for axis, stride in enumerate(window.strides):
        inside = graph.lift(lengths[axis] + window.before[axis])
        room = inside + (window.after[axis] - window.extents[axis])
        if window.same is not None:
            room = inside - 1
        last = (room + (stride - 1) * window.ceil) // stride
        counts.append(last + (last * stride < inside).astype(INT64) if window.ceil else last + 1)
    return counts


def _pixels_seen(graph: Graph, window: Window, lengths: Sequence[Any], outputs: Any) -> Symbol:
    """The pixel under each tap, (*outputs, taps). One past the last pixel means padding."""
    rank, taps = len(lengths), np.indices(window.kernel, INT64).reshape(len(lengths), -1)
    number, inside = graph.lift(0), graph.lift(True)
    for axis, length in enumerate(lengths):
        count, stride, before = graph.lift(outputs[axis]), window.strides[axis], window.before[axis]
        if window.same is not None:
            covered = (count - 1) * stride + window.extents[axis] + window.after[axis]
            before = (MaxOperator()(covered - length, 0) + int(window.same == "first")) // 2
        starts = RangeOperator(count, dtype=INT64)().reshape(count, *[1] * (rank - axis)) * stride
        coordinate = starts + taps[axis] * window.dilations[axis] - before
        number = number * length + coordinate
        inside = inside & (coordinate >= 0) & (coordinate < length)
    return graph.apply(WhereOperator(), [inside, number, product(lengths)])[0]
