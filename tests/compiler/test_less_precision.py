"""`precision=` rounds the factors of products by as much as it says, and row by row."""

import asyncio
import pickle

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends import devices
from serrano_py.backends.cpu.gemm import dots
from serrano_py.codegen.target import host, limited
from serrano_py.generation import Generator
from serrano_py.onnx import InferenceSession
from serrano_py.operators.rounding import RoundRowsOperator, signs
from tests.compiler.checking import assert_close, assert_same, model_of, normal, run
from tests.generation import tiny
from tests.onnx_io.families.quantized_nodes import n_bits

W, PRECISIONS = normal(192, 70), ["int8", "bfloat16"]
#: Rounding errors are about a four-hundredth of a row's typical element, on each side.
TOLERANCE = 0.02
CONVOLUTIONS = {
    "pointwise": (normal(80, 64, 1, 1), {}),
    "strided pointwise": (normal(80, 64, 1, 1), {"stride": 2}),
    "padded": (normal(40, 64, 3, 3), {"padding": 1}),
    "strided": (normal(40, 64, 5, 2), {"stride": 2, "padding": 2}),
}


@pytest.fixture(params=[None, "avx2", "sse4"])
def every_level(request, monkeypatch):
    target = limited(host(), request.param) if request.param else host()
    monkeypatch.setattr(devices, "host", lambda: target)


def errors(got, expected):
    """Of each row of the batch, over its size."""
    got, expected = (x.reshape(len(x), -1) for x in (got, expected))
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


def linear(precision, w=W, **options):
    graph = sr.Graph()
    graph.output("y", graph.input("x", ("n", len(w))) @ graph.parameter("w", w))
    return sr.Model(graph, precision=precision, **options)


def as_bfloat16(x):
    """If this processor is one that rounds."""
    is_rounded = dots.has_fast_bfloat16(host())
    return (x.astype(ml_dtypes.bfloat16) if is_rounded else x).astype(float)


@pytest.mark.parametrize("block", [16, 32, 64])
def test_rows_are_rotated_by_hadamard_matrices_and_rounded(block):
    x, op = normal(3, 5, 192), RoundRowsOperator("int8", 100, block)
    rotation = np.diag(signs(block)) @ scipy.linalg.hadamard(block) / block
    rotated = (x.reshape(-1, block) @ rotation).reshape(x.shape)
    rounded, largest = op.forward(x)
    assert_close(largest, abs(rotated).max(-1, keepdims=True))
    assert abs(rounded - rotated / largest * 100).max() <= 0.501


@pytest.mark.usefixtures("every_level")
@pytest.mark.parametrize(("dtype", "block"), [("uint8", 64), ("int8", 16)])
def test_the_kernel_has_the_bits_of_the_numpy_form(dtype, block):
    x = normal(9, 192) * np.float32(10.0 ** np.arange(-36, 37, 9))[:, None]
    op, least = RoundRowsOperator(dtype, 127, block), np.float32([[0.5]])
    for given in ([x], [x, least]):
        got = run(model_of(lambda *xs: tuple(op(*xs)), *given), *given)
        for pair in zip(got, op.forward(*given), strict=True):
            assert_same(*pair)


@pytest.mark.usefixtures("every_level")
def test_int8_is_close_for_rows_of_any_size_and_shape():
    x = normal(6, 192)
    x[0] *= 1e-20
    x[1] *= 1e20
    x[2] = np.maximum(x[2], 0) + 5
    x[3, 17] = 300  # an outlier, beside which plain rounding would leave most elements 0
    got, expected = linear("int8")(x=x)["y"], x.astype(float) @ W
    assert errors(got, expected).min() > 0.001 and errors(got, expected).max() < TOLERANCE

    # The hard case is a weight that ignores the outlier, so that it makes no result larger.
    ignoring, step = W * (np.arange(192) != 17)[:, None], 300 / 127
    got, expected = linear("int8", ignoring)(x=x[3:4])["y"], x[3:4] @ ignoring
    assert errors(got, expected) < 0.6 * errors(np.rint(x[3:4] / step) * step @ ignoring, expected)


def test_bfloat16_sums_rounded_factors_in_float32():
    x, w = normal(21, 3000), normal(3000, 70)
    assert errors(linear("bfloat16", w)(x=x)["y"], as_bfloat16(x) @ as_bfloat16(w)).max() < 2e-6


