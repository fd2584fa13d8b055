"""Walking a graph, without recursion: real models are thousands of nodes deep."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

from serrano_py.core.dtypes import is_float

if TYPE_CHECKING:
    from serrano_py.graph.operation import Operation
    from serrano_py.graph.symbol import Symbol


def ancestors(
    symbols: Iterable[Symbol], given: Container[Symbol] = (), since: int = 0
) -> list[Operation]:
    """The operations that `symbols` need, in order.

    Values that are `given` need nothing, and operations before position `since` are left out.
    """
    found: set[Operation] = set()
    stack = list(symbols)
    while stack:
        symbol = stack.pop()
        operation = symbol.operation
        if operation is None or operation in found or operation.position < since:
            continue
        if symbol not in given:
            found.add(operation)
            stack += operation.inputs
    return sorted(found, key=lambda operation: operation.position)


def descendants(operation: Operation) -> list[Operation]:
    """`operation` and all that read its results, however indirectly, in order."""
    found, stack = {operation}, [operation]
    while stack:
        fresh = {reader for symbol in stack.pop().outputs for reader in symbol.readers} - found
        found |= fresh
        stack += fresh
    return sorted(found, key=lambda each: each.position)


def floats_following(operations: Iterable[Operation], sources: Iterable[Symbol]) -> set[Symbol]:
    """The floating `sources`, and the floats that `operations` compute from them through floats."""
    found = {x for x in sources if is_float(x.dtype)}
    for operation in operations:
        if not found.isdisjoint(operation.inputs):
            found.update(y for y in operation.outputs if is_float(y.dtype))
    return found
