"""MatMulInteger, ConvInteger and their QLinear forms."""

import itertools

import numpy as np
import pytest

import serrano_py as sr
from tests.compiler.checking import assert_close, assert_same, normal
from tests.operators.oracles import forbid_numpy_forms
from tests.operators.quantized_models import (
    node,
    ours,
    proto_of,
    random_ints,
    scales,
    theirs,
)

TYPES = list(itertools.product(["uint8", "int8"], repeat=2))
PRODUCT = [node("MatMulInteger", "a b az bz")]


def centred(x, zero):
    return x.astype(np.int64) - zero


@pytest.mark.parametrize(("left", "right"), TYPES)
@pytest.mark.parametrize("fed", ["a", "a az b bz"])
@pytest.mark.parametrize(("rows", "columns"), [((), ()), ((5,), (35,))])
def test_zero_points(left, right, fed, rows, columns, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    a, b = random_ints(left, 5, 19), random_ints(right, 19, 35)
    given = {"a": a, "b": b, "az": random_ints(left, *rows), "bz": random_ints(right, *columns)}
    expected = centred(a, given["az"][..., None]) @ centred(b, given["bz"])
    feeds = {name: given.pop(name) for name in fed.split()}
    assert_same(ours(PRODUCT, feeds, given), expected.astype(np.int32))


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 5, 7), (7, 4), (2, 3, 5, 1), (4,)],
        [(2, 3, 5, 7), (2, 3, 7, 4), (2, 3, 5, 1), (2, 3, 1, 4)],
        [(2, 1, 5, 7), (3, 7, 40), (1,), ()],
        [(6, 1, 8), (8, 4), (), ()],
        [(7,), (3, 7, 4), (), (4,)],
        [(3, 5, 7), (7,), (), ()],
        [(7,), (7,), (), ()],
    ],
)
@pytest.mark.parametrize("optimize", [True, False])
def test_batches_and_vectors(shapes, optimize):
    feeds = dict(
        zip(["a", "b", "az", "bz"], (random_ints("int8", *s) for s in shapes), strict=True)
    )
    expected = centred(feeds["a"], feeds["az"]) @ centred(feeds["b"], feeds["bz"])
    y = sr.load(proto_of(PRODUCT, feeds), optimize=optimize).run(feeds)["y"]
    assert_same(y, np.asarray(expected, np.int32))


def test_transposed_operands_and_the_second_zero_point_alone():
    a, b, zero = random_ints("uint8", 12, 5), random_ints("int8", 70, 12), np.int8(-3)
    nodes = [
        node("Transpose", "a", "l"),
        node("Transpose", "b", "r"),
        node("MatMulInteger", "l r _ z"),
    ]
    y = ours(nodes, {"a": a, "b": b}, {"z": zero})
    assert_same(y, (a.T @ centred(b.T, zero)).astype(np.int32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": random_ints("int8", 5, 4)}, "inner sizes 3 and 5 differ"),
        ({"b": random_ints("int16", 3, 4)}, "takes int8 or uint8, not int16"),
        ({"az": np.int8(0)}, "must be uint8"),
        ({"bz": np.zeros(3, "int8")}, r"not \(3,\)"),
        ({"az": random_ints("uint8", 1, 3)}, r"must broadcast to \(2, 1\)"),
    ],
)
def test_what_does_not_fit_is_refused(changes, message):
    constants = {"b": random_ints("int8", 3, 4), "az": np.uint8(1), "bz": np.int8(1)} | changes
    with pytest.raises(sr.ModelError, match=message):
        ours(PRODUCT, {"a": random_ints("uint8", 2, 3)}, constants)


