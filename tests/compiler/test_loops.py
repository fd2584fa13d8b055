"""Loops that the walker repeats give what the same loop in Python gives."""

import asyncio
import tracemalloc

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.executor import execute
from tests.compiler.checking import assert_close, layer_norm, model_of, normal, run
from tests.scenes import Doing, Log

W = normal(8, 8) / 3


def unrolled(step, carry, xs, reverse=False):
    ys = []
    for x in xs[::-1] if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, np.stack(ys[::-1] if reverse else ys)


def recurrent(scan, xs, w, reverse):
    return scan(lambda h, x: (np.tanh(h @ w + x),) * 2, xs[0] * 0, xs, reverse)


def swapping(scan, xs, w, reverse):
    """Each result is a buffer that the next turn overwrites."""
    (a, b), ys = scan(lambda c, x: ((c[1], c[0] + x), c[0]), (xs[0], xs[0] * 2), xs, reverse)
    return a - b, ys


def passing_on(scan, xs, w, reverse):
    return scan(lambda last, x: (x, last.T[::-1]), xs[0] + 1, xs[:, ::-1], reverse)


def invariant(scan, xs, w, reverse):
    def step(h, x):
        joined = np.concatenate([w.sum(0, keepdims=True), layer_norm(h @ np.exp(w).T)])
        return joined[1:] + x, joined

    return scan(step, xs[0], xs, reverse)


def nested(scan, xs, w, reverse):
    def outer(h, x):
        total, rows = scan(lambda c, row: (np.tanh(c @ w) + row, c), h, x, not reverse)
        return total / 2, rows

    return scan(outer, w[0], xs, reverse)


def with_a_numpy_step(scan, xs, w, reverse):
    def step(h, x):
        signs = (x > h).astype(int)  # whose product has no kernel
        return h + F.matmul(signs[..., :1], np.array([[3]])).astype("f"), h

    return scan(step, xs[0], xs, reverse)


def nested_products(scan, xs, w, reverse):
    def turn(h, x):
        return scan(lambda c, z: (np.tanh(c @ (z[:, None] * w + h[0])), c), h, x, reverse)[0], h

    return scan(turn, xs[0], xs, reverse)


@pytest.fixture
def unsteered(monkeypatch):
    monkeypatch.setattr(execute, "_interpret", None)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "network",
    [recurrent, swapping, passing_on, invariant, nested, nested_products, with_a_numpy_step],
)
def test_a_scan(network, reverse, optimize, unsteered):
    specs = ("time", "batch", 8), W
    model = model_of(lambda xs, w: network(F.scan, xs, w, reverse), *specs, optimize=optimize)
    for shape in [(5, 3, 8), (1, 2, 8), (2, 1, 8)]:
        xs = normal(*shape)
        assert_close(run(model, xs, W), network(unrolled, xs, W, reverse))


def test_with_no_turn_nothing_of_the_body_runs(unsteered):
    model = model_of(lambda xs: F.scan(lambda h, x: (h + xs[2] * x, h), W[0], xs), ("time", 8))
    last, ys = run(model, np.zeros((0, 8)))
    assert (last == W[0]).all() and ys.shape == (0, 8)
    with pytest.raises(sr.InputError, match="out of range"):
        run(model, np.zeros((2, 8)))


def test_with_no_turn_nor_does_a_loop_in_it_that_every_turn_would_do_alike(unsteered):
    def outer(xs, zs):
        return F.scan(
            lambda h, x: (h + F.scan(lambda c, z: (c + z, None), 0.0, zs)[0], None), 1.0, xs
        )

    model = model_of(lambda xs, zs: outer(xs, zs)[0], ("time",), ("inner",))
    assert [run(model, np.zeros(n), np.ones(3)) for n in (2, 0)] == [7, 1]


def test_a_while_loop_keeps_an_open_length(unsteered):
    model = model_of(lambda x: F.while_loop(lambda c: c.sum() < 20, lambda c: c * 2, x), ("n",))
    assert run(model, np.ones(3)).tolist() == [8, 8, 8]


async def test_a_loop_that_python_steers_can_be_overtaken(one_worker):
    def endless(x):
        return F.while_loop(lambda c: c.sum() > 0, lambda c: F.concat([c, c])[:3], x)

    looping = model_of(endless, ("n",), scheduler=one_worker)
    other = model_of(lambda x: x @ x, (300, 300), scheduler=one_worker)
    task = asyncio.create_task(looping.run_async({"x0": [1]}))
    for _ in range(5):
        await asyncio.sleep(0.02)
        await asyncio.wait_for(other.run_async({"x0": np.eye(300)}), 30)
    task.cancel()
    await asyncio.wait([task])


def test_a_carried_number_takes_its_type_from_a_branch():
    def total(xs):
        return F.scan(lambda c, x: (F.cond(x > 0, lambda: c + x, lambda: c), None), 0.0, xs)[0]

    assert run(model_of(total, ("n",)), np.array([1, -5, 2])) == 3


def test_large_turns_are_shared_among_threads_and_the_loop_is_one_step(three_workers, unsteered):
    w, xs, log = normal(300, 300) / 20, normal(6, 200, 300), Log()
    model = model_of(lambda xs: recurrent(F.scan, xs, w, False), xs, scheduler=three_workers)
    assert_close(run(model, xs, delegate=log.delegate), recurrent(unrolled, xs, w, False), 1e-4)
    assert [record.kind for record in log.run.records].count("Scan") == 1
    log.assert_balanced()


def test_python_steers_a_body_with_a_users_code():
    calls, xs = [], normal(4, 8)
    step = Doing(lambda: calls.append(1))
    model = model_of(lambda xs: F.scan(lambda h, x: (step(h + x), h), W[0], xs)[0], xs)
    assert_close(run(model, xs), W[0] + xs.sum(0))
    assert len(calls) == 4


async def test_a_while_loop_keeps_nothing_and_can_be_overtaken_and_cancelled(one_worker, unsteered):
    def count(limit):
        return F.while_loop(lambda c: c[0] != limit, lambda c: (c[0] + 1, c[1] + c[0]), (0, 0))[1]

    model = model_of(count, np.int64(0), scheduler=one_worker)
    endless = asyncio.create_task(model.run_async({"x0": -1}))
    assert [(await model.run_async({"x0": n}))["y0"] for n in (0, 1, 5)] == [0, 0, 10]
    tracemalloc.start()
    assert (await model.run_async({"x0": 100_000}))["y0"] == sum(range(100_000))
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()
    endless.cancel()
    await asyncio.wait([endless])
    assert one_worker.pending == 0
