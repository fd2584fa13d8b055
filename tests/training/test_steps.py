"""A step as a run: awaited, cancelled, concurrent, and resumed from files."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from serrano_py.training import SGD, AdamW
from tests.scenes import CALLERS, LOOPS, PATIENCE, call, run_on, until, wait_until

ONES = {"a": np.ones(4, np.float32), "b": np.ones(4, np.float32)}


def zeros():
    graph = sr.Graph()
    a, b = (graph.parameter(name, np.zeros(4, np.float32)) for name in ONES)
    graph.output("sum", a + b)
    return sr.Model(graph)


@pytest.mark.parametrize("caller", CALLERS)
def test_every_kind_of_caller_takes_the_same_step(caller):
    model = zeros()
    call(caller, SGD(0.25), "step", model, ONES)
    assert model.run({})["sum"].tolist() == [-0.5] * 4


@pytest.mark.parametrize("loop", LOOPS)
def test_a_step_that_is_cancelled_halfway_changes_nothing(loop):
    model, optimizer = zeros(), SGD(0.25, momentum=0.5)
    halfway, cancelled = threading.Event(), threading.Event()

    class Late(dict):
        def items(self):
            yield "a", ONES["a"]
            halfway.set()
            assert cancelled.wait(PATIENCE)
            yield "b", ONES["b"]

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(optimizer.step_async, model, Late(ONES))
            await until(halfway.is_set)
            tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.wait_all_tasks_blocked()
            cancelled.set()

    run_on(loop, main)
    assert model.run({})["sum"].tolist() == [0] * 4
    assert optimizer.state_dict() == {"format_version": 1, "step": 0}
    optimizer.step(model, ONES)
    assert model.run({})["sum"].tolist() == [-0.5] * 4


async def test_a_step_that_is_cancelled_while_it_waits_its_turn_gives_up_its_place():
    entered, leave = threading.Event(), threading.Event()
    model, optimizer = zeros(), SGD(lambda step: entered.set() or wait_until(leave.is_set) or 1.0)
    first = asyncio.create_task(optimizer.step_async(model, ONES))
    await until(entered.is_set)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(optimizer.step_async(model, ONES), 0.02)
    leave.set()
    await first
    await optimizer.step_async(model, ONES)
    assert model.parameters["a"].tolist() == [-2] * 4


async def test_concurrent_steps_are_all_taken():
    model, optimizers = zeros(), [SGD(1.0), SGD(1.0)]
    with ThreadPoolExecutor(2) as threads:
        blocking = [threads.submit(each.step, model, ONES) for each in optimizers * 10]
        await asyncio.gather(*(each.step_async(model, ONES) for each in optimizers * 10))
        await asyncio.gather(*map(asyncio.wrap_future, blocking))
    assert model.run({})["sum"].tolist() == [-80] * 4
    assert [each.state_dict()["step"] for each in optimizers] == [20, 20]


def test_resumed_training_with_dropout_and_batch_norm_equals_unbroken_training(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 48)
    feeds = {"x": rng.standard_normal((48, 6)) + 4 * np.eye(6)[labels] + 10, "labels": labels}
    graph = sr.Graph()  # no seed: the file must carry what was drawn in place of one
    hidden = O.BatchNormOperator(momentum=0.5)(
        O.FullyConnectedOperator(16)(graph.input("x", ("n", 6)))
    )
    logits = graph.output("logits", O.FullyConnectedOperator(3)(F.dropout(F.relu(hidden), 0.3)[0]))
    loss = F.softmax_cross_entropy(logits, graph.input("labels", ("n",), "int64"))
    graph.output("loss", loss.mean())

    def train(model, optimizer, evaluating=False):
        for _ in range(20):
            optimizer.step(model, model.grad(feeds, of="loss")[1])
            if evaluating:
                model.run(feeds)

    model, (optimizer, again) = sr.Model(graph), (AdamW(lambda n: 0.05 * 0.97**n) for _ in range(2))
    train(model, optimizer)
    model.save(tmp_path / "model.onnx")
    np.savez(tmp_path / "state.npz", **optimizer.state_dict())
    train(model, optimizer)

    resumed = sr.load(tmp_path / "model.onnx")
    with np.load(tmp_path / "state.npz") as state:
        again.load_state_dict(state)
    train(resumed, again, evaluating=True)
    np.testing.assert_equal(resumed.parameters, model.parameters)
    assert (resumed.run(feeds)["logits"].argmax(1) == labels).mean() > 0.9
