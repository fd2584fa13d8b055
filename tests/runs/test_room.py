"""The policy of admission, by itself and on a clock that the test moves."""

import random
from types import SimpleNamespace

import pytest

from serrano_py.runs import room as rooms
from serrano_py.runs.room import Demand, Room, Seat

BUDGET = 1 << 20


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(rooms, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def arrive(room, count=1, flow="a", load=1.0, nbytes=0, stage=0, awaits=False):
    seats = [Seat(Demand(flow, load, nbytes, awaits), stage) for _ in range(count)]
    for seat in seats:
        room.enter(seat)
    return seats


def admitted(seats):
    return [index for index, seat in enumerate(seats) if seat.granted]


def give_up(room, seat):
    seat.has_given_up = True
    room.leave(seat)


def test_a_flow_fills_its_own_window_in_order_and_nobody_elses():
    room = Room(BUDGET)
    burst = arrive(room, 100, load=0.1)
    assert admitted(burst) == list(range(10))
    assert admitted(arrive(room, flow="b")) == [0]
    room.leave(burst[4])
    assert admitted(burst) == list(range(11))


def test_large_runs_of_any_flows_share_half_the_budget_and_leave_room_for_small_ones():
    room = Room(BUDGET)
    large = [arrive(room, flow=flow, nbytes=BUDGET // 8)[0] for flow in range(10)]
    assert admitted(large) == [0, 1, 2, 3]
    assert len(admitted(arrive(room, 1000, load=0, nbytes=BUDGET // 1024))) == 256


def test_a_run_larger_than_the_budget_goes_alone():
    room = Room(BUDGET)
    arrive(room, 10, load=0, nbytes=100)
    huge = arrive(room, 2, flow="b", load=0, nbytes=2 * BUDGET)
    assert admitted(huge) == [0]
    assert admitted(arrive(room, 2, flow="c", load=0, nbytes=5000)) == [0, 1]


def test_a_later_stage_never_waits_for_an_earlier_one():
    room = Room(BUDGET)
    arrive(room, 3, nbytes=BUDGET)
    assert admitted(arrive(room, 2, nbytes=BUDGET, stage=1)) == [0]


def test_runs_that_await_leave_their_window_and_memory_for_those_that_work():
    room = Room(BUDGET)
    waiting = arrive(room, 10, nbytes=BUDGET // 8, awaits=True)
    for seat in waiting:
        room.stand_aside(seat)
    assert admitted(waiting) == [0, 1, 2, 3]
    assert admitted(arrive(room, 3, "b", load=0, nbytes=BUDGET // 8)) == [0, 1]
    assert admitted(arrive(room, nbytes=4, awaits=True)) == [0]


def overloaded(clock, quitters, queued):
    """A flow that admits a run every second, and whose callers give up after 10.

    Returns the seat that is inside, and those that wait.
    """
    room = Room(BUDGET)
    earlier = arrive(room, 41)
    for seat in earlier[:-1]:
        clock.now += 1
        if clock.now == 30:
            impatient = arrive(room, quitters)
        room.leave(seat)
    waiting = arrive(room, queued)
    for seat in impatient:
        give_up(room, seat)
    return room, earlier[-1], waiting


@pytest.mark.parametrize(
    ("quitters", "queued", "later", "first"),
    [(2, 20, 0, 19), (1, 20, 0, 0), (2, 3, 0, 0), (2, 20, 21, 0)],
    ids=["overload", "one cancellation", "a short queue", "long ago"],
)
def test_the_newest_goes_first_only_while_callers_give_up(quitters, queued, later, first, clock):
    room, inside, waiting = overloaded(clock, quitters, queued)
    clock.now += later
    room.leave(inside)
    assert admitted(waiting) == [first]


def test_a_patient_caller_is_served_among_impatient_ones(clock):
    room, inside, (patient, *others) = overloaded(clock, 2, 20)
    while not patient.granted:
        others += arrive(room, 3)
        clock.now += 1
        for seat in [each for each in others if clock.now - each.arrival >= 10]:
            give_up(room, seat)
            others.remove(seat)
        room.leave(inside)
        inside = others.pop() if others[-1].granted else None
    assert clock.now - patient.arrival == 21


@pytest.mark.parametrize("seed", range(5))
def test_everyone_gets_in_and_nothing_is_kept(seed):
    rng, room, seats = random.Random(seed), Room(BUDGET), []
    for _ in range(300):
        nbytes, load = rng.randrange(1 << rng.randrange(22)), rng.choice([0, 0.05, 0.5])
        seats += arrive(room, 1, rng.randrange(6), load, nbytes, rng.randrange(2))
        if rng.random() < 0.3:
            give_up(room, seats.pop(rng.randrange(len(seats))))
    while seats:
        room.leave(seats.pop(rng.choice(admitted(seats))))
    assert not room._flows and not room._due and room._held == 0
