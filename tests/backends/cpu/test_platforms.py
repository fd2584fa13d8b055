"""Every kernel compiles for every platform, and calls only what the platform has.

The operators' records bring in the kernels, and so a new one as well. One that only a weight or a
gradient reaches needs a line in `plan_the_rest`, and the test says so.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends import cpu, devices
from serrano_py.backends.cpu import routines
from serrano_py.backends.cpu.gemm import dots
from serrano_py.backends.cpu.gemm.formats import bfloat16
from serrano_py.backends.scope import CPU_TYPES
from serrano_py.codegen.builder import module_text
from serrano_py.codegen.linker import machine_code
from serrano_py.codegen.objects import imports
from serrano_py.codegen.target import describe
from serrano_py.core.caches import BoundedCache
from serrano_py.core.host import CLOCK
from serrano_py.pool import walker
from tests.compiler.checking import model_of, normal
from tests.onnx_io.families.quantized_nodes import n_bits
from tests.onnx_io.families.test_trees import file_of, forest, older
from tests.operators.catalogue import RECORDS, build
from tests.operators.quantized_models import node, proto_of, random_ints

LINUX_ARM, MAC_ARM = "aarch64-unknown-linux-gnu", "arm64-apple-darwin24"
WINDOWS, MAC_X86 = "x86_64-pc-windows-msvc-elf", "x86_64-apple-darwin24"
#: LLVM's name for a processor, its features, and the systems to compile for.
PROCESSORS = {
    "NEON": ("neoverse-n1", "+dotprod", [LINUX_ARM, MAC_ARM]),
    "AVX2": ("haswell", "+avx2", [WINDOWS]),
    "AVX-512": ("znver4", "+avx512f,+avx512bw,+avx512vnni,+avx512bf16,+sse4a", [MAC_X86]),
}

# Those of C99 that are functions, and not macros, in Microsoft's runtime too.
MATHEMATICS = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
MATHEMATICS += " exp exp2 expm1 log log2 log10 log1p pow fmod erf erfc"
EVERYWHERE = {
    *(name + width for name in MATHEMATICS.split() for width in ("", "f")),
    *("memcpy", "memmove", "memset"),
    *("PyMem_RawMalloc", "PyMem_RawFree", "PyThread_acquire_lock", "PyThread_release_lock", CLOCK),
}
BESIDES = {WINDOWS: {"__chkstk"}, MAC_ARM: {"bzero"}, MAC_X86: {"__bzero"}}

CALL, VECTOR_INSTRUCTION = r"declare .*", r"= ([a-z ]+ <.*?>)(?:.* to (.*))?"


def plan_every_operator():
    for record in RECORDS:
        others = ["float64", *["int32"] * record.integers]
        for index, case in enumerate(record.cases):
            for dtype in ["float32", *others * (index == 0)]:
                sr.Model(build(record.operator(**case.settings), case.arrays(dtype))[0])


def nesting(h, x):
    return h + F.scan(lambda total, element: (total + element, None), h[0], x)[0], None


def branching(state, x):
    def jump():
        return state + F.random_normal((4,))

    return F.cond(x.sum() > 0, jump, lambda: state * x), state


def plan_the_rest():
    for source in CPU_TYPES:
        spec = sr.TensorSpec(["n"], source)
        model_of(lambda x: sum(x.astype(dtype).astype("f") for dtype in CPU_TYPES), spec)
    model_of(lambda x: x @ normal(128, 128), ("n", 128))
    for precision in ("int8", "bfloat16"):
        model_of(lambda x: x @ normal(128, 128), ("n", 128), precision=precision)
    model_of(lambda x: F.conv2d(x, normal(64, 64, 3, 3)), (1, 64, "height", "width"))
    model_of(lambda x: F.relu(F.conv2d(x, normal(1, 8, 3, 3))), (1, 8, 9, 8))
    model_of(lambda x, w: tuple(sr.gradients(F.conv2d(x, w), [x, w])), (2, 3, 9, 8), (5, 3, 3, 3))
    model_of(lambda x: tuple(sr.gradients(F.max_pool2d(x, 2), [x])), (2, 3, 9, 8))
    model_of(lambda x, i: tuple(sr.gradients(x[i], [x])), (9, 8), sr.TensorSpec(["n"], "int32"))
    model_of(lambda xs: F.scan(branching, xs[0], xs)[0], ("n", 4))
    model_of(lambda xs: F.scan(nesting, xs[0], xs)[0], ("n", 4))
    model_of(lambda x: np.histogram(np.sort(x))[0], ("n",))
    model_of(lambda q, k, v: F.softmax(q @ k.mT) @ v, ("new", 32), ("all", 32), ("all", 32))
    model_of(np.convolve, ("n",), ("m",))
    feeds = {"a": random_ints("uint8", 9, 64), "b": random_ints("int8", 64, 9)}
    sr.load(proto_of([node("MatMulInteger", "a b")], feeds))
    for targets, width in [(1, 0), (3, 2)]:
        attributes = older(forest(0, targets, width), "target")
        sr.load(file_of("TreeEnsembleRegressor", **attributes, n_targets=targets))
    for level in (0, 4):
        sr.load(
            n_bits(320, 70, size=32, rows=(1,)).having(accuracy_level=level).proto(is_open=True)
        )


def kernels_for(target, monkeypatch):
    """Each routine with its IR, once for each structure of its arguments."""
    kernels, write = [], routines.Call.source

    def source(call, target):
        kernels.append((call.routine, text := write(call, target)))
        return text

    monkeypatch.setattr(devices, "host", lambda: target)
    monkeypatch.setattr(routines.Call, "source", source)
    monkeypatch.setattr(routines, "Library", lambda *_: SimpleNamespace(address=0))
    monkeypatch.setattr(routines, "_compiled", BoundedCache(4096))
    plan_every_operator()
    plan_the_rest()
    return kernels


def every_routine():
    for found in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
        module = importlib.import_module(found.name)
        for _, function in inspect.getmembers(module, inspect.isfunction):
            if (
                function.__code__.co_posonlyargcount
                and "Kernel" in function.__annotations__.values()
            ):
                yield function


def covering(kernels):
    """Sources that have every routine, call and instruction among them. All would take too long."""
    parts = {
        source: {routine, *re.findall(CALL, source), *re.findall(VECTOR_INSTRUCTION, source)}
        for routine, source in kernels
    }
    missing = set().union(*parts.values())
    while missing:
        yield (best := max(parts, key=lambda source: len(parts[source] & missing)))
        missing -= parts[best]


@pytest.mark.parametrize("name", PROCESSORS)
def test_every_kernel_compiles(name, monkeypatch):
    processor, features, triples = PROCESSORS[name]
    if sys.platform == "win32" and not (triples := [t for t in triples if "apple" not in t]):
        pytest.skip("On Windows llvmlite makes only ELF objects.")
    target = describe(triples[0], processor, features)
    kernels = kernels_for(target, monkeypatch)
    unreached = set(every_routine()) - {routine for routine, _ in kernels}
    unreached -= set() if dots.has_fast_bfloat16(target) else {bfloat16.multiply}
    assert [f"{each.__module__}.{each.__name__}" for each in unreached] == []

    sources = [module_text(walker.write(target)), *covering(kernels)]
    for triple in triples:
        codes = [machine_code(each, dataclasses.replace(target, triple=triple)) for each in sources]
        called = {name for code in codes for name in imports(code)}
        assert CLOCK in called
        assert called - EVERYWHERE - BESIDES.get(triple, set()) == set()
