"""A cache in front of `execute`, for calls so short that the bookkeeping of a run would show.

A call's *signature* is what it asks for, with the dtype and shape of each input. That decides its
program, plan, binding and schedule, and whether its inputs pass their checks. So once a short call
has gone the whole way, all of those are kept in one record, and the next call with that signature
only allocates its results and calls the kernels, on the caller's thread. If that is worth waking
the pool for, the caller visits it (`executor/visits.py`). A model's steps on strings and maps
do not stand in the way (`executor/stages.py`). Many such callers take turns (`pool/places.py`).

A shortcut has no errors of its own. If anything is amiss, from a busy pool to an index that
is out of range, it gives up, and the call is made again the ordinary way, which raises any error.
That is safe since kernels change nothing but their own results. For the same reason Ctrl-C may land
anywhere in here.

A tiny call is about two dozen Python calls around a kernel of 0.1 µs, so this path is written for
the interpreter. It has plain loops, since a comprehension or a `map` costs more to set up than two
or three iterations do.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray  # NumPy has a `__getattr__`, so Python does not cache `np.ndarray`

from serrano_py.core.caches import BoundedCache
from serrano_py.core.cancellation import current_run
from serrano_py.core.containers import unboxed
from serrano_py.core.dtypes import Array, aligned_empty, dense
from serrano_py.core.host import TUPLE_ITEMS_OFFSET
from serrano_py.executor.parameters import ParameterSet
from serrano_py.executor.stages import Kernels, PythonCall, can_be_staged, stages_of
from serrano_py.executor.targets import substitute_targets
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.plan import BoundPlan, Plan
from serrano_py.plan.steps import Home, is_late
from serrano_py.plan.strides import is_read_in_place
from serrano_py.pool.batching import BatchQueue
from serrano_py.pool.threads import BRIEF_CYCLES, Pool, walk_tiny
from serrano_py.pool.walker import MOST_TINY_TASKS
from serrano_py.runs.admission import Admission

#: A *tiny* call keeps the GIL, and blocks the event loop if it is awaited, so it may have about 30
#: µs of work at most. Its inputs, results and arena are bounded too, since a cost is only an
#: estimate: it knows nothing of slow cases in a formula, or of an input that is mapped from a disk.
_TINY_CYCLES, _TINY_BYTES = 100_000, 1 << 16
#: The limits for any other shortcut, which only a brief sync call takes. Its memory is outside
#: admission's budget, and its arena is kept afterwards.
_MOST_BYTES, _LARGEST_ARENA = 1 << 25, 1 << 22
#: With this many cycles to share, a batch saves more than the bookkeeping of a run costs.
_WORTH_A_BATCH = 3_000_000
_MOST_SIGNATURES = 512
#: Arenas that are not in use. Unlike a pool's they need no lock, which Ctrl-C could leave held.
_arenas = deque[Array](maxlen=4)


class Shortcuts:
    """The shortcuts of one model, or of all operators. `asked` is a key for the call's request."""

    def __init__(self) -> None:
        #: A shortcut belongs to its bound plan, so that this keeps no plan or weight alive.
        self._by_signature = BoundedCache[Hashable, weakref.ref[Shortcut]](_MOST_SIGNATURES)
        #: These let the calls of a model that has no shortcut for them skip making a signature.
        self.has_any = self.has_tiny = False

    def find(self, asked: Hashable, inputs: Iterable[Any], only_tiny: bool) -> Shortcut | None:
        reference = self._by_signature.get(_signature(asked, inputs))
        shortcut = None if reference is None else reference()
        return None if shortcut is None or (only_tiny and not shortcut.is_tiny) else shortcut

    def keep(
        self,
        asked: Hashable,
        pool: Pool,
        bound: BoundPlan,
        batches: BatchQueue | None,
        inputs: Mapping[Symbol, Any],
        names: Sequence[str] = (),
    ) -> None:
        """Keep a shortcut for the call that `bound` has just computed, if it can have one.

        `inputs` are the values that were checked, in the order that the caller gave them.
        """
        is_short = bound.cost <= BRIEF_CYCLES and bound.nbytes <= _MOST_BYTES
        if not is_short or (signature := _signature(asked, inputs.values())) is None:
            return
        if signature not in bound.derived:
            is_possible = bound.arena_bytes <= _LARGEST_ARENA and _can_be_cut_short(
                bound.plan, inputs, names
            )
            bound.derived[signature] = Shortcut(bound, inputs, names) if is_possible else None
        if (shortcut := bound.derived[signature]) is not None:
            self._by_signature.put(signature, weakref.ref(shortcut))
            self.has_any = True
            if shortcut.is_tiny:
                self.has_tiny = True
            shortcut.batches = batches if batches and bound.shared.cost >= _WORTH_A_BATCH else None
            if shortcut.is_parallel:  # start the threads now: in `run`, Ctrl-C could interrupt that
                with contextlib.suppress(RuntimeError):
                    pool.start()


def _signature(asked: Hashable, inputs: Iterable[Any]) -> Hashable:
    """None unless the inputs are plain arrays: anything else has to be converted first."""
    signature: tuple[Any, ...] = (asked,)
    for array in inputs:
        if type(array) is not ndarray:
            return None
        signature += array.dtype, array.shape
    return signature


