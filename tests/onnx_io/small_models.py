"""ONNX models made with `onnx.helper`, and ONNX Runtime's answers for them."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from tests.compiler.checking import normal


def onnx_model(nodes, inputs, weights=None, opset=17, outputs=None):
    """`inputs` are example arrays, whose axes are left open."""
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for n, x in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs or nodes[-1].output]
    tensors = [numpy_helper.from_array(np.asarray(x), n) for n, x in (weights or {}).items()]
    graph = helper.make_graph(nodes, "graph", declared, results, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def onnx_runtime_results(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


X, W, B = normal(2, 4), normal(4, 6), normal(6)


def dense_layer():
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("Add", ["h", "b"], ["y"]),
    ]
    return onnx_model(nodes, {"x": X}, {"w": W, "b": B})
