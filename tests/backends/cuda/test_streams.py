"""Waiting, cancelling, timing and replaying."""

import asyncio
import threading
import time

import anyio
import numpy as np
import pytest

import serrano_py as sr
from serrano_py.backends.cuda import streams
from serrano_py.core.settings import FED
from serrano_py.delegates import Profiler
from serrano_py.operators import ReshapeOperator
from tests.backends.cuda.networks import assert_near, by_numpy, encoder, text
from tests.compiler.checking import model_of, normal, run
from tests.scenes import (
    CALLERS,
    LOOPS,
    Doing,
    Log,
    call,
    deep_model,
    delegate,
    raising,
    run_on,
    until,
)

GPU = sr.ComputationMode.GPU


def long_work(gpu, depth):
    """A model whose every step takes some milliseconds, and its feeds."""
    size = 4096 if gpu.is_real else 512
    return deep_model(depth, size, mode=GPU), {"x": normal(size, size)}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_cancel_stops_the_launching_and_waits_for_the_rest(gpu, loop):
    (model, feeds), runs = long_work(gpu, 400), []

    async def main():
        async with anyio.create_task_group() as group:
            watcher = delegate(run_will_begin=runs.append)
            group.start_soon(lambda: model.run_async(feeds, delegate=watcher))
            await until(lambda: runs and runs[0].completed >= 2)
            group.cancel_scope.cancel()

    run_on(loop, main)
    assert runs[0].completed < 400 and 0 < runs[0].fraction < 1
    if not gpu.is_real:
        assert gpu.device.counts["gemm float32 68"] <= runs[0].completed + 2
    row = {"x": feeds["x"][:1]}
    np.testing.assert_array_equal(model.run(row)["y"], row["x"])


async def test_the_loop_never_waits_for_the_device(stand_in):
    model, feeds = sr.Model(encoder(1)), text(2, 3)
    on_device = {
        "ids": stand_in.put(feeds["ids"].astype("i4")),
        "mask": stand_in.put(feeds["mask"]),
    }
    on_cpu = sr.Model(encoder(1), mode=sr.ComputationMode.CPU)
    for _ in range(3):
        await asyncio.gather(model.run_async(on_device), on_cpu.run_async(on_device))
        await Doing(input_tensors=[on_device["mask"][:, ::2]]).compute_async()
        shape = stand_in.put(np.array([3, 2]))
        reshape = ReshapeOperator(FED, input_tensors=[normal(2, 3), shape])
        await reshape.grad_compute_async()
        await Doing(input_tensors=[[1, 2]], output_tensors=[shape]).compute_async()
    assert stand_in.device.waiters and threading.get_ident() not in stand_in.device.waiters


async def test_concurrent_runs_have_their_own_streams_and_results(gpu):
    meeting = threading.Barrier(3, timeout=30)
    with sr.Scheduler(3) as scheduler:
        model = model_of(
            lambda x: Doing(meeting.wait)(x + 1) * x, ("n",), mode=GPU, scheduler=scheduler
        )
        arrays = [normal(1000, seed=seed) for seed in range(3)]
        results = await asyncio.gather(*(model.run_async({"x0": x}) for x in arrays))
    for x, outputs in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(outputs["y0"], (x + 1) * x)
    assert gpu.is_real or sum("launches on" in name for name in gpu.device.counts) == 3


async def test_a_long_run_leaves_the_pool_to_others(gpu):
    graph, runs = long_work(gpu, 400)[0].graph, []
    feeds = {"x": np.ones([graph.inputs["x"].shape[1]] * 2, np.float32)}
    with sr.Scheduler(1) as scheduler:
        model = sr.Model(graph, mode=GPU, scheduler=scheduler)
        long = asyncio.create_task(
            model.run_async(feeds, delegate=delegate(run_will_begin=runs.append))
        )
        await until(lambda: runs and runs[0].completed)
        short = await model_of(np.negative, (2,), scheduler=scheduler).run_async({"x0": [1, 2]})
        assert short["y0"].tolist() == [-1, -2] and not long.done()
        long.cancel()
        await asyncio.wait([long])


