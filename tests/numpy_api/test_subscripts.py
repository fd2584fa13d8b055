"""Indexing a symbol is indexing an array."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import serrano_py as sr
from tests.compiler.checking import assert_same, model_of, open_model_of, run

X = np.arange(60, dtype="float32").reshape(3, 4, 5)
bounds = st.none() | st.integers(-7, 7) | st.sampled_from([-(2**70), 2**70])
items = st.one_of(
    st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1, -3, 2**62])),
    st.integers(-4, 3),
    st.sampled_from([None, ..., slice(None)]),
    hnp.arrays(int, st.sampled_from([(), (2,), (3, 1), (0,)]), elements=st.integers(-3, 2)),
    hnp.arrays(bool, st.sampled_from([(3,), (4,), (5,), (3, 4), (4, 5)])),
)


@settings(max_examples=200)
@given(st.lists(items, max_size=4).map(tuple), st.sampled_from([model_of, open_model_of]))
def test_any_index(index, build):
    try:
        expected = np.asarray(X[index])
    except IndexError:
        with pytest.raises(sr.InputError):
            run(build(lambda x: x[index], X), X)
    else:
        assert_same(run(build(lambda x: x[index], X), X), expected)


def test_indices_bounds_and_masks_that_are_fed():
    def function(x, i, n, mask):
        return x[:, i], x[i, :, i], x[n:, :n], x[n::-1, :n:-2], x[n], x[mask], x[mask, 1:]

    arrays = [X, np.array([2, -1]), np.array(-2), X[..., 0] % 2 == 0]
    for pair in zip(run(open_model_of(function, *arrays), *arrays), function(*arrays), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("length", [2, 4])
def test_a_mask_of_the_wrong_length_is_found_when_it_is_fed(length):
    mask = np.arange(length) == 0
    with pytest.raises(sr.InputError, match="mask"):
        run(open_model_of(lambda x, mask: x[mask], X, mask), X, mask)


def test_a_column_beyond_its_row_does_not_reach_the_next():
    with pytest.raises(sr.InputError, match=r"index 4 .* length 4"):
        run(model_of(lambda x: x[[0], [4]], X), X)


@pytest.mark.parametrize(
    "index",
    [1.5, "a", [0.5], True, 2**70, slice(0, 1, 0), slice(0.5), slice(0, 1, "a"), (0, 0, 0, 0)],
    ids=repr,
)
def test_what_is_no_index(index):
    with pytest.raises(sr.InputError):
        sr.Graph().input("x", ("n", 4, 5))[index]
