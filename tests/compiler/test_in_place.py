"""An update in place costs what it writes, and destroys nothing that is still to be read."""

import asyncio

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.compiler import planner
from serrano_py.core.sizes import nominal
from serrano_py.delegates import Profiler
from serrano_py.operators.updates import UpdateSliceOperator
from serrano_py.plan.steps import Home
from tests.compiler.checking import model_of, run
from tests.compiler.random_updates import Program
from tests.staging.plain import assert_same, normal

#: The side of a matrix that threads share, and that a loop's head does not copy.
LARGE = 190


def matrices(side):
    return [normal(side, side, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("seed", range(24))
def test_random_programs(seed, three_workers):
    """The second size makes the lengths open."""
    program = Program(seed, has_while_loops=True)
    compiled = sr.jit(program, scheduler=three_workers)
    for side in [[6], [LARGE], [8, LARGE]][seed % 3]:
        for i in range(2):
            arguments = [*matrices(side), np.array(i)]
            assert_same(compiled(*arguments), program(*arguments), 1e-8)
            assert_same(arguments[:3], matrices(side))


@pytest.mark.parametrize("seed", range(24, 32))
def test_gradients_of_random_programs(seed, three_workers):
    program, side = Program(seed, has_while_loops=False), [6, LARGE][seed % 2]

    def loss(xs):
        return sum(np.sin(y).mean() for y in program(*xs, np.array(0)))

    xs, direction = normal(3, side, side), normal(3, side, side, seed=1)
    slope = sr.jit(sr.grad(loss), scheduler=three_workers)(xs)
    difference = (loss(xs + 1e-6 * direction) - loss(xs - 1e-6 * direction)) / 2e-6
    assert (slope * direction).sum() == pytest.approx(difference, rel=1e-5, abs=1e-8)


@pytest.fixture
def plans(monkeypatch):
    """All that are made meanwhile."""
    made, plan_of = [], planner._plan_of

    def recording(*arguments):
        made.append(plan_of(*arguments))
        return made[-1]

    monkeypatch.setattr(planner, "_plan_of", recording)
    return made


def row(i, x):
    x[i] = 2 * x[i - 1]
    return x


def part_of_a_column(i, x):
    x[1:, i] += x[:-1, i - 1]
    return x


def borders(i, x):
    x[0], x[-1], x[:, 0] = x[1], x[-2], 0
    return x


def swap(i, x):
    x[0], x[1] = x[1].copy(), x[0].copy()
    return x


def swap_of_elements(i, x):
    x[i, 0], x[0, i] = x[0, i], x[i, 0]
    return x


def scattered(i, x):
    np.add.at(x, i + np.array([1, 5, 1]), 1)
    return x


def inner_loop(i, x):
    def cell(j, x):
        x[i, j] = x[i - 1, j] + x[i, j - 1]
        return x

    old = 2 * x[i]
    x = F.fori_loop(1, 4, cell, x)
    x[0] = old + 1
    return x


def inner_while_loop(i, x):
    return F.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, row(c[0], c[1])), (1, x))[1]


def branch(i, x):
    return F.cond(x[i, 0] > 0, lambda: row(i, x.copy()), x.copy)


def two_branches(i, x):
    return F.cond(i % 3 == 0, lambda: branch(i, x), lambda: swap(i, x.copy()))


def looped(body):
    return lambda x: F.fori_loop(1, 8, body, x.copy())


@pytest.mark.parametrize(
    "body",
    [
        *(row, part_of_a_column, borders, swap, swap_of_elements, scattered),
        *(inner_loop, inner_while_loop, branch, two_branches),
    ],
)
def test_an_iteration_costs_what_it_writes(body, plans):
    compiled = sr.jit(looped(body))
    for side in (300, 320):  # fixed, and then open
        expected = (x := normal(side, side)).copy()
        for i in range(1, 8):
            expected = body(i, expected)
        assert_same(compiled(x), expected)
        (result,) = plans[-1].results.values()
        repeated = [x for x in plans[-1].launches if x.effort is not None and x.closes is None]
        assert max(nominal(x.effort) for x in repeated) < nominal(result.size) / 8
        assert not plans[-1].misses


def residual_blocks(x, conv):
    """Each of its results, with how many convolutions may write over what they add."""
    skip = conv(x)
    yield conv(np.maximum(conv(conv(skip)) + skip, 0)), 1
    yield conv(conv(skip) + skip), 0  # the window reads it too
    yield conv(conv(conv(skip)) + skip) * skip, 1  # only the last to read it
    yield conv(conv(conv(skip)) + skip + skip[..., ::-1]), 0
    yield conv(conv(conv(x)) + x), 0  # a feed


