"""Composite operators, expanded once for all the layers that repeat them.

What a composite's `compose` does is a function of the operator's settings, and of its inputs'
shapes, types and known values. It never asks how an input was computed. So the first expansion in a
trace is recorded, as the list of nodes that `compose` asked for, and a later one for like inputs
asks for the same nodes without running `compose` again.

Only the requests are recorded, and not what the trace made of them: its rewrites do look at where
an input comes from. A replay therefore checks that each request is answered as it was the first
time, as far as `compose` could have told. If not, it gives up. The nodes that it has added by then
are pure, so `compose` finds them again or they are dropped as dead.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from serrano_py.core.dtypes import DType
from serrano_py.core.operator import Operator
from serrano_py.graph.symbol import Symbol

#: A value by its number in order of appearance, inputs first; or a constant of the trace itself.
_Reference: TypeAlias = int | Symbol


class _Request(NamedTuple):
    operator: Operator
    operands: list[_Reference]
    answer: Hashable
    #: For the outputs, by index, that stand for narrow floats: the types that those have.
    narrow_types: dict[int, DType]


class _Values:
    """The symbols that one expansion has met, numbered in order of appearance."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self.numbers: dict[Symbol, int] = {}

    def meet(self, symbols: Sequence[Symbol]) -> Hashable:
        """Number the new ones, and return all that `compose` can tell about `symbols`.

        A trace has one symbol for each known value, so its identity stands for that value.
        """
        for x in symbols:
            if x not in self.numbers:
                self.numbers[x] = len(self.symbols)
                self.symbols.append(x)
        return tuple(
            (self.numbers[x], x.spec.dims, x.dtype, x.known is not None and id(x)) for x in symbols
        )

    def resolve(self, references: Sequence[_Reference]) -> list[Symbol]:
        return [self.symbols[each] if isinstance(each, int) else each for each in references]


def appearance(inputs: Sequence[Symbol]) -> Hashable:
    """What two lists of inputs share if `compose` cannot tell them apart."""
    return _Values().meet(inputs)


class Expansion:
    """The nodes that one call of `compose` asked for."""

    def __init__(self, inputs: Sequence[Symbol]) -> None:
        #: False once `compose` has done something that a replay would not repeat.
        self.is_complete = True
        self._values = _Values()
        self._values.meet(inputs)
        self._requests: list[_Request] = []
        self._results: list[_Reference] = []

    def record(self, op: Operator, inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> None:
        operands, answer = self._references(inputs), self._values.meet(outputs)
        self._requests.append(_Request(op, operands, answer, {}))

    def note_narrow(self, types: dict[int, DType]) -> None:
        """Have a replay mark these outputs of the last request as narrow floats."""
        self._requests[-1].narrow_types.update(types)

    def finish(self, results: Sequence[Symbol]) -> None:
        self._results = self._references(results)

    def replay(
        self,
        add: Callable[[Operator, Sequence[Symbol]], Sequence[Symbol]],
        inputs: Sequence[Symbol],
        narrow_types: dict[Symbol, DType],
    ) -> list[Symbol] | None:
        """The results for other `inputs` of the same appearance; None if it has to give up."""
        values = _Values()
        values.meet(inputs)
        for op, operands, answer, narrow in self._requests:
            outputs = add(op, values.resolve(operands))
            if values.meet(outputs) != answer:
                return None
            for index, dtype in narrow.items():
                narrow_types[outputs[index]] = dtype
        return values.resolve(self._results)

    def _references(self, symbols: Sequence[Symbol]) -> list[_Reference]:
        numbers = self._values.numbers
        self.is_complete &= all(x in numbers or x.known is not None for x in symbols)
        return [numbers.get(x, x) for x in symbols]
