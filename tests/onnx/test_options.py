"""A setting of a session is accepted, unless it would change a result."""

import onnx
import onnxruntime as ort
import pytest

import serrano_py as sr
from serrano_py.onnx import InferenceSession, options
from tests.onnx.sessions import PAIR, X, listings


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_the_defaults_are_onnx_runtimes(kind):
    ours, theirs = getattr(options, kind)(), getattr(ort, kind)()
    for name in dir(theirs):
        if name[0] != "_" and not callable(value := getattr(theirs, name)):
            assert getattr(ours, name) == getattr(value, "value", value)


@pytest.mark.parametrize("module", [options, ort])
def test_tuning_is_accepted(module):
    given = module.SessionOptions()
    given.intra_op_num_threads, given.enable_cpu_mem_arena = 1, False
    given.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL
    given.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = InferenceSession(PAIR, given)
    assert session.get_session_options() is given
    assert (session.run(["relu"], {"x": X})[0] == X.clip(0)).all()


@pytest.mark.parametrize(
    "name", ["add_initializer", "add_external_initializers", "register_custom_ops_library"]
)
def test_what_would_change_a_result_is_refused(name):
    with pytest.raises(sr.InputError, match="does not support"):
        getattr(options.SessionOptions(), name)("w", X)


def test_providers_are_not_options():
    with pytest.raises(sr.InputError, match="SessionOptions or None"):
        InferenceSession(PAIR, ["CPUExecutionProvider"])


def denoted(axis):
    model = onnx.ModelProto.FromString(PAIR)
    model.graph.input[0].type.tensor_type.shape.dim[axis].denotation = "DATA_BATCH"
    return model.SerializeToString()


@pytest.mark.parametrize(("way", "axis"), [("name", "n"), ("denotation", "data_batch")])
def test_an_override_fixes_an_axis(way, axis):
    given = options.SessionOptions(), ort.SessionOptions()
    for each in given:
        getattr(each, f"add_free_dimension_override_by_{way}")(axis, 2)
    session = InferenceSession(denoted(0), given[0])
    assert listings(session) == listings(ort.InferenceSession(denoted(0), given[1]))
    assert (session.run(["relu"], {"x": X})[0] == X.clip(0)).all()
    with pytest.raises(sr.InputError, match=r"must be \(2, 3\), not \(1, 3\)"):
        session.run(None, {"x": X[:1]})


def test_overrides_that_conflict():
    given = options.SessionOptions()
    given.add_free_dimension_override_by_name("n", 2)
    with pytest.raises(sr.InputError, match="conflict"):
        given.add_free_dimension_override_by_name("n", 4)
    given.add_free_dimension_override_by_denotation("DATA_BATCH", 4)
    for axis in (0, 1):  # against the name's length, and against the file's
        with pytest.raises(sr.InputError, match="conflict"):
            InferenceSession(denoted(axis), given)
