"""What should fuse does, and what only looks like it still computes what it says."""

import numpy as np
import pytest
from scipy.special import erf

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.models.requests import Request, program_for
from serrano_py.operators import TanhOperator
from serrano_py.operators.composite import Composite
from tests.compiler.checking import (
    assert_close,
    assert_same,
    kinds_of_steps,
    layer_norm,
    model_of,
    normal,
    run,
    softmax,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Every axis has one length, so that taking one for another is no error of shape.
X, Y, W, B = normal(9, 9, 9), normal(9, 9, 9, seed=1), normal(9, 9), normal(9)


def gelu(x, root=2**0.5, one=1.0):
    return x * (one + (F.erf if isinstance(x, sr.Symbol) else erf)(x / root)) * 0.5


def with_inner(inner, outer):
    """A function that gives `outer` of an inner value, and that value too."""
    return lambda x, y: (outer(z := inner(x, y), y), z)


FUSED = {
    "chain": (lambda x, y: np.tanh(x * y + 1) - x, ["Elementwise"]),
    "gelu": (lambda x, y: gelu(x), ["Elementwise"]),
    "softmax": (lambda x, y: softmax(x + y), ["Softmax"]),
    "layer norm": (lambda x, y: layer_norm(x + y) * B + B, ["LayerNorm"]),
    "epilogue": (lambda x, y: gelu(x @ W + B) + y, ["MatMul"]),
    "flattened batch": (lambda x, y: (x.reshape(81, 9) @ W + B).reshape(9, 9, 9) + y, ["MatMul"]),
    "attention": (lambda x, y: softmax(x @ y.mT / 3 + W) @ y, ["Attention"]),
    "views": (lambda x, y: x.T[::2, None] + y[0, ::-1], ["Add"]),
    "repeats": (lambda x, y: np.tanh(x @ W) + x @ W, ["MatMul"]),
}
NEAR_MISSES = {
    "softmax over another axis": lambda x, y: softmax(x, 1),
    "softmax summed over another axis": lambda x, y: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    "softmax that drops its axis": lambda x, y: np.exp(x - x.max(-1)) / np.exp(x).sum(-1),
    "softmax shifted by another tensor": lambda x, y: np.exp(x - y.max(-1, keepdims=True)),
    "softmax with its weights read": with_inner(
        lambda x, y: np.exp(x), lambda z, y: z / z.sum(-1, keepdims=True)
    ),
    "layer norm over another axis": lambda x, y: layer_norm(x, 0),
    "layer norm over two axes": lambda x, y: layer_norm(x, (1, 2)),
    "layer norm with a large epsilon": lambda x, y: layer_norm(x) + layer_norm(x, epsilon=0.5),
    "layer norm scaled down the columns": lambda x, y: layer_norm(x) * B[:, None] + B,
    "layer norm with its mean read": lambda x, y: (layer_norm(x), x.mean(-1, keepdims=True)),
    "layer norm of a column": lambda x, y: layer_norm(x[..., :1]) + y,
    "a mean before a broadcast": lambda x, y: x[..., :1].sum(-1, keepdims=True) + y,
    "a sum of what is broadcast": lambda x, y: (x[..., :1] + 0 * y).sum(-1, keepdims=True) + y,
    "gelu with other constants": lambda x, y: gelu(x, root=1.4) - gelu(x, one=1.01),
    "a bias down the columns": lambda x, y: x @ W + B[:, None],
    "a bias that widens the product": lambda x, y: x[0] @ W + y,
    "a product of one column": lambda x, y: x @ W[:, :1] + y,
    "a product that is read twice": with_inner(lambda x, y: x @ W, lambda z, y: np.tanh(z + B)),
    "a product added to its transpose": lambda x, y: (z := x @ W) + z.mT,
    "two products added": lambda x, y: x @ W + y @ W.T,
    "a weight used both ways": lambda x, y: (x @ W, W @ x, x * W),
    "a reshape that changes the rows": lambda x, y: (x @ W).reshape(9, 27, 3) + B[:3],
    "attention over the queries": lambda x, y: softmax(x @ y.mT, -2) @ y,
    "attention with keys not transposed": lambda x, y: softmax(x @ y) @ y,
    "attention over permuted heads": lambda x, y: softmax(x @ y.transpose(1, 2, 0)) @ y.T,
    "attention with transposed weights": lambda x, y: softmax(x @ y.mT).mT @ y,
    "attention from the right": lambda x, y: y @ softmax(x @ y.mT),
    "attention with its weights read": with_inner(lambda x, y: softmax(x @ y.mT), np.matmul),
    "attention with its scores read": with_inner(np.matmul, lambda z, y: softmax(z) @ y),
    "attention on its own weights": lambda x, y: (z := softmax(x @ y.mT)) @ z,
    "attention with shared keys": lambda x, y: softmax(x @ y[0].T) @ y[:1],
    "attention with shared queries": lambda x, y: softmax(x[0] @ y[0].T) @ y,
    "attention widened by its mask": lambda x, y: softmax(x[0] @ y[0].T + y) @ y,
    "attention with a mask of queries": lambda x, y: softmax(x @ y.mT * B[:, None]) @ y,
    "attention of one key": lambda x, y: softmax(x @ y[:, :1].mT) @ y[:, :1],
    "attention transposed and read": with_inner(
        lambda x, y: softmax(x @ y.mT) @ y, lambda z, y: z.transpose(1, 0, 2)
    ),
    "attention transposed and summed": lambda x, y: (
        (softmax(x @ y.mT) @ y).transpose(1, 0, 2).sum(0)
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_pattern_is_one_step(name):
    function, kinds = FUSED[name]
    model = model_of(function, X, Y)
    assert kinds_of_steps(model, X, Y) == kinds
    assert_close(run(model, X, Y), function(X.astype(float), Y.astype(float)))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_computes_what_it_says(name):
    function = NEAR_MISSES[name]
    assert_close(run(model_of(function, X, Y), X, Y), function(X.astype(float), Y.astype(float)))


def test_without_optimizing_every_node_is_a_step():
    model = model_of(lambda x: np.tanh(x @ W + B), X, optimize=False)
    assert kinds_of_steps(model, X) == ["Add", "MatMul", "Tanh"]


def test_an_operator_with_a_delegate_stays_a_step():
    seen = []

    class Watcher:
        def operator_did_end_computation(self, op, outputs):
            seen.append(outputs[0].numpy())

    model = model_of(lambda x: TanhOperator(computation_delegate=Watcher())(x * 2) + 1, X)
    assert_close(run(model, X), np.tanh(X * 2) + 1)
    assert_close(*seen, np.tanh(X * 2))


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("float32").min, -1e4])
def test_hidden_rows_and_blocks_mean_the_same_once_fused(hidden):
    def attention(q, k, mask):
        return softmax(q @ k.T + mask) @ k

    q, k = np.round(normal(30, 8)), np.round(normal(150, 8))  # whole scores round alike
    mask = np.zeros((30, 150), "float32")
    mask[3], mask[5, :128], mask[7, 16:] = hidden, hidden, hidden
    model = model_of(attention, q, k, mask)
    assert kinds_of_steps(model, q, k, mask) == ["Attention"]
    assert_close(run(model, q, k, mask), attention(q, k, mask))


def test_a_nan_among_hidden_values_still_spreads():
    def attention(q, v):
        return softmax(q @ q.T + np.triu(np.full((9, 9), -np.inf, "float32"), 1)) @ v

    v = W.copy()
    v[-1, 0] = np.nan
    assert_close(run(model_of(attention, W, v), W, v), attention(W, v))


ALGEBRA = {
    "x * 0": lambda x: x * 0,
    "x + 0": lambda x: x + 0,
    "0 - x": lambda x: 0 - x,
    "x - x": lambda x: x - x,
    "x / x": lambda x: x / x,
    "x == x": lambda x: x == x,
    "not less": lambda x: ~(x < 1),
    "x / 3": lambda x: x / 3,
    "both zeros": lambda x: 1 / (x * 0.0) - 1 / (x * -0.0),
    "a root squared": lambda x: np.sqrt(x) ** 2,
    "overflow on the way": lambda x: x * 2.0**100 * 2.0**-100,
    "rounding on the way": lambda x: x + 1e8 - 1e8,
    "a narrowing cast": lambda x: x.astype("float16").astype("float32"),
    "a cast to bool": lambda x: x.astype("bool").astype("float32"),
    "a broadcast of ones": lambda x: x * np.ones((2, 1), "float32"),
    "a broadcast of one number": lambda x: x * np.ones((1, 1, 1), "float32"),
}


@pytest.mark.parametrize("name", ALGEBRA)
def test_algebra_keeps_every_value(name):
    x = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 0.1, -5, 1e-40, 1e30, 70000.5])
    assert_same(run(model_of(ALGEBRA[name], x), x), ALGEBRA[name](x))


