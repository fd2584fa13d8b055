"""Slices that move with a loop's counter: compiled if they are never clamped, and right anyway."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.graph.scans import ScanOperator


def window(x, y, n):
    def step(i, y):
        y[i] = x[i : i + 3].sum(0)
        return y

    return F.fori_loop(0, x.shape[0] - 2, step, y)


def minibatches(x, y, n):
    def step(i, y):
        y[i * n : (i + 1) * n, 1:] += np.tanh(x[i * n : (i + 1) * n, :-1])
        return y

    return F.fori_loop(0, x.shape[0] // n, step, y)


def backwards_by_twos(x, y, n):
    def step(i, y):
        end = x.shape[0] - i
        y[end - 4 : end : 2] = x[i - 1 : i + 1]
        return y

    return F.fori_loop(1, x.shape[0] - 3, step, y)


def patches(x, y, n):
    def row(i, y):
        def step(j, y):
            y[i : i + 2, j : j + 2] += x[i : i + 3, j : j + 3].max()
            return y

        return F.fori_loop(0, x.shape[1] - 2, step, y)

    return F.fori_loop(0, x.shape[0] - 2, row, y)


def summing(bounds):
    return lambda x, y, n: F.fori_loop(0, 9, lambda i, y: y + x[slice(*bounds(i))].sum(), y)


def compare(program):
    rng, compiled = np.random.default_rng(0), sr.jit(program)
    for rows, columns, n in (12, 5, 4), (17, 6, 5), (10, 4, 2):
        x, y = rng.standard_normal((2, rows, columns))
        np.testing.assert_allclose(compiled(x, y.copy(), n), program(x, y.copy(), n), atol=1e-12)


@pytest.mark.parametrize("program", [window, minibatches, backwards_by_twos, patches])
def test_a_sliding_window_is_compiled(program, monkeypatch):
    monkeypatch.setattr(ScanOperator, "interpret", lambda *_: pytest.fail("It is interpreted."))
    compare(program)


@pytest.mark.parametrize(
    "bounds",
    [
        lambda i: (i, i + 3),  # clamped for the last of the shapes alone
        lambda i: (i - 1, i + 1),
        lambda i: (i + 2, i),
        lambda i: (0, i),
        lambda i: (i, None),
        lambda i: (i * (8 - i), i * (8 - i) + 2),
        lambda i: (i % 8 * 2, i % 8 * 2 + 2),
        lambda i: (np.minimum(i, 3), np.minimum(i, 3) + 2),
    ],
)
def test_any_other_slice_keeps_its_meaning(bounds):
    compare(summing(bounds))
