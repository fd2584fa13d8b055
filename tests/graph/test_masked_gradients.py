"""Gradients where a zero meets an infinity or a NaN."""

import numpy as np
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.checking import (
    assert_close,
    kinds_of_steps,
    layer_norm,
    model_of,
    normal,
    run,
    softmax,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAN, INF = np.nan, np.inf


def derivative(function, order=1):
    def differentiated(x):
        y = function(x)
        for _ in range(order):
            (y,) = sr.gradients(y, [x])
        return y

    return differentiated


def assert_gives(function, x, expected):
    x = np.array(x, float)
    for optimize in (True, False):
        assert_close(run(model_of(function, x, optimize=optimize), x), expected, 1e-12)


def as_one_formula(function):
    class Whole(sr.ElementwiseOperator):
        def formula(self, x):
            return function(x)

    return Whole()


@pytest.mark.parametrize("spelt", [as_one_formula, lambda function: function], ids=["one", "nodes"])
@pytest.mark.parametrize(
    ("function", "x", "first", "second"),
    [
        (
            lambda x: F.where(x > 0, F.sqrt(x), 0),
            [-1, 0, NAN, 4],
            [0, 0, 0, 1 / 4],
            [0, 0, 0, -1 / 32],
        ),
        (lambda x: F.where(x > 0, x * F.log(x), x), [-1, 0, 1], [1, 1, 1], [0, 0, 1]),
        (lambda x: F.where(x < 9, F.exp(x * x), x), [0, 1e3], [0, 1], [2, 0]),
        (lambda x: F.where(x != 0, 1 / x, 0), [0, 2], [0, -1 / 4], [0, 1 / 4]),
        (lambda x: F.max(F.log(x), -5), [0, 2], [0, 1 / 2], [0, -1 / 4]),
        (lambda x: F.min(1 / x, 5), [0, 2], [0, -1 / 4], [0, 1 / 4]),
        (lambda x: F.clamp(F.log(x), -5, 5), [0, 2], [0, 1 / 2], [0, -1 / 4]),
        (lambda x: F.relu(F.log(x)), [0, 2], [0, 1 / 2], [0, -1 / 4]),
        (lambda x: F.sqrt(F.relu(x)), [-1, 4], [0, 1 / 4], [0, -1 / 32]),
        (lambda x: F.sqrt(F.max(x, 0)), [-1, 0, 4], [0, 0, 1 / 4], [0, 0, -1 / 32]),
        (lambda x: F.log(F.where(x > 0, x, -1)), [-1, 2], [0, 1 / 2], [0, -1 / 4]),
        # The first derivative is 0 without any mask.
        (lambda x: (F.exp(x) - 1) ** 2, [0], [0], [2]),
        (lambda x: F.sin(x) * F.tanh(x), [0], [0], [2]),
        (lambda x: F.cos(F.sin(x)), [0], [0], [-1]),
        # The result is NaN, or has a pole.
        (F.sqrt, [-1, 0], [NAN, INF], [NAN, -INF]),
        (lambda x: F.relu(F.sqrt(x)), [-1], [NAN], [NAN]),
        (lambda x: F.max(F.sqrt(x), 1), [-1], [NAN], [NAN]),
        (lambda x: abs(F.sqrt(x)), [-1], [NAN], [NAN]),
        (lambda x: F.sqrt(x) * 0, [-1], [NAN], [NAN]),
        (lambda x: x * x * NAN, [0], [NAN], [NAN]),
    ],
)
def test_elementwise(spelt, function, x, first, second):
    assert_gives(derivative(spelt(function)), x, first)
    assert_gives(derivative(spelt(function), 2), x, second)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: F.sqrt(x)[2:], [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: F.sqrt(x)[[2, 2]], [-1, 0, 4], [0, 0, 0.5]),
        (lambda x: F.sqrt(x)[x > 0], [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: F.log(x).max(), [0, 4], [0, 0.25]),
        (lambda x: F.top_k(F.log(x), 1)[0], [0, 4], [0, 0.25]),
        (lambda x: F.sqrt(x).max(), [-1, 4], [NAN, 0]),
        (lambda x: x.prod(1)[1], [[NAN, 2], [3, 4]], [[0, 0], [4, 3]]),
        (lambda x: (F.log(x[0]) @ x[1].reshape(2, 1))[:0], [[0, -1], [3, 4]], [[0, 0], [0, 0]]),
        (lambda x: (x @ x.T)[0, 0], [[1, 2], [NAN, INF]], [[2, 4], [0, 0]]),
        (lambda x: (x[1:] @ x[0])[0], [[1, 2], [3, 4], [NAN, 0]], [[3, 4], [1, 2], [0, 0]]),
        (lambda x: (x[0] @ x[1:].T)[0], [[1, 2], [3, 4], [NAN, 0]], [[3, 4], [1, 2], [0, 0]]),
        (lambda x: (x[1:] @ x[0])[1], [[1, 2], [3, 4], [NAN, 0]], [[NAN, 0], [0, 0], [1, 2]]),
    ],
)
def test_what_a_selection_left_out(function, x, expected):
    assert_gives(derivative(function), x, expected)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.sqrt((x * x).sum(-1)),
        lambda x: (abs(x) ** 2).sum(-1) ** 0.5,
        lambda x: F.sqrt(F.square_difference(x, 0).sum(-1)),
        lambda x: as_one_formula(lambda x: F.sqrt(x * x * 2) / 2**0.5)(F.sqrt((x**2).sum(-1))),
    ],
)
def test_a_norm_is_flat_at_zero(norm):
    assert_gives(derivative(norm), [[0, 0], [3, 4], [NAN, 0]], [[0, 0], [0.6, 0.8], [NAN, NAN]])


