"""The scalar language's primitives on vectors, and running totals of vectors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from serrano_py.backends.cpu import mathematics
from serrano_py.backends.cpu.mathematics import division
from serrano_py.backends.cpu.mathematics.floats import bits_of
from serrano_py.backends.cpu.routines import Kernel
from serrano_py.backends.rows import is_below_row_max
from serrano_py.backends.totals import neutral, total_type
from serrano_py.codegen.builder import Function
from serrano_py.codegen.values import Value
from serrano_py.core.dtypes import BOOL, DType
from serrano_py.core.faults import Fault
from serrano_py.scalar.expression import FUNCTIONS, Scalar


def compute(k: Kernel, part: Scalar, args: Sequence[Value], mask: Value | None) -> Value:
    """One primitive. Lanes outside `mask` hold no data, and must cause no fault."""
    name, x = part.primitive, args[0]
    if name == "cast":
        return x.to(part.dtype)
    if name == "where":
        return k.select(*args)
    if name == "checked_index":
        return k.checked_index(args[0], args[1], mask)
    if name == "exp" and _is_never_positive(part.args[0]):
        return mathematics.exp_of_nonpositive(x)
    if name in FUNCTIONS and name != "sqrt":
        return mathematics.apply(name, x)
    if name in ("divide", "remainder") and not x.is_float:
        return _divide_integers(k, part, args[0], args[1], mask)
    return _PRIMITIVES[name](*args)


def evaluate(
    k: Kernel, parts: Iterable[Scalar], leaf: Callable[[Scalar], Value], lanes: int,
    known: Mapping[Scalar, Value] | None = None,
) -> dict[Scalar, Value]:  # fmt: skip
    """The values of a formula's `parts`, with those already `known`. `leaf` reads its operands."""
    values = dict(known or {})
    for part in parts:
        if part.primitive == "constant":
            values[part] = k.constant(part.detail, part.dtype, lanes)
        elif part.args:
            values[part] = compute(k, part, [values[arg] for arg in part.args], None)
        else:
            values[part] = leaf(part)
    return values


def _is_never_positive(x: Scalar) -> bool:
    return is_below_row_max(x) or (x.primitive == "negative" and x.args[0].primitive == "abs")


def _divide_integers(k: Kernel, part: Scalar, a: Value, b: Value, mask: Value | None) -> Value:
    zero = b == 0
    with k.when((zero if mask is None else zero & mask).any()):
        k.leave(Fault.ZERO_DIVISOR)
    # The most negative integer divided by -1 traps just as division by zero does.
    negates = (b == -1) if b.dtype.kind == "i" else zero
    safe = k.select(zero | negates, 1, b)
    quotient = a / safe if _llvm_multiplies(part.args[1]) else division.quotient(a, safe)
    return k.select(negates, -a, quotient) if part.primitive == "divide" else a - quotient * safe


def _llvm_multiplies(divisor: Scalar) -> bool:
    """Whether LLVM turns a division of vectors by this into a product or a shift."""
    if divisor.primitive != "constant":
        return False
    return divisor.dtype.itemsize < 8 or int(divisor.detail).bit_count() == 1


def _power(a: Value, b: Value) -> Value:
    if a.is_float:
        return mathematics.apply("pow", a, b)
    fn = a.fn
    a, b = fn.unify(a, b)
    result, square = fn.variable(fn.constant(1, a.dtype, a.lanes)), fn.variable(a)
    bits = fn.variable(fn.select(b < 0, b & 1, b))
    with fn.forever() as loop:
        loop.leave_if(~(bits.value != 0).any())
        result.value = fn.select((bits.value & 1) != 0, result.value * square.value, result.value)
        square.value, bits.value = square.value * square.value, bits.value >> 1
    return fn.select((b < 0) & (abs(a) != 1), 0, result.value)


def _shift(a: Value, b: Value, left: bool) -> Value:
    """As in NumPy, a shift by the width or more leaves nothing but the sign."""
    width = 8 * a.dtype.itemsize
    beyond = (b < 0) | (b >= width)
    count = a.fn.select(beyond, width - 1, b)
    shifted = a << count if left else a >> count
    return shifted if a.dtype.kind == "i" and not left else a.fn.select(beyond, 0, shifted)


def _maximum(a: Value, b: Value) -> Value:
    return a.fn.select(b != b, b, a.fn.maximum(b, a))


def _minimum(a: Value, b: Value) -> Value:
    return a.fn.select(b != b, b, a.fn.minimum(b, a))


_PRIMITIVES: dict[str, Callable[..., Value]] = {
    "negative": operator.neg,
    "abs": abs,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "remainder": lambda a, b: mathematics.apply("fmod", a, b),
    "power": _power,
    "maximum": _maximum,
    "minimum": _minimum,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": lambda a, b: _shift(a, b, left=True),
    "shift_right": lambda a, b: _shift(a, b, left=False),
    "signbit": lambda x: bits_of(x) < 0,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": lambda x: x.intrinsic("rint"),
    "trunc": lambda x: x.intrinsic("trunc"),
}


def combiner(kind: str, dtype: DType) -> Callable[[Value, Value], Value]:
    """What takes one more value into a "sum", "mean", "prod", "max" or "min"."""
    if dtype == BOOL:
        return operator.and_ if kind in ("prod", "min") else operator.or_
    return {"max": _maximum, "min": _minimum, "prod": operator.mul}.get(kind, operator.add)


class Total:
    """A running "sum", "mean", "prod", "max" or "min" in each lane."""

    def __init__(self, fn: Function, kind: str, dtype: DType, lanes: int) -> None:
        self._fn, self._dtype = fn, total_type(kind, dtype)
        self._combine = combiner(kind, dtype)
        self._neutral = neutral(kind, dtype)
        self._total = fn.variable(fn.constant(self._neutral, self._dtype, lanes))

    def take(self, x: Value, mask: Value | None = None) -> None:
        x = x.to(self._dtype)
        if mask is not None:
            x = self._fn.select(mask, x, self._neutral)
        self._total.value = self._combine(self._total.value, x)

    @property
    def by_lane(self) -> Value:
        return self._total.value

    @property
    def overall(self) -> Value:
        return across(self._total.value, self._combine)


def across(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All its lanes combined into one."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(*(vector.shuffle(vector, range(s, s + half)) for s in (0, half)))
    return vector
