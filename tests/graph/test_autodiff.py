"""What the gradient engine does for every operator."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.checking import assert_close, model_of, normal, open_model_of, run


def gradient_at(function, *arrays):
    arrays = [np.asarray(x, float) for x in arrays]
    return run(open_model_of(lambda *xs: tuple(sr.gradients(function(*xs), xs)), *arrays), *arrays)


def test_any_order_of_derivative():
    def derivatives(x):
        found = [np.sin(2 * x)]
        for _ in range(4):
            found += sr.gradients(found[-1], [x])
        return tuple(found)

    x = normal(5, dtype="float64")
    expected = [2**n * np.sin(2 * x + n * np.pi / 2) for n in range(5)]
    assert_close(run(model_of(derivatives, x), x), expected, 1e-12)


def test_repeated_indices_add_up():
    assert gradient_at(lambda x: x[[1, 1, -2, 0]], [5, 6, 7]).tolist() == [1, 3, 0]


@pytest.mark.parametrize(
    ("x", "expected"), [([2, 3, 4], [12, 8, 6]), ([2, 0, 4], [0, 8, 0]), ([0, 3, 0], [0, 0, 0])]
)
def test_a_product_with_zeros(x, expected):
    assert gradient_at(lambda x: x.prod(), x).tolist() == expected


def test_broadcasting_that_only_a_run_shows_is_undone():
    model = model_of(lambda a, b: tuple(sr.gradients(a * b, [a, b])), [None], [None])
    assert_close(run(model, [1, 2], [3, 4]), ([3, 4], [1, 2]))
    assert_close(run(model, [2], [3, 4]), ([7], [2, 2]))
    assert_close(run(model, [1, 2], [3]), ([3, 3], [3]))
    assert_close(run(model, [], [3]), ([], [0]))


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [(F.softplus, 0.5, 0.25), (F.log_sigmoid, 0.5, -0.25), (F.sigmoid, 0.25, 0), (F.expm1, 1, 1)],
)
def test_a_stable_formula_has_no_kink_at_zero(function, first, second):
    assert gradient_at(function, 0) == pytest.approx(first)
    assert gradient_at(lambda x: sr.gradients(function(x), [x])[0], 0) == pytest.approx(second)


def test_ties_share_the_gradient():
    assert gradient_at(lambda x: x.max(), [1, 3, 3]).tolist() == [0, 0.5, 0.5]


def test_where_nothing_flows_the_gradient_is_zero():
    for function in (F.stop_gradient, F.floor, lambda x: x.astype(int) * 1.0, lambda x: x > 0):
        assert gradient_at(function, [1.5]).tolist() == [0]
    assert_close(gradient_at(lambda a, b: a * 2, [1], [1, 1]), ([2], [0, 0]))


def test_an_inner_value_and_what_it_came_from():
    def function(x):
        inner = x * 3
        return tuple(sr.gradients(inner * inner + x, [inner, x, inner]))

    assert_close(run(model_of(function, ()), 2), (12, 37, 12))


def test_a_gradient_has_the_dtype_of_its_value():
    x = np.float16([1, 2])
    grad = run(model_of(lambda x: sr.gradients(x * np.float64([3, 4]), [x])[0], x), x)
    np.testing.assert_array_equal(grad, np.float16([3, 4]), strict=True)


def test_a_deep_graph_needs_no_deep_stack():
    def function(x):
        for _ in range(1100):
            x = F.identity(x)
        return x

    assert gradient_at(function, [1, 2]).tolist() == [1, 1]


def test_integers_have_no_gradient():
    n = sr.Graph().input("n", (), "int32")
    with pytest.raises(sr.InputError, match=r"'n'.*int32"):
        sr.gradients(n * 2.0, [n])
