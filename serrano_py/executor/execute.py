"""Computing a graph's values from its feeds: the one path of operators, gradients and models."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from serrano_py.compiler.variants import PlanVariants
from serrano_py.core import inference
from serrano_py.core.device_arrays import Data, made_dense
from serrano_py.core.errors import InputError
from serrano_py.core.host import usable_memory
from serrano_py.executor.demands import demand_of
from serrano_py.executor.growing import make_room
from serrano_py.executor.logs import InterpreterLog, add_log
from serrano_py.executor.parameters import NO_PARAMETERS, ParameterSet
from serrano_py.executor.plan_run import OUTERMOST, Nesting
from serrano_py.executor.pool_run import PoolRun
from serrano_py.executor.queue_run import QueueRun
from serrano_py.executor.schedule import Watch, schedule_of
from serrano_py.executor.sharing import queue_for
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.random import ITERATIONS, draw_of_iteration
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.segment import DRAW
from serrano_py.plan.steps import PythonLaunch
from serrano_py.pool.batching import BatchQueue
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.builds import build
from serrano_py.runs.run import StepLog

_TIME_SLICE = 0.002


async def execute(
    run: ActiveRun,
    plans: PlanVariants,
    values: dict[Symbol, Any],
    parameters: ParameterSet = NO_PARAMETERS,
    watch: Watch = Watch.NONE,
    logs: list[StepLog] | InterpreterLog | None = None,
    before_work: Callable[[], Awaitable[None]] | None = None,
    nesting: Nesting = OUTERMOST,
    remember: Callable[[BoundPlan, BatchQueue | None], None] | None = None,
    targets: Sequence[Any] = (),
    share: float = 1.0,
) -> list[Data]:
    """The outputs of `plans`, each an array of its own, from its inputs in `values`.

    The inputs are where the back end can read them, and dense unless `plans` takes strides. The
    outputs may be written to the caller's `targets`. `logs` gets one for each segment, which
    together are this `share` of the run's progress.
    `remember` gets the plan that did all the work, if the inputs' shapes alone have chosen one,
    and the queue in which the run met its batch.
    """
    outputs, is_model = plans.segment.outputs, parameters is not NO_PARAMETERS
    if watch is Watch.ALL and not plans.options.optimize:  # to see every node, in bodies too
        plans = plans.interpreted or plans
    sizes: tuple[int, ...] = ()
    first, seat = plans, None
    if plans.takes_strides:
        plans, sizes = plans.strided(values)
    while True:
        # Bind a plan to the sizes of the inputs, and get the weights in the forms that it reads.
        if plans.switches is not None:
            plans = plans.switched(plans.switches, values)
        sizes += tuple([values[x].shape[axis] for x, axis in plans.segment.axes])
        while (found := plans.find(sizes, run.admission.workers)) is None:
            await build(run, plans, plans.plan, sizes, long=is_model)
        bound, rest = found
        plan = bound.plan
        on_cpu = plan.backend.queue is None
        if on_cpu and bound.nbytes > usable_memory():
            raise _too_large(bound.nbytes)
        while (constants := parameters.ready(plan)) is None:
            await build(
                run, parameters, parameters.prepare, plan, run.admission.workers, long=is_model
            )

        # Wait for room, unless the work takes less time than waking a thread.
        run_inline = bound.cost < plan.backend.inline_threshold and run.may_block
        batches = queue_for(run, plans, bound) if is_model and not run_inline else None
        schedule = schedule_of(plan, watch)
        if run_inline:
            run.begin()
        else:
            # The last segment's seat is kept meanwhile, or runs would pile up between the two.
            demand = demand_of(run, plans if is_model else None, bound, schedule, batches)
            earlier, seat = seat, await run.admit(demand, nesting.stage)
            run.vacate(earlier)
        if before_work is not None:
            if not run_inline and not run.on_pool:
                await run.to_pool()
            await before_work()
            before_work = None

        grown = await make_room(run, bound, values) if plans.options.carried else None

        # Run its steps. A shape that depends on data leaves the rest for another segment.
        plan_run = (PoolRun if on_cpu else QueueRun)(run, bound, schedule, values)
        if batches is not None:
            plan_run.batches = batches
        plan_run.nesting = nesting
        if targets:
            plan_run.targets = targets
        if schedule.interprets:
            plan_run.interpret = functools.partial(
                _interpret, run, plans, parameters, values.get(DRAW)
            )
        if logs is not None:
            left = len(rest.segment.operations) / len(plans.segment.operations) if rest else 0
            log = add_log(logs, bound, schedule, run.admission.workers, share * (1 - left))
            plan_run.write_to(log)
            share *= left
        await plan_run.compute(constants, run_inline)
        if grown:
            values |= grown
        if rest is None:
            run.vacate(seat)
            if remember is not None and plans is first:
                remember(bound, batches)
            return _unshared(outputs, values)
        plans, nesting = rest, nesting.following()


def _too_large(nbytes: int) -> InputError:
    return InputError(
        f"These inputs need {nbytes / 2**30:,.1f} GiB of memory,"
        f" and this process can have {usable_memory() / 2**30:,.1f} GiB."
    )


def _unshared(symbols: Sequence[Symbol], values: dict[Symbol, Any]) -> list[Data]:
    """The values of `symbols`, no two of which share memory even if a symbol comes twice."""
    if len(set(symbols)) == len(symbols):
        return [*map(values.__getitem__, symbols)]
    seen: set[Symbol] = set()
    arrays = []
    for symbol in symbols:
        arrays.append(values[symbol].copy() if symbol in seen else values[symbol])
        seen.add(symbol)
    return arrays


async def _interpret(
    run: ActiveRun,
    plans: PlanVariants,
    parameters: ParameterSet,
    draws: Any,
    launch: PythonLaunch,
    op: ControlFlow,
    inputs: list[Data],
    log: InterpreterLog | None,
    nesting: Nesting,
) -> list[Data]:
    """The results of a branch or a loop, which says as it goes which of its bodies to execute."""
    interpreter, limit = op.interpret(*inputs), op.most_iterations(*inputs) if log else 0
    watch = Watch.ALL if plans.options.interprets and launch.shows_bodies else Watch.OWN
    within = (nesting if watch is Watch.ALL else OUTERMOST)._replace(stage=(*nesting.stage, 0))
    results: Any = None
    since = resumed = time.perf_counter()
    for iteration in itertools.count():
        try:
            with inference.blaming(op):
                body, arguments, ordinal = interpreter.send(results)
        except StopIteration as stop:
            outputs: list[Data] = stop.value
            break
        inner = plans.of_body(body, launch, op.captured_count)
        values = dict(zip(body.inputs, map(made_dense, arguments), strict=True))
        if DRAW in inner.segment.inputs:
            values[DRAW] = own = (
                draw_of_iteration(draws, np.full(1, ordinal, np.uint64)) if ordinal else draws
            )
            if op.is_map:
                own[ITERATIONS] = draws[ITERATIONS]
        if log:
            log.begin_iteration(body, iteration, limit)
            log.note_work(resumed)
        if time.perf_counter() - since > _TIME_SLICE:  # short bodies never leave this thread
            await run.to_pool()
            since = time.perf_counter()
        run.check()
        began = time.perf_counter()
        inside = within.inside(op, iteration, ordinal) if watch is Watch.ALL else within
        results = await execute(run, inner, values, parameters, watch, log, nesting=inside)
        if log:
            log.end_iteration(began)
        resumed = time.perf_counter()
    if log:
        log.end()
        log.note_work(resumed)
    return outputs
