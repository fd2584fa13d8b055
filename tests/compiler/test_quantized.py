"""A product of dequantized values is done in integers where that is valid, and only there."""

import copy
import gc
import tracemalloc

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cpu.gemm import dots
from serrano_py.operators.integer_products import ConvIntegerOperator, MatMulIntegerOperator
from serrano_py.operators.quantization import DequantizeLinearOperator
from serrano_py.operators.windows import Window
from tests.compiler.checking import assert_close, normal
from tests.operators.quantized_models import node, proto_of, random_ints, scales, theirs

SIDE = 20  # of every axis, so that no mistake shows as a shape that does not fit
MATMUL = [node("MatMul", "l r")]


@pytest.fixture
def integer_kernels(monkeypatch):
    """Grows by one for each integer product that is planned."""
    planned, best_for = [], dots.best_for
    monkeypatch.setattr(dots, "best_for", lambda *given: planned.append(1) or best_for(*given))
    return planned


def check(rest=MATMUL, left=None, right=None, outputs="y", optimize=True, **changes):
    """`rest` reads `l` and `r`, which are dequantized with the attributes `left` and `right`."""
    given = {"a": random_ints("uint8", SIDE, SIDE), "a_scale": scales(), "a_zero": np.uint8(100)}
    given |= {"b": random_ints("int8", SIDE, SIDE), "b_scale": scales(SIDE), "c": normal(SIDE)}
    given |= {"b_zero": random_ints("int8", SIDE)} | changes
    nodes = [
        node("DequantizeLinear", "a a_scale a_zero", "l", **(left or {})),
        node("DequantizeLinear", "b b_scale b_zero", "r", **(right or {})),
    ]
    feeds = {"a": given.pop("a")}
    proto = proto_of([*nodes, *rest], feeds, given, outputs)
    results = sr.load(proto, optimize=optimize).run(feeds)
    for got, expected in zip(results.values(), theirs(proto, feeds), strict=True):
        assert_close(got / abs(expected).max(), expected / abs(expected).max(), 1e-4)


PER_ROW = {"a_scale": scales(SIDE)[::-1], "a_zero": random_ints("uint8", SIDE)}
VALID = {
    "columns": {},
    "rows and columns": {"left": {"axis": 0}, **PER_ROW},
    "no zero points": {"a_zero": np.uint8(0), "b_zero": np.zeros(SIDE, "int8")},
    "a scale of one": {"a_scale": np.float32(1)},
    "other types": {"a": random_ints("int8", 3, 5, SIDE), "a_zero": np.int8(-128)},
    "gemm": {"rest": [node("Gemm", "l r c", transB=1, alpha=0.5)], "right": {"axis": 0}},
    "transposed rows": {"rest": [node("Gemm", "l r", transA=1)], **PER_ROW},
    "other readers": {"outputs": "y l r"},
    "a square": {"rest": [node("MatMul", "l l")]},
}
NEAR_MISSES = {
    "scales along the right's inner axis": {"right": {"axis": 0}},
    "scales along the left's inner axis": PER_ROW,
    "transposed onto the inner axis": {"rest": [node("Gemm", "l r", transB=1)]},
    "blocks": {
        "right": {"axis": 0, "block_size": 4},
        "b_scale": scales(5, SIDE),
        "b_zero": random_ints("int8", 5, SIDE),
    },
    "16 bits": {"a": random_ints("uint16", SIDE, SIDE), "a_zero": np.uint16(9)},
    "something between": {"rest": [node("Relu", "l", "m"), node("MatMul", "m r")]},
    "a float side": {"rest": [node("MatMul", "l c")]},
    "a sum that would wrap around": {
        "a": np.full((2, 40_000), 255, "uint8"),
        "a_zero": np.uint8(0),
        "a_scale": np.float32(1 / 255),
        "b": np.full((40_000, SIDE), 127, "int8"),
        "b_zero": np.full(SIDE, -128, "int8"),
    },
    "unoptimised": {"optimize": False},
}


@pytest.mark.parametrize("name", VALID)
def test_in_integers(name, integer_kernels):
    check(**VALID[name])
    assert integer_kernels


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay_in_floats(name, integer_kernels):
    check(**NEAR_MISSES[name])
    assert not integer_kernels


