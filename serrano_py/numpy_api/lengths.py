"""Lengths that are known only in a run, and yet act as Python numbers do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from types import NoneType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from serrano_py.core.assumptions import is_equal
from serrano_py.core.dtypes import INT64, DType
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.settings import Traced
from serrano_py.core.sizes import Size, is_nonnegative
from serrano_py.operators.indexing import CheckedClassOperator
from serrano_py.operators.logic import WhereOperator

if TYPE_CHECKING:
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol


class _NotAnIndexError(InputError, TypeError):
    """NumPy tries `operator.index` on some lengths, and goes on only after a `TypeError`."""


def _on_length(name: str) -> Callable[..., Any]:
    """The method `name` of the length."""

    def method(self: OpenAxis, *others: Any) -> Any:
        if any(type(other) is str or isinstance(other, list | tuple) for other in others):
            return NotImplemented
        return getattr(self.length, name)(*others)

    return method


class OpenAxis(Traced["Symbol"]):
    """An axis in `symbol.shape` whose length only a run knows.

    It equals its `axis_name`, which is None if it has none. In all else it acts as its length:
    arithmetic and comparisons with numbers give symbols, and whatever needs a Python int raises.
    """

    dtype, is_number = INT64, True

    def __init__(self, source: Symbol, axis: int, name: str | None) -> None:
        self.source, self.axis, self.axis_name = source, axis, name

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(axis, str)` tells a named axis, as it does in a `TensorSpec`.

        A real subclass of `str` would not do: `np.array([n, 3])` would silently make text of it.
        """
        return OpenAxis if self.axis_name is None else str

    @property
    def length(self) -> Symbol:
        return self.source.graph.lift(self)

    def record(self, op: Operator, inputs: Sequence[Any]) -> Sequence[Symbol]:
        others = (x for x in inputs if isinstance(x, Traced) and not isinstance(x, OpenAxis))
        return next(others, self.source).record(op, inputs)

    def __eq__(self, other: object) -> Any:
        """A bool where the forms of the two settle it, and else a symbol."""
        if isinstance(other, OpenAxis) and other.source.graph is not self.source.graph:
            other = other.axis_name
        if isinstance(other, OpenAxis | int):
            theirs = other if isinstance(other, int) else other.source.spec.dims[other.axis]
            if (verdict := is_equal(self.source.spec.dims[self.axis], theirs)) is not None:
                return verdict
        if isinstance(other, Traced | Real | np.ndarray):
            return self.length == other
        return (
            self.axis_name == other if other is None or isinstance(other, str) else NotImplemented
        )

    def __ne__(self, other: object) -> Any:
        same = self == other
        return not same if isinstance(same, bool) else self.length != other

    def __hash__(self) -> int:
        """A set or a dict compares hashes first, so `n in {4, 5}` would be False in every run."""
        raise _NotAnIndexError(
            f"The length of the axis {self._described} is known only in a run, so it cannot be"
            " looked up in a set or a dict: use np.isin(n, [...]), or str(n) for its name."
        )

    @property
    def _described(self) -> str:
        return f"{self.axis} of {self.source.name!r}" if self.axis_name is None else repr(self)

    __add__, __radd__ = _on_length("__add__"), _on_length("__radd__")
    __sub__, __rsub__ = _on_length("__sub__"), _on_length("__rsub__")
    __mul__, __rmul__ = _on_length("__mul__"), _on_length("__rmul__")
    __truediv__, __rtruediv__ = _on_length("__truediv__"), _on_length("__rtruediv__")
    __floordiv__, __rfloordiv__ = _on_length("__floordiv__"), _on_length("__rfloordiv__")
    __mod__, __rmod__ = _on_length("__mod__"), _on_length("__rmod__")
    __divmod__, __rdivmod__ = _on_length("__divmod__"), _on_length("__rdivmod__")
    __pow__, __rpow__ = _on_length("__pow__"), _on_length("__rpow__")
    __lshift__, __rlshift__ = _on_length("__lshift__"), _on_length("__rlshift__")
    __rshift__, __rrshift__ = _on_length("__rshift__"), _on_length("__rrshift__")
    __and__ = __rand__ = _on_length("__and__")
    __or__ = __ror__ = _on_length("__or__")
    __xor__ = __rxor__ = _on_length("__xor__")
    __lt__, __le__ = _on_length("__lt__"), _on_length("__le__")
    __gt__, __ge__ = _on_length("__gt__"), _on_length("__ge__")
    __neg__, __pos__, __abs__ = _on_length("__neg__"), _on_length("__pos__"), _on_length("__abs__")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.source.__array_ufunc__(ufunc, method, *inputs, **options)

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        lifted = [x.length if isinstance(x, OpenAxis) else x for x in arguments]
        return self.source.__array_function__(function, types, lifted, options)

    def __index__(self) -> NoReturn:
        raise _NotAnIndexError(
            f"The length of the axis {self._described} is known only in a run, so Python cannot"
            " count or branch on it: use arithmetic, F.range, F.cond or F.where. For a new array,"
            " write np.stack([n, 3]) or np.zeros_like(x, shape=...), or pass like=x to np.ones,"
            " np.eye or np.arange."
        )

    __bool__ = __index__

    # There is no `__array__` to raise, since `np.array_equal` would take that error for False.
    # NumPy therefore holds an axis as an object, which goes on acting as its length.

    def __repr__(self) -> str:
        return repr(self.axis_name)

    def __str__(self) -> str:
        return str(self.axis_name)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is the name alone: a length means nothing without its graph."""
        return (NoneType, ()) if self.axis_name is None else (str, (self.axis_name,))


class OpenShape(tuple[int | OpenAxis, ...]):
    """A shape with an open axis, which NumPy's functions take as the tensor of its lengths."""

    __slots__ = ()

    @property
    def _open_axis(self) -> OpenAxis:
        return next(each for each in self if isinstance(each, OpenAxis))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise InputError(
            f"The shape {self} is known only in a run, and is no array yet: use F.shape(x)."
        )

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        return self._open_axis.__array_function__(function, types, arguments, options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        graph = self._open_axis.source.graph
        given = [np.stack([*map(graph.lift, x)]) if x is self else x for x in inputs]
        return getattr(ufunc, method)(*given, **options)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _as_shape(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> Any:
        return _as_shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _as_shape((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: Any) -> Any:
        return _as_shape((*self,) * int(count)) if isinstance(count, Integral) else NotImplemented

    __rmul__ = __mul__

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def _as_shape(axes: tuple[Any, ...]) -> tuple[int | OpenAxis, ...]:
    return OpenShape(axes) if any(isinstance(each, OpenAxis) for each in axes) else axes


def shape_of(x: Symbol) -> tuple[int | OpenAxis, ...]:
    axes = (
        each if isinstance(each, int) else OpenAxis(x, axis, each)
        for axis, each in enumerate(x.spec.shape)
    )
    return _as_shape(tuple(axes))


def is_number(value: Any) -> bool:
    """Whether `value` is a Python number, or stands for one."""
    if isinstance(value, Traced):
        return value.is_number
    return type(value) in (bool, int, float, Size)


def may_be_negative(number: Any) -> bool:
    """Whether the form of a number, or of what stands for one, leaves that open."""
    if isinstance(number, Traced):
        known = getattr(number, "known", np.array(0))  # an axis is never negative
        return known is None or not is_nonnegative(known.item())
    return not isinstance(number, Size) and number < 0


def typed_operands(graph: Graph, op: Operator, inputs: Sequence[Any]) -> list[Symbol]:
    """`inputs` as symbols. A length takes the dtype that `op` would give a Python number."""
    if any(x is None for x in inputs):
        raise InputError("None is no operand.")
    lengths = {
        index: graph.lift(x)
        for index, x in enumerate(inputs)
        if isinstance(x, Traced | Size) and is_number(x)
    }
    stand_ins = [
        lengths[i].dtype.type().item() if i in lengths else x for i, x in enumerate(inputs)
    ]
    return [
        _as_type(lengths[index], np.asarray(x).dtype) if index in lengths else graph.lift(x)
        for index, x in enumerate(op._type_numbers(stand_ins))
    ]


def _as_type(length: Symbol, dtype: DType) -> Symbol:
    if length.dtype == dtype:
        return length
    if length.dtype == INT64 and dtype.kind in "iu" and dtype.itemsize < 4:
        # An int that does not fit is an error, and so a length must not wrap around either.
        check = CheckedClassOperator(np.iinfo(dtype).max + 1, f"length for {dtype}")
        sign = WhereOperator()(length < 0, -1, 1) if dtype.kind == "i" else 1
        length = check(length * sign) * sign
    return length.astype(dtype)
