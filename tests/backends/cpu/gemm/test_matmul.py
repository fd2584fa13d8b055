"""Products of integers, and of shapes that the driver's blocking does not suit."""

import numpy as np
import pytest

from serrano_py import functions as F
from tests.backends.cpu.test_sorting import only_kernels  # noqa: F401
from tests.compiler.checking import assert_close, assert_same, model_of, normal, open_model_of, run

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
@pytest.mark.parametrize(("m", "k", "n"), [(37, 600, 53), (3, 3, 70), (9, 40, 1), (5, 9000, 20)])
def test_integers_wrap_round_as_numpys_do(dtype, m, k, n):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 2**64, shape, "uint64") for shape in [(m, k), (k, n)])
    a, b = ((x % 29 == 0 if dtype == "bool" else x.astype(dtype)) for x in (a, b))
    assert_same(F.matmul(a, b), a @ b)
    assert_same(run(model_of(lambda a: a @ b, a), a), a @ b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("m", "k", "n"), [(2, 8192, 2), (17, 10_001, 50), (96, 8200, 192)])
def test_a_deep_product_is_split_along_k(dtype, m, k, n):
    def function(a, b, bias):
        return np.maximum(a.T @ b / 100 + bias, 0)

    arrays = normal(k, m, dtype=dtype), normal(k, n, dtype=dtype, seed=1), normal(n, dtype=dtype)
    expected = function(*(x.astype("float64") for x in arrays))
    assert_close(run(model_of(function, *arrays), *arrays), expected)


def test_an_open_k_is_split_only_when_it_is_long():
    model = open_model_of(np.matmul, normal(1, 1), normal(1, 1))
    for k in (9000, 0, 5, 20_000):
        a, b = normal(7, k), normal(k, 11)
        assert_close(run(model, a, b), a.astype("float64") @ b, 1e-3)


@pytest.mark.parametrize(("m", "k"), [(3, 3), (8, 2), (2, 8)])
def test_a_small_matrix_times_many_columns(m, k):
    a, b = normal(m, k), normal(2, k, 1001)
    assert_close(F.matmul(a, b), a @ b)
    assert_close(F.matmul(b.mT.copy(), a.T), b.mT @ a.T)
