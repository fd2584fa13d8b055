import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.backends.cpu.sweep import BOUNDS, worst_error

EDGES = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88, 88.72, 89, -87, -103.9, 1e-45])
SAMPLE = np.append(np.arange(0, 2**32, 4099, np.int64).astype(np.uint32).view(np.float32), EDGES)
X = np.random.default_rng(0).standard_normal((5, 67), np.float32) * 3


@pytest.mark.parametrize("name", BOUNDS)
def test_a_sample_of_all_floats_meets_the_bound(name):
    assert worst_error(name, SAMPLE) <= BOUNDS[name][2]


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
