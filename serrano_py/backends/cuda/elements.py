"""The scalar language's primitives as CUDA C, and running totals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from serrano_py.backends.cuda.kernels import c_type
from serrano_py.backends.totals import neutral, total_type
from serrano_py.core.dtypes import BOOL, FLOAT16, FLOAT64, INT64, UINT64, DType, widened
from serrano_py.scalar.expression import Scalar

_ON_ANY = {
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
    "where": "{} ? {} : {}",
}
_ON_FLOATS = {
    "negative": "-{}",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "signbit": "copysign(1.0, double({})) < 0",
    "fast_tanh": "fast_tanh({})",
}
_ON_INTEGERS = {
    "negative": "negated({})",
    "abs": "{0} > 0 ? {0} : {sign}({0})",
    "add": "u64({}) + u64({})",
    "subtract": "u64({}) - u64({})",
    "multiply": "u64({}) * u64({})",
    "divide": "quotient(report, {}, {})",
    "remainder": "residue(report, {}, {})",
    "power": "integer_power({}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shift_left": "shifted_left({}, {})",
    "shift_right": "shifted_right({}, {})",
    "checked_index": "checked_index(report, {}, {})",
}
#: The C library's names, where they are not ours. The hardware's bare exponential is 100 ULP off
#: at the ends of the range, so fast math keeps the one that reduces its argument first.
_FUNCTIONS = {
    "abs": "fabs",
    "remainder": "fmod",
    "power": "pow",
    "round": "rint",
    "fast_exp": "exp",
    "fast_erf": "erf",
}


def expression(part: Scalar, names: Sequence[str]) -> str:
    """One primitive of the variables with these names, as a value of its own type."""
    name, kind = part.primitive, c_type(part.dtype)
    if name == "constant":  # floats are arguments, so that kernels which differ in them are one
        return f"{kind}({int(part.detail) % 2**64}ULL)"
    args = [f"f32({x})" if arg.dtype == FLOAT16 else x for x, arg in zip(names, part.args)]  # noqa: B905
    given = part.args[-1].dtype
    if name == "cast":
        rounds = given.kind == "f" and part.dtype.kind in "iu"
        return f"saturated<{kind}>({args[0]})" if rounds else f"{kind}({args[0]})"
    if name == "fast_tanh" and given == FLOAT64:
        name = "tanh"
    form = _ON_ANY.get(name) or (_ON_FLOATS if given.kind == "f" else _ON_INTEGERS).get(name)
    if form is None:
        function = _FUNCTIONS.get(name, name) + ("" if given == FLOAT64 else "f")
        return f"{kind}({function}({', '.join(args)}))"
    return f"{kind}({form.format(*args, sign='negated' if given.kind == 'i' else '')})"


class CudaAccumulator(NamedTuple):
    """How to keep a "sum", "mean", "prod", "max" or "min" of elements of some type."""

    #: The struct in the prelude that combines two values, and the type that they have.
    combiner: str
    type: str
    start: np.generic

    @staticmethod
    def of(kind: str, dtype: DType) -> CudaAccumulator:
        if dtype.kind == "f":
            wide = widened(total_type(kind, dtype))
        else:
            wide = INT64 if kind in ("max", "min") and dtype.kind == "i" else UINT64
        combiner = "Sum" if kind == "mean" else kind.title()
        if dtype == BOOL and kind == "sum":
            combiner = "Max"
        return CudaAccumulator(combiner, c_type(wide), wide.type(neutral(kind, dtype)))

    def take(self, total: str, value: str) -> str:
        return f"{total} = {self.combiner}::of({total}, {self.type}({value}));"
