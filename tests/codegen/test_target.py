"""One builder serves AVX-512, AVX2 and NEON, whichever of them the host has."""

import re

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.codegen.builder import module_text
from serrano_py.codegen.linker import machine_code
from serrano_py.codegen.target import describe, host, limited
from serrano_py.pool import walker
from tests.codegen.assembly import listings_for
from tests.compiler.checking import model_of

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
#: A target, how its widest registers are spelt, and its fused multiply-add on them.
TARGETS = {
    "AVX-512": (describe(X86, "skylake-avx512", "+avx512f"), r"%zmm\d", r"vfmadd\w+ps\s.*%zmm"),
    "AVX2": (describe(X86, "haswell", "+avx2"), r"%ymm\d", r"vfmadd\w+ps\s.*%ymm"),
    "NEON": (describe(ARM, "neoverse-n1", "+neon"), r"v\d+\.(4s|2d)", r"fmla\s+v\d+\.4s"),
}
KERNELS = {
    "formula": lambda x, i: F.gelu(x) * np.exp(x) + i // 3,
    "rows": lambda x, i: F.softmax(F.layer_norm(x)),
    "reduction": lambda x, i: (x.sum(0), x.max(1)),
    "product": lambda x, i: F.relu(x @ x),
    "attention": lambda x, i: F.softmax(x @ x.T) @ x,
    "gather": lambda x, i: (x[i], x.T, F.shape(x), *sr.gradients(x[i].sum(), [x])),
    "float16": lambda x, i: (x * x).astype("float16"),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", TARGETS)
def test_kernels_compile_to_the_widest_registers(name, kernel, monkeypatch):
    target, register, multiply_add = TARGETS[name]
    listings = listings_for(target, monkeypatch)
    model_of(KERNELS[kernel], ("n", "n"), sr.TensorSpec(["n"], "int32"))
    assembly = "\n".join(listings)
    assert re.search(multiply_add if kernel in ("product", "attention") else register, assembly)
    assert name == "AVX-512" or "zmm" not in assembly


@pytest.mark.parametrize("name", TARGETS)
def test_the_walker_compiles(name):
    target = TARGETS[name][0]
    assembly = machine_code(module_text(walker.write(target)), target, assembly=True)
    assert "serve:" in assembly
    assert ("yield" if name == "NEON" else "pause") in assembly


def test_the_features_decide_the_width():
    assert [target.vector_bytes for target, _, _ in TARGETS.values()] == [64, 32, 16]
    assert describe(X86, "x86-64", "-avx512f,-avx2").vector_bytes == 16


def test_a_target_can_be_lowered_and_not_raised():
    zen = describe(X86, "znver3", "+avx2,+fma,+f16c,+sse4.1,+sse4.2,+ssse3,+sse4a")
    assert [limited(zen, level).vector_bytes for level in ("avx512", "avx2", "sse4")] == [
        32,
        32,
        16,
    ]
    assert limited(zen, "avx512") == zen and not limited(zen, "avx2").has("sse4a")
    assert limited(TARGETS["NEON"][0], "sse4") == TARGETS["NEON"][0]


def test_the_environment_lowers_the_host(monkeypatch):
    monkeypatch.setenv("SERRANO_MAX_ISA", "sse4")
    assert host.__wrapped__().vector_bytes == 16
    monkeypatch.setenv("SERRANO_MAX_ISA", "mmx")
    with pytest.raises(sr.InputError, match="avx2"):
        host.__wrapped__()
