import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest

from serrano_py.cli import main

LAYER = """
layer (float[batch, 4] x, int64[batch, tokens] ids)
=> (float[batch, 2] y, float[batch, tokens, 2] e)
<float[4, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[2] b = {1, 2}> {
    [product] p = MatMul(x, w)
    [bias] q = Add(p, b)
    [activation] y = Relu(q)
    [lookup] e = Gather(w, ids)
}"""
UNSUPPORTED = """
odd (complex64[n] words, float[?] x) => (float[n] y) <float[2] b = {1, 2}> {
    a = com.example.Magic(x, b)
    c = Relu(a)
    y = local.Wrapper(c)
}
<domain: "local", opset_import: ["" : 17]>
Wrapper (x) => (y) { y = NoSuchThing(x) }"""


def write(text, name="model.onnx"):
    header = '<ir_version: 8, opset_import: ["" : 17, "com.example" : 1, "local" : 1]>'
    onnx.save(onnx.parser.parse_model(header + text), name)


@pytest.fixture
def serrano(tmp_path, monkeypatch, capsys):
    """The command's status, its output with single spaces, and its errors."""
    monkeypatch.chdir(tmp_path)
    write(LAYER)

    def serrano(command):
        try:
            status = main(command.split(" ") if command else [])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return status, [re.sub(" +", " ", line).strip() for line in out.split("\n")], err

    return serrano


def test_inspect_shows_the_model_and_what_is_fused(serrano):
    status, lines, _ = serrano("inspect model.onnx")
    assert status == 0
    assert {
        "x float32 (batch, 4)",
        "ids int64 (batch, tokens)",
        "y float32 (batch, 2)",
        "Operators: 4 nodes of 4 kinds",
        "Relu 1",
        "Parameters: 10 numbers in 2 tensors",
        "w float32 (4, 2) 8",
        "Plan: 2 steps",
        "1 MatMul kernel MatMul, Add, ReLU",
    } <= set(lines)
    assert "MatMul kernel product, bias, activation" in serrano("inspect model.onnx --all")[1]


def test_inspect_lists_unsupported_operators_even_inside_functions(serrano):
    write(UNSUPPORTED)
    status, lines, _ = serrano("inspect model.onnx")
    assert status == 0
    assert {
        "words it has the element type COMPLEX64, which is not supported.",
        "x float32 (?)",
        "com.example.Magic 1 unsupported",
        "Relu 1",
        "b (2) 2",
        "No plan, because these are unsupported: NoSuchThing, com.example.Magic",
    } <= set(lines)


def test_inspect_shows_the_metadata_and_the_types_of_the_weights(serrano):
    model = onnx.load("model.onnx")
    onnx.helper.set_model_props(model, {"labels": "cat\n" + "dog" * 40})
    model.graph.initializer.add(name="n", data_type=onnx.TensorProto.INT4, dims=[3], raw_data=b"ab")
    onnx.save(model, "model.onnx")
    lines = serrano("inspect model.onnx")[1]
    assert {f"labels cat\\n{'dog' * 22}do...", "float32 2 10", "int4 1 3"} <= set(lines)
    assert f"labels cat\\n{'dog' * 40}" in serrano("inspect model.onnx --all")[1]


def test_inspect_says_which_speed_paths_were_missed(serrano):
    write("""g (float8e4m3fn[n] x) => (float[n] y, double[n] z)
        { y = Cast<to=1>(x)  z = Cast<to=11>(x) }""")
    model = onnx.load("model.onnx")
    model.opset_import[0].version = 19
    model.graph.node[0].name, model.graph.node[1].name = "red\x1b[31m", "other"
    onnx.save(model, "model.onnx")
    row = "2 native kernel the device has none for these types (red\\x1b[31m, {})"
    assert {"Missed speed paths", row.format("...")} <= set(serrano("inspect model.onnx")[1])
    assert row.format("other") in serrano("inspect model.onnx --all")[1]
    write(LAYER)
    assert "Missed speed paths" not in serrano("inspect model.onnx")[1]


def test_inspect_reports_the_misses_after_a_shape_that_data_decides(serrano):
    write("""g (float[n] x) => (float[2, k, 32] y)
        <int64[2] shape = {-1, 8}, float zero = {0}, int64[3] dims = {2, 8, 32}> {
        positive = Greater(x, zero)
        kept = Compress(x, positive)
        rows = Reshape(kept, shape)
        stack = ConstantOfShape<value = float[1] {1}>(dims)
        [late] y = MatMul(rows, stack) }""")
    lines = serrano("inspect model.onnx")[1]
    assert any(re.fullmatch(r"1 packed weights .* \(late\)", line) for line in lines)


def test_inspect_says_whether_a_state_grows_in_place(serrano):
    write("""g (float[n] "past_key_values.0", float[m] old, float[1] x)
        => (float[k] "present.0", float[j] new) {
        "present.0" = Concat<axis=0>("past_key_values.0", x)
        [prepend] new = Concat<axis=0>(x, old) }""")
    assert "Plan: 2 steps, with 1 of 1 state growing in place" in serrano("inspect model.onnx")[1]
    lines = serrano("inspect model.onnx --carry old new")[1]
    assert "Plan: 2 steps, with 0 of 1 state growing in place" in lines
    assert any(re.fullmatch(r"1 growth in place .* \(prepend\)", line) for line in lines)
    status, _, error = serrano("inspect model.onnx --carry old nothing")
    assert status == 1 and "no output 'nothing'" in error


