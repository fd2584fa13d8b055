"""The gradient of an operator's outputs, through all the operators that it reads."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.core import chains
from serrano_py.core.device_arrays import exported
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError
from serrano_py.core.inference import title
from serrano_py.core.tensor import Tensor, as_data
from serrano_py.runs.active import ActiveRun
from serrano_py.serving.operator_calls import gradient_keys
from serrano_py.serving.operator_lists import OperatorList
from serrano_py.serving.task_graphs import perform_all

#: The gradients that have arrived at one tensor, by the reader that each came from.
Parts = dict[tuple[int, str], Tensor]


async def backpropagate(
    run: ActiveRun, chain: OperatorList, upstream: Sequence[Any] | None
) -> dict[str, Tensor]:
    """The gradient of the chain's first operator, for each labelled floating tensor it reads."""
    leaves, owners = _leaves(chain)
    if chain.operators and not leaves:
        raise InputError(
            f"{title(chain.operators[0])} reads no floating tensor that has a label: give one to"
            ' each that needs a gradient, as in Tensor(w, label="w").'
        )
    _refuse_shared_memory(chain)
    await chain.compute(run, share=1 / 2)
    sources, readers = chain.dependencies.sources, _readers_towards(owners, chain)
    at_outputs: dict[tuple[int, int], Parts] = defaultdict(dict)
    at_leaves: dict[str, Parts] = defaultdict(dict)

    async def differentiate(index: int) -> None:
        inputs, outputs = chain.inputs_of(index), chain.results[index]
        arrived = [at_outputs.pop((index, id(y)), {}) for y in outputs]
        if index and not any(arrived):
            return  # what reads it passes no gradient on
        given = [*map(_total, arrived, outputs)] if index else upstream
        call = chain.call(run, index, 1 / (2 * len(readers)))
        grads = await call.differentiate(inputs, given, outputs)
        for position, key in enumerate(gradient_keys(inputs)):
            if key in grads and position in sources[index]:
                writer, source = sources[index][position]
                at_outputs[writer, id(source.among(chain.results[writer]))][index, key] = grads[key]
            elif key in grads and getattr(inputs[position], "label", None) is not None:
                at_leaves[key][index, key] = grads[key]

    await perform_all(run, chains.ordered(chain.operators, readers), differentiate, chain.awaiting)
    return {label: Tensor(_total(at_leaves[label], x), label) for label, x in leaves.items()}


def _refuse_shared_memory(chain: OperatorList) -> None:
    """A gradient follows operators, and needs their inputs as they were."""
    dependencies = chain.dependencies
    for index, op in enumerate(chain.operators):
        positions = {position for position, _, _ in dependencies.links[index]}
        if dependencies.overwrites_input(index) or positions - dependencies.sources[index].keys():
            raise InputError(
                f"{title(op)} reads a tensor that this run writes, which a gradient cannot follow:"
                " give it the operator as its input, and compute nothing in place."
            )


def _leaves(chain: OperatorList) -> tuple[dict[str, Tensor], set[int]]:
    """The labelled floating tensors, and the operators that read one themselves."""
    leaves: dict[str, Tensor] = {}
    owners = set()
    for index, op in enumerate(chain.operators):
        for x in op.input_tensors:
            if (
                isinstance(x, Tensor)
                and x.label is not None
                and is_float(x.dtype.newbyteorder("="))
            ):
                if exported(as_data(leaves.setdefault(x.label, x))) is not exported(as_data(x)):
                    raise InputError(f"Two different tensors have the label {x.label!r}.")
                owners.add(index)
    return leaves, owners


def _readers_towards(owners: set[int], chain: OperatorList) -> dict[int, set[int]]:
    """The readers of each operator that lies between the `owners` and the end of the chain."""
    readers: dict[int, set[int]] = defaultdict(set)
    for reader, sources in enumerate(chain.dependencies.sources):
        for writer, _ in sources.values():
            readers[writer].add(reader)
    found, stack = {}, list(owners)
    while stack:
        if (index := stack.pop()) not in found:
            found[index] = readers[index]
            stack += readers[index]
    return found


def _total(parts: Parts, like: Tensor) -> Any:
    """Added in the readers' order, whichever of them ended first."""
    if not parts:
        return np.zeros(like.shape, like.dtype)
    return functools.reduce(operator.add, (exported(as_data(parts[key])) for key in sorted(parts)))
