"""Callers share the places by turns, and none can wait for itself."""

import threading
from concurrent.futures import ThreadPoolExecutor

from serrano_py.pool import places as module
from serrano_py.pool.places import Places
from tests.scenes import wait_until


def test_a_caller_whose_turn_is_over_cannot_pass_one_that_waits(monkeypatch):
    monkeypatch.setattr(module, "_TURN_SECONDS", 0)
    places, order, has_begun = Places(1), [], threading.Event()

    def eager():
        place = places.take()
        has_begun.set()
        wait_until(place.queue.locked)
        places.leave(place)
        call("eager")

    def call(name):
        has_begun.wait()
        place = places.take()
        order.append(name)
        places.leave(place)

    with ThreadPoolExecutor(2) as threads:
        for each in [threads.submit(eager), threads.submit(call, "waiting")]:
            each.result()
    assert order == ["waiting", "eager"] and not places.callers


def test_the_main_thread_and_a_nested_call_take_no_place():
    places = Places(1)

    def nesting():
        place = places.take()
        assert place is not None and places.take() is None
        places.leave(place)

    assert places.take() is None
    with ThreadPoolExecutor(1) as threads:
        threads.submit(nesting).result()
