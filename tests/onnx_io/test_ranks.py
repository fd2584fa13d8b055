"""Choices between ranks, as PyTorch exports `squeeze` of an open axis, against ONNX Runtime."""

import pickle

import numpy as np
import onnx.parser
import pytest

import serrano_py as sr
from serrano_py.delegates import Profiler
from tests.compiler.checking import normal
from tests.onnx_io.small_models import onnx_runtime_results


def squeeze(x, y, axis=1):
    return f"""
    {y}_axis = Constant<value_ints = [{axis}]>()  {y}_shape = Shape({x})
    {y}_length = Gather({y}_shape, {y}_axis)  {y}_is_1 = Equal({y}_length, one)
    {y} = If({y}_is_1) <
        then_branch = t () => ({y}_less) {{ {y}_less = Squeeze({x}, {y}_axis) }},
        else_branch = e () => ({y}_same) {{ {y}_same = Identity({x}) }}>"""


def model_of(nodes):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[a, b, 3] x) => (y)
        <int64[1] one = {{1}}, float[3, 2] w = {{1, 2, 3, -4, 5, -6}}, int64 two = {{2}}>
        {{ {nodes} }}""")


SMOOTH = {
    "alone": squeeze("x", "y"),
    "an axis that moves": squeeze("x", "s") + "h = MatMul(s, w)  y = Softmax<axis = 1>(h)",
    "a broadcast that changes": squeeze("x", "s") + "h = Sin(s)  y = Mul(h, x)",
    "twice": squeeze("x", "s") + squeeze("s", "u", 0) + "y = Transpose(u)",
    "its shape": squeeze("x", "s") + "n = Shape(s)  h = Sin(x)  y = Reshape(h, n)",
    "a converter that reads the rank": squeeze("x", "s") + "y = Trilu(s)",
}
OTHERS = {
    "lengths from data after it": squeeze("x", "s") + "n = NonZero(s)  y = Cast<to = 1>(n)",
    "lengths from data before it": "m = ReduceMax<axes = [0, 2], keepdims = 0>(x)"
    "  c = Cast<to = 9>(m)  h = Compress<axis = 1>(x, c)" + squeeze("h", "y"),
    "a loop after it": squeeze("x", "s")
    + """y = Loop(two, "", s) <body = b (int64 i, bool c, v) => (bool d, u) {
        d = Identity(c)  u = Softmax<axis = 1>(v) }>""",
    "in a loop": f"""y = Loop(two, "", x) <body = b (int64 i, bool c, v) => (bool d, u) {{
        d = Identity(c)  {squeeze("x", "s")}  m = ReduceMax<axes = [1], keepdims = 0>(s)
        total = ReduceSum<keepdims = 0>(m)  u = Mul(v, total) }}>""",
}
SHAPES = [(2, 1, 3), (2, 4, 3), (1, 1, 3), (1, 2, 3), (3, 1, 3)]


@pytest.mark.parametrize("name", SMOOTH | OTHERS)
def test_each_shape_gets_the_rank_that_onnx_runtime_gives(name):
    proto = model_of((SMOOTH | OTHERS)[name])
    model = sr.load(proto)
    for copy in (model, sr.load(proto, optimize=False), pickle.loads(pickle.dumps(model))):
        for shape in SHAPES:
            (expected,) = onnx_runtime_results(proto, feeds := {"x": normal(*shape)})
            np.testing.assert_allclose(copy.run(feeds)["y"], expected, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("name", SMOOTH)
def test_gradients_are_the_slopes_of_onnx_runtimes_results(name):
    proto = model_of(SMOOTH[name] + "  z = Sin(y)")
    proto.graph.output[0].name = "z"
    model = sr.load(proto)
    for shape in SHAPES:
        x, move = normal(*shape) / 4, normal(*shape, seed=1)
        up, down = (onnx_runtime_results(proto, {"x": x + h * move})[0] for h in (1e-3, -1e-3))
        gradient = model.grad({"x": x}, "z", ["x"])[1]["x"]
        assert gradient.shape == shape
        assert (gradient * move).sum() == pytest.approx((up - down).sum() / 2e-3, abs=5e-3)


@pytest.mark.parametrize("shape", SHAPES[:2])
def test_a_row_that_a_later_mask_leaves_out_adds_nothing_to_a_gradient(shape):
    nodes = "h = MatMul(s, w)  bad = IsNaN(h)  zero = Constant<value_float = 0.0>()"
    model, x = (
        sr.load(model_of(f"{squeeze('x', 's')} {nodes} y = Where(bad, zero, h)")),
        normal(*shape),
    )
    x[0] = np.nan
    expected = x[1].sum(0)[:, None].repeat(2, 1)
    np.testing.assert_allclose(model.grad({"x": x}, "y")[1]["w"], expected, 1e-5)


@pytest.mark.parametrize(
    ("shape", "branch"), [((2, 1, 3), "Squeeze(x, one)"), ((2, 4, 3), "Identity(x)")]
)
def test_a_run_takes_the_steps_of_a_model_without_the_choice(shape, branch):
    def steps(start):
        model = sr.load(model_of(start + "  h = MatMul(s, w)  g = Tanh(h)  y = Softmax(g)"))
        model.run({"x": normal(*shape)}, delegate=(profiler := Profiler()))
        return [record.nodes for record in profiler.records]

    assert steps(squeeze("x", "s")) == steps(f"s = {branch}")


def test_the_rest_of_the_model_may_fit_only_the_second_rank():
    model = sr.load(model_of(squeeze("x", "s") + "y = Transpose<perm = [2, 0, 1]>(s)"))
    np.testing.assert_array_equal(
        model.run({"x": (x := normal(2, 4, 3))})["y"], x.transpose(2, 0, 1)
    )
    with pytest.raises(sr.InputError, match="Transpose"):
        model.run({"x": normal(2, 1, 3)})


def test_the_outputs_are_described_as_the_file_declares():
    proto = model_of(squeeze("x", "s") + "y = Neg(s)")
    assert sr.load(proto).outputs["y"].shape == ("a", 3)
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("s", 1, [None] * 3))
    assert sr.load(proto).outputs["y"].shape == ("a", "b", 3)


def extended(function):
    graph = sr.load(model_of(squeeze("x", "y"))).graph
    graph.output("z", function(graph["y"]))
    return sr.Model(graph)


@pytest.mark.parametrize(
    "function",
    [lambda y: np.cumsum(y, -1), lambda y: y[..., 0], np.sort, lambda y: np.flip(y, -1)],
)
def test_a_users_node_never_works_along_another_axis_than_it_was_built_for(function):
    model, x = extended(function), normal(2, 4, 3)
    np.testing.assert_allclose(model.run({"x": x[:, :1]})["z"], function(x[:, 0]), 1e-5)
    with pytest.raises(sr.InputError, match=r"built for 'y' of rank 2, .* the rank 3"):
        model.run({"x": x})


@pytest.mark.parametrize(
    "function",
    [np.tanh, np.sum, lambda y: y @ np.ones((3, 2), "f"), lambda y: np.sort(y.reshape(-1, 3))],
)
def test_a_users_node_that_needs_no_rank_takes_either(function):
    model, x = extended(function), normal(2, 4, 3)
    np.testing.assert_allclose(model.run({"x": x})["z"], function(x), 1e-5, 1e-5)


def test_a_rank_that_data_decides_is_refused():
    nodes = squeeze("x", "y").replace("Shape(x)", "ArgMax<keepdims = 0>(flat)")
    with pytest.raises(sr.ModelError, match="must agree in dtype and rank"):
        sr.load(model_of("flat = Flatten<axis = 0>(x)" + nodes))


def test_it_cannot_be_saved(tmp_path):
    with pytest.raises(sr.ModelError, match=r"rank of .* depends on the shapes"):
        sr.load(model_of(squeeze("x", "y"))).save(tmp_path / "model.onnx")