def convolution(optimize=True, size=3, channels=SIDE, image=None, **changes):
    """Of an image with a zero point, by filters with one each."""
    attributes = {name: changes.pop(name) for name in [*changes] if name in CONV_ATTRIBUTES}
    filters = random_ints("int8", SIDE, channels // attributes.get("group", 1), size, size)
    given = {"a": random_ints("uint8", 2, channels, SIDE, 11), "b": filters} | changes
    check([node("Conv", "l r c", **attributes)], image, {"axis": 0}, optimize=optimize, **given)


CONV_ATTRIBUTES = ("pads", "strides", "dilations", "auto_pad", "group")
CONVOLUTIONS = {
    "plain": {},
    "pointwise": {"size": 1},
    "pointwise, with channels that fill no word": {"size": 1, "channels": 71},
    "padded with the zero point": {"pads": [1, 2, 0, 3]},
    "three channels": {"size": 7, "channels": 3, "strides": [2, 2], "pads": [3] * 4},
    "same and strided": {"auto_pad": "SAME_LOWER", "strides": [2, 3]},
    "dilated": {"dilations": [2, 1], "pads": [2, 1, 2, 1]},
    "deep": {"channels": 500, "pads": [1] * 4},
    "signed": {"a": random_ints("int8", 1, SIDE, 5, 5), "a_zero": np.int8(-7), "pads": [1] * 4},
    "no zero points": {"a_zero": np.uint8(0), "b_zero": np.zeros(SIDE, "int8"), "pads": [1] * 4},
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_in_integers(name, integer_kernels):
    convolution(**CONVOLUTIONS[name])
    assert integer_kernels


@pytest.mark.parametrize("changes", [{"group": 2}, PER_ROW], ids=["groups", "scales by channel"])
def test_convolutions_that_stay_in_floats(changes, integer_kernels):
    convolution(**changes)
    assert not integer_kernels


def dequantized_filters(x, w):
    weight = DequantizeLinearOperator("float32", axis=0)(w, np.full(len(w), 0.5, np.float32))
    return F.conv2d(x.astype("float32"), weight, stride=3)


AS_CONVOLUTION = (2, 256, 3, 3), (384, 256, 3, 3), "nchw,fchw->nf"
#: A function of a uint8 tensor and a weight, their shapes, and its result as an einsum and a scale.
USES = {
    "product": (MatMulIntegerOperator(), (2, 1023), (1023, 1000), "nk,km->nm", 1),
    "integer convolution": (ConvIntegerOperator(Window.of((3, 3))), *AS_CONVOLUTION, 1),
    "dequantized convolution": (dequantized_filters, *AS_CONVOLUTION, 0.5),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("kind", ["parameter", "constant"])
def test_an_8_bit_weight_is_held_once_and_can_still_be_read(kind, dtype, use, tmp_path):
    apply, x_shape, w_shape, subscripts, scale = USES[use]

    def weight():
        return np.random.default_rng(0).integers(0, 256, w_shape, np.uint8).view(dtype)

    def build():
        graph = sr.Graph()
        w = graph.parameter("w", weight()) if kind == "parameter" else graph.constant(weight(), "w")
        graph.output("y", apply(graph.input("x", ("n", *x_shape[1:]), "uint8"), w))
        return sr.Model(graph)

    build()  # so that nothing is compiled while memory is traced
    tracemalloc.start()
    model = build()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.3 * weight().nbytes
    x = np.arange(np.prod(x_shape)).reshape(x_shape) % (256 if scale == 1 else 8)
    expected = scale * np.einsum(subscripts, x, weight())
    model.save(tmp_path / "m.onnx")
    for each in (model, sr.Model(model.graph), copy.deepcopy(model), sr.load(tmp_path / "m.onnx")):
        np.testing.assert_array_equal(each(x=x)["y"].reshape(expected.shape), expected)
    np.testing.assert_array_equal(model.graph["w"].eval(), weight(), strict=True)


def test_a_model_does_not_keep_the_packed_weight_of_one_made_from_its_graph():
    weight = np.random.default_rng(0).integers(-128, 128, (1023, 1000), np.int8)
    graph = sr.Graph()
    x = graph.input("x", ("n", 1023), "uint8")
    graph.output("y", MatMulIntegerOperator()(x, graph.constant(weight, "w")))
    model = sr.Model(graph)
    tracemalloc.start()
    sr.Model(model.graph)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 0.3 * weight.nbytes
    np.testing.assert_array_equal(model.graph["w"].eval(), weight)


@pytest.mark.parametrize("zero", [0, 1])
def test_a_large_zero_point_is_dropped_if_it_is_all_zeros(zero):
    q, scale = np.full((2048, 256), 3, np.int8), np.full((128, 256), 0.5, np.float32)
    zeros = np.zeros(scale.shape, np.int8)
    zeros[-1, -1] = zero
    graph = sr.Graph()
    w = DequantizeLinearOperator("float32", 0, 16)(graph.constant(q), scale, zeros)
    graph.output("y", graph.input("x", (1, 2048)) @ w)
    model = sr.Model(graph)
    y = model(x=np.ones((1, 2048)))["y"]
    assert y.tolist() == [[3072] * 255 + [3072 - 8 * zero]]
    (plan,) = model._parameters._ready
    assert [len(packed.inputs) for packed in plan.constants] == [2 + zero]
