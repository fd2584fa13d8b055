"""`InferenceSession` beside ONNX Runtime's."""

import asyncio
from types import MappingProxyType

import numpy as np
import onnxruntime as ort
import pytest

import serrano_py as sr
from serrano_py.delegates import Profiler
from serrano_py.models import runner
from serrano_py.onnx import InferenceSession
from tests.onnx.sessions import PAIR, X, serialized


@pytest.fixture(scope="module")
def session():
    return InferenceSession(PAIR)


def assert_same(ours, theirs):
    assert type(ours) is list
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize(
    "names", [None, [], ["relu"], ["relu", "sum"], ("sum", "relu"), ["sum", "relu", "sum"]]
)
def test_outputs_come_in_the_order_asked(session, names):
    want = ort.InferenceSession(PAIR).run(names, {"x": X})
    assert_same(session.run(names, {"x": X}), want)
    assert_same(session.run(output_names=names, input_feed={"x": X}, run_options=None), want)
    assert_same(asyncio.run(session.run_async(names, {"x": X}, ort.RunOptions())), want)


@pytest.mark.parametrize(
    "feeds",
    [{"x": X, "w": X[0]}, {"x": X, "w": None}, {"x": X, "speaker": None}, {"x": X.tolist()}],
    ids=["initializer", "none for an initializer", "none for no input", "list"],
)
def test_feeds(session, feeds):
    want = ort.InferenceSession(PAIR).run(None, feeds)
    assert_same(session.run(None, feeds), want)
    assert_same(session.run(None, MappingProxyType(feeds)), want)


@pytest.mark.parametrize("form", [iter, np.array, lambda names: dict.fromkeys(names).keys()])
def test_names_come_in_any_iterable(session, form):
    want = ort.InferenceSession(PAIR).run(["relu", "sum"], {"x": X})
    assert_same(session.run(form(["relu", "sum"]), {"x": X}), want)


def test_an_ort_value_may_be_fed(session):
    assert_same(session.run(["relu"], {"x": ort.OrtValue.ortvalue_from_numpy(X)}), [X.clip(0)])


@pytest.mark.parametrize("feeds", [{}, {"p": None}, {"p": X[0]}])
def test_an_optional_input_may_be_left_out(feeds):
    file = serialized("""g(optional(float[3]) p) => (bool has, optional(float[3]) same)
        { has = OptionalHasElement(p)  same = Identity(p) }""")
    assert_same(
        InferenceSession(file).run(None, feeds), ort.InferenceSession(file).run(None, feeds)
    )


def test_sequences_are_lists():
    file = serialized(
        "g(seq(float[3]) s, float[3] x) => (seq(float[3]) y) {y = SequenceInsert(s, x)}"
    )
    (y,) = InferenceSession(file).run(None, {"s": [X[0]], "x": X[1]})
    assert_same(y, list(X))


@pytest.mark.parametrize("form", [str, lambda path: path])
def test_a_path_and_the_options_of_load(tmp_path, form):
    (path := tmp_path / "pair.onnx").write_bytes(PAIR)
    profiler = Profiler()
    session = InferenceSession(form(path), delegate=profiler, disabled_optimizers=["GeluFusion"])
    assert_same(session.run(["relu"], {"x": X}), [X.clip(0)])
    assert isinstance(session.model, sr.Model) and "relu" in profiler.table().lower()
    assert session._model_path == str(path)


def test_naming_every_output_compiles_nothing_more(monkeypatch):
    session = InferenceSession(PAIR)
    monkeypatch.setattr(runner, "program_for", None)
    assert len(session.run(["relu", "sum"], {"x": X})) == 2


def test_a_run_assigns_no_parameter(tmp_path):
    graph = sr.Graph()
    total = graph.parameter("total", np.zeros(3, np.float32))
    graph.assign(total, graph.output("y", total + graph.input("x", (3,))))
    sr.Model(graph).save(path := tmp_path / "counter.onnx")
    ours, theirs = InferenceSession(path), ort.InferenceSession(path)
    for _ in range(2):
        assert_same(ours.run(None, {"x": X[0]}), theirs.run(None, {"x": X[0]}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sum", {"x": X}), "is a list or None, not a str"),
        (({"x": X}, None), r"session.run\(None, feeds\)"),
        (([["sum"]], {"x": X}), "holds strings, not a list"),
        ((["total"], {"x": X}), "no value 'total'"),
        ((None, {}), "Nothing was fed for the input 'x'"),
        ((None, {"x": X, "y": X}), "no input 'y'"),
        ((None, [X]), "dictionary by name"),
        ((None, {"x": X}, print), "RunOptions or None"),
    ],
)
def test_bad_calls(session, arguments, message):
    with pytest.raises(sr.InputError, match=message):
        session.run(*arguments)


def test_a_callback_is_refused_at_the_call(session):
    with pytest.raises(TypeError):
        session.run_async(None, {"x": X}, print, None)
    with pytest.raises(TypeError, match=r"InferenceSession\(\) .* 'optimise'"):
        InferenceSession(PAIR, optimise=False)


def test_a_terminated_run_does_not_start(session):
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(sr.InputError, match="terminate"):
        session.run(None, {"x": X}, options)


@pytest.mark.parametrize(
    "name", ["io_binding", "run_with_iobinding", "run_with_ort_values", "end_profiling"]
)
def test_what_is_not_supported_says_so(session, name):
    with pytest.raises(sr.InputError, match="does not support"):
        getattr(session, name)()


def test_a_bad_file_is_named_once(tmp_path):
    (path := tmp_path / "page.onnx").write_text("<html>")
    with pytest.raises(sr.ModelError, match=r"^Cannot load \S+page.onnx: it is an HTML page"):
        InferenceSession(path)
