"""New complex arrays, and questions about the types and shapes of any."""

from __future__ import annotations

from typing import Any

import numpy as np

from serrano_py.core.settings import Traced
from serrano_py.numpy_api.complexes.linear import on_parts
from serrano_py.numpy_api.complexes.pairs import (
    Complex,
    as_complex,
    is_complex,
    is_weak,
    part_type,
    result_type,
    xp,
)
from serrano_py.numpy_api.operands import is_complex_dtype
from serrano_py.numpy_api.table import Call, complex_rule


@complex_rule(np.zeros, np.ones, np.eye, np.identity, np.tri, np.arange)
def _of_real_values(call: Call) -> Complex:
    dtype = call.get("dtype")
    part = part_type(dtype) if is_complex_dtype(dtype) else dtype
    return as_complex(call.graph, call.on_reals(dtype=part))


@complex_rule(np.zeros_like, np.ones_like, np.full_like)
def _like(call: Call) -> Any:
    a, dtype = call.get("a"), call.get("dtype")
    dtype = result_type(a) if dtype is None else dtype
    a = as_complex(call.graph, a).real if is_complex(a) else a
    fill = call.get("fill_value")
    if not is_complex_dtype(dtype) and not is_complex(fill):
        return call.on_reals(a=a, dtype=dtype)
    part = part_type(dtype)
    if fill is None:
        return as_complex(call.graph, call.on_reals(a=a, dtype=part))
    fill = as_complex(call.graph, fill, dtype)
    return fill.map(lambda x: call.on_reals(a=a, fill_value=x, dtype=part))


@complex_rule(np.asarray, np.astype)
def _converted(call: Call) -> Any:
    value, dtype = call.get(call.names[0]), call.get("dtype")
    if is_complex_dtype(dtype):
        return as_complex(call.graph, value, dtype)
    z = as_complex(call.graph, value)
    return z if dtype is None else z.astype(dtype)


@complex_rule(np.array, np.ascontiguousarray)
def _converted_and_shaped(call: Call) -> Any:
    y, name = _converted(call), call.names[0]

    def shaped(x: Any) -> Any:
        return call.on_reals(**{name: x, "dtype": None})

    return y.map(shaped) if isinstance(y, Complex) else shaped(y)


complex_rule(np.full)(on_parts("fill_value"))
complex_rule(np.linspace)(on_parts("start", "stop"))


@complex_rule(np.shape, np.ndim, np.size)
def _of_shape(call: Call) -> Any:
    return call.on_reals(a=as_complex(call.graph, call.get("a")).real)


@complex_rule(np.result_type)
def _result_type(call: Call) -> Any:
    given = call.get("arrays_and_dtypes")
    return result_type(
        *(
            x if isinstance(x, Traced) or is_weak(x) else np.empty(0, xp.result_type(x))
            for x in given
        )
    )


complex_rule(np.can_cast)(
    lambda call: np.can_cast(call.get("from_").dtype, call.get("to"), call.get("casting", "safe"))
)
complex_rule(np.iscomplexobj)(lambda call: True)
complex_rule(np.isrealobj)(lambda call: False)
complex_rule(np.real)(lambda call: call.get("val").real)
complex_rule(np.imag)(lambda call: call.get("val").imag)
