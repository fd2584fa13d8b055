"""What a session says of its model is what ONNX Runtime says."""

import onnx
import onnxruntime as ort
import pytest

from serrano_py.onnx import InferenceSession
from serrano_py.onnx.declarations import Declarations
from serrano_py.onnx.options import FixedAxes
from tests.onnx.sessions import PAIR, listings, parsed, serialized

FILES = {
    "initializer": PAIR,
    "old initializer": serialized(
        "g(float[3] x, float[3] w) => (float[3] y) <float[3] w = {1, 2, 3}> {y = Add(x, w)}", 3
    ),
    "inferred": serialized("""g(float[n, 3] x, float[-1, ?] u, int64 k) => (float[?, ?] open,
            float[] no_rank, float[a, b] renamed, float[?, ?] longer, float[5, 3] wrong,
            float[] unnamed, int64 k)
        { open = Neg(x)  no_rank = Relu(x)  renamed = Abs(x)  longer = Concat<axis=0>(x, x)
          wrong = Exp(x)  unnamed = Neg(u) }"""),
    "containers": serialized("""g(seq(float[n]) s, optional(double[2]) p, optional(seq(int64[2])) q)
        => (seq(float[n]) t, optional(double[2]) r) { t = Identity(s)  r = Identity(p) }"""),
    "dtypes": serialized(
        "g(bool[1] a, uint8[1] b, float16[1] c, bfloat16[1] d) => (bool[1] y) {y = Not(a)}"
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_inputs_and_outputs(name):
    ours = listings(InferenceSession(FILES[name]))
    assert ours == listings(ort.InferenceSession(FILES[name]))
    axes = [axis for listing in ours for _, _, shape in listing for axis in shape]
    assert {type(axis) for axis in axes} <= {int, str, type(None)}


def test_a_shape_is_the_callers_to_change():
    session = InferenceSession(PAIR)
    for listing in (session.get_inputs, session.get_outputs, session.get_overridable_initializers):
        listing()[0].shape[0] = 7
    assert listings(session) == listings(ort.InferenceSession(PAIR))


def test_an_outputs_type_is_that_of_its_results():
    session = InferenceSession(serialized("g(float[3] x) => (double[3] y) {y = Neg(x)}"))
    assert session.get_outputs()[0].type == "tensor(float)"


def test_strings_and_maps():
    model = parsed("""g(float[n, 2] x, string[n] text, map(string, float) row)
        => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[1, 2]>(x) }""")
    ours = Declarations(model, FixedAxes())
    inputs, _, outputs = listings(ort.InferenceSession(model.SerializeToString()))
    assert [(x.name, x.type, x.shape) for x in ours.inputs + ours.outputs] == inputs + outputs


@pytest.mark.parametrize("is_described", [False, True])
def test_metadata(is_described):
    model = onnx.ModelProto.FromString(PAIR)
    if is_described:
        model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
        model.doc_string, model.graph.doc_string = "of the model", "of the graph"
        onnx.helper.set_model_props(model, {"character": "a\nß\n字"})
    file = model.SerializeToString()
    ours, theirs = (
        InferenceSession(file).get_modelmeta(),
        ort.InferenceSession(file).get_modelmeta(),
    )
    assert vars(ours) == {name: getattr(theirs, name) for name in dir(theirs) if name[0] != "_"}
