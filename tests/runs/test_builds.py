"""Planning and packing are done once, and hold up nobody but the runs that need them."""

import asyncio
import threading

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.backends.cpu.gemm.packing import PackOperator
from serrano_py.compiler import variants
from tests.scenes import PATIENCE, Hold, branching_model, deep_model, until, wait_until


def held(monkeypatch, owner, name, hold):
    """The first call of this function waits for `hold`. Returns the list of all calls."""
    function, calls = getattr(owner, name), []

    def holding(*arguments):
        calls.append(arguments)
        if len(calls) == 1:
            hold()
        return function(*arguments)

    monkeypatch.setattr(owner, name, holding)
    return calls


@pytest.mark.parametrize("stage", [(variants, "make_plan"), (PackOperator, "forward")])
def test_a_model_that_is_loading_holds_up_no_other(stage, monkeypatch):
    small, hold = deep_model(1, 8), Hold()
    held(monkeypatch, *stage, hold)
    loading = threading.Thread(target=deep_model, args=[2])
    loading.start()
    wait_until(lambda: hold.entered)
    small.update({"w": 2 * np.eye(8)})
    assert (small.run({"x": np.ones((1, 8))})["y"] == 2).all()
    assert branching_model().run({"x": np.zeros((1, 3))})["y"].sum() == 0
    assert not hold.left
    hold.released.set()
    loading.join(PATIENCE)


async def test_runs_that_wait_for_one_plan_leave_the_pool_to_others(one_worker, monkeypatch):
    cold, warm = branching_model(scheduler=one_worker), deep_model(1, scheduler=one_worker)
    hold, feeds = Hold(), {"x": np.ones((4, 3))}
    plans = held(monkeypatch, variants, "make_plan", hold)
    first, *others = (asyncio.create_task(cold.grad_async(feeds, "y", ["x"])) for _ in range(20))
    await until(lambda: hold.entered and one_worker.pending == 20)
    assert (await warm.run_async({"x": np.ones((2, 256))}))["y"].sum() == 512
    assert len(one_worker._admission.pool._threads) < 6  # and not one for each run
    first.cancel()  # another takes over from it
    hold.released.set()
    assert len({grads["x"].tobytes() for _, grads in await asyncio.gather(*others)}) == 1
    assert len(plans) <= 2


def test_a_failure_to_plan_reaches_every_run_that_waited():
    model = deep_model(1)

    async def crowd():
        calls = (model.grad_async({"x": np.ones((2, 256))}, "nothing") for _ in range(5))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert all(isinstance(error, sr.InputError) for error in asyncio.run(crowd()))
