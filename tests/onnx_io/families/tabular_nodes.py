"""Small models of `ai.onnx.ml` and of strings, and their comparison with ONNX Runtime."""

import pickle

import numpy as np
import onnx
from onnx import helper

import serrano_py as sr
from tests.onnx_io.small_models import onnx_model, onnx_runtime_results


def texts(*items):
    return np.array(items, object)


def model_of(nodes, feeds, weights=None, version=4, outputs=None):
    """A dictionary among the feeds is a map, with the types of its first item."""
    tensors = {name: x for name, x in feeds.items() if not isinstance(x, dict)}
    model = onnx_model(nodes, tensors, weights, 21, outputs)
    for name in feeds.keys() - tensors.keys():
        codes = {str: onnx.TensorProto.STRING, int: onnx.TensorProto.INT64}
        item = next(iter(feeds[name].items()))
        key, value = (codes.get(type(x), onnx.TensorProto.FLOAT) for x in item)
        kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
        model.graph.input.append(helper.make_value_info(name, kind))
    model.opset_import.add(domain="ai.onnx.ml", version=version)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


class Case:
    """One node, of whichever domain has its operator."""

    def __init__(self, op_type, *inputs, version=4, **attributes):
        domain = "ai.onnx.ml" if onnx.defs.has(op_type, "ai.onnx.ml") else ""
        domain = "com.microsoft" if op_type in ("CDist", "MurmurHash3", "Tokenizer") else domain
        outputs = ["y", "z"][: 1 + op_type.endswith(("Classifier", "StringSplit"))]
        self.op_type, self.feeds = op_type, {f"x{i}": x for i, x in enumerate(inputs)}
        node = helper.make_node(op_type, [*self.feeds], outputs, domain=domain, **attributes)
        self.model = model_of([node], self.feeds, version=version)

    def __str__(self):
        return self.op_type


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, list) and not (theirs and isinstance(theirs[0], dict)):
            assert_same(ours, theirs)
        elif isinstance(theirs, list):
            assert [sorted(row) for row in ours] == [sorted(row) for row in theirs]
            values = [[a[key], b[key]] for a, b in zip(ours, theirs, strict=True) for key in b]
            assert {type(a) for a, _ in values} == {float}
            np.testing.assert_allclose(*np.transpose(values), 1e-5, 1e-6)
        elif theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def check(proto, feeds, folder):
    """As it loads, by a shortcut, saved for ONNX Runtime, and loaded again and pickled."""
    expected, model = onnx_runtime_results(proto, feeds), sr.load(proto)
    model.save(path := folder / "saved.onnx")
    onnx.checker.check_model(path)
    for each in (model, model, pickle.loads(pickle.dumps(sr.load(path)))):
        assert_same(each.run(feeds).values(), expected)
    assert_same(onnx_runtime_results(onnx.load(path), feeds), expected)
    return model
