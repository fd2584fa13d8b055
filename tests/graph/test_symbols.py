"""A symbol means what an array means."""

import itertools
import operator

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.graph.values import interpret
from tests.compiler.checking import assert_close, model_of, normal, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"]
BINARY = "add sub mul truediv floordiv mod pow lt le gt ge eq ne and_ or_ xor matmul"


def assert_like_numpy(function, *arrays):
    """Where NumPy gives a result, the symbols' NumPy forms give it too, in the same dtype."""
    try:
        expected = np.asarray(function(*arrays))
    except TypeError:
        return
    graph = sr.Graph()
    feeds = {graph.input(f"x{i}", x.shape, x.dtype): x for i, x in enumerate(arrays)}
    y = function(*feeds)
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype), [x.dtype for x in arrays]
    rtol = 4 * np.finfo(y.dtype).eps if y.dtype.kind == "f" else 0
    np.testing.assert_allclose(interpret([y], feeds)[0], expected, rtol=rtol, strict=True)


@pytest.mark.parametrize("name", BINARY.split())
def test_operators_promote_as_in_numpy(name):
    for left, right in itertools.product(DTYPES, repeat=2):
        if not left == right == "bool" or name not in ("floordiv", "mod", "pow"):
            a, b = np.array([[-7, 0, 5], [3, -1, 100]]).astype(left), np.array([2, 3, 1], right)
            assert_like_numpy(getattr(operator, name), a, b)


@pytest.mark.parametrize("name", BINARY.split()[:-1])
def test_a_python_number_takes_the_dtype_of_the_other_operand(name):
    function = getattr(operator, name)
    for dtype, number in itertools.product(DTYPES[1:], [3, 2.5]):
        x = np.array([1, 2, 5], dtype)
        assert_like_numpy(lambda x, n=number: function(x, n), x)
        assert_like_numpy(lambda x, n=number: function(n, x), x)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min"])
def test_reductions(name):
    axes = [None, 0, -1, (0, 2), ()]
    for dtype, axis, keepdims in itertools.product(DTYPES, axes, [False, True]):
        x = (np.arange(12).reshape(2, 3, 2) % 3 + (dtype != "bool")).astype(dtype)
        assert_like_numpy(operator.methodcaller(name, axis, keepdims=keepdims), x)


def test_arrays_on_the_left_and_reshaping():
    def function(x):
        return normal(3) - x, normal(4, 2) @ x, x.reshape(-1, 2).T, x.reshape((6,)), *x

    assert_close(run(model_of(function, (2, 3)), normal(2, 3)), function(normal(2, 3)))


def test_shapes_keep_their_names():
    x = sr.Graph().input("x", ("batch", None, 4))
    assert (x @ normal(4, 2)).shape == ("batch", None, 2)
    assert x.sum(1).T.shape == (4, "batch")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + normal(4), "Add"),
        (lambda x: x @ x, "inner sizes 3 and 2"),
        (lambda x: x.reshape(4), "Reshape"),
        (lambda x: x.sum(2), "axis"),
        (lambda x: x.transpose(0, 0), "Transpose"),
        (lambda x: x.astype("int8") + 300, "300"),
        (lambda x: x & x, "float32"),
        (lambda x: x + "1", "dtype"),
        (lambda x: x + sr.Graph().input("y", (3,)), "graph"),
        (lambda x: bool(x.sum() > 0), "F.cond"),
        (np.asarray, "eval"),
    ],
)
def test_a_mistake_raises_on_its_own_line(mistake, message):
    with pytest.raises(sr.InputError, match=message):
        mistake(sr.Graph().input("x", (2, 3)))


def test_what_is_constant():
    graph = sr.Graph()
    x, w, c = graph.input("x", ()), graph.parameter("w", 2.0), graph.constant(3.0)
    assert [y.is_const for y in (x + c, w + c, c * c)] == [False, False, True]
    assert (c * c).const_value == 9
    assert (x * w + c).eval({"x": 5}) == 13