def _can_be_cut_short(plan: Plan, inputs: Collection[Symbol], names: Sequence[str]) -> bool:
    """Whether the CPU makes each output anew, in stages, from nothing but `inputs`."""
    outputs = plan.segment.outputs
    tensors = [y for y in outputs if not is_late(y.dtype)]  # the others are copied by `unboxed`
    results = filter(None, map(plan.results.get, tensors))
    fresh = {view.buffer for view in results if view.buffer.home is Home.RESULT}
    return (
        plan.backend.queue is None
        and plan.rest is None
        and can_be_staged(plan)
        and len(fresh) == len(tensors)  # so no two outputs are one array
        and {*plan.segment.inputs} <= {*inputs}  # so it reads no random draw
        # Only a model converts strings and containers, as they come and go.
        and (bool(names) or not any(is_late(x.dtype) for x in (*inputs, *outputs)))
    )


class Shortcut:
    """A bound plan, and where a call's inputs and outputs are among its arrays."""

    #: The batch queue of such calls, if batching beats the shortcut while there are several
    #: callers.
    batches: BatchQueue | None = None

    def __init__(
        self, bound: BoundPlan, inputs: Mapping[Symbol, Array], names: Sequence[str]
    ) -> None:
        plan = bound.plan
        #: What the caller calls the outputs, if it has names for them.
        self.names = names
        nbytes = bound.nbytes + sum(array.nbytes for array in inputs.values())
        self._bound, self._stages = bound, stages_of(bound)
        kernels = [stage for stage in self._stages if isinstance(stage, Kernels)]
        self.is_tiny = (
            bound.cost <= _TINY_CYCLES
            and nbytes <= _TINY_BYTES
            and all(each.runs_inline and each.blank.tasks <= MOST_TINY_TASKS for each in kernels)
        )
        self.is_parallel = not self.is_tiny and any(each.is_parallel for each in kernels)
        self._needs_place = not all(each.runs_inline for each in kernels)
        #: The state of the one walk that a tiny call of nothing but kernels is, or else 0.
        is_one_walk = self.is_tiny and len(kernels) == len(self._stages) == 1
        self._blank_address = kernels[0].blank_address if is_one_walk else 0
        self._has_boxes = any(is_late(y.dtype) for y in plan.segment.outputs)
        index_of = {x: index for index, x in enumerate(inputs)}
        self._feeds = [index_of[x] for x in plan.feeds]
        self._outputs = [plan.results[y].buffer.base for y in plan.segment.outputs]

    def run(
        self,
        inputs: Sequence[Array],
        parameters: ParameterSet,
        admission: Admission,
        targets: Sequence[Any] = (),
    ) -> list[Array] | None:
        """The outputs, or None if the call must go the ordinary way.

        One that is too long to run inline first waits for a place (`pool/places.py`).
        """
        if self.batches is not None and self.batches.has_company:
            return None
        waits = self._needs_place and not (self.batches or admission.pool.long_runs)
        if not waits or (place := admission.pool.places.take()) is None:
            return self._compute(inputs, parameters, admission, targets, False)
        try:
            return self._compute(inputs, parameters, admission, targets, True)
        finally:
            admission.pool.places.leave(place)

    def _compute(
        self,
        inputs: Sequence[Array],
        parameters: ParameterSet,
        admission: Admission,
        targets: Sequence[Any],
        is_placed: bool,
    ) -> list[Array] | None:
        bound, outer = self._bound, current_run.get()
        constants = parameters.ready(bound.plan)
        if constants is None or admission.is_refusing or (outer is not None and outer.stopped):
            return None
        feeds, outputs = [], []
        for index in self._feeds:
            if not self.is_tiny and is_read_in_place(inputs[index]):
                return None  # its strides have a plan of their own
            feeds.append(dense(inputs[index]))
        arrays = bound.arrays_for(feeds, constants)
        if targets and not self.is_tiny:  # a tiny await can still be cancelled when this is done
            substitute_targets(bound.plan, arrays, targets, inputs)
        if bound.arena_bytes:
            arrays[0] = _take_arena(bound.arena_bytes)
        pinned = tuple(arrays)
        address = id(pinned) + TUPLE_ITEMS_OFFSET
        if self._blank_address:
            has_ended_well = walk_tiny(self._blank_address, address)
        else:
            is_alone = is_placed and admission.pool.has_callers_only
            has_ended_well = self._run_stages(None if is_alone else admission.pool, arrays, address)
        if bound.arena_bytes:
            _arenas.append(arrays[0])
        if not has_ended_well:
            return None
        for base in self._outputs:
            outputs.append(arrays[base])
        return [*map(unboxed, outputs)] if self._has_boxes else outputs

    def _run_stages(self, pool: Pool | None, arrays: list[Any], address: int) -> bool:
        """Python's stages add their results to `arrays`. Kernels read none of those."""
        for stage in self._stages:
            if isinstance(stage, PythonCall):
                has_ended_well = stage.call(arrays)
            elif self.is_tiny:
                has_ended_well = bool(walk_tiny(stage.blank_address, address))
            else:
                has_ended_well = stage.walk(pool, address)
            if not has_ended_well:
                return False
        return True


def _take_arena(nbytes: int) -> Array:
    try:
        if (arena := _arenas.pop()).size >= nbytes:
            return arena
    except IndexError:
        pass
    return aligned_empty((max(nbytes, _TINY_BYTES),), np.dtype(np.uint8))
