"""The integer product is exact with each instruction, whether the host has it or not."""

import dataclasses
import re

import numpy as np
import pytest

import serrano_py as sr
from serrano_py.backends import devices
from serrano_py.backends.cpu.gemm import dots
from serrano_py.codegen.target import describe, host
from tests.codegen.assembly import listings_for
from tests.compiler.checking import assert_same
from tests.operators.oracles import forbid_numpy_forms
from tests.operators.quantized_models import node, ours, proto_of, random_ints

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PRODUCT = [node("MatMulInteger", "a b")]
SIZES = [(1, 1, 1), (2, 4, 32), (3, 7, 33), (9, 66, 97), (17, 1031, 50), (200, 13, 400)]
EMPTY = [(0, 3, 4), (3, 0, 4), (3, 4, 0)]

#: An instruction's operands with plain IR in its place, the bytes in its vectors, and registers.
EMULATED = {
    "portable": (dots.PORTABLE, 16, 16),
    **{
        feature: (dataclasses.replace(dot, whole=None), size, 32 if size == 16 else 16)
        for (feature, size), dot in dots.WHOLE.items()
    },
}


def exact(a, b):
    return (a.astype(np.int64) @ b.astype(np.int64)).astype(np.int32)


@pytest.fixture(params=["host", *EMULATED])
def every_instruction(request, monkeypatch):
    forbid_numpy_forms(monkeypatch)
    if request.param in EMULATED:
        dot, size, registers = EMULATED[request.param]
        target = dataclasses.replace(host(), vector_bytes=size, vector_registers=registers)
        monkeypatch.setattr(devices, "host", lambda: target)
        monkeypatch.setattr(dots, "best_for", lambda *_: dot)


@pytest.mark.usefixtures("every_instruction")
class TestWithEveryInstruction:
    @pytest.mark.parametrize(("channels", "size"), [(3, 3), (6, 1), (16, 1), (150, 3)])
    @pytest.mark.parametrize("is_fed", [False, True], ids=["constant", "fed"])
    def test_a_convolution(self, channels, size, is_fed):
        x, w = (
            random_ints("uint8", 2, channels, 6, 9),
            random_ints("int8", 37, channels, size, size),
        )
        given = {"x": x, "zero": np.uint8(77)} | ({"w": w} if is_fed else {})
        nodes = [node("ConvInteger", "x w zero", pads=[size // 2] * 4)]
        y = ours(nodes, given, {} if is_fed else {"w": w})
        padded = np.pad(x.astype(int) - 77, [(0, 0), (0, 0), *[(size // 2,) * 2] * 2])
        patches = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
        assert_same(y, np.einsum("nchwij,fcij->nfhw", patches, w).astype(np.int32))

    def test_any_size(self):
        feeds = {"a": random_ints("uint8", 1, 1), "b": random_ints("int8", 1, 1)}
        model = sr.load(proto_of(PRODUCT, feeds, is_open=True))
        for m, k, n in SIZES + EMPTY:
            a, b = random_ints("uint8", m, k), random_ints("int8", k, n)
            assert_same(model.run({"a": a, "b": b})["y"], exact(a, b))

    @pytest.mark.parametrize("most", [None, 64])
    def test_weights(self, most):
        for m, k, n in SIZES[2:] + EMPTY:
            a, b = random_ints("uint8", m, k), random_ints("int8", k, n, most=most)
            assert_same(ours(PRODUCT, {"a": a}, {"b": b}), exact(a, b))

    @pytest.mark.parametrize("ends", [(-128, 127), (-64, 64), (-65, 64), (-64, 65)])
    def test_extremes_do_not_saturate(self, ends):
        depth = 70_000  # long enough for 255 * 127 to wrap around in int32
        a = np.repeat(np.uint8([[255], [0], [128]]), depth, 1)
        b = np.repeat(np.int8([ends]), depth, 0)
        assert_same(ours(PRODUCT, {"a": a}, {"b": b}), exact(a, b))


@pytest.mark.parametrize(
    ("target", "most", "instruction"),
    [
        (describe(X86, "cascadelake", "+avx512f,+avx512vnni"), None, r"vpdpbusd\s.*%zmm"),
        (describe(X86, "alderlake", "+avx2,+avxvnni"), None, r"\{vex\}\s+vpdpbusd\s.*%ymm"),
        (describe(X86, "skylake-avx512", "+avx512f,+avx512bw"), None, r"vpmaddwd\s.*%zmm"),
        (describe(X86, "skylake-avx512", "+avx512f,+avx512bw"), 64, r"vpmaddubsw\s.*%zmm"),
        (describe(X86, "haswell", "+avx2"), None, r"vpmaddwd\s.*%ymm"),
        (describe(X86, "haswell", "+avx2"), 64, r"vpmaddubsw\s.*%ymm"),
        (describe(X86, "nehalem", "+ssse3"), 64, r"pmaddubsw\s.*%xmm"),
        (describe(ARM, "neoverse-n1", "+neon,+dotprod"), None, r"sdot\s+v\d+\.4s"),
        (describe(ARM, "cortex-a72", "+neon"), None, r"sm(ul|la)l2?\s+v\d+\.4s"),
    ],
)
def test_the_features_choose_the_instruction(target, most, instruction, monkeypatch):
    listings = listings_for(target, monkeypatch)
    sr.load(
        proto_of(
            PRODUCT,
            {"a": random_ints("uint8", 9, 64)},
            {"b": random_ints("int8", 64, 9, most=most)},
        )
    )
    assembly = "\n".join(listings)
    assert re.search(instruction, assembly)
    assert most or "pmaddubsw" not in assembly
