"""The scalar language: its NumPy form, its derivatives, its simplification and its sizes."""

import itertools

import numpy as np
import pytest

from serrano_py.core.assumptions import Assumptions
from serrano_py.core.dtypes import FLOAT64, INT64
from serrano_py.core.sizes import substitute, variable
from serrano_py.scalar import numpy_form, primitives, size_form
from serrano_py.scalar.derivatives import adjoints
from serrano_py.scalar.expression import argument, constant, where
from serrano_py.scalar.simplification import simplified
from tests.compiler.checking import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X = argument(0, FLOAT64)
FUNCTIONS = "sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"


def evaluated(root, x):
    return numpy_form.evaluate([root], [x], x.shape)[0]


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_a_derivative_equals_the_complex_step(name):
    x = np.array([0.1, 0.5, 0.9]) + (name == "acosh")
    slope = adjoints(getattr(primitives, name)(X * X), constant(1, FLOAT64))[X]
    expected = getattr(np, name)((x + 1e-30j) ** 2).imag / 1e-30
    np.testing.assert_allclose(evaluated(slope, x), expected, rtol=1e-12)


def test_the_branch_not_taken_brings_no_nan_into_a_derivative():
    slope = adjoints(where(X > 0, primitives.sqrt(X), X), constant(1, FLOAT64))[X]
    assert evaluated(slope, np.array([-1.0, 0.0, 4.0])).tolist() == [1, 1, 0.25]


def test_equal_expressions_are_one_object_but_zeros_differ():
    assert X * 2 + 1 is X * 2 + 1
    assert X * 0.0 is not X * -0.0


@pytest.mark.parametrize("number", [0.0, -0.0, 1.0, -1.0, 2.0, 3.0, 0.5, np.inf, np.nan])
def test_simplifying_changes_no_result(number):
    x = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 5e-324, -1.5, 1e308])
    for formula in (lambda x: x * number, lambda x: x / number, lambda x: number - x + number):
        assert_same(evaluated(*simplified([formula(X)]), x), formula(x))


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: (n - 5) // 3,
        lambda n: (2 - n) % 4,
        lambda n: abs(n - 4) * n,
        lambda n: 9 // (n + 1),
    ],
)
def test_arithmetic_on_sizes_equals_that_on_integers(formula):
    size = variable()
    for n, root in itertools.product(range(9), [formula(argument(0, INT64))]):
        with Assumptions({size.atom: n}, real=True).active():
            (result,) = size_form.evaluate([root], [np.array([size], object)])
        assert substitute(result[0], {size.atom: n}) == formula(n)
