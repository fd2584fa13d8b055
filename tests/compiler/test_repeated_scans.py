"""The gradient of a loop goes through it once each way."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.core.dtypes import STRING
from serrano_py.operators.strings import StringLookupOperator
from tests.compiler.checking import model_of, run
from tests.staging.plain import assert_same, normal


def loops_in(plan):
    return sum(getattr(launch, "closes", None) is not None for launch in plan.launches)


def oscillator(rate):
    def step(i, carry):
        u, v = carry
        return u + rate * v + 1, v - rate * np.sin(u)

    still = 0 * rate
    return (F.fori_loop(0, 7, step, (still, still))[0] ** 2).sum()


def test_the_forward_scan_runs_once(plans):
    compiled = sr.value_and_grad(oscillator)
    for length in 5, 6:
        rate, direction = normal(2, length) / 4
        value, slope = compiled(rate)
        ahead, behind = (oscillator(rate + step * direction) for step in (1e-6, -1e-6))
        assert value == pytest.approx(oscillator(rate))
        assert slope @ direction == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)
        assert loops_in(plans[-1]) == 2


def first(c, x):
    return (c[0] + c[1], c[1] + c[2], c[2] + x), c[0]


@pytest.mark.parametrize(
    ("second", "reverse", "loops"),
    [
        (lambda c, x: (first(c, x)[0], c[1] * x), False, 1),
        (lambda c, x: ((c[0] + x, c[1] + c[0], c[2] + c[1]), c[2]), False, 1),  # in another order
        (first, True, 2),
        # The difference reaches the first carried value only in the third iteration.
        (lambda c, x: ((c[0] + c[1], c[1] + c[2], c[2] - x), c[0]), False, 2),
        (lambda c, x: ((c[0] + c[1], c[1] + c[2], c[2] + x + 1), c[0]), False, 2),
    ],
)
def test_only_the_same_recurrence_is_merged(second, reverse, loops, plans):
    def function(start, xs):
        initial = start + 0, start + 0, start + 0
        again = start + 0, start + 0, start + 0
        return F.scan(first, initial, xs), F.scan(second, again, xs, reverse=reverse)

    start, xs = normal(3), normal(6, 3, seed=1)
    assert_same(sr.jit(function)(start, xs), function(start, xs))
    assert loops_in(plans[-1]) == loops


def test_scans_over_strings_are_kept_apart():
    def function(word, xs):
        def becoming(last):
            constant = word.graph.constant(np.array(last, word.dtype))
            return F.scan(lambda before, x: (constant, before), word, xs)[1]

        return tuple(map(becoming, lasts))

    lasts = ["c" * 30, "d" * 30, "c" * 30]  # too long to be stored in the array itself
    word, xs = np.array("a", STRING), normal(2)
    found = run(model_of(function, word, xs), word, xs)
    assert [stack.tolist() for stack in found] == [["a", last] for last in lasts]


def test_scans_that_differ_only_in_a_string_that_they_read():
    def function(start, indices):
        def counting(table):
            def step(count, index):
                word = F.gather(index.graph.constant(np.array(table, STRING)), index)
                return count + StringLookupOperator(words[:1], [1], 0)(word), count

            return F.scan(step, start, indices)[1]

        return tuple(map(counting, [words, words[::-1], words]))

    words, start, indices = ["c" * 30, "d" * 30], np.array(0), np.array([0, 0, 1, 0])
    found = run(model_of(function, start, indices), start, indices)
    assert [counts.tolist() for counts in found] == [[0, 1, 2, 2], [0, 0, 0, 1], [0, 1, 2, 2]]
