"""Writing LLVM functions with loops, branches and variables, so that they read like algorithms."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Operand, Pointer, Value, literal, type_name
from serrano_py.core.dtypes import BOOL, INT32, INT64, DType

_TYPE_OF_ARGUMENT = re.compile(r"<[^>]*>|\S+")


class Register:
    """A value that loops and branches may change. It ends up in a register."""

    def __init__(self, fn: Function, initial: Value) -> None:
        self._fn, self._like = fn, initial
        self._slot = fn.reserve(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        ref = self._fn.assign(f"load {self._like.type}, ptr {self._slot}")
        return Value(self._fn, ref, self._like.dtype, self._like.lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        self._fn.emit(f"store {self._fn.unify(self._like, new)[1]}, ptr {self._slot}")


class Function:
    """A function of 64-bit words that returns one. What falls off its end returns 0."""

    def __init__(self, name: str, count: int, target: Target) -> None:
        self.name, self.target = name, target
        self.parameters = [Value(self, f"%p{index}", INT64) for index in range(count)]
        self.declarations: dict[str, str] = {}
        self._names = itertools.count()
        self._slots: list[str] = []
        self._lines: list[str] = []

    def definition(self) -> str:
        head = f"define i64 @{self.name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join([head, *self._slots, *self._lines, "ret i64 0", "}"])

    # Instructions.

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        ref = f"%v{next(self._names)}"
        self._lines.append(f"{ref} = {instruction}")
        return ref

    def reserve(self, type_text: str) -> str:
        ref = f"%v{next(self._names)}"
        self._slots.append(f"{ref} = alloca {type_text}")
        return ref

    def call(self, name: str, result: str, *arguments: Value | Pointer | str) -> str:
        """Call an intrinsic, or a C function that this process has."""
        texts = list(map(str, arguments))
        types = ", ".join(_TYPE_OF_ARGUMENT.findall(text)[0] for text in texts)
        self.declarations[name] = f"declare {result} @{name}({types})"
        instruction = f"call {result} @{name}({', '.join(texts)})"
        if result != "void":
            return self.assign(instruction)
        self.emit(instruction)
        return ""

    def call_c(self, name: str, result: DType | None, *arguments: Value | Pointer) -> Value:
        ref = self.call(name, "void" if result is None else type_name(result), *arguments)
        return Value(self, ref, INT64 if result is None else result)

    def call_address(self, address: Value, *arguments: Operand | Pointer) -> Value:
        """Call another function of words."""
        words = [a.integer() if isinstance(a, Pointer) else self.size(a) for a in arguments]
        code = address.pointer().ref
        return Value(self, self.assign(f"call i64 {code}({', '.join(map(str, words))})"), INT64)

    def relax(self) -> None:
        """Tell the processor that this is a loop which only waits."""
        if self.target.is_x86:
            self.call("llvm.x86.sse2.pause", "void")
        elif self.target.triple.startswith(("aarch64", "arm64")):
            self.call("llvm.aarch64.hint", "void", self.constant(1, INT32))

    # Values.

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, literal(number, dtype, lanes), dtype, lanes)

    def size(self, value: Operand) -> Value:
        return value.to(INT64) if isinstance(value, Value) else self.constant(value, INT64)

    def iota(self, lanes: int, dtype: DType = INT64) -> Value:
        numbers = ", ".join(f"{type_name(dtype)} {lane}" for lane in range(lanes))
        return Value(self, f"<{numbers}>", dtype, lanes)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the first `count` lanes, where `count` is small."""
        return self.iota(lanes, INT32) < count.to(INT32)

    def unify(self, *operands: Operand) -> list[Value]:
        """The operands with one type and width. A Python number alone is a size."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        if len(values) == len(operands) == 2:  # the usual case, which much of a load is spent on
            a, b = values
            if a.lanes == b.lanes and a.dtype == b.dtype:
                return values
        dtype = values[0].dtype if values else INT64
        lanes = max((value.lanes for value in values), default=1)
        assert all(value.dtype == dtype for value in values), [v.dtype for v in values]
        return [
            operand.splat(lanes)
            if isinstance(operand, Value)
            else self.constant(operand, dtype, lanes)
            for operand in operands
        ]

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        x, y = (each.splat(max(each.lanes, condition.lanes)) for each in self.unify(a, b))
        return Value(self, self.assign(f"select {condition}, {x}, {y}"), x.dtype, x.lanes)

    def pick(self, condition: Value, a: Value, b: Value) -> Value:
        """`select` by a condition that cannot be predicted, so LLVM must not make it a branch."""
        ref = self.assign(f"select {condition}, {a}, {b}, !unpredictable !{{}}")
        return Value(self, ref, a.dtype, a.lanes)

    def minimum(self, a: Operand, b: Operand) -> Value:
        """The smaller; `b` if they do not compare."""
        x, y = self.unify(a, b)
        return self.select(x < y, x, y)

    def maximum(self, a: Operand, b: Operand) -> Value:
        """The larger; `b` if they do not compare."""
        x, y = self.unify(a, b)
        return self.select(x > y, x, y)

    def variable(self, initial: Operand) -> Register:
        return Register(self, self.unify(initial)[0])

    def array(self, count: int, dtype: DType) -> Pointer:
        """Room on the stack."""
        return Pointer(self, self.reserve(f"[{count * dtype.itemsize} x i8], align 64"), dtype)

    # Control flow.

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        assert condition.dtype == BOOL
        body, end = self._label(), self._label()
        self.emit(f"br {condition}, label %{body}, label %{end}\n{body}:")
        yield
        self._enter(end)

    @contextlib.contextmanager
    def forever(self) -> Iterator[Loop]:
        loop = Loop(self, self._label(), self._label())
        self._enter(loop.head)
        yield loop
        self.emit(f"br label %{loop.head}\n{loop.end}:")

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """A counted loop, for use in a `for` statement, whose body is written once."""
        counter = self.variable(self.size(start))
        with self.forever() as loop:
            index = counter.value
            loop.leave_if(index >= stop)
            yield index
            counter.value = index + step

    def blocks(self, start: Operand, stop: Operand, size: Operand) -> Iterator[tuple[Value, Value]]:
        """A loop over the starts and lengths of blocks, the last of which may be short."""
        for first in self.range(start, stop, size):
            yield first, self.minimum(size, stop - first)

    def vectors(self, length: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """A loop over whole vectors, and then its body once more, with a mask, for the tail."""
        whole = length & -lanes
        for index in self.range(0, whole, lanes):
            yield index, None
        with self.when(whole < length):
            yield whole, self.first_lanes(length - whole, lanes)

    def leave(self, result: Operand = 0) -> None:
        self.emit(f"ret {self.size(result)}\n{self._label()}:")

    def jump_if(self, condition: Value, label: str) -> None:
        onward = self._label()
        self.emit(f"br {condition}, label %{label}, label %{onward}\n{onward}:")

    def _label(self) -> str:
        return f"b{next(self._names)}"

    def _enter(self, label: str) -> None:
        self.emit(f"br label %{label}\n{label}:")


class Loop:
    def __init__(self, fn: Function, head: str, end: str) -> None:
        self._fn, self.head, self.end = fn, head, end

    def leave_if(self, condition: Value) -> None:
        self._fn.jump_if(condition, self.end)

    def repeat_if(self, condition: Value) -> None:
        self._fn.jump_if(condition, self.head)


class Record:
    """A `ctypes.Structure` of words at an address, whose attributes are loads and stores.

    So a struct that Python and native code share is declared once.
    """

    def __init__(self, layout: type[ctypes.Structure], address: Value) -> None:
        vars(self).update(_layout=layout, address=address)

    def field(self, name: str) -> Pointer:
        offset: int = getattr(vars(self)["_layout"], name).offset
        return (self.address.pointer() + offset).retyped(INT64)

    def add(self, **amounts: Operand) -> None:
        for name, amount in amounts.items():
            setattr(self, name, getattr(self, name) + amount)

    def __getattr__(self, name: str) -> Value:
        return self.field(name).peek()

    def __setattr__(self, name: str, value: Operand) -> None:
        self.field(name).poke(value)


def words(*names: str) -> list[tuple[str, Any]]:
    """The `_fields_` of a struct for `Record`."""
    return [(name, ctypes.c_int64) for name in names]


def module_text(functions: Sequence[Function]) -> str:
    declarations = {name: text for fn in functions for name, text in fn.declarations.items()}
    for fn in functions:
        declarations.pop(fn.name, None)
    return "\n".join([*declarations.values(), *(fn.definition() for fn in functions)])
