import itertools
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.checking import assert_close, model_of, normal, run

W, B, X = normal(4, 3), normal(3), normal(5, 4)


@pytest.fixture
def model():
    graph = sr.Graph()
    x, shift = graph.input("x", ("batch", 4)), graph.input("shift", ())
    hidden = graph.output("hidden", x @ graph.parameter("w", W))
    graph.output("y", np.tanh(hidden + graph.parameter("b", B, trainable=False)) + shift)
    return sr.Model(graph)


def test_inputs_and_outputs_are_in_order(model):
    assert [(n, x.shape) for n, x in model.inputs.items()] == [("x", ("batch", 4)), ("shift", ())]
    assert list(model.outputs) == list(model.run({"shift": 1, "x": X})) == ["hidden", "y"]


def test_an_inner_value_needs_only_its_own_inputs(model):
    assert_close(model.run({"x": X}, ["Tanh"])["Tanh"], np.tanh(X @ W + B))
    assert_close(model.run({}, ["w"])["w"], W)
    with pytest.raises(sr.InputError, match="'nothing'"):
        model.run({"x": X}, ["nothing"])


async def test_gradients_for_parameters_inputs_and_given_upstreams(model):
    feeds, g = {"x": X, "shift": 0}, normal(5, 3)
    slope = 1 - np.tanh(X @ W + B) ** 2
    outputs, grads = model.grad(feeds, "y")
    assert (list(outputs), list(grads)) == (["hidden", "y"], ["w"])
    assert_close(grads["w"], X.T @ slope)
    _, grads = await model.grad_async(feeds, {"y": g, "hidden": g}, ["x", "b"])
    assert_close((grads["x"], grads["b"]), ((g * slope + g) @ W.T, (g * slope).sum(0)))


@pytest.mark.parametrize(
    ("of", "wrt"), [("z", None), ({}, None), ("y", ["z"]), ({"y": normal(1, 3)}, None), (3, None)]
)
def test_a_bad_request_for_gradients(model, of, wrt):
    with pytest.raises(sr.InputError):
        model.grad({"x": X, "shift": 0}, of, wrt)


@pytest.mark.parametrize("optimize", [True, False])
def test_results_share_memory_with_nothing(optimize):
    def aliases(x):
        w, c, y = x.graph.parameter("w", W), x.graph.constant(B), x * 2
        late = F.nonzero(x)
        views = x, x[1:], F.identity(x), x.reshape(-1), w, w.T, w + 1, c, F.shape(x)
        return *views, y, y, x * 2, y.reshape(-1), y[None], late, late, F.identity(late), late[0]

    model = model_of(aliases, X, optimize=optimize)
    first, second = run(model, X), run(model, X)
    for a, b in itertools.combinations([*first, *second, X, *model.parameters.values()], 2):
        assert not np.shares_memory(a, b)
    for array in first:
        array[...] = 0
    assert_close(run(model, X), second, 0)


def test_gradients_share_memory_with_nothing():
    g, model = normal(5, 4, seed=1), model_of(lambda a, b: a + b, X, X)
    _, grads = model.grad({"x0": X, "x1": X}, {"y0": g}, ["x0", "x1"])
    for a, b in itertools.combinations([*grads.values(), g], 2):
        assert not np.shares_memory(a, b)
        assert_close(a, b, 0)


def test_a_model_is_independent_of_its_graph():
    graph, w = sr.Graph(), W.copy()
    graph.output("y", graph.parameter("w", w) + graph.constant(w))
    model = sr.Model(graph)
    w[...] = 0
    graph.output("later", graph["y"] + 1)
    assert list(model.run({})) == ["y"]
    assert_close(model.run({})["y"], 2 * W)


def test_a_models_graph_extends_into_a_new_model(model):
    model.update({"w": W * 2})
    graph = model.graph
    graph.output("total", graph["hidden"].sum())
    assert_close(sr.Model(graph).run({"x": X}, ["total"])["total"], (X @ W * 2).sum())
    assert "total" not in model.outputs


def test_a_model_pickles_with_its_current_parameters(model):
    model.update({"w": W * 2})
    assert_close(pickle.loads(pickle.dumps(model)).run({"x": X, "shift": 0})["hidden"], X @ W * 2)


def test_a_call_takes_any_input_name_as_a_keyword():
    graph = sr.Graph()
    graph.output("y", graph.input("self", ()) - graph.input("outputs", ()))
    model = sr.Model(graph)
    assert model(self=5, outputs=2) == {"y": 3}
    with pytest.raises(sr.InputError, match="'outputs'"):
        model(self=5)


@pytest.mark.parametrize(
    ("outputs", "inputs", "parameters", "expected"),
    [
        (["hidden"], ["x"], ["w"], [X @ W]),
        (["Tanh", "hidden"], ["x"], ["w", "b"], [np.tanh(X @ W + B), X @ W]),
        (["b", "x"], ["x"], ["b"], [B, X]),
    ],
)
def test_saving_some_values_keeps_what_they_need(
    model, tmp_path, outputs, inputs, parameters, expected
):
    path = tmp_path / "part.onnx"
    model.save(path, outputs=outputs)
    onnx.checker.check_model(path, full_check=True)
    part = sr.load(path)
    assert [*map(list, (part.outputs, part.inputs, part.parameters))] == [
        outputs,
        inputs,
        parameters,
    ]
    assert_close(tuple(part(x=X).values()), tuple(expected))
    assert_close(tuple(onnxruntime.InferenceSession(path).run(None, {"x": X})), tuple(expected))
    assert (list(model.inputs), list(model.outputs)) == (["x", "shift"], ["hidden", "y"])


def test_saving_some_values_keeps_what_a_branch_reads_and_assigns_nothing(tmp_path):
    graph = sr.Graph()
    x, w = graph.input("x", ()), graph.parameter("w", np.float32(3))
    graph.output("y", F.cond(x > 0, lambda: x * w, lambda: x))
    graph.assign(w, w + graph.input("step", ()))
    sr.Model(graph).save(tmp_path / "part.onnx", outputs=["y"])
    part = sr.load(tmp_path / "part.onnx")
    assert [part(x=2)["y"], part(x=2)["y"]] == [6, 6]


@pytest.mark.parametrize("outputs", [[], ["nothing"], [3]])
def test_saving_values_that_the_model_lacks_writes_nothing(model, tmp_path, outputs):
    with pytest.raises(sr.InputError):
        model.save(tmp_path / "part.onnx", outputs=outputs)
    assert not list(tmp_path.iterdir())
