"""What the kernels of a sort read and write."""

from __future__ import annotations

from typing import Any, NamedTuple

from serrano_py.backends.cpu.routines import Kernel
from serrano_py.backends.cpu.sorting.keys import Encoding
from serrano_py.codegen.values import Operand, Value
from serrano_py.core.dtypes import BOOL


class Lines(NamedTuple):
    """The lines along the middle axis of `x` and of the result `y`: (outer, length, inner)."""

    x: Any
    y: Any
    length: Any
    #: `inner`, or None if that is known to be 1.
    step: Any
    #: For each run of each line, whether it has an element that its key does not give back.
    is_damaged: Any

    @property
    def stride(self) -> Any:
        return 1 if self.step is None else self.step

    def offset(self, line: Value, index: Operand) -> Value:
        outer, column = (line, 0) if self.step is None else (line // self.step, line % self.step)
        offset: Value = (outer * self.length + index) * self.stride + column
        return offset


class Losses:
    """Whether an element that its key does not give back has been met, in each lane."""

    def __init__(self, k: Kernel, encoding: Encoding) -> None:
        self._encoding = encoding
        self._met = k.variable(k.constant(False, BOOL, encoding.key_type.lanes(k.target)))

    def note(self, x: Value) -> None:
        if self._encoding.is_lossy:
            self._met.value = self._met.value | self._encoding.loses(x)

    @property
    def by_lane(self) -> Value:
        return self._met.value
