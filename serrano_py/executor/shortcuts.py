"""A cache in front of `execute`, for calls whose work is less than the bookkeeping of a run.

A call's *signature* is what it asks for, with the dtype and shape of each input. That decides its
program, plan, binding and schedule, and whether its inputs pass their checks. So once a tiny call
has gone the whole way, all of those are kept in one record, and the next call with that signature
only allocates its results and calls the kernels.

A shortcut is no second path, because it only ever succeeds. If anything is amiss, from a closed
scheduler to an index that is out of range, the call is made again the ordinary way, which raises
the error. That is safe since kernels change nothing but their own results. For the same reason
Ctrl-C may land anywhere in here.
"""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from serrano_py.compiler.variants import PlanVariants
from serrano_py.core.cancellation import current_run
from serrano_py.core.dtypes import Array, aligned_empty, dense
from serrano_py.core.host import TUPLE_ITEMS_OFFSET
from serrano_py.executor.parameters import ParameterSet
from serrano_py.executor.schedule import Watch, schedule_of
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.steps import Home
from serrano_py.pool.threads import walk_here
from serrano_py.runs.admission import Admission

#: About 30 µs. A shortcut keeps the GIL, and an event loop's thread if it is awaited.
_MOST_CYCLES = 100_000
_ARENA_BYTES = 1 << 18
#: Arenas that are not in use. Unlike a pool's they need no lock, which Ctrl-C could leave held.
_arenas: list[Array] = []


class Shortcut:
    """One bound plan of kernels, and where its inputs and outputs go among the plan's arrays."""

    def __init__(
        self,
        bound: BoundPlan,
        constants: list[Any],
        inputs: Sequence[Symbol],
        names: Sequence[str],
    ) -> None:
        plan = bound.plan
        #: What the caller calls the outputs, if it has names for them.
        self.names = names
        self._bound, self._schedule = bound, schedule_of(plan, Watch.OWN)
        self._arrays: list[Any] = [None] * (1 + len(plan.bases)) + constants
        index_of = {x: index for index, x in enumerate(inputs)}
        self._feeds = [(base, index_of[x]) for base, x in enumerate(plan.feeds, 1)]
        self._outputs = [plan.results[y].buffer.base for y in plan.segment.outputs]
        self._header = self._schedule.address, bound.table_address, len(self._schedule.actions)

    def run(self, inputs: Sequence[Array], admission: Admission) -> list[Array] | None:
        """The outputs, or None if the call must go the ordinary way to get its error."""
        outer = current_run.get()
        if admission.is_refusing or (outer is not None and outer.stopped):
            return None
        bound, arrays = self._bound, self._arrays[:]
        for base, index in self._feeds:
            arrays[base] = dense(inputs[index])
        for base, shape, dtype in bound.allocations:
            arrays[base] = np.empty(shape, dtype)
        if bound.arena_bytes:
            arrays[0] = _take_arena()
        pinned, state = tuple(arrays), self._schedule.memory(*self._header)
        state.arrays = id(pinned) + TUPLE_ITEMS_OFFSET
        walk_here(ctypes.addressof(state), keeps_gil=True)
        if bound.arena_bytes:
            _arenas.append(arrays[0])
        return None if state.fault else [*map(arrays.__getitem__, self._outputs)]


def _take_arena() -> Array:
    try:
        return _arenas.pop()
    except IndexError:
        return aligned_empty((_ARENA_BYTES,), np.dtype(np.uint8))


def signature_of(request: Hashable, inputs: Collection[Any]) -> Hashable | None:
    """None if an input is anything but a NumPy array, and so has to be converted first."""
    signature: tuple[Any, ...] = (request,)
    for array in inputs:
        if type(array) is not np.ndarray:
            return None
        signature += array.dtype, array.shape
    return signature


def note_success(
    request: Hashable,
    plans: PlanVariants,
    inputs: Sequence[Symbol],
    values: dict[Symbol, Any],
    parameters: ParameterSet,
    workers: int,
    names: Sequence[str] = (),
) -> None:
    """Keep a shortcut with the `parameters` for the call that has just ended, if it can have one.

    The signature is taken from the `values` that were checked, and not from what the caller gave.
    """
    signature = signature_of(request, [*map(values.get, inputs)])
    if signature is None or parameters.shortcuts.get(signature) is not None:
        return
    found = plans.find(tuple(values[x].shape[axis] for x, axis in plans.segment.axes), workers)
    shortcut: Shortcut | bool = False
    if found and plans.switches is None and _is_tiny(bound := found[0], inputs):
        constants = parameters.ready(bound.plan)
        shortcut = constants is not None and Shortcut(bound, constants, inputs, names)
    parameters.shortcuts.put(signature, shortcut)


def _is_tiny(bound: BoundPlan, inputs: Sequence[Symbol]) -> bool:
    """Whether a few of the CPU's kernels make each output anew, from nothing but `inputs`."""
    plan = bound.plan
    if bound.cost > _MOST_CYCLES or bound.arena_bytes > _ARENA_BYTES:
        return False
    schedule, results = schedule_of(plan, Watch.OWN), [*map(plan.results.get, plan.segment.outputs)]
    fresh = {y.buffer for y in results if y is not None and y.buffer.home is Home.RESULT}
    return (
        plan.backend.queue is None
        and plan.rest is None
        and bool(schedule.actions)
        and not (schedule.calls_python or schedule.has_edges)
        and len(fresh) == len(results)
        and {*plan.segment.inputs} <= {*inputs}
        and not any(x.dtype == object for x in (*inputs, *plan.segment.outputs))
    )
