"""What the table of cases lacks: long inputs, pairs of dtypes, messages and other runtimes."""

import itertools
import math
import operator

import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py.graph.values import interpret
from tests.backends.cpu.test_sorting import launched  # noqa: F401
from tests.compiler.checking import (
    assert_same,
    kinds_of_steps,
    model_of,
    normal,
    open_model_of,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAN, INF = np.nan, np.inf
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def compiled(function, *arrays):
    return run(open_model_of(function, *arrays), *arrays)


def interpreted(function, *arrays):
    graph = sr.Graph()
    inputs = [graph.input(f"x{i}", [None] * x.ndim, x.dtype) for i, x in enumerate(arrays)]
    results = function(*inputs)
    outputs = results if isinstance(results, tuple) else [results]
    return interpret(outputs, dict(zip(inputs, arrays, strict=True)))


def in_onnx_runtime(function, x, folder):
    open_model_of(function, x).save(folder / "m.onnx")
    return onnxruntime.InferenceSession(folder / "m.onnx").run(None, {"x0": x})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_factors_are_taken_in_order(dtype):
    def products(x):
        cube = x.reshape(-1, 1, 2) * np.ones((3, 1), x.dtype)
        return x.prod(), x.cumprod(), cube.prod((0, 2)), np.prod(x[1::2], initial=0)

    x = np.tile(np.array([2.0**-100, 2.0**100], dtype), 20_000)
    for ours, theirs in zip(compiled(products, x), products(x), strict=True):
        assert_same(ours, np.asarray(theirs))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 5), (7, 5), (8, 1), (5, 5000)])
def test_each_row_has_its_own_product(shape):
    x = 1 + np.random.default_rng(0).standard_normal(shape) / 100
    assert_same(compiled(lambda x: x.prod(1), x), np.array([math.prod(row) for row in x], float))


def test_the_check_for_an_empty_axis_leaves_attention_fused():
    def attention(x):
        scores = x @ x.T
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ x

    x = np.eye(3, 8, dtype="float32")
    assert kinds_of_steps(open_model_of(attention, x), x) == ["Attention"]


def test_a_zero_ends_a_running_product_and_its_gradient(tmp_path):
    x = np.float32([2, 0, 1e30, 1e30, 1e30])
    assert compiled(np.cumprod, x).tolist() == [2, 0, 0, 0, 0]
    assert in_onnx_runtime(np.cumprod, x, tmp_path)[0].tolist() == [2, 0, 0, 0, 0]
    for function, slope in [(np.cumprod, [1, INF, 0, 0, 0]), (np.prod, [0, INF, 0, 0, 0])]:
        assert compiled(lambda x, f=function: sr.gradients(f(x), [x])[0], x).tolist() == slope


