"""Loops, against Python's own on arrays and against the same loops unrolled into nodes."""

import collections
import pickle
import re
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.graph.control import all_operations
from serrano_py.graph.scans import ScanOperator
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import interpret

RNG = np.random.default_rng(0)
W, TABLE = RNG.standard_normal((3, 3)) / 2, RNG.standard_normal((7, 3))


def unrolled(step, carry, xs, reverse=False):
    ys = {}
    for index in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[index] = step(carry, xs[index])
    return carry, F.stack([ys[index] for index in sorted(ys)])


def nested(scan, w, h, x):
    row, rows = scan(lambda row, each: (F.tanh(row @ w + each),) * 2, x[0], h)
    return rows + row, rows * x


#: Each is given the scan to use, a weight, the carry and a row.
STEPS = {
    "weight on the right": lambda _, w, h, x: (F.tanh(h @ w + x), h * x),
    "weight on the left": lambda _, w, h, x: (F.tanh(w @ h.T).T * x, w @ x[0]),
    "weight used in many ways": lambda _, w, h, x: (F.tanh(h @ w.T @ w + w[0]), x @ F.sin(w) @ w),
    "layer": lambda _, w, h, x: (F.tanh(F.fully_connected(h + x, w, w[1])), h),
    "lookup": lambda _, w, h, x: (h * w[F.argmax(x, 1)[:, 0]], w[:, F.argmax(x[0], 0)]),
    "passed through": lambda _, w, h, x: (h, w),
    "carry ignored": lambda _, w, h, x: (x, x.sum()),
    "branch": lambda _, w, h, x: (F.cond(x.sum() > 0, lambda: h @ w, lambda: h * x), h),
    "length that data decides": lambda _, w, h, x: (
        h + (x[F.nonzero(x[:, 0] > 0)[0]] @ w).sum(),
        h,
    ),
    "nested": nested,
}


def derivatives(scan, step, length, reverse):
    """A graph of results, and of their first and second derivatives."""
    graph = sr.Graph()
    xs, h = graph.input("xs", (length, 2, 3), "float64"), graph.input("h", (2, 3), "float64")
    w = graph.parameter("w", W)
    last, ys = scan(lambda h, x: step(scan, w, h, x), h, xs, reverse)
    first = sr.gradients(F.sin(last).sum() + F.sin(ys).sum(), [xs, h, w])
    second = sr.gradients(sum((g * g).sum() for g in first), [xs, h, w])
    for index, y in enumerate([last, ys, *first, *second]):
        graph.output(f"y{index}", y)
    return graph


def interpreted(graph, feeds):
    return interpret(list(graph.outputs.values()), {graph[name]: x for name, x in feeds.items()})


def feeds_of(length):
    return {"xs": RNG.standard_normal((length, 2, 3)), "h": RNG.standard_normal((2, 3))}


