"""Functions that are linear, or only move elements, are called once for each part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.numpy_api.complexes.pairs import (
    Complex,
    as_complex,
    is_complex,
    part_type,
    result_type,
    xp,
)
from serrano_py.numpy_api.table import Call, Rule, complex_rule

_LINEAR_PADDING = ("constant", "edge", "reflect", "symmetric", "wrap", "mean", "empty")


def on_parts(*names: str, joins: bool = False, cast: Sequence[str] = ()) -> Rule:
    """The rule for a function that is linear in the arguments of these `names`, taken together.

    They are promoted to one type, and those in `cast` are given that type. If the function
    `joins` arrays, each argument is a sequence of them.
    """

    def rule(call: Call) -> Any:
        given = {
            name: [*value] if joins else [value]
            for name in (*names, *cast)
            if (value := call.get(name)) is not None
        }
        dtype = call.get("dtype")
        if dtype is None:
            dtype = result_type(*(x for name in names for x in given.get(name, ())))
        typed = {"dtype": part_type(dtype)} if call.get("dtype") is not None else {}
        pairs = {name: [as_complex(call.graph, x, dtype) for x in given[name]] for name in given}

        def of(part: str) -> Any:
            parts = {name: [getattr(z, part) for z in pairs[name]] for name in pairs}
            return call.on_reals(**typed, **{k: v if joins else v[0] for k, v in parts.items()})

        return _paired(of("real"), of("imag"))

    return rule


def _paired(real: Any, imag: Any) -> Any:
    if isinstance(real, list | tuple):
        return type(real)(map(Complex, real, imag))
    return Complex(real, imag)


@complex_rule(
    np.copy, np.reshape, np.ravel, np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis,
    np.squeeze, np.expand_dims, np.broadcast_to, np.flip, np.flipud, np.fliplr, np.rot90, np.roll,
    np.fft.fftshift, np.fft.ifftshift, np.take, np.take_along_axis, np.diagonal, np.linalg.diagonal,
    np.delete, np.unstack, np.array_split, np.split, np.vsplit, np.hsplit, np.tile, np.repeat,
    np.tril, np.triu, np.diag, np.lib.stride_tricks.sliding_window_view, np.mean, np.cumsum,
    np.cumulative_sum, np.add.accumulate, np.trace, np.linalg.trace, np.round, np.gradient,
    np.resize, np.diagflat,
)  # fmt: skip
def _first_argument(call: Call) -> Any:
    return on_parts(call.names[0])(call)


@complex_rule(np.sum, np.add.reduce)
def _sum(call: Call) -> Any:
    return on_parts(call.names[0], cast=["initial"])(call)


@complex_rule(np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack)
def _join(call: Call) -> Any:
    return on_parts(call.names[0], joins=True)(call)


complex_rule(np.append)(on_parts("arr", "values"))
complex_rule(np.insert)(on_parts("arr", cast=["values"]))
complex_rule(np.compress)(on_parts("a"))
complex_rule(np.extract)(on_parts("arr"))
complex_rule(np.choose)(on_parts("choices", joins=True))
complex_rule(np.diff)(on_parts("a", "prepend", "append"))
complex_rule(np.interp)(on_parts("fp", cast=["left", "right"]))
complex_rule(np.nan_to_num)(on_parts("x"))


@complex_rule(np.where)
def _where(call: Call) -> Any:
    if is_complex(condition := call.get("condition")):
        return call.again(condition=as_complex(call.graph, condition) != 0)
    return on_parts("x", "y")(call)


@complex_rule(np.select)
def _select(call: Call) -> Any:
    given = [call.get("default", 0), *call.get("choicelist")]
    default, *choices = (as_complex(call.graph, x, result_type(*given)) for x in given)
    return Complex(
        call.on_reals(default=default.real, choicelist=[z.real for z in choices]),
        call.on_reals(default=default.imag, choicelist=[z.imag for z in choices]),
    )


@complex_rule(np.average)
def _average(call: Call) -> Any:
    y = on_parts("a")(call)
    return (y[0], as_complex(call.graph, y[1].real)) if call.get("returned") else y


@complex_rule(np.pad)
def _pad(call: Call) -> Any:
    if (mode := call.get("mode", "constant")) not in _LINEAR_PADDING:
        raise InputError(f"mode={mode!r} does not take complex arrays: pad .real and .imag.")
    return on_parts("array", cast=["constant_values"])(call)


@complex_rule(np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_arrays, np.meshgrid)
def _each_argument(call: Call) -> Any:
    """There is a result for each argument, and that of a real one stays real."""
    name = call.names[0]
    arrays = [as_complex(call.graph, x) if is_complex(x) else x for x in call.get(name)]
    reals, imags = (
        call.on_reals(**{name: [part(x) if is_complex(x) else x for x in arrays]})
        for part in (xp.real, xp.imag)
    )
    if not isinstance(reals, tuple):
        return Complex(reals, imags)
    results = zip(arrays, reals, imags, strict=True)
    return tuple(Complex(real, imag) if is_complex(x) else real for x, real, imag in results)