#: Each has a slope at the first of its points that is not 0, and is smooth at the second.
INDETERMINATE = [
    (lambda x: F.cos(F.sqrt(x)), [0, 4]),
    (lambda x: F.sqrt(2 * x - 2) ** 2, [1, 4]),
    (lambda x: F.sqrt(x) * x**0.5, [0, 4]),
    (lambda x: F.cos(F.acos(x)), [1, 0.5]),
    (lambda x: F.exp(F.log(x)), [0, 4]),
    (lambda x: F.atan(1 / x), [0, 4]),
    (lambda x: F.where(x < 9, F.cosh(F.sqrt(x * x - 1)), 0), [1, 4]),
]
ON_TENSORS = [
    (lambda x: np.cbrt(x) ** 3, [0, 4]),
    (lambda x: np.cbrt(x**3), [0, 4]),
    (lambda x: F.conv1d(np.sqrt(x)[None, None], np.ones((1, 1, 1))) ** 2, [0, 4]),
    (lambda x: np.sqrt(x)[:, None].sum(1) ** 2, [0, 4]),
    (lambda x: (np.eye(2) @ np.sqrt(x)) ** 2, [0, 4]),
    (lambda x: np.cos(np.sqrt(x).cumsum()[:1]) + x[1], [0, 4]),
    (lambda x: np.cos(np.sort(np.sqrt(x))), [0, 4]),
    (lambda x: np.cos(np.split(np.pad(np.sqrt(x), 1), 2)[0]) + x[1], [0, 4]),
    (lambda x: np.cos(np.sqrt(x @ np.eye(2))[:1]) + x[1], [0, 4]),
    (lambda x: F.scan(lambda c, x: (c + np.cos(np.sqrt(x)), None), np.float64(0), x)[0], [0, 4]),
]


def in_a_branch(function, x):
    return F.cond(x.sum() > 0, lambda: function(x), lambda: x)


def in_a_scan(function, x):
    return F.scan(lambda c, x: (c, function(x)), np.float64(0), x)[1]


def summed_in_a_scan(function, x):
    """The body reads `x` from outside."""
    return F.scan(lambda c, _: (c + function(x), None), np.zeros(2), x)[0]


def carried(first, second, x):
    """`first` is applied in one iteration, and `second` in the next."""
    steps = np.array([True, False])
    return F.scan(lambda c, is_first: (np.where(is_first, first(c), second(c)), None), x, steps)[0]


