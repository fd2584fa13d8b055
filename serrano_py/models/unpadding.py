"""Unpadding: computing nothing for the zeros at the end of each row of a mask.

Each row is cut to its own length and executed by itself, all within the caller's one run.
Continuous batching then joins the rows again at each weight, with no padding between them. So no
operator needs to know of this, and a row has the same bits whatever rows come with it.

Which axes to cut is read from the shapes. An input's axis is the batch's or the length's if it has
the same name as the mask's. An output's is if it follows that one through shape inference.
"""

from __future__ import annotations

import enum
import graphlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import numpy as np

from serrano_py.core.dtypes import Array, dense
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.sizes import Dim
from serrano_py.graph.bodies import Body
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.runs.active import ActiveRun
from serrano_py.serving.task_graphs import perform_all

#: Two batch sizes and lengths to infer shapes for. No other axis is likely to follow both.
_TRIALS = (2, 7), (3, 11)


class Axis(enum.Enum):
    BATCH = 0
    LENGTH = 1


#: What each axis of a value is: one of the mask's two, or a fixed length.
Axes = tuple[Axis | int, ...]


class Unpadding:
    """How to cut the inputs of `graph` into rows, and to join the rows of its `outputs`."""

    def __init__(self, graph: Graph, mask: str, outputs: Mapping[str, Symbol]) -> None:
        if mask not in graph.inputs:
            raise ModelError(f"unpad names no input: {mask!r} is not among {[*graph.inputs]}.")
        self._mask = graph.inputs[mask]
        dims = self._mask.spec.dims
        if len(dims) != 2 or len({dim for dim in dims if not isinstance(dim, int)}) != 2:
            raise ModelError(
                f"unpad takes a mask with an open batch and length, and {mask!r} has the shape"
                f" {self._mask.spec.shape}."
            )
        roles = dict(zip(dims, Axis, strict=True))
        self._inputs = {x: _axes_of_input(x, roles) for x in graph.inputs.values()}
        trials = (self._shapes(graph, [*outputs.values()], sizes) for sizes in _TRIALS)
        self._outputs = [*map(_axes_of_output, outputs, *trials)]
        self._dtypes = [y.dtype for y in outputs.values()]

    def _shapes(self, graph: Graph, outputs: list[Symbol], sizes: tuple[int, int]) -> list[Any]:
        """The shapes of `outputs` for a mask of these `sizes`."""
        trial, sources = (
            Graph(),
            [*self._inputs, *graph.parameters.values(), *graph.defaults.values()],
        )
        specs = [
            x.spec.with_dims(_shape(self._inputs[x], sizes)) if x in self._inputs else x.spec
            for x in sources
        ]
        try:
            results = Body(graph, sources, outputs).inline(trial, [*map(trial.placeholder, specs)])
        except InputError as error:
            raise ModelError(
                f"unpad needs a model that takes any batch and length: {error}"
            ) from None
        return [y.spec.dims if y.dtype != object else [None] for y in results]

    async def execute(
        self,
        run: ActiveRun,
        values: Mapping[Symbol, Any],
        execute_row: Callable[[dict[Symbol, Any], float], Awaitable[Sequence[Any]]],
    ) -> list[Array]:
        """The outputs, from `execute_row(values, share)` for each row that is not all padding."""
        await run.leave_loop()
        if (mask := values.get(self._mask)) is None:
            raise InputError(f"Nothing was fed for the mask {self._mask.name!r}.")
        for x in self._inputs.keys() & values.keys():
            if values[x].shape != (shape := _shape(self._inputs[x], mask.shape)):
                raise InputError(
                    f"Input {x.name!r}: the shape must be {shape}, not {values[x].shape}."
                )
        lengths = ((mask != 0) * np.arange(1, mask.shape[1] + 1)).max(1, initial=0).tolist()
        results = [
            np.zeros(_shape(y, mask.shape), t)
            for y, t in zip(self._outputs, self._dtypes, strict=True)
        ]
        total = sum(lengths)

        async def compute(row: int) -> None:
            def part(axes: Axes) -> tuple[Any, ...]:
                cuts = {Axis.BATCH: slice(row, row + 1), Axis.LENGTH: slice(lengths[row])}
                return (*(cuts[x] if isinstance(x, Axis) else slice(None) for x in axes), ...)

            own = {
                x: dense(values[x][part(axes)]) for x, axes in self._inputs.items() if x in values
            }
            found = await execute_row({**values, **own}, lengths[row] / total)
            for result, axes, y in zip(results, self._outputs, found, strict=True):
                result[part(axes)] = y

        rows = [row for row, length in enumerate(lengths) if length]
        (order := graphlib.TopologicalSorter[int](dict.fromkeys(rows, ()))).prepare()
        await perform_all(run, order, compute, awaiting=range(len(lengths)))
        return results


def _shape(axes: Axes, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sizes[axis.value] if isinstance(axis, Axis) else axis for axis in axes)


def _axes_of_input(x: Symbol, roles: Mapping[Dim, Axis]) -> Axes:
    if x.dtype == object or not all(isinstance(dim, int) or dim in roles for dim in x.spec.dims):
        raise ModelError(
            f"unpad cannot tell how to cut the input {x.name!r}: its shape {x.spec.shape} has an"
            " open axis that is not named as the mask's are."
        )
    return tuple(dim if isinstance(dim, int) else roles[dim] for dim in x.spec.dims)


def _axes_of_output(name: str, *shapes: Sequence[Any]) -> Axes:
    """From its shape in each of the `_TRIALS`."""
    roles = dict(zip(zip(*_TRIALS, strict=True), Axis, strict=True))
    pairs = [*zip(*shapes, strict=False)]
    axes = tuple(a if isinstance(a, int) and a == b else roles.get((a, b)) for a, b in pairs)
    if None in axes or axes.count(Axis.BATCH) != 1:
        raise ModelError(
            f"unpad cannot tell how to join the rows of {name!r}: it must have the mask's batch as"
            " one axis, and the others must be fixed or the mask's length."
        )
    return axes  # type: ignore[return-value]
