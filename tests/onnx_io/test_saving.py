import itertools
import os
import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py import operators as O
from serrano_py.onnx_io import files, saving
from tests.scenes import die, files_of_at_most, killed_in, peak_of, posix

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((3, 4), np.float32), RNG.standard_normal((4, 4), np.float32)


class Mish(sr.ElementwiseOperator):
    def formula(self, x):
        return x * F.tanh(F.softplus(x))


class Halve(sr.Operator):
    def infer(self, x):
        return [x]

    def forward(self, x):
        return [x / 2]


def model_of(build, seed=0):
    graph = sr.Graph(seed)
    graph.output("y", build(graph.input("x", ("n", 4)), graph.parameter("w", W)))
    return sr.Model(graph)


def elsewhere(path, feeds):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def kinds(model):
    return [operation.operator._operator_kind for operation in model.graph.operations]


def through_a_file(model, path):
    model.save(path)
    return sr.load(path)


def through_a_pickle(model, path):
    return pickle.loads(pickle.dumps(model))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture(params=[through_a_file, through_a_pickle])
def carried(request, path):
    return lambda model: request.param(model, path)


@pytest.fixture
def apart(monkeypatch):
    monkeypatch.setattr(saving, "INLINE_BYTES", 0)


def derivative(y, x):
    return sr.gradients(y.sum(), [x])[0]


def branching(x, w):
    return F.cond(x.sum() > 0, lambda: np.tanh(x @ w), lambda: x * x)


def nested(x, w):
    return F.cond(x.max() > -9, lambda: branching(x, w) + 1, lambda: x)


def branched(x):
    return np.tanh(x @ W) if x.sum() > 0 else x * x


