"""Linear algebra by each route: LAPACK, the composites on kernels, and those in ONNX Runtime."""

import asyncio
import itertools
import time

import numpy as np
import onnxruntime
import pytest
import scipy.linalg

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.graph import factorizations
from serrano_py.graph.values import interpret
from serrano_py.operators.linalg import lapack
from tests.compiler.checking import assert_close, kinds_of_steps, model_of, normal, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

L = np.linalg


def random(*shape, seed=0):
    return normal(*shape, dtype="float64", seed=seed)


ROTATION = L.qr(random(3, 3)).Q
REGULAR = {
    "identity": np.eye(3),
    "triangular": np.array([[2.0, 1, -1], [0, 3, 2], [0, 0, 5]]),
    "rotation": ROTATION,
    "permutation": np.eye(3)[[1, 2, 0]],
    "random": random(3, 3),
}
SINGULAR = {
    "a zero column": np.array([[0.0, 2, 1], [0, 4, 5], [0, 1, 1]]),
    "rank one": np.outer([1.0, 2, 3], [2, -1, 4]),
    "nilpotent": np.eye(3, k=1),
    "zeros": np.zeros((3, 3)),
}


def hard_matrices(side):
    """Symmetric ones: with random, graded, repeated and vanishing eigenvalues, and a huge one."""
    basis, index = L.qr(random(side, side)).Q, np.arange(side)
    spectra = [random(side), 10.0 ** (-14 * index / side), index % 3 - 1, index == 0, 0 * index]
    return np.stack([*((basis * values) @ basis.T for values in spectra), np.eye(side)])


