"""Models mean what they meant in their own opset, and what is not understood is refused."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node, make_tensor, make_tensor_value_info

import serrano_py as sr
from serrano_py.core.lazy import import_all
from serrano_py.onnx_io import families
from serrano_py.onnx_io.nodes import CONVERTERS, Converter
from tests.compiler.checking import assert_close, normal
from tests.onnx_io.small_models import B, W, X, dense_layer, onnx_model, onnx_runtime_results

T = normal(2, 3, 4)
INTEGERS = np.array([[7, -7, 5], [-9, 0, 8]])
REDUCTIONS = ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"]

#: The operator, its opset, its first input, its further inputs, and its attributes.
CASES = [
    *[(op, v, T, [], {}) for op in ("Softmax", "LogSoftmax") for v in (7, 11, 13)],
    *[("Softmax", v, T, [], {"axis": 0}) for v in (11, 13)],
    *[(op, 11, T, [], {"axes": [0, -1], "keepdims": 0}) for op in REDUCTIONS],
    *[(op, 18, T, [[1]], {}) for op in REDUCTIONS],
    *[("ReduceSum", 13, T, [np.zeros(0, int)], {"noop_with_empty_axes": n}) for n in (0, 1)],
    ("ReduceMean", 13, T, [], {}),
    ("ReduceMean", 18, INTEGERS.astype("int32"), [[1]], {}),
    ("Clip", 7, T, [], {"min": -0.5}),
    ("Clip", 13, T, [None, np.float32(0.5)], {}),
    ("Clip", 13, T, [np.float32(1), np.float32(-1)], {}),
    ("Slice", 9, T, [], {"starts": [1, -3], "ends": [99, -1], "axes": [1, 2]}),
    ("Slice", 13, T, [[-1], [-(2**63)], [2], [-2]], {}),
    ("Slice", 13, T, [[0, 1], [2**63 - 1, 2]], {}),
    ("Squeeze", 11, T[:1, :1], [], {"axes": [1]}),
    ("Squeeze", 13, T[:1, :1], [[-3]], {}),
    ("Unsqueeze", 11, T, [], {"axes": [4, 0]}),
    ("Unsqueeze", 13, T, [[-1, 1]], {}),
    ("Split", 11, T, [], {"axis": 2, "split": [1, 3]}),
    ("Split", 13, T, [], {"axis": -1}),
    ("Split", 13, T, [[0, 3]], {"axis": 1}),
    ("Split", 18, T, [], {"axis": 1, "num_outputs": 2}),
    ("Reshape", 7, T, [[0, -1]], {}),
    ("Reshape", 14, T[:0], [[4, 0]], {"allowzero": 1}),
    *[("Flatten", 13, T, [], {"axis": axis}) for axis in (0, -1, 3)],
    ("Shape", 15, T, [], {"start": -2, "end": 9}),
    ("Expand", 13, T[:, :1], [[2, 1, 3, 1]], {}),
    ("Tile", 13, T, [[2, 0, 1]], {}),
    ("Transpose", 7, T, [], {}),
    ("Concat", 11, T, [T[..., :1]], {"axis": -1}),
    ("Gather", 13, T, [np.int32([[-1, 0]])], {"axis": 1}),
    ("Gemm", 7, X.T, [W.T, B], {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}),
    ("Gemm", 13, X, [W], {}),
    ("LayerNormalization", 17, T, [T[0], T[1]], {"axis": 1, "epsilon": 0.1}),
    *[("Gelu", 20, T, [], {"approximate": form}) for form in ("none", "tanh")],
    ("Div", 14, INTEGERS, [[2, 2, -3]], {}),
    *[("Mod", 13, INTEGERS, [[2, 3, -3]], {"fmod": fmod}) for fmod in (0, 1)],
    ("Pow", 15, T, [np.int64(3)], {}),
    ("Pow", 15, abs(INTEGERS), [np.float32(0.5)], {}),
    ("Max", 13, T, [T[0], T[1, 0]], {}),
    *[("Cast", 13, T * 3, [], {"to": to}) for to in (TensorProto.INT32, TensorProto.BOOL)],
    ("ConstantOfShape", 9, np.array([2, 3]), [], {}),
    ("Range", 11, np.array(9), [np.int64(-2), np.int64(-4)], {}),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def test_an_operator_agrees_with_onnx_runtime(case):
    op, opset, x, others, attributes = case
    names = ["" if each is None else f"c{i}" for i, each in enumerate(others)]
    node = make_node(op, ["x", *names], ["y", "z"][: 1 + (op == "Split")], **attributes)
    weights = {name: each for name, each in zip(names, others, strict=True) if name}
    model = onnx_model([node], {"x": x}, weights, opset)
    if op == "ConstantOfShape":
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(x)
    results = sr.load(model).run({"x": x}).values()
    for got, expected in zip(results, onnx_runtime_results(model, {"x": x}), strict=True):
        assert got.dtype == expected.dtype
        assert_close(got, expected)


def test_old_files_list_their_weights_among_the_inputs():
    model = dense_layer()
    model.graph.input.append(make_tensor_value_info("w", TensorProto.FLOAT, W.shape))
    loaded = sr.load(model)
    assert (list(loaded.inputs), list(loaded.parameters)) == (["x"], ["w", "b"])
    assert_close(loaded.run({"x": X})["y"], X @ W + B)


def test_recorded_shapes_are_only_hints():
    model = dense_layer()
    model.graph.value_info.append(make_tensor_value_info("h", TensorProto.FLOAT, [9, 9]))
    model.graph.output[0].CopyFrom(make_tensor_value_info("y", TensorProto.FLOAT, [1]))
    assert_close(sr.load(model).run({"x": X})["y"], X @ W + B)


def test_axes_with_one_name_may_still_broadcast():
    model = onnx_model([make_node("Add", ["a", "b"], ["y"])], {"a": B, "b": B})
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    _, grads = sr.load(model).grad({"a": B, "b": B[:1]}, "y", ["b"])
    assert grads["b"].tolist() == [6]


def test_an_input_or_a_weight_may_be_an_output():
    model = onnx_model([make_node("Identity", ["w"], ["y"])], {"x": X}, {"w": W}, outputs="xwy")
    assert_close(tuple(sr.load(model).run({"x": X}).values()), (X, W, W))


def test_tensors_in_typed_fields_and_constant_nodes():
    nodes = [
        make_node("Constant", [], ["c"], value_floats=[1.0, 2.0]),
        make_node("Add", ["c", "w"], ["y"]),
    ]
    model = onnx_model(nodes, {})
    model.graph.initializer.append(make_tensor("w", TensorProto.FLOAT, [2], [10.0, 20.0]))
    assert sr.load(model.SerializeToString()).run({})["y"].tolist() == [11, 22]


def test_a_converter_is_found_by_domain_and_name(monkeypatch):
    scaler = make_node("Scaler", ["x"], ["y"], domain="ai.onnx.ml", offset=[1.0], scale=[2.0])
    model = onnx_model([scaler], {"x": X})
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    converter = Converter(lambda node: (node.input(0) - node["offset"][0]) * node["scale"][0], ())
    import_all(families)
    monkeypatch.delitem(CONVERTERS, ("ai.onnx.ml", "Scaler"))
    monkeypatch.setitem(CONVERTERS, ("", "Scaler"), converter)
    with pytest.raises(sr.ModelError, match=r"'ai\.onnx\.ml\.Scaler'"):
        sr.load(model)
    monkeypatch.setitem(CONVERTERS, ("ai.onnx.ml", "Scaler"), converter)
    (expected,) = onnx_runtime_results(model, {"x": X})
    np.testing.assert_allclose(sr.load(model).run({"x": X})["y"], expected, 1e-6)


def test_every_unsupported_operator_is_named_at_once():
    nodes = [make_node("Strange", ["x"], ["h"]), make_node("Relu", ["h"], ["y"], domain="vendor")]
    with pytest.raises(sr.ModelError, match=r"Strange.*vendor\.Relu"):
        sr.load(onnx_model(nodes, {"x": X}))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([make_node("Relu", ["x"], ["y"], "first", slope=2.0)], "first.*slope"),
        ([make_node("Softmax", ["x"], ["y"], axis="last")], "axis"),
        ([make_node("Softmax", ["x"], ["y"], axis=2)], "axis"),
        ([make_node("Concat", ["x"], ["y"])], "axis"),
        ([make_node("Cast", ["x"], ["y"])], "Cast.*to"),
        ([make_node("Add", ["x"], ["y"])], "Add"),
        ([make_node("Add", ["x", ""], ["y"])], "Add"),
        ([make_node("Relu", ["x"], ["y", "z"])], "Relu"),
        ([make_node("Relu", ["y"], ["y"])], "cycle"),
        ([make_node("Relu", ["z"], ["y"])], "'z'"),
        ([make_node("Relu", ["x"], ["y"])] * 2, "twice"),
        ([make_node("Cast", ["x"], ["y"], to=TensorProto.COMPLEX64)], "COMPLEX64"),
        ([make_node("MatMul", ["w", "w"], ["y"])], "inner sizes 6 and 4"),
    ],
)
def test_a_bad_node_is_refused_at_load(nodes, message):
    with pytest.raises(sr.ModelError, match=message):
        sr.load(onnx_model(nodes, {"x": X}, {"w": W}))


@pytest.mark.parametrize("opset", [1, onnx.defs.onnx_opset_version() + 1])
def test_an_opset_out_of_range(opset):
    with pytest.raises(sr.ModelError, match=f"opset {opset}"):
        sr.load(onnx_model([make_node("Relu", ["x"], ["y"])], {"x": X}, opset=opset))
