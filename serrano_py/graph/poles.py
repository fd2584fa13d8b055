"""Gradients that are zero times infinity, such as that of cos(sqrt(x)) at 0.

A *pole* is a point where an operator's slope is infinite, as that of sqrt is at 0. Our chain rule
lets an upstream gradient of 0 outweigh an infinite slope, since what a mask left out must add
nothing. But the upstream gradient is also 0 at a stationary point, like that of the cosine at 0,
and then the true slope may be anything: here it is -1/2. Such a gradient has to be NaN. To find
these elements, two more tensors are propagated backwards beside the gradient, in the parts of a
graph that are near a pole:

- *Dependence* goes from the objective to the pole. It says whether the objective would notice a
  change of an element, and so tells a stationary point from a mask.
- *Doubt* goes on from the pole, by the ordinary gradient rules. It starts as 1 where the
  objective depends on a pole and yet gives it the gradient 0. A slope of 0 cancels it, so a squared
  distance keeps its gradient of 0 between equal points, however it is spelt. What it reaches
  becomes NaN.

Doubt is propagated only where it may still be cancelled: through cheap nodes, a product that may be
a squared norm, and the boundary of a branch or a loop. Anywhere else it is *settled*, which means
written into the gradient as NaN. Dependence goes through every node, and into all that are made of
other nodes (`graph/shadows.py`). Where it cannot be followed exactly it errs towards NaN. A root of
something that cannot be negative needs neither tensor, which spares the norms in a network.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from serrano_py.core import settings
from serrano_py.core.dtypes import is_float
from serrano_py.core.errors import InputError, ModelError
from serrano_py.core.operator import Gradients, Operator, follows_call
from serrano_py.graph.operation import Operation
from serrano_py.graph.shadows import Cargo, HoldsGraphs, shadows_in, with_shadows
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import floats_following
from serrano_py.graph.usage import Usage, is_stored
from serrano_py.operators.composite import Composite
from serrano_py.operators.convolution import ConvOperator, CorrelateOperator
from serrano_py.operators.creation import is_zeros, ones_like, zeros_like
from serrano_py.operators.dropout import DropoutOperator
from serrano_py.operators.einsum import EinsumOperator
from serrano_py.operators.elementwise import ElementwiseOperator, apply_formula, formula_of
from serrano_py.operators.images import ConvLayer
from serrano_py.operators.indexing import GatherElementsOperator, GatherNDOperator
from serrano_py.operators.joining import SplitOperator, StackOperator, TileOperator
from serrano_py.operators.layers import FullyConnectedOperator
from serrano_py.operators.linalg.determinants import DetOperator
from serrano_py.operators.linear import GemmOperator, MatMulOperator
from serrano_py.operators.padding import PadOperator
from serrano_py.operators.pooling import AveragePoolOperator, Pooling
from serrano_py.operators.ranking import TopKOperator
from serrano_py.operators.reductions import (
    CumProdOperator,
    CumSumOperator,
    ReduceProdOperator,
    Reduction,
    RunningExtreme,
    SumToOperator,
)
from serrano_py.operators.scattering import ScatterElementsOperator, ScatterNDOperator
from serrano_py.operators.signs import formula_at, is_nonnegative_part, is_square
from serrano_py.operators.updates import PutOperator
from serrano_py.scalar.derivatives import adjoints, guard
from serrano_py.scalar.expression import Scalar, argument, cast, ordered
from serrano_py.scalar.poles import dependence, pole_of

#: `rule(op, inputs, outputs, upstream)` applies the gradient rule of `op`.
Rule = Callable[[Operator, Sequence[Symbol], Sequence[Symbol], Sequence[Symbol]], Gradients]

_NEVER_STATIONARY = {"argument", "constant", "cast", "add", "subtract", "negative", "where"}
#: Primitives whose pole is harmless if the operand cannot be negative: the operand then either
#: never reaches it, or is at its own minimum there.
_POLES_AT_ZERO = {"sqrt", "log", "log1p", "divide", "power", "guided"}

#: The operators that only move, pick or add up elements, besides those with `_moves_elements`.
_MOVING_OR_ADDING = (
    *(GatherElementsOperator, GatherNDOperator, TopKOperator),
    *(PutOperator, ScatterElementsOperator, ScatterNDOperator),
    *(DropoutOperator, PadOperator, SplitOperator, StackOperator, TileOperator),
    *(Reduction, CumSumOperator, RunningExtreme, SumToOperator, Pooling, AveragePoolOperator),
)
#: The operators that multiply elements, and read all of them.
_PRODUCTS = (
    *(MatMulOperator, GemmOperator, FullyConnectedOperator, EinsumOperator),
    *(ConvLayer, ConvOperator, CorrelateOperator, ReduceProdOperator, CumProdOperator),
)


class Poles:
    """The dependence and the doubt of one backward pass along `path`.

    Both are held as floats, so that `unbroadcast` can treat them as it does a gradient.
    """

    def __init__(
        self,
        path: Sequence[Operation],
        active: Collection[Symbol],
        unbroadcast: Callable[[Symbol, Symbol], Symbol],
    ) -> None:
        self._active, self._unbroadcast = active, unbroadcast
        self._dependence: dict[Symbol, Symbol] = {}
        self._doubt: dict[Symbol, Symbol] = {}
        self._shadows = shadows_in(path)
        #: The inputs whose doubt leaves through a shadow, because the outer pass may still cancel
        #: it.
        self._unsettled: set[Symbol] = set()
        sources = [y for each in path if _has_pole(each, active) for y in each.outputs]
        for shadow, (x, cargo) in self._shadows.items():
            if shadow.operation is not path[-1]:  # the shadow of an input
                if Cargo.DEPENDENCE in cargo:
                    sources.append(x)
                if Cargo.DOUBT in cargo:
                    self._unsettled.add(x)
        #: The values that follow from a pole, and whose own slope may therefore be infinite.
        self._steep = floats_following(path, sources)

    def takes_seed(self, y: Symbol, g: Symbol) -> bool:
        """If `y` is a shadow, record `g` as dependence and doubt, and return True."""
        if y in self._shadows:
            self._from_shadow(*self._shadows[y], g)
        return y in self._shadows

    def result(self, x: Symbol, g: Symbol | None) -> Symbol | None:
        """The result of the pass for `x`, given the gradient `g` that has accumulated for it."""
        if x in self._shadows:
            original, cargo = self._shadows[x]
            return self._to_shadow(original, cargo, zeros_like(original))
        return None if g is None else self._settled(x, g, x in self._unsettled)

    def step_back(
        self, operation: Operation, upstream: list[Symbol], usage: Usage, rule: Rule
    ) -> Gradients:
        """The gradients of a node's inputs. Dependence and doubt go through it beside them."""
        op, inputs, outputs = operation.operator, operation.inputs, operation.outputs
        is_in_doubt = any(y in self._doubt for y in outputs)
        has_bodies = op._holds_graphs and isinstance(op, HoldsGraphs)
        is_near_a_pole = has_bodies and (is_in_doubt or _has_pole(operation, self._active))
        if is_near_a_pole and op.computation_delegate is None:
            return self._through_parts(operation, upstream, rule, Cargo.DOUBT)
        if is_in_doubt and (_is_cheap(operation) or _is_quadratic(operation)):
            self._through_rule(self._doubt, operation, rule)
        else:
            upstream = [*map(self._settled, outputs, upstream)]

        if self._steep.isdisjoint(outputs):
            return rule(op, inputs, outputs, upstream)
        if _is_formula(operation):
            self._through_formula(operation, upstream[0])
        elif _is_cheap(operation):
            self._through_rule(self._dependence, operation, rule)
        elif isinstance(op, (*_PRODUCTS, DetOperator)) and settings.has_our_gradient(op):
            self._through_product(operation, upstream[0], usage, rule)
        elif not settings.is_ours(op.backward):
            self._through_anything(operation, upstream)
        elif isinstance(op, Composite) and type(op).gradient is not Operator.gradient:
            try:  # its own rule gives the gradients, and its parts show what is stationary
                self._through_parts(operation, upstream, rule)
            except (ModelError, InputError):  # a part has no gradient, or waits for a fed setting
                self._through_anything(operation, upstream)
        elif isinstance(op, Composite) or has_bodies:
            grads = self._through_parts(operation, upstream, rule)
            if op.computation_delegate is None and not follows_call(op):
                return grads
            # The node must be differentiated as it is, and so knows nothing beyond its edges.
            nans = [g if g is None else apply_formula(_nan_flag, g) for g in grads]
            self._receive(self._doubt, inputs, nans)
        else:
            self._through_anything(operation, upstream)
        return rule(op, inputs, outputs, upstream)

    def _settled(self, x: Symbol, g: Symbol, has_shadow: bool = False) -> Symbol:
        """The gradient `g` of `x`, with NaN where it is in doubt.

        If `x` has a shadow, finite doubt travels on in that and may still be cancelled. Only doubt
        that a second pole has made infinite is settled here.
        """

        def formula(g: Scalar, doubt: Scalar) -> Scalar:
            return guard(~(abs(doubt) < math.inf) if has_shadow else doubt != 0, math.nan, g)

        return apply_formula(formula, g, self._doubt[x]) if x in self._doubt else g

    def _to_shadow(self, x: Symbol, cargo: Cargo, g: Symbol) -> Symbol:
        """Encode the dependence and the doubt of `x` as the gradient of its shadow.

        `g` is the gradient of `x` itself, which shows dependence wherever it is not 0.
        """
        found = self._noticed(x, g) if Cargo.DEPENDENCE in cargo else zeros_like(x)
        return self._settled(x, found) if Cargo.DOUBT in cargo else found

    def _from_shadow(self, x: Symbol, cargo: Cargo, g: Symbol | None) -> None:
        """Decode a shadow's gradient, which `_to_shadow` made on the other side of the boundary."""
        if g is None or is_zeros(g):
            return
        if Cargo.DEPENDENCE in cargo:
            self._receive(self._dependence, [x], [_nonzero(g)])
        if Cargo.DOUBT in cargo:
            self._receive(self._doubt, [x], [apply_formula(_nan_flag, g)])

    def _noticed(self, y: Symbol, g: Symbol) -> Symbol:
        """1 for each element of `y` that the objective depends on, and 0 for the others."""
        if y not in self._dependence and is_zeros(g):
            return g
        both = g, self._dependence.get(y, g)
        return apply_formula(lambda g, more: cast((g != 0) | (more != 0), y.dtype), *both)

    def _through_rule(self, totals: dict[Symbol, Symbol], operation: Operation, rule: Rule) -> None:
        op, inputs, outputs = _unwatched(operation.operator), operation.inputs, operation.outputs
        if any(y in totals for y in outputs):
            arriving = [totals[y] if y in totals else zeros_like(y) for y in outputs]
            self._receive(totals, inputs, rule(op, inputs, outputs, arriving))

    def _through_product(self, operation: Operation, g: Symbol, usage: Usage, rule: Rule) -> None:
        """Propagate dependence through a product.

        An element of a factor matters if a result that it enters does, unless a mask's 0 multiplies
        it. A 0 in a steep factor may not come from a mask, as in sqrt(x) @ sqrt(x). But one NaN is
        enough to show that, so the first factor may mask the others, as attention's weights do its
        values. A layer's parameter is never treated as a mask, since that would slow every network
        down.
        """
        op, inputs, y = _unwatched(operation.operator), operation.inputs, operation.outputs[0]
        ones = [ones_like(x) if is_float(x.dtype) else x for x in inputs]
        if usage is Usage.WHOLE and sum(not is_stored(x) for x in inputs) < 2:
            found: Gradients = ones
        elif isinstance(op, DetOperator):
            found = [ones[0] * self._noticed(y, g)[..., None, None]]
        else:
            # With factors of 0 and 1, the gradient counts the results that matter.
            factors = list(ones)
            for index, x in enumerate(inputs):
                is_parameter = is_stored(x) and x.known is None
                may_mask = x not in self._steep or (index == 0 and len(inputs) > 1)
                if may_mask and is_float(x.dtype) and not is_parameter:
                    factors[index] = _nonzero(x)
            found = rule(op, factors, y.graph.add(op, factors), [self._noticed(y, g)])
        self._receive(self._dependence, inputs, found)

    def _through_parts(
        self, operation: Operation, upstream: list[Symbol], rule: Rule, more: Cargo = Cargo.NOTHING
    ) -> Gradients:
        """Differentiate the node with shadows. Returns the gradients of its own inputs."""
        op, inputs, outputs = _unwatched(operation.operator), operation.inputs, operation.outputs

        def cargoes(values: Sequence[Symbol]) -> dict[int, Cargo]:
            found = dict.fromkeys(range(len(values)), Cargo.NOTHING)
            for index, x in enumerate(values):
                if x in self._steep:
                    found[index] |= Cargo.DEPENDENCE
                if x in self._active and not is_stored(x):  # a weight cannot cancel doubt
                    found[index] |= more
            return {index: cargo for index, cargo in found.items() if cargo}

        twin, reads, gives = with_shadows(op, operation, cargoes(inputs), cargoes(outputs))
        if more:  # otherwise the caller has settled the gradients
            pairs = enumerate(zip(outputs, upstream, strict=True))
            upstream = [self._settled(y, g, index in gives.chosen) for index, (y, g) in pairs]
        found = rule(
            twin,
            reads.join(inputs, inputs.__getitem__),
            gives.join(outputs, outputs.__getitem__),
            gives.join(
                upstream, lambda i: self._to_shadow(outputs[i], gives.chosen[i], upstream[i])
            ),
        )
        grads, of_shadows = reads.split(found)
        for index, g in of_shadows.items():
            self._from_shadow(inputs[index], reads.chosen[index], g)
        return grads

    def _through_anything(self, operation: Operation, upstream: list[Symbol]) -> None:
        """The conservative rule: if any result is at a stationary point, all inputs matter."""
        for y, g in zip(operation.outputs, upstream, strict=True):
            if y in self._dependence:
                is_any = ((self._dependence[y] != 0) & (g == 0)).any()
                steep = [x for x in operation.inputs if x in self._steep]
                self._receive(self._dependence, steep, [ones_like(x) * is_any for x in steep])

    def _through_formula(self, operation: Operation, g: Symbol) -> None:
        y, inputs, root = operation.outputs[0], operation.inputs, formula_at(operation)
        poles, leaves = _poles_in(operation, self._active), _leaves(root, inputs)
        varying = _following(root, {*poles, *(a for a, x in leaves.items() if x in self._steep)})
        is_stationary = any(_may_flatten(part, varying) for part in varying)
        if not is_stationary and y not in self._dependence:
            return  # the gradient itself then shows the dependence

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

    def _receive(
        self, totals: dict[Symbol, Symbol], inputs: Sequence[Symbol], values: Gradients
    ) -> None:
        for x, value in zip(inputs, values, strict=True):
            if value is not None and x in self._active:
                value = self._unbroadcast(value, x)
                totals[x] = totals[x] + value if x in totals else value