class Twice(sr.Operator):
    def infer(self, x):
        return [x]

    def forward(self, x):
        return [2 * x]

    def backward(self, inputs, outputs, upstream):
        return [2 * upstream[0]]


EDGES = [in_a_branch, in_a_scan, summed_in_a_scan]
ACROSS_AN_EDGE = [
    *((lambda x, edge=edge: np.cos(edge(np.sqrt, x)), [0, 4]) for edge in EDGES),
    *((lambda x, edge=edge: edge(np.cos, np.sqrt(x)), [0, 4]) for edge in EDGES),
    *((lambda x, edge=edge: np.cos(edge(np.negative, np.sqrt(x))), [0, 4]) for edge in EDGES),
    (lambda x: np.cos(in_a_branch(lambda x: in_a_scan(np.sqrt, x), x)), [0, 4]),
    (lambda x: carried(np.sqrt, np.cos, x), [0, 4]),
    (lambda x: np.cos(np.sqrt(np.cbrt(in_a_scan(lambda x: x**3, x)))), [0, 4]),
    (lambda x: np.cos(in_a_scan(lambda x: np.sqrt(np.cbrt(x)), x**3)), [0, 4]),
    (lambda x: np.cos(np.sqrt(x) @ np.diag([1.0, 2.0]))[:1] + x[1], [0, 4]),
    (lambda x: np.cos(np.sqrt(x)[:1] @ np.array([[1.0, -1.0, 3.0]]))[:2] + x[1], [0, 4]),
    (lambda x: (np.sqrt(x)[:, None] @ np.sqrt(x)[None])[0, 0] + x[1], [0, 4]),
    (lambda x: np.linalg.det(np.sqrt(x)[:, None, None] * np.eye(2))[0] + x[1], [0, 4]),
    (lambda x: np.cos(np.linalg.solve(np.eye(2), np.sqrt(x))), [0, 4]),
    (lambda x: np.cos(F.scatter_nd(x * 0, np.array([[1], [0]]), np.sqrt(x))), [0, 4]),
    (lambda x: np.cos(Twice()(np.sqrt(x))), [0, 4]),
    (lambda x: F.softmax(np.stack([np.log(x), x], -1))[:, 0], [0, 4]),
]


@pytest.mark.parametrize("edge", EDGES)
def test_a_mask_holds_across_an_edge(edge):
    def masked(x):
        return np.where(x > 0, np.cos(x), 0)

    slope = -np.sin(2) / 4 * (2 if edge is summed_in_a_scan else 1)
    assert_gives(derivative(lambda x: edge(masked, np.sqrt(x))), [0, 4], [0, slope])
    assert_gives(derivative(lambda x: edge(np.cos, np.sqrt(x))[1]), [0, 4], [0, slope])
    assert_gives(derivative(lambda x: edge(lambda x: masked(np.sqrt(x)), x)), [0, 4], [0, slope])


@pytest.mark.parametrize("edge", EDGES)
def test_a_distance_is_flat_between_equal_points_across_an_edge(edge):
    def kernel(distance):
        return np.exp(-(distance**2))

    n = 2 if edge is summed_in_a_scan else 1
    root_inside = derivative(lambda x: kernel(edge(np.sqrt, (x - 1) ** 2) / n))
    square_inside = derivative(lambda x: kernel(np.sqrt(edge(np.square, x - 1) / n)))
    for slope in (root_inside, square_inside):
        assert_gives(slope, [1, 2], [0, -2 / np.e])


def test_the_root_of_a_carried_sum_of_squares_is_a_distance():
    def squares_before(x):
        return F.scan(lambda c, x: (c + x * x, np.sqrt(c)), np.float64(0), x)[1] ** 2

    assert_gives(derivative(squares_before), [0, 2, 3], [0, 4, 0])


@pytest.mark.parametrize("mask", [[True, False], [0, -INF]])
def test_attention_masks_a_pole_in_its_keys_and_values(mask):
    def attended(x):
        roots = np.sqrt(x)[:, None]
        return np.sin(F.attention(x[:, None], roots, roots, np.array(mask)))

    assert_gives(derivative(attended), [4, 0], [np.cos(2) / 2, 0])


