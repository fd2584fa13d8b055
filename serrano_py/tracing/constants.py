"""The arrays and numbers that a trace takes into its graph as they are: a function's weights."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from serrano_py.core.dtypes import Array, frozen
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.views import BroadcastOperator

#: Frozen copies of arrays, by where the original lies. All of a function's traces share them.
Copies: TypeAlias = weakref.WeakValueDictionary[Hashable, Array]


class Constants:
    def __init__(self, graph: Graph, copies: Copies) -> None:
        self._graph, self._copies = graph, copies
        self._symbols: dict[int, Symbol] = {}
        #: Everything that was taken in, in order, for comparison with another trace.
        self._history: list[Any] = []

    def symbol_for(self, array: Array) -> Symbol:
        """One constant for an array, however often a loop reads it, so that it is packed once."""
        first = np.array(array[(slice(1),) * array.ndim]).reshape(-1)
        if array.size > 1 and _is_all(array, first):  # np.zeros and its kind need no memory
            self.note(first)
            return BroadcastOperator(array.shape)(self._graph.constant(first.reshape(())))
        key = array.ctypes.data, array.shape, array.strides, array.dtype
        copy = self._copies.get(key)
        if copy is None or not _have_same_bits(copy, array):
            copy = self._copies[key] = frozen(array)
        self._history.append(copy)
        if id(copy) not in self._symbols:
            self._symbols[id(copy)] = self._graph.constant(copy)
        return self._symbols[id(copy)]

    def note(self, operand: Any) -> None:
        """Remember a number or a small array, which the operators take in themselves."""
        if isinstance(operand, int | float | complex | np.generic | np.ndarray):
            self._history.append(np.array(operand))

    def are_those_of(self, other: Constants) -> bool:
        mine, theirs = self._history, other._history
        return len(mine) == len(theirs) and all(map(_have_same_bits, mine, theirs))


def _bits(array: Array) -> Array:
    """Compared so, NaN equals itself and the two zeros differ."""
    return array.view(f"u{array.itemsize}") if array.dtype.kind in "fV" else array


def _is_all(array: Array, element: Array) -> bool:
    bits, wanted = _bits(array), _bits(element)
    return bool(bits.flat[-1] == wanted[0] and bits.min() == bits.max())


def _have_same_bits(a: Array, b: Array) -> bool:
    if a is b or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is b
    if a.dtype.kind == "c":
        return _have_same_bits(a.real, b.real) and _have_same_bits(a.imag, b.imag)
    return np.array_equal(_bits(a), _bits(b))