@pytest.mark.parametrize(("rows", "depth"), [(1, 192), (3, 8192)], ids=["thin", "deep"])
def test_bfloat16_of_a_weight_that_is_rounded_in_each_run(rows, depth):
    x, w = normal(rows, depth), normal(depth, 32)
    got = run(model_of(lambda x: x @ w, x, precision="bfloat16", optimize=False), x)
    assert errors(got, as_bfloat16(x) @ as_bfloat16(w)).max() < 4e-6


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_row_depends_on_no_other(precision):
    x, model = normal(40, 192), linear(precision)
    x[1], x[2, 5], x[3, 9] = 0, np.nan, np.inf
    whole = model(x=x)["y"]
    assert not whole[1].any() and not np.isfinite(whole[2:4]).any()
    assert model(x=x[:0])["y"].shape == (0, 70)

    async def together():
        return await asyncio.gather(*(model.run_async({"x": row[None]}) for row in x))

    assert_same(np.concatenate([each["y"] for each in asyncio.run(together())]), whole)
    assert_same(linear(precision, optimize=False)(x=x)["y"], whole)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(name, precision):
    w, settings = CONVOLUTIONS[name]
    x = np.maximum(normal(3, 64, 9, 14), 0) * np.float32([1, 1e6, 1e-6])[:, None, None, None]
    spec = ("n", 64, "height", "width")
    model = model_of(lambda x: F.conv2d(x, w, **settings), spec, precision=precision)
    got, expected = run(model, x), F.conv2d(x.astype(float), w.astype(float), **settings)
    assert errors(got, expected).max() < TOLERANCE
    assert precision != "int8" or errors(got, expected).min() > 0.001
    assert_same(run(model, x[2:]), got[2:])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_only_the_rows_that_are_read_are_multiplied(precision, plans):
    x = normal(2, 50, 192)
    last = run(model_of(lambda x: (x @ W + 1)[:, -1], x, precision=precision), x)
    assert max(y.view.size for step in plans[-1].steps for y in step.outputs) <= 2 * 192
    assert_same(last, run(model_of(lambda x: x @ W + 1, x, precision=precision), x)[:, -1])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_given_weights_are_what_is_read_saved_and_trained(precision, tmp_path):
    x, model = normal(5, 192), linear(precision)
    rounded = model(x=x)["y"]
    model.save(path := tmp_path / "model.onnx")
    assert_same(sr.load(path).parameters["w"], W)
    assert_same(model.parameters["w"], W)
    others = [sr.load(path, precision=precision), pickle.loads(pickle.dumps(model))]
    others += [asyncio.run(sr.load_async(path, precision=precision))]
    for other in [*others, InferenceSession(path, precision=precision).model]:
        assert_same(other(x=x)["y"], rounded)

    outputs, gradients = model.grad({"x": x}, "y", ["x"])
    assert_close(outputs["y"], x @ W, 1e-4)
    assert_close(gradients["x"], np.tile(W.sum(1), (5, 1)), 1e-4)
    model.update({"w": -2 * W})
    assert_same(model(x=x)["y"], -2 * rounded)


def test_a_4_bit_weight_stays_as_it_is():
    case = n_bits(128, 128, size=32, rows=(3,))
    allowing = sr.load(case.having(accuracy_level=4).proto()).run(case.feeds)
    for name, y in sr.load(case.proto(), precision="int8").run(case.feeds).items():
        assert_same(y, allowing[name])


def test_what_cannot_be_honoured_is_refused():
    for wrong in ("int4", None, np.int8):
        with pytest.raises(sr.InputError, match="bfloat16"):
            linear(wrong)
    model = linear("int8")
    with pytest.raises(sr.InputError, match="precision"):
        sr.jit(lambda x: model(x=x))(normal(1, 192))


def test_a_state_holds_keys_in_bfloat16_and_shows_them_in_float32():
    graph = sr.Graph()
    past, new = graph.input("past", (1, "n", 8)), graph.input("new", (1, "m", 8))
    graph.output("sum", graph.output("all", np.concatenate([past, new], 1)).sum(1))
    graph.output("total", graph.input("so_far", (1, 1, 8)) + new[:, :1])
    model, x = sr.Model(graph, precision="int8"), normal(1, 90, 8)
    initial = {"past": x[:, :1], "so_far": np.zeros((1, 1, 8))}
    state = sr.State(model, initial, {"past": "all", "so_far": "total"})
    rounded = x.astype(ml_dtypes.bfloat16).astype("f")
    for start, end in [(1, 2), (2, 3), (3, 90)]:
        twin, outputs = (
            state.copy(),
            model.run({"new": x[:, start:end]}, ["sum", "all"], state=state),
        )
        assert_same(outputs["all"], rounded[:, :end])
        assert_same(state["past"], rounded[:, :end])
        assert_close(outputs["sum"], rounded[:, :end].sum(1))
        assert_same(model.run({"new": x[:, start:end]}, state=twin)["sum"], outputs["sum"])
    assert state._values["past"].block.memory.itemsize == 2
    assert_same(state["so_far"], x[:, 1:2] + x[:, 2:3] + x[:, 3:4])
    by_hand = model.run({"past": x, "new": x, "so_far": x[:, :1]})
    assert_same(by_hand["all"], np.concatenate([x, x], 1))


def after_one_step(function, past, new):
    """The next value and the output, as `function` gives them, of a model with a state."""
    graph = sr.Graph()
    results = function(graph.input("past", (1, "n", 8)), graph.input("new", (1, "m", 8)))
    for name, y in zip(["next", "y"], results, strict=True):
        graph.output(name, y)
    model = sr.Model(graph, precision="int8")
    state = sr.State(model, {"past": past}, {"past": "next"})
    y = model.run({"new": new}, state=state)["y"]
    return state["past"], y


def test_a_later_segment_reads_a_cache_under_another_name():
    def step(past, new):
        return np.concatenate([past, new], 1), F.identity(past) * new[new > -9][:1]

    past, new = normal(1, 3, 8), normal(1, 2, 8)
    kept, y = after_one_step(step, past, new)
    assert_close(kept, np.concatenate([past, new], 1), 0.01)
    assert_close(y, past * new[0, 0, 0])


def test_a_sliding_buffer_is_no_cache_and_keeps_its_bits():
    def step(past, new):
        joined = np.concatenate([past, new], 1)
        return joined[:, -3:], joined.max(1)

    past, new = normal(1, 3, 8), normal(1, 2, 8)
    for pair in zip(after_one_step(step, past, new), step(past, new), strict=True):
        assert_same(*pair)


def test_a_conversation_does_not_depend_on_how_it_is_cut():
    model, prompt = tiny.decoder(precision="int8"), [*range(50)] * 4
    generator = Generator(model)
    tokens = list(generator.stream(prompt, 20))
    assert tokens[:3] == tiny.greedy(prompt, 3)
    for each in (generator, Generator(model)):
        assert list(each.stream(prompt + tokens[:9], 11)) == tokens[9:]
    assert generator.reused == len(prompt) + 8