@pytest.mark.parametrize("is_long", [False, True])
def test_steps_have_the_times_of_their_events(gpu, is_long):
    model, feeds = long_work(gpu, 9) if is_long else (sr.Model(encoder(), mode=GPU), text(2, 3))
    for _ in range(3):  # launched, captured, and replayed
        runs, start = [], time.perf_counter()
        model.run(feeds, delegate=delegate(run_did_end=runs.append))
        steps = [record for record in runs[0].records if not record.kind.startswith("Copy to")]
        times = [start, *(t for step in steps for t in (step.start, step.end)), time.perf_counter()]
        assert times == sorted(times) and all(step.end > step.start for step in steps)
        assert len(steps) == runs[0].total == runs[0].completed


@pytest.mark.parametrize("caller", CALLERS)
def test_a_lock_step_delegate_sees_each_steps_values(gpu, caller):
    x, log = normal(3, 3), Log(awaited=caller != "sync")
    model = model_of(lambda x: np.tanh(x) @ x, x, mode=GPU)
    call(caller, model, "run", {"x0": x}, delegate=log.delegate)
    log.assert_balanced()
    seen = [tensor.numpy() for _, (tensor,) in log.arguments("end")]
    np.testing.assert_allclose(seen, [np.tanh(x), np.tanh(x) @ x], 1e-5, 1e-6)


def test_a_failure_ends_the_step_and_the_run(gpu):
    log, error = Log(), KeyError("mine")
    with pytest.raises(KeyError) as raised:
        run(model_of(Doing(raising(error)), (1,), mode=GPU), [0], delegate=log.delegate)
    assert raised.value is error and log.events == ["run begin", "begin", "fail", "run end"]


def test_a_step_whose_values_cannot_be_fetched_fails(stand_in, monkeypatch):
    def lose_the_device(event):
        if event == "begin":
            runtime = stand_in.cupy.cuda.runtime
            monkeypatch.setattr(runtime, "memcpyAsync", raising(runtime.CUDARuntimeError(999)))

    log = Log(also=lose_the_device)
    with pytest.raises(sr.DeviceError):
        run(model_of(np.negative, (1,), mode=GPU), [0], delegate=log.delegate)
    assert log.events == ["run begin", "begin", "fail", "run end"]


@pytest.mark.parametrize("watcher", [None, Profiler()], ids=["unwatched", "profiled"])
@pytest.mark.parametrize("is_on_device", [False, True])
def test_a_repeated_shape_is_one_graph_that_sees_new_data(stand_in, is_on_device, watcher):
    model, counts = sr.Model(encoder(), mode=GPU), stand_in.device.counts
    for attempt in range(6):
        feeds = text(2, 5) | {"ids": np.full((2, 5), attempt)}
        given = {name: stand_in.put(x) if is_on_device else x for name, x in feeds.items()}
        counts.clear()
        assert_near(model.run(given, delegate=watcher), by_numpy(model.graph, feeds))
        if attempt in (2, 5):
            assert (counts["graphs"], counts["graph launches"]) == (0, 1)
            # For the two feeds, the norm that stands between them, and the result.
            assert counts["launches"] == 4 * is_on_device
        if attempt == 2:
            model.update({"1.down.weight": -model.parameters["1.down.weight"]})


def test_long_runs_and_those_in_lock_step_are_not_replayed(stand_in):
    (model, feeds), short = long_work(stand_in, 4), sr.Model(encoder(), mode=GPU)
    for _ in range(3):
        model.run(feeds)
        short.run(text(2, 5), delegate=Log().delegate)
    assert not stand_in.device.counts["graphs"]


def test_graphs_are_bounded(stand_in, monkeypatch):
    monkeypatch.setattr(streams, "_MOST_GRAPHS", 4)
    stand_in.gpu.own(streams.StreamPool).trim(0)
    model, counts = deep_model(3, 8, mode=GPU), stand_in.device.counts
    for rows in [*range(2, 9), 2]:
        for _ in range(2):
            np.testing.assert_array_equal(model.run({"x": normal(rows, 8)})["y"], normal(rows, 8))
    assert counts["graphs"] == 8
    stand_in.gpu.own(streams.StreamPool).trim(0)


def test_a_spoilt_capture_is_launched_instead(stand_in, monkeypatch):
    cuda, x = stand_in.cupy.cuda, normal(9, 8)

    def end_capture(stream):
        del stand_in.device.captures[stream.ptr]
        raise cuda.runtime.CUDARuntimeError(901)

    monkeypatch.setattr(cuda.Stream, "end_capture", end_capture)
    model = deep_model(3, 8, mode=GPU)
    for attempt in range(3):
        np.testing.assert_array_equal(model.run({"x": x + attempt})["y"], x + attempt)
