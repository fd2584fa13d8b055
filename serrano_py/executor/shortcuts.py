"""A cache in front of `execute`, for calls whose work is less than the bookkeeping of a run.

A call's *signature* is what it asks for, with the dtype and shape of each input. That decides its
program, plan, binding and schedule, and whether its inputs pass their checks. So once a tiny call
has gone the whole way, all of those are kept in one record, and the next call with that signature
only allocates its results and calls the kernels.

A shortcut has no errors of its own. If anything is amiss, from a closed scheduler to an index that
is out of range, it gives up, and the call is made again the ordinary way, which raises the error.
That is safe since kernels change nothing but their own results. For the same reason Ctrl-C may land
anywhere in here.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from serrano_py.compiler.variants import PlanVariants
from serrano_py.core.caches import BoundedCache
from serrano_py.core.cancellation import current_run
from serrano_py.core.dtypes import Array, aligned_empty, dense
from serrano_py.core.host import TUPLE_ITEMS_OFFSET
from serrano_py.executor.parameters import ParameterSet
from serrano_py.executor.schedule import Watch, schedule_of
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.plan import BoundPlan, Plan
from serrano_py.plan.steps import Home
from serrano_py.pool.threads import walk_here
from serrano_py.runs.admission import Admission

#: A shortcut keeps the GIL, and an event loop's thread if it is awaited. So it has about 30 µs of
#: work at most. Its inputs, results and arena are bounded too, since a cost is only an estimate:
#: it knows nothing of slow cases in a formula, or of an input that is mapped from a disk.
_MOST_CYCLES, _MOST_BYTES = 100_000, 1 << 16
_MOST_SIGNATURES = 512
#: Arenas that are not in use. Unlike a pool's they need no lock, which Ctrl-C could leave held.
_arenas: list[Array] = []


class Shortcuts:
    """Those of one model, or of all operators. `asked` is any key for what a call asks for."""

    def __init__(self) -> None:
        #: A shortcut belongs to its bound plan, so that this keeps no plan or weight alive.
        self._by_signature = BoundedCache[Hashable, weakref.ref[Shortcut]](_MOST_SIGNATURES)

    def find(self, asked: Hashable, inputs: Collection[Any]) -> Shortcut | None:
        signature: tuple[Any, ...] = (asked,)
        for array in inputs:
            if type(array) is not np.ndarray:  # anything else has to be converted first
                return None
            signature += array.dtype, array.shape
        reference = self._by_signature.get(signature)
        return None if reference is None else reference()

    def note_success(
        self,
        asked: Hashable,
        plans: PlanVariants,
        inputs: Sequence[Symbol],
        values: dict[Symbol, Any],
        workers: int,
        names: Sequence[str] = (),
    ) -> None:
        """Keep a shortcut for the call that has just ended, if it can have one.

        The signature is taken from the `values` that were checked, not from what the caller gave.
        """
        signature: tuple[Any, ...] = (asked,)
        nbytes = 0
        for array in map(values.get, inputs):
            if type(array) is not np.ndarray or (nbytes := nbytes + array.nbytes) > _MOST_BYTES:
                return
            signature += array.dtype, array.shape
        if plans.switches is not None:  # the feeds' values choose the plan, and not their shapes
            return
        sizes = tuple(values[x].shape[axis] for x, axis in plans.segment.axes)
        bound, _ = plans.find(sizes, workers) or (None, None)
        if bound is None or bound.cost > _MOST_CYCLES or nbytes + bound.nbytes > _MOST_BYTES:
            return
        if signature not in bound.derived:
            is_possible = _is_only_kernels(bound.plan, inputs)
            bound.derived[signature] = Shortcut(bound, inputs, names) if is_possible else None
        if (shortcut := bound.derived[signature]) is not None:
            self._by_signature.put(signature, weakref.ref(shortcut))


def _is_only_kernels(plan: Plan, inputs: Sequence[Symbol]) -> bool:
    """Whether the CPU's kernels make each output anew, from nothing but `inputs`."""
    schedule, outputs = schedule_of(plan, Watch.OWN), plan.segment.outputs
    results = filter(None, map(plan.results.get, outputs))
    fresh = {view.buffer for view in results if view.buffer.home is Home.RESULT}
    return (
        plan.backend.queue is None
        and plan.rest is None
        and bool(schedule.actions)
        and not (schedule.calls_python or schedule.has_edges)
        and len(fresh) == len(outputs)  # so no two outputs are one array
        and {*plan.segment.inputs} <= {*inputs}  # so it reads no random draw
        and not any(x.dtype == object for x in (*inputs, *outputs))  # sequences and optionals
    )


class Shortcut:
    """A bound plan, and the places of its inputs and outputs in the arrays of a `PoolRun`."""

    def __init__(self, bound: BoundPlan, inputs: Sequence[Symbol], names: Sequence[str]) -> None:
        plan = bound.plan
        #: What the caller calls the outputs, if it has names for them.
        self.names = names
        self._bound, self._schedule = bound, schedule_of(plan, Watch.OWN)
        self._blanks: list[Any] = [None] * (1 + len(plan.bases))
        index_of = {x: index for index, x in enumerate(inputs)}
        self._feeds = [(base, index_of[x]) for base, x in enumerate(plan.feeds, 1)]
        self._outputs = [plan.results[y].buffer.base for y in plan.segment.outputs]
        self._header = self._schedule.address, bound.table_address, len(self._schedule.actions)

    def run(
        self, inputs: Sequence[Array], parameters: ParameterSet, admission: Admission
    ) -> list[Array] | None:
        """The outputs, or None if the call must go the ordinary way."""
        bound, outer = self._bound, current_run.get()
        constants = parameters.ready(bound.plan)
        if constants is None or admission.is_refusing or (outer is not None and outer.stopped):
            return None
        arrays = self._blanks + constants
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
        return aligned_empty((_MOST_BYTES,), np.dtype(np.uint8))
