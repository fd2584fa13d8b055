"""Weights that were added to ONNX Runtime's own options are refused, and never ignored."""

import asyncio
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import serrano_py as sr
from serrano_py.onnx import InferenceSession
from serrano_py.onnx.options import SessionOptions
from tests.onnx.sessions import PAIR, X, parsed, serialized

TENS = np.full(3, 10, np.float32)
VALUE = ort.OrtValue.ortvalue_from_numpy(TENS)
HEAD = "g(float[2, 3] x) => (float[2, 3] y)"
PLACES = {
    "initializer": HEAD + "<float[3] w = {1, 2, 3}> { y = Add(x, w) }",
    "constant": HEAD + "{ w = Constant<value = float[3] {1, 2, 3}>()  y = Add(x, w) }",
    "folded": HEAD + "<float[3] v = {1, 2, 3}> { w = Neg(v)  y = Add(x, w) }",
    "branch": HEAD
    + """{ top = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(top)
        y = If(c) <then_branch = a () => (float[2, 3] p) <float[3] w = {1, 2, 3}> { p = Add(x, w) },
                   else_branch = b () => (float[2, 3] q) { q = Neg(x) }> }""",
}


def result(kind, *arguments):
    return kind(*arguments).run(None, {"x": X})[0].tolist()


@pytest.fixture
def external(tmp_path):
    """x + w + b, whose two weights spell the name of their one data file differently."""
    model = parsed(HEAD + "{ s = Add(x, w)  y = Add(s, b) }")
    for name, location in ("w", "data"), ("b", "./data"):
        tensor = model.graph.initializer.add(name=name, dims=[3], data_type=onnx.TensorProto.FLOAT)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
    np.ones(3, np.float32).tofile(tmp_path / "data")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("place", PLACES)
def test_an_added_initializer(place):
    model, options = serialized(PLACES[place]), ort.SessionOptions()
    options.add_initializer("w", VALUE)
    with pytest.raises(sr.InputError, match="initializer 'w'"):
        InferenceSession(model, options)
    assert result(ort.InferenceSession, model, options) == (X + 10).tolist()


def test_an_added_external_initializer(external):
    options = ort.SessionOptions()
    options.add_external_initializers(["b"], [VALUE])
    with pytest.raises(sr.InputError, match="initializer 'b'"):
        InferenceSession(external, options)
    assert result(ort.InferenceSession, external, options) == (X + 11).tolist()


@pytest.mark.parametrize("name", ["data", "./data"])
def test_a_data_file_in_memory(external, name):
    options = ort.SessionOptions()
    options.add_external_initializers_from_files_in_memory([name], [TENS], [TENS.nbytes])
    with pytest.raises(sr.InputError, match="data file"):
        InferenceSession(external, options)
    assert result(ort.InferenceSession, external, options) == (X + 20).tolist()


@pytest.mark.parametrize("kind", [ort.SessionOptions, SessionOptions])
def test_another_folder_for_data_files(external, kind):
    def options_for(folder, kind=kind):
        key = "session.model_external_initializers_file_folder_path"
        (options := kind()).add_session_config_entry(key, str(folder))
        return options

    (other := external.parent / "other").mkdir()
    TENS.tofile(other / "data")
    theirs = options_for(other, ort.SessionOptions)
    assert result(ort.InferenceSession, external, theirs) == (X + 20).tolist()
    for source in external, external.read_bytes():
        with pytest.raises(sr.InputError, match="put the model file in"):
            InferenceSession(source, options_for(other))
    assert result(InferenceSession, external, options_for(external.parent)) == (X + 2).tolist()
    whole = serialized(PLACES["initializer"])
    assert result(InferenceSession, whole, options_for(other)) == np.add(X, [1, 2, 3]).tolist()


def test_what_changes_no_result_is_accepted_and_the_options_stay_as_they_were(external):
    options = ort.SessionOptions()
    options.add_initializer("of another model", VALUE)
    options.add_free_dimension_override_by_name("n", 2)
    for kind in InferenceSession, InferenceSession, ort.InferenceSession:
        assert result(kind, external, options) == (X + 2).tolist()


def test_nothing_is_written_or_logged(tmp_path, capfd):
    options = ort.SessionOptions()
    options.enable_profiling, options.log_severity_level = True, 0
    options.profile_file_prefix = str(tmp_path / "profile")
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    run_options = ort.RunOptions()
    run_options.log_severity_level = 0
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    InferenceSession(PAIR, options).run(None, {"x": X}, run_options)
    assert (options.enable_profiling, options.log_severity_level) == (True, 0)
    assert not [*tmp_path.iterdir()] and capfd.readouterr() == ("", "")


def test_options_that_cannot_be_probed_are_refused():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.load_model_format", "ORT")
    with pytest.raises(sr.InputError, match="itself refuses"):
        InferenceSession(PAIR, options)


def test_an_adapter_that_is_activated_between_runs(tmp_path):
    stored, adapter, path = ort.AdapterFormat(), ort.LoraAdapter(), str(tmp_path / "adapter")
    stored.set_parameters({"w": VALUE})
    stored.export_adapter(path)
    adapter.Load(path)
    session, options = InferenceSession(PAIR), ort.RunOptions()
    assert (session.run(["sum"], {"x": X}, options)[0] == X + np.float32([1, 2, 3])).all()
    options.add_active_adapter(adapter)
    assert (ort.InferenceSession(PAIR).run(["sum"], {"x": X}, options)[0] == X + 10).all()
    with pytest.raises(sr.InputError, match="LoRA"):
        session.run(None, {"x": X}, options)
    with pytest.raises(sr.InputError, match="LoRA"):
        asyncio.run(session.run_async(None, {"x": X}, options))


@pytest.mark.parametrize(
    "setting",
    [
        "options.add_session_config_entry('session.set_denormal_as_zero', '1')",
        "ort.set_global_thread_pool_sizes(1, 1); options.use_per_session_threads = False",
    ],
)
def test_settings_that_hold_for_a_whole_process(setting):
    program = f"""
import numpy as np, onnxruntime as ort
from serrano_py.onnx import InferenceSession
options = ort.SessionOptions()
{setting}
InferenceSession({PAIR!r}, options).run(None, dict(x=[[1, 2, 3]]), ort.RunOptions())
assert (np.float32(1e-30) * np.float32(1e-10)).view("int32")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
