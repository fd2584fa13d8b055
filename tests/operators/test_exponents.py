"""Gradients of products whose parts leave the range of floats, against exact fractions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.graph.values import interpret
from serrano_py.operators.reductions import CumProdOperator

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FACTORS = [
    [2, -3, 4, 0.5],
    [1e-200, 1e-200, 5, -1],
    [1e200, -1e200, 5, 1e-200, 1e-200],
    [1e-300, 1, 1e200, 1e200],
    [1e-160, 1e-160, 1e300, 3],
    [1e200, 1e200, 0, 1e-300],
    [5e-324, 1e308, 1e308, 0, 0],
]


def rounded(exact):
    return float(exact) if abs(exact) < 2**1024 else math.inf if exact > 0 else -math.inf


def slopes_of(terms, factors):
    """For a sum of products, each of which is given by the places of its factors."""
    exact = [Fraction(float(x)) for x in factors]
    return [
        rounded(sum(math.prod(exact[j] for j in term if j != i) for term in terms if i in term))
        for i in range(len(exact))
    ]


def scattered(x):
    """The even factors meet at one place, and the odd ones at another."""
    return F.scatter_nd(x[:2], (F.range(x.shape[0] - 2) % 2)[:, None], x[2:], "mul")


PRODUCTS = {
    "prod": (np.prod, lambda n: [range(n)]),
    "nanprod": (np.nanprod, lambda n: [range(n)]),
    "cumprod": (np.cumprod, lambda n: [range(i + 1) for i in range(n)]),
    "from the end": (CumProdOperator(0, True, True), lambda n: [range(i + 1, n) for i in range(n)]),
    "scatter": (scattered, lambda n: [range(0, n, 2), range(1, n, 2)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_slope_is_right_where_partial_products_are_out_of_range(name, tmp_path):
    (function, terms), graph = PRODUCTS[name], sr.Graph()
    x = graph.input("x", (None,), "float64")
    graph.output("slope", sr.gradients(function(x), [x])[0])
    (model := sr.Model(graph)).save(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for factors in FACTORS:
        feeds = {"x": np.repeat(factors, 2 if name == "scatter" else 1).astype(float)}
        expected = slopes_of(terms(len(feeds["x"])), feeds["x"])
        for got in (model.run(feeds)["slope"], *session.run(None, feeds)):
            np.testing.assert_allclose(got, expected, rtol=1e-14)


def test_narrow_factors_and_a_small_upstream_gradient():
    x = sr.Graph().input("x", (None,))
    (slope,) = sr.gradients(F.reduce_prod(x) * 1e-30, [x])
    factors = np.float32([1e30] * 12 + [1e-30] * 10)
    np.testing.assert_allclose(slope.eval({"x": factors})[:12], 1, rtol=1e-5)


@pytest.mark.parametrize("function", [np.prod, lambda x: np.cumprod(x)[-1], scattered])
def test_the_mantissas_of_many_factors_do_not_drift(function):
    x = sr.Graph().input("x", (None,), "float64")
    factors = np.repeat([0.7, 1 / 0.7], 6000)
    slope = sr.gradients(function(x), [x])[0].eval({"x": factors})
    np.testing.assert_allclose(slope, 1 / factors, rtol=1e-10)


def test_a_factor_that_is_not_finite_has_a_finite_slope():
    x = sr.Graph().input("x", (2, 3), "float64")
    got = sr.gradients(x.prod(1), [x])[0].eval({"x": [[np.inf, 2, 3], [2, np.nan, 4]]})
    np.testing.assert_array_equal(got, [[6, np.inf, np.inf], [np.nan, 8, np.nan]])


def test_a_scatter_has_the_same_slopes_at_factors_that_are_not_finite():
    graph = sr.Graph()
    x = graph.input("x", (3,), "float64")
    y = F.scatter_nd(x[:1], np.array([[0], [0]]), x[1:], "mul")
    graph.output("slope", sr.gradients(y, [x])[0])
    model, inf = sr.Model(graph), np.inf
    for factors in [[2, inf, -3], [2, -inf, 3], [inf, -inf, 3], [inf, 0, 2], [2, np.nan, 4]]:
        for a, b, c in itertools.permutations(factors):
            got = model.run({"x": [a, b, c]})["slope"]
            np.testing.assert_array_equal(got, [b * c, a * c, a * b])


@pytest.mark.parametrize("point", [[0, 0, 0, 7], [2, 0, 3, 5], [1e-200, 1e-200, 1e200, 3]])
def test_higher_derivatives_are_the_remaining_factors(point):
    x = sr.Graph().input("x", (4,), "float64")
    y = x.prod()
    for order in range(3):
        y = sr.gradients(y, [x])[0][order]
        (got,) = interpret([y], {x: np.array(point, float)})
        assert got == pytest.approx(math.prod(point[order + 1 :]), rel=1e-14, abs=0)


def test_axes_that_are_fed():
    graph, a = sr.Graph(), np.arange(1.0, 25).reshape(2, 3, 4)
    x, axes = graph.input("x", (None, 3, 4), "float64"), graph.input("axes", (2,), "int64")
    graph.output("slope", sr.gradients(F.reduce_prod(x, axes), [x])[0])
    model = sr.Model(graph)
    for pair in itertools.combinations(range(3), 2):
        got = model.run({"x": a, "axes": pair})["slope"]
        np.testing.assert_allclose(got, a.prod(pair, keepdims=True) / a, rtol=1e-14)
