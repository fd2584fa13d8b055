"""A product is linear in each factor, so it expands into real ones: four for two complex factors.

Gauss's three products would be fewer, but their sums cancel, and a small part loses its digits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.numpy_api.complexes.pairs import (
    Complex,
    as_complex,
    in_precision,
    is_complex,
    result_type,
    xp,
)
from serrano_py.numpy_api.linalg import square_matrices
from serrano_py.numpy_api.operands import Operand, along, length
from serrano_py.numpy_api.table import Call, Rule, complex_rule
from serrano_py.operators.linalg.base import identity_like


def expanded(product: Callable[..., Any], factors: Sequence[Any]) -> Any:
    """The real `product` of factors that may be complex. A real factor is not expanded."""
    at = next((i for i, x in enumerate(factors) if isinstance(x, Complex)), None)
    if at is None:
        return product(*factors)
    z = factors[at]
    u, v = (expanded(product, [*factors[:at], x, *factors[at + 1 :]]) for x in (z.real, z.imag))
    return Complex(u.real - v.imag, u.imag + v.real) if isinstance(u, Complex) else Complex(u, v)


def _in_one_precision(call: Call, arrays: Sequence[Operand], dtype: Any = None) -> list[Any]:
    """Where NumPy takes an array, a Python number has its default type."""
    if dtype is None:
        dtype = np.result_type(*map(result_type, arrays))
    return [in_precision(call.graph, x, dtype) for x in arrays]


def _bilinear(conjugated: int | None = None) -> Rule:
    """The rule for a product of the first two arguments, of which one may be conjugated."""

    def rule(call: Call) -> Any:
        first, second = call.names[:2]
        factors = _in_one_precision(call, [call.get(first), call.get(second)])
        if conjugated is not None:
            factors[conjugated] = factors[conjugated].conj()
        return expanded(lambda a, b: call.on_reals(**{first: a, second: b}), factors)

    return rule


complex_rule(
    np.dot, np.inner, np.outer, np.tensordot, np.kron, np.cross, np.convolve, np.linalg.outer,
    np.linalg.matmul, np.linalg.cross,
)(_bilinear())  # fmt: skip
complex_rule(np.vdot, np.vecdot)(_bilinear(conjugated=0))
complex_rule(np.correlate)(_bilinear(conjugated=1))


@complex_rule(np.trapezoid)
def _trapezoid(call: Call) -> Any:
    """With complex points, this is an integral along a contour."""
    name = "dx" if call.get("x") is None else "x"
    given = call.get("y"), call.get(name, 1.0)
    factors = [in_precision(call.graph, each, result_type(*given)) for each in given]
    return expanded(lambda y, x: call.on_reals(y=y, **{name: x}), factors)


@complex_rule(np.einsum)
def _einsum(call: Call) -> Complex:
    operands, dtype = [*call.get("operands")], call.get("dtype")
    arrays = slice(1, None) if isinstance(operands[0], str) else slice(0, -1, 2)

    def product(*factors: Any) -> Any:
        operands[arrays] = factors
        return call.on_reals(operands=tuple(operands), dtype=None)

    return as_complex(
        call.graph, expanded(product, _in_one_precision(call, operands[arrays], dtype))
    )


@complex_rule(np.linalg.multi_dot)
def _multi_dot(call: Call) -> Any:
    arrays = _in_one_precision(call, call.get("arrays"))
    call.on_reals(arrays=[x.real for x in arrays])  # for its checks
    return functools.reduce(xp.dot, arrays)


@complex_rule(np.linalg.solve)
def _solve(call: Call) -> Any:
    """(A + iB)(x + iy) = c + id is the real system [[A, -B], [B, A]] [x; y] = [c; d]."""
    a, b = _in_one_precision(call, [call.get("a"), call.get("b")])
    if not is_complex(a):
        return b.map(lambda part: xp.linalg.solve(a, part))
    side, axis = length(square_matrices(a.real), -1), -min(b.ndim, 2)
    rows = [xp.concatenate(row, -1) for row in ([a.real, -a.imag], [a.imag, a.real])]
    y = xp.linalg.solve(xp.concatenate(rows, -2), xp.concatenate([b.real, b.imag], axis))
    return Complex(along(y, axis, slice(side)), along(y, axis, slice(side, None)))


@complex_rule(np.linalg.inv)
def _inv(call: Call) -> Any:
    a = call.get("a")
    return xp.linalg.solve(a, identity_like(square_matrices(a.real)))


@complex_rule(np.linalg.matrix_power)
def _matrix_power(call: Call) -> Any:
    a, n = call.get("a"), call.get("n")
    if not isinstance(a, Complex) or not isinstance(n, int | np.integer):
        raise InputError(f"the exponent is an int, not {n!r}.")
    identity = call.on_reals(a=a.real, n=0)
    if n < 0:
        return call.again(a=xp.linalg.inv(a), n=-n)
    if n < 2:
        return a if n else as_complex(call.graph, identity)
    even = call.again(a=a @ a, n=n // 2)
    return even @ a if n % 2 else even