def test_a_weight_of_zero_masks_a_pole():
    first_column = derivative(lambda x: (np.sqrt(x) @ np.array([[0.0, 1], [1, 1]]))[0])
    assert_gives(first_column, [0, 4], [0, 1 / 4])


def test_the_backward_of_a_layers_subclass_is_called_after_a_pole():
    class Straight(sr.operators.RMSNormOperator):
        def backward(self, inputs, outputs, upstream):
            return [3 * upstream[0]]

    assert_gives(derivative(lambda x: Straight()(np.log(x))), [1, 2], [3, 3 / 2])


def test_a_while_loop_after_a_pole_still_says_that_it_has_no_gradient():
    x = sr.Graph().input("x", (), "float64")
    y = F.while_loop(lambda y: y < 9, lambda y: 2 * y, np.log(x))
    with pytest.raises(sr.ModelError, match="has no gradient"):
        sr.gradients(y, [x])


def test_a_watched_branch_near_a_pole_tells_of_one_gradient_and_gives_the_same():
    heard = []

    class Listener:
        def operator_did_end_grads_computation(self, op, grads):
            heard.append(len(grads))

    def function(x):
        y = in_a_branch(np.sqrt, x)
        y.operation.operator.computation_delegate = Listener()
        return np.cos(y)

    assert_gives(derivative(function), [0, 4], [NAN, -np.sin(2) / 4])
    assert heard == [1, 1]


def test_a_mask_holds_across_iterations_and_products():
    expected = [0, -np.sin(2) / 4]
    assert_gives(derivative(lambda x: carried(np.sqrt, np.cos, x)[1]), [0, 4], expected)
    rows = derivative(lambda x: np.cos(np.sqrt(x)[:, None] @ np.ones((1, 1)))[1])
    assert_gives(rows, [0, 4], expected)


@pytest.mark.parametrize("edge", [in_a_branch, in_a_scan])
def test_second_derivatives_across_an_edge_near_a_pole(edge):
    curvature = derivative(lambda x: edge(np.sqrt, x) ** 3, 2)
    assert_gives(curvature, [1, 4], [3 / 4, 3 / 8])


@pytest.mark.parametrize(
    ("function", "x"),
    INDETERMINATE
    + ON_TENSORS
    + ACROSS_AN_EDGE
    + [(as_one_formula(f), x) for f, x in INDETERMINATE],
)
def test_zero_times_infinity_is_not_taken_for_zero(function, x):
    x = np.array(x, float)
    at_the_pole, elsewhere = run(model_of(derivative(function), x), x)
    assert np.isnan(at_the_pole)
    if not np.isnan(elsewhere):  # as it is behind a product
        above, below = (np.sum(function(np.array([x[1], x[1] + h]))) for h in (1e-6, -1e-6))
        assert elsewhere == pytest.approx((above - below) / 2e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.where(x > 0, F.cos(F.sqrt(x)), 0),
        lambda x: F.cos(F.sqrt(x))[1:],
        lambda x: (F.sqrt(x) * np.array([0.0, 1.0])) ** 2,
        lambda x: F.relu(F.sqrt(x) - 1) ** 2,
        lambda x: F.sqrt(x).max() ** 2,
        lambda x: np.sort(F.sqrt(x))[1] ** 2,
        lambda x: np.split(F.sqrt(x), 2)[1] ** 2,
        lambda x: x * F.sqrt(x),
    ],
)
def test_a_pole_that_the_objective_does_not_depend_on_adds_nothing(function):
    x = np.array([0.0, 4.0])
    assert run(model_of(derivative(function), x), x)[0] == 0


