"""Whether a run gains from going through its plan in a batch."""

from __future__ import annotations

import itertools

from serrano_py.compiler.variants import PlanVariants
from serrano_py.executor.schedule import Watch, schedule_of
from serrano_py.plan.plan import BoundPlan
from serrano_py.pool.batching import BatchQueue
from serrano_py.runs.active import ActiveRun

#: Of a run's cost. With less to share, waiting for the others would lose more than it gains.
_LEAST_SHARED = 1 / 4
#: Threads that even the thinnest batch keeps busy.
_LEAST_WIDTH = 4
_MOST_BYTES = 64 << 20


def _timed_cost(bound: BoundPlan) -> int:
    """Without a user's code, whose cost is a guess, and for which no batch waits."""
    schedule = schedule_of(bound.plan, Watch.NONE)
    if not schedule.calls_python:
        return bound.cost
    return bound.cost - sum(itertools.compress(bound.costs, schedule.untimed))


def queue_for(run: ActiveRun, plans: PlanVariants, bound: BoundPlan) -> BatchQueue | None:
    """The queue in which the run meets others of these `plans`; None if it had better go alone."""
    admission = run.admission
    if (
        not admission.batching
        or run.inline
        or bound.cost < bound.plan.backend.inline_threshold
        or bound.shared.cost
        < _LEAST_SHARED * max(_timed_cost(bound), bound.plan.backend.inline_threshold)
        or bound.nbytes > _MOST_BYTES
    ):
        return None
    queues = admission.pool.batch_queues
    if (queue := queues.get(plans)) is None:
        width = max(bound.shared.tiles, _LEAST_WIDTH)
        queue = queues.setdefault(plans, BatchQueue(max(admission.workers // width, 1)))
    return queue
