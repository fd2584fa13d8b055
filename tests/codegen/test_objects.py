import ctypes
import sys

import pytest

from serrano_py.codegen.builder import Function, module_text
from serrano_py.codegen.linker import Library, machine_code
from serrano_py.codegen.objects import imports
from serrano_py.codegen.target import describe, host
from serrano_py.core.dtypes import FLOAT64, INT64

mach_o = pytest.mark.skipif(sys.platform == "win32", reason="llvmlite makes only ELF objects there")


def with_a_large_frame(target):
    """x % 4.5, by a call that the IR does not declare, and by way of the far end of many pages."""
    fn = Function("f", 1, target)
    far_end = fn.array(1 << 13, INT64).opaque()
    far_end[0] = (fn.parameters[0].to(FLOAT64) % 4.5).to(INT64)
    fn.leave(far_end[0])
    return module_text([fn])


@pytest.mark.parametrize(
    ("triple", "expected"),
    [
        ("aarch64-unknown-linux-gnu", ["fmod"]),
        ("x86_64-pc-windows-msvc-elf", ["__chkstk", "fmod"]),
        pytest.param("arm64-apple-darwin24", ["fmod"], marks=mach_o),
    ],
)
def test_the_calls_that_llvm_adds_are_listed(triple, expected):
    target = describe(triple, "generic", "")
    assert sorted(imports(machine_code(with_a_large_frame(target), target))) == expected


def test_they_are_linked():
    library = Library(with_a_large_frame(host()), ["f"], host())
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address)(11) == 2