def assert_same(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-8, 1e-10, strict=True)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_values_and_two_derivatives_are_those_of_the_unrolled_loop(step, reverse):
    feeds = feeds_of(3)
    expected = interpreted(derivatives(unrolled, step, 3, reverse), feeds)
    assert_same(interpreted(derivatives(F.scan, step, "time", reverse), feeds), expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_model_takes_any_length_and_is_saved_with_its_gradients(reverse, tmp_path):
    step, path = STEPS["weight on the right"], tmp_path / "model.onnx"
    model = sr.Model(pickle.loads(pickle.dumps(derivatives(F.scan, step, "time", reverse))))
    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    loaded, session = sr.load(path), onnxruntime.InferenceSession(path)
    for length in (4, 1):
        feeds = feeds_of(length)
        expected = interpreted(derivatives(unrolled, step, length, reverse), feeds)
        assert_same(model.run(feeds).values(), expected)
        assert_same(session.run(None, feeds), expected)
    feeds = feeds_of(4)
    graph = derivatives(unrolled, step, 4, reverse)
    (slope,) = sr.gradients(graph["y1"], [graph["w"]])
    assert_same([loaded.grad(feeds, "y1", ["w"])[1]["w"]], [slope.eval(feeds)])

    feeds = feeds_of(0)
    last, ys, for_xs, for_h, for_w, *_ = model.run(feeds).values()
    expected = [feeds["h"], feeds["xs"], feeds["xs"], np.cos(feeds["h"]), 0 * W]
    assert_same([last, ys, for_xs, for_h, for_w], expected)


def test_the_way_back_handles_nothing_of_the_size_of_a_weight():
    graph = sr.Graph()
    tokens = graph.input("tokens", ("time", "batch"), "int64")
    table, w = graph.parameter("table", TABLE), graph.parameter("w", W)
    h = F.zeros((tokens.shape[1], 3), "float64")
    last, _ = F.scan(lambda h, x: (F.tanh(h @ w + table[x]), None), h, tokens)
    operations = ancestors(sr.gradients(last, [table, w]))
    (back,) = [each for each in operations if getattr(each.operator, "reverse", False)]
    assert back.operator.carried == 1
    inner = list(all_operations(back.operator.body.operations))
    made = {
        each.operator._operator_kind
        for each in inner
        if each.outputs[0].spec.shape in [(3, 3), (7, 3)]
    }
    assert made == {"Transpose"}
    assert sum(each.operator._operator_kind == "MatMul" for each in inner) == 1


def test_pruning_keeps_the_carried_values_that_a_wanted_output_reads():
    graph = sr.Graph()
    xs, unread = graph.input("xs", (4,)), graph.input("unread", ())
    (a, _, _), _ = F.scan(
        lambda c, x: ((c[0] + c[2], c[1] * unread, c[2] * x[1]), c[1] + x[0]), (0.0,) * 3, (xs, xs)
    )
    op, inputs, outputs = a.operation.operator.pruned([0])
    assert isinstance(op, ScanOperator) and (op.carried, op.scanned) == (2, 1)
    assert (inputs, outputs) == ([0, 2, 4], [0, 2])


@pytest.mark.parametrize("length", [1, 6])
def test_the_gradient_meets_the_draws_of_the_way_forward(length):
    graph = sr.Graph(seed=0)
    xs = graph.input("xs", ("time", 40))
    _, ys = F.scan(lambda _, x: ((), F.dropout(x, 0.5)[0]), (), xs)
    graph.output("ys", ys)
    outputs, grads = sr.Model(graph).grad({"xs": np.ones((length, 40))}, "ys", ["xs"])
    np.testing.assert_array_equal(grads["xs"], outputs["ys"])
    assert len(np.unique(outputs["ys"], axis=0)) == length and set(grads["xs"].flat) == {0, 2}


def test_a_scan_in_a_branch_keeps_no_draws_without_a_gradient():
    def walk():
        return F.scan(lambda c, x: (c + x * F.random_normal(c.shape), ()), start, xs)[0]

    graph = sr.Graph()
    xs, start = graph.input("xs", ("time",)), graph.input("start", (20_000,))
    graph.output("end", F.cond(xs[0] > 0, walk, lambda: start))
    model, feeds = sr.Model(graph), {"xs": np.ones(400, "f4"), "start": np.zeros(20_000, "f4")}
    model.run(feeds | {"xs": np.ones(2)})
    tracemalloc.start()
    try:
        assert model.run(feeds)["end"].std() == pytest.approx(20, rel=0.05)
        assert tracemalloc.get_traced_memory()[1] < 400 * 20_000  # a quarter of all the draws
    finally:
        tracemalloc.stop()


def test_shapes_follow_from_named_axes_even_without_an_iteration():
    graph = sr.Graph()
    xs = graph.input("xs", ("time", "batch"))
    n = 3 * xs.shape[1]
    _, (same, twice, thrice) = F.scan(lambda c, x: (c, (x, F.concat([x, x]), F.ones(n))), 0, xs)
    assert thrice.eval({"xs": np.zeros((0, 3))}).shape == (0, 9)
    assert same.shape == ("time", "batch")
    assert twice.eval({"xs": np.zeros((0, 3))}).shape == (0, 6)


def both_ways(loop, array):
    """The leaves of `loop(array)`, at once and through a graph."""
    graph = sr.Graph()
    for index, y in enumerate(loop(graph.input("x", [None] * array.ndim, array.dtype))):
        graph.output(f"y{index}", y)
    return [list(loop(array)), list(sr.Model(graph).run({"x": array}).values())]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
@pytest.mark.parametrize("length", [0, 4])
def test_an_initial_number_takes_the_dtype_that_an_iteration_gives_it(dtype, length):
    x = np.arange(length, dtype=dtype)
    for total, sums in both_ways(lambda x: F.scan(lambda c, x: (c + x,) * 2, 0, x, True), x):
        np.testing.assert_array_equal(total, x.sum(dtype=dtype), strict=True)
        np.testing.assert_array_equal(sums, x[::-1].cumsum(dtype=dtype)[::-1], strict=True)


def test_tuples_keep_their_form():
    Pair = collections.namedtuple("Pair", ["count", "rest"])

    def loop(x):
        def step(carry, rows):
            return Pair(carry.count + 1, (carry.rest[0] + rows[0] * rows[1], 7)), (None, rows[1])

        last, (nothing, ys) = F.scan(step, Pair(0, (np.float64(1), np.int8(0))), (x, [4, 5, 6]))
        assert nothing is None
        return last.count, *last.rest, ys

    for results in both_ways(loop, np.array([1.0, 2, 3])):
        assert_same(results, [np.int64(3), np.float64(33), np.int8(7), np.array([4, 5, 6])])


def test_loops_over_arrays_may_read_symbols():
    n = sr.Graph().input("n", (), "int64")
    assert F.scan(lambda c, x: (c + n * x, None), 0, np.arange(4))[0].eval({"n": 2}) == 12
    assert F.while_loop(lambda c: c < n, lambda c: c + 3, 0).eval({"n": 7}) == 9
    assert F.while_loop(lambda c: c < 7, lambda c: c + n, 0).eval({"n": 2}) == 8


def doubling(x):
    """Doubles x and its length until its sum passes 20."""
    return F.while_loop(
        lambda c: c[0].sum() <= 20, lambda c: (np.concatenate([c[0], 2 * c[0]]), c[1] + 1), (x, 0)
    )


@pytest.mark.parametrize(("x", "y", "iterations"), [([3], [3, 6, 6, 12], 2), ([21], [21], 0)])
def test_while_loop(x, y, iterations, tmp_path):
    x, path, graph = np.float32(x), tmp_path / "model.onnx", sr.Graph()
    for index, result in enumerate(doubling(graph.input("x", (1,)))):
        graph.output(f"y{index}", result)
    sr.Model(graph).save(path)
    saved = [onnxruntime.InferenceSession(path).run(None, {"x": x})]
    saved.append(sr.load(path).run({"x": x}).values())
    for results in both_ways(doubling, x) + saved:
        assert_same(results, [np.float32(y), np.int64(iterations)])


def test_a_path_that_is_not_asked_for_needs_no_gradient():
    graph = sr.Graph()
    xs, w = graph.input("xs", ("time",)), graph.parameter("w", np.float32(2))

    def step(carry, x):
        small = F.while_loop(lambda v: v > 1, lambda v: v / 2, carry[0] + x)
        return (small, carry[2], carry[1] + w * small), None

    (_, a, b), _ = F.scan(step, (0.0, 0.0, 0.0), xs)
    assert sr.gradients(a + 10 * b, [w])[0].eval({"xs": [3, 1]}) == 0.75 + 10 * 0.875


def test_while_loop_has_no_gradient():
    x = sr.Graph().input("x", (1,))
    with pytest.raises(sr.ModelError, match=r"Loop has no gradient.*F\.scan"):
        sr.gradients(doubling(x)[0], [x])


@pytest.mark.parametrize(
    "loop",
    [
        lambda n, x: F.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] + 1), (0, x))[1],
        lambda n, x: F.scan(lambda c, _: (c + 1, c), x, F.range(n))[0],
    ],
    ids=["while_loop", "scan"],
)
def test_a_loop_that_keeps_nothing_does_not_grow(loop):
    graph, x = sr.Graph(), np.zeros(10_000, np.float32)
    graph.output("y", loop(graph.input("n", (), "int64"), graph.input("x", x.shape)))
    model = sr.Model(graph)
    model.run({"n": 2, "x": x})
    tracemalloc.start()
    try:
        assert (model.run({"n": 300, "x": x})["y"] == 300).all()
        assert tracemalloc.get_traced_memory()[1] < 30 * x.nbytes
    finally:
        tracemalloc.stop()


