"""The memory behind traced arrays, as a value that each write replaces.

Sometimes the trace cannot know whether two arrays share memory. `reshape` gives a view or a copy
according to strides, which a graph does not have, and a branch may return either of two arrays.
Such storages are *suspected* of sharing. That does no harm until one of them is written and another
is read afterwards, which is an error.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from serrano_py.core.errors import InputError
from serrano_py.numpy_api.assignment import assigned
from serrano_py.tracing.tracer import Tracer, current
from serrano_py.tracing.values import Value, all_in, is_symbolic
from serrano_py.tracing.views import View

OUTSIDE = (
    "A traced function cannot write to an array from outside it, nor to one that plain NumPy has"
    " made in it. Pass the array as an argument, or make it with serrano_py.numpy, as in"
    " np.zeros(shape) or np.array(array)."
)


class Storage:
    def __init__(
        self, tracer: Tracer, value: Value, is_c_ordered: bool, is_outside: bool = False
    ) -> None:
        """It takes `value` over, unless that `is_outside`: an array that somebody else holds."""
        self.tracer, self.scope, self.is_outside = tracer, tracer.scopes[-1], is_outside
        #: Whether NumPy is known to have its elements in C order.
        self.is_c_ordered = is_c_ordered
        #: How often it has been written.
        self.version = 0
        self.latest = value
        #: Those that it may share memory with, itself included, and whether another was written.
        self._suspects, self._is_spoilt = {self}, False

    def read(self) -> Value:
        if current() is not self.tracer and not is_symbolic(self.latest):
            return self.latest  # a constant that a cache has kept is one more outside array
        self.tracer.check_is_current()
        if not self.scope.is_open and is_symbolic(self.latest):
            raise InputError(
                "An array that a loop's body or a branch makes must be returned by it."
            )
        if self._is_spoilt:
            self.tracer.refuse(
                "This array may or may not share memory with one that has been written since: one"
                " is a reshape of the other, or came out of a loop or a branch. Add .copy() where"
                " it was made, or write to the array itself."
            )
        self.tracer.scopes[-1].captured.add(self)
        return self.latest

    def check_is_writable(self) -> None:
        if current() is not self.tracer or any(each.is_outside for each in self._suspects):
            self.tracer.refuse(OUTSIDE)
        if self.scope is not self.tracer.scopes[-1]:
            self.tracer.refuse(
                "The body of a loop, a branch or a vmap cannot write to an array from outside it."
                " Make the array a part of the carry, or return the new value."
            )

    def write(self, views: Sequence[View], index: Any, new: Value) -> None:
        """`array[index] = new`, for the array that these `views` make of the storage."""
        self.check_is_writable()
        if any(view.put is None for view in views):
            raise InputError("This view is read-only, as it is in NumPy: write to a copy.")
        old = self.read()
        is_constant = not any(map(is_symbolic, [old, *all_in([index, new])]))
        if is_constant and not any(view.is_symbolic for view in views):
            through(views, old)[index] = new
        else:
            with self.tracer.recording():
                operands = self.tracer.as_operands((index, new))
                self.latest = _written(self.tracer.lift(old), views, *operands)
        self.version += 1
        for other in self._suspects - {self}:
            other._is_spoilt = True

    def suspect(self, others: Iterable[Storage]) -> None:
        """Note that it may share memory with the `others`, and so with their suspects."""
        together = self._suspects.union(*(other._suspects for other in others))
        for each in together:
            each._suspects = together

    def may_overlap(self, other: Storage) -> bool:
        return other in self._suspects

    def stand_in(self, views: Sequence[View]) -> Any:
        """An array with the strides that `views` of it have in NumPy, or None if those are open."""
        shape = self.latest.shape
        is_fixed = all(type(length) is int for length in shape)
        if not (self.is_c_ordered and is_fixed) or any(view.is_symbolic for view in views):
            return None
        dtype = self.latest.dtype
        return through(views, np.empty(shape, dtype if dtype.kind == "c" else np.uint8))


def through(views: Sequence[View], value: Value) -> Value:
    for view in views:
        value = view.take(value)
    return value


def _written(old: Value, views: Sequence[View], index: Any, new: Value) -> Value:
    if not views:
        return assigned(old, index, new)
    first, *others = views
    assert first.put is not None
    return first.put(old, _written(first.take(old), others, index, new))