@pytest.mark.parametrize("case", range(5))
@pytest.mark.parametrize("kernel", [1, 3])
def test_a_convolution_writes_over_a_residual_that_is_spent(case, kernel, plans, three_workers):
    x, w = normal(2, 24, 19, 21), normal(24, 24, kernel, kernel) / (5 * kernel)

    def by_numpy(x):
        padded = np.pad(x, [(0, 0)] * 2 + [(kernel // 2,) * 2] * 2)
        windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))
        return np.einsum("ncyxij,fcij->nfyx", windows, w, optimize=True)

    def by_kernels(x):
        return [*residual_blocks(x, lambda x: F.conv2d(x, w, padding=kernel // 2))][case][0]

    expected, count = [*residual_blocks(x, by_numpy)][case]
    model = model_of(by_kernels, x, scheduler=three_workers)
    assert_same(run(model, x), expected, 1e-9)
    assert sum(bool(step.overwrites) for step in plans[-1].steps) == count


def reading_the_old_value(i, x, y, fixed):
    return branch(i, x), y + x


def reading_an_old_view(i, x, y, fixed):
    first = x[:1]
    return branch(i, x), y + first


def updating_an_invariant(i, x, y, fixed):
    return x, y + branch(i, np.exp(fixed))


def updating_what_is_outside(i, x, y, fixed):
    return x, y + branch(i, fixed)


def exchanging(i, x, y, fixed):
    return F.cond(i % 3 == 0, lambda: (y.copy(), row(i, x.copy())), lambda: (x.copy(), y.copy()))


def duplicating(i, x, y, fixed):
    return F.cond(i % 3 == 0, lambda: (x.T.copy(), x.copy()), lambda: (row(i, x.copy()), x + y))


@pytest.mark.parametrize(
    "body",
    [
        *(reading_the_old_value, reading_an_old_view, updating_an_invariant),
        *(updating_what_is_outside, exchanging, duplicating),
    ],
)
def test_a_branch_overwrites_only_what_is_spent(body):
    def function(x, y):
        fixed = x - y
        return F.fori_loop(1, 8, lambda i, c: body(i, *c, fixed), (x.copy(), y.copy()))

    x, y, _ = matrices(8)
    assert_same(sr.jit(function)(x, y), function(x, y))


def large_buffers(plan, side):
    buffers = (each for step in plan.steps for each in step.writes)
    return [each.home for each in buffers if nominal(each.nbytes) >= side * side * 4]


def test_a_carry_is_computed_in_the_memory_of_its_initial_value(plans):
    def function(x):
        return F.fori_loop(0, 3, lambda i, y: np.tanh(y) + x, 2 * x)

    assert_same(sr.jit(function)(x := normal(LARGE, LARGE)), function(x))
    assert large_buffers(plans[-1], LARGE) == [Home.RESULT]


def test_a_chain_of_updates_has_one_buffer(plans):
    def function(x):
        return swap(0, borders(0, row(3, x + 1)))

    assert_same(sr.jit(function)(x := normal(LARGE, LARGE)), function(x))
    assert large_buffers(plans[-1], LARGE) == [Home.RESULT]


def test_what_is_derived_from_a_parameter_is_not_overwritten():
    def function(x):
        table = 2 * x.graph.parameter("table", np.ones((4, 4)))
        return UpdateSliceOperator([0], [1])(table, table[0] + x)

    model = model_of(function, normal(4))
    for x in normal(3, 4):
        assert_same(run(model, x), np.vstack([2 + x, np.full((3, 4), 2.0)]))


def test_a_delegate_sees_the_value_that_a_later_step_overwrites():
    class Watcher:
        def operator_did_end_computation(self, op, tensors):
            seen.append(np.array(tensors[0]))

    def function(x):
        return UpdateSliceOperator([0], [1])(np.exp(x), np.float64(0))

    seen, x = [], normal(4, 4)
    y = run(model_of(function, x), x, delegate=Watcher())
    assert_same(seen, [np.exp(x), y])


def test_a_profile_shows_the_sides_of_a_branch_in_place():
    profiler = Profiler()
    sr.jit(looped(branch))(normal(9, 9), delegate=profiler)
    assert "Put" in {record.kind for record in profiler.records}


def test_batched_runs_keep_their_own_carries(three_workers):
    first, second = (normal(512, 512, dtype="float32", seed=seed) / 23 for seed in range(2))

    def step(i, h):
        h[1] = h[0]
        return np.tanh(h @ first) @ second

    async def together():
        return await asyncio.gather(*map(compiled.run_async, xs))

    compiled, xs = sr.jit(looped(step), scheduler=three_workers), normal(8, 3, 512, dtype="float32")
    assert_same(asyncio.run(together()), [*map(looped(step), xs)], 1e-4)
