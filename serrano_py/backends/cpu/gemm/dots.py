"""The instructions that multiply narrow numbers and add neighbouring products.

Each reads 32-bit words that hold a group of two or four factors, and adds a group's products to
the sum in the same lane. Those for integers are exact.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import FLOAT32, INT32, DType
from serrano_py.operators.quantization import INT8, UINT8

Entry = TypeVar("Entry")

INT16: DType = np.dtype(np.int16)
#: x86 can add products of bytes in pairs, but saturates at 16 bits. Factors up to this are safe.
SMALL_FACTOR = 64


@dataclass(frozen=True)
class Dot:
    """The types of the factors, and LLVM's names for the instructions; without any, plain IR."""

    left: DType
    right: DType
    #: One instruction that multiplies, adds the group up and adds that to the total.
    whole: str | None = None
    #: Or those that multiply and add pairs, each into integers that are twice as wide.
    pairwise: tuple[str, ...] = ()

    @property
    def group(self) -> int:
        return INT32.itemsize // self.left.itemsize

    def add_to(self, total: Value, left: Value, right: Value) -> Value:
        """`total` plus the products in the words `left` and `right`."""
        count = total.lanes * self.group
        a, b = left.bits_as(self.left, count), right.bits_as(self.right, count)
        if self.whole:
            # LLVM 22 takes bytes for x86 where older ones take words, but upgrades their spelling.
            operands = (left, right) if self.left == UINT8 else (a, b)
            return _call(self.whole, total, total, *operands)
        for name in self.pairwise:
            ones = total.fn.constant(1, np.dtype(f"i{2 * a.dtype.itemsize}"), a.lanes // 2)
            a, b = _call(name, ones, a, b), ones
        return _in_order(total + (a if self.pairwise else self._spelt_out(a, b)))

    @property
    def is_wide(self) -> bool:
        """Whether the totals of `add_small` are int32. If not, they are pairs of int16."""
        return not self.pairwise

    def add_small(self, total: Value, left: Value, right: Value) -> Value:
        """`add_to` for bytes from 0 to 15 on the left, and for at most eight words in a row."""
        if self.is_wide:
            return self.add_to(total, left, right)
        halves, count = total.bits_as(INT16, 2 * total.lanes), total.lanes * self.group
        pairs = _call(
            self.pairwise[0], halves, left.bits_as(UINT8, count), right.bits_as(INT8, count)
        )
        return _in_order((halves + pairs).bits_as(INT32, total.lanes))

    def widened(self, total: Value) -> Value:
        halves = total.bits_as(INT16, 2 * total.lanes)
        return _call(self.pairwise[1], total, halves, total.fn.constant(1, INT16, halves.lanes))

    def _spelt_out(self, a: Value, b: Value) -> Value:
        products = a.to(INT32) * b.to(INT32)
        first, *rest = (
            products.shuffle(products, range(i, a.lanes, self.group)) for i in range(self.group)
        )
        return sum(rest, first)


def _call(name: str, like: Value, *operands: Value) -> Value:
    return Value(like.fn, like.fn.call(name, like.type, *operands), like.dtype, like.lanes)


def _in_order(total: Value) -> Value:
    """`total`, which LLVM may not regroup with later terms: it would run out of registers."""
    return total.bits_as(FLOAT32).intrinsic("arithmetic.fence").bits_as(INT32)


PORTABLE = Dot(INT16, INT16)

# By the feature and the bytes in a vector that they need.
WHOLE = {
    ("avx512vnni", 64): Dot(UINT8, INT8, "llvm.x86.avx512.vpdpbusd.512"),
    ("avxvnni", 32): Dot(UINT8, INT8, "llvm.x86.avx512.vpdpbusd.256"),
    ("dotprod", 16): Dot(INT8, INT8, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
}
_PAIRWISE = {
    ("avx512bw", 64): ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    ("avx2", 32): ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    ("ssse3", 16): ("llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd"),
}


def best_for(target: Target, is_small: bool) -> Dot:
    """`is_small` says that no factor on the right is further from 0 than `SMALL_FACTOR`."""
    if whole := _entry_for(target, WHOLE):
        return whole
    if (pairwise := _entry_for(target, _PAIRWISE)) is None:
        return PORTABLE
    return (
        Dot(UINT8, INT8, pairwise=pairwise)
        if is_small
        else Dot(INT16, INT16, pairwise=pairwise[1:])
    )


def _entry_for(target: Target, table: Mapping[tuple[str, int], Entry]) -> Entry | None:
    for (feature, vector_bytes), entry in table.items():
        if target.has(feature) and target.vector_bytes == vector_bytes:
            return entry
    return None


def of_bytes(target: Target) -> Dot:
    """One that takes bytes on both sides, for `add_small`."""
    dot = best_for(target, is_small=True)
    return dot if dot.group == INT32.itemsize else Dot(UINT8, INT8)


def prefers_small(target: Target) -> bool:
    """Whether factors up to `SMALL_FACTOR` get a faster instruction than the others."""
    return not _entry_for(target, WHOLE) and bool(_entry_for(target, _PAIRWISE))


def has_fast_bfloat16(target: Target) -> bool:
    """AMD's processors multiply pairs of bfloat16 at the rate of single floats, and Intel's do not.

    SSE4a is a feature that only AMD's have.
    """
    return target.has("avx512bf16") and target.has("sse4a")


def add_bfloat16_pairs(total: Value, left: Value, right: Value) -> Value:
    """`total` plus the products of the pairs of bfloat16 that `left` and `right` hold as floats."""
    fn, pairs = total.fn, f"<{2 * total.lanes} x bfloat>"
    factors = (f"{pairs} {fn.assign(f'bitcast {x} to {pairs}')}" for x in (left, right))
    ref = fn.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *factors)
    return Value(fn, ref, total.dtype, total.lanes)