def _has_pole(operation: Operation, active: Collection[Symbol]) -> bool:
    """Whether the node is a formula with a pole, or holds one in a body."""
    op = operation.operator
    if _is_formula(operation):
        return bool(_poles_in(operation, active))
    for body in getattr(op, "bodies", ()):
        pairs = zip(body.inputs[::-1], operation.inputs[::-1], strict=False)
        # What is carried may become active in a later iteration.
        sources = [*body.inputs[: getattr(op, "carried", 0)], *(x for x, y in pairs if y in active)]
        inner = floats_following(body.operations, sources)
        if any(_has_pole(each, inner) for each in body.operations):
            return True
    return False


def _poles_in(
    operation: Operation, active: Collection[Symbol]
) -> dict[Scalar, tuple[Scalar, Scalar]]:
    """The parts of a formula with a pole in an operand that varies, and may change its sign."""
    root, inputs = formula_at(operation), operation.inputs
    return {
        part: pole
        for part in _differentiated(root)
        if (pole := pole_of(part))
        and any(x in active for x in _leaves(pole[0], inputs).values())
        and not (part.primitive in _POLES_AT_ZERO and is_nonnegative_part(pole[0], inputs))
    }


def _nonzero(x: Symbol) -> Symbol:
    return apply_formula(lambda x: cast(x != 0, x.dtype), x)


