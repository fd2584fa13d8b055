"""A forked child uses a generator, whatever another thread was doing with it at the fork."""

import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from serrano_py.core.caches import cached_property
from serrano_py.executor import execute
from serrano_py.generation import Generator, terms
from serrano_py.generation.decoders import Decoder
from serrano_py.generation.sampling import Sampler
from tests.generation.tiny import decoder, greedy
from tests.scenes import PATIENCE

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]

PROMPT = [3, 1, 4, 1, 5]
#: A function that a model's first stream calls, for each of the places where it can be.
MOMENTS = {
    "under the generator's lock": (Decoder, "truncated"),
    "in a proof": (terms, "closed"),
    "in a run": (execute, "make_room"),
    "choosing a token": (Sampler, "choose"),
}


def streamed(generator, prompt):
    return list(generator.stream(prompt, 3))


def awaited(generator, prompt):
    async def collect():
        return [token async for token in generator.stream_async(prompt, 3)]

    return asyncio.run(collect())


def holds_in_a_child(claim):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            os._exit(0 if claim() else 1)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("read", [streamed, awaited])
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_fork_beside_a_stream(moment, read, monkeypatch):
    generator, reached, forked = Generator(decoder()).copy(), threading.Event(), threading.Event()
    original = getattr(*MOMENTS[moment])

    def pausing_once(*arguments):
        if not reached.is_set():
            reached.set()
            forked.wait()
        return original(*arguments)

    def gives_right_tokens():
        prompts = [PROMPT, [*PROMPT, 9, 2]]
        return all(read(generator, prompt) == greedy(prompt, 3) for prompt in prompts)

    monkeypatch.setattr(*MOMENTS[moment], pausing_once)
    with ThreadPoolExecutor(1) as thread:
        tokens = thread.submit(read, generator, PROMPT)
        try:
            assert reached.wait(PATIENCE)
            assert holds_in_a_child(gives_right_tokens)
        finally:
            forked.set()
        assert tokens.result() == greedy(PROMPT, 3)


def test_both_processes_finish_a_stream_that_was_half_read():
    stream, expected = Generator(decoder()).stream(PROMPT, 6), greedy(PROMPT, 6)
    assert [next(stream), next(stream)] == expected[:2]
    assert holds_in_a_child(lambda: list(stream) == expected[2:])
    assert list(stream) == expected[2:]


def test_a_fork_while_a_cached_property_is_computed():
    """Each plan that a stream binds has some."""
    reached, forked = threading.Event(), threading.Event()

    class Lazy:
        @cached_property
        def process(self):
            if not reached.is_set():
                reached.set()
                forked.wait()
            return [os.getpid()]

    lazy = Lazy()
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(lambda: lazy.process)
        try:
            assert reached.wait(PATIENCE)
            assert holds_in_a_child(lambda: lazy.process == [os.getpid()])
            first = lazy.process
        finally:
            forked.set()
        assert slow.result() is first is lazy.process
