"""What follows from a call's open lengths and numbers alone, and not from its data.

Python may branch on such a value. The trace then takes the side that this call takes, and serves
only the calls that take the same: the condition becomes a *guard*.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from serrano_py.core.dtypes import Array, is_float
from serrano_py.core.sizes import Variable, atoms_of, substitute
from serrano_py.graph.bodies import Body
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.values import interpret, is_determined

#: An open length or number, as the graph has it.
Source: TypeAlias = Variable | Symbol


class Derivation:
    """How to compute one value without a run. It outlives the graph that the value is in."""

    def __init__(self, root: Symbol, frontier: list[Symbol], names: Mapping[Source, int]) -> None:
        self._body = Body.between(frontier, [root])
        #: For each of the body's inputs, its sizes or constants, or else the name of its number.
        self._given = [names[x] if x.known is None else x.known for x in frontier]
        self._variables = {v: names[v] for x in frontier for v in _variables_in(x)}
        self.names = {*self._variables.values(), *(names[x] for x in frontier if x.known is None)}

    def value_for(self, values: Mapping[int, Any]) -> Array:
        """The value, given those of the open lengths and numbers by their names."""
        sizes: Any = {variable: values[name] for variable, name in self._variables.items()}
        feeds = {}
        for x, given in zip(self._body.inputs, self._given, strict=True):
            if isinstance(given, int):
                given = values[given]
            elif given.dtype == object:
                given = np.reshape([substitute(size, sizes) for size in given.flat], given.shape)
            feeds[x] = np.asarray(given, x.dtype)
        return interpret(self._body.outputs, feeds)[0]


class Derivations:
    """Finds the derivations in one graph."""

    def __init__(self, names: Mapping[Source, int]) -> None:
        self._names = names
        #: Those that have none, so that a search of a long chain ends at its last link.
        self._underived: set[Symbol] = set()

    def of(self, root: Symbol, barred: Collection[Symbol] = ()) -> Derivation | None:
        """None if data, a draw, a loop's carry or one of the `barred` has a part in `root`."""
        names, frontier, seen, queue = self._names, [], {root}, deque([root])
        while queue:
            x = queue.popleft()
            if x in barred:
                return None
            # A float that has been folded may still have one of the `barred` behind it.
            is_known = x.known is not None and not (barred and x.operation and is_float(x.dtype))
            if x in names or (is_known and names.keys() >= _variables_in(x)):
                frontier.append(x)
            elif (
                is_known
                or x in self._underived
                or not (x.operation and is_determined(x.operation.operator))
            ):
                self._underived.add(root)
                return None
            else:
                queue += (fresh := set(x.operation.inputs) - seen)
                seen |= fresh
        return Derivation(root, frontier or [root.graph.constant(0)], names)


def _variables_in(x: Symbol) -> set[Variable]:
    sizes = x.known.flat if x.known is not None and x.known.dtype == object else ()
    return {atom for size in sizes for atom in atoms_of(size) if isinstance(atom, Variable)}