MISTAKES = {
    "from float32 (3,) to float32 (6,)": lambda x: F.scan(
        lambda c, _: (np.concatenate([c, c]), None), x[0], x
    ),
    "from float32 (3,) to int64 (3,)": lambda x: F.scan(
        lambda c, _: (c.astype("int64"), None), x[0], x
    ),
    "from float32 () to float32 (3,)": lambda x: F.scan(lambda c, x: (c + x, None), 0.0, x),
    "must return a pair": lambda x: F.scan(lambda c, x: c + x, x[0], x),
    "starts as tensor, and an iteration returns (tensor, tensor)": lambda x: F.scan(
        lambda c, x: ((c, x), x), x[0], x
    ),
    "one length, not (2, 3) and (3,)": lambda x: F.scan(lambda c, x: (c, c), 0, (x, x[0])),
    "one length, not ()": lambda x: F.scan(lambda c, x: (c, c), 0, x.sum()),
    "holds no tensor": lambda x: F.scan(lambda c, x: (c, c), x, ()),
    "cannot stack": lambda x: F.scan(lambda c, x: (c, F.nonzero(x)), 0, x)[::-1],
    "step is a callable": lambda x: F.scan(x, x, x),
    "are callables": lambda x: F.while_loop(x, x, x),
    "condition of while_loop": lambda x: F.while_loop(lambda c: c > 0, lambda c: c, x),
    "changes a carried value": lambda x: F.while_loop(lambda c: True, lambda c: c[0], x),
}


