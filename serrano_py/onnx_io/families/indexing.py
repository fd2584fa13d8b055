"""Operators that pick elements, or write to them, by their coordinates."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from serrano_py.core import inference
from serrano_py.core.dtypes import BOOL, FLOAT32, INT32, INT64, is_float, widened
from serrano_py.core.errors import ModelError
from serrano_py.core.inference import check_shape
from serrano_py.core.settings import axis_in
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import reads_alike, written_alike
from serrano_py.onnx_io.families.shapes import written_slice
from serrano_py.onnx_io.families.strictness import in_range
from serrano_py.onnx_io.nodes import Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import OPSET, Input, Writer, writes
from serrano_py.operators import creation, indexing, requirements, routing, views
from serrano_py.operators.indexing import positions
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.requirements import require
from serrano_py.operators.scattering import ScatterElementsOperator, ScatterNDOperator, Targets
from serrano_py.operators.updates import PutOperator, UpdateSliceOperator
from serrano_py.operators.views import BroadcastOperator

reads_alike("Gather", indexing.GatherOperator)
reads_alike("GatherElements", indexing.GatherElementsOperator)
reads_alike("GatherND", indexing.GatherNDOperator)
reads_alike("NonZero", indexing.NonZeroOperator)


def _as_indices(w: Writer, x: Symbol) -> Input:
    return x if x.dtype == INT32 else w.cast(x, INT64)


@writes(indexing.GatherOperator, indexing.GatherElementsOperator)
def _write_gather(w: Writer, op: Any, data: Symbol, indices: Symbol) -> Any:
    op_type = "Gather" if isinstance(op, indexing.GatherOperator) else "GatherElements"
    return w.node(op_type, data, _as_indices(w, indices), axis=op.axis)


@writes(indexing.GatherNDOperator)
def _write_gather_nd(
    w: Writer, op: indexing.GatherNDOperator, data: Symbol, indices: Symbol
) -> Any:
    return w.node("GatherND", data, w.cast(indices, INT64), batch_dims=op.batch_dims)


@writes(indexing.NonZeroOperator)
def _write_nonzero(w: Writer, op: Any, x: Symbol) -> Any:
    return w.node("NonZero", x if x.dtype in (BOOL, FLOAT32, INT32, INT64) else w.cast(x, BOOL))


@converts("ScatterND")
def _read_scatter_nd(node: OnnxNode) -> Converted:
    return node.apply(ScatterNDOperator(node.get("reduction", "none")), *node.inputs)


@writes(ScatterNDOperator)
def _write_scatter(
    w: Writer, op: ScatterNDOperator, data: Symbol, indices: Symbol, updates: Symbol
) -> Any:
    if op.reduction != "mean":
        return written_alike("ScatterND", w, op, data, w.cast(indices, INT64), updates)
    if not is_float(data.dtype):
        raise ModelError(
            f"{inference.title(op)} has no mean of integers in opset {OPSET}, which files use."
        )
    return w.composed(_mean_by_sums, [data, indices, updates])


def _mean_by_sums(graph: Graph, data: Symbol, indices: Symbol, updates: Symbol) -> list[Symbol]:
    targets = Targets(data, indices, updates)
    counts = targets.counts(widened(data.dtype))
    mean = targets.added(data / counts, updates / targets.read(counts), counts.dtype)
    return [mean.astype(data.dtype)]


@converts("Scatter", "ScatterElements")
def _read_scatter_elements(node: OnnxNode) -> Converted:
    op = ScatterElementsOperator(node["axis"], node.get("reduction", "none"))
    return node.apply(op, *node.inputs)


@converts("TensorScatter")
def _read_tensor_scatter(node: OnnxNode) -> Converted:
    cache, update, starts = node.input(0), node.input(1), node.optional(2)
    axis = axis_in(node["axis"], cache.ndim)
    if axis == 0 or update.ndim != cache.ndim:
        raise ModelError(f"cannot update {cache.shape} along axis {axis} with {update.shape}.")
    coordinates = [positions(cache, each, axis + 1) for each in range(axis)]
    coordinates.append(positions(update, axis, axis + 1))
    if starts is not None:
        check_shape(starts.spec, "write_indices", None)
        starts = in_range(starts, np.iinfo(INT64).max, "write index")
        coordinates[axis] += starts.reshape([cache.lengths[0], *[1] * axis])
    if node.choice("mode", ["linear", "circular"]) == "circular":
        fits = node.graph.lift(cache.lengths[axis] - update.lengths[axis]) >= 0
        update = require(update, fits, "the update is longer than the cache.")
        coordinates[axis] %= cache.lengths[axis]
    else:
        coordinates[axis] = in_range(coordinates[axis], cache.lengths[axis], "position")
    indexed = cache.lengths[: axis + 1]
    rows = cache.reshape([math.prod(indexed), *cache.lengths[axis + 1 :]])
    offsets = indexing.flat_index(coordinates, indexed)[..., None]
    return node.apply(ScatterNDOperator(), rows, offsets, update).reshape(cache.lengths)


@converts("OneHot", constant_inputs=(1, 2))
def _read_one_hot(node: OnnxNode) -> Converted:
    indices, depth = node.input(0).astype(INT64), node.setting("depth")
    if node.opset < 11:  # a negative index was out of range, and did not count from the end
        indices = WhereOperator()(indices < 0, np.iinfo(INT64).max, indices)
    depth = depth.astype(INT64) if isinstance(depth, Symbol) else depth
    return node.apply(indexing.OneHotOperator(depth, node["axis"]), indices, node.input(2))


@converts("Trilu")
def _read_trilu(node: OnnxNode) -> Converted:
    x, k = node.input(0), node.optional(1)
    if x.ndim < 2:
        raise ModelError(f"takes matrices, not {x.shape}.")
    diagonal = positions(x, x.ndim - 1, x.ndim) - positions(x, x.ndim - 2, x.ndim)
    edge = 0 if k is None else k.reshape(())
    kept = diagonal >= edge if node["upper"] else diagonal <= edge
    return node.apply(WhereOperator(), kept, x, np.zeros((), x.dtype))


@converts("EyeLike")
def _read_eye_like(node: OnnxNode) -> Converted:
    x = node.input(0)
    check_shape(x.spec, "its input", None, None)
    rows, columns = x.lengths
    return node.apply(creation.EyeOperator(rows, columns, node["k"], node.dtype("dtype", x.dtype)))


@converts("Compress")
def _read_compress(node: OnnxNode) -> Converted:
    x, condition, axis = node.input(0), node.input(1), node["axis"]
    check_shape(condition.spec, "the condition", None)
    chosen = indexing.NonZeroOperator()(condition)[0]
    gather = indexing.GatherOperator(axis or 0)
    return node.apply(gather, x.reshape(-1) if axis is None else x, chosen)


@converts("ReverseSequence")
def _read_reverse_sequence(node: OnnxNode) -> Converted:
    x, time = node.input(0), node.choice("time_axis", [0, 1])
    batch = node.choice("batch_axis", [1 - time])
    if x.ndim < 2:
        raise ModelError(f"needs a batch axis and a time axis, which {x.shape} lacks.")
    counts = node.input(1).reshape([x.lengths[batch], *[1] * (x.ndim - batch - 1)])
    return reversed_sequences(x, in_range(counts, x.lengths[time] + 1, "length"), time)


def reversed_sequences(x: Symbol, counts: Symbol, time: int = 0) -> Symbol:
    """`x` with each sequence's first steps in reverse order. Their `counts` broadcast to it."""
    steps = positions(x, time, x.ndim)
    sources = BroadcastOperator(x.lengths)(
        WhereOperator()(steps < counts, counts - 1 - steps, steps)
    )
    picked: Symbol = indexing.GatherElementsOperator(time)(x, sources)
    return picked


