"""Arguments that NumPy refuses, and forms and sizes that the cases do not reach."""

import numpy as np
import pytest

import serrano_py as sr
from tests.compiler.checking import assert_close, assert_same, model_of, normal, open_model_of, run
from tests.numpy_api.cases import results

X = np.array([[1.0, 5, 2, 4], [3, 0, 7, 6], [9, 8, 2, 1]])

#: Each of these would give a plausible result if nothing checked it.
REFUSED = """
np.asarray([300], "u1", like=x); np.full_like(x, -1, "u1"); np.eye(2 - x.shape[0], like=x)
np.eye(2, k=0.5, like=x); np.linspace(v, 1, 2.5); np.linspace(v, 1, -1); np.vander(v, -1)
np.choose(v / 9, [1, 2]); np.unravel_index(v, (5, 5)); np.delete(v, None); x[: v[0]]
np.concatenate([v, w], dtype=int); np.insert(v, 0.5, 1); np.insert(v.astype("u1"), 0, 300)
np.insert(v, 5, 1); np.insert(v, [-5, -1], 1); np.delete(v, 4); np.delete(v, [-5])
x[np.eye(4, 3, dtype=bool)]
np.split(w, 1.5); np.pad(v, (1, 2 - x.shape[0]), "edge"); np.pad(x[:0, :0], 1, "wrap")
np.pad(v, 1, "edge", constant_values=1); np.pad(v.astype(int), 1, constant_values=np.nan)
np.broadcast_to(x[:0], (0, 1)); np.rot90(x, 1, (0,)); np.roll(x, (1, 2, 3), (0, 1))
np.gradient(w, v[:2]); np.gradient(x[:1]); np.interp(x, v[:0], v[:0]); np.interp(x, v, w)
np.lib.stride_tricks.sliding_window_view(v, 4); np.convolve(v[:0], w); np.diff(v, 1.5)
np.partition(v, 3); np.argpartition(v, 1.0); np.sort(v, kind="stable", stable=True)
np.lexsort((v, w)); np.searchsorted(v, 1, sorter=[0, 1]); np.digitize(v, w)
np.tensordot(x[:, :2], x[:2, :3]); np.vecdot(x[:0], x[:0, :1]); np.linalg.outer(x, v)
np.einsum("...j->j", x); np.einsum("i,i", v, v, dtype="f4"); np.einsum(v, [52], v, [52])
np.linalg.multi_dot([x]); np.linalg.multi_dot([x, w, v])
"""


@pytest.mark.parametrize("text", REFUSED.strip().replace("\n", "; ").split("; "))
@pytest.mark.parametrize("shape", [(3, 4), ("rows", "columns")], ids=["fixed", "open"])
def test_what_numpy_refuses_is_refused(text, shape):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)):
        results(text, X)
    spec = sr.TensorSpec(shape, X.dtype)
    with pytest.raises(sr.InputError):
        run(model_of(lambda x: tuple(results(text, x)), spec), X)


def through_a_model(function, *arrays):
    return run(open_model_of(function, *arrays), *arrays)


# Not every NumPy that is supported has the next two forms.


@pytest.mark.parametrize(
    ("by_axis", "widths"),
    [({0: (3, 0)}, [(3, 0), (0, 0)]), ({-1: 2, 0: (0, 1)}, [(0, 1), (2, 2)]), ({}, 0)],
)
def test_pad_by_a_dict(by_axis, widths):
    assert_same(through_a_model(lambda x: np.pad(x, by_axis), X), np.pad(X, widths))


def test_insert_by_a_mask():
    got = through_a_model(lambda v: np.insert(v, v != 5, [7, 8, 9]), X[0])
    assert got.tolist() == [7, 1, 5, 8, 2, 9, 4]


def test_squeeze_never_keeps_an_axis_that_numpy_drops():
    model = model_of(np.squeeze, ("n", 1, 4))
    assert run(model, normal(3, 1, 4)).shape == (3, 4)
    with pytest.raises(sr.InputError, match="cannot drop the open axis 0"):
        run(model, normal(1, 1, 4))


@pytest.mark.parametrize("function", [np.convolve, np.correlate])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_a_nan_in_either_vector_spreads_as_in_numpy(function, mode):
    model = model_of(lambda a, v: function(a, v, mode), ("m",), ("n",))
    for sizes in [(1, 1), (5, 2), (2, 5), (4, 4), (3, 6), (6, 3)]:
        for place in range(sum(sizes)):
            both = normal(sum(sizes))
            both[place] = np.nan
            a, v = np.split(both, sizes[:1])
            assert_close(run(model, a, v), function(a, v, mode))


def test_narrow_integers_index_a_long_axis():
    def function(x, i):
        return np.take(x, i, mode="wrap"), np.insert(x, i, 0), np.repeat(x, i[1]), np.roll(x, i[0])

    x, i = np.arange(300), np.int8([-128, 127])
    for got, expected in zip(
        through_a_model(function, x, i), function(x, i.astype(int)), strict=True
    ):
        assert_same(got, expected)


def test_a_length_is_an_int64_where_numpy_takes_an_array():
    x = sr.Graph().input("x", ("n",), "float32")
    assert np.append(x, x.shape[0]).dtype == np.append(np.float32([1]), 1).dtype


def test_the_namespace_spaces_an_open_number_of_points():
    got = through_a_model(lambda v: v.__array_namespace__().linspace(0, 1, v.shape[0]), X[0])
    assert_same(got, np.linspace(0, 1, 4))
