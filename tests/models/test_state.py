"""A state gives what feeding values back gives, and grows in place."""

import asyncio
import random
import tracemalloc
import weakref

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.core.host import IS_FREE_THREADED
from tests.scenes import wait_until

EMPTY = np.zeros((2, 0, 3), np.float32)


def history(**options):
    """It remembers its rows and counts its runs. An index that is out of range fails it."""
    graph = sr.Graph()
    past, x = graph.input("past", (2, "past", 3)), graph.input("x", (2, "new", 3))
    present = graph.output("present", F.concat([past, x * 2], 1))
    graph.output("next", graph.input("count", (), "int64") + 1)
    graph.output("picked", F.gather(present, graph.input("index", (), "int64"), 1))
    graph.output("sums", present.sum(1) + past.sum())
    model = sr.Model(graph, **options)
    return model, sr.State(model, {"past": EMPTY, "count": 0}, {"past": "present", "count": "next"})


def feeds(count, value=1, index=0):
    return {"x": np.arange(6.0 * count).reshape(2, count, 3) % 5 + value, "index": index}


@pytest.mark.parametrize("optimize", [True, False])
def test_runs_copies_failures_and_resets_in_any_order(optimize):
    (model, first), rng = history(optimize=optimize), random.Random(0)
    pairs = [(first, EMPTY)]
    for iteration in range(300):
        state, past = pairs[index := rng.randrange(len(pairs))]
        fed, action = feeds(rng.choice([1, 1, 2, 40]), iteration % 7), rng.random()
        if action < 0.05:
            pairs.append((state.copy(), past))
        elif action < 0.08:
            state.reset()
            pairs[index] = state, EMPTY
        elif action < 0.2:
            with pytest.raises(sr.InputError, match="out of range"):
                model.run(fed | {"index": 10**6}, state=state)
        else:
            got, present = model.run(fed, state=state), np.concatenate([past, fed["x"] * 2], 1)
            assert list(got) == ["picked", "sums"]
            np.testing.assert_array_equal(got["sums"], present.sum(1) + past.sum())
            pairs[index] = state, present
        for each, expected in pairs:
            np.testing.assert_array_equal(each["past"], expected)


def test_a_run_copies_nothing_of_the_past_and_a_reset_frees_it():
    model, state = history()
    for count in (1, 1):
        model.run(feeds(count), ["picked"], state=state)
    model.run(feeds(100_000), ["picked"], state=state)
    memory = weakref.ref(state._values["past"].block.memory)
    tracemalloc.start()
    try:
        model.run(feeds(1), ["picked"], state=state)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
    assert state._values["past"].block.memory is memory()
    assert list(state) == ["past", "count"]
    state.reset()
    if IS_FREE_THREADED:
        wait_until(lambda: memory() is None)
    assert memory() is None


def test_runs_take_turns_in_order_of_arrival():
    model, state = history()

    async def scene():
        await asyncio.gather(*(model.run_async(feeds(1, n), state=state) for n in range(50)))

    asyncio.run(scene())
    assert state["past"][0, :, 0].tolist() == list(range(0, 100, 2))
    assert state["count"] == 50


def test_a_call_that_is_cancelled_when_its_work_is_done_changes_nothing():
    model, state = history()

    async def scene():
        class Canceller:
            async def run_did_end(self, run):
                task.cancel()
                await asyncio.sleep(0.01)

        task = asyncio.ensure_future(model.run_async(feeds(1), state=state, delegate=Canceller()))
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(scene())
    assert state["past"].shape[1] == state["count"] == 0


def test_a_carried_output_that_is_asked_for_is_a_copy():
    model, state = history()
    for _ in range(3):
        model.run(feeds(1), ["present"], state=state)["present"][...] = -1
    assert state["past"].shape == (2, 3, 3) and state["past"].min() == 2


def test_calls_that_could_never_get_their_turn_are_errors():
    model, state = history()

    class Nested:
        def operator_will_begin_computation(self, op):
            model.run(feeds(1), state=state)

    with pytest.raises(sr.InputError, match="its run holds"):
        model.run(feeds(1), state=state, delegate=Nested())

    async def scene():
        entered, release = asyncio.Event(), asyncio.Event()

        class Holder:
            async def run_will_begin(self, run):
                entered.set()
                await release.wait()

        task = asyncio.ensure_future(model.run_async(feeds(1), state=state, delegate=Holder()))
        await entered.wait()
        with pytest.raises(sr.InputError, match="run_async"):
            model.run(feeds(1), state=state)
        release.set()
        await task

    asyncio.run(scene())
    assert state["count"] == 1


def test_mistakes_are_named():
    model, state = history()
    for call, message in [
        (lambda: model.run(feeds(1) | {"past": EMPTY}, state=state), "'past' comes from the state"),
        (lambda: history()[0].run(feeds(1), state=state), "made for this model"),
        (lambda: state["present"], "no value 'present'"),
        (lambda: sr.State(model, {"past": EMPTY}, {}), "carry has"),
        (lambda: sr.State(model, {"past": EMPTY}, {"past": "later"}), "no output 'later'"),
        (lambda: sr.State(model, {"past": EMPTY}, {"past": "next"}), "int64"),
        (lambda: sr.State(model, {"past": EMPTY[0]}, {"past": "present"}), "shape"),
    ]:
        with pytest.raises(sr.InputError, match=message):
            call()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("order", ["beside", "after", "reads the past", "reads the present"])
def test_a_state_grows_in_place_next_to_a_shape_that_depends_on_data(order, axis):
    def step(past, x):
        picked = x[x > 0]
        present = np.concatenate([past, x + picked.sum() if order == "after" else x], axis)
        read = {"reads the past": past, "reads the present": present}.get(order, x)
        return present, (read[..., None] * picked).sum((1 - axis, 2))

    graph, shapes = sr.Graph(), [(n, 3)[:: 1 - 2 * axis] for n in ("past", 1, 2)]
    present, y = step(graph.input("past", shapes[0]), graph.input("x", shapes[1]))
    graph.output("present", present), graph.output("y", y)
    model, past, blocks = sr.Model(graph), np.ones(shapes[2], np.float32), set()
    state = sr.State(model, {"past": past}, {"past": "present"})
    for number in range(5):
        x = np.float32([1, -2, number - 2]).reshape(shapes[1])
        past, expected = step(past, x)
        np.testing.assert_array_equal(model.run({"x": x}, state=state)["y"], expected)
        np.testing.assert_array_equal(state["past"], past)
        blocks.add(state._values["past"].block)
    assert len(blocks) == 1
