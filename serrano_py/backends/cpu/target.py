"""The processor that kernels are generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from serrano_py.core.dtypes import DType


@dataclass(frozen=True)
class Target:
    """LLVM's name for a processor, and the two facts about it that shape a kernel."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int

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
    return describe(triple, cpu, features)