@pytest.fixture
def by_each_route(tmp_path, monkeypatch):
    """Gives the results of a function for each of some arrays, by each route."""

    def results(function, arrays):
        spec = sr.TensorSpec([None] * arrays[0].ndim, "float64")
        yield from ((x, run(model_of(function, spec), x)) for x in arrays[:2])
        monkeypatch.setattr(factorizations, "fits_in_lanes", lambda *_: False)
        for on_kernels in (False, True):
            monkeypatch.setattr(factorizations, "suits_kernels", lambda *_, k=on_kernels: k)
            model = model_of(function, spec)
            yield from ((x, run(model, x)) for x in arrays[: 2 if on_kernels else None])
        model.save(tmp_path / "m.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
        yield from ((x, tuple(session.run(None, {"x0": x}))) for x in arrays)

    return results


def assert_orthogonal(x):
    assert_close(x.mT @ x, np.broadcast_to(np.eye(x.shape[-1]), (x.mT @ x).shape), 1e-13)


def test_solving_and_determinants(by_each_route):
    def function(a):
        lower = np.tril(a) + 4 * np.eye(a.shape[-1], like=a)
        solved = [L.solve(a, a[0, :, :2] + 1), L.inv(a), L.cholesky(a @ a.mT + lower @ lower.mT)]
        return (*solved, L.det(a), *L.slogdet(a))

    stacks = [np.stack([*REGULAR.values()]), random(2, 9, 9), random(2, 1, 1)]
    for a, results in by_each_route(function, stacks):
        assert_close(results, function(a), 1e-11)


def test_a_matrix_without_a_result_gives_nan_and_leaves_its_neighbours_alone(by_each_route):
    a = np.stack([2 * np.eye(3), SINGULAR["a zero column"], 4 * np.eye(3)])
    for _, results in by_each_route(lambda a: (L.inv(a), L.cholesky(a)), [a]):
        for y, expected in zip(results, ([0.5, 0.25], [2**0.5, 2]), strict=True):
            assert np.isnan(y[1]).all()
            assert_close(y[::2], np.multiply.outer(expected, np.eye(3)), 1e-15)


@pytest.mark.parametrize("mode", ["reduced", "complete"])
def test_qr_has_lapacks_signs(by_each_route, mode):
    stacks = [random(2, 5, 3), random(2, 3, 5) * 1e170, np.stack([*REGULAR.values()])]
    for a, (q, r) in by_each_route(lambda a: L.qr(a, mode), stacks):
        scale = abs(a).max()
        assert_close((q, r / scale), (L.qr(a, mode).Q, L.qr(a, mode).R / scale), 1e-13)


def test_eigenvectors_are_orthogonal_and_give_the_matrix_back(by_each_route):
    stacks = [hard_matrices(24), hard_matrices(5) * 1e170, hard_matrices(1), hard_matrices(2)]
    for a, (values, vectors) in by_each_route(lambda a: L.eigh(np.tril(a)), stacks):
        a, values = a / abs(a).max(), values / abs(a).max()
        assert_close((values, (vectors * values[:, None]) @ vectors.mT), (L.eigvalsh(a), a), 1e-13)
        assert_orthogonal(vectors)


@pytest.mark.parametrize("full", [False, True])
def test_singular_vectors_are_orthogonal_and_give_the_matrix_back(by_each_route, full):
    tall = random(9, 6) @ hard_matrices(6)
    stacks = [tall, tall.mT * 1e170, hard_matrices(24) * 1e-170, hard_matrices(1)]
    for a, (u, s, vh) in by_each_route(lambda a: L.svd(a, full), stacks):
        assert [x.shape for x in (u, s, vh)] == [x.shape for x in L.svd(a, full)]
        a, s, rank = a / abs(a).max(), s / abs(a).max(), s.shape[-1]
        assert_close((s, (u[..., :rank] * s[:, None]) @ vh[:, :rank]), (L.svdvals(a), a), 1e-13)
        assert_orthogonal(u)
        assert_orthogonal(vh.mT)


def test_cofactors_of_singular_matrices(by_each_route):
    def by_minors(a):
        minors = [[np.delete(np.delete(a, i, -2), j, -1) for j in range(3)] for i in range(3)]
        return np.moveaxis(L.det(np.array(minors)), -1, 0) * (-1) ** np.indices((3, 3)).sum(0)

    a = np.stack([*SINGULAR.values(), *REGULAR.values()])
    for _, (slope, _) in by_each_route(lambda a: (*sr.gradients(L.det(a), [a]), -a), [a]):
        assert_close(slope, by_minors(a), 1e-13)


def test_cofactors_of_graded_and_of_long_nilpotent_matrices(by_each_route):
    a = np.stack([np.diag([1e15] + [1.0] * 23), np.eye(24, k=1), np.diag([1e20, 0] + [1.0] * 22)])
    expected = np.stack([1e15 * L.inv(a[0]), -np.eye(24, k=-23), np.diag(1e20 * np.eye(24)[1])])
    for _, (slope, _) in by_each_route(lambda a: (*sr.gradients(L.det(a), [a]), -a), [a]):
        np.testing.assert_allclose(slope, expected, 1e-12, 1e-12)


@pytest.mark.parametrize("lower", [False, True])
def test_a_triangular_system_of_several_blocks(lower):
    a, b = random(2, 150, 150) / 20 + np.eye(150), random(150, 3)
    unread = np.where(np.tri(150, dtype=bool) if lower else np.tri(150, dtype=bool).T, a, np.nan)
    expected = np.stack([scipy.linalg.solve_triangular(each, b, lower=lower) for each in a])
    assert_close(F.solve_triangular(unread, b, lower), expected, 1e-12)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_has_no_spectrum_and_no_rank(value):
    a = np.array([[1, 2, 3], [value, 4, 5], [3, 5, 7]])
    results = run(model_of(lambda a: (*L.svd(a), *L.eigh(a), L.pinv(a)), a), a)
    assert all(np.isnan(y).all() for y in results)
    with pytest.raises(sr.InputError, match="NaN or an infinity"):
        run(model_of(L.matrix_rank, a), a)


def test_float16_is_factored_in_float64_and_rounded_once():
    a = REGULAR["random"].astype(np.float16)
    got = run(model_of(lambda a: (L.inv(a), L.svdvals(a)), a), a)
    for y, expected in zip(got, (L.inv(a.astype(float)), L.svdvals(a.astype(float))), strict=True):
        np.testing.assert_array_equal(y, expected.astype(np.float16), strict=True)


def test_least_squares_leaves_a_small_residual_however_ill_the_condition():
    a = np.vander(np.linspace(0, 1, 40), 14)
    b = a @ np.ones(14)
    assert abs(a @ run(model_of(lambda a: L.lstsq(a, b)[0], a), a) - b).max() < 1e-13


# Gradients.


def assert_derivatives(function, a, orders=2, tolerance=1e-6):
    """The first against NumPy's differences, and each further one against those of the last."""
    x = sr.Graph().input("x", a.shape, "float64")
    weights = random(*np.shape(function(a)))
    objective, value = (function(x) * weights).sum(), lambda a: (function(a) * weights).sum()
    for order in range(orders):
        (slope,) = sr.gradients(objective, [x])
        steps = 1e-5 * np.eye(a.size).reshape(-1, *a.shape)
        expected = [(value(a + step) - value(a - step)) / 2e-5 for step in steps]
        assert_close(interpret([slope], {x: a})[0].ravel(), expected, tolerance)
        objective = (slope * random(*a.shape, seed=order + 1)).sum()
        value = lambda a, y=objective: interpret([y], {x: a})[0]  # noqa: E731


def polar(a):
    u, _, vh = L.svd(a, full_matrices=False)
    return u @ vh


SMOOTH_AT_TIES = {
    "solve": lambda a: L.solve(a, a.T + 1),
    "slogdet": lambda a: L.slogdet(a).logabsdet,
    "cholesky": lambda a: L.cholesky(a + 4 * np.eye(3)),
    "pinv": L.pinv,
    "wide pinv": lambda a: L.pinv(a[:2]),
    "lstsq": lambda a: L.lstsq(a[:, :2], a[:, 2] + 1)[0],
    "polyfit": lambda a: np.polyfit(a[0] + np.float64([-2, 0, 2]), a[1], 1, w=a[2] + 3),
    "qr": lambda a: np.multiply.outer(*map(np.square, L.qr(a))),
}
ONCE_AT_TIES = {
    "nuclear norm": lambda a: L.norm(a, "nuc"),
    "sum of squared eigenvalues": lambda a: (L.eigvalsh(a, "u") ** 2).sum(),
    "polar factor": polar,
    "polar factor of a tall matrix": lambda a: polar(a[:, :2]),
    "projector on a null space": lambda a: (vh := L.svd(a[:1]).Vh[1:]).T @ vh,
    "the same by qr": lambda a: (q := L.qr(a[:, :1], "complete").Q[:, 1:]) @ q.T,
}


@pytest.mark.parametrize("name", SMOOTH_AT_TIES | ONCE_AT_TIES)
def test_derivatives_at_structured_matrices(name):
    twice_at = "identity" if name in SMOOTH_AT_TIES else "random"
    for kind, a in REGULAR.items():
        assert_derivatives((SMOOTH_AT_TIES | ONCE_AT_TIES)[name], a, 1 + (kind == twice_at))


@pytest.mark.parametrize("name", [*SINGULAR, "identity", "random"])
def test_a_determinant_has_every_derivative_everywhere(name):
    assert_derivatives(L.det, (SINGULAR | REGULAR)[name], orders=3)


@pytest.mark.parametrize("shape", [(4, 2), (3, 3), (2, 4)])
@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.concatenate([x.ravel() for x in L.qr(a, "complete")]),
        lambda a: L.qr(a, "r"),
        lambda a: np.concatenate([x.ravel() ** 2 for x in L.svd(a, full_matrices=False)]),
        lambda a: np.concatenate([x.ravel() ** 2 for x in L.eigh(a.T @ a + np.diag(a[0]))]),
        lambda a: L.pinv(a, rcond=0.9),
    ],
    ids=["qr", "r", "svd", "eigh", "a truncated pinv"],
)
def test_derivatives_of_factors_whether_or_not_the_shape_is_known(function, shape):
    assert_derivatives(function, a := random(*shape, seed=3), tolerance=1e-5)
    fixed, open_ = (sr.Graph().input("x", dims, "float64") for dims in (shape, (None, None)))
    slopes = [interpret(sr.gradients(function(x) ** 2, [x]), {x: a})[0] for x in (fixed, open_)]
    assert_close(*slopes, 1e-12)


