"""Letting a sync caller work on its own run, as a *guest* of the pool (`pool/walker.py`).

The caller stands in for a sleeping worker, which saves waking that worker and then being woken
by it. But a guest hears no signal or cancellation, and it can leave only between two tiles. So an
ordinary run visits only if all its tiles are short.

A shortcut is taken to be short by its estimated cost, which can be wrong by a factor of a thousand:
the time of `fmod`, for one, depends on its operands. It has no `ActiveRun` that could wait for the
workers, so the walker stops one that takes far too long. Kernels change nothing but their own
results, so it can then begin again as an ordinary run, which shares its time and can be cancelled.
"""

from __future__ import annotations

import ctypes

from serrano_py.codegen.abi import RunState
from serrano_py.executor.schedule import Schedule
from serrano_py.plan.plan import BoundPlan
from serrano_py.pool.threads import BRIEF_CYCLES, Pool, visit_alone

#: How many visits a plan skips after one that took too long, which bounds the work done twice. It
#: tries again after those, because the thread may only have been descheduled.
_VISITS_FORGONE = 100


def has_short_tiles(bound: BoundPlan, schedule: Schedule) -> bool:
    """Whether a guest could soon leave a run of this schedule of kernels, at any point of it.

    Work that cannot be split, such as one long scatter, is one long tile.
    """
    if bound.cost > BRIEF_CYCLES:
        for effort, tiles in schedule.tilings:
            cycles = bound.value(effort)
            # The end of a loop has no tiles, and the effort of all its iterations.
            if cycles > BRIEF_CYCLES and 0 < bound.value(tiles) * BRIEF_CYCLES < cycles:
                return False
    return True


def visit(
    pool: Pool | None, schedule: Schedule, state: RunState, may_run_inline: bool = False
) -> bool:
    """Try to walk a shortcut as a guest of `pool`, or else alone. Returns whether it is over.

    If not, `state` is as it was, and the run can be walked some other way.
    """
    if schedule.visits_to_forgo > 0:
        schedule.visits_to_forgo -= 1
        return False
    address = ctypes.addressof(state)
    if pool is None:
        visit_alone(address)
    elif not pool.visit(address, may_run_inline):
        return False
    if state.fault or not state.stopped:
        return True
    schedule.visits_to_forgo = _VISITS_FORGONE
    given = state.schedule, state.table, state.tasks, state.arrays
    ctypes.memset(ctypes.addressof(state), 0, ctypes.sizeof(state))
    state.schedule, state.table, state.tasks, state.arrays = given
    return False
