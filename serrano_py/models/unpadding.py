"""Unpadding: computing nothing for the zeros at the end of each row of a mask.

Each row is cut to its own length and executed by itself, all within the caller's one run.
Continuous batching then joins the rows again at each weight, with no padding between them. So no
operator needs to know of this, and a row has the same bits whatever rows come with it.

Which axes to cut is read from the shapes. An axis of an input is the batch or the length if it has
the name of that axis of the mask. Outputs seldom keep those names, so their shapes are inferred for
two sizes of the mask, and an axis that equals the batch or the length both times is taken for it.
Two samples prove nothing of `x[:, :4]`, so the shapes of each row's results are checked as well.
"""

from __future__ import annotations

import enum
import graphlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from serrano_py.core.dtypes import Array, dense
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.sizes import Dim, Dims
from serrano_py.graph.bodies import Body
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.steps import is_late
from serrano_py.pool.batching import runs_to_fill
from serrano_py.runs.active import ActiveRun
from serrano_py.serving.task_graphs import perform_all

#: The two shapes of the mask for which the outputs' shapes are inferred.
_SAMPLES = (2, 7), (3, 11)


class _Axis(enum.Enum):
    """An axis of the mask, by its number."""

    BATCH = 0
    LENGTH = 1


#: What each axis of a value is: one of the mask's two, or a fixed length.
_Axes = tuple[_Axis | int, ...]
#: Computes the outputs from the feeds of one row, which is this share of the run's work.
_ExecuteRow = Callable[[dict[Symbol, Any], float], Awaitable[Sequence[Any]]]


class Unpadding:
    """How to cut the inputs of `graph` into rows, and to join the rows of its `outputs`."""

    def __init__(self, graph: Graph, mask: str, outputs: Mapping[str, Symbol]) -> None:
        self._mask = _mask_named(graph, mask)
        roles = dict(zip(self._mask.spec.dims, _Axis, strict=True))
        self._inputs = {x: _axes_of_input(x, roles) for x in graph.inputs.values()}
        samples = (self._inferred_shapes(graph, [*outputs.values()], sizes) for sizes in _SAMPLES)
        self._outputs = [
            (name, _axes_of_output(name, y, *shapes), y.dtype)
            for (name, y), *shapes in zip(outputs.items(), *samples, strict=True)
        ]

    def _inferred_shapes(
        self, graph: Graph, outputs: list[Symbol], mask_shape: Sequence[int]
    ) -> list[Dims]:
        weights = [*graph.parameters.values(), *graph.defaults.values()]
        specs = [x.spec.with_dims(_shape(axes, mask_shape)) for x, axes in self._inputs.items()]
        body, scratch = Body(graph, [*self._inputs, *weights], outputs), Graph()
        arguments = [*map(scratch.placeholder, [*specs, *(x.spec for x in weights)])]
        try:
            return [y.spec.dims for y in body.inline(scratch, arguments)]
        except InputError as error:
            raise ModelError(
                f"unpad needs a model that takes any batch and length: {error}"
            ) from None

    async def execute(
        self, run: ActiveRun, values: Mapping[Symbol, Any], execute_row: _ExecuteRow
    ) -> list[Array]:
        """The outputs for the whole batch. A row that is all padding is not executed."""
        await run.leave_loop()
        mask = values[self._mask]
        fed = {x: axes for x, axes in self._inputs.items() if x in values}
        for x, axes in fed.items():
            if values[x].shape != (shape := _shape(axes, mask.shape)):
                raise InputError(
                    f"Input {x.name!r}: the shape must be {shape}, not {values[x].shape}."
                )
        # A row's length is the position after its last nonzero.
        lengths = ((mask != 0) * np.arange(1, mask.shape[1] + 1)).max(1, initial=0).tolist()
        total = sum(lengths)
        results = [np.zeros(_shape(axes, mask.shape), dtype) for _, axes, dtype in self._outputs]

        async def compute(row: int) -> None:
            length = lengths[row]
            own = {x: dense(_part(values[x], axes, row, length)) for x, axes in fed.items()}
            found = await execute_row({**values, **own}, length / total)
            for (name, axes, _), result, y in zip(self._outputs, results, found, strict=True):
                part = _part(result, axes, row, length)
                if y.shape != part.shape:
                    raise _cannot_join(name, f" A row of length {length} gave the shape {y.shape}.")
                part[...] = y

        await _for_each(run, [row for row, length in enumerate(lengths) if length], compute)
        return results


async def _for_each(
    run: ActiveRun, rows: list[int], compute: Callable[[int], Awaitable[None]]
) -> None:
    """Keep enough rows under way to fill batches. Any more would only delay other calls."""
    order = graphlib.TopologicalSorter[int](dict.fromkeys(rows, ()))
    for earlier, later in zip(rows, rows[runs_to_fill(run.admission.workers) :], strict=False):
        order.add(later, earlier)
    order.prepare()
    await perform_all(run, order, compute, awaiting=set(rows))


def _shape(axes: _Axes, mask_shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(mask_shape[axis.value] if isinstance(axis, _Axis) else axis for axis in axes)


def _part(array: Array, axes: _Axes, row: int, length: int) -> Array:
    """A view of one row, as a batch of one without its padding."""
    cuts: dict[_Axis | int, slice] = {_Axis.BATCH: slice(row, row + 1), _Axis.LENGTH: slice(length)}
    index: tuple[Any, ...] = (*(cuts.get(axis, slice(None)) for axis in axes), ...)
    return cast(Array, array[index])  # the ellipsis keeps a scalar an array


def _mask_named(graph: Graph, name: str) -> Symbol:
    if not isinstance(name, str) or name not in graph.inputs:
        raise ModelError(f"unpad names no input: {name!r} is not among {[*graph.inputs]}.")
    mask = graph.inputs[name]
    open_axes = {dim for dim in mask.spec.dims if not isinstance(dim, int)}
    if mask.ndim != 2 or len(open_axes) != 2 or is_late(mask.dtype):
        raise ModelError(
            f"unpad takes a mask of numbers with an open batch and length, and {name!r} is"
            f" {mask.spec}."
        )
    return mask


def _axes_of_input(x: Symbol, roles: Mapping[Dim, _Axis]) -> _Axes:
    if x.dtype == object or not all(isinstance(dim, int) or dim in roles for dim in x.spec.dims):
        raise ModelError(
            f"unpad cannot tell how to cut the input {x.name!r}, which is {x.spec}: each of its"
            f" open axes must have a name of the mask's, {[*map(str, roles)]}."
        )
    return tuple(dim if isinstance(dim, int) else roles[dim] for dim in x.spec.dims)


def _axes_of_output(name: str, y: Symbol, first: Dims, second: Dims) -> _Axes:
    """From the shapes that `y` has for the two `_SAMPLES`."""
    roles = dict[Any, _Axis](zip(zip(*_SAMPLES, strict=True), _Axis, strict=True))
    axes = tuple(
        a if isinstance(a, int) and a == b else roles.get((a, b))
        for a, b in zip(first, second, strict=False)
    )
    if y.dtype == object or None in axes or axes.count(_Axis.BATCH) != 1:
        raise _cannot_join(name)
    return cast(_Axes, axes)


def _cannot_join(name: str, evidence: str = "") -> ModelError:
    return ModelError(
        f"unpad cannot tell how to join the rows of {name!r}: it must have the mask's batch as"
        f" one axis, and the others must be fixed or the mask's length.{evidence}"
    )
