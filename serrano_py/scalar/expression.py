"""Typed expressions over single elements.

Expressions are hash-consed: two that are built alike are one object. So a formula shares its common
subexpressions, and is its own cache key.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from serrano_py.core.dtypes import (
    BOOL,
    FLOAT32,
    INT64,
    UINT64,
    DType,
    is_float,
    is_integer,
    promoted,
)
from serrano_py.core.errors import InputError
from serrano_py.core.forking import lock_held_across_forks
from serrano_py.core.inference import title
from serrano_py.core.settings import Traced
from serrano_py.core.tensor import Tensor

if TYPE_CHECKING:
    from serrano_py.core.operator import Operator

Operand: TypeAlias = "Scalar | float | np.generic"

#: Primitives of one float. An integer argument becomes a float first, as in NumPy.
FUNCTIONS = frozenset({
    "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "tan", "asin", "acos",
    "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "fast_exp", "fast_tanh", "fast_erf",
})  # fmt: skip
ROUNDINGS = frozenset({"floor", "ceil", "round", "trunc"})
ORDERS = frozenset({"less", "less_equal"})
COMPARISONS = ORDERS | {"equal"}
#: Primitives that read the whole last axis, and give every element of it the same value.
ROW_REDUCTIONS = frozenset({"row_sum", "row_mean", "row_max", "row_min", "row_prod"})

_ON_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_interned: weakref.WeakValueDictionary[Hashable, Scalar] = weakref.WeakValueDictionary()
_interning = lock_held_across_forks()


class Scalar(Traced["Scalar"]):
    """One element of a tensor inside a formula. It has the arithmetic of a NumPy scalar."""

    __slots__ = ("__weakref__", "args", "detail", "dtype", "primitive")
    primitive: str
    args: tuple[Scalar, ...]
    detail: Any

    def record(self, op: Operator, inputs: Sequence[Any]) -> Sequence[Scalar]:
        substitute_into = getattr(op, "_on_elements", None)
        if substitute_into is None:
            raise InputError(f"{title(op)} is not elementwise, so a formula cannot use it.")
        results: Sequence[Scalar] = substitute_into(inputs)
        return results

    def astype(self, dtype: DTypeLike) -> Scalar:
        return cast(self, np.dtype(dtype))

    def __add__(self, other: Operand) -> Scalar:
        return binary("add", self, other)

    def __radd__(self, other: Operand) -> Scalar:
        return binary("add", other, self)

    def __sub__(self, other: Operand) -> Scalar:
        return binary("subtract", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return binary("subtract", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return binary("multiply", self, other)

    def __rmul__(self, other: Operand) -> Scalar:
        return binary("multiply", other, self)

    def __truediv__(self, other: Operand) -> Scalar:
        return true_divide(self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return true_divide(other, self)

    def __floordiv__(self, other: Operand) -> Scalar:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Operand) -> Scalar:
        return floor_divide(other, self)

    def __mod__(self, other: Operand) -> Scalar:
        return floor_mod(self, other)

    def __rmod__(self, other: Operand) -> Scalar:
        return floor_mod(other, self)

    def __pow__(self, other: Operand) -> Scalar:
        return binary("power", self, other)

    def __rpow__(self, other: Operand) -> Scalar:
        return binary("power", other, self)

    def __and__(self, other: Operand) -> Scalar:
        return binary("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return binary("or", self, other)

    def __xor__(self, other: Operand) -> Scalar:
        return binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Scalar:
        return binary("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Scalar:
        return binary("shift_right", self, other)

    def __invert__(self) -> Scalar:
        ones: Any = ~np.zeros((), BOOL if is_float(self.dtype) else self.dtype)
        return binary("xor", self, ones)

    def __neg__(self) -> Scalar:
        return unary("negative", self)

    def __pos__(self) -> Scalar:
        return self

    def __abs__(self) -> Scalar:
        return unary("abs", self)

    def __lt__(self, other: Operand) -> Scalar:
        return binary("less", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return binary("less_equal", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return binary("less", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return binary("less_equal", other, self)

    def __eq__(self, other: Operand) -> Scalar:  # type: ignore[override]
        return binary("equal", self, other)

    def __ne__(self, other: Operand) -> Scalar:  # type: ignore[override]
        return ~(self == other)

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__.replace("arc", "a")
        if method != "__call__" or options:
            return NotImplemented
        if name in FUNCTIONS | ROUNDINGS | {"negative"}:
            return unary(name, *inputs)
        if name in COMPARISONS | {"add", "subtract", "multiply", "power", "maximum", "minimum"}:
            return binary(name, *inputs)
        if name in ("greater", "greater_equal"):
            return binary(name.replace("greater", "less"), *inputs[::-1])
        others: dict[str, Callable[..., Scalar]] = {
            "absolute": abs,
            "square": lambda x: x * x,
            "divide": true_divide,
            "floor_divide": floor_divide,
            "remainder": floor_mod,
        }
        return others[name](*inputs) if name in others else NotImplemented

    def __bool__(self) -> bool:
        raise InputError("a formula cannot branch on an element with `if`: use F.where.")

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.primitive, self.args, self.dtype, self.detail)

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.primitive}>"


def node(primitive: str, args: tuple[Scalar, ...], dtype: DType, detail: Any = None) -> Scalar:
    exact = detail.tobytes() if isinstance(detail, np.generic) else detail
    key = (primitive, *map(id, args), dtype, exact)
    found = _interned.get(key)
    if found is None:
        found = Scalar()
        found.primitive, found.args, found.dtype, found.detail = primitive, args, dtype, detail
        with _interning:  # equal expressions must be one object, whichever threads make them
            found = _interned.setdefault(key, found)
    return found


def argument(index: int, dtype: DType) -> Scalar:
    """The element of the formula's input number `index`."""
    return node("argument", (), dtype, index)


