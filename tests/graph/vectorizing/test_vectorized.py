"""Whole functions under `vectorized`: nesting, derivatives, control flow, draws and refusals."""

import numpy as np
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.core.dtypes import INT64
from serrano_py.graph.autodiff import as_upstream, weighted_gradients
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.vectorizing import vectorized
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.updates import PutOperator, UpdateSliceOperator
from serrano_py.scalar.expression import argument, position
from tests.compiler import checking
from tests.compiler.checking import assert_close, model_of, open_model_of, run
from tests.graph.vectorizing.test_rules import takes_the_scan


def normal(*shape, seed=0):
    return checking.normal(*shape, dtype="float64", seed=seed)


def vmap(function, *xs):
    return vectorized(lambda *rows: [function(*rows)], xs)[0]


def looped(function, *xs):
    return np.stack([function(*rows) for rows in zip(*xs, strict=True)])


def without_the_scan(y):
    assert not takes_the_scan([y])
    return y


def jacobian(y, x):
    """Of a vector by a vector: a gradient for each row of an identity."""
    rows = F.eye(y.lengths[0], dtype=y.dtype)
    return vmap(
        lambda row: weighted_gradients([(y, as_upstream(row, y))], [x])[0], y.graph.lift(rows)
    )


def differences(function, x, step=1e-6):
    """The result's axes, then those of `x`."""
    moves = step * np.eye(x.size).reshape(-1, *x.shape)
    slopes = np.stack([(function(x + d) - function(x - d)) / (2 * step) for d in moves], -1)
    return slopes.reshape(*slopes.shape[:-1], *x.shape)


W = normal(3, 3, seed=1)


def recurrence(x, w=W):
    """The second carried value is shared until the first has reached it. The third stays so."""

    def step(carry, row):
        h, total, count = carry
        return (np.tanh(h @ w + row), total + h, count + 1), total * count

    (h, total, count), ys = F.scan(step, (np.ones(3), np.zeros(3), np.float64(0)), x, reverse=True)
    return ys + h * total / count


def squared_while_small(x):
    return F.while_loop(lambda v: (v * v).sum() < 50, lambda v: 2 * v, x)


def repeated_five_times(x):
    return F.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, np.sin(c[1]) + x), (0, 0 * x))[1]


def guarded_lookup(x):
    """The index is out of range in the rows that do not take the branch."""
    index = np.where(x[0, 0] > 0, 1, 99)
    return F.cond(x[0, 0] > 0, lambda: x[index], lambda: -x[0])


