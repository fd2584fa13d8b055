"""The processor that kernels are generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from serrano_py.core.dtypes import DType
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


@functools.cache
def host() -> Target:
    first, second = data_caches()
    return replace(describe(*processor()), l1_bytes=first, l2_bytes=second)