def position() -> Scalar:
    """The element's index along the last axis."""
    return node("position", (), INT64)


def constant(value: Any, dtype: DType) -> Scalar:
    try:
        with np.errstate(all="ignore"):
            return node("constant", (), dtype, np.array(value, dtype)[()])
    except (OverflowError, ValueError):
        raise InputError(f"{value!r} does not fit in {dtype}.") from None


def common(*operands: Any) -> tuple[Scalar, ...]:
    """The operands as expressions of one type. A Python number takes that of the others."""
    for operand in operands:
        if isinstance(operand, Scalar | int | float):
            continue
        if not isinstance(operand, np.generic | np.ndarray | Tensor):
            raise InputError(f"a formula works on elements and numbers, not on {operand!r}.")
        if operand.ndim:
            raise InputError("a formula takes numbers, not arrays: make the array an input.")
    dtype = promoted(*(getattr(operand, "dtype", operand) for operand in operands))
    return tuple(cast(o, dtype) if isinstance(o, Scalar) else constant(o, dtype) for o in operands)


def cast(x: Scalar, dtype: DType) -> Scalar:
    if x.dtype == dtype:
        return x
    if x.primitive == "constant" and (is_float(dtype) or not is_float(x.dtype)):
        with np.errstate(all="ignore"):
            return node("constant", (), dtype, x.detail.astype(dtype))
    return node("cast", (x,), dtype)


def to_float(x: Scalar) -> Scalar:
    return x if is_float(x.dtype) else cast(x, promoted(x.dtype, FLOAT32))


def unary(primitive: str, x: Scalar) -> Scalar:
    if primitive == "signbit":
        return node(primitive, (to_float(x),), BOOL)
    if primitive in FUNCTIONS or primitive == "row_mean":
        x = to_float(x)
    elif not is_float(x.dtype) and primitive in ROUNDINGS:
        return x
    elif x.dtype == BOOL:
        raise InputError(f"cannot take the {primitive} of bool: cast it to a number first.")
    return node(primitive, (x,), x.dtype)


def binary(primitive: str, a: Operand, b: Operand) -> Scalar:
    """`divide` truncates integers, and `remainder` has the sign of the dividend, as in C."""
    if primitive in COMPARISONS:
        return _compare(primitive, a, b)
    x, y = common(a, b)
    bitwise = primitive in ("and", "or", "xor", "shift_left", "shift_right")
    if x.dtype == BOOL and not bitwise:
        if primitive not in _ON_BOOLS:
            raise InputError(f"cannot {primitive} bool values: cast them to numbers first.")
        primitive = _ON_BOOLS[primitive]
    if bitwise and is_float(x.dtype):
        raise InputError(f"a bitwise {primitive} takes integers or bool, not {x.dtype}.")
    if primitive == "power" and y.primitive == "constant" and y.detail in (1, 2, 3):
        return x if y.detail == 1 else x * x if y.detail == 2 else x * x * x
    return node(primitive, (x, y), x.dtype)


