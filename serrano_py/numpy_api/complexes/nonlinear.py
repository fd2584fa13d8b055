"""Functions of complex arrays that are neither linear nor ufuncs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.engine import engine
from serrano_py.core.errors import InputError
from serrano_py.numpy_api.complexes.pairs import (
    Complex,
    as_complex,
    in_precision,
    result_type,
    xp,
)
from serrano_py.numpy_api.operands import (
    axes_of,
    check_rank,
    fixed_length,
)
from serrano_py.numpy_api.reductions import mask_for, reduced_axes
from serrano_py.numpy_api.table import Call, complex_rule

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


@complex_rule(np.any, np.all, np.count_nonzero, np.nonzero, np.flatnonzero, np.argwhere)
def _of_truth(call: Call) -> Any:
    return call.on_reals(a=as_complex(call.graph, call.get("a")) != 0)


@complex_rule(np.var)
def _var(call: Call) -> Any:
    """The sum of the variances of the parts."""
    z, mean = as_complex(call.graph, call.get("a")), call.get("mean")
    means = (None, None) if mean is None else (xp.real(mean), xp.imag(mean))
    if call.get("dtype") is not None:
        raise InputError("dtype= is not supported with complex numbers: use astype.")
    return call.on_reals(a=z.real, mean=means[0]) + call.on_reals(a=z.imag, mean=means[1])


@complex_rule(np.std)
def _std(call: Call) -> Any:
    return xp.sqrt(xp.var(**call.bound.arguments))


@complex_rule(np.linalg.vector_norm, np.linalg.matrix_norm, np.linalg.norm)
def _norm(call: Call) -> Any:
    """All but those that come from singular values depend on the moduli alone."""
    z, axis = as_complex(call.graph, call.get("x")), call.get("axis")
    is_of_matrices = "axis" not in call.names or (
        call.function.__name__ == "norm" and len(axes_of(z.real, axis)) == 2
    )
    if is_of_matrices and (order := call.get("ord")) in (2, -2, "nuc"):
        raise InputError(f"ord={order!r} is not supported for complex matrices.")
    return call.on_reals(x=abs(z))


def _factors(call: Call) -> Complex:
    a, dtype = call.get(call.names[0]), call.get("dtype")
    return as_complex(call.graph, a, result_type(a) if dtype is None else dtype)


def _running_products(z: Complex, keeps_all: bool) -> Complex:
    """The product along the first axis, or each partial one: a scan, in NumPy's order."""

    def step(carried: list[Symbol], rows: list[Symbol], captured: list[Symbol]) -> list[Symbol]:
        y = Complex(*carried) * Complex(*rows)
        return [y.real, y.imag] * (2 if keeps_all else 1)

    one = xp.ones_like(z, shape=z.lengths[1:])
    return Complex(*engine().scan(step, [one.real, one.imag], [z.real, z.imag], [], False)[-2:])


@complex_rule(np.prod)
def _prod(call: Call) -> Any:
    z = _factors(call)
    if (mask := call.get("where", True)) is not True:
        z = xp.where(mask_for(z.real, mask), z, 1)
    axes = axes_of(z.real, reduced_axes(z.real, call.get("axis")))
    for axis in sorted(axes, reverse=True):
        z = _running_products(xp.moveaxis(z, axis, 0), keeps_all=False)
    if (initial := call.get("initial")) is not None:
        z = z * in_precision(call.graph, initial, z.dtype).reshape(())
    return xp.expand_dims(z, axes) if call.get("keepdims") else z


@complex_rule(np.cumprod)
def _cumprod(call: Call) -> Any:
    z = _factors(call)
    axis = reduced_axes(z.real, call.get("axis"))
    z, axis = (z.ravel(), 0) if axis is None else (z, axis)
    return xp.moveaxis(_running_products(xp.moveaxis(z, axis, 0), keeps_all=True), 0, axis)


@complex_rule(np.isclose)
def _isclose(call: Call) -> Any:
    given = call.get("a"), call.get("b")
    x, y = (in_precision(call.graph, each, result_type(*given, 1j)) for each in given)
    is_near = abs(x - y) <= call.get("atol", 1e-8) + call.get("rtol", 1e-5) * abs(y)
    close = (is_near & xp.isfinite(y)) | (x == y)
    return close | (xp.isnan(x) & xp.isnan(y)) if call.get("equal_nan") else close


complex_rule(np.allclose)(lambda call: _isclose(call).all())


@complex_rule(np.array_equal)
def _array_equal(call: Call) -> Any:
    x, y = (as_complex(call.graph, call.get(name)) for name in ("a1", "a2"))
    if call.get("equal_nan"):  # a NaN in either part equals a NaN in either part
        x, y = (xp.where(xp.isnan(z), math.nan, z) for z in (x, y))
    return call.on_reals(a1=x.real, a2=y.real) & call.on_reals(a1=x.imag, a2=y.imag)


@complex_rule(np.polyval)
def _polyval(call: Call) -> Any:
    given = call.get("p"), call.get("x")
    p, x = (in_precision(call.graph, each, result_type(*given)) for each in given)
    check_rank(p.real, 1)
    y = xp.zeros_like(x, result_type(*given))
    for power in range(fixed_length(p.real, 0)):
        y = y * x + p[power]
    return y