CASES = {
    "standard": (lambda x, w: F.relu(x @ w), lambda x: np.maximum(x @ W, 0)),
    "ours": (lambda x, w: F.log1p(abs(x @ w)), lambda x: np.log1p(abs(x @ W))),
    "formula": (lambda x, w: Mish()(x), lambda x: x * np.tanh(np.log1p(np.exp(x)))),
    "shapes": (lambda x, w: x[::-1, 1:].T.reshape(-1), lambda x: x[::-1, 1:].T.reshape(-1)),
    "input": (lambda x, w: x, lambda x: x),
    "parameter": (lambda x, w: w, lambda x: W),
    "layer": (lambda x, w: F.fully_connected(x, w), lambda x: x @ W),
    "inference": (
        lambda x, w: F.dropout(O.BatchNormOperator(epsilon=3.0)(x))[0],
        lambda x: x / 2,
    ),
    "cond": (branching, branched),
    "nested cond": (nested, lambda x: branched(x) + 1),
    "gradient": (
        lambda x, w: derivative(np.tanh(x @ w), w),
        lambda x: x.T @ (1 - np.tanh(x @ W) ** 2),
    ),
    "broadcast gradient": (
        lambda x, w: derivative(x * x[:1], x),
        lambda x: x[:1] + np.eye(len(x), 1) * x.sum(0),
    ),
    "second gradient": (lambda x, w: derivative(derivative(np.sin(x), x), x), lambda x: -np.sin(x)),
    "cond gradient": (
        lambda x, w: derivative(branching(x, w), x),
        lambda x: (1 - np.tanh(x @ W) ** 2) @ W.T if x.sum() > 0 else 2 * x,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_file_is_standard_and_reads_back_as_the_same_model(case, path):
    build, expected = CASES[case]
    model = model_of(build)
    back = through_a_file(model, path)
    for x in (X, -X, X[:1]):
        for outputs in (elsewhere(path, {"x": x}), back.run({"x": x})):
            np.testing.assert_allclose(outputs["y"], expected(x), rtol=1e-4, atol=1e-5)
    assert (back.inputs, list(back.outputs)) == (model.inputs, ["y"])
    np.testing.assert_equal(back.parameters, model.parameters)
    if "gradient" not in case:  # which leaves nodes behind that the output does not need
        assert kinds(back) == kinds(model)
    assert kinds(through_a_file(back, path)) == kinds(back)


def test_a_formula_keeps_its_gradient(carried):
    soft = np.tanh(np.log1p(np.exp(X)))
    _, grads = carried(model_of(lambda x, w: Mish()(x))).grad({"x": X}, of="y", wrt=["x"])
    np.testing.assert_allclose(grads["x"], soft + X * (1 - soft**2) / (1 + np.exp(-X)), atol=1e-5)


def test_parameters_keep_their_values_and_flags_and_constants_stay_constants(carried):
    graph = sr.Graph()
    scalar, fixed = graph.parameter("scalar", np.float32(2)), graph.parameter("fixed", W, False)
    graph.parameter("unused", np.arange(3), trainable=False)
    graph.output("y", scalar * fixed + graph.constant(W))
    model = sr.Model(graph)
    model.update({"scalar": 3.0})
    back = carried(model)
    assert list(back.parameters) == ["scalar", "fixed", "unused"]
    outputs, grads = back.grad({}, of="y")
    np.testing.assert_allclose(outputs["y"], 4 * W, rtol=1e-6)
    assert grads == {"scalar": pytest.approx(W.sum(), abs=1e-5)}


def test_assignments_go_on(carried):
    graph = sr.Graph()
    a, b = graph.parameter("a", np.int64(0)), graph.parameter("b", np.int64(1))
    graph.assign(a, b)
    graph.assign(b, a + b)
    graph.output("next", b)
    model = sr.Model(graph)
    assert [model.run({})["next"] for _ in range(4)] == [1, 1, 2, 3]
    back = carried(model)
    assert [back.run({})["next"] for _ in range(3)] == [5, 8, 13]


def test_names_survive(path, carried):
    graph = sr.Graph()
    inner = O.ExpOperator(operator_label='a/é "b"\n')(graph.input("x y", ("batch size", None)))
    graph.output("first", -inner), graph.output("second", graph["first"])
    back = carried(model := sr.Model(graph))
    assert back.inputs["x y"].shape == ("batch size", None)
    np.testing.assert_allclose(back.run({"x y": X}, [inner.name])[inner.name], np.exp(X), 1e-6)
    model.save(path)
    assert list(back.outputs) == list(elsewhere(path, {"x y": X})) == ["first", "second"]


@pytest.mark.parametrize("seed", [0, None])
def test_random_streams_go_on(carried, seed):
    def noise(x, w):
        return F.random_normal(F.shape(x)) - F.random_normal(F.shape(x)) + F.dropout(x)[0]

    model = model_of(noise, seed)
    first = model.run({"x": X}, training=True)["y"]
    back = carried(model)
    ours, theirs = ([m.run({"x": X}, training=True)["y"] for _ in range(2)] for m in (model, back))
    np.testing.assert_array_equal(theirs, ours)
    assert len({y.tobytes() for y in (first, *theirs)}) == 3


def test_batch_norm_still_learns_its_statistics(carried):
    back = carried(model_of(lambda x, w: O.BatchNormOperator(0.75, operator_label="norm")(x)))
    y = back.run({"x": X}, training=True)["y"]
    np.testing.assert_allclose(y, (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5), atol=1e-5)
    np.testing.assert_allclose(back.parameters["norm.running_mean"], X.mean(0) / 4, atol=1e-6)


def test_delegates_breakpoints_and_the_scheduler_are_left_out(carried):
    heard = []
    watcher = type("Watcher", (), {"operator_will_begin_computation": heard.append})()
    graph = sr.Graph()
    y = graph.output("y", O.ExpOperator(computation_delegate=watcher)(graph.input("x", (3, 4))))
    y.operation.breakpoint = lambda *arguments: heard.append(arguments)
    with sr.Scheduler(1) as scheduler:
        model = sr.Model(graph, scheduler=scheduler, delegate=watcher)
    np.testing.assert_allclose(carried(model).run({"x": X})["y"], np.exp(X), rtol=1e-6)
    assert heard == []


def test_a_deep_model_is_carried(carried):
    graph = sr.Graph()
    y = graph.input("x", (2,), "int64")
    for _ in range(600):
        y = y[::-1]
    graph.output("y", y)
    assert carried(sr.Model(graph)).run({"x": [1, 2]})["y"].tolist() == [1, 2]


def test_python_code_is_refused_unless_nothing_needs_it(path):
    path.write_bytes(b"old")
    with pytest.raises(sr.ModelError, match=r"Cannot save .*Halve 'mine' is Python code"):
        model_of(lambda x, w: Halve(operator_label="mine")(x)).save(path)
    assert contents(path.parent) == {"model.onnx": b"old"}
    assert kinds(through_a_file(model_of(lambda x, w: (Halve()(x), x @ w)[1]), path)) == ["MatMul"]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("serrano_py.format_version", "2", "format version '2'.*upgrade"),
        ("serrano_py.model", "{", "is damaged"),
        ("serrano_py.model", '{"parameters": 3}', "is damaged"),
    ],
)
def test_newer_or_damaged_notes_are_refused(key, value, message, path):
    model_of(lambda x, w: x @ w).save(path)
    proto = onnx.load(path)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    assert metadata["serrano_py.format_version"] == "1"
    onnx.helper.set_model_props(proto, metadata | {key: value})
    with pytest.raises(sr.ModelError, match=message):
        sr.load(proto)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (b"\xff", "is damaged"),
        (b"[1]", "is damaged"),
        (b'{"class": "Log1pOperator", "settings": {"depth": 1}}', "is damaged"),
        (b'{"class": "Halve", "settings": {}}', "'Halve', which this release"),
    ],
)
def test_a_damaged_description_is_refused(description, message, path):
    model_of(lambda x, w: F.log1p(x)).save(path)
    proto = onnx.load(path)
    proto.graph.node[0].attribute[0].s = description
    with pytest.raises(sr.ModelError, match=message):
        sr.load(proto)


