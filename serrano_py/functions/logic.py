"""Comparisons, logic and selection."""

from typing import Any

from serrano_py.operators import logic


def equal(a: Any, b: Any) -> Any:
    """a == b."""
    return logic.EqualOperator()(a, b)


def not_equal(a: Any, b: Any) -> Any:
    """a != b."""
    return logic.NotEqualOperator()(a, b)


def less(a: Any, b: Any) -> Any:
    """a < b."""
    return logic.LessOperator()(a, b)


def less_equal(a: Any, b: Any) -> Any:
    """a <= b."""
    return logic.LessEqualOperator()(a, b)


def greater(a: Any, b: Any) -> Any:
    """a > b."""
    return logic.GreaterOperator()(a, b)


def greater_equal(a: Any, b: Any) -> Any:
    """a >= b."""
    return logic.GreaterEqualOperator()(a, b)


def equal_constant(x: Any, constant: float) -> Any:
    """x == constant."""
    return logic.EqualConstantOperator(constant)(x)


def not_equal_constant(x: Any, constant: float) -> Any:
    """x != constant."""
    return logic.NotEqualConstantOperator(constant)(x)


def less_constant(x: Any, constant: float) -> Any:
    """x < constant."""
    return logic.LessConstantOperator(constant)(x)


def less_equal_constant(x: Any, constant: float) -> Any:
    """x <= constant."""
    return logic.LessEqualConstantOperator(constant)(x)


def greater_constant(x: Any, constant: float) -> Any:
    """x > constant."""
    return logic.GreaterConstantOperator(constant)(x)


def greater_equal_constant(x: Any, constant: float) -> Any:
    """x >= constant."""
    return logic.GreaterEqualConstantOperator(constant)(x)


def logical_not(x: Any) -> Any:
    """Whether x is zero."""
    return logic.LogicalNotOperator()(x)


def logical_and(a: Any, b: Any) -> Any:
    """Whether both are nonzero."""
    return logic.LogicalAndOperator()(a, b)


def logical_or(a: Any, b: Any) -> Any:
    """Whether either is nonzero."""
    return logic.LogicalOrOperator()(a, b)


def logical_xor(a: Any, b: Any) -> Any:
    """Whether exactly one is nonzero."""
    return logic.LogicalXorOperator()(a, b)


def where(condition: Any, a: Any, b: Any) -> Any:
    """a where the condition is nonzero, and b elsewhere."""
    return logic.WhereOperator()(condition, a, b)
