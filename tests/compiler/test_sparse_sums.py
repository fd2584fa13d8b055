"""The gradient of reading a part of an array costs that part, in a loop too."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.core.sizes import nominal
from serrano_py.graph.autodiff import gradient_sum
from tests.staging.plain import assert_same, normal


def check_gradient(loss, compiled, side):
    x, direction = normal(2, side, side)
    ahead, behind = (loss(x + step * direction) for step in (1e-6, -1e-6))
    slope = (compiled(x) * direction).sum()
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-7)


def reading(part):
    return lambda x: F.fori_loop(1, 9, lambda i, s: np.sin(s + (part(x, i) ** 2).mean()), 0.0)


def row(i, x):
    x[i] += np.sin(x[i - 1])
    return x


def element(i, x):
    x[i, 3] = x[i, 2] * x[i - 1, 3]
    return x


def writing(body):
    return lambda x: np.sin(F.fori_loop(1, 9, body, x.copy())).sum()


@pytest.mark.parametrize(
    "loss",
    [
        reading(lambda x, i: x[i]),
        reading(lambda x, i: x[i : i + 3]),
        reading(lambda x, i: x[1:, 2 * i : 2 * i + 4 : 2]),
        reading(lambda x, i: x[i : i + 2, i : i + 3]),
        writing(row),
        writing(element),
    ],
)
def test_an_iteration_costs_what_it_reads(loss, plans):
    compiled = sr.grad(loss)
    for side in 300, 320:  # fixed, and then open
        check_gradient(loss, compiled, side)
        (result,) = (plan := plans[-1]).results.values()
        repeated = [x for x in plan.launches if x.effort is not None and x.closes is None]
        assert max(nominal(x.effort) for x in repeated) < nominal(result.size) / 8
        written = (buffer for step in plan.steps for buffer in step.writes)
        assert max(nominal(x.nbytes) for x in written) == nominal(result.buffer.nbytes)
        assert not [miss for miss in plan.misses if miss.path == "native control flow"]


def test_an_unrolled_loop_fills_one_array(plans):
    def loss(x):
        return sum((np.sin(x[i]) * x[i : i + 3]).sum() + x[i, 2] for i in range(6))

    check_gradient(loss, sr.grad(loss), 300)
    written = (buffer for step in plans[-1].steps for buffer in step.writes)
    assert sum(x.nbytes >= 300 * 300 * 8 for x in written) == 1


def test_a_row_that_passes_through_a_carry_which_is_needed_whole():
    def step(i, carry):
        x, y, total = carry
        total = total + np.sin(x).mean()
        x[1:] = y[1:]
        return x, y + 1, total + np.sin(x[i]).sum()

    def loss(x):
        return F.fori_loop(1, 4, step, (x.copy(), 2 * x, 0.0))[2]

    check_gradient(loss, sr.grad(loss), 20)


def test_a_second_derivative_through_saved_rows():
    slope, direction = sr.grad(writing(row)), normal(20, 20, seed=2)

    def loss(x):
        return (slope(x) * direction).sum()

    check_gradient(loss, sr.grad(loss), 20)


def test_a_term_that_is_sparse_in_another_shape_than_a_reduction_has():
    def terms(x, index):
        term = np.zeros_like(x, shape=len(x))
        np.add.at(term, index, 3.0)
        return x.sum(1), term

    compiled = sr.jit(lambda *arguments: gradient_sum(*terms(*arguments)))
    for rows in 300, 320:  # fixed, and then open
        arguments = normal(rows, 4), np.array(2)
        assert_same(compiled(*arguments), np.add(*terms(*arguments)))


@pytest.mark.parametrize("stride", [1, 8])
def test_updates_of_one_index_are_not_rounded_away(stride):
    def counted(total, indices):
        counts = np.zeros_like(total)
        np.add.at(counts, indices[::stride], 1)
        return counts

    compiled = sr.jit(lambda total, indices: gradient_sum(total, counted(total, indices)))
    total = np.full(300, 2**24, "float32")
    for length in 160, 16000:  # fixed, and then open
        indices = np.zeros(length, int)
        np.testing.assert_array_equal(compiled(total, indices), total + counted(total, indices))


def test_a_gradient_does_not_round_away_the_reads_of_one_index():
    slope = sr.grad(lambda x, indices: x[indices].sum() + (x * 2**24).sum())
    assert slope(np.ones(300, "float32"), np.zeros(160, int))[0] == 2**24 + 160


def test_a_sum_that_the_user_wrote_has_the_zeros_of_numpy():
    def function(x, index):
        term = np.zeros_like(x)
        np.add.at(term, index, 3.0)
        return x + term

    arguments = -np.zeros(300), np.array(2)
    assert sr.jit(function)(*arguments).tobytes() == function(*arguments).tobytes()


def test_a_sum_that_the_user_wrote_is_not_merged_with_an_equal_one_in_a_gradient():
    def function(x, index):
        slope = sr.grad(lambda y: y[index] + (y * x).sum())(x)
        return slope, sr.grad(lambda y: (y * x).sum())(x) + sr.grad(lambda y: y[index])(x)

    assert not np.signbit(sr.jit(function)(-np.zeros(300), np.array(2))[1]).any()


def test_an_iteration_of_a_saved_gradient_costs_what_it_reads(plans, tmp_path):
    loss, path = writing(row), tmp_path / "slope.onnx"
    sr.grad(loss).model(normal(300, 300)).save(path)
    check_gradient(loss, lambda x: sr.load(path).run({"x": x})["output_0"], 300)
    repeated = [x for x in plans[-1].launches if x.effort is not None and x.closes is None]
    assert max(nominal(x.effort) for x in repeated) < 300 * 300 / 8
