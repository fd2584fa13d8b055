"""A direct convolution gets the format of its filters from the table that products use."""

import asyncio

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends.cpu.elementwise.lowering import lower_formula
from serrano_py.backends.cpu.gemm import formats
from serrano_py.backends.cpu.gemm.microkernel import Accumulators
from serrano_py.backends.cpu.gemm.operands import PackedB, Panel, RegisterTile, Rows
from serrano_py.backends.cpu.gemm.packing import constant_panels
from serrano_py.backends.cpu.routines import Call, Kernel
from serrano_py.backends.cpu.tiling import Strided
from serrano_py.core.dtypes import FLOAT32
from serrano_py.operators import CastOperator
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.quantization import INT8, DequantizeLinearOperator
from serrano_py.plan.constants import Derived
from serrano_py.scalar.expression import argument, cast
from tests.backends.cpu.gemm.test_decoded import kept_bytes, levels
from tests.compiler.checking import assert_close, model_of, normal, run


def correlated(x, w, stride=1, groups=1):
    patches = sliding_window_view(x.astype(float), w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    pairs = zip(np.split(patches, groups, 1), np.split(w.astype(float), groups), strict=True)
    return np.concatenate([np.einsum("ncyxij,fcij->nfyx", *pair) for pair in pairs], 1)


def multiply(k: Kernel, a: Rows, b: Panel, c: Strided, /, tile: RegisterTile):
    for top in k.range(0, a.count):
        (row,), sums = a.pointers(k, INT8, top, 1), Accumulators(k, tile, 1)
        for p in k.range(0, b.depth):
            vectors = tile.load_row(b.start.pointer(INT8) + p * tile.nr)
            sums.add_outer_product([row[p].to(FLOAT32)], [each.to(FLOAT32) for each in vectors])
        sums.store(c, top, adds=b.first)


def truncating(product, step):
    """A format that cuts both sides down to int8, which shows in any result."""
    tile, depth = RegisterTile.best(step.target, FLOAT32, product.columns), product.depth
    a = step.allocate(product.a.dims, INT8)
    root = cast(argument(0, FLOAT32), INT8)
    lower_formula(FormulaOperator([root], a.dims), [product.a], [a], step)
    panels = constant_panels(Derived(CastOperator(INT8), [product.weight]), product.batch, tile.nr)
    kc = product.kc(tile, 256, step)
    return a, PackedB(panels, tile, depth, kc, Call(multiply, tile=tile), work=depth)


@pytest.mark.parametrize(("size", "stride", "groups"), [(1, 1, 1), (3, 1, 1), (3, 2, 1), (2, 1, 2)])
def test_a_format_that_is_added_to_the_table_serves_both(monkeypatch, size, stride, groups):
    monkeypatch.setattr(formats, "FORMATS", (truncating, *formats.FORMATS))
    x, w = 4 * normal(2, 70, 18, 19), 4 * normal(76, 70 // groups, size, size)
    matrix = 4 * normal(19, 50)
    model = model_of(lambda x: (F.conv2d(x, w, stride=stride, groups=groups), x @ matrix), x)
    convolved, multiplied = run(model, x)
    np.testing.assert_array_equal(convolved, correlated(np.trunc(x), np.trunc(w), stride, groups))
    np.testing.assert_array_equal(multiplied, np.trunc(x) @ np.trunc(matrix))


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.uint4, np.float16])
@pytest.mark.parametrize(("size", "stride", "length"), [(1, 1, 11), (3, 2, 13), (3, 1, 3)])
async def test_narrow_filters_stay_narrow_and_give_the_bits_of_floats(dtype, size, stride, length):
    shape = (384, 1521 // size**2, size, size)
    if dtype is np.float16:
        stored = (normal(*shape) / 16).astype(dtype)
        floats = stored.astype("f")
    else:
        stored, scale, zero = levels(dtype, *shape), normal(384) / 999, levels(dtype, 384)
        floats = ((stored.astype("f").T - zero.astype("f")) * scale).T

    def narrow(x):
        w = x.graph.constant(stored)
        if dtype is not np.float16:
            w = DequantizeLinearOperator("float32", axis=0)(w, scale, zero)
        return F.conv2d(x, w, stride=stride)

    x = normal(2, shape[1], length, length)
    spec = sr.TensorSpec(("n", *x.shape[1:]), "float32")
    model, plain = model_of(narrow, spec), model_of(lambda x: F.conv2d(x, floats, stride=stride), x)
    expected = run(plain, x)
    assert_close(expected, correlated(x, floats, stride), 2e-4)
    assert run(model, x).tobytes() == expected.tobytes()
    assert kept_bytes(model) < 1.1 * stored.nbytes
    for y in await asyncio.gather(*(model.run_async({"x0": x[:1]}) for _ in range(6))):
        assert y["y0"].tobytes() == expected[:1].tobytes()
