"""`F.random_integers`, on arrays, in graphs and in saved files."""

import numpy as np
import onnxruntime
import pytest
from scipy import stats

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from serrano_py.compiler.lowering import Lowering
from tests.compiler.checking import model_of, run

N = 3000
INT = sr.TensorSpec((), "int64")
RANGES = [
    (-3, 4, "int64"),
    (-128, 128, "int8"),
    (0, 3 * 2**30, "uint32"),  # a remainder of 32 bits would favour the first third
    (0, 3 * 2**62, "uint64"),  # and one of 64 bits here
    (2**63 - 5, 2**63, "int64"),
    (-(2**63), 2**63, "int64"),
    (0, 2**64, "uint64"),
]


def assert_uniform(drawn, low, high, dtype):
    assert drawn.dtype == dtype
    offsets, count = drawn.astype(object) - low, high - low
    assert 0 <= offsets.min() <= offsets.max() < count
    bins = count if count < 1000 else 48
    for index in (offsets * bins // count, offsets % bins):  # the high digits, and the low ones
        assert stats.chisquare(np.bincount(index.astype(int), minlength=bins)).pvalue > 1e-7


@pytest.mark.parametrize(("low", "high", "dtype"), RANGES)
def test_every_integer_is_as_likely_here_and_in_another_runtime(low, high, dtype, tmp_path):
    assert_uniform(F.random_integers((N,), low, high, dtype, 0), low, high, dtype)
    model = model_of(lambda x: F.random_integers(x.shape, low, high, dtype), ("n",))
    model.save(path := tmp_path / "model.onnx")
    (theirs,) = onnxruntime.InferenceSession(path).run(None, {"x0": np.zeros(N, "f4")})
    assert_uniform(theirs, low, high, dtype)


@pytest.mark.parametrize(("low", "high", "dtype"), RANGES)
def test_the_long_multiplication_is_exact(low, high, dtype):
    words = np.random.default_rng(0).integers(0, 2**32, (4, 50), np.uint64)
    words[:, :2] = 0, 2**32 - 1
    op = O.RandomIntegersOperator((50,), low, high, dtype)
    actual = run(model_of(lambda x: op.from_words([*x]), words), words)
    fraction = sum(row.astype(object) << (32 * index) for index, row in enumerate(words))
    assert actual.tolist() == [*(low + (fraction * (high - low) >> 128))]


def test_bounds_may_be_symbols(monkeypatch, tmp_path):
    def drawn(seed, low, x):
        traced = F.random_integers((N,), low, x.shape[0], "int16", seed)
        return traced, F.random_integers((N,), -2, 5, "int16", seed)

    monkeypatch.setattr(Lowering, "_call_forward", lambda _, op, *__: pytest.fail(f"{op}: Python"))
    model = model_of(drawn, INT, INT, ("n",))
    model.save(path := tmp_path / "model.onnx")
    for each in (model, sr.load(path)):
        np.testing.assert_array_equal(*run(each, 1, -2, np.zeros(5)), strict=True)
        with pytest.raises(sr.InputError, match="low must be below high"):
            run(each, 1, 5, np.zeros(5))
        with pytest.raises(sr.InputError, match="from -32768 to 32768 for int16"):
            run(each, 1, -40000, np.zeros(5))
    feeds = {"x0": np.array(1), "x1": np.array(-2), "x2": np.zeros(5, "f4")}
    assert_uniform(onnxruntime.InferenceSession(path).run(None, feeds)[0], -2, 5, "int16")


def test_bounds_broadcast_and_may_have_any_integer_type():
    low, high = np.array([0, 100], "int8"), np.array([2**64 - 1, 103], "uint64")
    model = model_of(lambda *bounds: F.random_integers((N, 2), *bounds, "uint64"), low, high)
    for drawn in (run(model, low, high), F.random_integers((N, 2), low, high, "uint64", 0)):
        assert_uniform(drawn[:, 0], 0, 2**64 - 1, "uint64")
        assert_uniform(drawn[:, 1], 100, 103, "uint64")
    up_to_the_end = model_of(lambda low: F.random_integers((N,), low, 2**63), INT)
    assert_uniform(run(up_to_the_end, -1), -1, 2**63, "int64")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, 3), "low must be below high"),
        (([0, 5], 5), "low must be below high"),
        ((0, 257, "uint8"), "from 0 to 256 for uint8"),
        ((-1, 5, "uint64"), "from 0 to"),
        ((0, 2.5), "high must be an integer"),
        ((0, [2.5, 3]), "must be integers"),
        ((0, [1, 2, 3]), "broadcast|does not fit"),
        ((0, 2, "float32"), "draws integers"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(sr.InputError, match=message):
        F.random_integers((2,), *arguments)
