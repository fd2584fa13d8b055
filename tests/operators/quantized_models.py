"""Small ONNX models, and what we and ONNX Runtime make of them."""

import numpy as np
import onnx
import onnxruntime

import serrano_py as sr
from serrano_py.onnx_io.writer import type_code


def node(op_type, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and `_` leaves one out."""
    names = ["" if name == "_" else name for name in inputs.split()]
    return onnx.helper.make_node(op_type, names, outputs.split(), **attributes)


def proto_of(nodes, feeds, constants=None, outputs="y", opset=21, is_open=False):
    inputs = [
        onnx.helper.make_tensor_value_info(
            name, type_code(x.dtype), [None] * x.ndim if is_open else x.shape
        )
        for name, x in feeds.items()
    ]
    tensors = [onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in (constants or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split()]
    return onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "test", inputs, results, tensors),
        opset_imports=[onnx.helper.make_opsetid("", opset)],
        ir_version=10,
    )


def ours(nodes, feeds, constants=None, **options):
    return sr.load(proto_of(nodes, feeds, constants, **options)).run(feeds)["y"]


def theirs(source, feeds):
    """Unoptimised, so that each node means what the specification says."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def random_ints(dtype, *shape, most=None):
    """Random integers over the whole type, or no further than `most` from 0."""
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max) if most is None else (max(limits.min, -most), most)
    rng = np.random.default_rng([limits.max, *shape])
    return np.asarray(rng.integers(low, high, shape, endpoint=True)).astype(dtype)


def scales(*shape):
    return np.asarray(np.random.default_rng([1, *shape]).uniform(0.01, 0.05, shape), np.float32)
