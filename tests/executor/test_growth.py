"""Memory stays flat over ever new shapes and ever new models."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.core.caches import BoundedCache
from serrano_py.pool.arenas import Arenas
from tests.scenes import Log, call, deep_model, python, wait_until

MEASURING = """
    import gc, itertools, random, sys
    import numpy as np, psutil, serrano_py as sr
    from tests.scenes import *

    def growth(work, warm_up, count):
        "Of the process's megabytes and of Python's blocks, over `count` calls."
        marks = []
        for calls in (warm_up, count):
            for _ in range(calls):
                work()
            gc.collect()
            marks.append((psutil.Process().memory_info().rss / 2**20, sys.getallocatedblocks()))
        print(*np.subtract(marks[1], marks[0]))
"""


def growth(program):
    done = python(MEASURING + program)
    assert done.returncode == 0, done.stderr
    return map(float, done.stdout.split())


def test_ever_new_shapes():
    megabytes, blocks = growth("""
    graph = sr.Graph()
    x = graph.input("x", ("rows", "columns"), "float32")
    graph.output("y", F.softmax(x @ x.T, axis=-1).sum(0))
    model, shapes = sr.Model(graph), list(itertools.product(range(2, 100), repeat=2))
    random.Random(0).shuffle(shapes)

    def work():
        x = np.ones(shapes.pop(), "f")
        model.run({"x": x}), F.tanh(x)

    growth(work, 2000, 3000)
    """)
    assert megabytes < 8 and blocks < 6000  # two blocks for each shape would be more


def test_ever_new_models_with_ever_new_code():
    megabytes, _ = growth("""
    from serrano_py.backends.cpu import routines
    from serrano_py.core.caches import BoundedCache
    from serrano_py.codegen import linker

    routines._compiled = BoundedCache(8)  # or it would take a thousand kernels to fill it
    formulas = itertools.product([abs, lambda x: -x, lambda x: x * x, lambda x: x + 1], repeat=4)

    def work():
        graph = sr.Graph()
        y = graph.input("x", (1, 512), "float32") @ graph.parameter("w", np.ones((512, 512), "f"))
        for step in next(formulas):
            y = step(y)
        graph.output("y", y)
        sr.Model(graph).run({"x": np.ones((1, 512), "f")})
        gc.collect()

    gc.freeze()
    growth(work, 15, 40)
    assert sum(isinstance(each, linker.Library) for each in gc.get_objects()) <= 12
    assert len(linker._retired) <= 8
    """)
    assert megabytes < 12  # the weights alone came to 40


@pytest.mark.parametrize("caller", ["sync", "asyncio"])
@pytest.mark.parametrize("watched", [False, True])
def test_idle_workers_hold_nothing_of_the_last_run(caller, watched, three_workers):
    model, x = deep_model(2, scheduler=three_workers), np.ones((512, 256), np.float32)
    y = call(caller, model, "run", {"x": x}, delegate=[Log().delegate] * watched)["y"]
    references = [weakref.ref(each) for each in (model, x, y)]
    del model, x, y

    def all_gone():
        gc.collect()
        return all(reference() is None for reference in references)

    wait_until(all_gone)


async def test_a_long_lived_loop_keeps_nothing_of_its_runs(one_worker):
    model, feeds = deep_model(1, 8, scheduler=one_worker), {"x": np.ones((1, 8), np.float32)}
    for _ in range(500):
        await model.run_async(feeds)
    assert len(asyncio.get_running_loop()._scheduled) < 150


def test_a_cache_keeps_what_is_in_use_and_no_more_than_its_capacity():
    cache = BoundedCache(10)
    cache.put("favourite", "kept")
    for number in range(1, 100):
        cache.put(number, number)
        assert cache.get("favourite") == "kept"
    assert sum(cache.get(number) is not None for number in range(1, 100)) < 10


def test_arenas_are_reused_and_few_are_kept():
    arenas = Arenas(2)
    blocks = [arenas.take(size << 14) for size in (1000, 2000, 4000)]
    references = [weakref.ref(block) for block in blocks]
    while blocks:
        arenas.give_back(blocks.pop(0))
    assert references[0]() is None
    assert arenas.take(1500 << 14) is references[1]()


def test_the_small_arenas_of_a_whole_batch_are_kept_within_bounds():
    arenas = Arenas(2)
    blocks = [arenas.take(1 << 20) for _ in range(40)]
    references = [weakref.ref(block) for block in blocks]
    while blocks:
        arenas.give_back(blocks.pop())
    assert 10 <= sum(reference() is not None for reference in references) <= 16


def test_a_closed_scheduler_keeps_no_arena():
    with sr.Scheduler(workers=2) as scheduler:
        deep_model(3, scheduler=scheduler).run({"x": np.ones((512, 256), np.float32)})
        arena = weakref.ref(scheduler._admission.pool.arenas._free[0])
    assert arena() is None
