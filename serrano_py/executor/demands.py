"""What a plan's run asks of admission control (`runs/room.py`).

A demand names the run's *flow*, the queue that it shares with similar runs, and its memory. It also
has a *load*: a flow admits runs until their loads add up to 1, so a load of 1/8 means eight at
once. The aim is to admit just enough runs to keep every thread busy.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable

from serrano_py.core.host import usable_cpus
from serrano_py.executor.schedule import Schedule
from serrano_py.plan.plan import BoundPlan
from serrano_py.pool.batching import BatchQueue
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.room import Demand

#: The cycles of work, about 8 ms, that a flow keeps ready for each thread. Admitting a run takes
#: the GIL, which a busy event loop may hold for 5 ms.
_WINDOW_CYCLES = 24_000_000
#: The most runs of one flow that are admitted at once, for each worker.
_MOST_RUNS = 32
#: As many as this are admitted if they wait for an async delegate or for a GPU, since they may
#: leave the pool idle.
_WAITING_RUNS = 8
#: The GPU memory that the runs of one flow may hold, for each worker, beyond one run each.
_GPU_BYTES = 24 << 20

_cpus = functools.cache(usable_cpus)


def magnitude(amount: int) -> int:
    """Amounts within a factor of 8 count as alike."""
    return amount.bit_length() // 3


def demand_of(
    run: ActiveRun,
    program: Hashable,
    bound: BoundPlan,
    schedule: Schedule,
    batches: BatchQueue | None,
) -> Demand:
    workers, awaits = run.admission.workers, bool(schedule.awaited_steps)
    flow: Hashable
    if batches is None:
        flow, load = (program, magnitude(bound.cost)), _load_of(bound, schedule, workers)
    else:
        flow, load = batches, batches.load_of(bound.shared.rows)
    if run.awaits and schedule.has_edges:
        load = min(load, 1 / (_WAITING_RUNS * workers))
    return Demand(flow, load, bound.nbytes, awaits)


def _load_of(bound: BoundPlan, schedule: Schedule, workers: int) -> float:
    """The fraction of its flow's window that a run fills, if it is not batched."""
    least, one_each = 1 / (_MOST_RUNS * workers), 1 / max(workers, 2)
    if bound.plan.backend.queue:
        return min(max(bound.nbytes / _GPU_BYTES, 1 / _WAITING_RUNS) / workers, one_each)
    if schedule.interprets or any(loop.is_conditional for loop in schedule.loops):
        return least  # its cost is unknown, and earlier runs are no guide to it
    if schedule.calls_user or schedule.has_edges:  # a user's code may block its worker
        threads, share = workers, one_each
    else:
        # Admit twice the runs that would occupy every thread, so that each fills the other's gaps.
        threads = min(workers, _cpus())
        share = bound.width(threads) / threads / 2
    # More are admitted if they are short, so that the pool has work until the next admission.
    return max(min(share, bound.cost / _WINDOW_CYCLES / threads), least)
