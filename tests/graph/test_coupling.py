"""At and near equal eigenvalues or singular values, a gradient is right or NaN, and never wrong."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.graph.values import interpret

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

L, RNG = np.linalg, np.random.default_rng(0)
WEIGHTS, NOISE = RNG.standard_normal((2, 3, 3))
ROTATION = L.qr(RNG.standard_normal((3, 3))).Q


def rebuilt(a):
    u, s, vh = L.svd(a, full_matrices=False)
    return u * s @ vh


def rebuilt_by_three_calls(a):
    return L.svd(a).U * L.svdvals(a) @ L.svd(a).Vh


def of_symmetric(function, a):
    w, v = L.eigh((a + a.mT) / 2)
    return v * function(w)[..., None, :] @ v.mT


def exponential_by_two_calls(a):
    v = L.eigh((a + a.T) / 2).eigenvectors
    return v * np.exp(L.eigvalsh((a + a.T) / 2)) @ v.T * WEIGHTS


def logarithm_by_elements(a):
    w, v = L.eigh((a + a.T) / 2)
    return (v[0] * v[1] * np.log(w)).sum()


def logarithm_by_rayleigh_quotients(a):
    a = (a + a.T) / 2
    v = L.eigh(a).eigenvectors
    return (v * np.log((v * (a @ v)).sum(0)) @ v.T)[0, 1]


def rebuilt_from_its_projections(a):
    u, _, vh = L.svd(a)
    return u @ np.diag(np.diag(u.T @ a @ vh.T)) @ vh * WEIGHTS


def best_of_rank_one(a):
    u, s, vh = L.svd(a)
    return u[:, :1] * s[:1] @ vh[:1] * WEIGHTS


def polar_factor(a):
    u, _, vh = L.svd(a)
    return u @ vh * WEIGHTS


def separate_terms(a):
    u, s, vh = L.svd(a)
    return ((u @ vh * WEIGHTS).sum() + (s**2).sum()) / 2


def with_the_largest_value(a):
    w, v = L.eigh(a)
    return v[:, :2] @ v[:, :2].T * WEIGHTS * w[2]


def slope_of(function, shape=(3, 3), dtype="float64"):
    x = sr.Graph().input("x", shape, dtype)
    slopes = sr.gradients(function(x), [x])
    return lambda a: interpret(slopes, {x: np.asarray(a, dtype)})[0]


def differences(function, a):
    steps = 1e-5 * np.eye(a.size).reshape(-1, *a.shape)
    return np.reshape([np.sum(function(a + h) - function(a - h)) / 2e-5 for h in steps], a.shape)


COUPLED = [
    lambda a: rebuilt(a) * WEIGHTS,
    lambda a: rebuilt(a)[0, 1],
    lambda a: rebuilt_by_three_calls(a) * WEIGHTS,
    lambda a: of_symmetric(np.log, a)[0, 1],
    lambda a: of_symmetric(np.log, a) * WEIGHTS,
    lambda a: of_symmetric(np.exp, a) * WEIGHTS,
    logarithm_by_elements,
    exponential_by_two_calls,
    logarithm_by_rayleigh_quotients,
    rebuilt_from_its_projections,
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-3), ("float64", 1e-6)])
@pytest.mark.parametrize("function", COUPLED)
def test_on_the_way_to_a_tie_the_gradient_is_right_until_it_is_nan(function, dtype, tolerance):
    slope = slope_of(function, dtype=dtype)
    for tie in (np.eye(3), ROTATION @ ROTATION.T, ROTATION * [1, 1, 2] @ ROTATION.T):
        for distance in (0, *10.0 ** -np.arange(2, 17, 1.5)):
            got = slope(a := tie + distance * NOISE)
            if distance > 1e-3 or not np.isnan(got).any():
                np.testing.assert_allclose(got, differences(function, a), atol=tolerance)


@pytest.mark.parametrize("a", [np.zeros((3, 3)), np.diag([1.0, 0, 0]), np.eye(3, 2) * [1, 0]])
def test_vanishing_singular_values_hide_the_gradient_too(a):
    assert np.isnan(slope_of(rebuilt, a.shape)(a)).any()


def test_small_eigenvalues_are_tied_if_their_function_cannot_tell_them_apart():
    slope = slope_of(lambda a: of_symmetric(np.exp, a) * WEIGHTS, dtype="float32")
    assert np.isnan(slope(np.diag([1e-9, 2e-9, 1]))).any()


def test_a_second_derivative_of_tied_values_is_not_a_wrong_number():
    slope = slope_of(lambda x: sr.gradients(L.svdvals(x) ** 2, [x])[0] * WEIGHTS)
    np.testing.assert_allclose(slope(NOISE), 2 * WEIGHTS)
    assert np.isnan(slope(np.eye(3))).any()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-3), ("float64", 1e-6)])
@pytest.mark.parametrize(
    ("function", "values"),
    [
        (best_of_rank_one, [2, 1, 1]),
        (best_of_rank_one, [2, 0, 0]),
        (polar_factor, [1, 1, 1]),
        (separate_terms, [1, 1, 1]),
        (with_the_largest_value, [1, 1, 2]),
        (lambda a: a @ L.svd(a).Vh[:1].T @ L.svd(a).Vh[:1] * WEIGHTS, [2, 1, 1]),
        (lambda a: (a * WEIGHTS - polar_factor(a)) ** 2, [1, 1, 1]),
        (lambda a: polar_factor(a) * L.pinv(a), [1, 1, 1]),
        (lambda a: of_symmetric(lambda w: np.maximum(w, 0), a) * WEIGHTS, [-1, -1, 2]),
    ],
)
def test_tied_vectors_that_never_meet_their_values_have_a_gradient(
    function, values, dtype, tolerance
):
    slope = slope_of(function, dtype=dtype)
    for tie in (np.diag(values), ROTATION * values @ ROTATION.T):
        for distance in (0, *10.0 ** -np.arange(3, 17, 2)):
            a = tie + distance * NOISE
            np.testing.assert_allclose(slope(a), differences(function, a), atol=tolerance)


def test_a_tie_in_a_matrix_that_a_mask_leaves_out_adds_nothing():
    x, a = sr.Graph().input("x", (None, 3, 3), "float64"), np.diag([1.0, 2, 4])
    (slope,) = sr.gradients(of_symmetric(np.log, x)[0], [x])
    used, masked = slope.eval({"x": [a, np.eye(3)]})
    np.testing.assert_allclose(used, differences(lambda a: of_symmetric(np.log, a), a), 1e-6)
    assert not masked.any()


def test_values_and_vectors_that_meet_outside_their_branch():
    x = sr.Graph().input("x", (3, 3), "float64")
    w, v = F.cond(x[0, 0] > 0, lambda: tuple(L.eigh(x)), lambda: (x[0], x))
    (slope,) = sr.gradients((v * np.log(w) @ v.T)[0, 1], [x])
    assert np.isnan(slope.eval({"x": np.eye(3)})).any()


def test_vectors_that_meet_their_matrix_outside_their_branch():
    x = sr.Graph().input("x", (3, 3), "float64")
    v = F.cond(x[0, 0] > 0, lambda: L.eigh(x).eigenvectors, lambda: x)
    (slope,) = sr.gradients((v * np.log((v * (x @ v)).sum(0)) @ v.T)[0, 1], [x])
    assert np.isnan(slope.eval({"x": np.eye(3)})).any()
