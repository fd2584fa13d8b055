import json
import pickle

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.operators import LeakyReLUOperator

V = np.float32([0.5, -1, 2])


@pytest.fixture
def graph():
    return sr.Graph()


@pytest.fixture
def x(graph):
    return graph.input("x", ("n",), "float32")


class Mish(sr.ElementwiseOperator):
    def formula(self, x):
        return x * F.tanh(F.softplus(x))


class Twice(sr.Operator):
    def infer(self, x):
        return [x]

    def forward(self, x):
        return [x * 2]


@pytest.mark.parametrize(
    "text",
    [
        "x - (x - 1)",
        "x - x - 1",
        "x / (x * 2)",
        "-x ** 2",
        "(-x) ** 2",
        "(x ** 2) ** 3",
        "x ** -1.5",
        "-(x + 1)",
        "(x > 0) & (x != 2)",
        "x // 2 * x",
        "x @ x + 1",
        "exp(x) * leaky_relu(x, alpha=0.5)",
        "softmax(x, axis=0)",
        "where(x < 0, x, 0)",
    ],
)
def test_math_is_the_python_that_built_it(x, text):
    assert eval(text, {**vars(F), "x": x}).to_math() == text


def test_math_names_what_is_deeper(x):
    inner = x + 1
    y = np.sin(inner) * x
    assert y.to_math(0) == y.name
    assert y.to_math(2) == f"sin({inner.name}) * x"
    assert y.to_math(3) == "sin(x + 1) * x"


def test_math_of_formulas(x):
    assert Mish()(x + 1).to_math() == "(x + 1) * tanh(softplus(x + 1))"
    assert F.constant_subtract(x, 2).to_math() == "2 - x"
    assert sr.gradients(np.sin(x), [x])[0].to_math().endswith("* cos(x)")


def test_math_of_a_deep_graph_that_shares_everything_stays_short(x):
    for _ in range(3000):
        x = x + x
    assert len(x.to_math()) < 10_000


def test_what_is_constant(graph, x):
    c = graph.constant(V)
    np.testing.assert_array_equal((c * 2).sum().const_value, V.sum() * 2)
    np.testing.assert_array_equal(F.tile(c, [500]).const_value, np.tile(V, 500))
    stopped = c + 1
    stopped.operation.breakpoint = print
    changing = [
        c + x,
        c + graph.parameter("w", V),
        c + F.random_normal([3], graph=graph),
        F.dropout(c)[0],
        Twice()(c),
        stopped * 2,
    ]
    assert [(y.is_const, y.const_value) for y in changing] == [(False, None)] * len(changing)


def test_to_dict_is_strict_json(x):
    clamped = F.clamp(x, -np.inf, 2)
    shape = F.shape(x)
    reshaped = F.reshape(clamped, shape)
    described = [y.operation.to_dict() for y in (clamped, reshaped, x.astype("int8"))]
    first, second, third = json.loads(json.dumps(described, allow_nan=False))
    assert first == {
        "op": "Clamp",
        "name": clamped.name,
        "data_type": "float32",
        "inputs": ["x"],
        "attrs": {"min": "-inf", "max": 2},
    }
    assert second["attrs"]["shape"] == shape.name
    assert third["attrs"] == {"to": "int8"}


def test_set_input_infers_downstream_and_may_read_a_later_node(graph, x):
    y = x + 1
    z = y.sum(0)
    later = graph.input("m", (2, 1), "float64") * 2
    y.operation.set_input(1, later)
    assert (z.shape, z.dtype) == (("n",), np.float64)
    assert later.consumers == [y.operation]
    assert graph.operations.index(later.operation) < graph.operations.index(y.operation)
    np.testing.assert_allclose(z.eval({"x": V, "m": [[1], [2]]}), 2 * V + 6)


def test_an_edit_that_does_not_fit_changes_nothing(graph):
    a = graph.input("a", (2, 3), "float32")
    y = F.relu(a)
    z = y @ graph.constant(np.ones((3, 1), np.float32))
    with pytest.raises(sr.InputError, match="inner sizes"):
        y.operation.set_input(0, graph.input("b", (2, 4), "float32"))
    with pytest.raises(sr.InputError, match="depends on it"):
        y.operation.set_input(0, z)
    with pytest.raises(sr.InputError, match="no option"):
        y.operation.set_option("axis", 0)
    assert (y.shape, a.consumers) == ((2, 3), [y.operation])
    np.testing.assert_array_equal(z.eval({"a": np.ones((2, 3))}), [[3], [3]])


def test_set_option_leaves_a_shared_operator_and_earlier_models_alone(graph, x):
    op = LeakyReLUOperator(0.5)
    first, second = graph.output("first", op(x)), graph.output("second", op(x))
    before = sr.Model(graph)
    first.operation.set_option("alpha", 0.25)
    assert (first.operation.options, second.operation.options) == ({"alpha": 0.25}, {"alpha": 0.5})
    assert [y[1] for y in sr.Model(graph).run({"x": V}).values()] == [-0.25, -0.5]
    assert before.run({"x": V})["first"][1] == -0.5


def test_an_option_may_become_a_symbol_and_a_number_again(graph, x):
    y = F.tile(x, [2])
    y.operation.set_option("repeats", graph.input("r", (1,), "int64"))
    np.testing.assert_array_equal(y.eval({"x": V, "r": [3]}), np.tile(V, 3))
    y.operation.set_option("repeats", [1])
    np.testing.assert_array_equal(y.eval({"x": V}), V)


def test_a_breakpoint_sees_inputs_and_outputs_inside_what_would_fuse(graph, x):
    seen, inner = [], x * 2
    inner.operation.breakpoint = lambda *arguments: seen.append(arguments)
    graph.output("y", F.relu(inner) + 1)
    np.testing.assert_array_equal(sr.Model(graph).run({"x": V})["y"], [2, 1, 5])
    ((operation, inputs, outputs),) = seen
    assert operation.name == inner.operation.name
    assert [a.tolist() for a in (*inputs, *outputs)] == [V.tolist(), 2, (V * 2).tolist()]


def test_a_deep_graph_pickles_with_its_names(graph, x):
    y = x
    for _ in range(2000):
        y = y + 1
    graph.output("y", Twice()(Mish()(y * 0)) + y)
    twin = pickle.loads(pickle.dumps(graph))
    assert [each.name for each in twin.operations] == [each.name for each in graph.operations]
    np.testing.assert_array_equal(twin["y"].eval({"x": V}), V + 2000)
