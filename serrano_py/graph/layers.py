"""Giving a layer its parameters, and keeping its running statistics up to date."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from serrano_py.core import inference
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator, label_of
from serrano_py.core.specs import TensorSpec
from serrano_py.core.weights import NewWeight, fixed

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol


def weights_for(graph: Graph, op: Operator, inputs: Sequence[TensorSpec]) -> list[Symbol]:
    """The layer's parameters. A second call, or a layer with the same label, shares them."""
    wanted = op._missing_weights(*inputs)
    if not wanted:
        return []
    # A call that is going to fail must not leave parameters behind.
    specs = [*inputs, *(TensorSpec(fixed(weight.shape), weight.dtype) for weight in wanted)]
    inference.infer(op, specs, [None] * len(specs))
    stem = label_of(op) or graph.layer_names.get(op) or _free_stem(graph, op, wanted)
    graph.layer_names[op] = stem
    return [_parameter(graph, f"{stem}.{weight.suffix}", weight) for weight in wanted]


def _free_stem(graph: Graph, op: Operator, wanted: Sequence[NewWeight]) -> str:
    kind = op._operator_kind
    while True:
        stem = f"{kind}_{number}" if (number := graph.layer_counts[kind]) else kind
        if all(f"{stem}.{weight.suffix}" not in graph for weight in wanted):
            return stem
        graph.layer_counts[kind] += 1


def _parameter(graph: Graph, name: str, weight: NewWeight) -> Symbol:
    shape, existing = fixed(weight.shape), graph.parameters.get(name)
    if existing is None:
        # Seeded by its name, so that adding a layer does not change the others' weights.
        rng = np.random.default_rng([graph.entropy, *name.encode()])
        array = weight.initialise(rng, shape).astype(weight.dtype)
        return graph.parameter(name, array, weight.trainable)
    if (existing.shape, existing.dtype) != (shape, weight.dtype):
        raise InputError(
            f"needs a {weight.dtype} {shape} for {name!r}, which an earlier call made as"
            f" {existing.dtype} {existing.shape}."
        )
    return existing


def track_statistics(graph: Graph, op: Operator, inputs: Sequence[Symbol]) -> None:
    """Assign what `op` learns in training to those of its inputs that are parameters."""
    for index, update in op._running_updates().items():
        if index < len(inputs) and (target := inputs[index]).name in graph.parameters:
            graph.check_outermost("keep running statistics")
            latest = graph.assignments.get(target, target)  # the layer may be called twice
            (graph.assignments[target],) = graph.add(update, [inputs[0], latest])
