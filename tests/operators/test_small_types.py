"""Casts, held to the tables in ONNX's specification."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy import inf, nan

import serrano_py as sr
from serrano_py.onnx_io.writer import type_code
from tests.operators.quantized_models import node, ours, proto_of


def cast(x, to, opset=24, **attributes):
    y = ours([node("Cast", "x", to=type_code(to), **attributes)], {"x": x}, opset=opset)
    assert y.dtype == to
    return y.astype(np.float64)


@pytest.mark.parametrize(
    ("name", "largest", "beyond"),
    [("e4m3fn", 448, nan), ("e4m3fnuz", 240, nan), ("e5m2", 57344, inf), ("e5m2fnuz", 57344, nan)],
)
def test_a_float8_saturates_unless_told_not_to(name, largest, beyond):
    x, to = np.float32([1.0625, -3, nan, 1e6, -1e6, inf]), getattr(ml_dtypes, f"float8_{name}")
    np.testing.assert_array_equal(cast(x, to), [1, -3, nan, largest, -largest, largest])
    np.testing.assert_array_equal(cast(x, to, saturate=0), [1, -3, nan, beyond, -beyond, beyond])
    np.testing.assert_array_equal(cast(x[-1:], to, 21), nan if name.endswith("uz") else largest)
    np.testing.assert_array_equal(cast(np.int32([2, 10**6]), to), [2, largest])


@pytest.mark.parametrize(
    ("mode", "expected"), [("up", [1, 2, 2, 4]), ("down", [1, 1, 1, 2]), ("nearest", [1, 1, 2, 2])]
)
def test_a_power_of_two_is_rounded_as_asked(mode, expected):
    x = np.float32([1, 1.25, 1.5, 2.5])
    np.testing.assert_array_equal(cast(x, ml_dtypes.float8_e8m0fnu, round_mode=mode), expected)


def test_a_power_of_two_out_of_range():
    x, to = np.float64([0, 1e-60, 1e60, inf, nan]), ml_dtypes.float8_e8m0fnu
    np.testing.assert_array_equal(cast(x, to), [2.0**-127] * 2 + [2.0**127] * 2 + [nan])
    assert np.isnan(cast(x, to, saturate=0, round_mode="nearest")).all()


def test_every_type_casts_to_every_other():
    names = ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"]
    dtypes = [*map(np.dtype, [*names, "int4", "uint4", "uint2", "int8", "float16"])]
    nodes = [node("Cast", "x", to.name, to=type_code(to)) for to in dtypes]
    for dtype in dtypes:
        feeds, outputs = {"x": np.float32([1, 2]).astype(dtype)}, " ".join(d.name for d in dtypes)
        results = sr.load(proto_of(nodes, feeds, outputs=outputs, opset=25)).run(feeds)
        for to in dtypes:
            assert results[to.name].dtype == to
            assert results[to.name].astype(np.float32).tolist() == [1, 2]


def test_integers_lose_their_high_bits():
    assert cast(np.int16([7, 8, -9, 200]), ml_dtypes.int4).tolist() == [7, -8, 7, -8]


def test_complex_numbers_are_refused():
    with pytest.raises(sr.ModelError, match="COMPLEX64"):
        ours([node("Cast", "x", to=onnx.TensorProto.COMPLEX64)], {"x": np.float32([1])})


@pytest.mark.skipif(not onnx.defs.has("BitCast"), reason="this onnx has no BitCast")
def test_bits_are_read_as_a_type_of_the_same_width():
    feeds = {"x": np.float32([1, -0.0])}
    y = ours([node("BitCast", "x", to=type_code("uint32"))], feeds, opset=26)
    assert y.tolist() == [0x3F800000, 0x80000000]
    with pytest.raises(sr.ModelError, match="32 bits of float32 as the 16 of int16"):
        ours([node("BitCast", "x", to=type_code("int16"))], feeds, opset=26)
