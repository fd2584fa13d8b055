"""The plain function on NumPy arrays is what a traced one is held to."""

import copy

import numpy as np

import serrano_py as sr


def assert_same(got, want, tolerance=1e-10):
    """The same nesting and types, and values that differ only by rounding."""
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert list(got) == list(want)
        assert_same([*got.values()], [*want.values()], tolerance)
    elif isinstance(want, tuple | list):
        for a, b in zip(got, want, strict=True):
            assert_same(a, b, tolerance)
    elif np.asarray(want).dtype.kind in "fc":
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        tolerance = max(tolerance, 200 * np.finfo(want.dtype).eps)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def assert_like_plain(function, *calls, tolerance=1e-10):
    """For each tuple of arguments, the same result and the same arguments afterwards."""
    compiled = sr.jit(function)
    for arguments in calls:
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        assert_same(compiled(*ours), function(*theirs), tolerance)
        assert_same(ours, theirs, tolerance)


def normal(*shape, dtype="float64", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def counting(function):
    """A traced `function`, and a list that gets an item whenever its Python code runs."""
    calls = []

    def counted(*arguments, **keywords):
        calls.append(None)
        return function(*arguments, **keywords)

    return sr.jit(counted), calls
