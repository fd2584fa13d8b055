"""Letting a sync caller work on its own shortcut, as a *guest* of the pool (`pool/walker.py`).

The caller takes the place of a sleeping worker, which saves waking that worker and then being woken
by it.

A run is taken to be short by its estimated cost, which can be wrong by a factor of a thousand: the
time of `fmod`, for one, depends on its operands. A shortcut has no `ActiveRun` that could wait for
the workers, so the walker stops one that takes far too long. Kernels change nothing but their own
results, so it can then begin again as an ordinary run, which shares its time and can be cancelled.
"""

from __future__ import annotations

import ctypes

from serrano_py.codegen.abi import RunState
from serrano_py.executor.schedule import Schedule
from serrano_py.pool.threads import Pool

#: How many visits a plan skips after one that took too long, which bounds the work done twice. It
#: tries again after those, because the thread may only have been descheduled.
_VISITS_FORGONE = 100


def visit(pool: Pool, schedule: Schedule, state: RunState, may_run_inline: bool = False) -> bool:
    """Try to walk the run as a guest. Returns whether it is over.

    If not, `state` is as it was, and the run can be walked some other way.
    """
    if schedule.visits_to_forgo > 0:
        schedule.visits_to_forgo -= 1
        return False
    if not pool.visit(ctypes.addressof(state), may_run_inline):
        return False
    if state.fault or not state.stopped:
        return True
    schedule.visits_to_forgo = _VISITS_FORGONE
    given = state.schedule, state.table, state.tasks, state.arrays
    ctypes.memset(ctypes.addressof(state), 0, ctypes.sizeof(state))
    state.schedule, state.table, state.tasks, state.arrays = given
    return False
