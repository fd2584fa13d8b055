"""Control flow, functions and containers in ONNX files, against ONNX Runtime."""

import asyncio
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest

import serrano_py as sr

X = np.arange(6, dtype=np.float32).reshape(3, 2)


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "f": 1]> {text}')


def agree(model, **feeds):
    feeds = {
        name: value if isinstance(value, list) else np.asarray(value)
        for name, value in feeds.items()
    }
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for optimize in (True, False):
        got = list(sr.load(model, optimize=optimize).run(feeds).values())
        np.testing.assert_equal(got, wanted)
    with tempfile.TemporaryDirectory() as folder:
        sr.load(model).save(path := f"{folder}/saved.onnx")
        onnx.checker.check_model(path, full_check=True)
        np.testing.assert_equal(list(sr.load(path).run(feeds).values()), wanted)
        np.testing.assert_equal(onnxruntime.InferenceSession(path).run(None, feeds), wanted)


GROWING = """
g (int64 count, float[n, 2] x) => (float[?, 2] grown, float[?] sums) <float limit = {100}> {
    going = Constant <value = bool {1}> ()
    grown, sums = Loop (count, going, x) <body = b (int64 i, bool c, float[?, 2] so_far)
            => (bool again, float[?, 2] more, float total) {
        more = Concat <axis = 0> (so_far, x)
        total = ReduceSum <keepdims = 0> (more)
        again = Less (total, limit)
    }>
}"""


@pytest.mark.parametrize("count", [0, 2, 50])
def test_a_loop_whose_value_grows_until_its_condition_fails(count):
    agree(parse(GROWING), count=count, x=X)


async def test_an_endless_loop_can_be_cancelled():
    model = sr.load(parse(GROWING))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.3):
            await model.run_async({"count": 2**62, "x": np.zeros((0, 2))})
    assert model.run({"count": 1, "x": X})["sums"].tolist() == [30]


def test_a_scan_backwards_along_another_axis():
    model = parse("""
    g (float[3] start, float[3, n] x) => (float[3] last, float[3, n] all) {
        last, all = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[3] state, float[3] column) => (float[3] next, float[3] shown) {
            twice = Add (state, state)
            next = Add (twice, column)
            shown = Neg (next)
        }>
    }""")
    agree(model, start=X[:, 0], x=X)


@pytest.mark.parametrize("outer, inner", [(True, True), (True, False), (False, True)])
def test_nested_branches_read_the_graphs_around_them(outer, inner):
    model = parse("""
    g (bool outer, bool inner, float[n, 2] x) => (float[?, ?] y) <float[2, 2] w = {1, 2, 3, 4}> {
        y = If (outer) <else_branch = e () => (float[?, ?] t) { t = Transpose (x) },
                then_branch = t () => (float[?, ?] r) {
            p = MatMul (x, w)
            r = If (inner) <then_branch = a () => (float[?, ?] q) { q = MatMul (p, w) },
                    else_branch = b () => (float[?, ?] q) { q = Add (p, x) }>
        }>
    }""")
    agree(model, outer=outer, inner=inner, x=X)


def test_local_functions_with_attributes_defaults_and_absent_inputs():
    model = parse("""
    g (float[n, 2] x) => (float[n, 2] y) {
        a = f.Outer <slope = 0.5> (x)
        y = f.Outer (a)
    }
    <domain: "f", opset_import: ["": 18, "f": 1]>
    Outer <slope: float = 0.25> (v) => (out) {
        a = Neg (v)
        out = f.Inner <amount: float = @slope> (a)
    }
    <domain: "f", opset_import: ["": 18]>
    Inner <amount> (v, axes) => (out) {
        a = LeakyRelu <alpha: float = @amount> (v)
        most = ReduceMax (v, axes)
        out = Sub (a, most)
    }""")
    agree(model, x=X - 2)


def test_sequences_are_fed_and_returned_as_lists():
    model = parse("""
    g (seq(float[?, 2]) given, float[n, 2] x) => (seq(float[?, 2]) more, float[?, 2] joined) {
        doubled = Add (x, x)
        more = SequenceInsert (given, doubled)
        all = ConcatFromSequence <axis = 0> (more)
        joined = Neg (all)
    }""")
    agree(model, given=[X, X[:1]], x=X)
    assert not np.shares_memory(sr.load(model).run({"given": [X], "x": X})["more"][0], X)
    with pytest.raises(sr.InputError, match="rank 2"):
        sr.load(model).run({"given": [X[0]], "x": X})
    with pytest.raises(sr.InputError, match=r"'given'.*list"):
        sr.load(model).run({"given": X, "x": X})


@pytest.mark.parametrize("present", [True, False])
def test_an_optional_that_a_branch_may_fill(present):
    model = parse("""
    g (bool present, float[n, 2] x) => (bool has) {
        maybe = If (present) <
                then_branch = a () => (optional(float[?, 2]) o) { o = Optional (x) },
                else_branch = b () => (optional(float[?, 2]) o) {
            o = Optional <type: type_proto = float[?, 2]> ()
        }>
        has = OptionalHasElement (maybe)
    }""")
    agree(model, present=present, x=X)


def test_nodes_out_of_order_are_sorted():
    agree(parse("g (float[3, 2] x) => (float[3, 2] y) { y = Add (a, x) \n a = Abs (x) }"), x=X)


def calling(levels, calls):
    body = "\n".join(f"v{i + 1} = f.F{{below}} (v{i})" for i in range(calls))
    head = '<domain: "f", opset_import: ["": 18, "f": 1]>'
    functions = [
        f"{head} F{n + 1} (v0) => (v{calls}) {{ {body.format(below=n)} }}" for n in range(levels)
    ]
    main = f"g (float[2] x) => (float[2] y) {{ y = f.F{levels} (x) }}"
    return parse("\n".join([main, f"{head} F0 (v) => (w) {{ w = Neg (v) }}", *functions]))


def test_functions_that_nest_or_expand_without_bound_are_refused():
    recursive = calling(1, 1)
    recursive.functions[1].node[0].op_type = "F1"
    for model, cause in (
        (recursive, "nest"),
        (calling(40, 1), "nest"),
        (calling(30, 2), "expands"),
    ):
        with pytest.raises(sr.ModelError, match=cause):
            sr.load(model)
