"""A length that data decides, but that is the same in every iteration, is found before the loop."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.graph.scans import ScanOperator
from tests.staging.plain import assert_same, normal


def counting(r, links, count):
    return F.fori_loop(0, count, lambda i, r: np.bincount(links, r[links[::-1]], len(r)) / 2, r)


def masking(r, links, count):
    return F.fori_loop(0, count, lambda i, r: r - r[np.flatnonzero(links > 5)].sum() / 9, r)


@pytest.mark.parametrize("function", [counting, masking])
def test_the_loop_is_compiled(function, monkeypatch):
    monkeypatch.setattr(ScanOperator, "interpret", lambda *_: pytest.fail("It is interpreted."))
    compiled = sr.jit(function)
    for length in 30, 40:
        r, links = normal(length), np.random.default_rng(0).integers(0, 20, length - 3)
        assert_same(compiled(r, links, 4), function(r, links, 4))


def test_a_loop_without_iterations_cannot_fail():
    r, links = normal(5), np.array([1, -2, 3])
    assert_same(sr.jit(counting)(r, links, 0), r)
    with pytest.raises(sr.InputError, match="negative"):
        sr.jit(counting)(r, links, 2)
