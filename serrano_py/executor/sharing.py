"""Whether a run gains from continuous batching (`pool/batching.py`).

Runs in a batch share the matrix products that read a weight, so that the weight is streamed from
memory once for all of them. But they also wait for each other, which pays only if those products
are a good part of the work.
"""

from __future__ import annotations

import itertools

from serrano_py.compiler.variants import PlanVariants
from serrano_py.executor.demands import magnitude
from serrano_py.executor.schedule import Watch, schedule_of
from serrano_py.plan.plan import BoundPlan
from serrano_py.pool.batching import BatchQueue
from serrano_py.runs.active import ActiveRun

#: The smallest fraction of a run's cost that must be in shared products.
_LEAST_SHARED = 1 / 4
#: How many threads even the smallest batch is assumed to keep busy.
_LEAST_WIDTH = 4
_MOST_BYTES = 64 << 20


def _timed_cost(bound: BoundPlan) -> int:
    """The cost without users' code, whose time is only a guess, and for which no batch waits."""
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
    loops = schedule_of(bound.plan, Watch.NONE).loops
    if any(loop.is_conditional for loop in loops):
        return None  # the others would wait for a while loop, which may never end
    # A loop's rows say nothing of its length, and a short run must not wait for a long one's batch.
    length = magnitude(bound.cost) if loops else 0
    queues = admission.pool.batch_queues.setdefault(plans, {})
    if (queue := queues.get(length)) is None:
        width = max(bound.shared.tiles, _LEAST_WIDTH)
        queue = queues.setdefault(length, BatchQueue(max(admission.workers // width, 1)))
    return queue