@pytest.mark.parametrize("mode", ["reduced", "complete"])
@pytest.mark.parametrize(
    "a", [[[1, 2], [2, 4]], [[3, 0], [4, 0]], [[1, 2, 3], [4, 5, 6], [7, 8, 9]], [[1, 2, 3]] * 2]
)
def test_qr_is_smooth_where_only_the_last_pivot_vanishes(a, mode):
    assert_derivatives(lambda a: np.concatenate(L.qr(a, mode), axis=1), np.array(a, float))


def test_qr_has_no_gradient_where_its_leading_columns_are_dependent():
    x = sr.Graph().input("x", (3, 3), "float64")
    (slope,) = sr.gradients(L.qr(x, "r"), [x])
    assert np.isnan(slope.eval({"x": np.outer([0.1, 0.2, 0.7], [3, -1, 4])})).any()


@pytest.mark.parametrize("shape", [(200_000, 2), (2, 200_000)])
def test_the_gradient_of_a_long_pseudoinverse_makes_no_square_of_the_long_side(shape):
    a, direction, weights = random(*shape), random(*shape, seed=1), random(*shape, seed=2).T
    x = sr.Graph().input("x", (None, None), "float64")
    (slope,) = sr.gradients(L.pinv(x) * weights, [x])
    change = (L.pinv(a + 1e-5 * direction) - L.pinv(a - 1e-5 * direction)) / 2e-5
    assert (slope.eval({"x": a}) * direction).sum() == pytest.approx((change * weights).sum())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("a", [np.eye(3), ROTATION], ids=["identity", "rotation"])
