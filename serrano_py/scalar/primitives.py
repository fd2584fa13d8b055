"""The primitives that Python has no operator for, by name."""

from collections.abc import Callable

from serrano_py.core.dtypes import INT64
from serrano_py.scalar.expression import Operand, Scalar, binary, cast, node, unary
from serrano_py.scalar.numpy_form import LARGEST_INDEX


def _unary(primitive: str) -> Callable[[Scalar], Scalar]:
    return lambda x: unary(primitive, x)


def _binary(primitive: str) -> Callable[[Operand, Operand], Scalar]:
    return lambda a, b: binary(primitive, a, b)


sqrt, exp, expm1, log, log1p = map(_unary, ("sqrt", "exp", "expm1", "log", "log1p"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, erf = map(_unary, ("sinh", "cosh", "tanh", "erf"))
asinh, acosh, atanh = map(_unary, ("asinh", "acosh", "atanh"))
fast_exp, fast_tanh, fast_erf = map(_unary, ("fast_exp", "fast_tanh", "fast_erf"))
floor, ceil, round_even, trunc = map(_unary, ("floor", "ceil", "round", "trunc"))
signbit = _unary("signbit")
row_sum, row_mean, row_max = map(_unary, ("row_sum", "row_mean", "row_max"))
divide, remainder, maximum, minimum = map(_binary, ("divide", "remainder", "maximum", "minimum"))


def checked_index(index: Scalar, length: Scalar) -> Scalar:
    """`index` counted from the front of an axis. One that is out of range is an `InputError`."""
    index = minimum(index, LARGEST_INDEX) if index.dtype == "uint64" else index
    return node("checked_index", (cast(index, INT64), cast(length, INT64)), INT64)
