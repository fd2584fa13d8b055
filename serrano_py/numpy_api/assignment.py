"""What `x[index] = value` would leave in `x`, as a new symbol: `subscript`, backwards."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from serrano_py.core.dtypes import BOOL
from serrano_py.core.inference import blaming
from serrano_py.core.settings import Traced
from serrano_py.numpy_api.arguments import converted
from serrano_py.numpy_api.complexes.pairs import Complex, as_complex, is_complex
from serrano_py.numpy_api.operands import Operand, length, require, where
from serrano_py.numpy_api.subscripts import (
    MaskOperator,
    Selection,
    as_table,
    forward_window,
    reversed_where_backward,
    select,
    sliced,
    table_order,
)
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.updates import PutOperator, UpdateSliceOperator
from serrano_py.operators.views import SqueezeOperator, UnsqueezeOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def assigned(x: Symbol | Complex, index: Any, value: Operand) -> Any:
    with blaming("Assignment"):
        if isinstance(x, Complex) or is_complex(value):
            z = as_complex(x.graph, value, x.dtype)
            return Complex(assigned(x.real, index, z.real), assigned(x.imag, index, z.imag))
        new = converted(x.graph, value, x.dtype)
        if isinstance(index, Traced) and index.dtype == BOOL and not new.ndim:
            # One number for all needs no list of the elements, whose length would depend on data.
            mask = MaskOperator(0)(x.graph.lift(index), x)
            return where(mask[..., *[None] * (x.ndim - mask.ndim)], new, x)
        selection = select(x, index)
        result = _replaced(selection, new)
        return result if selection.x is x else result.reshape(x.lengths)


def _replaced(selection: Selection, value: Symbol) -> Symbol:
    x, cuts, picks, _ = selection
    if selection.is_one_gather:
        block = _put(sliced(x, cuts), selection, value)
        return _with_window(x, cuts, block) if cuts else block
    for axis, pick in picks.items():
        if isinstance(pick, Traced):  # take out that one slice, assign to it, and put it back
            block = GatherOperator(axis)(x, pick)
            rest = Selection(block, _without_axis(cuts, axis), _without_axis(picks, axis), False)
            return PutOperator(axis)(x, pick, _replaced(rest, value))
    return _replaced_at_ints(x, cuts, picks, value)


def _without_axis(by_axis: dict[int, Any], dropped: int) -> dict[int, Any]:
    return {axis - (axis > dropped): item for axis, item in by_axis.items() if axis != dropped}


def _put(x: Symbol, selection: Selection, value: Symbol) -> Symbol:
    table, axis, indices = as_table(x, selection)
    value = _with_at_most(value, table.ndim - 1 + indices.ndim)
    result = PutOperator(axis)(table, indices, value)
    if table is x:
        return result
    order = table_order(selection)
    return result.reshape([length(x, each) for each in order]).transpose(np.argsort(order))


def _replaced_at_ints(
    x: Symbol, cuts: dict[int, slice], picks: dict[int, int], value: Symbol
) -> Symbol:
    """An int is a slice of one element, whose axis the value lacks."""
    kept = [axis for axis in range(x.ndim) if axis not in picks]
    value = _with_at_most(value, len(kept))
    first = kept[-value.ndim] if value.ndim else x.ndim
    if missing := [axis - first for axis in picks if axis > first]:
        value = UnsqueezeOperator(missing)(value)
    for axis, pick in picks.items():
        size, problem = length(x, axis), f"the index {pick} is out of range for axis {axis}."
        x = require(x, size > (pick if pick >= 0 else -pick - 1), problem)
    singles = {axis: slice(pick, pick + 1 or None, 1) for axis, pick in picks.items()}
    return _with_window(x, cuts | singles, value)


def _with_window(x: Symbol, cuts: dict[int, slice], value: Symbol) -> Symbol:
    window = forward_window(cuts)
    if not window and value.spec.dims == x.spec.dims:
        return reversed_where_backward(value, cuts)
    result = UpdateSliceOperator(*window or ((), ()))(reversed_where_backward(x, cuts), value)
    return reversed_where_backward(result, cuts)


def _with_at_most(value: Symbol, rank: int) -> Symbol:
    """NumPy lets a value have spare leading axes of length 1."""
    return SqueezeOperator(range(value.ndim - rank))(value) if value.ndim > rank else value