@pytest.mark.parametrize(
    "distance",
    [
        lambda x: np.sqrt(((x - 1) ** 2).sum()),
        lambda x: np.sqrt(((x - 1) * (x - 1)).sum()),
        lambda x: np.sqrt((x - 1) @ (x - 1)),
        lambda x: np.sqrt((x - 1) @ np.diag([2.0, 3.0]) @ (x - 1)),
        lambda x: np.sqrt(np.einsum("i,i", x - 1, x - 1)),
        lambda x: np.sqrt(np.einsum("i,ij,j", x - 1, np.diag([2.0, 3.0]), x - 1)),
        lambda x: np.sqrt((x - 1) ** 2 @ np.array([2.0, 3.0])),
        lambda x: np.sqrt(np.square(x - 1).cumsum()),
        lambda x: np.sqrt(np.maximum(x @ x - 2 * x.sum() + 2, 0)),
        lambda x: np.cbrt((abs(x - 1) ** 3).sum()),
        lambda x: np.hypot(x[0] - 1, x[1] - 1),
        lambda x: np.linalg.norm(x - 1),
    ],
)
def test_a_kernel_of_a_distance_is_flat_between_equal_points(distance):
    assert_gives(derivative(lambda x: np.exp(-(distance(x) ** 2))), [1, 1], [0, 0])


def test_the_norms_and_the_loss_of_a_network_need_no_care_for_poles(monkeypatch):
    def count():
        x = sr.Graph().input("x", ("n", 4))
        sr.gradients(-np.log(softmax(np.tanh(layer_norm(x)) / 3)).sum(), [x])
        return len(x.graph.operations)

    with_care = count()
    monkeypatch.setattr("serrano_py.graph.poles.pole_of", lambda y: None)
    assert with_care == count()


@pytest.mark.parametrize(
    ("node", "x", "expected"),
    [
        ("ReduceL2(x)", [0, 0, 0, 0], [0, 0, 0, 0]),
        ("ReduceL2(x)", [1e-30, 0, 0, 0], [0, 0, 0, 0]),  # the squares underflow
        ("ReduceL2(x)", [0, 3, 4, 0], [0, 0.6, 0.8, 0]),
        ("GlobalLpPool<p = 3>(x)", [0, 0, 0, 0], [0, 0, 0, 0]),
        ("LpPool<kernel_shape = [2]>(x)", [0, 0, 0, 3], [0, 0, 0, 1]),
        ("LpNormalization(x)", [0, 0, 0, 0], [1, -1, 1, -1]),
    ],
)
def test_onnx_norms_at_zero(node, x, expected):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    text = f"{header} m (float[1, 1, 4] x) => (float[1, 1, n] y) {{ y = {node} }}"
    model, feeds = sr.load(onnx.parser.parse_model(text)), {"x": np.float32([[x]])}
    signs = np.resize(np.float32([1, -1]), model.run(feeds)["y"].shape)
    assert_close(model.grad(feeds, of={"y": signs}, wrt=["x"])[1]["x"], [[expected]])