def test_what_a_loaded_file_said_of_itself_is_kept(path):
    text = """
    <ir_version: 8, opset_import: ["" : 17], domain: "org.zoo", model_version: 7,
     doc_string: "Finds cats.", metadata_props: ["names": "cat,dog", "license": "MIT"]>
    finder (float[2] x) => (float[2] y) { y = Relu(x) }"""
    model = sr.load(onnx.parser.parse_model(text))
    through_a_file(pickle.loads(pickle.dumps(sr.Model(model.graph))), path).save(path)
    saved = onnx.load(path)
    onnx.checker.check_model(saved)  # which refuses a key that comes twice
    said = saved.domain, saved.model_version, saved.doc_string, saved.graph.name
    assert said == ("org.zoo", 7, "Finds cats.", "finder")
    assert [(p.key, p.value) for p in saved.metadata_props[:2]] == [
        ("names", "cat,dog"),
        ("license", "MIT"),
    ]


def wide_model(scale=1):
    graph = sr.Graph()
    big = graph.parameter("big", np.full((4, 300), scale, np.float32))
    counts = graph.constant(np.arange(300))
    graph.output(
        "y", graph.input("x", ("n", 4)) @ graph.parameter("w", W) @ big + counts.astype("f")
    )
    return sr.Model(graph)


def assert_is_wide(outputs, scale=1):
    expected = scale * (X @ W).sum(1, keepdims=True) + np.arange(300)
    np.testing.assert_allclose(outputs["y"], expected, atol=1e-4)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_large_weights_go_to_a_data_file(apart, path):
    assert_is_wide(through_a_file(wide_model(), path).run({"x": X}))
    assert_is_wide(elsewhere(path, {"x": X}))
    (data,) = path.parent.glob("*.data")
    assert path.stat().st_size < 2400 and data.stat().st_size >= 4800 + 2400


def test_saving_again_removes_the_old_data_file(apart, monkeypatch, path):
    wide_model().save(path)
    assert_is_wide(through_a_file(wide_model(2), path).run({"x": X}), 2)
    assert len(contents(path.parent)) == 2
    monkeypatch.undo()
    wide_model().save(path)
    assert list(contents(path.parent)) == ["model.onnx"]


