"""Gradients of a product under vmap, where each row has its own unused infinities and NaNs."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.compiler import branches
from serrano_py.compiler.rewrites import shared_matrices
from serrano_py.graph.control import IfOperator
from serrano_py.plan.steps import KernelLaunch


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("product", [lambda x, w: x @ w, lambda x, w: w @ x.T])
def test_only_the_used_rows_of_a_shared_matrix_count(product, dtype, monkeypatch):
    calls, original = [], shared_matrices._masked_product
    monkeypatch.setattr(
        shared_matrices, "_masked_product", lambda *x: calls.append(1) or original(*x)
    )
    rng = np.random.default_rng(0)
    x = rng.choice(
        [1.5, -2, 0, np.inf, -np.inf, np.nan], (9, 30), p=[0.3, 0.3, 0.1, 0.12, 0.12, 0.06]
    )
    weights = rng.choice([0, 1, -3, np.inf], (40, 9), p=[0.6, 0.2, 0.17, 0.03])
    x, weights = x.astype(dtype), weights.astype(dtype)

    def loss(w, x, weight):
        return (np.where(weight != 0, product(x, w), 0) * weight).sum()

    found = sr.vmap(sr.grad(loss), (None, None, 0))(np.ones(30, dtype), x, weights)
    with np.errstate(invalid="ignore"):
        expected = [(each[:, None] * x)[each != 0].sum(0) for each in weights]
    np.testing.assert_array_equal(found, expected)
    assert calls


def test_a_hessian_through_a_matrix():
    rng = np.random.default_rng(0)
    hessian = sr.jacobian(sr.grad(lambda w, x: np.exp(x @ w).sum()))
    for rows, columns in (30, 10), (25, 12):
        w, x = rng.standard_normal(columns) / 4, rng.standard_normal((rows, columns))
        np.testing.assert_allclose(hessian(w, x), x.T * np.exp(x @ w) @ x)


def test_a_finite_matrix_takes_one_product(plans):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal(30), rng.standard_normal((40, 30))
    found = sr.jacobian(lambda x, w: np.tanh(w @ x))(x, w)
    np.testing.assert_allclose(found, w / np.cosh(w @ x)[:, None] ** 2, atol=1e-12)
    assert IfOperator in {type(step.operator) for step in plans[-1].steps}
    assert all(isinstance(launch, KernelLaunch) for launch in plans[-1].launches)


def test_a_branch_that_is_too_large_to_reserve_is_interpreted(plans, monkeypatch):
    monkeypatch.setattr(branches, "_MOST_RESERVED", 0)
    rng, jacobian = np.random.default_rng(0), sr.jacobian(lambda x, w: 2 * (w @ x))
    for rows, columns in (40, 30), (20, 10):  # fixed, and then open
        x, w = rng.standard_normal(columns), rng.standard_normal((rows, columns))
        np.testing.assert_array_equal(jacobian(x, w), 2 * w)
        launches = (launch for plan in plans for launch in plan.launches)
        assert not all(isinstance(launch, KernelLaunch) for launch in launches)
        plans.clear()
        w[2, 1], w[4, 0] = np.inf, np.nan
        np.testing.assert_array_equal(jacobian(x, w), 2 * w)
