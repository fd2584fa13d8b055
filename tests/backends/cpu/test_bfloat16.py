"""Kernels on bfloat16, against ml_dtypes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from serrano_py import functions as F
from tests.backends.cpu.test_kernels import every_width  # noqa: F401
from tests.compiler.checking import model_of, normal, open_model_of, run
from tests.operators.oracles import forbid_numpy_forms

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ALL = np.arange(1 << 16, dtype=np.uint16).view(bfloat16)


@pytest.fixture(autouse=True)
def only_kernels(monkeypatch):
    forbid_numpy_forms(monkeypatch)


def computed(function, *arrays):
    return run(open_model_of(function, *arrays), *arrays)


def assert_same_bits(got, expected):
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), expected.view(f"u{got.itemsize}"))


def assert_same_numbers(got, expected):
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(got.astype(float), expected.astype(float))


@pytest.mark.usefixtures("every_width")
def test_every_value_is_widened_and_every_tie_is_rounded_to_even():
    assert_same_bits(computed(lambda x: x.astype("float32"), ALL), ALL.astype(np.float32))
    lower_halves = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = ALL.view(np.uint16).astype(np.uint32)[:, None] << 16 | lower_halves
    x = bits.view(np.float32).ravel()[:-1]  # with a tail
    assert_same_bits(computed(lambda x: x.astype(bfloat16), x), x.astype(bfloat16))


def test_other_types_are_rounded_as_by_ml_dtypes():
    exact = ALL[:0x7F80].astype(float)
    ties = (exact + np.append(exact[1:], 2.0**128)) / 2
    beside = [ties * (1 + step) for step in (2**-52, -(2**-52), 2**-22, -(2**-22))]
    doubles = np.concatenate([exact, ties, *beside, [5e-324, 1e300, np.inf, np.nan]])
    longs = np.int64([257, 259, 2**40 + 2**32 + 1, 2**40 + 2**32 + 2**20, 2**63 - 1])
    arrays = [
        *(np.append(x, -x) for x in (doubles, longs)),
        *(ALL.view(dtype) for dtype in ("float16", "int16", "uint8")),
        np.uint64([0, 2**64 - 1]),
        np.array([False, True]),
    ]
    results = computed(lambda *xs: tuple(x.astype(bfloat16) for x in xs), *arrays)
    for got, x in zip(results, arrays, strict=True):
        assert_same_numbers(got, x.astype(bfloat16))


def test_every_value_in_other_types():
    wide = ALL.astype(float)
    expected = [wide, wide.astype(np.float16), wide != 0]
    for dtype in ("int8", "uint16", "int32"):
        expected.append(np.nan_to_num(wide).clip(np.iinfo(dtype).min, np.iinfo(dtype).max))
        expected[-1] = expected[-1].astype(dtype)
    results = computed(lambda x: tuple(x.astype(y.dtype) for y in expected), ALL)
    for pair in zip(results, expected, strict=True):
        assert_same_numbers(*pair)


def test_what_only_moves_elements_keeps_their_bits():
    def moved(x, rows):
        return x[rows], x[:, rows], x.T[::-3], np.concatenate([x, x[:, ::2]], 1)

    x, rows = ALL.reshape(256, 256), np.array([255, 127, -129, 0, 3])
    for pair in zip(computed(moved, x, rows), moved(x, rows), strict=True):
        assert_same_bits(*pair)


def test_formulas():
    def formulas(a, b):
        chosen = np.where(a < b, a, bfloat16(1.5))
        return a + b, a * b, a / b, -a, abs(a), np.maximum(a, b), a == b, np.signbit(a), chosen

    other = np.random.default_rng(0).permutation(ALL)
    for pair in zip(computed(formulas, ALL, other), formulas(ALL, other), strict=True):
        assert_same_numbers(*pair)


def test_totals_ranks_and_updates():
    x = (normal(3, 700) * 2).round().astype(bfloat16)
    wide, places = x.astype(float), np.array([[2], [0], [1]])

    def lines(x, places):
        totals = x.sum(1), x.max(0), np.cumsum(x, 1), F.top_k(x, 5)[0]
        return *totals, F.scatter_nd(x, places, x, "add"), x.argmin(1)

    *floats, lowest = run(model_of(lines, x, places), x, places)
    top = -np.sort(-wide)[:, :5]
    expected = wide.sum(1), wide.max(0), wide.cumsum(1), top, wide + wide[[1, 2, 0]]
    for got, exact in zip(floats, expected, strict=True):
        assert_same_numbers(got, exact.astype(bfloat16))
    assert lowest.tolist() == wide.argmin(1).tolist()
