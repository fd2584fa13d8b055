"""Gradients against finite differences, and `vmap` against a loop."""

import math

import pytest

import serrano_py as sr
import serrano_py.numpy as np
from serrano_py import functions as F
from tests.staging.plain import assert_same, normal


def differences(function, x, step=1e-6):
    """The Jacobian, by central differences of the plain function."""
    moves = np.eye(x.size).reshape(-1, *x.shape) * step
    columns = [(function(x + move) - function(x - move)) / (2 * step) for move in moves]
    return np.stack(columns, -1).reshape(*np.shape(columns[0]), *x.shape)


def relaxed(u):
    def step(i, u):
        u[1:-1] += 0.2 * np.diff(u, 2) * np.cos(u[i % 3])
        return u

    return F.fori_loop(0, 5, step, u)


def overwritten(x):
    y = x * x
    x[::2] = np.sin(y[::2])
    y[x > 0.3] = 0
    y[[0, 0]] += x[1:3]
    return x * y


FUNCTIONS = [
    relaxed,
    overwritten,
    lambda x: np.exp(-x[0] * np.linspace(0, 1, 40)) * abs(x[1:]).max() ** 0.5,
    lambda x: abs(np.fft.rfft(x) * np.exp(1j * x[0])),
    lambda x: np.linalg.solve(np.outer(x, x) + np.eye(len(x)), x),
    lambda x: max(x[0], x[1]) * F.cond(x[2] > 0, lambda: x**2, lambda: -x),
    lambda x: np.outer(np.sort(x), np.arange(9.0)),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_derivatives(function):
    jacobian, both = sr.jacobian(function), sr.value_and_grad(function)
    for length in (3, 5):
        x = normal(length)
        want = differences(function, x)
        assert_same(jacobian(x), want, 1e-6)
        assert_same(both(x), (function(x.copy()), want.reshape(-1, length).sum(0)), 1e-6)
        assert_same(x, normal(length))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_vmap(function):
    mapped = sr.vmap(function)
    for rows in (2, 3):
        x = normal(rows, 4)
        assert_same(mapped(x), np.stack([function(row) for row in x.copy()]))
        assert_same(x, normal(rows, 4))


def loss(weights, x, scale=1.0):
    return (np.tanh(x @ weights["w"] + weights["b"]) ** 2).sum() * scale


def test_transforms_compose_in_any_order():
    weights, xs = {"w": normal(3, 2), "b": normal(2)}, normal(4, 3)
    by_x = sr.grad(loss, 1)
    each = np.stack([differences(lambda x: loss(weights, x), x) for x in xs])
    assert_same(sr.vmap(by_x, (None, 0))(weights, xs), each, 1e-6)
    assert_same(sr.grad(sr.vmap(sr.jit(loss), (None, 1)), -1)(weights, xs.T), each.T, 1e-6)
    hessian = differences(lambda x: by_x(weights, x), xs[0])
    assert_same(sr.jacobian(by_x, 1)(weights, xs[0]), hessian, 1e-6)
    by_weights, by_scale = sr.grad(loss, (0, 2))(weights, xs, 3.0)
    want = differences(lambda b: loss(weights | {"b": b}, xs, 3.0), weights["b"])
    assert_same((by_weights["b"], by_scale), (want, loss(weights, xs)), 1e-6)


def test_numbers_can_be_differentiated_and_branched_on():
    slope = sr.grad(lambda x: x**3 if x > 0 else -x)
    assert [slope(x) for x in (2.0, -1.0, 3.0)] == [12, -1, 27]
    assert sr.grad(slope)(2.0) == 12
    assert sr.jit(lambda a: sr.grad(lambda x: x * a)(a))(np.array(3.0)) == 3


def test_vmap_takes_nests_of_axes():
    def function(pair, how, scale):
        return {"sum": pair["a"] + pair["b"] * scale, "how": len(how)}

    a, b = normal(2, 3), normal(2)
    result = sr.vmap(function, ({"b": None, "a": -1}, None, None))({"a": a, "b": b}, "ab", 2)
    assert_same(result, {"sum": a.T + 2 * b, "how": np.full(3, 2)})


ERRORS = {
    "must be floating": lambda: sr.grad(np.sin)(np.arange(2)),
    "The result must be floating": lambda: sr.grad(np.argmax)(normal(2)),
    "must be real": lambda: sr.grad(np.fft.fft)(normal(2)),
    "1 arguments": lambda: sr.grad(np.sin, 1)(normal(2)),
    "cannot become a Python number": lambda: sr.grad(lambda x: math.sin(2 * x))(1.0),
    "one length": lambda: sr.vmap(np.add)(normal(2), normal(3)),
    "in_axes has": lambda: sr.vmap(np.add, (0,))(normal(2), normal(2)),
    "no axis": lambda: sr.vmap(np.sin)(normal()),
    "needs an array": lambda: sr.vmap(np.sin, None)(normal(2)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(sr.InputError, match=message):
        ERRORS[message]()
