"""The program behind one operator's `compute` or `grad_compute`, cached by what it computes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from serrano_py.backends.devices import DeviceIndex, backend_for
from serrano_py.compiler.variants import PlanVariants
from serrano_py.core import inference, settings
from serrano_py.core.caches import BoundedCache
from serrano_py.core.device_arrays import Data
from serrano_py.core.dtypes import DType, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, label_of
from serrano_py.executor.shortcuts import Shortcuts
from serrano_py.graph.autodiff import as_upstream, weighted_gradients
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.creation import ones_like
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.plan.segment import CompileOptions, whole


class Differentiation(NamedTuple):
    """`slots` says for each input which of the distinct tensors it is."""

    slots: tuple[int, ...]
    has_upstream: bool
    #: How many of the operator's outputs are given: all or none.
    known: int = 0


class OperatorProgram(NamedTuple):
    """`inputs` are the operator's distinct tensors, any upstream gradients, and any outputs."""

    plans: PlanVariants
    inputs: list[Symbol]
    graph: Graph


_LARGE, _LONGEST_FIXED = 1 << 15, 16
_DTYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")
_programs = BoundedCache[Hashable, OperatorProgram](512)
shortcuts = Shortcuts()


def identity_of(op: Operator) -> Hashable | None:
    """What built-in operators share exactly when they compute alike; None for a user's."""
    return (settings.signature_of(op), op._follows_onnx) if settings.is_ours(type(op)) else None


def key_of(
    op: Operator,
    identity: object,
    arrays: Sequence[Data],
    how: Differentiation | None,
    device: DeviceIndex,
) -> Hashable | None:
    """What calls that can share a program have in common; None for a user's own Python code."""
    if identity is None:
        if not (isinstance(op, ElementwiseOperator) and _is_only_a_formula(op)):
            return None
        count = len(how.slots) if how else len(arrays)
        dtypes = [arrays[how.slots[i] if how else i].dtype for i in range(count)]
        with inference.blaming(op):
            identity = type(op), op.input_type, op._expressions(dtypes)
    return identity, label_of(op), how, device, _outline(*map(_DTYPE_AND_SHAPE, arrays))


@functools.lru_cache(maxsize=256)
def _outline(*tensors: tuple[DType, tuple[int, ...]]) -> Hashable:
    return tuple((dtype, *dims) for (dtype, _), dims in zip(tensors, _opened(tensors), strict=True))


def _opened(tensors: Sequence[tuple[DType, tuple[int, ...]]]) -> list[list[int | None]]:
    """The shapes that a program is compiled for: most lengths stay open, so that calls share it.

    An axis of length 1 decides how to broadcast. A short axis, such as the three coordinates of
    many points, decides how to vectorise, which is worth a program if there is much to compute.
    """
    is_large = any(math.prod(shape) >= _LARGE for _, shape in tensors)
    longest = _LONGEST_FIXED if is_large else 1
    return [[n if 1 <= n <= longest else None for n in shape] for _, shape in tensors]


def _is_only_a_formula(op: ElementwiseOperator) -> bool:
    return settings.is_ours(op.infer) and settings.has_our_gradient(op)


def cached(key: Hashable | None, arrays: Sequence[Data]) -> OperatorProgram | None:
    if key is None:
        return None
    return _programs.get(key) or _programs.get((key, *[array.shape for array in arrays]))


def build(
    key: Hashable | None,
    op: Operator,
    arrays: Sequence[Data],
    how: Differentiation | None,
    device: DeviceIndex,
) -> OperatorProgram:
    """With a `key` the program is kept, so `op` must be a copy that nobody else can change."""
    if key is None:
        return _build(op, arrays, how, device, open_axes=False)
    try:
        return _programs.put(key, _build(op, arrays, how, device, open_axes=True))
    except InputError:
        # Either the rank of a result depends on a length, or the shapes are wrong. Then this
        # fails again, with a message that has the numbers in it.
        fixed = _build(op, arrays, how, device, open_axes=False)
        return _programs.put((key, *[array.shape for array in arrays]), fixed)


def _build(
    op: Operator,
    arrays: Sequence[Data],
    how: Differentiation | None,
    device: DeviceIndex,
    open_axes: bool,
) -> OperatorProgram:
    graph = Graph(seed=0)  # a value and its gradient share streams; the draw makes them random
    shapes = _opened([*map(_DTYPE_AND_SHAPE, arrays)]) if open_axes else [a.shape for a in arrays]
    inputs = [graph.input(f"input_{i}", shapes[i], a.dtype) for i, a in enumerate(arrays)]
    with inference.blaming(op):
        operands = op._node_inputs([inputs[slot] for slot in how.slots] if how else inputs)
    outputs = list(op._add_to(graph, operands, None))
    known = []
    if how is not None:
        count = len(set(how.slots))
        if how.known:
            inputs[-how.known :] = known = outputs
        given = inputs[count : len(inputs) - how.known]
        upstream = map(as_upstream, given, outputs) if how.has_upstream else map(ones_like, outputs)
        floating = [x for x in inputs[:count] if is_float(x.dtype)]
        outputs = weighted_gradients(list(zip(outputs, upstream, strict=True)), floating)
    plans = PlanVariants(whole(outputs, known), CompileOptions(training=True), backend_for(device))
    return OperatorProgram(plans, inputs, graph)
