"""Which of NumPy's functions give views, and how a write to a view gets back to its source.

A view is a lens: `take` gets its elements out of the source's value, and `put` gives that value
with new elements in their place. `take` is NumPy's own call, so it works on arrays and on symbols.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.numpy_api.assignment import assigned
from serrano_py.numpy_api.complexes.pairs import Complex
from serrano_py.numpy_api.operands import steps
from serrano_py.tracing.values import Value, all_in, is_symbolic, parts_of

Take = Callable[[Value], Value]


class View(NamedTuple):
    take: Take
    #: None if NumPy makes this view read-only.
    put: Callable[[Value, Value], Value] | None
    #: Whether it needs a symbol, such as a loop's counter, to say which elements it has.
    is_symbolic: bool = False
    #: Whether a contiguous source gives a contiguous view, whatever the lengths are.
    keeps_order: bool = False
    #: If it was made by indexing, the index as the user wrote it.
    written: Any = NotImplemented


# The functions and methods are known by their names, which the two mostly share.
_RESHAPING = {"squeeze", "expand_dims", "atleast_1d", "atleast_2d", "atleast_3d"}
#: These copy if the elements do not lie evenly in memory.
RESHAPING_IF_POSSIBLE = {"reshape", "ravel", "ascontiguousarray"}
_OWN_INVERSES = {"T", "mT", "matrix_transpose", "swapaxes", "flip", "fliplr", "flipud"}
_READ_ONLY = {"broadcast_to", "broadcast_arrays", "diagonal", "diag", "sliding_window_view"}
#: These give a view of each of their arguments.
OF_EACH = {"broadcast_arrays", "atleast_1d", "atleast_2d", "atleast_3d"}
_SPLITS = {"split", "array_split", "hsplit", "vsplit", "unstack"}
ALWAYS = {"transpose", "moveaxis", "rot90", *_RESHAPING, *_OWN_INVERSES, *_SPLITS}
ALWAYS |= _READ_ONLY - {"diag"}
#: Whether these give a view depends on their settings and the dtype, and not on any length.
SOMETIMES = {"array", "asarray", "asanyarray", "astype", "real", "imag", "conj", "conjugate"}
SOMETIMES |= {"diag", "diff", "einsum", "matrix_power"}
#: Like ufuncs, these give a new array in C order unless an operand is transposed.
KEEPING_ORDER = {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "eye", "copy"}
KEEPING_ORDER |= {"array", "astype", "where", "clip", "dot", "outer", "concatenate", "stack", "pad"}


def asks_for_c_order(operands: Any) -> bool:
    return not any(type(x) is str and x.upper() in ("F", "A") for x in all_in(operands))


def by_function(name: str, take: Take, others: Any) -> View:
    """The view that the function or method of this `name` gives, with these `others` operands."""
    depends, is_in_order = any(map(is_symbolic, all_in(others))), asks_for_c_order(others)
    if name in _READ_ONLY:
        return View(take, None, depends)
    if name in _RESHAPING or (name in RESHAPING_IF_POSSIBLE and is_in_order):
        return View(take, lambda old, new: new.reshape(old.lengths), depends, keeps_order=True)
    if name in _OWN_INVERSES:
        return View(take, lambda old, new: take(new), depends)
    if name in ("real", "imag"):
        return View(take, lambda old, new: _with_part(old, name, new))
    return View(take, lambda old, new: _put_by_offsets(take, old, new), depends)


def is_basic(index: Any) -> bool:
    """Whether an index gives a view: it has only ints, slices, None and the ellipsis."""
    items = index if isinstance(index, tuple) else (index,)
    return all(
        item is None
        or isinstance(item, slice | EllipsisType)
        or (isinstance(item, Integral) and not isinstance(item, bool))
        for item in items
    )


def by_index(take: Take, index: Any, written: Any) -> View:
    items = index if isinstance(index, tuple) else (index,)
    return View(
        take,
        lambda old, new: assigned(old, index, new),
        is_symbolic=any(map(is_symbolic, all_in(index))),
        keeps_order=not any(isinstance(item, slice) or item is ... for item in items[:-1])
        and not any(isinstance(item, slice) and item.step is not None for item in items),
        written=written,
    )


def _with_part(old: Complex, name: str, new: Value) -> Complex:
    return Complex(new, old.imag) if name == "real" else Complex(old.real, new)


def _put_by_offsets(take: Take, old: Value, new: Value) -> Value:
    """For any view at all: the same view of 0, 1, 2, ... shows where its elements come from."""
    offsets = take(steps(parts_of(old)[0], old.size).reshape(old.lengths))
    return assigned(old.reshape(-1), offsets, new).reshape(old.lengths)


def shares_memory(take: Take, stand_in: Any) -> bool:
    """Whether NumPy gives a view of an array like `stand_in`."""
    try:
        return bool(np.may_share_memory(take(stand_in), stand_in))
    except (ValueError, TypeError, IndexError, InputError):
        return False  # it is no view, or the real call is about to raise