@writes(indexing.ScatterAddOperator)
def _write_scatter_add(
    w: Writer, op: indexing.ScatterAddOperator, updates: Symbol, indices: Symbol
) -> Any:
    def pick(offsets: Input) -> Any:
        return w.node("Gather", offsets, _as_indices(w, indices), axis=op.axis)

    return _added_back(w, w.vector(op.shape), pick, updates)


@writes(views.UnsliceOperator)
def _write_unslice(w: Writer, op: views.UnsliceOperator, x: Symbol) -> Any:
    return _added_back(w, w.vector(op.shape), lambda offsets: written_slice(w, op, offsets), x)


@writes(UpdateSliceOperator)
def _write_update_slice(w: Writer, op: UpdateSliceOperator, x: Symbol, value: Symbol) -> Any:
    return _written_back(w, x, lambda offsets: written_slice(w, op, offsets), value, "none")


@writes(PutOperator)
def _write_put(w: Writer, op: PutOperator, x: Symbol, indices: Symbol, value: Symbol) -> Any:
    def pick(offsets: Input) -> Any:
        return w.node("Gather", offsets, _as_indices(w, indices), axis=op.axis)

    return _written_back(w, x, pick, value, "none")


def _added_back(w: Writer, shape: Input, pick: Callable[[Input], Input], updates: Symbol) -> Any:
    """The transpose of any `pick` of elements."""
    zeros = w.node("ConstantOfShape", shape, value=np.zeros(1, updates.dtype))
    return _written_back(w, zeros, pick, updates, "add")


def _written_back(
    w: Writer, x: Input, pick: Callable[[Input], Input], updates: Symbol, reduction: str
) -> Any:
    """`x` with `updates` for any `pick` of its elements. Picking from 0, 1, 2, ... shows where."""
    shape, offsets = (
        w.node("Shape", x),
        w.node("Range", np.int64(0), w.node("Size", x), np.int64(1)),
    )
    picked = pick(w.node("Reshape", offsets, shape, allowzero=1))
    spread = w.node("Expand", updates, w.node("Shape", picked))
    flat = (w.node("Reshape", each, w.vector(-1)) for each in (x, picked, spread))
    written = w.node("ScatterElements", *flat, reduction=reduction)
    return w.node("Reshape", written, shape, allowzero=1)


@writes(indexing.CheckedClassOperator)
def _write_checked_class(w: Writer, op: indexing.CheckedClassOperator, x: Symbol) -> Any:
    """ONNX has no assertion, but a Gather out of range is an error, which serves as one."""
    count, zero, classes = w.scalar(op.count), np.int64(0), w.cast(x, INT64)
    unwrapped = w.node("Where", w.node("Less", classes, zero), count, classes)
    return w.node("Gather", w.node("Range", zero, count, np.int64(1)), unwrapped)


@writes(requirements.AssertOperator)
def _write_assert(w: Writer, op: requirements.AssertOperator, holds: Symbol) -> Any:
    """Likewise: a false condition reads past the end of a table of one element."""
    return w.node("Gather", np.array([True]), w.cast(w.node("Not", holds), INT64))


@writes(routing.LastWriterOperator)
def _write_last_writer(w: Writer, op: routing.LastWriterOperator, targets: Symbol) -> Any:
    nobody, one = np.array([-1], INT64), np.int64(1)
    last = w.node("ReduceMax", w.node("Concat", targets, nobody, axis=0))
    unwritten = w.node("ConstantOfShape", w.node("Add", last, one), value=nobody)
    offsets = w.node("Range", np.int64(0), w.node("Size", targets), one)
    return w.node("ScatterElements", unwritten, targets, offsets, reduction="max")
