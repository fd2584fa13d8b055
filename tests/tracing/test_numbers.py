"""Lengths and numbers that are traced still act as Python's."""

import functools
import math

import numpy
import pytest

import serrano_py as sr
import serrano_py.numpy as np
from serrano_py import functions as F
from tests.staging.plain import assert_like_plain, assert_same, counting, normal

#: None of these needs the value of `n`, `rate` or the length.
OPEN = {
    "arithmetic": lambda x, n, rate: (x * (n // 2 - rate**2) / len(x), n % 3, -rate, n / 2, n > 4),
    "shapes": lambda x, n, rate: (np.zeros((n, x.shape[0])), x[: n - 2], np.linspace(0, rate, n)),
    "halves": lambda x, n, rate: x[: len(x) // 2].sum() - x[len(x) // 2 :].sum(),
    "checks": lambda x, n, rate: (
        x if len(x) == 0 or not 0 < rate < 1e9 or x.shape != (x * x).shape else x + n
    ),
    "types": lambda x, n, rate: (
        x
        * isinstance(n, int)
        * isinstance(rate, float)
        * np.isscalar(n)
        * isinstance(x, np.ndarray)
    ),
    "duck typing": lambda x, n, rate: [
        (np.iterable(y), hasattr(y, "__iter__"), hasattr(y, "dtype"), hasattr(y, "__getitem__"))
        for y in (x, x[0], n, rate)
    ],
    "conversions": lambda x, n, rate: (
        np.float32(rate),
        np.int64(n),
        np.float64(x),
        np.bool_(x[0]),
    ),
    "joins": lambda x, n, rate: (np.r_[rate, x, n], np.r_[1:3, x], np.c_[x, np.outer(x, x)]),
    "parts": lambda x, n, rate: (rate.real, n.imag, n.conjugate(), x * [1, 2][n > 4]),
    "extremes": lambda x, n, rate: x[: min(n, 1000)] * max(rate, 0),
    "rounding": lambda x, n, rate: (round(rate), math.floor(rate), math.ceil(x[0]), x.sum().item()),
    "bools": lambda x, n, rate: x * ((n > 3) + (n > 4)),
    "operators": lambda x, n, rate: F.leaky_relu(F.reshape(x, (1, x.size)) * rate),
    "a frequency": lambda x, n, rate: np.fft.rfftfreq(len(x), rate) * abs(np.fft.rfft(x)),
    "a mask's length": lambda x, n, rate: len(x[x > 0]) * rate,
}
#: These do.
NEEDED = {
    "range": lambda x, n, rate: sum(x * i for i in range(n)),
    "iteration": lambda x, n, rate: [2 * item for item in x],
    "math": lambda x, n, rate: x * math.sqrt(rate) * float(n) + int(rate),
    "text": lambda x, n, rate: (f"{n:03d} {x.shape} {rate}", str(rate)),
    "a key": lambda x, n, rate: x * {3: 1.0, 4: 2.0}.get(n, 0.0),
    "a list": lambda x, n, rate: np.array([1.0] * n + n * [2.0]),
    "a function without a rule": lambda x, n, rate: x * np.hanning(len(x)),
    "a setting": lambda x, n, rate: F.leaky_relu(x, rate) + np.diff(x, n % 2).sum(),
    "a big int": lambda x, n, rate: x + (n**30 * 6364136223846793005 + (1 << 20 * n)) % 1001,
    "a negative power": lambda x, n, rate: (2 ** (n - 4), round(rate, 1)),
    "counting down": lambda x, n, rate: x * len(bin(n)) * n.bit_length(),
}


def calls(count):
    return [(normal(n + 1, dtype="f"), n + n % 2 * 2, n / 3) for n in range(2, 2 + count)]


@pytest.mark.parametrize("name", OPEN)
def test_tracing_is_rare(name):
    compiled, traces = counting(OPEN[name])
    for arguments in calls(5):
        assert_same(compiled(*arguments), OPEN[name](*arguments), 1e-5)
    traces.clear()
    for arguments in calls(12):
        assert_same(compiled(*arguments), OPEN[name](*arguments), 1e-5)
    assert not traces


@pytest.mark.parametrize("name", NEEDED)
def test_a_value_that_python_needs_gets_a_trace(name):
    assert_like_plain(NEEDED[name], *calls(4))


def test_a_branch_on_a_number_is_traced_once_for_each_side():
    compiled, traces = counting(lambda x, rate: x * rate if rate > 1 else x - rate)
    for rate in numpy.random.default_rng(0).uniform(0, 2, 50).tolist():
        assert_same(compiled(normal(3), rate), normal(3) * rate if rate > 1 else normal(3) - rate)
    assert len(traces) == 2 * 3


@pytest.mark.parametrize(
    "values",
    [
        [1, 1.0, True, 2, 2.5, -3, 0, 2**40, -(2**62), 2**63],
        [1.5, 0.0, -0.0, math.nan, math.inf, 0.0],
        [np.float32(1), np.float32(2), np.float64(2), np.int8(3), np.int8(-4), np.True_],
        [1j, 2j, np.complex64(1), np.complex64(2j)],
    ],
)
def test_a_number_keeps_its_type(values):
    def function(x, number):
        return x * number, number * number, np.signbit(np.real(number) * 1.0)

    with np.errstate(all="ignore"):
        assert_like_plain(function, *((normal(2, dtype="f"), value) for value in values * 2))


def test_what_python_refuses_is_an_error_for_a_traced_number_too():
    divide, power = sr.jit(lambda a, b: a / (b - 1)), sr.jit(lambda a, b: a**b)
    assert [divide(1.0, 2.0), divide(3.0, 3.0), power(4.0, 0.5), power(-2.0, 2.0)] == [1, 1.5, 2, 4]
    with pytest.raises(sr.InputError, match="zero"):
        divide(1.0, 1.0)
    with pytest.raises(sr.InputError, match="complex"):
        power(-2.0, 0.5)
    powers = sr.jit(lambda n: F.fori_loop(0, n, lambda i, total: total + 1.0 * 3**i, 0.0))
    assert powers(3) == 13
    with pytest.raises(sr.InputError, match="64 bits"):
        powers(50)


def test_an_int_never_overflows_in_silence():
    fourth = sr.jit(lambda n: n**4 * 1.0)
    for n in (2, 3, 2**15, 2**16 - 1):
        assert fourth(n) == n**4 * 1.0
    with pytest.raises(sr.InputError, match="64 bits"):
        sr.jit(lambda x: x[0].item() * x[1].item())(np.full(2, 2**40))
    late = sr.jit(lambda n: F.fori_loop(0, n * n, lambda i, total: total + 1.0 * i**4, 0.0))
    assert (late(1), late(2)) == (0, 98)
    with pytest.raises(sr.InputError, match="64 bits"):
        late(300)


def test_squeeze_drops_an_open_length_that_is_one():
    def squeezed(x):
        return x[1:].squeeze(), np.squeeze(x[2:])

    assert_like_plain(squeezed, *((normal(n, 2),) for n in (4, 5, 6, 2, 3)))


def test_type_gives_what_a_handle_stands_for():
    def kinds(x, n, rate):
        return type(x) is np.ndarray, type(x[0]) is np.float32, type(n), type(rate), type(int)

    def classes(x, n, rate):
        class Kind(type):
            pass

        return isinstance(int, type), type(Kind("A", (), {})) is Kind, type("B", (), {}).__name__

    assert_like_plain(kinds, *calls(3))
    assert_like_plain(classes, *calls(1))
    assert "type" not in globals()


def test_a_conversion_that_numpy_refuses_may_be_caught():
    def as_number(x):
        try:
            return float(x)
        except TypeError:
            return x.sum()

    assert_like_plain(as_number, (normal(2),), (normal(3),), (1,), (2,))


def test_the_built_ins_are_left_as_they_were():
    assert sr.jit(lambda x: max(x[0], x[1], 0))(np.array([-1.0, 2.0])) == 2
    assert not {"max", "min", "len"} & globals().keys()
    with pytest.raises(sr.InputError, match=r"np\.maximum"):
        sr.jit(lambda x: max(x, 0))(normal(2))


def test_an_array_that_a_cache_has_kept_is_a_constant():
    window = functools.cache(lambda n: np.hanning(n))
    assert_like_plain(lambda x: x * window(x.shape[0]), (normal(4),), (normal(4, dtype="f"),))


def test_outside_a_trace_it_is_numpy():
    from serrano_py.numpy.linalg import norm  # noqa: PLC0415

    assert type(np.zeros(2)) is np.ndarray is numpy.ndarray and np.float32 is numpy.float32
    assert isinstance(np.add, np.ufunc) and np.add == numpy.add and np.add.reduce([1, 2]) == 3
    assert norm([3, 4]) == 5 and np.r_[1:3].tolist() == [1, 2] and "einsum" in dir(np)


def test_a_class_is_traced_where_it_is_called_even_without_source():
    source = "lambda x: (np.float32(x[0]), np.ndarray(0) + x[0], np.float64 is x.dtype.type)"
    assert_like_plain(eval(source), (normal(2),))