#: Functions of a matrix with three columns, and whether they need the scan.
FUNCTIONS = {
    "scan": (recurrence, False),
    "branch on a length": (lambda x: F.cond(x.shape[0] > 3, lambda: x[0], lambda: W[0]), False),
    "loop of a fixed count": (repeated_five_times, False),
    "shared result": (lambda x: W * x.shape[0], False),
    "indices of its own": (lambda x: x[:, x[0].argsort()][x[:, 0].argmax()], False),
    "shared mask": (lambda x: x[:, np.array([True, False, True])].reshape(-1), False),
    "linear algebra": (lambda x: np.linalg.solve(x.T @ x + np.eye(3), W[0]), False),
    "singular values": (lambda x: np.linalg.svd(x, compute_uv=False), False),
    "branch on a value": (guarded_lookup, True),
    "loop until a value": (squared_while_small, True),
    "ragged on the way": (lambda x: np.sin(x[x > 0]).sum() + x, True),
    "slice from a value": (lambda x: x[x[0].argmax() :][:1], True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_equals_the_loop_over_rows(name):
    function, needs_the_scan = FUNCTIONS[name]

    def whole(x):
        y = vmap(function, x)
        assert takes_the_scan([y]) == needs_the_scan
        return y

    model = model_of(whole, sr.TensorSpec((None, None, 3), "float64"))
    for x in normal(6, 4, 3), normal(1, 3, 3):
        assert_close(run(model, x), looped(function, x), 1e-9)
    if not needs_the_scan:
        assert run(model, x[:0]).shape == (0, *function(x[0]).shape)


@pytest.mark.parametrize("name", ["scan", "indices of its own", "branch on a value"])
def test_the_gradient_commutes_with_it(name):
    function, x = FUNCTIONS[name][0], normal(2, 4, 3)

    def both(x):
        inside = vmap(lambda row: sr.gradients(np.sin(function(row)), row)[0], x)
        return inside, sr.gradients(np.sin(vmap(function, x)), x)[0]

    expected = differences(lambda x: np.sin(looped(function, x)).sum(), x)
    assert_close(run(model_of(both, sr.TensorSpec((None, None, 3), x.dtype)), x), (expected,) * 2)


def test_gradients_of_a_shared_weight_for_each_example():
    x, spec = normal(2, 4, 3), sr.TensorSpec((None, None, 3), "float64")
    model = model_of(
        lambda x, w: without_the_scan(vmap(lambda row: sr.gradients(recurrence(row, w), w)[0], x)),
        spec,
        W,
    )
    expected = looped(lambda row: differences(lambda w: recurrence(row, w).sum(), W), x)
    assert_close(run(model, x, W), expected)


def test_clipped_gradients_of_a_linear_layer():
    def clipped(each):
        return (each / np.maximum(np.sqrt((each**2).sum((1, 2), keepdims=True)), 1)).mean(0)

    x, w = normal(64, 32), normal(32, 48)
    model = model_of(
        lambda x, w: clipped(vmap(lambda row: sr.gradients(np.sin(row @ w), w)[0], x)), x, w
    )
    assert_close(run(model, x, w), clipped(x[:, :, None] * np.cos(x @ w)[:, None]), 1e-9)


def test_jacobian_and_hessian_with_an_open_length():
    def function(x):
        return np.cumsum(np.tanh(x[::-1]) * x.max())[1:] * x[np.array([0, 0, 2])].prod()

    def derivatives(x):
        (gradient,) = sr.gradients(np.sin(function(x)), x)
        return without_the_scan(jacobian(function(x), x)), without_the_scan(jacobian(gradient, x))

    def slope(x):
        return differences(lambda x: np.sin(function(x)).sum(), x, 1e-4)

    model = open_model_of(derivatives, normal(3))
    for x in normal(3), normal(5):
        assert_close(run(model, x), (differences(function, x), differences(slope, x, 1e-4)))


def test_it_nests():
    def pairs(a, b):
        return vmap(lambda u: vmap(lambda v: u[v.argsort()] @ v - abs(u - v).max(), b), a)

    a, b = normal(4, 3), normal(2, 3)
    expected = [[u[v.argsort()] @ v - abs(u - v).max() for v in b] for u in a]
    assert_close(run(open_model_of(lambda *xs: without_the_scan(pairs(*xs)), a, b), a, b), expected)


@pytest.mark.parametrize("shared", [None, 0, 1])
@pytest.mark.parametrize("left", [(3,), (4, 3), (2, 4, 3)])
@pytest.mark.parametrize("right", [(3,), (3, 5), (2, 3, 5)])
def test_products_of_every_rank(left, right, shared):
    graph, arrays = sr.Graph(), [normal(6, *left), normal(6, *right, seed=1)]
    if shared is not None:
        arrays[shared][:] = arrays[shared][0]
    a, b = map(graph.constant, arrays)
    y = vmap(lambda u, v: (a[0] if shared == 0 else u) @ (b[0] if shared == 1 else v), a, b)
    assert_close(y.const_value, looped(np.matmul, *arrays))
    if (shared, len(left), len(right)) in [(1, 1, 2), (0, 2, 1)]:
        (product,) = (each for each in ancestors([y]) if type(each.operator) is MatMulOperator)
        assert [x.ndim for x in product.inputs] == [2, 2]


@pytest.mark.parametrize("chosen", [(0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)])
def test_updates(chosen):
    graph, indices = sr.Graph(), np.array([[0, -1, 0], [2, 1, 3]])
    stacks = [normal(2, 5, 4), indices, normal(2, 3, seed=1)]
    stacks = [x if i in chosen else x[[0, 0]] for i, x in enumerate(stacks)]
    symbols = [*map(graph.constant, stacks)]

    def updated(*rows):
        x, indices, value = (rows[i] if i in chosen else symbols[i][0] for i in range(3))
        return UpdateSliceOperator([1, 1], [3, 4])(PutOperator(1)(x, indices, value), value)

    def assigned(x, indices, value):
        x = x.copy()
        x[:, indices] = value
        x[1:3, 1:4] = value
        return x

    assert_close(without_the_scan(vmap(updated, *symbols)).const_value, looped(assigned, *stacks))


def test_an_index_does_not_reach_into_the_next_row():
    x, indices = normal(2, 3), np.array([3, 0])
    with pytest.raises(sr.InputError, match="3"):
        run(model_of(lambda *xs: vmap(lambda row, i: row[i], *xs), x, indices), x, indices)


def test_a_users_operator_sees_one_row_at_a_time():
    class Centred(sr.Operator):
        def infer(self, x):
            return [x]

        def forward(self, x):
            return [x - x.mean()]

        def backward(self, inputs, outputs, upstream):
            return [upstream[0] - upstream[0].mean()]

    def both(x):
        y = vmap(lambda row: Centred()(row) ** 2, x)
        return y, sr.gradients(y, x)[0]

    x = normal(4, 3)
    centred = x - x.mean(1, keepdims=True)
    assert_close(run(open_model_of(both, x), x), (centred**2, 2 * centred))


@pytest.mark.parametrize(
    "draw",
    [
        lambda row: F.random_uniform([64]),
        lambda row: F.glorot_uniform([8, 8], seed=1),
        lambda row: F.dropout(np.ones(64), training=True)[0],
        lambda row: F.scan(lambda c, _: (c + F.random_normal([4]), c), np.zeros(4, "f"), row)[0],
        lambda row: F.cond(row.shape[0] > 0, lambda: F.random_normal([4]), lambda: np.ones(4, "f")),
    ],
)
def test_each_row_draws_its_own_numbers(draw):
    x = np.zeros((5, 2), "float32")
    assert len(np.unique(run(open_model_of(lambda x: vmap(draw, x), x), x), axis=0)) == 5


def test_the_bounds_of_a_draw_may_differ_between_rows():
    def draw(low):
        return F.random_integers([50, 2], low, low + 3) + F.random_uniform([50, 2], low, low + 0.5)

    lows = np.array([0, 10, 20])
    y = run(open_model_of(lambda x: without_the_scan(vmap(draw, x)), lows), lows)
    assert [sorted({*row.astype(int).flat}) for row in y] == (2 * lows[:, None] + range(3)).tolist()


def seeded_draws(seed, x):
    walk = F.scan(lambda c, row: (c, row * F.random_normal([], seed=seed)), None, x)[1]
    chosen = F.cond(x[0] > 0, lambda: x * F.random_uniform([8], seed=seed), lambda: walk)
    return walk + chosen + F.dropout(x, training=True, seed=seed)[0] + F.random_normal(8, seed=seed)


def seeded_draws_of_a_ragged_row(seed, x):
    """Python interprets the scan over these rows."""
    return seeded_draws(seed, x) + x[x > 0].sum()


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("function", [seeded_draws, seeded_draws_of_a_ragged_row])
def test_a_traced_seed_draws_what_the_plain_call_does(is_shared, function, tmp_path):
    seeds, x = np.array([7, 7, 7] if is_shared else [7, 8, 7]), abs(normal(3, 8)) * [[1], [-1], [1]]

    def whole(seeds, x):
        return vmap(lambda seed, row: function(seeds[0] if is_shared else seed, row), seeds, x)

    plain, model = model_of(function, seeds[0], x[0]), model_of(whole, seeds, x)
    model.save(tmp_path / "model.onnx")
    expected = looped(lambda *rows: run(plain, *rows), seeds, x)
    for each in model, sr.load(tmp_path / "model.onnx"):
        assert_close(run(each, seeds, x), expected)


def test_a_formula_with_a_shape_of_its_own_is_the_same_in_each_row():
    ramp = FormulaOperator([argument(0, INT64) * position()], (4,))
    y = vmap(ramp, sr.Graph().constant([2, 3]))
    assert_close(y.const_value, np.outer([2, 3], range(4)))


def test_a_gradient_uses_the_draws_of_its_own_row():
    def masks(row):
        y = F.scan(lambda c, x: (c, F.dropout(x, training=True)[0]), None, row)[1]
        return [y, *sr.gradients(y, row)]

    x = np.ones((3, 4, 16))
    assert_close(*run(open_model_of(lambda x: tuple(vectorized(masks, [x])), x), x))


def test_it_is_saved_as_ordinary_nodes(tmp_path):
    names, x = ["scan", "indices of its own", "branch on a value"], normal(5, 4, 3)
    functions, path = [FUNCTIONS[name][0] for name in names], tmp_path / "model.onnx"
    spec = sr.TensorSpec(("rows", "n", 3), "float64")
    model_of(lambda x: tuple(vmap(function, x) for function in functions), spec).save(path)
    expected = tuple(looped(function, x) for function in functions)
    assert_close(run(sr.load(path), x), expected)
    assert_close(tuple(onnxruntime.InferenceSession(path).run(None, {"x0": x})), expected)


def test_unequal_lengths_are_refused():
    with pytest.raises(sr.InputError, match="one length, not 2 and 3"):
        model_of(lambda a, b: vmap(np.add, a, b), (2,), (3,))
    with pytest.raises(sr.InputError, match="a scalar has no axis"):
        model_of(lambda a: vmap(np.sin, a), ())
    for function in np.add, lambda a, b: a:
        model = open_model_of(lambda a, b: vmap(function, a, b), normal(3), normal(3))  # noqa: B023
        with pytest.raises(sr.InputError, match="one length"):
            run(model, normal(3), normal(1))


def test_results_of_different_shapes_are_refused():
    x = np.array([[1.0, -1], [1, 1]])
    with pytest.raises(sr.InputError, match=r"vmap.*cannot stack.*\(2,\) on \(1,\)"):
        run(model_of(lambda x: vmap(lambda row: row[row > 0], x), x), x)