CONVOLUTIONS = {
    "plain": ((2, 3, 9, 8), (5, 3, 3, 3), {}),
    "padded": ((1, 40, 7, 9), (6, 40, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
    "same": ((1, 4, 6, 7), (3, 4, 2, 3), {"auto_pad": "SAME_LOWER"}),
    "pointwise": ((2, 16, 5, 5), (33, 16, 1, 1), {}),
    "depthwise": ((1, 6, 8, 8), (6, 1, 3, 3), {"group": 6, "pads": [1] * 4}),
    "long groups": ((1, 600, 9), (4, 300, 3), {"group": 2, "dilations": [2], "pads": [1, 1]}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_on_kernels(name, monkeypatch, tmp_path):
    x, w, attributes = CONVOLUTIONS[name]
    feeds, count = {"x": random_ints("uint8", *x)}, w[0]
    constants = {"w": random_ints("uint8", *w), "xz": np.uint8(3), "wz": np.full(count, 131, "u1")}
    constants |= {"xs": scales(), "ws": scales(count), "ys": np.float32(3), "yz": np.uint8(127)}
    constants |= {"bias": random_ints("int32", count, most=9999), "one": np.uint8(250)}
    nodes = [
        node("ConvInteger", "x w xz one", "sums", **attributes),
        node("QLinearConv", "x xs xz w ws wz ys yz bias", **attributes),
    ]
    proto = proto_of(nodes, feeds, constants, "sums y")
    forbid_numpy_forms(monkeypatch)
    model = sr.load(proto)
    model.save(tmp_path / "saved.onnx")
    for results in (model.run(feeds).values(), theirs(tmp_path / "saved.onnx", feeds)):
        for pair in zip(results, theirs(proto, feeds), strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("name", ["padded", "depthwise", "long groups"])
def test_each_filter_may_have_a_zero_point(name):
    x, w, attributes = CONVOLUTIONS[name]
    x, w, zeros = (
        random_ints("int8", *x),
        random_ints("int8", *w, most=64),
        random_ints("int8", w[0], most=9),
    )
    nodes, constants = [node("ConvInteger", "x w xz wz", **attributes)], {"xz": np.int8(-7)}
    y = ours(nodes, {"x": x}, constants | {"w": w, "wz": zeros})
    floats = {"x": centred(x, -7).astype("f4"), "w": centred(w.T, zeros).T.astype("f4")}
    (expected,) = theirs(proto_of([node("Conv", "x w", **attributes)], floats), floats)
    assert_same(y, expected.astype(np.int32))


def test_a_requantized_product_is_one_kernel():
    feeds = {"a": random_ints("uint8", 2, 9, 70)}
    constants = {
        "b": random_ints("int8", 70, 45, most=64),
        "bs": scales(45),
        "bz": np.zeros(45, "int8"),
    }
    constants |= {"as": scales(), "az": np.uint8(120), "ys": np.float32(0.4), "yz": np.uint8(99)}
    proto = proto_of([node("QLinearMatMul", "a as az b bs bz ys yz")], feeds, constants)
    model, records = sr.load(proto), []

    class Watcher:
        def run_did_end(self, run):
            records.extend(run.records)

    assert_same(model.run(feeds, delegate=Watcher())["y"], *theirs(proto, feeds))
    assert [record.kind for record in records] == ["MatMul"]


def test_a_dynamically_quantized_layer_survives_saving(monkeypatch, tmp_path):
    nodes = [
        node("DynamicQuantizeLinear", "x", "q s z"),
        node("MatMulInteger", "q w z wz", "sums"),
        node("Cast", "sums", "wide", to=1),
        node("Mul", "s ws", "both"),
        node("Mul", "wide both", "product"),
        node("Add", "product bias", "sum"),
        node("Relu", "sum"),
    ]
    feeds = {"x": normal(2, 11, 50)}
    constants = {
        "w": random_ints("uint8", 50, 300),
        "wz": random_ints("uint8", 300),
        "ws": scales(300),
    }
    proto = proto_of(nodes, feeds, constants | {"bias": normal(300)}, is_open=True)
    forbid_numpy_forms(monkeypatch)
    model, path = sr.load(proto), tmp_path / "saved.onnx"
    model.save(path)
    y = model.run(feeds)["y"]
    assert_close(y, *theirs(proto, feeds))
    assert_close(y, *theirs(path, feeds))
    assert_same(sr.load(path).run(feeds)["y"], y)


def test_a_product_of_float8_values():
    a, b = np.float32([[1, 2], [-3, 0.5]]), np.float32([[4, 1], [2, -8]])
    eight, half = np.dtype("float8_e4m3fn"), np.float32(0.5)
    constants = {"b": b.astype(eight), "s": half, "z": np.zeros((), eight)}
    y = ours([node("QLinearMatMul", "a s z b s z s z")], {"a": a.astype(eight)}, constants)
    assert_same(y.astype(np.float32), a @ b * half)
