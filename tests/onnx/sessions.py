"""Small models for the tests of sessions, written in ONNX's text format."""

import numpy as np
import onnx

X = np.array([[1, -2, 3], [-4, 5, -6]], np.float32)


def parsed(graph, ir_version=9):
    header = f'<ir_version: {ir_version}, opset_import: ["": 18, "ai.onnx.ml": 3]>'
    return onnx.parser.parse_model(header + graph)


def serialized(graph, ir_version=9):
    return parsed(graph, ir_version).SerializeToString()


#: Two outputs, and an initializer that may be fed.
PAIR = serialized("""pair(float[n, 3] x, float[3] w) => (float[n, 3] sum, float[n, 3] relu)
    <float[3] w = {1, 2, 3}> { sum = Add(x, w)  relu = Relu(x) }""")


def listings(session):
    found = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
    return [[(x.name, x.type, x.shape) for x in listing] for listing in found]
