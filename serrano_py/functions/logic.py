"""Comparisons, logic and selection."""

from serrano_py.core.annotations import T, TensorLike
from serrano_py.operators import logic


def equal(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a == b."""
    return logic.EqualOperator()(a, b)


def not_equal(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a != b."""
    return logic.NotEqualOperator()(a, b)


def less(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a < b."""
    return logic.LessOperator()(a, b)


def less_equal(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a <= b."""
    return logic.LessEqualOperator()(a, b)


def greater(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a > b."""
    return logic.GreaterOperator()(a, b)


def greater_equal(a: TensorLike[T], b: TensorLike[T]) -> T:
    """a >= b."""
    return logic.GreaterEqualOperator()(a, b)


def equal_constant(x: TensorLike[T], constant: float) -> T:
    """x == constant."""
    return logic.EqualConstantOperator(constant)(x)


def not_equal_constant(x: TensorLike[T], constant: float) -> T:
    """x != constant."""
    return logic.NotEqualConstantOperator(constant)(x)


def less_constant(x: TensorLike[T], constant: float) -> T:
    """x < constant."""
    return logic.LessConstantOperator(constant)(x)


def less_equal_constant(x: TensorLike[T], constant: float) -> T:
    """x <= constant."""
    return logic.LessEqualConstantOperator(constant)(x)


def greater_constant(x: TensorLike[T], constant: float) -> T:
    """x > constant."""
    return logic.GreaterConstantOperator(constant)(x)


def greater_equal_constant(x: TensorLike[T], constant: float) -> T:
    """x >= constant."""
    return logic.GreaterEqualConstantOperator(constant)(x)


def logical_not(x: TensorLike[T]) -> T:
    """Whether x is zero."""
    return logic.LogicalNotOperator()(x)


def logical_and(a: TensorLike[T], b: TensorLike[T]) -> T:
    """Whether both are nonzero."""
    return logic.LogicalAndOperator()(a, b)


def logical_or(a: TensorLike[T], b: TensorLike[T]) -> T:
    """Whether either is nonzero."""
    return logic.LogicalOrOperator()(a, b)


def logical_xor(a: TensorLike[T], b: TensorLike[T]) -> T:
    """Whether exactly one is nonzero."""
    return logic.LogicalXorOperator()(a, b)


def where(condition: TensorLike[T], a: TensorLike[T], b: TensorLike[T]) -> T:
    """a where the condition is nonzero, and b elsewhere."""
    return logic.WhereOperator()(condition, a, b)
