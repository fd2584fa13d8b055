"""A slice of rows goes up through all that treats rows alike, unless the other rows are read."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.compiler import planner
from serrano_py.compiler.fused import FusedMatMulOperator
from serrano_py.operators import MatMulOperator
from tests.compiler.checking import (
    assert_close,
    assert_same,
    layer_norm,
    model_of,
    normal,
    run,
    softmax,
)

PRODUCTS = FusedMatMulOperator, MatMulOperator
BATCH, LENGTH, WIDTH = 3, 11, 64
X = normal(BATCH, LENGTH, WIDTH)
WEIGHTS = [normal(WIDTH, WIDTH, seed=seed) / 8 for seed in range(12)]
SLICES = [
    np.s_[:, -1:],
    np.s_[:, 0],
    np.s_[1],
    np.s_[2, 3],
    np.s_[:, 9:2:-3],
    np.s_[:1, ::4],
    np.s_[:, 5:5],
    np.s_[:, [7, 1]],
]


def layer(x, weights):
    """A transformer's, with the batch flattened for its last product as exporters do."""
    q, v, out, up, down = weights
    x = x + softmax((x @ q) @ x.transpose(0, 2, 1) / 8) @ (x @ v) @ out
    hidden = np.tanh(layer_norm(x) @ up).reshape(-1, WIDTH)
    return x + (hidden @ down + down[0]).reshape(x.shape)


def encoder(x):
    return layer(layer(x, WEIGHTS[:5]), WEIGHTS[5:10])


@pytest.fixture
def rows_multiplied(monkeypatch):
    """The number of rows in each product of the last plan, which has fixed sizes."""
    rows, plan_of = [], planner._plan_of

    def recording(*arguments):
        plan = plan_of(*arguments)
        products = (x for x in plan.steps if isinstance(x.operator, PRODUCTS))
        rows[:] = [x.outputs[0].view.size // WIDTH for x in products]
        return plan

    monkeypatch.setattr(planner, "_plan_of", recording)
    return rows


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_only_the_first_token_goes_through_the_end_of_the_last_layer(precision, rows_multiplied):
    whole = run(model_of(encoder, X, precision=precision), X)
    first = run(model_of(lambda x: encoder(x)[:, 0], X, precision=precision), X)
    assert rows_multiplied == [BATCH * LENGTH] * 7 + [BATCH] * 3
    assert_close(first, encoder(X)[:, 0], 2e-5 if precision == "float32" else 0.2)
    assert_same(first, whole[:, 0])


@pytest.mark.parametrize("reader", [lambda y: y, lambda y: y[:, 1], lambda y: y.sum(1)])
@pytest.mark.parametrize("is_first", [True, False])
def test_rows_that_something_else_reads_are_computed_once(reader, is_first, rows_multiplied):
    def function(x):
        y = encoder(x)
        return (reader(y), y[:, 0]) if is_first else (y[:, 0], reader(y))

    assert_close(run(model_of(function, X), X), function(X), 1e-4)
    assert rows_multiplied == [BATCH * LENGTH] * 10


@pytest.mark.parametrize(
    "reader", [lambda y: tuple(np.split(y, LENGTH, 1)), lambda y: np.roll(y, 3, 1)]
)
def test_one_node_that_takes_several_slices_leaves_the_products_whole(reader, rows_multiplied):
    assert_close(run(model_of(lambda x: reader(encoder(x)), X), X), reader(encoder(X)), 1e-4)
    assert rows_multiplied == [BATCH * LENGTH] * 10


@pytest.mark.parametrize("rows", [1, "open"])
@pytest.mark.parametrize("cut", [np.s_[1:], np.s_[:-1], np.s_[1:2]])
def test_no_rows_of_one(rows, cut):
    model = model_of(lambda x: (layer_norm(x) @ WEIGHTS[0])[cut], (rows, WIDTH))
    assert run(model, X[0, :1]).shape == (0, WIDTH)


def test_an_index_out_of_range_is_still_refused():
    index = sr.TensorSpec((), "int64")
    model = model_of(lambda x, i: np.take(encoder(x), i, 1), X, index)
    assert_close(run(model, X, np.array(-2)), encoder(X)[:, -2])
    with pytest.raises(sr.InputError, match="11"):
        run(model, X, np.array(LENGTH))


STEPS = [
    lambda x, y, w: x @ w,
    lambda x, y, w: x @ w,
    lambda x, y, w: (x.reshape(-1, WIDTH) @ w + y.reshape(-1, WIDTH)).reshape(x.shape),
    lambda x, y, w: np.tanh(x) + y,
    lambda x, y, w: layer_norm(x) * w[0],
    lambda x, y, w: x * y.max(-1, keepdims=True) / 4,
    lambda x, y, w: x + w[None, :1],
    lambda x, y, w: x + w[:LENGTH],
    lambda x, y, w: x + w[:LENGTH, :1],
    lambda x, y, w: x - y.mean(1, keepdims=True),
    lambda x, y, w: x - y.mean(),
    lambda x, y, w: x + y[::-1],
    lambda x, y, w: (x.reshape(LENGTH, -1, WIDTH) + w[:LENGTH, None]).reshape(x.shape),
    lambda x, y, w: x + np.cumsum(y, 1) / 4,
]


@pytest.mark.parametrize("seed", range(32))
def test_random_graphs(seed):
    def function(x):
        rng, values = np.random.default_rng(seed), [x]
        for w in WEIGHTS[:8]:
            step, other = STEPS[rng.integers(len(STEPS))], values[rng.integers(len(values))]
            values.append(step(values[-1], other, w))
        return (values[-1] @ WEIGHTS[-1])[SLICES[seed % len(SLICES)]]

    spec = X if seed // len(SLICES) % 2 else ("batch", LENGTH, WIDTH)
    assert_close(run(model_of(function, spec), X), function(X.astype(float)), 2e-4)
