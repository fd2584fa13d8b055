import dataclasses
import math

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends import devices
from serrano_py.codegen.target import host
from tests.backends.cpu.sweep import (
    BOUNDS,
    IN_FLOAT64,
    arguments_for,
    baseline,
    differ,
    float64_sample,
    worst_error,
    worst_float64_error,
)
from tests.compiler.checking import model_of, run

ENDS = [0, 1e-45, 1e-38, 0.5, 1, 87, 88, 88.72, 89, 89.41, 89.42, 103.9, 2**22, 3.4e38, np.inf]
#: Floats that are very near a multiple of pi / 2, on both sides of where the reduction changes.
NEAR_AXES = [np.pi / 2, np.pi, 252.898208, 505.796417, 2709675.5, 2.19993846e10, 16367173 * 2.0**72]
EDGES = np.float32([*ENDS, *NEAR_AXES, np.nan])
X = np.random.default_rng(0).standard_normal((5, 67), np.float32) * 3


def sample(every):
    floats = np.arange(0, 2**32, every, np.int64).astype(np.uint32).view(np.float32)
    return np.concatenate([floats, EDGES, -EDGES])


@pytest.mark.parametrize("name", BOUNDS)
def test_a_sample_of_all_floats_meets_the_bound(name):
    assert worst_error(name, sample(4099)) <= BOUNDS[name][2]


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_a_sample_of_float64_meets_the_bound(name):
    assert worst_float64_error(name, float64_sample(900)) <= IN_FLOAT64[name]


@pytest.mark.parametrize("name", ["sin", "cos", "tan", "asin", "acos", "atan", "pow"])
def test_the_float64_bounds_hold_on_the_oldest_processor(name, monkeypatch):
    monkeypatch.setattr(devices, "host", baseline)
    x = float64_sample(900)
    arguments = arguments_for(name, x)
    got = run(model_of(getattr(F, name), *arguments), *arguments)
    assert worst_float64_error(name, x, got) <= IN_FLOAT64[name]


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_the_float64s_nearest_to_an_axis_are_reduced_correctly(name):
    x = np.array([45.553093477052, 91.106186954104, 321307.9594422229, 14461176.67027838, 2.0**27])
    assert worst_float64_error(name, np.concatenate([x, np.nextafter(x, 0)])) <= IN_FLOAT64[name]


@pytest.mark.parametrize("name", BOUNDS)
def test_the_bounds_hold_on_the_oldest_processor(name, monkeypatch):
    monkeypatch.setattr(devices, "host", baseline)
    x = sample(65537)
    arguments = arguments_for(name, x)
    got = run(model_of(getattr(F, name), *arguments), *arguments)
    assert worst_error(name, x, got) <= BOUNDS[name][2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pow_has_the_special_cases_of_c(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, 0.5, 1 - limits.epsneg, 1, 1.5, 2, 3, 2**31, limits.max]
    sizes += [2**limits.nmant + 1, 2 ** (limits.nmant + 1) - 1, np.inf]
    values = dtype([*sizes, *np.negative(sizes, dtype=float), np.nan])
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        want = np.power(x.astype(float), y.astype(float)).astype(dtype)
    got, is_special = F.pow(x, y), ~np.isfinite(want) | (want == 0) | (y == 0) | (abs(x) == 1)
    assert not differ(got, want)[is_special].any()
    np.testing.assert_array_max_ulp(got[~is_special], want[~is_special], 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_that_are_floats_are_exact(dtype):
    limits = np.finfo(dtype)
    bits, exponents = limits.nmant + 1, range(limits.minexp - limits.nmant, limits.maxexp)
    cases = [(b, e, b**e) for b in range(-999, 1000) for e in range(54) if abs(b**e) <= 2**bits]
    cases += [(b * b, 0.5, b) for b in range(4096)] + [(2, e, 2.0**e) for e in exponents]
    x, y, want = dtype(cases).T
    np.testing.assert_array_equal(F.pow(x, y), want)


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_simple_exponent_that_is_fed_keeps_the_bound_beside_any_other(exponent, dtype):
    x = np.exp(np.random.default_rng(0).uniform(-20, 20, 4096)).astype(dtype)
    y = np.full_like(x, exponent)
    alone = F.pow(x, y)
    np.testing.assert_array_max_ulp(alone, (x.astype(np.longdouble) ** exponent).astype(dtype), 1)
    y[::2] = 1.7
    np.testing.assert_array_equal(F.pow(x, y)[1::2], alone[1::2])


@pytest.mark.parametrize(
    ("name", "x", "want"),
    [
        ("sin", math.pi / 2, 1),
        ("cos", 0, 1),
        ("cos", math.pi, -1),
        ("cosh", 0, 1),
        ("asin", 1, math.pi / 2),
        ("acos", 0, math.pi / 2),
        ("acos", -1, math.pi),
        ("atan", 1, math.pi / 4),
        ("atan", math.inf, math.pi / 2),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_well_known_values_are_correctly_rounded(name, x, want, dtype):
    assert getattr(F, name)(dtype([x])) == dtype(want)


@pytest.mark.parametrize("function", [F.sin, F.tan, lambda x: F.pow(x, x)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_lane_on_the_slow_path_leaves_its_neighbours_alone(function, dtype):
    x = np.random.default_rng(0).uniform(0, 30, 4096).astype(dtype)
    mixed = x.copy()
    mixed[::2] = -1e30
    np.testing.assert_array_equal(function(mixed)[1::2], function(x)[1::2])


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_every_width_gives_the_same_results(vector_bytes, monkeypatch):
    def functions(x):
        return F.sin(x), F.pow(x, x), F.log(x.astype("float64"))

    x = sample(2**22 + 1)
    with np.errstate(invalid="ignore"):
        wanted = functions(x)
    target = dataclasses.replace(host(), vector_bytes=vector_bytes)
    monkeypatch.setattr(devices, "host", lambda: target)
    for got, want in zip(run(model_of(functions, x), x), wanted, strict=True):
        assert not differ(got, want).any()


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("name", ["exp", "tanh", "erf", "softmax"])
def test_other_dtypes_get_the_exact_form(name, dtype):
    x = X.astype(dtype)
    np.testing.assert_array_equal(getattr(F, f"fast_{name}")(x), getattr(F, name)(x), strict=True)


@pytest.mark.parametrize(
    "function",
    [F.exp, F.tanh, F.erf, F.sigmoid, F.gelu, F.softmax, lambda x: F.softmax(x @ x.T / 64) @ x],
    ids=["exp", "tanh", "erf", "sigmoid", "gelu", "softmax", "attention"],
)
def test_fast_math_is_opt_in_and_reaches_inside_other_operators(function):
    graph = sr.Graph()
    graph.output("y", function(graph.input("x", X.shape, "float32")))
    plain, fast = (sr.Model(graph, fast_math=on).run({"x": X})["y"] for on in (False, True))
    exact = function(X.astype(np.float64))
    np.testing.assert_allclose(plain, exact, rtol=1e-6, atol=2e-6)
    np.testing.assert_allclose(fast, exact, rtol=1e-5, atol=2e-5)
    assert (plain != fast).any()
