"""Ties, kinks, tails and the other places where a definition makes a choice."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.compiler.fused import FusedAttentionOperator
from serrano_py.operators.elementwise import FormulaOperator

NAN, INF = math.nan, math.inf


def derivatives(function, *points, order=1):
    """The derivative of this order by each input."""
    graph = sr.Graph()
    inputs = [graph.input(f"x{i}", np.shape(x), "float64") for i, x in enumerate(points)]
    for index, x in enumerate(inputs):
        y = function(*inputs)
        for _ in range(order):
            (y,) = sr.gradients(y, [x])
        graph.output(f"d{index}", y)
    feeds = {f"x{i}": np.array(x, float) for i, x in enumerate(points)}
    return list(sr.Model(graph).run(feeds).values())


@pytest.mark.parametrize(
    ("function", "points", "expected"),
    [
        (F.abs, [[-2, 0, 2]], [[-1, 0, 1]]),
        (F.relu, [[-2, 0, 2]], [[0, 0, 1]]),
        (F.max, [[1, 2, 3], [2, 2, 2]], [[0, 0.5, 1], [1, 0.5, 0]]),
        (F.min, [[1, 2, 3], [2, 2, 2]], [[1, 0.5, 0], [0, 0.5, 1]]),
        (lambda x: F.max_constant(x, 2), [[1, 2, 3]], [[0, 0.5, 1]]),
        (lambda x: F.min_constant(x, 2), [[1, 2, 3]], [[1, 0.5, 0]]),
        (lambda x: F.clamp(x, 0, 2), [[-1, 0, 1, 2, 3]], [[0, 0, 1, 0, 0]]),
        (F.mod, [[7, -7], [2, 2]], [[1, 1], [-3, 3]]),
        (lambda a, b: F.mod(a, b, floored=True), [[7, -7], [2, 2]], [[1, 1], [-3, 4]]),
        (F.pow, [[0, 0, 1], [0, 2, 0]], [[0, 0, 0], [0, 0, 0]]),
        (lambda x: F.pow(x, 5.0), [[-2]], [[80]]),
        (F.safe_divide, [[1, 0, 6], [0, 0, 2]], [[0, 0, 0.5], [0, 0, -1.5]]),
        (F.safe_reciprocal, [[0, 2]], [[0, -0.25]]),
        (lambda p: F.binary_cross_entropy(p, np.array([0, 1, 0])), [[0, 1, 1e-320]], [[1, -1, 1]]),
        (F.binary_cross_entropy, [[0.2], [0]], [[1.25], [math.log(4)]]),
        (F.sigmoid_binary_cross_entropy, [[0, 800], [1, 1]], [[-0.5, 0], [0, -800]]),
        (F.reduce_max, [[3, 1, 3]], [[0.5, 0, 0.5]]),
        (lambda x: F.reduce_prod(x, 1), [[[2, 0, 3], [0, 0, 3]]], [[[0, 6, 0], [0, 0, 0]]]),
        (lambda x: F.gather(x, np.array([1, 1, -1])), [[4, 5, 6]], [[0, 2, 1]]),
        (lambda x: F.top_k(x, 2)[0], [[3, 5, 3]], [[1, 1, 0]]),
        (lambda x: F.dynamic_stitch([np.array([0, 1, 0])], [x]), [[4, 5, 6]], [[0, 1, 1]]),
    ],
)
def test_gradients_at_ties_and_edges(function, points, expected):
    assert_allclose(derivatives(function, *points), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (F.sigmoid, [1 / 4, 0, -1 / 8]),
        (F.softplus, [1 / 2, 1 / 4, 0]),
        (F.log_sigmoid, [1 / 2, -1 / 4, 0]),
        (lambda x: F.sigmoid_binary_cross_entropy(x, 1.0), [-1 / 2, 1 / 4, 0]),
        (F.erf_inv, [math.pi**0.5 / 2, 0, math.pi**1.5 / 4]),
    ],
)
def test_stable_formulas_have_no_kink_at_zero(function, expected):
    found = [derivatives(function, 0.0, order=order)[0] for order in (1, 2, 3)]
    assert_allclose(found, expected, atol=1e-14)


@pytest.mark.parametrize(("dtype", "most_ulp"), [(np.float32, 6), (np.float64, 12)])
def test_erf_inv_is_accurate_from_zero_to_the_last_float(dtype, most_ulp):
    rng, count = np.random.default_rng(0), 20_000
    tail = 1 - 2 ** rng.uniform(-np.finfo(dtype).nmant - 1, 0, count)
    x = np.concatenate(
        [rng.uniform(-1, 1, count), tail, 2 ** rng.uniform(-99, 0, count)], dtype=dtype
    )
    wanted = special.erfinv(x.astype(float))
    assert (abs(F.erf_inv(x) - wanted) <= most_ulp * np.spacing(abs(wanted).astype(dtype))).all()


@pytest.mark.parametrize("dtype", [bool, np.int64])
def test_a_truth_of_whole_numbers_keeps_the_predictions_dtype(dtype):
    losses = F.binary_cross_entropy(np.float32([0.25, 0.25]), np.array([0, 1], dtype))
    assert_allclose(losses, -np.log(np.float32([0.75, 0.25])), rtol=1e-6, strict=True)


def test_a_class_that_is_ruled_out_does_not_spoil_the_loss():
    logits, labels = [[-INF, 0, 0], [1e4, 0, -1e4]], np.array([1, 2])
    assert_allclose(F.softmax_cross_entropy(np.array(logits), labels), [math.log(2), 2e4])
    (gradient,) = derivatives(lambda x: F.softmax_cross_entropy(x, labels), logits)
    assert_allclose(gradient, [[0, -0.5, 0.5], [1, 0, -1]])


@pytest.mark.parametrize(
    "reduce", [F.reduce_sum, F.reduce_mean, F.reduce_prod, F.reduce_max, F.reduce_min]
)
def test_a_nan_survives_a_reduction_from_any_place(reduce):
    x = np.where(np.eye(37, dtype=bool), NAN, 1).astype(np.float32)
    assert np.isnan([reduce(x, 0), reduce(x, 1)]).all()


@pytest.mark.parametrize(("dtype", "count"), [(np.float16, 50_000), (np.float32, 2_000_000)])
def test_a_long_sum_does_not_stall(dtype, count):
    x = np.full(count, 0.1, dtype)
    found = [F.reduce_sum(x), F.cumsum(x)[-1]]
    assert_allclose(found, float(x[0]) * count, rtol=16 * np.finfo(dtype).eps)


def test_ranking_puts_nan_first_and_keeps_ties_in_order():
    x = np.float32([0, 7, NAN, -0.0, 7, -INF, -NAN])
    assert_array_equal(F.top_k(x, 6)[1], [2, 6, 1, 4, 0, 3])
    assert_array_equal(F.top_k(x, 4, largest=False)[1], [5, 0, 3, 1])
    assert (F.argmax(x), F.argmin(x), F.argmax(x, select_last_index=True)) == ([2], [2], [6])


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_top_k_orders_the_ends_of_an_integer_type(dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.max - 1, limits.min, limits.max, 1], dtype)
    assert_array_equal(F.top_k(x, 4)[1], [2, 0, 3, 1])


def test_settings_may_be_fed():
    graph = sr.Graph()
    x, n = graph.input("x", ("rows", 3), "float64"), graph.input("n", (), "int64")
    top, places = F.top_k(x, n[None])
    results = [top, F.cumsum(x, n - 1), F.one_hot(places, n + 1), F.eye(n, 3), F.ones((n, "rows"))]
    results += sr.gradients(top.sum() + results[1].sum(), [x])
    for index, result in enumerate(results):
        graph.output(str(index), result)
    model, rows = sr.Model(graph), np.array([[3.0, 2, 1], [6, 5, 4]])
    for count, summed in [(1, [[2], [1]]), (2, [3, 2, 1])]:
        hot, chosen = np.eye(count, count + 1), np.arange(3) < count
        expected = [rows[:, :count], rows.cumsum(count - 1), [hot, hot], np.eye(count, 3)]
        expected += [np.ones((count, 2)), np.zeros((2, 3)) + chosen + summed]
        for got, wanted in zip(model.run({"x": rows, "n": count}).values(), expected, strict=True):
            assert_array_equal(got, wanted)


@pytest.mark.parametrize("mask", [None, "bool", "float32"])
@pytest.mark.parametrize(("heads", "settings"), [(4, {}), (2, {"is_causal": True, "softcap": 9})])
def test_attention_is_one_step(mask, heads, settings):
    graph = sr.Graph()
    shapes = {"q": ("b", 4, "n", 8), "k": ("b", heads, "m", 8), "v": ("b", heads, "m", 8)}
    inputs = [graph.input(name, shape) for name, shape in shapes.items()]
    inputs += [graph.input("mask", ("b", 1, 1, "m"), mask)] if mask else []
    graph.output("y", F.attention(*inputs, **settings))
    lengths = {"b": 2, "n": 5, "m": 7}
    feeds = {x.name: np.ones([lengths.get(n, n) for n in x.spec.shape], x.dtype) for x in inputs}
    steps = []
    watcher = SimpleNamespace(operator_will_begin_computation=steps.append)
    assert_allclose(sr.Model(graph).run(feeds, delegate=watcher)["y"], 1, rtol=1e-6)
    # A causal mask, which all heads share, is made first: two ranges and their comparison.
    before = [FormulaOperator] * 3 if settings else []
    assert list(map(type, steps)) == [*before, FusedAttentionOperator]


def test_dropout_keeps_the_expected_value():
    y, mask = F.dropout(np.ones(20_000, np.float32), ratio=0.25, training=True, seed=3)
    assert abs(mask.mean() - 0.75) < 0.015
    assert_allclose(y, mask / 0.75, rtol=1e-6)


def test_print_runs_every_time_and_spells_out_control_characters(capsys):
    graph = sr.Graph()
    seven = F.print(graph.constant(7), message="\x1b[2Jseven")
    graph.output("y", F.print(seven, [seven + 1, np.arange(2)]))
    model = sr.Model(graph)
    assert capsys.readouterr().out == ""
    assert [model.run({})["y"] for _ in range(2)] == [7, 7]
    assert capsys.readouterr().out == "\\x1b[2Jseven 7\n8 [0 1]\n" * 2


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_check_numerics_says_what_and_where(bad):
    with pytest.raises(
        sr.NumericsError, match=rf"CheckNumerics: loss: 1 of 4 .* {bad} at \(1, 0\)"
    ):
        F.check_numerics(np.float16([[1, 2], [bad, 4]]), "loss")


def test_softsign_of_the_lowest_integer():
    assert_allclose(F.softsign(np.int8([-128, 127])), [-128 / 129, 127 / 128], rtol=1e-6)


def test_attention_without_features_averages_the_values():
    assert F.attention(np.ones((1, 0)), np.ones((2, 0)), np.array([[1.0], [3.0]])) == [[2]]