def test_a_model_that_was_moved_aside_keeps_its_data_file(apart, path):
    wide_model().save(path)
    best = path.rename(path.with_name("best.onnx"))
    wide_model(2).save(path)
    assert_is_wide(sr.load(best).run({"x": X}))


@pytest.mark.parametrize("name", ["best.onnx", "model.onnx.bak"])
def test_a_data_file_stays_until_the_last_model_that_names_it_is_replaced(name, apart, path):
    wide_model().save(path)
    copy = shutil.copy(path, path.with_name(name))
    wide_model(2).save(path)
    assert_is_wide(sr.load(copy).run({"x": X}))
    wide_model(3).save(copy)
    assert len(contents(path.parent)) == 4


def test_a_copy_that_is_touched_during_a_save_keeps_its_data_file(apart, monkeypatch, path):
    wide_model().save(path)
    copy, lift = shutil.copy(path, path.with_name("best.onnx")), files.without_weights
    times = itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(
            files, "without_weights", lambda file: os.utime(copy, (0, next(times))) or lift(file)
        )
        wide_model(2).save(path)
    assert_is_wide(sr.load(copy).run({"x": X}))


@posix
def test_a_data_file_lies_beside_a_links_target_and_is_as_private(apart, path):
    (link := path.parent / "links" / "current.onnx").parent.mkdir()
    link.symlink_to(path)
    path.touch(0o600)
    for scale in (1, 2):
        wide_model(scale).save(link)
    (data,) = path.parent.rglob("*.data")
    assert data.parent == path.parent and data.stat().st_mode == path.stat().st_mode == 0o100600
    assert_is_wide(sr.load(link).run({"x": X}), 2)


@posix
def test_a_model_with_a_data_file_cannot_go_down_a_pipe(apart, path):
    os.mkfifo(path)
    with pytest.raises(sr.ModelError, match="needs a folder"):
        wide_model().save(path)


