"""The stand-ins that a traced function holds in place of arrays and numbers.

A handle passes for what it stands for, even to `isinstance`. Whatever is done to one comes to
`calls.call`, which does the same to its value.
"""

from __future__ import annotations

import importlib
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from serrano_py.core.dtypes import SUPPORTED, DType, read_only
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Operator
from serrano_py.core.settings import Traced
from serrano_py.tracing import arithmetic, calls, views, writing
from serrano_py.tracing.storage import Storage, through
from serrano_py.tracing.tracer import Scope, Tracer, current, is_users
from serrano_py.tracing.values import (
    Symbolic,
    Value,
    all_in,
    as_number,
    each_in,
    is_symbolic,
    snapshot,
)
from serrano_py.tracing.views import View

_NO_BOOL = (
    "Python cannot branch on an array's value, which is known only in a run: use np.where, F.cond"
    " or F.while_loop. For `and`, `or` and `not`, write &, | and ~."
)
_NO_NUMBER = (
    "An array's value is known only in a run, so it cannot become a Python number. For float(x)"
    " write x.item() or x.astype(float), for math.sqrt(x) np.sqrt(x), for range(x) F.fori_loop,"
    " and for table[x] np.asarray(table)[x], with np from serrano_py.numpy."
)
_NO_ARRAY = (
    "A traced array has no values yet, so plain NumPy cannot make an array of it, index by it or"
    " store it. Use serrano_py.numpy to make arrays, and np.asarray(table)[x] for table[x]."
    " An sr.Operator of your own can call any other library."
)
#: What every handle has, though not every number.
_OF_ARRAYS = {"__iter__", "__getitem__", "dtype", "item", "tolist"}


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: arithmetic.operate(function, self, *others)


