"""What a kernel reports when it cannot finish, and what that means to the caller."""

import enum

from serrano_py.compiler.steps import Step
from serrano_py.core.errors import InputError
from serrano_py.scalar.numpy_form import ZERO_DIVISOR, out_of_range


class Fault(enum.IntEnum):
    STOPPED = 1
    BAD_INDEX = 2
    ZERO_DIVISOR = 3
    NO_MEMORY = 4


def error_for(fault: int, step: Step, index: int, length: int) -> Exception:
    """`index` and `length` are those of an index that is out of range."""
    culprit = step.kind if step.label == step.kind else f"{step.kind} {step.label!r}"
    if fault == Fault.NO_MEMORY:
        return MemoryError(f"{culprit}: there is no memory left for its scratch space.")
    if fault == Fault.ZERO_DIVISOR:
        return InputError(f"{culprit}: {ZERO_DIVISOR}")
    return InputError(f"{culprit}: {out_of_range(index, length)}")