def test_nodes_that_differ_in_a_setting_are_not_merged():
    def pairs(x):
        return x.sum(0), x.sum(1), x[1:], x[:-1], x.transpose(1, 0, 2), x.mT, x[[0]], x[:, [0]]

    assert_close(run(model_of(pairs, X), X), pairs(X))
    zeros = run(model_of(lambda x: (F.scale(x, 0.0), F.scale(x, -0.0)), B), abs(B))
    assert [np.signbit(each).all() for each in zeros] == [False, True]


def test_a_chain_too_long_for_one_kernel():
    def chain(*xs):
        total = xs[0]
        for x in xs * 2:
            total = np.tanh(total) + x
        return total

    arrays = [normal(5, 11, seed=seed) for seed in range(20)]
    model = model_of(chain, *arrays)
    assert 1 < len(kinds_of_steps(model, *arrays)) < 20
    assert_close(run(model, *arrays), chain(*arrays))


def test_a_column_that_is_also_an_output_is_computed_when_the_rows_are_empty():
    def function(x, column):
        inner = np.tanh(column)
        return inner, inner + x

    model = model_of(function, (3, "n"), (3, 1))
    for n in (0, 1, 200_000):
        arrays = normal(3, n), normal(3, 1, seed=n)
        assert_close(run(model, *arrays), function(*arrays))


