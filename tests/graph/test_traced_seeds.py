"""Draws whose seed or whose settings are symbols."""

import pickle

import numpy as np
import onnxruntime
import pytest
from scipy import stats

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from serrano_py.compiler.lowering import Lowering
from serrano_py.core import settings
from serrano_py.graph.draws import drawing_in
from tests.compiler.checking import model_of, run

SEED, NUMBER = sr.TensorSpec((), "int64"), sr.TensorSpec((), "float64")
N = 2000
DRAWS = {
    "uniform": lambda seed: F.random_uniform((N,), -1, 3, seed=seed),
    "normal": lambda seed: F.random_normal((N,), 1, 2, "float64", seed),
    "truncated": lambda seed: F.truncated_normal((N,), seed=seed),
    "glorot": lambda seed: F.glorot_uniform((N,), seed=seed),
    "integers": lambda seed: F.random_integers((N,), -50, 50, seed=seed),
    "dropout": lambda seed: F.dropout(np.ones(N, "f4"), 0.25, True, seed)[0],
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def are_independent(rows):
    """Whether no two are correlated by five standard errors."""
    return np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 5 / N**0.5


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setattr(Lowering, "_call_forward", lambda _, op, *__: pytest.fail(f"{op}: Python"))


@each_draw
def test_the_seed_alone_decides(draw, native):
    model = model_of(draw, SEED)
    later = model_of(lambda s: (F.random_normal((2,), graph=s.graph), draw(s + 1), draw(s)), SEED)
    first = run(model, 1)
    np.testing.assert_array_equal(run(model, 1), first)
    np.testing.assert_array_equal(run(later, 1)[2], first)
    np.testing.assert_array_equal(run(later, 0)[1], first)
    assert are_independent([run(model, seed) for seed in (-1, 0, 1, 2, 3, 2**32 + 1, -(2**63))])


def test_distributions_do_not_share_their_numbers():
    rows = run(model_of(lambda seed: tuple(draw(seed) for draw in DRAWS.values()), SEED), 5)
    assert are_independent(rows)
    assert stats.kstest(rows[0], stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert stats.kstest(rows[1], stats.norm(1, 2).cdf).pvalue > 0.001


def test_only_the_value_of_a_seed_counts():
    draw = DRAWS["uniform"]
    model = model_of(draw, SEED)
    np.testing.assert_array_equal(run(model_of(draw, np.int8(0)), np.int8(-3)), run(model, -3))
    by_length = model_of(lambda x: draw(x.shape[0]), ("n",))
    np.testing.assert_array_equal(run(by_length, np.zeros(3)), run(model, 3))


@pytest.mark.parametrize("spec", [NUMBER, sr.TensorSpec((2,), "int64"), sr.TensorSpec((), "bool")])
@each_draw
def test_a_seed_is_one_integer(draw, spec):
    with pytest.raises(sr.InputError, match="a seed is one integer"):
        model_of(draw, spec)


def nested(seed, steps):
    def inner(carry, _):
        draw = DRAWS["uniform"]
        return carry, F.cond(seed > 0, lambda: draw(seed), lambda: draw(seed))

    return F.scan(lambda c, _: (c, F.scan(inner, c, steps)[1]), 0.0, steps)[1]


def test_each_iteration_has_numbers_of_its_own_and_loops_stay_native(native):
    model = model_of(nested, SEED, ("t",))
    rows = run(model, 1, np.zeros(3))
    assert are_independent([*rows.reshape(9, N), run(model_of(DRAWS["uniform"], SEED), 1)])
    for count in (1, 2):
        np.testing.assert_array_equal(run(model, 1, np.zeros(count)), rows[:count, :count])


def test_all_loops_and_branches_agree():
    draw = DRAWS["uniform"]

    def all_ways(seed, steps):
        def grown(rows):
            return np.vstack([rows, draw(seed)])

        return (
            F.scan(lambda c, _: (c, draw(seed)), 0.0, steps)[1],
            F.while_loop(lambda r: F.shape(r)[0] < 3, grown, draw(seed)[None][:0]),  # interpreted
            draw(seed),
            F.cond(seed > 0, lambda: draw(seed), lambda: np.zeros(N, "f4")),
            F.random_uniform((seed * N,), -1, 3, seed=seed),  # data decides its shape
        )

    scanned, looped, plain, chosen, sized = run(model_of(all_ways, SEED, ("t",)), 1, np.zeros(3))
    np.testing.assert_array_equal(looped, scanned)
    np.testing.assert_array_equal(chosen, plain)
    np.testing.assert_allclose(sized, plain, atol=1e-6)


def test_gradients_see_the_same_draws():
    def walk(seed, scale, steps):
        def step(total, _):
            kept, _ = F.dropout(scale * np.ones(8), 0.5, True, seed)
            return total + kept + F.random_normal((8,), 0, scale, "float64", seed), None

        total = F.scan(step, np.zeros(8), steps)[0].sum()
        return total, sr.gradients(total, [scale])[0]

    total, slope = run(model_of(walk, SEED, NUMBER, ("t",)), 4, 3.0, np.zeros(5))
    assert total == pytest.approx(3 * slope)  # it is linear in the scale


@each_draw
def test_a_saved_model_draws_the_same(draw, tmp_path):
    model, path = model_of(draw, SEED), tmp_path / "model.onnx"
    model.save(path)
    ours = run(model, 9)
    np.testing.assert_array_equal(run(sr.load(path), 9), ours)
    np.testing.assert_array_equal(run(pickle.loads(pickle.dumps(model)), 9), ours)
    (theirs,) = onnxruntime.InferenceSession(path).run(None, {"x0": np.array(9)})
    assert stats.ks_2samp(theirs, ours).statistic < 0.1


class Handle(settings.Traced):
    def __init__(self, symbol):
        self.symbol, self.dtype = symbol, symbol.dtype

    def record(self, op, inputs):
        symbols = [x.symbol if isinstance(x, Handle) else x for x in inputs]
        return [*map(Handle, self.symbol.graph.apply(op, symbols))]


@each_draw
def test_pure_seeds_make_an_int_draw_as_a_symbol_does(draw):
    def both(seed, steps):
        def pair():
            return draw(-1).symbol, draw(seed).symbol

        with drawing_in(seed.graph, pure_seeds=True, wrap=Handle):
            return *pair(), *F.scan(lambda c, _: (c, pair()), 0.0, steps)[1]

    plain, traced, plain_rows, traced_rows = run(model_of(both, SEED, (2,)), -1, np.zeros(2))
    np.testing.assert_array_equal(plain, traced)
    np.testing.assert_array_equal(plain_rows, traced_rows)
    assert isinstance(draw(1), np.ndarray)


def test_only_draws_that_are_left_to_the_block_are_wrapped():
    graph, other = sr.Graph(), sr.Graph()
    flag, length = graph.input("flag", (), "bool"), graph.input("x", ("n",)).shape[0]
    with drawing_in(graph, pure_seeds=True, wrap=Handle):
        wrapped = [F.random_normal((2,)), F.random_normal((length,))]
        wrapped.append(F.random_normal((2,), Handle(flag)))
        F.cond(flag, lambda: wrapped.append(F.random_normal((2,))) or flag, lambda: flag)
        plain = [F.random_normal((2,), graph=graph), F.random_normal((2,), other.input("m", ()))]
    assert [type(x.symbol) for x in wrapped] + [*map(type, plain)] == [sr.Symbol] * 6


def test_settings_may_be_arrays():
    op = O.RandomNormalOperator((N, 2), [0, 100], np.array([1, 3]), seed=0)
    first, second = op(), op()
    assert first.dtype == np.float32
    assert are_independent([*first.T, *second.T])
    assert stats.kstest(((first - [0, 100]) / [1, 3]).ravel(), "norm").pvalue > 0.001
    with pytest.raises(sr.InputError, match="call the operator"):
        sr.Graph().apply(op, [])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("draw", [F.random_uniform, F.random_normal, F.truncated_normal])
def test_settings_may_be_symbols(draw, dtype, tmp_path):
    def both(seed, a, b):
        traced = draw((50,), Handle(a), Handle(b), dtype, seed).symbol
        return draw((50,), 0.1, 0.7, dtype, seed), traced

    model = model_of(both, SEED, NUMBER, NUMBER)
    model.save(tmp_path / "model.onnx")
    for each in (model, sr.load(tmp_path / "model.onnx")):
        np.testing.assert_array_equal(*run(each, 1, 0.1, 0.7), strict=True)


def test_settings_broadcast_to_the_shape_and_have_gradients():
    def drawn(low, high):
        y = F.random_uniform((N, 2), low, high)
        return y, *sr.gradients(y.sum(), [low, high])

    y, by_low, by_high = run(model_of(drawn, (2,), ()), [0, 8], 10)
    shares = (y - [0, 8]) / [10, 2]
    assert stats.kstest(shares.ravel(), "uniform").statistic < 0.1
    np.testing.assert_allclose([*by_low, by_high], [*(1 - shares).sum(0), shares.sum()], 1e-4)
    with pytest.raises(sr.InputError, match="does not fit in"):
        model_of(lambda mean: F.random_normal((1,), mean), (3,))
