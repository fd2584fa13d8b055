"""Gradients that are zero times infinity, such as that of cos(sqrt(x)) at 0.

The chain rule lets a gradient of 0 outweigh an infinite slope, since what a mask left out must add
nothing. But a gradient is also 0 at a stationary point, like that of the cosine at 0, and then the
true slope may be anything: here it is -1/2. Such a gradient has to be NaN. Two more values go back
beside the gradient to find these places, and only near a pole:

- *Dependence* goes from the objective to the pole. It says whether the objective would notice a
  change of an element, and so tells a stationary point from a mask.
- *Doubt* goes on from the pole, by the ordinary gradient rules. It starts as 1 where the objective
  depends on a pole and yet gives it the gradient 0. A slope of 0 ends it, so a squared distance
  keeps its gradient of 0 between equal points, however it is spelt. What it reaches becomes NaN.

Both go only through cheap nodes, so that neither repeats a costly part of the backward pass. The
exception is a product that may be a squared norm, in which doubt can still end. A root of something
that cannot be negative needs neither value, which spares the norms in a network.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from serrano_py.core import settings
from serrano_py.core.operator import Gradients
from serrano_py.graph.operation import Operation
from serrano_py.graph.signs import formula_at, is_nonnegative_part, is_square
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.usage import Usage, is_stored
from serrano_py.operators.convolution import ConvOperator, CorrelateOperator
from serrano_py.operators.creation import ones_like, zeros_like
from serrano_py.operators.einsum import EinsumOperator
from serrano_py.operators.elementwise import ElementwiseOperator, apply_formula, formula_of
from serrano_py.operators.images import ConvLayer
from serrano_py.operators.indexing import GatherElementsOperator, GatherNDOperator
from serrano_py.operators.joining import SplitOperator, StackOperator, TileOperator
from serrano_py.operators.layers import FullyConnectedOperator
from serrano_py.operators.linear import GemmOperator, MatMulOperator
from serrano_py.operators.padding import PadOperator
from serrano_py.operators.pooling import AveragePoolOperator, Pooling
from serrano_py.operators.ranking import TopKOperator
from serrano_py.operators.reductions import (
    CumProdOperator,
    CumSumOperator,
    ReduceProdOperator,
    Reduction,
    SumToOperator,
)
from serrano_py.scalar.derivatives import adjoints, guard
from serrano_py.scalar.expression import Scalar, argument, cast, ordered
from serrano_py.scalar.poles import dependence, pole_of

#: A node's gradient rule, applied to other values than its gradients.
Rule = Callable[[list[Symbol]], Gradients]

_NEVER_STATIONARY = {"argument", "constant", "cast", "add", "subtract", "negative", "where"}
#: Their poles are out of reach of an operand that cannot be negative, or at its minimum.
_POLES_AT_ZERO = {"sqrt", "log", "log1p", "divide", "power", "guided"}

#: Beside those that say `_moves_elements`, the operators that only move, pick or add up elements.
_MOVING_OR_ADDING = (
    *(GatherElementsOperator, GatherNDOperator, TopKOperator),
    *(PadOperator, SplitOperator, StackOperator, TileOperator),
    *(Reduction, CumSumOperator, SumToOperator, Pooling, AveragePoolOperator),
)
#: Those that multiply elements, and read all of them.
_PRODUCTS = (
    *(MatMulOperator, GemmOperator, FullyConnectedOperator, EinsumOperator),
    *(ConvLayer, ConvOperator, CorrelateOperator, ReduceProdOperator, CumProdOperator),
)


class Poles:
    """The dependence and the doubt of one backward pass along `path`.

    Both are held as floats, so that `fitted` can undo broadcasts as it does for a gradient.
    """

    def __init__(
        self,
        path: Sequence[Operation],
        active: Collection[Symbol],
        fitted: Callable[[Symbol, Symbol], Symbol],
    ) -> None:
        self._active, self._fitted = active, fitted
        self._dependence: dict[Symbol, Symbol] = {}
        self._doubt: dict[Symbol, Symbol] = {}
        #: The values that follow from a pole, and whose own slope may therefore be infinite.
        self._steep: set[Symbol] = set()
        for operation in path:
            follows_one = _is_cheap(operation) and not self._steep.isdisjoint(operation.inputs)
            if follows_one or (_is_formula(operation) and self._poles_in(operation)):
                self._steep.update(operation.outputs)

    def settled(self, x: Symbol, g: Symbol) -> Symbol:
        """The gradient `g` of `x`, with NaN where it is in doubt."""
        if x not in self._doubt:
            return g
        return apply_formula(lambda g, doubt: guard(doubt != 0, math.nan, g), g, self._doubt[x])

    def step_back(
        self, operation: Operation, upstream: list[Symbol], usage: Usage, rule: Rule
    ) -> list[Symbol]:
        """Take both values through a node. Returns the gradients for its own rule to take."""
        if _is_formula(operation):
            if operation.outputs[0] in self._steep:
                self._through_formula(operation, upstream[0])
        elif _is_cheap(operation):
            self._through_rule(self._dependence, operation, rule)
        elif usage is Usage.WHOLE and isinstance(operation.operator, _PRODUCTS):
            # The objective reads every factor, so a gradient of 0 here is no mask's.
            steep = [x for x in operation.inputs if x in self._steep]
            self._receive(self._dependence, steep, [*map(ones_like, steep)])

        is_in_doubt = any(y in self._doubt for y in operation.outputs)
        if is_in_doubt and (_is_cheap(operation) or _is_quadratic(operation)):
            self._through_rule(self._doubt, operation, rule)
            return upstream
        return [*map(self.settled, operation.outputs, upstream)]

    def _through_rule(self, totals: dict[Symbol, Symbol], operation: Operation, rule: Rule) -> None:
        if any(y in totals for y in operation.outputs):
            arriving = [totals[y] if y in totals else zeros_like(y) for y in operation.outputs]
            self._receive(totals, operation.inputs, rule(arriving))

    def _through_formula(self, operation: Operation, g: Symbol) -> None:
        y, inputs, root = operation.outputs[0], operation.inputs, formula_at(operation)
        poles, leaves = self._poles_in(operation), _leaves(root, inputs)
        varying = _following(root, {*poles, *(a for a, x in leaves.items() if x in self._steep)})
        is_stationary = any(_may_flatten(part, varying) for part in varying)
        if not is_stationary and y not in self._dependence:
            return  # so the gradient itself is 0 only where the objective depends on nothing

        symbols = [*inputs, g, self._dependence.get(y, g)]
        seed, noticed = (argument(len(inputs) + index, g.dtype) for index in range(2))
        depends = dependence(root, (seed != 0) | (noticed != 0), varying)
        grads = adjoints(root, seed)

        def as_float(flag: Scalar) -> Symbol:
            return formula_of(cast(flag, g.dtype), symbols)

        for leaf, x in leaves.items():
            if x in self._steep and leaf in depends:
                self._receive(self._dependence, [x], [as_float(depends[leaf])])
        for part, (operand, is_at_pole) in poles.items():
            if part in grads:
                doubt = as_float(is_at_pole & depends[part] & (grads[part] == 0))
                sources = [*_leaves(operand, inputs).values()]
                self._receive(self._doubt, sources, [doubt] * len(sources))

    def _poles_in(self, operation: Operation) -> dict[Scalar, tuple[Scalar, Scalar]]:
        """The parts of a formula with a pole in an operand that varies, and may change its sign."""
        root, inputs = formula_at(operation), operation.inputs
        return {
            part: pole
            for part in _differentiated(root)
            if (pole := pole_of(part))
            and any(x in self._active for x in _leaves(pole[0], inputs).values())
            and not (part.primitive in _POLES_AT_ZERO and is_nonnegative_part(pole[0], inputs))
        }

    def _receive(
        self, totals: dict[Symbol, Symbol], inputs: Sequence[Symbol], values: Gradients
    ) -> None:
        for x, value in zip(inputs, values, strict=True):
            if value is not None and x in self._active:
                value = self._fitted(value, x)
                totals[x] = totals[x] + value if x in totals else value


def _has_our_rule(operation: Operation) -> bool:
    op = operation.operator
    return all(map(settings.is_ours, (op.forward, op.backward, op.gradient)))


def _is_formula(operation: Operation) -> bool:
    is_elementwise = isinstance(operation.operator, ElementwiseOperator)
    return is_elementwise and len(operation.outputs) == 1 and _has_our_rule(operation)


def _is_cheap(operation: Operation) -> bool:
    """Whether it is a formula, or only moves, picks or adds up elements."""
    op = operation.operator
    if isinstance(op, _PRODUCTS) or not _has_our_rule(operation):
        return False
    return op._moves_elements or isinstance(op, _MOVING_OR_ADDING) or _is_formula(operation)


def _is_quadratic(operation: Operation) -> bool:
    """Whether it is a product that may be a squared norm.

    That rules out a weight times one computed value, as in a network's layer, unless that value is
    a square.
    """
    if not isinstance(operation.operator, _PRODUCTS) or not _has_our_rule(operation):
        return False
    computed = [x for x in operation.inputs if not is_stored(x)]
    return len(computed) >= min(len(operation.inputs), 2) or any(map(is_square, computed))


def _may_flatten(part: Scalar, varying: Collection[Scalar]) -> bool:
    """Whether `part` can have the slope 0 by an operand that it depends on."""
    count = sum(arg in varying for arg in part.args)
    return part.primitive not in _NEVER_STATIONARY and count > (part.primitive == "multiply")


def _leaves(root: Scalar, inputs: Sequence[Symbol]) -> dict[Scalar, Symbol]:
    return {part: inputs[part.detail] for part in ordered([root]) if part.primitive == "argument"}


def _following(root: Scalar, sources: set[Scalar]) -> set[Scalar]:
    """The `sources`, and the parts of a formula that are made of any of them."""
    found = set(sources)
    for part in ordered([root]):
        if not found.isdisjoint(part.args):
            found.add(part)
    return found


def _differentiated(root: Scalar) -> list[Scalar]:
    """The parts of a formula that its derivative goes through, and not round by a guide."""
    reached = {root}
    for part in reversed(parts := ordered([root])):
        if part in reached:
            reached.update(part.args[1:] if part.primitive in ("guided", "where") else part.args)
    return [part for part in parts if part in reached]