def _binary(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _unary(function), lambda self, other: arithmetic.operate(function, other, self)


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: writing.store(self, arithmetic.operate(function, self, other))


def _as_python(convert: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Handle) -> Any:
        if self.is_number and self.read().dtype == bool and self.tracer.is_derived(self.read()):
            return convert(bool(self))  # a guard, where a fixed value would cost more traces
        if not self.is_number:
            # Code may try a conversion to learn what it has, so NumPy's TypeError comes first.
            convert(np.zeros(2 if self.ndim and self.size != 1 else (), self.dtype))
        value = self.concrete(_NO_NUMBER)
        return convert(value.item() if self.is_number else value)

    return method


class Handle(Traced[Any]):
    tracer: Tracer

    def read(self) -> Value:
        """What it stands for now."""
        raise NotImplementedError

    def concrete(self, refusal: str) -> Any:
        """Its value as NumPy has it. If only a run knows that, `refusal` is the error."""
        value = self.tracer.concrete(self.read())
        if value is None:
            self.tracer.refuse(refusal)
        return value

    def record(self, op: Operator, inputs: Sequence[Any]) -> Sequence[Any]:
        return calls.record(op, inputs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return calls.call(
            ufunc if method == "__call__" else getattr(ufunc, method), inputs, options
        )

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        return calls.call(function, arguments, options)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return importlib.import_module("serrano_py.numpy")  # which stands above this layer

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.concrete(_NO_ARRAY), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        """Any other method or attribute of an array is that of its value."""
        if name.startswith("_") or not hasattr(kind := self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        member = calls.member(name, is_called := callable(getattr(kind, name)))
        if not is_called:
            return calls.call(member, [self], {})
        return lambda *others, **options: calls.call(member, [self, *others], options)

    def __getitem__(self, index: Any) -> Any:
        return calls.call(operator.getitem, [self, index], {})

    def item(self, *index: Any) -> Any:
        """A Python number, or what stands for one."""
        whole = self.ravel() if len(index) == 1 else self
        value = read(whole[index] if index else whole.reshape(()))
        if not is_symbolic(value):
            return value.item()
        number = TracedScalar(self.tracer, as_number(value))
        if value.dtype.kind in "iu" and not self.tracer.is_derived(value):
            number.bound = min(2 ** (8 * value.dtype.itemsize), 2**63 - 1)
        return number

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()  # type: ignore[attr-defined]

    def __copy__(self, memo: Any = None) -> Any:
        return self if self.is_number else self.copy()

    __deepcopy__ = __copy__

    def __bool__(self) -> bool:
        if (holds := self.tracer.decide(self.read())) is None:
            self.tracer.shadow_if_calling("max", "min")
            self.tracer.refuse(_NO_BOOL)
        return holds

    __index__, __int__ = _as_python(operator.index), _as_python(int)
    __float__, __complex__ = _as_python(float), _as_python(complex)

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __divmod__, __rdivmod__ = _binary(divmod)
    __pow__, __rpow__ = _binary(operator.pow)
    __matmul__, __rmatmul__ = _binary(operator.matmul)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lt__, __le__, __eq__ = _unary(operator.lt), _unary(operator.le), _unary(operator.eq)
    __gt__, __ge__, __ne__ = _unary(operator.gt), _unary(operator.ge), _unary(operator.ne)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)

    def __format__(self, spec: str) -> str:
        value = self.tracer.concrete(self.read()) if current() is self.tracer else None
        return repr(self) if value is None else format(value, spec)

    def __str__(self) -> str:
        return format(self)


class TracedScalar(Handle):
    """A NumPy scalar or a Python number. It never changes. A known one needs no handle."""

    def __init__(self, tracer: Tracer, value: Symbolic) -> None:
        self.tracer, self._value = tracer, value
        self.dtype, self.is_number = value.dtype, value.is_number
        #: If it is a Python int, a bound on its magnitude (`arithmetic.py`).
        self.bound = tracer.opening.largest or 2**31

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.dtype.type().item()) if self.is_number else self.dtype.type

    # Python would iterate by `__getitem__` otherwise.
    __iter__ = None

    def __getattribute__(self, name: str) -> Any:
        """Code that tells numbers from arrays with `hasattr` gets the real number's answer."""
        if name in _OF_ARRAYS and is_users(sys._getframe(1)) and not hasattr(self.__class__, name):
            raise AttributeError(name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if not self.is_number or name.startswith("_") or not hasattr(self.__class__, name):
            return super().__getattr__(name)
        if name in ("real", "imag", "conjugate") and self.read().dtype.kind != "b":
            part = getattr(np, name)(self).item()
            return (lambda: part) if name == "conjugate" else part
        return getattr(self.concrete(_NO_NUMBER).item(), name)

    def read(self) -> Symbolic:
        self.tracer.check_is_current()
        return self._value

    def __round__(self, digits: Any = None) -> Any:
        if digits is None:
            return self._whole(round)
        if self.is_number:  # Python rounds the decimal expansion, and NumPy a product
            return round(self.concrete("For round(x, digits) write np.round.").item(), digits)
        return self.round(digits)

    def __floor__(self) -> Any:
        return self._whole(math.floor)

    def __ceil__(self) -> Any:
        return self._whole(math.ceil)

    def _whole(self, rounding: Callable[[Any], Any]) -> Any:
        return calls.call(rounding, [self if self.is_number else self.item()], {})

    def __hash__(self) -> int:
        return hash(self.concrete(_NO_NUMBER).item())

    def __repr__(self) -> str:
        if self.is_number and current() is self.tracer:
            self.tracer.concrete(self._value)  # the text may be a key, or a part of a result
        return f"<traced {self.__class__.__name__}>"


class TracedArray(Handle):
    """An array: what a chain of `views` makes of a `storage`."""

    def __init__(self, storage: Storage, views: tuple[View, ...] = (), value: Value = None) -> None:
        """`value` spares the first `read` its work."""
        self.tracer, self.storage, self.views = storage.tracer, storage, views
        self._remember(value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def _remember(self, value: Value) -> None:
        self._value, self._version = value, self.storage.version
        #: The nodes that took the view go into the body that was being built, if any.
        self._scope: Scope = self.tracer.scopes[-1]

    def read(self) -> Value:
        base = self.storage.read()
        if self._value is None or self._version != self.storage.version or not self._scope.is_open:
            self._remember(through(self.views, base if is_symbolic(base) else read_only(base)))
        return self._value

    def viewed(self, view: View, value: Value) -> TracedArray:
        return TracedArray(self.storage, (*self.views, view), value)

    @property
    def is_contiguous(self) -> bool:
        """Whether NumPy is known to have it in C order, without gaps."""
        return self.storage.is_c_ordered and all(view.keeps_order for view in self.views)

    @property
    def is_untransposed(self) -> bool:
        kept = (view.keeps_order or view.written is not NotImplemented for view in self.views)
        return self.ndim < 2 or (self.storage.is_c_ordered and all(kept))

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        dtype: DType = self.read().dtype
        return dtype

    @property
    def ndim(self) -> int:
        return int(self.read().ndim)

    @property
    def shape(self) -> tuple[Any, ...]:
        value = self.read()
        lengths = value.lengths if is_symbolic(value) else value.shape
        return tuple(n if type(n) is int else TracedScalar(self.tracer, n) for n in lengths)

    @shape.setter
    def shape(self, shape: Any) -> None:
        view = self._reshaped_in_place(shape)
        self.views = view.views
        self._remember(view.read())

    @property
    def flat(self) -> TracedArray:
        return self._reshaped_in_place(-1)

    def _reshaped_in_place(self, shape: Any) -> TracedArray:
        view: TracedArray = self.reshape(shape)
        if view.storage is not self.storage:
            raise InputError("This array may not be contiguous: use reshape, or copy it first.")
        return view

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    def __getitem__(self, index: Any) -> Any:
        if not views.is_basic(index):
            return super().__getitem__(index)
        tracer, plain = self.tracer, snapshot(read(index))

        def take(x: Value) -> Value:
            return calls.evaluate(tracer, operator.getitem, [x, plain], {})

        with calls.pinning(plain):
            value = take(self.read())
        if value.ndim or any(item is ... for item in all_in(index)):
            return self.viewed(views.by_index(take, plain, index), value)
        return TracedScalar(tracer, value) if is_symbolic(value) else value

    def __setitem__(self, index: Any, new: Any) -> None:
        # Python does `x[i] += 1` on the view `x[i]`, and then assigns that view to itself.
        is_view = type(new) is TracedArray and new.storage is self.storage and new.views
        if not (is_view and new.views[-1].written is index and new.views[:-1] == self.views):
            with calls.pinning(plain := read(index)):
                self.storage.write(self.views, plain, read(new))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        if type(length := self.shape[0]) is not int:
            self.tracer.shadow_if_calling("len")
        return operator.index(length)

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return self._rows()

    def _rows(self) -> Iterator[Any]:
        """The length is asked for only with the first row, so `np.iterable` leaves it open."""
        yield from map(self.__getitem__, range(self.shape[0]))

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    __hash__ = None  # type: ignore[assignment]
    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __ipow__, __imatmul__ = _in_place(operator.pow), _in_place(operator.matmul)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)

    def __repr__(self) -> str:
        value = self._value if self.views else self.storage.latest
        return "<traced array>" if value is None else f"<traced array: {value.dtype} {value.shape}>"


def read(operand: Any) -> Any:
    """`operand`, with its value in place of each handle."""
    return each_in(lambda x: x.read() if isinstance(x, Handle) else x, operand)


def adopted(tracer: Tracer, value: Any) -> Any:
    """A handle for an array from outside the trace, through which it can be read."""
    if type(value) is not np.ndarray or not is_numeric(value):
        return value
    return TracedArray(Storage(tracer, value, value.flags.c_contiguous, is_outside=True))


def owning(tracer: Tracer, value: Value, is_array: bool = True, is_c_ordered: bool = False) -> Any:
    """A handle for a new value. One without axes is a scalar, unless it `is_array`."""
    if is_symbolic(value):
        if value.ndim or (is_array and not value.is_number):
            return TracedArray(Storage(tracer, value, is_c_ordered or value.ndim < 2))
        return TracedScalar(tracer, value)
    if type(value) is not np.ndarray or not is_numeric(value):
        return value
    value = value if value.flags.writeable else value.copy()
    return TracedArray(Storage(tracer, value, value.flags.c_contiguous))


def is_numeric(array: Any) -> bool:
    return array.dtype.kind in "biufc" or array.dtype in SUPPORTED
