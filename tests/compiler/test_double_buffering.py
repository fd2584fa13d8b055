"""A large carry that its next value cannot overwrite is not copied in each iteration either."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.core.sizes import nominal
from serrano_py.delegates import Profiler
from tests.staging.plain import assert_same, normal

SIDE = 190


def heat(i, u, v):
    u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    return u, v


def heat_with_borders(i, u, v):
    u[1:] = u[:-1] / 2
    u[0] = v[i]
    return u, v


def wave(i, u, v):
    v = v + (np.roll(u, 1, 0) + np.roll(u, -1, 0) - 2 * u) / 8
    return u + v, v


def transposed(i, u, v):
    return np.tanh(u.T), v


def leapfrog(i, u, v):
    return np.tanh(u.T) - v, u


def twins(i, u, v):
    new = np.tanh(u.T) + v
    return new, new.copy()


def invariant(i, u, v):
    return np.tanh(v.T), v


def product(i, u, v):
    return np.tanh(u @ v / 20), v


def nested(i, u, v):
    return F.fori_loop(0, 3, lambda j, c: wave(j, *c), (np.tanh(u.T), v))


def in_a_branch(i, u, v):
    return F.cond(i % 3 == 0, lambda: nested(i, u, v.copy()), lambda: (u.T.copy(), v.copy()))


def looped(body):
    return lambda u, v, n: F.fori_loop(0, n, lambda i, c: body(i, *c), (u.copy(), v.copy()))


@pytest.mark.parametrize(
    "body",
    [heat, heat_with_borders, wave, leapfrog, twins, invariant, product, nested, in_a_branch],
)
def test_any_number_of_iterations(body, three_workers):
    compiled = sr.jit(looped(body), scheduler=three_workers)
    for side, count in (SIDE, 3), (SIDE + 2, 4), (9, 5), (9, 0), (SIDE, 1):
        u, v = normal(2, side, side)
        assert_same(compiled(u, v, count), looped(body)(u, v, count), 1e-8)


@pytest.mark.parametrize("body", [heat, heat_with_borders, wave, transposed])
def test_an_iteration_is_one_pass(body, plans):
    compiled = sr.jit(looped(body))
    for side in SIDE, SIDE + 2:  # fixed, and then open
        compiled(*normal(2, side, side), 3)
        size = nominal(next(iter(plans[-1].results.values())).size)
        repeated = [x for x in plans[-1].launches if x.effort is not None and x.closes is None]
        assert sum(nominal(x.effort) > size / 16 for x in repeated) == 1


def test_rolling_an_open_axis_gathers_nothing():
    compiled, profiler = sr.jit(lambda x: np.roll(x, 3) - np.roll(x, -7)), Profiler()
    for x in map(normal, (20, 30, 7, 5, 3, 2)):
        assert_same(compiled(x, delegate=profiler), np.roll(x, 3) - np.roll(x, -7))
    assert not any("Gather" in record.label for record in profiler.records)


@pytest.mark.parametrize("limit", [3, 4])
def test_a_while_loop(limit):
    def function(u, limit):
        return F.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, c[1].T + 1), (0, u))[1]

    u = normal(SIDE, SIDE)
    assert_same(sr.jit(function)(u, np.array(limit)), function(u, limit))


@pytest.mark.parametrize("reverse", [False, True])
def test_the_history_of_a_carry(reverse):
    def function(u, xs):
        return F.scan(lambda u, x: (u.T + x, u), u, xs, reverse=reverse)

    u, xs = normal(SIDE, SIDE), normal(5)
    assert_same(sr.jit(function)(u, xs), function(u, xs))
