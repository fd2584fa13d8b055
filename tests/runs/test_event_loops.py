import asyncio
import contextvars
import gc
import weakref

import pytest

from serrano_py.runs.event_loops import Bell, EventLoop
from tests.scenes import LOOPS, PATIENCE, run_on


async def test_a_ring_ends_the_wait_whatever_an_earlier_one_has_left():
    bell = Bell()
    waiting = asyncio.create_task(bell.wait(EventLoop.current()))
    await asyncio.sleep(0)
    bell._is_rung = True  # by a thread that rang as the last wait ended, and was slow to say so
    bell.ring()
    await asyncio.wait_for(waiting, PATIENCE)
    assert not bell._is_rung


@pytest.mark.parametrize("kind", [each for each in LOOPS if each != "trio"])
def test_the_watch_for_a_close_keeps_nothing_of_the_call_that_began_it(kind):
    request = contextvars.ContextVar("request")

    def begin(loop):
        request.set(body := {"body"})
        loop.watch_for_close(int)
        return weakref.ref(body)

    async def main():
        body = contextvars.copy_context().run(begin, loop := EventLoop.current())
        gc.collect()
        assert body() is None
        loop.stop_watching(int)

    run_on(kind, main)
