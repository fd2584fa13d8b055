"""Formulas, reductions and gathers equal NumPy's, whichever way their operands lie in memory."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.plan import strides
from tests.compiler.checking import assert_same, model_of, normal, run

#: Around each limit: of a short axis, of a vector, of a chunk of a column and of a chunk of a row.
LENGTHS = [0, 1, 2, 2, 3, 3, 4, 5, 6, 8, 9, 12, 16, 17, 33, 70, 70, 257, 600, 16400]
DTYPES = ["float32", "float32", "float64", "uint8", "int16", "int32", "int64"]
LARGEST = 120_000


class Case:
    """Operands that broadcast to a random shape. Each is a random view of an input."""

    def __init__(self, seed):
        self.rng, self.shape = np.random.default_rng(seed), [LARGEST + 1]
        while math.prod(max(n, 1) for n in self.shape) > LARGEST:
            self.shape = [self.pick(LENGTHS) for _ in range(self.pick([1, 2, 2, 2, 3, 3, 4]))]
        self.dtype, self.axis = self.pick(DTYPES), self.pick(range(len(self.shape)))
        self.axes = (self.axis, *(a for a in range(self.axis) if self.rng.random() < 0.3))
        some = [n if self.rng.random() < 0.6 else 1 for n in self.shape]
        self.arrays, self.views = zip(*map(self._view, [self.shape, some]), strict=True)
        length = self.shape[self.axis]
        count = self.pick([(), (3,), (40,), (2, 9)]) if length else (0,)
        self.index = self.rng.integers(-length, max(length, 1), count)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def _view(self, shape):
        is_plain, rank = self.rng.random() < 0.4, len(shape)
        order = np.arange(rank) if is_plain else self.rng.permutation(rank)
        steps = [1 if is_plain else self.pick([1, 1, 1, 1, 2, 3, -1]) for _ in shape]
        stored = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
        cuts, back = tuple(slice(None, None, step) for step in steps), np.argsort(order).tolist()
        array = self.rng.integers(0, 9, stored).astype(self.dtype)  # so that sums are exact
        return array, lambda x: x[cuts].transpose(back)


def standardised(c, x, y):
    centred = x * y - (x * y).mean(c.axes, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(c.axes, keepdims=True) + 1), centred


def softmax(c, x, y):
    weights = np.exp((x - x.max(c.axis, keepdims=True, initial=0)).astype("f4") / 300)
    return weights / weights.sum(c.axis, keepdims=True)


PROGRAMS = [
    lambda c, x, y: x * y + 1,
    lambda c, x, y: (x > y, x - y),
    lambda c, x, y: (x + y).transpose(np.roll(range(x.ndim), 1).tolist()),
    lambda c, x, y: x // (y + 1),
    lambda c, x, y: x.sum(c.axes),
    lambda c, x, y: (x * y).sum(c.axes),
    lambda c, x, y: ((x + y).max(c.axes, initial=0), x + y),
    lambda c, x, y: (x > y).any(c.axes),
    lambda c, x, y: np.where(x == y, 1, -1).prod(c.axes),
    lambda c, x, y: (x / 40.0 + 0.9).astype("f8").prod(c.axis),
    lambda c, x, y: x - (x + y).min(c.axes, keepdims=True, initial=9),
    lambda c, x, y: x / np.expand_dims(np.sqrt(1.0 + (x * y).sum(c.axis)), c.axis),
    lambda c, x, y: (x * y).sum(c.axes) / np.sqrt(1.0 + (x * x).sum(c.axes) * (x + y).mean(c.axes)),
    standardised,
    softmax,
    lambda c, x, y: np.take(x, c.index, c.axis),
    lambda c, x, y: (np.take(x, c.index, c.axis) * 2).sum(),
    lambda c, x, y: x.ravel()[(x * y).astype("i4") % max(math.prod(c.shape), 1)] + y,
    lambda c, x, y: np.concatenate([x + y, x, x * y], c.axis),
    lambda c, x, y: np.stack([x + y, x, x * y], -1),
    lambda c, x, y: np.roll(x + y, 5, c.axis),
    lambda c, x, y: np.roll(x, 1, c.axis) * y - np.roll(x, -2, c.axis) * np.roll(x, 1, 0) + x,
    lambda c, x, y: np.concatenate([np.roll(x, 1, -1) + y, x], c.axis),
    lambda c, x, y: np.repeat(x, 3, c.axis),
    lambda c, x, y: np.pad(x, (3, 1), "wrap" if math.prod(c.shape) else "constant"),
    lambda c, x, y: (x[..., None, :] @ (x + y)[..., None]) + 1,
]


def check(seed, feeds_views=False):
    """The views are taken in the graph, or else by NumPy, so that the feeds are strided."""
    case = Case(seed)
    program, is_open = case.pick(PROGRAMS), case.rng.random() < 0.3

    def viewed(arrays):
        return [view(x) for view, x in zip(case.views, arrays, strict=True)]

    def function(*arrays):
        return program(case, *(arrays if feeds_views else viewed(arrays)))

    feeds = viewed(case.arrays) if feeds_views else case.arrays
    opened = [[None if is_open and n > 16 else n for n in x.shape] for x in feeds]
    model = model_of(function, *(sr.TensorSpec(shape, case.dtype) for shape in opened))
    got, expected = run(model, *feeds), function(*feeds)
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    for ours, numpys in pairs:
        assert ours.shape == numpys.shape
        np.testing.assert_allclose(ours * 1.0, numpys * 1.0, rtol=2e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_any_layout_gives_numpys_result(seed):
    check(seed)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_so_does_any_layout_of_the_feeds(seed):
    with mock.patch.object(strides, "_FEWEST_BYTES", 1):
        check(seed, feeds_views=True)


@pytest.mark.parametrize("length", [3, 40, 20_000])
def test_a_rows_softmax_is_the_same_alone_and_among_others(length):
    x = normal(12, length)
    together = F.softmax(x)
    for row in range(len(x)):
        assert_same(F.softmax(x[row : row + 1])[0], together[row])