@pytest.mark.parametrize("clamp", ["Max", "Clip"])
def test_distances_that_an_exporter_spelt_as_a_product(clamp):
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
    m (double[2, 2] x) => (double[2, 2] y) <double zero = {{0}}> {{
        own = ReduceSumSquare<axes = [1]>(x)
        other = Transpose(own)
        transposed = Transpose(x)
        dots = MatMul(x, transposed)
        left = Sub(own, dots)
        right = Sub(other, dots)
        squares = Add(left, right)
        clamped = {clamp}(squares, zero)
        y = Sqrt(clamped) }}"""
    _, grads = sr.load(onnx.parser.parse_model(text)).grad({"x": [[0, 0], [3, 4]]}, "y", ["x"])
    assert_close(grads["x"], [[-1.2, -1.6], [1.2, 1.6]])


@pytest.mark.parametrize("normalize", [F.softmax, softmax])
def test_a_query_that_sees_no_key(normalize):
    def attend(x, mask):
        weights = normalize(x[: len(mask)] @ x.T + np.array(mask))
        return F.where(weights != weights, 0, weights) @ x

    x, seen = normal(2, 3, dtype="float64"), [[0.0, 0.0]]
    expected = run(model_of(derivative(lambda x: attend(x, seen)), x), x)
    assert_gives(derivative(lambda x: attend(x, [*seen, [-INF, -INF]])), x, expected)


#: Each keeps the rows of an (n, 4) tensor apart, and has a (4, 4) weight to use.
LAYERS = [
    lambda x, w: x @ w,
    lambda x, w: F.fully_connected(x, w, w[0]),
    lambda x, w: (w @ x.T).T,
    lambda x, w: F.tanh(x * w[0] + w[1]),
    lambda x, w: F.gelu(x) / (1 + x * x),
    lambda x, w: F.relu(x) + w[0],
    lambda x, w: F.softmax(x * w[0]),
    lambda x, w: F.log_softmax(x),
    lambda x, w: F.layer_norm(x, w[0], w[1]),
    lambda x, w: x * F.tanh(x).prod(-1, keepdims=True) - x.max(-1, keepdims=True),
    lambda x, w: x + F.softmax_cross_entropy(x, F.argmax(x, 1, False))[:, None],
    lambda x, w: F.attention(*[x.reshape(-1, 2, 2)] * 3, is_causal=True).reshape(-1, 4),
    lambda x, w: F.conv2d(x.reshape(-1, 1, 2, 2), w.reshape(4, 1, 2, 2)).reshape(-1, 4),
    lambda x, w: F.conv2d(x.reshape(-1, 4, 1, 1), w[0].reshape(4, 1, 1, 1), groups=4)[..., 0, 0],
]
MASKS = [
    lambda y: F.where(np.arange(5)[:, None] < 3, y, 0),
    lambda y: y[:3],
    lambda y: y[[2, 0, 1]],
    lambda y: y.T[:, :3],
    lambda y: F.split(y, 0, [3, 2])[0],
]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=3), st.sampled_from(MASKS), st.data())
def test_rows_that_are_left_out_might_as_well_be_absent(layers, mask, data):
    def derivatives(rows, mask):
        graph = sr.Graph()
        y = graph.input("x", rows.shape, "float64")
        w = graph.parameter("w", normal(4, 4, dtype="float64"))
        for layer in layers:
            y = layer(y, w)
        objective = (mask(y) ** 2).sum() + w.sum()
        for order in ("first", "second"):
            objective = graph.output(order, *sr.gradients(objective, [w])) ** 2
        return tuple(sr.Model(graph, optimize=optimize).run({"x": rows}).values())

    optimize, rows = data.draw(st.booleans()), normal(3, 4, dtype="float64")
    junk = data.draw(st.lists(st.sampled_from([NAN, INF, -INF, 0.0]), min_size=8, max_size=8))
    padded = np.concatenate([rows, np.reshape(junk, (2, 4))])
    expected = derivatives(rows, lambda y: y)
    assert np.isfinite(expected).all()
    assert_close(derivatives(padded, mask), expected, 1e-8)


def test_a_product_whose_rows_are_all_read_needs_no_step_to_clear_them():
    def steps(read):
        def function(x, a, b):
            return tuple(sr.gradients(read(F.relu(x @ a) @ b), [a]))

        arrays = normal(8, 4), normal(4, 4), normal(4, 2)
        return kinds_of_steps(model_of(function, *arrays), *arrays)

    assert len(steps(lambda y: y)) < len(steps(lambda y: y[:5])) - 1


@pytest.mark.parametrize("count", [2**17, 2049])
@pytest.mark.parametrize("reduce", [F.reduce_max, F.reduce_min, F.reduce_mean])
def test_float16_shares_of_more_elements_than_it_can_count(reduce, count):
    x = np.ones(count, np.float16)
    expected = np.full(count, 1 / count, np.float16)
    np.testing.assert_array_equal(run(model_of(derivative(reduce), x), x), expected, strict=True)


def test_a_float16_product_of_the_others_that_fits_though_the_whole_does_not():
    x = np.float16([300, 300])
    assert run(model_of(derivative(F.reduce_prod), x), x).tolist() == [300, 300]


def test_a_users_float16_gradient_is_summed_in_float32():
    class Shift(sr.Operator):
        def infer(self, x, b):
            return [x]

        def forward(self, x, b):
            return [x + b]

        def backward(self, inputs, outputs, upstream):
            return [upstream[0], upstream[0]]

    op = Shift(input_tensors=[np.ones((4096, 2), np.float16), np.ones(2, np.float16)])
    assert op.grad_compute()["input_1"].numpy().tolist() == [4096, 4096]
