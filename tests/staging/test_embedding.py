"""A function is an operator and a model, and it can call both."""

import asyncio
import itertools
import pickle

import onnxruntime
import pytest

import serrano_py as sr
import serrano_py.numpy as np
from serrano_py import functions as F
from serrano_py.delegates import Profiler
from serrano_py.operators import ReLUOperator
from tests.staging.plain import assert_same, normal

WEIGHT = normal(3, 3, dtype="f")


def plain_layer(x, bias):
    y = x @ WEIGHT + bias
    y[:, 0] = 0
    return np.tanh(y)


layer = sr.jit(plain_layer)
X, BIAS = normal(4, 3, dtype="f"), normal(3, dtype="f")
Y = plain_layer(X, BIAS)
SLOPE = (1 - Y**2) * np.float32([0, 1, 1])


class Told:
    def __init__(self):
        self.labels = []

    def operator_did_end_computation(self, op, outputs):
        self.labels.append(op.operator_label)


def test_on_symbols_it_adds_nodes_and_changes_none():
    def cleared(x):
        x[0] = 0
        return x, len(x)

    x = sr.Graph().input("x", ("n", 3))
    y, length = sr.jit(cleared)(x)
    assert_same(layer(x, BIAS).eval({"x": X}), Y)
    assert_same((x - y).eval({"x": X})[0], X[0])
    assert length.eval({"x": X}) == 4


async def test_as_an_operator():
    tensors = [sr.Tensor(X, label="x"), sr.Tensor(BIAS, label="bias")]
    op = layer.operator(input_tensors=tensors, computation_delegate=(told := Told()))
    assert isinstance(op, sr.ComputableOperator) and op.input_output_tensors_check()[0]
    assert op.output_shape([("n", 3), (3,)]) == [("n", 3)]
    assert op.output_shape([(5, 2), (3,)]) is op.output_shape([(5, 3)]) is None
    assert_same((await op.compute_async())[0].numpy(), Y)
    assert told.labels == ["plain_layer"]
    assert_same(op.grad_compute()["bias"].numpy(), SLOPE.sum(0))
    by_x = sr.default_scheduler().grad(ReLUOperator(input_tensors=[op]))["x"]
    assert_same(by_x.numpy(), SLOPE * (Y > 0) @ WEIGHT.T)
    op.output_type, op.output_tensors = "float64", [filled := np.zeros((4, 3))]
    op.compute()
    assert_same(filled, Y.astype("float64"), 1e-6)
    assert_same(pickle.loads(pickle.dumps(sr.grad(np.sin).operator()))(X), np.cos(X))


def test_a_float_among_an_operators_inputs_takes_their_dtype():
    assert_same(sr.jit(lambda x, rate: x * rate).operator()(X, 0.5), X * 0.5)


def test_an_operator_that_needs_its_lengths_or_draws():
    pairs = sr.jit(lambda x: [a * b for a, b in itertools.pairwise(x)]).operator()
    assert pairs(np.arange(2.0)) == 0 and pairs(np.arange(3.0)) == (0, 2)
    op = sr.jit(lambda x: x * F.random_normal(x.shape)).operator(input_tensors=[np.ones(5, "f")])
    first, second = op.compute()[0].numpy(), op.compute()[0].numpy()
    assert (first != second).all()
    assert_same(op.grad_compute()["input_0"].numpy(), second)


def test_an_operator_in_a_graph(tmp_path):
    graph, told = sr.Graph(), Told()
    x = graph.input("x", ("n", 3))
    graph.output("y", layer.operator(operator_label="first", computation_delegate=told)(x, BIAS))
    graph.output("z", layer.operator(operator_label="second")(x, BIAS))
    model = sr.Model(graph)
    outputs, gradients = model.grad({"x": X}, "y", ["x"])
    assert_same((outputs, gradients), ({"y": Y, "z": Y}, {"x": SLOPE @ WEIGHT.T}))
    assert told.labels == ["first"]
    model.save(tmp_path / "model.onnx")
    assert_same(sr.load(tmp_path / "model.onnx").run({"x": X}), {"y": Y, "z": Y})


def test_as_a_model(tmp_path):
    def summary(x, extra, count):
        total = F.fori_loop(0, count, lambda i, total: total + x[i], np.zeros(3, "f"))
        return {"y": layer(x, extra["bias"]), "total": total}

    model = sr.jit(summary).model(sr.TensorSpec(("n", 3), "float32"), {"bias": BIAS}, 2)
    assert {name: spec.shape for name, spec in model.inputs.items()} == {
        "x": ("n", 3),
        "extra.bias": (3,),
    }
    model.save(path := tmp_path / "model.onnx")
    feeds = {"x": X, "extra.bias": BIAS}
    assert_same(sr.load(path).run(feeds), {"y": Y, "total": X[:2].sum(0)})
    assert_same(onnxruntime.InferenceSession(path).run(None, feeds), [Y, X[:2].sum(0)])
    assert [*sr.value_and_grad(layer).model(X, BIAS).outputs] == ["output_0", "output_1"]
    with pytest.raises(sr.InputError, match="an example for each parameter"):
        layer.model(X)


def linear_model():
    graph = sr.Graph()
    y = graph.input("x", ("n", 3)) @ graph.parameter("w", WEIGHT)
    graph.output("y", F.dropout(y)[0])
    return sr.Model(graph)


def test_a_model_in_a_function_has_the_parameters_of_each_call():
    model, profiler = linear_model(), Profiler()
    pipeline = sr.jit(lambda raw: model(x=model(x=raw / 2)["y"])["y"] + model.run({"x": X})["y"][0])
    for weight in (WEIGHT, 2 * WEIGHT, WEIGHT.T):
        model.update({"w": weight})
        for raw in (X.astype("float64"), X[:2].astype("float64")):
            want = (raw / 2 @ weight @ weight + X[0] @ weight).astype("float32")
            assert_same(pipeline(raw), want), assert_same(pipeline(raw, delegate=profiler), want)
    assert len(profiler.records) >= 6
    assert_same(sr.grad(lambda x: model(x=x)["y"])(X), np.ones_like(X) @ WEIGHT)
    assert [*pipeline.model(X).parameters] == ["w"]
    for feeds, message in [({"x": X.T}, "shape must be"), ({"z": X}, "no input 'z'")]:
        with pytest.raises(sr.InputError, match=message):
            sr.jit(lambda feeds: model.run(feeds))(feeds)


async def test_an_operator_that_awaits_runs_in_each_call():
    class Lookup(sr.Operator):
        calls = 0

        def infer(self, ids):
            return [sr.TensorSpec(ids.shape, "float32")]

        async def forward(self, ids):
            Lookup.calls += 1
            await asyncio.sleep(0)
            return [BIAS[ids]]

    function = sr.jit(lambda x: x[:, 0] * Lookup()(x.argmax(1)))
    for _ in range(3):
        assert_same(await function.run_async(X), X[:, 0] * BIAS[X.argmax(1)])
    assert Lookup.calls == 3
