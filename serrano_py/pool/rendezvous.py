"""The walker's code by which the runs of a batch meet at the products that read one weight.

A member parks such a task where it would have opened it. When no member has other work left, the
one that is furthest behind picks the next step, and all that have parked its weight take part. So
members need not have one plan, one that falls behind catches up, and one that leaves is simply
not there.
"""

from __future__ import annotations

from serrano_py.codegen.abi import BatchState, Launch
from serrano_py.codegen.builder import Function, Record
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import INT64
from serrano_py.pool.records import RunRecord, contend, linked


def park_or_open(fn: Function, pool: Record, run: RunRecord, task: Value) -> None:
    """For a task whose predecessors have all ended. In a loop, it may have run before."""
    state = run.state_of(task)
    state.arrived, state.claimed, state.claimed_from_end, state.done = 0, 0, 0, 0
    run.add(remaining=1)
    shared, rows = run.task(task).shared, fn.variable(0)
    with fn.when((run.batch != 0) & (shared != 0)):
        rows.value = run.launch(shared)[Launch.ROWS]
    with fn.when(rows.value == 0):
        run.open(pool, task)
    with fn.when(rows.value != 0):
        run.parked.pointer(INT64)[run.parked_depth] = task
        run.add(parked_depth=1)


def advance(fn: Function, pool: Record, address: Value) -> None:
    """Open the batch's next step, if it is time. A function of its own, called after any change."""
    batch = Record(BatchState, address)
    sharing, busy = fn.variable(0), fn.variable(batch.expected)
    laggard, least = fn.variable(0), fn.variable(2**63 - 1)
    for member in linked(fn, batch.members, "next_member"):
        with fn.when(member.stopped == 0):
            sharing.value = sharing.value | member.sharing
            busy.value = busy.value + member.open_tiles + member.active - member.untimed
            with fn.when((member.parked_depth != 0) & (member.passed < least.value)):
                laggard.value, least.value = member.address, member.passed
    with fn.when(sharing.value != 0):
        fn.leave()
    pool.work, batch.unclaimed = pool.work - batch.unclaimed, 0  # if all that shared them stopped
    with fn.when((busy.value == 0) & (laggard.value != 0)):
        _open_step(fn, pool, batch, RunRecord(laggard.value))


def _open_step(fn: Function, pool: Record, batch: Record, leader: RunRecord) -> None:
    task = leader.parked.pointer(INT64)[leader.parked_depth - 1]
    key, count = _key(leader, task), fn.variable(0)
    for member in linked(fn, batch.members, "next_member"):
        _unpark(fn, member, key)
        count.value = count.value + fn.size(member.sharing != 0)
    with fn.when(count.value == 1):
        leader.sharing = 0
        leader.open(pool, task)
        fn.leave()
    tiles = leader.launch(leader.task(task).shared)[Launch.TILES]
    batch.tiles, batch.unclaimed, pool.work = tiles, tiles, pool.work + tiles
    for member in linked(fn, batch.members, "next_member"):
        with fn.when(member.sharing != 0):
            state = member.state_of(member.sharing - 1)
            state.tiles, state.sharers = tiles, count.value
            contend(pool, member)


def _key(run: RunRecord, task: Value) -> tuple[Value, Value]:
    """What launches have in common if they can be one: their code, and the very same weight."""
    launch = run.launch(run.task(task).shared)
    return launch[Launch.CODE], run.arrays.pointer(INT64)[launch[Launch.WEIGHT]]


def _unpark(fn: Function, run: RunRecord, key: tuple[Value, Value]) -> None:
    """Make a parked task with this key, if there is one, the run's part in the step."""
    parked, index = run.parked.pointer(INT64), fn.variable(run.parked_depth)
    with fn.forever() as loop:
        loop.leave_if((index.value == 0) | (run.sharing != 0))
        index.value = index.value - 1
        task = parked[index.value]
        code, weight = _key(run, task)
        with fn.when((code == key[0]) & (weight == key[1])):
            run.add(parked_depth=-1)
            parked[index.value] = parked[run.parked_depth]
            run.sharing, run.passed = task + 1, run.passed + 1
