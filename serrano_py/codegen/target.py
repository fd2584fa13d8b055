"""The processor that kernels are generated for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, replace

from serrano_py.core.dtypes import DType
from serrano_py.core.errors import InputError
from serrano_py.core.host import DEFAULT_CACHES, data_caches, processor


@dataclass(frozen=True)
class Target:
    """LLVM's name for a processor, and the facts about it that shape a kernel."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    #: The bytes in a core's data caches.
    l1_bytes: int = DEFAULT_CACHES[0]
    l2_bytes: int = DEFAULT_CACHES[1]

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def has_fma(self) -> bool:
        """Whether one instruction multiplies and adds with a single rounding."""
        return not self.is_x86 or self.has("fma") or self.has("avx512f")


def describe(triple: str, cpu: str, features: str) -> Target:
    """The target with these LLVM features, given as in "+avx2,+fma"."""
    present = set(features.split(","))
    if "+avx512f" in present:
        # Without this LLVM splits 512-bit vectors in two on the CPUs that once slowed down.
        return Target(triple, cpu, f"{features},-prefer-256-bit", 64, 32)
    if "+avx2" in present:
        return Target(triple, cpu, features, 32, 16)
    return Target(triple, cpu, features, 16, 16 if triple.startswith("x86") else 32)


#: The values of `SERRANO_MAX_ISA`, each with LLVM's name for a level of x86-64 and its features.
_LEVELS = {
    "avx512": ("x86-64-v4", "+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl,+avx2,+fma,+f16c"),
    "avx2": ("x86-64-v3", "+avx2,+fma,+f16c"),
    "sse4": ("x86-64-v2", "+sse4.1,+sse4.2,+ssse3"),
}


def limited(target: Target, level: str) -> Target:
    """`target` with no instructions beyond those of `level`. One that lacks any stays as it is."""
    if level not in _LEVELS:
        raise InputError(f"SERRANO_MAX_ISA must be one of {', '.join(_LEVELS)}, not {level!r}.")
    cpu, features = _LEVELS[level]
    is_above = all(target.has(feature[1:]) for feature in features.split(","))
    return describe(target.triple, cpu, features) if is_above else target


@functools.cache
def host() -> Target:
    """This processor; or a lower one that `SERRANO_MAX_ISA` asks for, to test and time its code."""
    target, (first, second) = describe(*processor()), data_caches()
    if level := os.environ.get("SERRANO_MAX_ISA"):
        target = limited(target, level)
    return replace(target, l1_bytes=first, l2_bytes=second)
