"""A narrow weight gives the product of its decoded values, and stays narrow."""

import asyncio
import gc

import ml_dtypes
import numpy as np
import pytest

import serrano_py as sr
from serrano_py.delegates import Profiler
from serrano_py.operators.quantization import DequantizeLinearOperator
from serrano_py.operators.small_types import UnpackBitsOperator, bits_in, limits_of
from tests.compiler.checking import assert_close, normal

RNG = np.random.default_rng(0)


def levels(dtype, *shape):
    limits = limits_of(np.dtype(dtype))
    return RNG.integers(limits.min, limits.max + 1, shape).astype(dtype)


def kept_bytes(model):
    arrays = {id(a): a for arrays in model._parameters._ready.values() for a in arrays}
    return sum(array.nbytes for array in arrays.values())


def check(weight_of, expected, most_bits):
    """`weight_of(graph)` is the right side of the product."""
    graph = sr.Graph()
    graph.output("y", graph.input("x", ("n", len(expected))) @ weight_of(graph) + 1)
    model, x = sr.Model(graph), normal(21, len(expected))
    got = model.run({"x": x})["y"]
    assert_close(got, x.astype(float) @ expected.astype(float) + 1, 2e-4)
    for rows in (0, 1, 2, 3, 4):  # the same bits, from registers or from the cache
        assert model.run({"x": x[:rows]})["y"].tobytes() == got[:rows].tobytes()
    assert 8 * kept_bytes(model) <= most_bits * expected.size
    return model


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    ("dtype", "depth", "block", "scale_type"),
    [
        (ml_dtypes.uint4, 320, 32, "float32"),
        (ml_dtypes.int4, 512, 256, "float16"),
        (ml_dtypes.int4, 512, 256, "bfloat16"),
        (ml_dtypes.int4, 333, 0, "float32"),
        (ml_dtypes.uint4, 330, 33, "float32"),
        (ml_dtypes.int2, 323, 0, "float32"),
        (ml_dtypes.uint2, 320, 64, "float32"),
        (np.int8, 301, 0, "float32"),
        (np.uint8, 320, 16, "float32"),
    ],
)
def test_integers_with_scales_and_zero_points(dtype, depth, block, scale_type, turned):
    q, shape = levels(dtype, depth, 141), (depth // block, 141) if block else (141,)
    scale, zero = ((0.5 + RNG.random(shape)) / 128).astype(scale_type), levels(dtype, *shape)
    steps = q.astype("f") - np.repeat(zero.astype("f"), block or 1, 0)
    expected = (steps * np.repeat(scale.astype("f"), block or 1, 0)).astype(scale_type)

    def weight_of(graph):
        axis = int(turned) if block else int(not turned)
        operands = (graph.constant(x.T.copy() if turned else x) for x in (q, scale, zero))
        w = DequantizeLinearOperator(scale_type, axis, block)(*operands).astype("float32")
        return w.T if turned else w

    bits = 8 if block % 2 else bits_in(np.dtype(dtype))
    check(weight_of, expected, 1.15 * (bits + 40 / (block or depth)))


def test_packed_bytes_with_a_short_last_block():
    stored, scale = levels(np.uint8, 144, 5, 32), normal(144, 5, 1) / 16
    q = np.stack([stored & 15, stored >> 4], -1).reshape(144, 5, 64)

    def weight_of(graph):
        unpacked = UnpackBitsOperator(ml_dtypes.uint4)(graph.constant(stored))
        op = DequantizeLinearOperator("float32", 1, 64)
        return op(unpacked.reshape(144, 320), graph.parameter("s", scale[..., 0]))[:, :299].T

    model = check(weight_of, (q * scale).reshape(144, 320)[:, :299].T, 5.5)
    x = normal(2, 299)
    before = model.run({"x": x})["y"]
    model.update({"s": 2 * scale[..., 0]})
    assert_close(model.run({"x": x})["y"] - 1, 2 * (before - 1))


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_kept_once(dtype, turned):
    w = normal(301, 141).astype(dtype)
    stored = w.T.copy() if turned else w

    def weight_of(graph):
        parameter = graph.parameter("w", stored)
        return parameter.T if turned else parameter

    model = check(weight_of, w, 16 * 1.15)
    gc.collect()  # the graph that it was made from
    assert model._parameters.weights["w"]._plain() is None
    assert model.parameters["w"].tobytes() == stored.tobytes()
    _, grads = model.grad({"x": normal(2, 301)}, of="y", wrt=["x"])
    assert_close(grads["x"][0], w.astype(float).sum(1), 2e-4)


async def test_narrow_products_are_batched(three_workers):
    graph, profiler = sr.Graph(), Profiler()
    x = graph.input("x", ("n", 1024))
    for _ in range(8):
        q = graph.constant(levels(ml_dtypes.int4, 1024, 1024))
        x = np.tanh(x @ DequantizeLinearOperator("float32", 0, 32)(q, normal(32, 1024) / 99))
    graph.output("y", x)
    model = sr.Model(graph, scheduler=three_workers)
    requests = [{"x": normal(1 + i % 3, 1024, seed=i)} for i in range(40)]
    results = await asyncio.gather(*(model.run_async(f, delegate=profiler) for f in requests))
    assert [y["y"].tobytes() for y in results] == [model.run(f)["y"].tobytes() for f in requests]
    assert max(record.batch for record in profiler.records) > 1
