"""Loops and branches in a traced function, and writes to what a loop carries."""

import numpy
import pytest

import serrano_py as sr
import serrano_py.numpy as np
from serrano_py import functions as F
from tests.staging.plain import assert_like_plain, assert_same, counting, normal


def in_place(i, carry):
    carry[0][i % 3] += carry[1].sum()
    return carry


def swapping(i, carry):
    a, b = carry
    b[1:] = a[:-1] + i
    return b, a


def dropping(i, carry):
    a, b = carry
    a[0] = i
    return a + b, b


def shifting(i, carry):
    a, b = carry
    b *= 2
    return a + b, a


def leapfrog(i, carry):
    a, b = carry
    return 2 * a - b, a


def nesting(i, carry):
    return F.fori_loop(i, i + 2, in_place, carry)


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("body", [in_place, swapping, dropping, shifting, leapfrog, nesting])
def test_a_write_to_a_carry_reaches_the_initial_arrays(body, which):
    def function(a, b, count):
        if which == 0:
            return F.fori_loop(0, count, body, (a, b))
        if which == 1:
            return F.scan(lambda c, i: (body(i, c), c[0]), (a, b), np.arange(count))
        step = lambda c: (c[0] + 1, body(c[0], c[1]))  # noqa: E731
        return F.while_loop(lambda c: c[0] < count, step, (0, (a, b)))

    assert_like_plain(function, *((normal(3), normal(3, seed=1), n) for n in (3, 0, 1, 2, 5)))


def test_a_loop_is_traced_once_for_any_count_and_carries_any_nest():
    def body(i, state):
        return {"z": state["z"] * 1j + i, "sum": state["sum"] + state["z"].real.sum()}

    def function(z, start, stop):
        return F.fori_loop(start, stop, body, {"sum": np.float32(0), "z": z})

    compiled, calls = counting(function)
    for start, stop in [(0, 2), (1, 7), (3, 2), (2, 40), (5, 6), (4, 9)]:
        z = normal(3, dtype="f") + 1j
        assert_same(compiled(z, start, stop), function(z, start, stop))
    assert len(calls) <= 6


def test_fori_loop_on_arrays_and_on_symbols():
    assert F.fori_loop(2, 5, lambda i, total: total * 10 + i, 0) == 234
    x = sr.Graph().input("x", ("n",), "float64")
    horner = F.fori_loop(0, x.shape[0], lambda i, total: total * 2 + x[i], 0.0)
    assert horner.eval({"x": [1, 0, 1, 1]}) == 11
    assert sr.gradients(horner, x)[0].eval({"x": [1, 0, 1]}).tolist() == [4, 2, 1]
    for ends in [(0, 2.5), (0, x.sum())]:
        with pytest.raises(sr.InputError, match="integer"):
            F.fori_loop(*ends, lambda i, total: total, 0)


def writing(i, x):
    x[0] = i
    return x


REFUSED = {
    "from outside it": lambda x: F.fori_loop(0, 2, lambda i, c: writing(i, x).sum(), 0.0),
    "cannot write to an array from outside it": lambda x: F.cond(
        x[0] > 0, lambda: writing(1, x), lambda: x
    ),
    "given twice": lambda x: F.fori_loop(0, 2, in_place, (x, x)),
    "also reads": lambda x: F.fori_loop(0, 2, lambda i, c: writing(x[1] + x[0], c), x),
    "a view of the carry": lambda x: F.fori_loop(0, 2, lambda i, c: writing(i, c)[::-1], x),
    "one array twice": lambda x: F.fori_loop(
        0, 2, lambda i, c: (writing(i, c[0]),) * 2, (x, x + 1)
    ),
    "an array from outside": lambda x: F.fori_loop(0, 2, lambda i, c: (writing(i, c), x)[1], x + 1),
    "write to an array": lambda x: F.scan(lambda c, row: (c, writing(c, row)), 0.0, x[None]),
    "may or may not": lambda x: writing(1, F.cond(x[0] > 0, lambda: x, lambda: x + 1)),
    "becomes complex": lambda x: F.fori_loop(0, 2, lambda i, c: c * 1j, x),
    "one branch gives": lambda x: F.cond(x[0] > 0, lambda: (x, x), lambda: x),
    "F.fori_loop": lambda x: [x + i for i in range(x.argmax())],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_differ_from_numpy_is_refused(message):
    with pytest.raises(sr.InputError, match=message):
        sr.jit(REFUSED[message])(normal(3))


def test_a_branch():
    def function(x, limit):
        def clipped():
            y = x.copy()
            y[y > limit] = limit
            return {"y": y, "count": 1}

        result = F.cond(x.max() > limit, clipped, lambda: {"y": -x, "count": 0})
        return result, F.case([(limit > 9, x.min), (x[0] > 0, x.max)], x.sum)

    assert_like_plain(function, (normal(4), 0.1), (normal(5), 9.5), (-abs(normal(6)), 0.2))


@pytest.mark.parametrize("message", ["F.random_normal", "'counts' was written", "assign to 'time'"])
@pytest.mark.parametrize(
    "repeat",
    [
        lambda body, x: F.fori_loop(0, 3, lambda i, x: body(x), x),
        lambda body, x: F.cond(x[0] > 0, lambda: body(x), lambda: x),
        lambda body, x: sr.vmap(body)(x),
    ],
)
def test_a_body_cannot_change_what_has_no_handle(repeat, message):
    def function(x):
        generator, counts, time = numpy.random.default_rng(0), numpy.zeros(1), 0.0

        def body(x):
            nonlocal time
            if "time" in message:
                time += 0.5
            counts[0] += "counts" in message
            return x + time + (generator.normal() if "random" in message else counts[0])

        return repeat(body, x)

    with pytest.raises(sr.InputError, match=message):
        sr.jit(function)(normal(2))
