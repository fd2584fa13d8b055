"""An open axis equals its name or None, and in all else does what an int in its place does."""

import copy
import json
import math
import pickle

import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.checking import model_of, run

#: Of a tensor and the length of its first axis. NumPy with an int gives the expected values.
NUMPY = [
    lambda x, n: x / n,
    lambda x, n: n - x,
    lambda x, n: n * x + x % n,
    lambda x, n: x * (1 / n),
    lambda x, n: x / n**0.5,
    lambda x, n: x * n**-1 + x * 2**-n,
    lambda x, n: x + 2**n - n**2,
    lambda x, n: x / (n - 1),
    lambda x, n: x + -n // 2 + abs(1 - n) + n * n + 7 % n + (n + n),
    lambda x, n: x + math.ceil(n / 2) + math.floor(n**0.5),
    lambda x, n: x * (n > 3),
    lambda x, n: np.where(n == 3, x, -x) + (n != 5) + (3 == n) + (n == np.int64(5)),  # noqa: SIM300
    lambda x, n: x + (n & 1) + (n >> 1) + (1 << n),
    lambda x, n: x < n,
    lambda x, n: x == n,
    lambda x, n: x / x.size,
    lambda x, n: x / np.sqrt(n),
    lambda x, n: x + np.float32([1, 2]) / n,
    lambda x, n: np.maximum(n, x),
    lambda x, n: np.where(x > 2, n, x),
    lambda x, n: x.reshape(n * 2, -1),
    lambda x, n: x.reshape(2, n),
    lambda x, n: x.reshape(-1)[:n],
    lambda x, n: x.reshape(-1)[n::-1],
    lambda x, n: x[n // 2 : n - 1],
    lambda x, n: x[n - 1],
    lambda x, n: x.reshape(-1)[n],
]
#: Our own functions, which compute at once on an array and an int.
OURS = [
    lambda x, n: F.min(x, n),
    lambda x, n: F.multiply(n - 1, x),
    lambda x, n: F.where(x > 2, x, n),
    lambda x, n: F.sqrt(n),
    lambda x, n: F.range(n),
    lambda x, n: F.range(n / 2),
    lambda x, n: F.zeros(x.shape) + F.ones((n, 1)),
    lambda x, n: F.eye(n),
    lambda x, n: F.tile(x, [1, n]),
    lambda x, n: F.top_k(x, n - 1, 0)[0],
    lambda x, n: F.one_hot(np.array([0, 1]), n),
    lambda x, n: F.pad(x, [n, 0, 0, 1]),
    lambda x, n: F.cond(n > 3, lambda: x + n, lambda: x),
    lambda x, n: F.cond(n, lambda: x, lambda: -x),
]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int8"])
@pytest.mark.parametrize("function", NUMPY + OURS)
def test_a_length_acts_as_an_int(function, dtype):
    model = model_of(lambda x: function(x, x.shape[0]), sr.TensorSpec(("n", 2), dtype))
    for n in (3, 5):
        x = np.arange(2 * n).reshape(n, 2).astype(dtype)
        got, expected = run(model, x), function(x, n)
        np.testing.assert_allclose(got, expected, 2e-3 if dtype == "float16" else 1e-6, strict=True)


#: The first axis by other ways than a name.
UNNAMED = {
    "fed": lambda x: x.shape[0],
    "derived": lambda x: np.diff(np.vstack([x, x[:1]]), axis=0).shape[0],
    "decided by data": lambda x: x[x[:, 0] >= 0].shape[0],
}


@pytest.mark.parametrize(
    ("function", "length"),
    [*((f, "fed") for f in NUMPY + OURS), *((f, n) for f in NUMPY[::4] for n in [*UNNAMED][1:])],
)
def test_an_axis_without_a_name_acts_as_an_int_too(function, length):
    model = model_of(lambda x: function(x, UNNAMED[length](x)), (None, 2))
    for n in (3, 5):
        x = np.arange(2 * n, dtype="float32").reshape(n, 2)
        np.testing.assert_allclose(run(model, x), function(x, n), 1e-6, strict=True)


def test_two_axes_are_compared_by_their_forms_or_else_in_the_run():
    graph = sr.Graph()
    x, y = graph.input("x", ("n",)), graph.input("y", ("m",))
    assert x.shape == (x + 1).shape and x[1:].shape == (2 * x[1:]).shape
    assert x.shape != np.append(x, 1).shape and x.shape != ("m",) and x.shape != (None,)
    same = x.shape[0] == y.shape[0]
    assert [same.eval({"x": [1, 2], "y": ys}) for ys in ([1, 2], [1])] == [True, False]


@pytest.mark.parametrize("axis", ["n", None])
@pytest.mark.parametrize(
    "function",
    [
        lambda shape: np.array_equal(shape, (4, 3)),
        lambda shape: np.array_equal([3, 4], shape[::-1]),
        lambda shape: np.allclose((1,) + shape[:1], (1, 4)),  # noqa: RUF005
        lambda shape: np.isin(4, shape),
        lambda shape: np.prod(shape) + np.max(shape) + np.cumsum(shape),
        lambda shape: np.equal(shape, 4),
        lambda shape: np.array([4, 3]) == shape,
        lambda shape: np.subtract(shape, shape[::-1]),
    ],
)
def test_numpy_takes_a_shape_for_its_lengths(function, axis):
    result = function(sr.Graph().input("x", (axis, 3)).shape)
    for n in (4, 5):
        assert result.eval({"x": np.ones((n, 3))}).tolist() == np.array(function((n, 3))).tolist()


@pytest.mark.parametrize("function", [np.cov, np.corrcoef])
def test_a_rank_that_would_depend_on_the_count_of_variables_is_an_error(function):
    x, samples = (
        sr.Graph().input("x", ("variables", 3), "float64"),
        np.array([[1, 2, 4], [3, 1, 0]]),
    )
    np.testing.assert_allclose(function(x).eval({"x": samples}), function(samples))
    with pytest.raises(sr.InputError, match=r"np\.atleast_2d"):
        function(x).eval({"x": samples[:1]})
    for rows in (samples, samples[:1]):
        got = np.atleast_2d(function(x)).eval({"x": rows})
        np.testing.assert_allclose(got, np.atleast_2d(function(rows)), strict=True)


def test_lengths_bring_no_float64():
    x = sr.Graph().input("x", (None, 2))
    assert (x / x.lengths[0]).dtype == (x * x.size**-0.5).dtype == np.float32
    assert (x / x.lengths[0].astype("int64")).dtype == np.float64


def test_a_length_that_its_partners_type_cannot_hold_is_an_error():
    model = model_of(lambda x: x.shape[0] - x, sr.TensorSpec(["n"], "uint8"))
    assert (run(model, np.full(255, 254, np.uint8)) == 1).all()
    with pytest.raises(sr.InputError, match="uint8 256"):
        run(model, np.zeros(256, np.uint8))


@pytest.mark.parametrize("length", [300, "n"])
def test_an_index_may_be_narrower_than_its_axis(length):
    x = np.arange(600.0).reshape(300, 2)
    model = model_of(lambda x: x[np.int8([-1, 5]), np.int8([1, 0])], (length, 2))
    assert run(model, x).tolist() == [599, 10]


def test_it_is_still_its_name():
    shape = sr.Graph().input("x", ("batch", 3, None)).shape
    name = shape[0]
    assert shape == ("batch", 3, None) and name != "time" and repr(shape) == "('batch', 3, None)"
    assert [isinstance(axis, str) for axis in shape] == [True, False, False]
    assert (str(name), f"{name:>6}", "%s" % name) == ("batch", " batch", "batch")  # noqa: UP031
    assert json.dumps(sr.TensorSpec(shape, "float32").shape) == '["batch", 3, null]'
    assert pickle.dumps(pickle.loads(pickle.dumps(shape))) == pickle.dumps(("batch", 3, None))
    assert type(copy.deepcopy(name)) is type(sr.TensorSpec(shape, "float32").shape[0]) is str


def test_in_a_list_it_is_an_object_that_acts_as_its_length():
    x, feeds = sr.Graph().input("x", ("n", None)), {"x": np.ones((4, 2))}
    assert np.prod(list(x.shape)).eval(feeds) == 8
    assert x.reshape(np.array([x.shape[1], x.shape[0]])).eval(feeds).shape == (2, 4)


def test_in_another_graph_it_names_that_graphs_axis():
    shape = sr.Graph().input("x", ("n", 2)).shape
    y = sr.Graph().input("y", shape)
    result = y.reshape(2, shape[0]) / shape[0]
    assert result.eval({"y": np.ones((4, 2))}).tolist() == [[0.25] * 4] * 2


def test_it_saves_and_has_a_gradient(tmp_path):
    model = model_of(lambda x: x.reshape(x.shape[0] * 2, -1) / x.shape[0] ** 0.5, ("n", 2))
    feeds = {"x0": np.ones((4, 2), np.float32)}
    assert model.grad(feeds, "y0", ["x0"])[1]["x0"].tolist() == [[0.5, 0.5]] * 4
    model.save(tmp_path / "m.onnx")
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feeds)
    assert theirs.tolist() == sr.load(tmp_path / "m.onnx").run(feeds)["y0"].tolist() == [[0.5]] * 8


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda x, n: range(n), "'n'.*F.range"),
        (lambda x, n: range(n - 1), "F.range"),
        (lambda x, n: n in {4, 5}, "'n'.*np.isin"),
        (lambda x, n: {4: "four"}.get(x[1:].shape[0]), "np.isin"),
        (lambda x, n: x.shape in {(4, 2)}, "np.isin"),
        (lambda x, n: np.array([n, 3], int), "np.stack"),
        (lambda x, n: np.array_equal(list(x.shape), [4, 2]), "F.cond"),
        (lambda x, n: int(n), "'n' is known only in a run"),
        (lambda x, n: math.sqrt(n), "'n' is known only in a run"),
        (lambda x, n: np.zeros(x.shape[:1]), "'n' is known only in a run"),
        (lambda x, n: [0] * n, "'n' is known only in a run"),
        (lambda x, n: 1 if n else 0, "F.cond"),
        (lambda x, n: 1 if n > 2 else 0, "F.cond"),
        (lambda x, n: x.reshape(n / 2, -1), "//"),
        (lambda x, n: F.scale(x, n), "can be an operand"),
        (lambda x, n: 1 if n == 2 else 0, "F.cond"),
        (lambda x, n: n in (1, 2), "F.cond"),
        (lambda x, n: x.shape == (2, 2), "F.cond"),
        (lambda x, n: np.array(x.shape), "F.shape"),
        (lambda x, n: np.asarray(x.shape[:1] + (2,)), "F.shape"),  # noqa: RUF005
        (lambda x, n: np.array([x.shape, (2, 2)]), "F.shape"),
        (lambda x, n: np.array([x.shape[1], 2], int), "1 of 'x' is known only in a run"),
        (lambda x, n: 1 if np.array_equal(x.shape, (4, 3)) else 0, "F.cond"),
        (lambda x, n: x.shape[1] or 1, "1 of 'x' is known only in a run"),
        (lambda x, n: np.ones(9)[: x.shape[1]], "1 of 'x' is known only in a run"),
    ],
)
def test_what_cannot_work_says_what_would(mistake, advice):
    x = sr.Graph().input("x", ("n", None))
    with pytest.raises(sr.InputError, match=advice):
        mistake(x, x.shape[0])


def test_an_open_shape_times_a_symbol_scales_its_lengths():
    x = sr.Graph().input("x", ("n", 3))
    assert (x.shape * x[0, :2]).eval({"x": [[5, 7, 0], [0, 0, 0]]}).tolist() == [10, 21]
    assert x.shape * 2 == ("n", 3, "n", 3)