def test_rows_of_nothing_may_be_regrouped_in_any_way():
    def function(x, w):
        return x.reshape(5, 0) @ w

    arrays = normal(2, 3, 0), normal(0, 4)
    assert_close(run(model_of(function, *arrays), *arrays), function(*arrays))


def test_a_users_operators_that_differ_only_in_their_attributes_stay_apart(tmp_path):
    class Scale(sr.ElementwiseOperator):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def formula(self, x):
            return x * self.factor

    x = normal(3)
    model = model_of(lambda x: (Scale(2)(x), Scale(3)(x)), x)
    model.save(tmp_path / "scales.onnx")
    for each in (model, sr.load(tmp_path / "scales.onnx")):
        assert_close(run(each, x), (2 * x, 3 * x))


def test_large_constants_that_a_composite_makes_and_drops_stay_apart():
    class Tables(Composite):
        def compose(self, x):
            return [x + np.full(300, index, "f") for index in range(8)]

    x = normal(300)
    got = run(model_of(lambda x: tuple(Tables()(x)), x), x)
    assert_close(got, tuple(x + index for index in range(8)))


def test_a_long_chain_of_concatenations_needs_no_deep_stack():
    def appended(x):
        y = x
        for factor in range(1500):
            y = np.concatenate([y, x * factor])
        return y

    x = normal(3)
    assert_same(run(model_of(appended, x), x), appended(x))


@pytest.mark.parametrize(
    "shrink",
    [lambda y: y[:, [3, 1]], lambda y: y[:, :2] + 1, lambda y: y[:, 1:].max(1, keepdims=True) + 1],
    ids=["a gather", "a slice", "a reduction"],
)
def test_work_that_is_cut_into_chunks_is_not_all_in_memory_at_once(shrink):
    x, w = normal(1600, 4), normal(4, 2048)

    def chunked(x):
        return np.concatenate([shrink(x[i : i + 8] @ w) for i in range(0, 1600, 8)])

    model = model_of(chunked, x)
    assert_close(run(model, x), chunked(x))
    arena = program_for(model.graph, Request()).plans.plan(()).bind((), 1).arena_bytes
    assert arena < (x @ w).nbytes / 4
