"""Single ONNX nodes, as we and as ONNX Runtime run them, and checks of gradients."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import serrano_py as sr
from serrano_py.compiler.lowering import Lowering


def one_node(op_type, feeds, fixed=(), outputs=1, opset=19, open_axes=False, **attributes):
    """A model of one node, whose inputs are the `feeds` and then the `fixed` arrays or None."""

    def declared(name, array):
        shape = [None] * array.ndim if open_axes and name == "x" else array.shape
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), shape
        )

    names = ["" if array is None else f"c{index}" for index, array in enumerate(fixed)]
    results = ["y", "z"][:outputs]
    graph = helper.make_graph(
        [helper.make_node(op_type, [*feeds, *names], results, **attributes)],
        "g",
        [declared(*each) for each in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(np.asarray(a), n) for n, a in zip(names, fixed, strict=True) if n],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    return model.SerializeToString()


def by_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


def assert_as_onnxruntime(model, feeds, tolerance=1e-4):
    results = sr.load(model).run(feeds).values()
    for got, wanted in zip(results, by_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)


def forbid_numpy_forms(monkeypatch):
    """Fail any plan that has a step in Python."""

    def refuse(self, op, *_):
        raise AssertionError(f"{op!r} has no kernel")

    monkeypatch.setattr(Lowering, "_call_forward", refuse)


def assert_gradients(function, *arrays, open_axes=()):
    """First and second derivatives along a random direction, against central differences."""
    rng, graph = np.random.default_rng(0), sr.Graph()
    feeds = {f"x{index}": array for index, array in enumerate(arrays)}
    symbols = [
        graph.input(
            name,
            [None if name == "x0" and i in open_axes else n for i, n in enumerate(a.shape)],
            a.dtype,
        )
        for name, a in feeds.items()
    ]
    directions = [rng.standard_normal(array.shape) for array in arrays]
    value = np.sin(function(*symbols)).sum()
    for order in range(3):
        graph.output(f"order{order}", value)
        grads = sr.gradients(value, symbols)
        value = sum((g * d).sum() for g, d in zip(grads, directions, strict=True))
    model, step = sr.Model(graph), 1e-6
    behind, here, ahead = (
        model.run({n: x + t * d for (n, x), d in zip(feeds.items(), directions, strict=True)})
        for t in (-step, 0, step)
    )
    for order in (1, 2):
        difference = (ahead[f"order{order - 1}"] - behind[f"order{order - 1}"]) / (2 * step)
        np.testing.assert_allclose(here[f"order{order}"], difference, rtol=1e-5, atol=1e-6)
