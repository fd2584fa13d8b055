"""With `accuracy_level=4`, a product is that of activations rounded to int8 in runs of 16."""

import dataclasses

import numpy as np
import onnx
import pytest

import serrano_py as sr
from serrano_py.backends import devices
from serrano_py.backends.cpu.gemm import dots
from serrano_py.codegen.target import describe, host
from tests.compiler.checking import assert_close, normal
from tests.onnx_io.families.quantized_nodes import n_bits


def rounded(x, size):
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % size)]).reshape(len(x), -1, size)
    scale = np.abs(blocks).max(2, keepdims=True) / np.float32(127)
    return (np.rint(blocks / scale) * scale).reshape(len(x), -1)[:, : x.shape[1]]


def models(inner, columns, **options):
    """The tolerant one, and the same in float32."""
    node = n_bits(inner, columns, rows=(1,), **options)
    return [sr.load(node.having(accuracy_level=n).proto(is_open=True)) for n in (4, 0)]


def check(inner, columns, size, **options):
    tolerant, exact = models(inner, columns, size=size, **options)
    x = normal(11, inner)
    got = tolerant(x0=x)["y"]
    expected = exact(x0=rounded(x, 16))["y"]
    assert_close(got / expected.std(), expected / expected.std())
    for rows in (0, 1, 2, 3):
        assert tolerant(x0=x[11 - rows :])["y"].tobytes() == got[11 - rows :].tobytes()


@pytest.mark.parametrize(
    ("inner", "size", "bits", "zero"),
    [(333, 16, 2, "packed"), (300, 128, 4, "float"), (256, 256, 4, "packed")],
)
def test_blocks_bits_and_zero_points(inner, size, bits, zero):
    check(inner, 77, size, bits=bits, zero=zero)


@pytest.mark.parametrize("kind", ["host", "portable", "signed", "pairwise"])
def test_every_instruction(kind, monkeypatch):
    if kind == "pairwise":
        if not host().has("avx2"):
            pytest.skip("The host lacks AVX2.")
        target = describe(host().triple, "haswell", "+avx2,+fma")
        monkeypatch.setattr(devices, "host", lambda: target)
    elif kind != "host":
        narrow = dataclasses.replace(host(), vector_bytes=16)  # as where these are chosen
        monkeypatch.setattr(devices, "host", lambda: narrow)
        signed = dataclasses.replace(dots.WHOLE["dotprod", 16], whole=None)
        monkeypatch.setattr(
            dots, "best_for", lambda *_, **__: signed if kind == "signed" else dots.PORTABLE
        )
    check(320, 70, 32)
    # The largest sums that a block can have.
    node = n_bits(64, 256, size=64, rows=(2,)).but(0, np.float32([[1] * 64, [-1] * 64]))
    node = node.but(1, np.full((256, 1, 32), 255, "u1")).but(2, np.ones((256, 1), "f"))
    y = sr.load(node.having(accuracy_level=4).proto()).run(node.feeds)["y"]
    assert_close(y, np.repeat([[7 * 64], [-7 * 64]], 256, 1))


def test_zeros_stay_zeros_and_a_nan_stays_in_its_row():
    tolerant, _ = models(320, 70, size=32)
    x = normal(4, 320)
    x[0], x[1, 7], x[2, 300] = 0, np.nan, np.inf
    y = tolerant(x0=x)["y"]
    assert not y[0].any()
    assert np.isfinite(y).sum(1).tolist() == [70, 0, 0, 70]


def test_a_gradient_is_not_rounded_and_the_weight_reads_back():
    node = n_bits(320, 70, size=32, rows=(3,))
    tolerant, exact = (sr.load(node.having(accuracy_level=n).proto()) for n in (4, 0))
    got, expected = (
        model.grad(node.feeds, {"y": normal(3, 70)}, ["x0"])[1]["x0"] for model in (tolerant, exact)
    )
    assert_close(got, expected)
    for name, array in tolerant.parameters.items():
        np.testing.assert_array_equal(array, node.inputs[int(name[1:])])


def test_a_constant_scale_of_one_which_leaves_the_formula():
    size = 1 << 14
    node = n_bits(size, 1, size=size, rows=(2,)).but(2, np.ones((1, 1), "f"))
    proto = node.having(accuracy_level=4).proto()
    scale = proto.graph.initializer.pop()
    proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], [scale.name], value=scale))
    x, packed = node.inputs[0], node.inputs[1].ravel()
    weight = np.stack([packed & 15, packed >> 4], 1).reshape(size, 1) - 8.0
    assert_close(sr.load(proto)(x0=x)["y"], x @ weight, 1e-3)
