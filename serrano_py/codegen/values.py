"""Typed values and pointers of a function under construction. Using one emits its instruction.

A bfloat16 is the upper half of a float32, and LLVM sees only its 16 bits, as an integer: for its
own `bfloat` type it calls routines that a process may lack. Whatever computes with one does so in
float32 and rounds the result, so a kernel need not tell it from any other float.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from serrano_py.codegen.shuffles import picked
from serrano_py.core.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    is_float,
)

if TYPE_CHECKING:
    from serrano_py.codegen.builder import Function

Operand: TypeAlias = "Value | float | np.generic"

BYTE: DType = np.dtype(np.uint8)
_UINT16: DType = np.dtype(np.uint16)
_UINT32: DType = np.dtype(np.uint32)
_FLOAT_NAMES = {2: "half", 4: "float", 8: "double"}


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    """A bool is one bit in a register, and a byte in memory."""
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    element = _FLOAT_NAMES[dtype.itemsize] if dtype.kind == "f" else f"i{bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(number: Any, dtype: DType, lanes: int) -> str:
    if type(number) is int and dtype is INT64 and lanes == 1:  # as nearly all are
        return str(number)
    with np.errstate(over="ignore"):
        typed = dtype.type(number)
    if dtype == BFLOAT16:
        text = str(int(typed.view(np.uint16)))
    elif dtype.kind != "f":
        text = str(int(typed))
    elif dtype.itemsize == 2:
        text = f"0xH{int(typed.view(np.uint16)):04X}"
    else:
        text = "0x" + struct.pack(">d", typed).hex().upper()
    return text if lanes == 1 else f"splat ({type_name(dtype)} {text})"


class Value:
    """A number or a vector of numbers. A scalar operand is repeated in every lane."""

    def __init__(self, fn: Function, ref: str, dtype: DType, lanes: int = 1) -> None:
        self.fn, self.ref, self.dtype, self.lanes = fn, ref, dtype, lanes
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    @property
    def suffix(self) -> str:
        """How this type is spelt in the name of an intrinsic."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else type_name(self.dtype)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    def _new(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Value:
        dtype = self.dtype if dtype is None else dtype
        return Value(self.fn, self.fn.assign(instruction), dtype, lanes or self.lanes)

    def _binary(self, other: Operand, names: str, swap: bool = False) -> Value:
        """`names` are the instructions for floats, signed integers and unsigned ones."""
        a, b = self.fn.unify(self, other)[:: -1 if swap else 1]
        if a.dtype == BFLOAT16:
            result = a.to(FLOAT32)._binary(b.to(FLOAT32), names)
            return result.to(BFLOAT16) if result.is_float else result
        name = names.split("/")[{"f": 0, "i": 1}.get(a.dtype.kind, 2)]
        return a._new(f"{name} {a}, {b.ref}", BOOL if "cmp" in name else None)

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "fadd/add/add")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "fsub/sub/sub")

    def __rsub__(self, other: Operand) -> Value:
        return self._binary(other, "fsub/sub/sub", swap=True)

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "fmul/mul/mul")

    def __truediv__(self, other: Operand) -> Value:
        """Integers truncate. The caller rules out a zero divisor, which would trap."""
        return self._binary(other, "fdiv/sdiv/udiv")

    def __rtruediv__(self, other: Operand) -> Value:
        return self._binary(other, "fdiv/sdiv/udiv", swap=True)

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "frem/srem/urem")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "/and/and")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "/or/or")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "/xor/xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "/shl/shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "/ashr/lshr")

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def __lt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp olt/icmp slt/icmp ult")

    def __le__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ole/icmp sle/icmp ule")

    def __gt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ogt/icmp sgt/icmp ugt")

    def __ge__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp oge/icmp sge/icmp uge")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._binary(other, "fcmp oeq/icmp eq/icmp eq")

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._binary(other, "fcmp une/icmp ne/icmp ne")

    def __neg__(self) -> Value:
        if self.dtype == BFLOAT16:
            return (self.bits_as(_UINT16) ^ 0x8000).bits_as(BFLOAT16)
        return self._new(f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (-1 if self.dtype.kind == "i" else int(~self.dtype.type(0)))

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else self.fn.select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known while it is written: use `when`.")

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """One of LLVM's functions whose arguments and result all have one type."""
        first, *rest = self.fn.unify(self, *others)
        if first.dtype == BFLOAT16:
            return first.to(FLOAT32).intrinsic(name, *(x.to(FLOAT32) for x in rest)).to(BFLOAT16)
        ref = self.fn.call(f"llvm.{name}.{first.suffix}", first.type, first, *rest)
        return Value(self.fn, ref, first.dtype, first.lanes)

    def fma(self, factor: Operand, term: Operand) -> Value:
        """`self * factor + term`, with one rounding where the processor can."""
        return self.intrinsic("fmuladd", factor, term) if self.is_float else self * factor + term

    def to(self, dtype: DType) -> Value:
        """The same number in another type. Floats saturate in integers, and NaN gives 0."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        if self.dtype == BFLOAT16:
            return (self.bits_as(_UINT16).to(_UINT32) << 16).bits_as(FLOAT32).to(dtype)
        if dtype == BFLOAT16:
            # A float64 or a long integer is rounded twice, as it is by ml_dtypes.
            return self.to(FLOAT32)._rounded_to_bfloat16()
        if (self.dtype, dtype) == (FLOAT64, FLOAT16):
            # Few processors do this in one step. Rounding twice is right if the first rounding is
            # to odd: whatever it drops sets the last bit that it keeps, so it makes no false tie.
            bits, dropped = self.bits_as(INT64), (1 << 29) - 1
            odd = (bits | ((bits & dropped) + dropped)) & ~dropped
            return odd.bits_as(FLOAT64).to(FLOAT32).to(FLOAT16)
        if self.is_float and not is_float(dtype):
            return self._saturated(dtype)
        result = Value(self.fn, "", dtype, self.lanes)
        sign = "s" if self.dtype.kind == "i" else "u"
        wider = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if result.is_float:
            name = f"{sign}itofp" if not self.is_float else "fpext" if wider else "fptrunc"
        elif self.type == result.type:
            name = "bitcast"
        else:
            name = "trunc" if not wider else "sext" if sign == "s" else "zext"
        return self._new(f"{name} {self} to {result.type}", dtype)

    def truncated(self, dtype: DType) -> Value:
        """This float's whole part as an integer, which is undefined if that does not fit."""
        target = self.fn.target
        if dtype.itemsize == 8 and self.lanes > 1 and target.is_x86 and not target.has("avx512dq"):
            # These convert to 64 bits lane by lane. Adding 1.5 * 2 ** 52 to a small whole float64
            # leaves it in the low bits, and that is done for each half.
            whole = self.to(FLOAT64).intrinsic("trunc")
            high = (whole * 2.0**-32).intrinsic("floor")
            low = whole - high * 2.0**32
            upper, lower = ((half + 1.5 * 2**52).bits_as(dtype) for half in (high, low))
            return upper << 32 | lower & 0xFFFFFFFF
        name = "fptosi" if dtype.kind == "i" else "fptoui"
        return self._new(f"{name} {self} to {type_name(dtype, self.lanes)}", dtype)

    def _saturated(self, dtype: DType) -> Value:
        """By comparisons, since LLVM's saturating conversion goes lane by lane on x86."""
        fn, limits = self.fn, np.iinfo(dtype)
        x = self.to(FLOAT32) if self.dtype == FLOAT16 else self
        x = fn.maximum(fn.select(x == x, x, 0), float(limits.min))
        if dtype.itemsize < x.dtype.itemsize:  # so the upper limit is a float too
            whole = INT32 if dtype.itemsize < 4 else dtype
            return fn.minimum(x, limits.max).truncated(whole).to(dtype)
        return fn.select(x >= float(limits.max + 1), limits.max, x.truncated(dtype))

    def _rounded_to_bfloat16(self) -> Value:
        """This float32's upper half, to the nearest, and to the even one of two that are as near.

        Adding just under half a step carries into the upper half if the lower is beyond a tie, and
        the last bit that is kept tips a tie. A NaN could be carried to an infinity or a zero, so
        it becomes the quiet NaN of its sign.
        """
        bits = self.bits_as(_UINT32)
        upper = bits >> 16
        nearest = (bits + (upper & 1) + 0x7FFF) >> 16
        rounded = self.fn.select(self != self, upper & 0x8000 | 0x7FC0, nearest)
        return rounded.to(_UINT16).bits_as(BFLOAT16)

    def bits_as(self, dtype: DType, lanes: int | None = None) -> Value:
        """The same bits, read as another type."""
        lanes = lanes or self.lanes
        return self._new(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        vector = type_name(self.dtype, lanes)
        first = self._new(f"insertelement {vector} poison, {self}, i64 0", lanes=lanes)
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        """The chosen lanes of `self` followed by `other`."""
        if len(picks) == 1:
            return self.lane(picks[0])
        order = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self._new(f"shufflevector {self}, {other}, {order}", lanes=len(picks))

    def lane(self, index: Operand) -> Value:
        if self.lanes == 1:
            return self
        return self._new(f"extractelement {self}, {self.fn.size(index)}", lanes=1)

    def all(self) -> Value:
        return ~(~self).any()

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return Value(
            self.fn, self.fn.call(f"llvm.vector.reduce.or.{self.suffix}", "i1", self), BOOL
        )

    def pointer(self, dtype: DType = BYTE) -> Pointer:
        """This integer as an address."""
        return Pointer(self.fn, self.fn.assign(f"inttoptr {self} to ptr"), dtype)


class Pointer:
    """The address of elements of one type. Arithmetic on it counts elements."""

    def __init__(self, fn: Function, ref: str, dtype: DType) -> None:
        self.fn, self.ref, self.dtype = fn, ref, dtype
        self._stored = BYTE if dtype == BOOL else dtype

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    def retyped(self, dtype: DType) -> Pointer:
        return Pointer(self.fn, self.ref, dtype)

    def integer(self) -> Value:
        return Value(self.fn, self.fn.assign(f"ptrtoint {self} to i64"), INT64)

    def __add__(self, offset: Operand) -> Pointer:
        return Pointer(self.fn, self._offset(self.fn.size(offset)), self.dtype)

    def __getitem__(self, index: Operand) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index).store(
            value if isinstance(value, Value) else self.fn.constant(value, self.dtype)
        )

    def load(self, lanes: int = 1, mask: Value | None = None, step: Value | int = 1) -> Value:
        """`lanes` elements that are `step` apart. Those outside `mask` are not read, and are 0.

        With a `step` of 0 the one element is read whatever the mask.
        """
        if isinstance(step, Value) or (step not in (0, 1) and mask is not None):
            return self.gather(self.fn.iota(lanes) * step, mask)
        if step != 1 and lanes > 1:
            return self._load_spaced(lanes, step) if step else self.load().splat(lanes)
        zeros, align = self.fn.constant(0, self._stored, lanes), self.dtype.itemsize
        if mask is None:
            ref = self.fn.assign(f"load {zeros.type}, {self}, align {align}")
        else:
            name = f"llvm.masked.load.{zeros.suffix}.p0"
            ref = self.fn.call(name, zeros.type, self, f"i32 {align}", mask, zeros)
        return Value(self.fn, ref, self._stored, lanes).to(self.dtype)

    def _load_spaced(self, lanes: int, step: int) -> Value:
        """For a small step, whole vectors and shuffles take less time than a gather."""
        span = (lanes - 1) * abs(step) + 1
        lowest = (self if step > 0 else self + (1 - span)).retyped(self._stored)
        # The last vector overlaps the one before it, so as to read nothing beyond the span.
        starts = [min(start, span - lanes) for start in range(0, span, lanes)]
        picks = [at - starts[at // lanes] + at // lanes * lanes for at in range(0, span, abs(step))]
        vectors = [(lowest + start).load(lanes) for start in starts]
        return picked(vectors, picks if step > 0 else picks[::-1]).to(self.dtype)

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        """The elements at a vector of `offsets`. Those outside `mask` are not read, and are 0."""
        zeros = self.fn.constant(0, self._stored, offsets.lanes)
        name = f"llvm.masked.gather.{zeros.suffix}.v{zeros.lanes}p0"
        ref = self.fn.call(name, zeros.type, *self._scattered(offsets, mask), zeros)
        return Value(self.fn, ref, self._stored, zeros.lanes).to(self.dtype)

    def store(self, value: Value, mask: Value | None = None, step: Value | int = 1) -> None:
        """The inverse of `load`. A `step` of 0 is for an axis of length 1, and so for one lane."""
        assert value.dtype == self.dtype, (value.dtype, self.dtype)
        value, align = value.to(self._stored), self.dtype.itemsize
        is_dense = not isinstance(step, Value) and step in (0, 1)
        if is_dense and mask is None:
            self.fn.emit(f"store {value}, {self}, align {align}")
        elif is_dense and mask is not None:
            name = f"llvm.masked.store.{value.suffix}.p0"
            self.fn.call(name, "void", value, self, f"i32 {align}", mask)
        elif mask is None:  # a scatter instruction takes longer than a store for each lane
            for lane in range(value.lanes):
                (self + lane * step).retyped(self._stored).store(value.lane(lane))
        else:
            name = f"llvm.masked.scatter.{value.suffix}.v{value.lanes}p0"
            offsets = self.fn.iota(value.lanes) * step
            self.fn.call(name, "void", value, *self._scattered(offsets, mask))

    def peek(self) -> Value:
        """A word that another thread may be writing."""
        ref = self.fn.assign(f"load atomic i64, {self} monotonic, align 8")
        return Value(self.fn, ref, INT64)

    def poke(self, value: Operand) -> None:
        """Write a word that another thread may be peeking at."""
        self.fn.emit(f"store atomic {self.fn.size(value)}, {self} monotonic, align 8")

    def opaque(self) -> Pointer:
        """The same address in a register of its own, which no loop works out again from others."""
        slot = self.fn.array(1, INT64)
        slot.poke(self.integer())
        return slot.peek().pointer(self.dtype)

    def prefetch(self, level: int = 2) -> None:
        """Start fetching this line into the cache of that level. Any address is harmless."""
        self.fn.call("llvm.prefetch.p0", "void", self, "i32 0", f"i32 {4 - level}", "i32 1")

    def copy_from(self, source: Pointer, count: Operand) -> None:
        size = self.fn.size(count) * self.dtype.itemsize
        self.fn.call("llvm.memcpy.p0.p0.i64", "void", self, source, size, "i1 0")

    def clear(self, count: Operand) -> None:
        size = self.fn.size(count) * self.dtype.itemsize
        self.fn.call("llvm.memset.p0.i64", "void", self, "i8 0", size, "i1 0")

    def _offset(self, index: Value) -> str:
        return self.fn.assign(f"getelementptr {type_name(self._stored)}, {self}, {index}")

    def _scattered(self, offsets: Value, mask: Value | None) -> tuple[str, str, Value]:
        """The addresses, the alignment and the mask for a gather or a scatter."""
        addresses = f"<{offsets.lanes} x ptr> {self._offset(offsets)}"
        mask = self.fn.constant(True, BOOL, offsets.lanes) if mask is None else mask
        return addresses, f"i32 {self.dtype.itemsize}", mask