@pytest.mark.parametrize(("message", "loop"), MISTAKES.items(), ids=MISTAKES)
@pytest.mark.parametrize("shape", ["array", (2, 3), (None, None)], ids=str)
def test_mistakes_are_named(message, loop, shape):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)

    def run():
        if shape == "array":
            return loop(x)
        graph = sr.Graph()
        graph.output("y", loop(graph.input("x", shape))[0])
        return sr.Model(graph).run({"x": x})

    is_exact = shape != (None, None)  # a message from before the run has no numbers for those
    with pytest.raises(sr.InputError, match=re.escape(message if is_exact else message[:12])):
        run()


def test_a_scan_of_arrays_checks_like_iterations_once(monkeypatch):
    checks = []
    monkeypatch.setattr("serrano_py.graph.scans.check_carried", lambda *specs: checks.append(specs))
    xs = RNG.standard_normal((50, 3))
    _, totals = F.scan(lambda total, x: (total + x,) * 2, np.zeros(3), xs)
    np.testing.assert_array_equal(totals, xs.cumsum(0))
    assert len(checks) == 1


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda x: (x[:2], x), "changes a carried value"),
        (lambda x: (x.astype(np.float32), x), "changes a carried value"),
        (lambda x: ((x, x), x), "the carry starts as tensor"),
        (lambda x: (x, x[:2]), "shapes differ"),
    ],
)
def test_a_scan_of_arrays_notices_a_change_in_a_late_iteration(late, message):
    xs = np.arange(30.0).reshape(10, 3)
    with pytest.raises(sr.InputError, match=message):
        F.scan(lambda _, x: late(x) if x[0] == 21 else (x, x), xs[0], xs)