def _nan_flag(x: Scalar) -> Scalar:
    return cast(x != x, x.dtype)


def _unwatched(op: Operator) -> Operator:
    """`op` without its delegate, which is to hear of the gradient only, and only once."""
    return (
        op if op.computation_delegate is None else settings.replace(op, computation_delegate=None)
    )


def _is_formula(operation: Operation) -> bool:
    is_elementwise = isinstance(operation.operator, ElementwiseOperator)
    return (
        is_elementwise
        and len(operation.outputs) == 1
        and settings.has_our_gradient(operation.operator)
    )


def _is_cheap(operation: Operation) -> bool:
    """Whether it is a formula, or only moves, picks or adds up elements."""
    op = operation.operator
    if isinstance(op, _PRODUCTS) or not settings.has_our_gradient(op):
        return False
    return op._moves_elements or isinstance(op, _MOVING_OR_ADDING) or _is_formula(operation)


def _is_quadratic(operation: Operation) -> bool:
    """Whether it is a product that may be a squared norm.

    That rules out a weight times one computed value, as in a network's layer, unless that value is
    a square.
    """
    if not isinstance(operation.operator, _PRODUCTS) or not settings.has_our_gradient(
        operation.operator
    ):
        return False
    computed = [x for x in operation.inputs if not is_stored(x)]
    return len(computed) >= min(len(operation.inputs), 2) or any(map(is_square, computed))


def _may_flatten(part: Scalar, varying: Collection[Scalar]) -> bool:
    """Whether the slope of `part` can be 0 with respect to an operand in `varying`."""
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
    """The parts of a formula that its derivative goes through.

    It skips the condition of a `where`, and the value of a `guided`, whose guide stands in for it.
    """
    reached = {root}
    for part in reversed(parts := ordered([root])):
        if part in reached:
            reached.update(part.args[1:] if part.primitive in ("guided", "where") else part.args)
    return [part for part in parts if part in reached]