def test_inspect_says_which_inputs_choose_among_plans(serrano):
    write("""g (float[2] x, bool flag) => (float[2] y) { y = If(flag) <
        then_branch = a () => (float[2] p) { p = Neg(x) },
        else_branch = b () => (float[2] q) { q = Abs(x) }> }""")
    assert any(line.endswith("these decide: flag") for line in serrano("inspect model.onnx")[1])


def test_inspect_says_what_waits_for_data(serrano):
    write("g (float[n] x) => (int64[1, m] y) { found = NonZero(x)  y = Neg(found) }")
    _, lines, _ = serrano("inspect model.onnx")
    assert {"Plan: 1 step, and 1 node left until data gives a shape", "1 NonZero Python"} <= set(
        lines
    )


@pytest.mark.parametrize("command", ["inspect --all", "profile --by label --plot plot.svg"])
def test_names_stay_text(serrano, command):
    model, name = onnx.load("model.onnx"), "a\x1b[2J\nb\u202e$\\c{$"
    model.graph.input[0].name = model.graph.node[0].input[0] = model.producer_name = name
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = model.graph.node[3].name = name
    onnx.save(model, "model.onnx")
    status, lines, _ = serrano(f"{command} model.onnx")
    assert status == 0 and all(line.isprintable() for line in lines)
    assert sum(line.count(r"a\x1b[2J\nb\u202e$\c{$") for line in lines) >= 2


def test_profile_generates_feeds_and_writes_a_trace_and_a_plot(serrano, tmp_path):
    status, lines, _ = serrano(
        "profile model.onnx --dim batch=5 --runs 3 --trace t.json --plot p.PNG"
    )
    assert status == 0
    assert {"x float32 (5, 4) generated", "ids int64 (5, 1) generated"} <= set(lines)
    assert any(line.startswith("3 runs: median") for line in lines)
    assert any(line.startswith("MatMul 3 ") for line in lines)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert sorted(e["cat"] for e in events if e["ph"] == "X") == ["Gather"] * 3 + ["MatMul"] * 3
    assert (tmp_path / "p.PNG").read_bytes().startswith(b"\x89PNG")


def test_generated_feeds_follow_the_axes_of_those_from_a_file(serrano):
    np.savez("feeds.npz", ids=np.zeros((7, 3), np.int32))
    status, lines, _ = serrano("profile model.onnx --feeds feeds.npz --no-optimize --threads 1")
    assert status == 0 and lines[0] == "model.onnx on 1 thread"
    assert {"ids int32 (7, 3)", "x float32 (7, 4) generated"} <= set(lines)
    assert any(line.startswith("ReLU 10 ") for line in lines)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("inspect model.onnx a\nb", 2, r"unrecognized arguments: a\nb"),
        ("inspect absent\x1b.onnx", 1, r"absent\x1b.onnx: there is no such file"),
        ("inspect feeds.npz", 1, "a zip archive"),
        ("profile odd.onnx", 1, "not supported: 'NoSuchThing', 'com.example.Magic'"),
        ("profile model.onnx --dim batch", 2, "such as batch=4"),
        ("profile model.onnx --dim batch=-1", 2, "such as batch=4"),
        ("profile model.onnx --dim size=4", 1, "The named axes: ['batch', 'tokens']"),
        (f"profile model.onnx --dim batch={10**30}", 1, "too large for memory"),
        ("profile model.onnx --runs 0", 2, "not a positive whole number"),
        ("profile model.onnx --threads 1000000", 1, "workers must be"),
        ("profile model.onnx --feeds absent.npz", 1, "No such file"),
        ("profile model.onnx --feeds model.onnx", 1, "not an .npz file"),
        ("profile model.onnx --feeds objects.npz", 1, "plain arrays"),
        ("profile model.onnx --feeds feeds.npz", 1, "no input 'z'"),
        ("profile model.onnx --feeds feeds.npz --dim batch=3", 1, "batch=2, and --dim disagrees"),
        ("profile model.onnx --plot plot.txt", 2, ".png, .svg, .pdf"),
        ("profile model.onnx --trace absent/t.json", 1, "a folder that exists"),
        ("profile model.onnx --trace ./model.onnx", 1, "also reads or writes"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(serrano, tmp_path, command, status, message):
    write(UNSUPPORTED, "odd.onnx")
    np.savez("feeds.npz", x=np.ones((2, 4)), z=1)
    np.savez("objects.npz", x=np.array([{}]))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    actual, _, error = serrano(command)
    assert actual == status and re.fullmatch(r"serrano: error: [^\n]+\n", error)
    assert message in error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_module_runs_in_an_ascii_terminal(serrano):
    write(LAYER, "é.onnx")
    command = [sys.executable, "-m", "serrano_py", "inspect", "é.onnx"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert output.startswith(rb"\xe9.onnx: opset 17")


def test_a_reader_that_leaves_causes_no_traceback(serrano):
    command = [sys.executable, "-m", "serrano_py", "inspect", "model.onnx"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