def _compare(primitive: str, a: Any, b: Any) -> Scalar:
    """Integers compare exactly, as in NumPy, even where no integer type holds them both."""
    a = comparable(a, b.dtype) if type(a) is int and hasattr(b, "dtype") else a
    b = comparable(b, a.dtype) if type(b) is int and hasattr(a, "dtype") else b
    x, y = common(a, b)
    if is_float(x.dtype) and all(is_integer(getattr(each, "dtype", BOOL)) for each in (a, b)):
        # A uint64 and a signed integer. Their floats are in the right order, unless rounding has
        # made them equal. Then neither is negative, so they can be compared as uint64.
        exact = node(primitive, tuple(cast(common(each)[0], UINT64) for each in (a, b)), BOOL)
        return where(x == y, exact, node(primitive, (x, y), BOOL))
    return node(primitive, (x, y), BOOL)


def comparable(number: int, dtype: DType) -> int | np.generic:
    """`number` for a comparison with `dtype`. Beyond an integer type it acts as an infinity."""
    if dtype.kind not in "iu" or np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        return number
    return np.float32(np.inf if number > 0 else -np.inf)


def where(condition: Scalar, a: Operand, b: Operand) -> Scalar:
    x, y = common(a, b)
    condition = cast(condition, BOOL)
    if condition.primitive == "constant":
        return x if condition.detail else y
    return node("where", (condition, x, y), x.dtype)


def true_divide(a: Operand, b: Operand) -> Scalar:
    x, y = common(*(float(each) if type(each) is int else each for each in (a, b)))
    if not is_float(x.dtype):
        x = cast(x, np.dtype(np.float64))
    return binary("divide", x, y)


def floor_mod(a: Operand, b: Operand) -> Scalar:
    """The remainder with the sign of the divisor."""
    x, y = common(a, b)
    rest = binary("remainder", x, y)
    moved = where((rest < 0) ^ (y < 0), rest + y, rest)
    return where(rest == 0, where(y < 0, -abs(rest), abs(rest)), moved)


def floor_divide(a: Operand, b: Operand) -> Scalar:
    x, y = common(a, b)
    rest = binary("remainder", x, y)
    # Dividing what is left after the exact remainder avoids rounding up across an integer.
    whole = unary("round", binary("divide", x - rest, y))
    floored = where((rest != 0) & ((rest < 0) ^ (y < 0)), whole - 1, whole)
    if not is_float(x.dtype):
        return floored
    # A result of zero has the sign of the quotient.
    return where(y == 0, x / y, where(floored == 0, unary("trunc", x / y), floored))


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """By Horner's rule. The lowest power comes first."""
    total = constant(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def is_test_for_infinity(x: Scalar) -> bool:
    constants = (arg.detail for arg in x.args if arg.primitive == "constant")
    return x.primitive in COMPARISONS and any(map(np.isinf, constants))


def can_fail(part: Scalar) -> bool:
    """Whether some values are an error here: an index out of range, or an integer divisor of 0."""
    divides = part.primitive in ("divide", "remainder") and not is_float(part.dtype)
    return divides or part.primitive == "checked_index"


def ordered(roots: Iterable[Scalar]) -> list[Scalar]:
    """Every expression that `roots` are made of, each after its arguments."""
    return list(_ordered(tuple(roots)))


# Layers repeat, and equal formulas are one object, so the passes over formulas are memoized.
@functools.lru_cache(maxsize=1024)
def _ordered(roots: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
    seen: dict[Scalar, None] = {}
    stack = list(roots)[::-1]
    while stack:
        missing = [arg for arg in stack[-1].args if arg not in seen]
        if missing:
            stack += missing[::-1]
        else:
            seen[stack.pop()] = None
    return tuple(seen)


def rewrite(
    roots: Sequence[Scalar], rule: Callable[[Scalar, tuple[Scalar, ...]], Scalar | None]
) -> tuple[Scalar, ...]:
    """`roots` rebuilt from the leaves up. `rule` gets each part with its new arguments."""
    new: dict[Scalar, Scalar] = {}
    for old in ordered(roots):
        args = tuple(new[arg] for arg in old.args)
        replacement = rule(old, args)
        new[old] = (
            node(old.primitive, args, old.dtype, old.detail) if replacement is None else replacement
        )
    return tuple(new[root] for root in roots)


def substitute(roots: Sequence[Scalar], values: Mapping[Scalar, Scalar]) -> tuple[Scalar, ...]:
    return _substituted(tuple(roots), tuple(values.items()))


@functools.lru_cache(maxsize=1024)
def _substituted(
    roots: tuple[Scalar, ...], pairs: tuple[tuple[Scalar, Scalar], ...]
) -> tuple[Scalar, ...]:
    values = dict(pairs)
    return rewrite(roots, lambda old, _: values.get(old))
