"""Summing a gradient over the iterations of a loop, with the costly terms moved out of the loop.

The gradient of a weight is a sum of one matrix product for each iteration. Accumulated in the loop,
each term costs a pass over the whole weight. If the loop stacks the product's two thin factors
instead, the whole sum is one large product after the loop. The same holds for the rows that an
embedding lookup scatters into the gradient of its table.

Such a term is called *late*. A linear operator that is applied to late terms is late too, since it
can be applied once, to their sum.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from serrano_py.core import settings, sizes
from serrano_py.core.dtypes import is_float
from serrano_py.core.sizes import Atom
from serrano_py.graph.bodies import Body
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import is_determined
from serrano_py.operators.arithmetic import AddOperator, CastOperator
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.operators.indexing import ScatterAddOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.reductions import SumToOperator
from serrano_py.operators.views import Assembly, ViewOperator

#: Linear operators: applying one to a sum equals summing its results.
_LINEAR = (AddOperator, Assembly, CastOperator, SumToOperator, ViewOperator)


class LoopSum(NamedTuple):
    """A sum over the iterations, split into what is added in the loop and what is added after."""

    #: What the loop has to add up itself, if anything.
    per_iteration: Symbol | None
    #: The terms that are summed after the loop, and the values that it must stack for that.
    late: list[Symbol]
    factors: list[Symbol]


class Iterations:
    """An analysis of a loop body that holds its own gradient, which is linear in the `seeds`.

    It finds the values that vary between iterations, and the terms that can be summed late.
    """

    def __init__(
        self,
        graph: Graph,
        varying: Sequence[Symbol],
        captured: Sequence[Symbol],
        seeds: Iterable[Symbol],
        ragged: Container[Symbol],
    ) -> None:
        self._captured, self._varying, self._seeded = captured, set(varying), set(seeds)
        #: The lengths that are the same in every iteration. Only values of such lengths can be
        #: stacked.
        self._invariant_lengths = {
            atom for x in (*varying, *captured) if x not in ragged for atom in _atoms(x)
        }
        #: The values that can be summed after the loop, and the factors of those that have any.
        self._late: set[Symbol] = set()
        self._factors: dict[Symbol, list[Symbol]] = {}
        for operation in list(graph.operations):
            self._follow(operation)

    def is_worth_stacking(self, x: Symbol) -> bool:
        return x in self._varying and self._invariant_lengths.issuperset(_atoms(x))

    def sum_of(self, g: Symbol) -> LoopSum:
        terms, late, others = [g], [], []
        while terms:
            if (term := terms.pop()) in self._late:
                late.append(term)
            elif parts := _addends(term):
                terms += parts
            elif term in self._seeded:  # a term that no seed reaches is zero
                others.append(term)
        sources = [*late, *(x for each in ancestors(late, self._factors) for x in each.inputs)]
        factors = [factor for x in sources for factor in self._factors.get(x, ())]
        return LoopSum(functools.reduce(operator.add, others) if others else None, late, factors)

    def after_the_loop(
        self, total: LoopSum, stacks: Mapping[Symbol, Symbol], outer: Mapping[Symbol, Symbol]
    ) -> list[Symbol]:
        """The sums of the late terms, from the `stacks` of their factors, in the outer graph."""
        if not total.late:
            return []
        values = {x: outer[x] for x in self._captured}
        graph = stacks[total.factors[0]].graph

        def outside(symbols: Sequence[Symbol]) -> list[Symbol]:
            return Body(symbols[0].graph, [*values], symbols).inline(graph, [*values.values()])

        for source, factors in self._factors.items():
            if set(factors) <= set(total.factors):
                assert source.operation is not None
                a, b = (stacks[x] for x in factors)
                if isinstance(op := source.operation.operator, ScatterAddOperator):
                    shape = [outside([x])[0] for x in source.operation.inputs[2:]]
                    axis = op.axis % source.ndim
                    order = [*range(1, axis + 1), 0, *range(axis + 1, a.ndim)]
                    (values[source],) = graph.add(op, [a.transpose(order), b, *shape])
                else:
                    values[source] = _as_rows(a).T @ _as_rows(b)
        return outside(total.late)

    def _follow(self, operation: Operation) -> None:
        op, inputs, outputs = operation.operator, operation.inputs, operation.outputs
        if not is_determined(op) or not self._varying.isdisjoint(inputs):
            self._varying.update(outputs)
        if not self._seeded.isdisjoint(inputs):
            self._seeded.update(outputs)
        only_broadcasts = isinstance(op, ElementwiseOperator | MatMulOperator)
        if only_broadcasts and all(self._invariant_lengths.issuperset(_atoms(x)) for x in inputs):
            self._invariant_lengths.update(atom for y in outputs for atom in _atoms(y))

        data, fed = settings.data_and_fed(op, inputs)
        if not is_determined(op) or not self._varying.isdisjoint(fed):
            return
        if isinstance(op, _LINEAR) and self._late.issuperset(data) and is_float(outputs[0].dtype):
            self._late.update(outputs)
        elif outputs[0] in self._seeded and all(map(self.is_worth_stacking, data)):
            if isinstance(op, ScatterAddOperator):
                self._factors[outputs[0]] = list(data)
            elif isinstance(op, MatMulOperator) and data[0].ndim == data[1].ndim == 2:
                self._factors[outputs[0]] = [data[0].T, data[1]]
            self._late.update(y for y in outputs if y in self._factors)


def _atoms(x: Symbol) -> set[Atom]:
    return {atom for dim in x.spec.dims for atom in sizes.atoms_of(dim)}


def _addends(x: Symbol) -> Sequence[Symbol]:
    """The two values that `x` is the sum of, if they have its shape."""
    if x.operation is None or not isinstance(x.operation.operator, AddOperator):
        return ()
    parts = x.operation.inputs
    return parts if all((a.spec.dims, a.dtype) == (x.spec.dims, x.dtype) for a in parts) else ()


def _as_rows(stack: Symbol) -> Symbol:
    count, rows, columns = stack.lengths
    return stack.reshape(count * rows, columns)
