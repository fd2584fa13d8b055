"""Winograd's method is held to the direct sum, in NumPy."""

import functools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.compiler.winograd import suits_winograd
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.windows import Window
from tests.compiler.checking import assert_same, model_of, normal, run

PADS = ((1, 2), (0, 1))


def direct(x, w):
    """Of float64, whose zeros of padding make NaN of an infinite weight as any other zeros do."""
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), *PADS))
    with np.errstate(invalid="ignore"):
        return np.einsum("ncyxij,fcij->nfyx", sliding_window_view(padded, (3, 3), (2, 3)), w)


@functools.cache
def convolution(channels, filters, dtype="float32", workers=2):
    x = sr.TensorSpec((None, channels, None, None), dtype)
    w = sr.TensorSpec((filters, channels, 3, 3), dtype)
    return model_of(
        functools.partial(F.conv2d, padding=PADS), x, w, scheduler=sr.Scheduler(workers)
    )


def is_chosen(x, w):
    dims = (len(x), x.shape[2] + 1, x.shape[3] - 1, len(w))
    return suits_winograd(CorrelateOperator(Window.of((3, 3))), x.shape[1], dims)


@pytest.mark.parametrize(
    ("shape", "filters", "dtype", "expected"),
    [
        ((2, 19, 12, 14), 21, "float32", 1),
        ((1, 19, 5, 140), 21, "float32", 1),
        ((0, 19, 12, 14), 21, "float32", 1),
        ((3, 19, 4, 5), 21, "float32", 0),
        ((1, 19, 0, 99), 21, "float32", 0),
        ((1, 133, 9, 11), 149, "float32", 1),
        ((1, 19, 12, 14), 21, "float64", 1),
    ],
)
def test_its_error_is_no_more_than_a_direct_sum_may_have(shape, filters, dtype, expected):
    x, w = normal(*shape, dtype=dtype), normal(filters, shape[1], 3, 3, dtype=dtype)
    assert is_chosen(x, w) == expected
    error = abs(run(convolution(shape[1], filters, dtype), x, w) - direct(x, w))
    assert (error <= 8 * np.finfo(dtype).eps * direct(abs(x), abs(w))).all()


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 1e30])
@pytest.mark.parametrize("among", ["pixels", "filters"])
def test_special_values_give_what_the_direct_sum_does(special, among):
    x, w = normal(2, 19, 12, 14), normal(21, 19, 3, 3)
    spoilt = x[0] if among == "pixels" else w
    spoilt.flat[np.random.default_rng(0).choice(spoilt.size, 7)] = special
    got, expected = run(convolution(19, 21), x, w), direct(x, w)
    assert 0.05 < np.mean(abs(expected) < 1e20) < 0.95
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_an_overflow_is_not_cancelled_out():
    """Winograd's components of these are differences of equal numbers, or sums of opposite ones."""
    x, w = np.full((1, 19, 12, 14), 1e30, np.float32), np.zeros((21, 19, 3, 3), np.float32)
    w[:, 0, 1] = [1e15, 0, -1e15]
    assert not np.isfinite(run(convolution(19, 21), x, w)[..., 1:-2, :]).any()


def test_a_result_owes_nothing_to_other_images_filters_or_threads():
    x, w = normal(3, 19, 12, 14), normal(21, 19, 3, 3)
    alone = run(convolution(19, 21, workers=1), x[1:2], w)
    x[[0, 2], :, ::3, ::3], w[4, 0, 0, 0] = np.nan, np.inf
    among = run(convolution(19, 21, workers=3), x, w)[1:2]
    assert_same(np.delete(among, 4, 1), np.delete(alone, 4, 1))