@pytest.mark.parametrize("error", [OSError(28, "No space left"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize(("limit", "survived"), [(saving.INLINE_BYTES, 0), (0, 0), (0, 1)])
def test_a_failed_save_leaves_the_old_files_whole(limit, survived, error, monkeypatch, path):
    monkeypatch.setattr(saving, "INLINE_BYTES", limit)
    wide_model().save(path)
    before, model, calls = contents(path.parent), wide_model(2), iter(range(2))

    def fsync(_):
        if next(calls) == survived:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(type(error)):
        model.save(path)
    assert contents(path.parent) == before


def test_an_interruption_just_after_the_replacement_keeps_the_new_data(apart, monkeypatch, path):
    wide_model().save(path)
    replace = Path.replace

    def interrupted(draft, target):
        replace(draft, target)
        if target == path:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        wide_model(2).save(path)
    assert_is_wide(sr.load(path).run({"x": X}), 2)


@pytest.mark.parametrize("limit", [saving.INLINE_BYTES, 0])
def test_a_full_disk_is_reported_with_the_path(limit, monkeypatch, path):
    monkeypatch.setattr(saving, "INLINE_BYTES", limit)
    (model := wide_model()).save(path)
    before = contents(path.parent)
    with pytest.raises(OSError, match=r"too large: '.*model\.onnx"), files_of_at_most(3000):
        model.save(path)
    assert contents(path.parent) == before


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("renames", [0, 1, 2], ids=["no file", "the data", "both files"])
def test_a_killed_save_leaves_a_whole_model_and_the_next_clears_up(renames, apart, path):
    def replace_until_killed(*paths):
        if renames:
            replace(*paths)
        if next(calls) >= renames:
            die()

    def save_until_killed():
        Path.replace = replace_until_killed
        second.save(path)

    replace, calls = Path.replace, itertools.count(1)
    first, second = wide_model(), wide_model(2)
    first.save(path)
    killed_in(save_until_killed)
    assert len(contents(path.parent)) > 2
    first.save(path.with_name("other.onnx"))
    assert len(contents(path.parent)) == 4
    assert_is_wide(sr.load(path).run({"x": X}), 2 if renames == 2 else 1)


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("limit", [0, saving.INLINE_BYTES])
def test_a_load_says_where_a_killed_overwrite_has_left_the_old_model(limit, monkeypatch, path):
    def save_until_killed():
        monkeypatch.setattr("serrano_py.core.files._rename_unless_mounted", lambda *_: False)
        monkeypatch.setattr("serrano_py.core.overwriting._copy_range", die)
        newer.save(path)

    monkeypatch.setattr(saving, "INLINE_BYTES", limit)
    wide_model().save(path)
    newer = wide_model(2)
    killed_in(save_until_killed)
    newer.save(path.with_name("neighbour.onnx"))
    with pytest.raises(sr.ModelError, match="a save over it has not ended") as raised:
        sr.load(path)
    backup = str(raised.value).split("'")[1]
    assert_is_wide(sr.load(backup).run({"x": X}))
    newer.save(path)
    assert len(contents(path.parent)) == (2 if limit else 4)


def stack_of(weights):
    graph = sr.Graph()
    x = graph.input("x", ("n", 1000))
    for index, w in enumerate(weights):
        w = graph.parameter(f"w{index}", w).astype("float32")
        x = x @ (w.T if index % 2 else w)
    graph.output("y", x)
    return sr.Model(graph)


@pytest.mark.parametrize("limit", [saving.INLINE_BYTES, 0])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_save_holds_one_weight_at_a_time(dtype, limit, monkeypatch, path):
    monkeypatch.setattr(saving, "INLINE_BYTES", limit)
    monkeypatch.setattr(saving, "_CHUNK", 1 << 14)
    weights = RNG.standard_normal((4, 1000, 1000), np.float32).astype(dtype)
    model = stack_of(weights)
    assert peak_of(lambda: model.save(path)) < 1.25 * weights[0].nbytes
    saved = [onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer]
    np.testing.assert_array_equal(saved, weights)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (3, 1001)])
@pytest.mark.parametrize("dtype", [bool, np.int64, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_an_initializer_is_what_onnx_would_have_written(dtype, shape, monkeypatch, path):
    monkeypatch.setattr(saving, "_CHUNK", 8)
    graph, array = sr.Graph(), RNG.integers(-8, 8, shape).astype(dtype)
    graph.output("w", graph.parameter("w", array, trainable=False))
    sr.Model(graph).save(path)
    (saved,) = onnx.load(path).graph.initializer
    expected = onnx.numpy_helper.from_array(np.asarray(array), "w")
    assert saved.raw_data == expected.raw_data
    assert (saved.name, saved.dims, saved.data_type) == ("w", expected.dims, expected.data_type)


def test_a_large_constant_of_a_loop_is_saved_as_the_weights_are(apart, path):
    wide = RNG.standard_normal((4, 5000), np.float32)
    model = model_of(lambda x, w: F.scan(lambda c, row: (c, row @ wide), 0.0, x)[1])
    back = through_a_file(through_a_file(model, path), path)
    (data,) = path.parent.glob("*.data")
    assert path.stat().st_size < wide.nbytes / 10 and data.stat().st_size == wide.nbytes
    assert list(back.parameters) == ["w"]
    for outputs in (back.run({"x": X}), elsewhere(path, {"x": X})):
        np.testing.assert_allclose(outputs["y"], X @ wide, atol=1e-5)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent[/\\]+model\.onnx"):
        wide_model().save(tmp_path / "absent" / "model.onnx")


def test_an_imported_loop_is_saved(path):
    text = """
    <ir_version: 8, opset_import: ["" : 17]>
    g (float[2] x, int64 n) => (float[2] y, float[k, 2] all) {
        y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v) => (
            bool d, float[2] w, float[2] o
        ) { d = Identity(c)  w = Add(v, x)  o = Neg(w) }>
    }"""
    back = through_a_file(sr.load(onnx.parser.parse_model(text)), path)
    feeds = {"x": np.array([1, 2], np.float32), "n": np.array(2)}
    for outputs in (back.run(feeds), elsewhere(path, feeds)):
        np.testing.assert_equal(outputs, {"y": [3, 6], "all": [[-2, -4], [-3, -6]]})
