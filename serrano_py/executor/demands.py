"""What a plan's run asks of admission: its flow, its part of that flow's window, and its memory."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from serrano_py.core.host import usable_cpus
from serrano_py.executor.schedule import Schedule
from serrano_py.plan.plan import BoundPlan
from serrano_py.pool.batching import BatchQueue
from serrano_py.runs.room import Demand

#: The cycles of work, about 8 ms, that a flow keeps ready for each thread. Admitting a run takes
#: the GIL, which a busy event loop may hold for 5 ms.
_WINDOW_CYCLES = 24_000_000
#: The most runs of one flow for each worker. It decides only for runs whose work cannot be told,
#: such as while loops, of which the next may be short although all before it are long.
_MOST_RUNS = 32

_cpus = functools.cache(usable_cpus)


def demand_of(
    program: Hashable,
    bound: BoundPlan,
    schedule: Schedule,
    batches: BatchQueue | None,
    workers: int,
) -> Demand:
    if schedule.awaited_steps:  # while it waits it takes memory, and nothing else that is scarce
        return Demand((program, "awaiting"), 0, bound.nbytes)
    if batches is not None:
        return Demand((program, "batched"), batches.load_of(bound.shared.rows), bound.nbytes)
    if schedule.calls_user or bound.plan.backend.queue:
        # A user's code or a GPU may keep a worker waiting, so each worker gets a run of its own.
        threads, cost, width = workers, bound.work(workers).cost, 2.0
    else:
        cost, width = bound.work(threads := min(workers, _cpus()))
    # The window is full with twice the runs that occupy every thread, so that each fills the
    # other's gaps. Brief runs get more, as they must bridge the wait for the next admission.
    load = min(width / 2 / threads, cost / _WINDOW_CYCLES / threads, 1 / 2)
    like_cost = cost.bit_length() // 3  # within a factor of 8
    return Demand((program, like_cost), max(load, 1 / (_MOST_RUNS * workers)), bound.nbytes)
