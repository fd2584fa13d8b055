"""Initializers that are also inputs, against ONNX Runtime."""

import pickle
from types import MappingProxyType

import numpy as np
import onnx
import onnx.parser
import pytest

import serrano_py as sr
from serrano_py.delegates import Profiler
from tests.compiler.checking import normal
from tests.onnx_io.small_models import onnx_runtime_results

X = normal(2, 6)
#: The declaration of d, its default, the nodes, and another value for it.
CASES = {
    "weight": ("float[6]", "float[6] d = {1, 2, 3, 4, 5, 6}", "y = Mul(x, d)", normal(6)),
    "open length": ("float[n]", "float[1] d = {2}", "y = Mul(x, d)", normal(6)),
    "unread": ("float", "float d = {2}", "y = Neg(x)", np.array(3, "float32")),
    "bound": ("float", "float d = {0}", "y = Clip(x, d)", np.array(-1, "float32")),
    "k": ("int64[1]", "int64[1] d = {2}", "y, i = TopK(x, d)", np.array([4])),
    "axes": ("int64[1]", "int64[1] d = {1}", "y = ReduceSum(x, d)", np.array([0])),
    "lengths that a later node reads": (
        "int64[2]",
        "int64[2] d = {3, 4}",
        "h = Reshape(x, d)  y = Trilu(h)",
        np.array([6, 2]),
    ),
    "after a length from data": (
        "int64",
        "int64 d = {2}",
        "n = NonZero(x)  m = Mul(n, d)  y = Cast<to = 1>(m)",
        np.array(5),
    ),
    "predicate": (
        "bool",
        "bool d = {1}",
        """h = If(d) <then_branch = a () => (float[p, q] u) { u = Neg(x) },
                      else_branch = b () => (float[p, q] v) { v = Exp(x) }>
        y = Tanh(h)""",
        np.array(False),
    ),
    "in a body": (
        "int64[2]",
        "int64[2] d = {3, 4}",
        """n = Constant<value_int = 2>()
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2, 6] v) => (bool e, float[2, 6] w) {
            e = Identity(c)  h = Reshape(v, d)  t = Softmax(h)  s = Shape(v)  w = Reshape(t, s)
        }>""",
        np.array([6, 2]),
    ),
}


def model_text(declared, default, nodes, is_input=True, ir_version=8):
    inputs = f"float[2, 6] x, {declared} d" if is_input else "float[2, 6] x"
    return onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["" : 17]>
        g ({inputs}) => (float[rows, columns] y) <{default}> {{ {nodes} }}""")


def steps(model):
    model.run({"x": X}, delegate=(profiler := Profiler()))
    return len(profiler.records)


@pytest.mark.parametrize("name", CASES)
def test_it_may_be_fed_or_not_in_any_copy_of_the_model(name, tmp_path):
    *text, other = CASES[name]
    proto, path = model_text(*text), tmp_path / "saved.onnx"
    model = sr.load(proto)
    sr.Model(model.graph).save(path)
    copies = [model, sr.load(path), pickle.loads(pickle.dumps(model))]
    for feeds in ({"x": X}, {"x": X, "d": other}, {"x": X}):
        (expected,) = onnx_runtime_results(proto, feeds)
        results = [copy.run(feeds)["y"] for copy in copies]
        results += [model.run(MappingProxyType(feeds), names)["y"] for names in (None, ["y"])]
        for y in (*results, *onnx_runtime_results(onnx.load(path), feeds)):
            np.testing.assert_allclose(y, expected, 1e-5, 1e-6, strict=True)
    assert [list(copy.inputs) for copy in copies] == [["x"]] * 3


@pytest.mark.parametrize("name", CASES)
def test_unfed_it_takes_no_more_steps_than_a_plain_initializer(name):
    listed, plain = (sr.load(model_text(*CASES[name][:3], is_input)) for is_input in (True, False))
    assert steps(listed) == steps(plain)


def test_a_fed_weight_has_a_gradient_and_leaves_the_parameter_alone():
    model, fed = sr.load(model_text(*CASES["weight"][:3])), normal(6)
    _, grads = model.grad({"x": X, "d": fed}, "y", ["x", "d"])
    np.testing.assert_allclose(grads["x"], [fed, fed])
    np.testing.assert_allclose(grads["d"], X.sum(0), 1e-6)
    assert model.parameters["d"].tolist() == [1, 2, 3, 4, 5, 6]
    with pytest.raises(sr.InputError, match=r"'d'.*\(6,\)"):
        model.run({"x": X, "d": fed[:2]})


def test_a_gradient_can_rely_on_the_value_of_a_default_that_is_not_fed():
    nodes = """s = Constant<value_ints = [1, 4, 3]>()  size = Constant<value_ints = [2, 4]>()
        h = Reshape(x, s)  image = Col2Im(h, size, d)  y = Flatten(image)"""
    proto = model_text("int64[2]", "int64[2] d = {2, 2}", nodes)
    proto.opset_import[0].version = 18
    _, grads = sr.load(proto).grad({"x": X}, "y", ["x"])
    np.testing.assert_array_equal(grads["x"], np.ones((2, 6)))  # each element is added once


def test_an_old_file_lists_initializers_that_cannot_be_fed():
    *text, other = CASES["weight"]
    with pytest.raises(sr.InputError, match="no input 'd'"):
        sr.load(model_text(*text, ir_version=3)).run({"x": X, "d": other})


def test_a_model_loads_though_a_rank_depends_on_a_default():
    model = sr.load(model_text("int64[n]", "int64[2] d = {3, 4}", "y = Reshape(x, d)"))
    np.testing.assert_array_equal(model.run({"x": X})["y"], X.reshape(3, 4))


def test_col2im_has_gradients_for_a_block_shape_that_is_fed(tmp_path):
    nodes = """s = Constant<value_ints = [1, 4, 3]>()  size = Constant<value_ints = [2, 4]>()
        h = Reshape(x, s)  image = Col2Im(h, size, d)  y = Flatten(image)"""
    proto = model_text("int64[2]", "int64[2] d = {1, 1}", nodes)
    proto.opset_import[0].version = 18
    del proto.graph.initializer[:]
    graph, upstream = sr.load(proto).graph, np.arange(8, dtype=np.float32)
    (slope,) = sr.gradients((graph["y"] * upstream) ** 2 / 2, [graph["x"]])
    graph.output("slope", slope)
    model, feeds = sr.Model(graph), {"x": X, "d": [2, 2]}
    # The pixel on which each element of x lands: a tap of the 2x2 block, at one of three places.
    pixels = np.add.outer([0, 1, 4, 5], [0, 1, 2]).reshape(X.shape)
    outputs, grads = model.grad(feeds, "slope", ["x"])
    sums, counts = np.bincount(pixels.ravel(), X.ravel()), np.bincount(pixels.ravel())
    np.testing.assert_allclose(outputs["slope"], (sums * upstream**2)[pixels], 1e-5)
    np.testing.assert_allclose(grads["x"], (counts * upstream**2)[pixels], 1e-5)
    with pytest.raises(sr.ModelError, match="only if its block shape is constant"):
        model.save(tmp_path / "slope.onnx")
