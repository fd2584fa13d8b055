"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

import ml_dtypes
import numpy as np
import pytest

import serrano_py as sr
from tests.compiler.checking import assert_same, normal
from tests.operators.oracles import forbid_numpy_forms
from tests.operators.quantized_models import (
    node,
    ours,
    proto_of,
    random_ints,
    scales,
    theirs,
)

GRANULARITIES = {
    "tensor": ((), {}),
    "one in a vector": ((1,), {}),
    "first axis": ((3,), {"axis": 0}),
    "default axis": ((10,), {}),
    "last axis": ((21,), {"axis": -1}),
    "whole blocks": ((3, 2, 21), {"block_size": 5}),
    "a short last block": ((3, 10, 3), {"axis": 2, "block_size": 8}),
}


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_there_and_back_on_kernels(granularity, dtype, monkeypatch, tmp_path):
    shape, attributes = GRANULARITIES[granularity]
    nodes = [
        node("QuantizeLinear", "x s z", "q", **attributes),
        node("DequantizeLinear", "q s z", **attributes),
    ]
    feeds, constants = (
        {"x": normal(3, 10, 21) * 3},
        {"s": scales(*shape), "z": random_ints(dtype, *shape)},
    )
    proto = proto_of(nodes, feeds, constants, "q y", is_open=dtype == "int8")
    forbid_numpy_forms(monkeypatch)
    model = sr.load(proto)
    model.save(tmp_path / "saved.onnx")
    expected = theirs(proto, feeds)
    assert not model.graph.parameters
    for results in (model.run(feeds).values(), theirs(tmp_path / "saved.onnx", feeds)):
        for pair in zip(results, expected, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int4", "uint4", "int2"])
def test_ties_go_to_even_before_the_zero_point_and_the_rest_saturates(dtype):
    x, limits = np.float32([-1, 1, -3, 1e30, -1e30, np.inf, -np.inf]), ml_dtypes.iinfo(dtype)
    constants = {"s": np.float32(2), "z": np.ones((), dtype)}
    y = ours([node("QuantizeLinear", "x s z")], {"x": x}, constants, opset=25)
    assert y.dtype == dtype
    assert y.astype(int).tolist() == [1, 1, max(-1, limits.min), *[limits.max, limits.min] * 2]


def test_the_scale_sets_the_precision_of_the_division():
    feeds, constants = {"x": np.float32([2049])}, {"s": np.float16(1), "z": np.int16(0)}
    assert ours([node("QuantizeLinear", "x s z")], feeds, constants, opset=23) == 2048
    assert ours([node("QuantizeLinear", "x s z", precision=1)], feeds, constants, opset=23) == 2049


def test_a_blocked_weight_of_four_bits_is_dequantized_ahead_of_the_runs(monkeypatch):
    w, s = random_ints("int8", 512, 300, most=7), scales(16, 300)
    nodes = [node("DequantizeLinear", "w s", "v", axis=0, block_size=32), node("MatMul", "x v")]
    forbid_numpy_forms(monkeypatch)
    y = ours(nodes, {"x": normal(2, 512)}, {"w": w.astype(ml_dtypes.int4), "s": s})
    np.testing.assert_allclose(y, normal(2, 512) @ (w * s.repeat(32, 0)), atol=1e-4)


def test_dynamic_quantization(monkeypatch):
    nodes = [node("DynamicQuantizeLinear", "x", "y s z")]
    proto = proto_of(nodes, {"x": normal(1, 1)}, outputs="y s z", is_open=True)
    forbid_numpy_forms(monkeypatch)
    model = sr.load(proto)
    for x in [
        normal(130, 301),
        abs(normal(3, 5)),
        -abs(normal(1, 9)),
        0 * normal(2, 2),
        normal(0, 3),
    ]:
        for pair in zip(model.run({"x": x}).values(), theirs(proto, {"x": x}), strict=True):
            assert_same(*pair)


@pytest.mark.parametrize(
    ("scale", "zero", "attributes", "message"),
    [
        (scales(4), random_ints("uint8", 4), {}, r"axis 1 of \(4, 6\) needs one scale"),
        (scales(6), np.zeros(5, "uint8"), {}, r"not \(5,\)"),
        (scales(6), random_ints("uint8", 6), {"axis": 2}, "no axis 2"),
        (
            scales(4, 2),
            random_ints("uint8", 4, 2),
            {"block_size": 2},
            r"shape \(4, 3\), not \(4, 2\)",
        ),
        (scales(4, 2), random_ints("uint8", 4, 2), {"block_size": -3}, "cannot be negative"),
        (scales(), np.int8(0), {}, "must be uint8 like the values, not int8"),
    ],
)
def test_what_does_not_fit_is_refused(scale, zero, attributes, message):
    nodes, feeds = (
        [node("DequantizeLinear", "x s z", **attributes)],
        {"x": random_ints("uint8", 4, 6)},
    )
    with pytest.raises(sr.ModelError, match=message):
        ours(nodes, feeds, {"s": scale, "z": zero})


@pytest.mark.parametrize(
    ("shapes", "attributes"),
    [([(1,), (6,)], {}), ([(4, 2), (4, 2)], {"block_size": 3}), ([(4, 2)] * 2, {"block_size": 4})],
)
def test_scales_may_be_fed_in_open_shapes(shapes, attributes):
    feeds = [
        {"x": random_ints("int8", 4, 6), "s": scales(*s), "z": random_ints("int8", *s)}
        for s in shapes
    ]
    proto = proto_of([node("DequantizeLinear", "x s z", **attributes)], feeds[0], is_open=True)
    model = sr.load(proto)
    for each in feeds:
        assert_same(model.run(each)["y"], *theirs(proto, each))


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn", "float8_e5m2fnuz"])
@pytest.mark.parametrize("wide", ["float32", "float16"])
def test_small_types_survive_saving(dtype, wide, tmp_path):
    nodes = [
        node("QuantizeLinear", "x s z", "q"),
        node("DequantizeLinear", "q s z", "y"),
        node("CastLike", "x z", "narrow"),
        node("CastLike", "narrow x", "back"),
    ]
    x = np.array([[-3, 0, 1, 2, 6 if dtype == "int4" else 6e4]], wide)
    constants, path = {"s": np.array(0.5, wide), "z": np.zeros((), dtype)}, tmp_path / "saved.onnx"
    proto = proto_of(nodes, {"x": x}, constants, "y back")
    sr.load(proto).save(path)
    for results in (sr.load(path).run({"x": x}).values(), theirs(path, {"x": x})):
        for pair in zip(results, theirs(proto, {"x": x}), strict=True):
            assert_same(*pair)


def test_a_gradient_flows_past_a_quantized_weight():
    w, s = random_ints("int8", 30, 20), scales(20)
    nodes = [node("DequantizeLinear", "w s", "v"), node("Mul", "x p", "h"), node("MatMul", "h v")]
    feeds = {"x": normal(1, 30)}
    model = sr.load(proto_of(nodes, feeds, {"w": w, "s": s, "p": normal(30)}))
    _, gradients = model.grad(feeds, of="y")
    np.testing.assert_allclose(gradients["p"], feeds["x"][0] * (w * s).sum(1), atol=1e-4)