def test_a_million_weights_do_not_stall():
    x, weights = np.arange(10**6) % 2, np.full(10**6, 0.1, np.float32)
    counts, totals = compiled(
        lambda x, w: (np.histogram(x, 2, weights=w)[0], np.bincount(x, w)), x, weights
    )
    assert_same(counts, np.float32([50_000, 50_000]))
    np.testing.assert_allclose(totals, [50_000, 50_000], 1e-7)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_uint64_compares_exactly_with_signed_integers(dtype):
    def compare(a, b):
        return tuple(each(*pair) for each in COMPARISONS for pair in [(a, b), (b, a)])

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    signed = np.array([[low], [-1], [0], [high // 1024 + 2], [high - 1], [high]], dtype)
    unsigned = np.uint64([0, 2**53, 2**53 + 1, high - 1, high, high + 1, 2**64 - 1])
    exact = compare(signed.astype(object), unsigned.astype(object))
    for ours, theirs in zip(compiled(compare, signed, unsigned), exact, strict=True):
        assert_same(ours, theirs)


def test_an_int_beyond_a_type_compares_and_divides():
    def beyond(x):
        numbers = [-1, 256, 2**70, x.shape[0] * 100]
        return *(each(x, n) for each, n in itertools.product(COMPARISONS, numbers)), x / 256

    x = np.uint8([0, 44, 255])
    for ours, theirs in zip(compiled(beyond, x), beyond(x), strict=True):
        assert_same(ours, theirs)


def test_float16_beside_a_wider_integer_is_widened():
    half, whole = np.float16([0.5]), np.int16([4097])
    assert_same(compiled(operator.add, half, whole), np.float32([4097.5]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_sign_of_a_nan_is_read(dtype):
    x = np.array([NAN, -NAN, 0.0, -0.0, -INF], dtype)
    bits, ones = compiled(lambda x: (np.signbit(x), np.copysign(1, x)), x)
    assert (bits.tolist(), ones.tolist()) == ([0, 1, 0, 1, 1], [1, -1, 1, -1, -1])


QUANTILE_METHODS = """inverted_cdf averaged_inverted_cdf closest_observation hazen weibull linear
    interpolated_inverted_cdf median_unbiased normal_unbiased lower higher midpoint nearest"""


@pytest.mark.parametrize("method", QUANTILE_METHODS.split())
def test_each_method_of_a_quantile(method):
    def quantiles(x):
        q = np.arange(17) / 16
        return np.quantile(x, q, 1, method=method), np.nanquantile(x, q, 1, method=method)

    for length in (1, 4, 5, 8):
        x = normal(4, length, dtype="float64")
        x[1, 0], x[2, -1], x[3, ::2] = NAN, INF, NAN
        for ours, theirs in zip(interpreted(quantiles, x), quantiles(x), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-12, 1e-12, strict=True)


def test_a_quantile_between_far_integers_does_not_wrap_around():
    assert compiled(lambda x: np.quantile(x, 0.25), np.int8([-128, 127])) == -128 + 255 / 4


def test_weighted_quantiles():
    def quantiles(x, weights):
        options = {"method": "inverted_cdf", "weights": weights}
        q = [0, 25, 50, 90, 100]
        return np.percentile(x, q, 1, **options), np.nanpercentile(x, q, 1, **options)

    x, weights = normal(3, 6), np.tile([0, 2, 1, 1, 0, 4], (3, 1))
    x[0, 0], x[1, 3] = -9, NAN
    for ours, theirs in zip(compiled(quantiles, x, weights), quantiles(x, weights), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("rule", ["auto", "doane", "fd", "rice", "scott", "sqrt", "sturges"])
def test_each_rule_for_the_bins(rule):
    skewed = np.exp(normal(200, dtype="float64") / 2)
    for x, limits in itertools.product([skewed, skewed.astype(int), skewed[:0]], [None, (0, 2)]):
        ours = interpreted(lambda x, limits=limits: np.histogram(x, rule, limits), x)
        for got, expected in zip(ours, np.histogram(x, rule, limits), strict=True):
            np.testing.assert_allclose(got, expected, strict=True)


REFUSED = {
    "only NaN": (lambda x: np.nanargmin(x, 1), [[1, NAN], [NAN, NAN]]),
    "no maximum or minimum": (lambda x: x[x > 9].max(), [1, 2]),
    "an empty axis has no maximum": (np.ptp, np.zeros(0)),
    "no negative powers": (lambda x: 2**x, [1, -1]),
    "cast the base": (lambda x: np.power(x, -1), [2]),
    "not finite": (np.histogram, [1, NAN]),
    "cannot fall: it is": (lambda x: np.histogram(x, 2, (x[0], x[1])), [3, 1]),
    "bins cannot fall": (lambda x: np.histogram(x, x), [3, 1]),
    "at least one bin": (lambda x: np.histogram(x, x.size - 1), [3]),
    "too narrow": (np.histogram, [1, 1 + 2e-16]),
    "shape of what they weigh": (lambda x: np.bincount(x, x[:1]), [1, 2]),
    "minlength": (lambda x: np.bincount(x, minlength=-1), [1]),
    "sum to zero": (lambda x: np.average(x, weights=x), [1, -1]),
    "aweights cannot be negative": (lambda x: np.cov(x, aweights=x), [2, -1]),
    "fweights must be whole": (lambda x: np.cov(x, fweights=x), [2, 1.5]),
    "q must be from 0 to 100": (lambda x: np.percentile(x, x), [101]),
    "no quantiles": (lambda x: np.quantile(x, 0.5), np.zeros(0)),
    "ddof or correction": (lambda x: np.var(x, ddof=1, correction=1), [1]),
    "does not fit in uint8": (lambda x: x.max(initial=-1), np.uint8([1])),
    "takes bools": (lambda x: x.sum(where=x), [1, 0]),
    "must be bool": (lambda x: np.select([x], [x]), [1]),
    "but not both": (lambda x: np.clip(x, 0, 1, max=2), [1]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_numpy_refuses_is_an_error(message):
    function, x = REFUSED[message][0], np.asarray(REFUSED[message][1])
    with pytest.raises((ValueError, TypeError, ArithmeticError, IndexError)):
        function(x)
    with pytest.raises(sr.InputError, match=message):
        compiled(function, x)


def test_a_fixed_empty_axis_is_refused_on_the_line_that_reduces_it():
    with pytest.raises(sr.InputError, match=r"np\.min: an empty axis"):
        model_of(lambda x: x.min(0), (0, 3))


def test_a_saved_extreme_keeps_its_nan_in_onnx_runtime(tmp_path):
    def extremes(x):
        return x.max(1), x.min(0), x.max(), x.argmax(1), x.argmin(0), x[:0].mean(0)

    x = normal(4, 40)
    x[1, 17], x[1, 30], x[3, 0] = NAN, NAN, NAN
    for ours, theirs in zip(in_onnx_runtime(extremes, x, tmp_path), extremes(x), strict=True):
        assert_same(ours, np.asarray(theirs))


def test_a_count_whose_length_is_data_has_a_kernel_too(launched):  # noqa: F811
    x = np.array([3, 0, 3])
    assert run(model_of(np.bincount, x), x).tolist() == [1, 0, 0, 2]
    assert "count_in_table" in launched