def test_a_gradient_that_a_tie_hides_is_nan(a, dtype):
    x = sr.Graph().input("x", (3, 3), dtype)
    u, s, vh = L.svd(x)
    for y in (u[:, 0], (u * s) @ vh * random(3, 3), L.svd(x[:1]).Vh[1]):
        assert np.isnan(sr.gradients(y, [x])[0].eval({"x": a})).any()


def test_a_singular_matrix_that_a_mask_leaves_out_adds_nothing():
    x = sr.Graph().input("x", (2, 3, 3), "float64")
    (slope,) = sr.gradients(L.inv(x)[0] + L.cholesky(x)[0], [x])
    got = slope.eval({"x": [np.eye(3), np.zeros((3, 3))]})
    assert np.isfinite(got).all() and not got[1].any()


# How they run.


def kalman(zs):
    def step(state, z):
        mean, cov = state
        gain = L.solve(cov + np.eye(2), cov).T
        spread = L.pinv(cov) + L.cholesky(cov) * L.det(cov) + L.qr(cov).R + L.eigvalsh(cov)
        return (mean + gain @ (z - mean), cov - gain @ cov + np.eye(2)), spread

    return F.scan(step, (np.zeros(2), np.eye(2)), zs)[1]


def test_small_matrices_in_a_loop_or_a_stack_need_no_lapack(monkeypatch):
    zs, stack = random(7, 2), random(5000, 3, 3)
    monkeypatch.setattr("serrano_py.operators.linalg.base.on_each_matrix", None)
    assert_close(run(model_of(kalman, zs), zs), kalman(zs), 1e-12)
    assert_close(run(model_of(L.det, stack), stack), L.det(stack), 1e-12)


def test_a_large_matrix_is_one_step_for_lapack():
    a = random(200, 200)
    assert kinds_of_steps(model_of(L.det, a), a) == ["Det"]


async def test_a_stack_is_cancelled_between_its_tiles(monkeypatch):
    tiles, eigvalsh = itertools.count(), L.eigvalsh

    def slow(a):
        if next(tiles) == 0:
            loop.call_soon_threadsafe(task.cancel)
        time.sleep(0.01)
        return eigvalsh(a)

    a, loop = np.broadcast_to(np.eye(64), (1000, 64, 64)), asyncio.get_running_loop()
    model = model_of(L.eigvalsh, a)
    monkeypatch.setattr(L, "eigvalsh", slow)
    with pytest.raises(asyncio.CancelledError):
        await (task := asyncio.ensure_future(model.run_async({"x0": a})))
    assert next(tiles) < 500


def test_blas_is_held_to_one_thread_for_a_middling_matrix_and_then_let_go():
    def threads():
        return {library["num_threads"] for library in lapack._blas().info()}

    before, seen = threads(), []
    lapack.on_each_matrix(lambda a: [seen.append(threads()) or a], [np.eye(99)], [(99, 99)])
    assert seen[0] <= {1} and threads() == before


def test_r_alone_is_the_r_that_comes_with_q():
    a = random(200, 100)
    alone, q, r = run(model_of(lambda a: (L.qr(a).R, *L.qr(a)), a), a)
    assert_close((alone, q, r), (L.qr(a).R, *L.qr(a)), 1e-11)
