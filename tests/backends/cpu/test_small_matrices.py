"""Stacks of small matrices, a matrix in each lane, against LAPACK."""

import numpy as np
import pytest
import scipy.linalg

from serrano_py import functions as F
from tests.compiler.checking import assert_close, assert_same, normal, open_model_of, run
from tests.operators.oracles import forbid_numpy_forms

L = np.linalg


def everything(a, b, definite):
    solved = L.solve(a, b), L.inv(a.mT), L.cholesky(definite, upper=True)
    return (*solved, L.det(a), *L.slogdet(a))


def operands(count, side, dtype="float64"):
    a = normal(count, 1, side, side, dtype=dtype)
    return a, normal(2, side, 3, dtype=dtype), a @ a.mT + np.eye(side, dtype=dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-6)])
def test_each_size_of_matrix_and_of_stack(dtype, tolerance, monkeypatch):
    model = open_model_of(everything, *operands(1, 1, dtype))
    forbid_numpy_forms(monkeypatch)
    for count, side in [(5, 1), (1001, 2), (19, 3), (8, 6), (3, 11), (9, 32)]:
        given = operands(count, side, dtype)
        assert_close(run(model, *given), everything(*(x.astype(float) for x in given)), tolerance)


@pytest.mark.parametrize("lower", [False, True])
def test_substitution_reads_one_triangle(lower):
    a, b = normal(5, 5, dtype="float64"), normal(5, 2, dtype="float64")
    wanted = scipy.linalg.solve_triangular(a, b, lower=lower)
    a[np.tri(5, k=-1, dtype=bool).T if lower else np.tri(5, k=-1, dtype=bool)] = np.nan
    assert_close(F.solve_triangular(a, b, lower=lower), wanted, 1e-10)


def test_a_matrix_depends_on_no_other():
    a, b, definite = operands(11, 4)
    a[2], a[4, 0, 1, 1], definite[7] = 0, np.nan, -1
    model = open_model_of(everything, a, b, definite)
    together = run(model, a, b, definite)
    for index in range(len(a)):
        alone = run(model, a[index, None], b, definite[index, None])
        for own, stacked in zip(alone, together, strict=True):
            assert_same(own[0], stacked[index])


def test_a_determinant_whose_partial_products_leave_the_range():
    a = np.stack([np.diag(each) for each in ([1e200, 1e200, -1e-300], [-1, 0, 1], [2, 3, 4])])
    got = run(open_model_of(L.det, a), a)
    assert_close(got, L.det(a), 1e-12)
    assert_same(got[1:], np.array([0.0, 24]))


def test_a_determinant_whose_partial_product_is_subnormal():
    a = np.diag([1e-200, 1.234567e-122, 1e200, 1e122])
    assert_close(run(open_model_of(L.det, a), a), 1.234567, 1e-12)
