"""The processor that kernels are generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from serrano_py.core.dtypes import DType

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_SMALLEST_CACHE = 16  # KiB. Some virtual machines list their caches as empty.


@dataclass(frozen=True)
class Target:
    """LLVM's name for a processor, and the facts about it that shape a kernel."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    #: The bytes in a core's data caches. The defaults are at the small end of what is sold.
    first_cache: int = 32 << 10
    second_cache: int = 512 << 10

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def describe(triple: str, cpu: str, features: str) -> Target:
    """The target with these LLVM features, given as in "+avx2,+fma"."""
    present = set(features.split(","))
    if "+avx512f" in present:
        # Without this LLVM splits 512-bit vectors in two on the CPUs that once slowed down.
        return Target(triple, cpu, f"{features},-prefer-256-bit", 64, 32)
    if "+avx2" in present:
        return Target(triple, cpu, features, 32, 16)
    return Target(triple, cpu, features, 16, 16 if triple.startswith("x86") else 32)


@functools.cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the name implies the basics
        features = ""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if not features and cpu.startswith("apple-m"):
        features = "+dotprod"
    return replace(describe(triple, cpu, features), **caches(_CACHES))


def caches(folder: Path) -> dict[str, Any]:
    """The sizes of the data caches that Linux lists in `folder`, as fields of `Target`."""
    fields = {"1": "first_cache", "2": "second_cache"}
    found = {}
    for size in folder.glob("index*/size"):
        level, kind = (size.with_name(name).read_text().strip() for name in ("level", "type"))
        kibibytes = int(size.read_text().strip().removesuffix("K"))
        if level in fields and kind != "Instruction" and kibibytes >= _SMALLEST_CACHE:
            found[fields[level]] = kibibytes << 10
    return found
