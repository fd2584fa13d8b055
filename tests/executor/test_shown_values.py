"""Delegates see the graph's values, whatever form a plan holds them in."""

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from tests.compiler.checking import normal
from tests.scenes import delegate

either_plan = pytest.mark.parametrize("optimize", [True, False])
NETWORKS = {
    "sum": lambda x: x.sum(-1),
    "two axes": lambda x: x.max((0, 2)),
    "all axes": lambda x: (x * 2).mean(),
    "vector": lambda x: x @ np.ones(5, "f"),
    "flat rows": lambda x: F.relu(x.reshape(-1, 5) @ np.ones((5, 7), "f")),
    "convolution": lambda x: F.relu(F.conv2d(x, np.ones((6, 3, 2, 2), "f"))),
    "pooled": lambda x: F.conv2d(x, np.ones((6, 3, 2, 2), "f")).mean((2, 3)),
}


@either_plan
@pytest.mark.parametrize("name", NETWORKS)
def test_a_tensor_is_the_value_that_it_is_labelled_as(name, optimize):
    graph, feeds, seen = sr.Graph(), {"x": normal(2, 3, 4, 5)}, []
    inner = NETWORKS[name](graph.input("x", ("n", 3, 4, 5)))
    graph.output("y", inner)
    model = sr.Model(graph, optimize=optimize)
    watch = delegate(operator_did_end_computation=lambda op, tensors: seen.extend(tensors))
    model.run(feeds, delegate=watch)
    assert seen[-1].shape == model.run(feeds)["y"].shape
    for tensor in (each for each in seen if each.label in graph):
        expected = model.run(feeds, [tensor.label])[tensor.label]
        np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-5, atol=1e-5, strict=True)


@either_plan
def test_each_gradient_is_heard_once_under_its_own_name(optimize):
    graph, heard = sr.Graph(), []
    x = graph.input("x", (2, 3))
    shapes = {
        "w": (3, 3),
        "transposed": (3, 3),
        "flat": (9,),
        "a": (2, 3),
        "b": (2, 3),
        "idle": (1,),
    }
    p = {name: graph.parameter(name, normal(*shape)) for name, shape in shapes.items()}
    y = F.tanh(x @ p["w"] @ p["transposed"].T @ p["w"]) @ p["flat"].reshape(3, 3)
    graph.output("y", F.exp(p["a"] + p["b"]) + y)
    watch = delegate(operator_did_end_grads_computation=lambda op, gs: heard.extend(gs.items()))
    model = sr.Model(graph, optimize=optimize)
    _, grads = model.grad({"x": normal(2, 3)}, of="y", wrt=[*shapes, "x"], delegate=watch)
    for name, gradient in grads.items():
        (tensor,) = (tensor for key, tensor in heard if key == name)
        np.testing.assert_array_equal(tensor.numpy(), gradient, strict=True)


@pytest.mark.parametrize(
    ("view", "setting", "expected"),
    [
        (F.reshape, [3, 2], lambda x: x.reshape(3, 2)),
        (F.squeeze, [0], lambda x: x[0]),
        (F.unsqueeze, [1], lambda x: x[:, None]),
        (F.broadcast, [4, 6], lambda x: np.broadcast_to(x, (4, 6))),
        (lambda x, ends: F.slice(x, [0], ends, [1]), [4], lambda x: x[:, :4]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_view_of_a_computed_value_whose_setting_is_fed(view, setting, expected, dtype):
    graph, x = sr.Graph(), np.arange(6, dtype=dtype)[None]
    doubled = graph.input("x", x.shape, dtype) * 2
    graph.output("y", view(doubled, graph.input("setting", (len(setting),), "int64")))
    got = sr.Model(graph).run({"x": x, "setting": setting})["y"]
    np.testing.assert_array_equal(got, expected(x * 2), strict=True)
