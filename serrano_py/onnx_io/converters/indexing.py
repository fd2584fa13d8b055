"""Operators that pick elements, or write to them, by their coordinates."""

import math

import numpy as np

from serrano_py.core.dtypes import INT64
from serrano_py.core.errors import ModelError
from serrano_py.core.settings import axis_in
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.nodes import Converted, Node, converts
from serrano_py.operators import creation, indexing
from serrano_py.operators.indexing import positions
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.rare.base import check_shape
from serrano_py.operators.rare.scattering import ScatterElementsOperator, ScatterNDOperator
from serrano_py.operators.views import BroadcastOperator


@converts("ScatterND")
def _scatter_nd(node: Node) -> Converted:
    return node.apply(ScatterNDOperator(node.get("reduction", "none")), *node.inputs)


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Converted:
    op = ScatterElementsOperator(node["axis"], node.get("reduction", "none"))
    return node.apply(op, *node.inputs)


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Converted:
    cache, update, starts = node.input(0), node.input(1), node.optional(2)
    axis = axis_in(node["axis"], cache.ndim)
    if axis == 0 or update.ndim != cache.ndim:
        raise ModelError(f"cannot update {cache.shape} along axis {axis} with {update.shape}.")
    coordinates = [positions(update, each, axis + 1) for each in range(axis + 1)]
    if starts is not None:
        coordinates[axis] += starts.reshape([cache.lengths[0], *[1] * axis])
    if node.choice("mode", ["linear", "circular"]) == "circular":
        coordinates[axis] %= cache.lengths[axis]
    else:
        checked = indexing.CheckedClassOperator(cache.lengths[axis], "position")
        coordinates[axis] = checked(coordinates[axis])
    indexed = cache.lengths[: axis + 1]
    rows = cache.reshape([math.prod(indexed), *cache.lengths[axis + 1 :]])
    places = indexing.flat_index(coordinates, indexed)[..., None]
    return node.apply(ScatterNDOperator(), rows, places, update).reshape(cache.lengths)


@converts("OneHot", constant_inputs=(1, 2))
def _one_hot(node: Node) -> Converted:
    indices, depth = node.input(0).astype(INT64), node.setting("depth")
    if node.opset < 11:  # a negative index was out of range, and did not count from the end
        indices = WhereOperator()(indices < 0, np.iinfo(INT64).max, indices)
    depth = depth.astype(INT64) if isinstance(depth, Symbol) else depth
    return node.apply(indexing.OneHotOperator(depth, node["axis"]), indices, node.input(2))


@converts("Trilu")
def _trilu(node: Node) -> Converted:
    x, k = node.input(0), node.optional(1)
    if x.ndim < 2:
        raise ModelError(f"takes matrices, not {x.shape}.")
    diagonal = positions(x, x.ndim - 1, x.ndim) - positions(x, x.ndim - 2, x.ndim)
    edge = 0 if k is None else k.reshape(())
    kept = diagonal >= edge if node["upper"] else diagonal <= edge
    return node.apply(WhereOperator(), kept, x, np.zeros((), x.dtype))


@converts("EyeLike")
def _eye_like(node: Node) -> Converted:
    x = node.input(0)
    check_shape(x.spec, "its input", None, None)
    rows, columns = x.lengths
    return node.apply(creation.EyeOperator(rows, columns, node["k"], node.dtype("dtype", x.dtype)))


@converts("Compress")
def _compress(node: Node) -> Converted:
    x, condition, axis = node.input(0), node.input(1), node["axis"]
    check_shape(condition.spec, "the condition", None)
    chosen = indexing.NonZeroOperator()(condition)[0]
    gather = indexing.GatherOperator(axis or 0)
    return node.apply(gather, x.reshape(-1) if axis is None else x, chosen)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Converted:
    x, time = node.input(0), node.choice("time_axis", [0, 1])
    batch = node.choice("batch_axis", [1 - time])
    if x.ndim < 2:
        raise ModelError(f"needs a batch axis and a time axis, which {x.shape} lacks.")
    counts = node.input(1).reshape([x.lengths[batch], *[1] * (x.ndim - batch - 1)])
    counts = indexing.CheckedClassOperator(x.lengths[time] + 1, "length")(counts)
    steps = positions(x, time, x.ndim)
    sources = BroadcastOperator(x.lengths)(
        WhereOperator()(steps < counts, counts - 1 - steps, steps)
    )
    return node.apply(indexing.GatherElementsOperator(time), x, sources)
