"""Joining the nodes of a trace into as few kernels as possible.

There is one mechanism, substitution. Elementwise nodes of one shape become one formula, and so do
the reductions over the last axis between them: that is all a softmax or a layer norm is, however
its exporter spelt it. A formula then joins the product, convolution or pooling before it as its
epilogue, and a softmax between two products makes attention. Nothing is recognised by its looks,
so a graph that merely resembles one of these still computes exactly what it says.

The nodes are visited from the last to the first. Each one that is not yet in a group becomes the
root of one, which then grows backwards over the producers that may join it.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from serrano_py.compiler.fused import (
    FusedAttentionOperator,
    FusedByteMatMulOperator,
    FusedMatMulOperator,
    FusedWindowOperator,
    Windowed,
)
from serrano_py.compiler.rewrites.matching import before_regrouping
from serrano_py.compiler.trace import Trace
from serrano_py.core.dtypes import FLOAT32, FLOAT64, DType
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dims
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.integer_products import ByteMatMulOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.reductions import (
    ReduceMaxOperator,
    ReduceMeanOperator,
    ReduceSumOperator,
    Reduction,
)
from serrano_py.scalar.expression import FUNCTIONS, Scalar, argument, ordered, unary

# Limits on one formula. Compile time grows faster than a kernel does, so its *weight* is capped:
# one for each operation, and more for a function such as exp. Each operand holds a register or two.
_HEAVIEST = 160
_FUNCTION_WEIGHT = 16
_MOST_OPERANDS = 14

_ROW_PRIMITIVES = {
    ReduceSumOperator: "row_sum",
    ReduceMeanOperator: "row_mean",
    ReduceMaxOperator: "row_max",
}


@dataclass(eq=False)
class FusedNode:
    """What one kernel computes, and the nodes of the trace that it stands for."""

    operator: Operator
    inputs: Sequence[Symbol]
    outputs: Sequence[Symbol]
    members: Sequence[Operation]


@dataclass(eq=False)
class _Group:
    """Nodes that become one formula, which runs where the last of them stood."""

    root: Operation
    members: set[Operation] = field(default_factory=set)
    inputs: dict[Symbol, None] = field(default_factory=dict)
    outputs: list[Symbol] = field(default_factory=list)
    weight: int = 0

    @property
    def dims(self) -> Dims:
        return self.root.outputs[0].spec.dims

    def reduces(self, kind: type[Reduction] = Reduction) -> bool:
        return any(isinstance(member.operator, kind) for member in self.members)

    def formula(self, first: Symbol | None) -> tuple[tuple[Scalar, ...], list[Symbol]]:
        """The outputs' expressions, and the inputs that they read after `first`."""
        others = [x for x in self.inputs if x is not first]
        arguments = others if first is None else [first, *others]
        values = {x: argument(index, x.dtype) for index, x in enumerate(arguments)}
        for member in sorted(self.members, key=_position):
            op, operands = member.operator, [values[x] for x in member.inputs]
            if isinstance(op, FormulaOperator):
                values.update(zip(member.outputs, op._on_elements(operands), strict=True))
            else:
                values[member.outputs[0]] = unary(_ROW_PRIMITIVES[type(op)], *operands)  # type: ignore[index]
        return tuple(values[y] for y in self.outputs), others


def fuse(
    trace: Trace,
    operations: Sequence[Operation],
    kept: Collection[Symbol],
    supported: Callable[[DType], bool],
) -> list[FusedNode]:
    """`operations` as nodes, in an order in which they can run. The `kept` values are stored."""
    return _Fuser(trace, operations, kept, supported).nodes()


class _Fuser:
    def __init__(
        self,
        trace: Trace,
        operations: Sequence[Operation],
        kept: Collection[Symbol],
        supported: Callable[[DType], bool],
    ) -> None:
        self.trace, self.operations, self.kept, self.supported = trace, operations, kept, supported
        self.live = set(operations)
        #: The position at which each node that has been dealt with runs.
        self.placed: dict[Operation, int] = {}

    def nodes(self) -> list[FusedNode]:
        found = []
        for operation in reversed(self.operations):
            if operation not in self.placed:
                found.append(self._node(operation))
                self.placed |= dict.fromkeys(found[-1].members, operation.position)
        return found[::-1]

    def _node(self, root: Operation) -> FusedNode:
        if self._is_product(root):
            (y,) = root.outputs
            return self._product(root, (argument(0, y.dtype),), [], [y], [])
        if not self._is_formula(root):
            return FusedNode(root.operator, root.inputs, root.outputs, [root])
        group = self._grow(root)
        product = self._product_for_epilogue(group)
        roots, others = group.formula(product.outputs[0] if product else None)
        members = sorted(group.members, key=_position)
        if product is None:
            return FusedNode(FormulaOperator(roots, group.dims), others, group.outputs, members)
        return self._product(product, roots, others, group.outputs, members)

    def _product(
        self,
        product: Operation,
        epilogue: tuple[Scalar, ...],
        others: list[Symbol],
        outputs: list[Symbol],
        members: list[Operation],
    ) -> FusedNode:
        """`product` with the `epilogue` of these `members`; as attention, if it ends one."""
        members = [product, *members]
        if isinstance(product.operator, Windowed):
            fused = FusedWindowOperator(product.operator, epilogue)
            return FusedNode(fused, [*product.inputs, *others], outputs, members)
        if type(product.operator) is ByteMatMulOperator:
            inputs = [*product.inputs, *others]
            return FusedNode(FusedByteMatMulOperator(epilogue), inputs, outputs, members)
        if (found := self._softmax_before(product)) is None:
            return FusedNode(
                FusedMatMulOperator(epilogue), [*product.inputs, *others], outputs, members
            )
        scores, softmax = found
        (weights,), masks = softmax.formula(scores.outputs[0])
        keys, for_keys, key_chain = self._before_prologue(scores, product)
        values, for_values, value_chain = self._before_prologue(product, product)
        joins = self._joined_heads(
            [(keys, key_chain[0]), (values, value_chain[0])], scores, product
        )
        keys, values = [each.inputs[0] for each in joins] or (keys, values)
        return FusedNode(
            FusedAttentionOperator(
                weights, len(masks), epilogue, bool(joins), (for_keys, for_values)
            ),
            [scores.inputs[0], keys, values, *masks, *others],
            outputs,
            [
                *joins,
                *value_chain[:-1],
                *key_chain,
                *sorted(softmax.members, key=_position),
                *members,
            ],
        )

    def _before_prologue(
        self, reader: Operation, root: Operation
    ) -> tuple[Symbol, Scalar, list[Operation]]:
        """The right operand of the product `reader`, as attention reads it.

        That is a stored value, a formula to apply to each of its elements (the identity, unless a
        rewrite marked a prologue), and the nodes that lead from that value up to `reader`.
        """
        x = reader.inputs[1]
        if x in self.trace.prologues and (made := self._only_for(x, reader, root)):
            assert isinstance(made.operator, FormulaOperator)
            return made.inputs[0], made.operator.roots[0], [made, reader]
        return x, argument(0, x.dtype), [reader]

    def _only_for(self, x: Symbol, reader: Operation, root: Operation) -> Operation | None:
        """The node that makes `x`, if only `reader` reads it, once, and it may join `root`."""
        made = x.operation
        reads = [each for each in self._readers(x) for y in each.inputs if y is x]
        is_own = made in self.live and x not in self.kept and reads == [reader]
        return made if made is not None and is_own and self._is_free(made, root) else None

    def _joined_heads(
        self, sides: list[tuple[Symbol, Operation]], scores: Operation, product: Operation
    ) -> list[Operation]:
        """The reshapes that attention can skip. `sides` are the keys and values, with readers.

        In grouped-query attention, a broadcast repeats each KV head and a reshape merges the new
        axis with that of the heads. That reshape is a copy, so the kernel reads the broadcast.
        """
        joins, batch = [], product.outputs[0].spec.dims[:-2]
        if any(x.spec.dims[:-2] != batch for x in (*scores.inputs, *product.inputs)):
            return []
        for x, reader in sides:
            if before_regrouping(x, 2) is None:
                return []
            if (made := self._only_for(x, reader, product)) is None:
                return []
            joins.append(made)
        keys, values = (each.inputs[0].spec.dims[:-2] for each in joins)
        return joins if keys == values else []

    def _grow(self, root: Operation) -> _Group:
        """The largest group that ends in `root`."""
        group, queue, seen = _Group(root), [(0, root)], {root}
        while queue:
            # Latest first: by the time that a node is tried, all its readers have been.
            _, candidate = heapq.heappop(queue)
            if candidate is not root and not self._may_join(candidate, group):
                continue
            group.members.add(candidate)
            group.weight += _weight(candidate)
            group.outputs += [y for y in candidate.outputs if self._leaves(y, group)]
            for y in candidate.outputs:
                group.inputs.pop(y, None)
            group.inputs |= dict.fromkeys(candidate.inputs)
            for x in candidate.inputs:
                if x.operation in self.live and x.operation not in seen:
                    seen.add(x.operation)
                    heapq.heappush(queue, (-x.operation.position, x.operation))
        return group

    def _may_join(self, candidate: Operation, group: _Group) -> bool:
        if not self._is_free(candidate, group.root):
            return False
        dims, own = group.dims, candidate.outputs[0].spec.dims
        if self._is_formula(candidate):
            # What is broadcast is computed apart, once, unless it is one number for each row.
            fitting = own == dims or (bool(dims) and own == (*dims[:-1], 1))
        else:
            fitting = _is_row_reduction(candidate) and candidate.inputs[0].spec.dims == dims
        if not fitting:
            return False
        if any(self._first_outside(y, group) <= group.root.position for y in candidate.outputs):
            return False  # the group runs too late for one of the candidate's other readers
        operands = len(group.inputs) + len(group.outputs) + len(candidate.inputs)
        if group.weight + _weight(candidate) > _HEAVIEST or operands > _MOST_OPERANDS:
            self.trace.missed("elementwise fusion", "the formula would be too large", candidate)
            return False
        return True

    def _products_read_by(self, group: _Group) -> dict[Operation, str | None]:
        """Latest first, each with the reason why its kernel cannot compute `group`, if any."""
        products = [
            x.operation
            for x in group.inputs
            if x.operation in self.live
            and self._is_product(x.operation)
            and self._is_free(x.operation, group.root)
        ]
        products.sort(key=_position, reverse=True)
        return {each: self._obstacle(each.outputs[0], group) for each in products}

    def _obstacle(self, product: Symbol, group: _Group) -> str | None:
        """Why `group` cannot be computed element for element with `product`, and replace it."""
        if product.spec.dims != group.dims:
            return "the formula broadcasts the product to a larger shape"
        if self._leaves(product, group):
            return "the product is an output, or has readers in several steps"
        if any(y.spec.dims != group.dims for y in group.outputs):
            return "another step reads a value that the formula has for each row"
        return None

    def _product_for_epilogue(self, group: _Group) -> Operation | None:
        """The product whose kernel computes `group` on each tile of its result, if one can."""
        chosen = None
        for product, reason in self._products_read_by(group).items():
            if group.reduces():
                reason = "the formula reduces whole rows, and a tile has only a part of each"
            elif reason is None and chosen is not None:
                reason = "the formula is the epilogue of another product"
            if reason is None:
                chosen = product
            else:
                self.trace.missed("epilogue fusion", reason, product)
        return chosen

    def _softmax_before(self, product: Operation) -> tuple[Operation, _Group] | None:
        """The product of the scores and their softmax, if those and `product` make attention."""
        weights, values = product.inputs
        root = weights.operation
        if values in self.trace.constant_exprs:  # a linear layer, whose weight is better packed
            return None
        if root not in self.live or not (self._is_formula(root) and self._is_free(root, product)):
            return None
        softmax = self._grow(root)
        candidates = self._products_read_by(softmax) if softmax.reduces() else {}
        # The latest that can be fused, or else the latest, to say why it cannot.
        scores = min(candidates, key=lambda each: candidates[each] is not None, default=None)
        if scores is None or type(scores.operator) is not MatMulOperator:
            return None
        if reason := candidates[scores] or self._obstacle_to_attention(scores, softmax, product):
            self.trace.missed("attention fusion", reason, product)
            return None
        return scores, softmax

    def _obstacle_to_attention(
        self, scores: Operation, softmax: _Group, product: Operation
    ) -> str | None:
        weights, values = product.inputs
        if not softmax.reduces(ReduceMaxOperator):
            return "the formula between the products takes no row's maximum, as a softmax does"
        is_shared = weights is values or weights in self.kept or self._readers(weights) != [product]
        if is_shared or len(softmax.outputs) > 1:
            return "the softmax, or a part of it, is an output or has another reader"
        if weights.spec.dims[:-1] != product.outputs[0].spec.dims[:-1]:
            return "the softmax is broadcast over several stacks of values"
        if scores.inputs[1] in self.trace.constant_exprs:
            return "the keys are a weight, which is packed ahead of the runs instead"
        if scores.outputs[0].dtype != values.dtype:
            return "the scores and the values differ in type"
        return None

    def _readers(self, y: Symbol) -> list[Operation]:
        return [reader for reader in y.readers if reader in self.live]

    def _first_outside(self, y: Symbol, group: _Group) -> float:
        """The position at which `y` is first needed outside `group`."""
        outside = (reader for reader in self._readers(y) if reader not in group.members)
        return min((self.placed.get(each, each.position) for each in outside), default=math.inf)

    def _leaves(self, y: Symbol, group: _Group) -> bool:
        """Whether `y` is needed outside `group`, and so must be stored."""
        return y in self.kept or self._first_outside(y, group) < math.inf

    def _is_free(self, candidate: Operation, root: Operation) -> bool:
        """Whether `candidate` may run in the step of `root`."""
        if candidate not in self.trace.origins:  # sizes that an earlier segment handed on
            return False
        a, b = self.trace.origins[candidate], self.trace.origins[root]
        apart = a is not b and (a in self.trace.pinned or b in self.trace.pinned)
        return candidate not in self.placed and not apart and a.is_backward == b.is_backward

    def _is_formula(self, operation: Operation) -> bool:
        op = operation.operator
        return (
            type(op) is FormulaOperator
            and op.shape is not None
            and all(
                self.supported(part.dtype) and part.primitive != "position"
                for part in ordered(op.roots)
            )
        )

    def _is_product(self, operation: Operation) -> bool:
        """Whether the kernel of `operation` can take an epilogue."""
        op = operation.operator
        if type(op) is ByteMatMulOperator:
            return True
        is_windowed = isinstance(op, Windowed) and operation not in self.trace.as_written
        return (is_windowed or type(op) is MatMulOperator) and _is_wide_float(operation.outputs[0])


def _position(operation: Operation) -> int:
    return operation.position


def _is_wide_float(x: Symbol) -> bool:
    return x.dtype in (FLOAT32, FLOAT64)


def _is_row_reduction(operation: Operation) -> bool:
    op, x = operation.operator, operation.inputs[0] if len(operation.inputs) == 1 else None
    return (
        x is not None
        and type(op) in _ROW_PRIMITIVES
        and isinstance(op, Reduction)
        and op.axes == (x.ndim - 1,)
        and _is_wide_float(x)
    )


def _weight(operation: Operation) -> int:
    op = operation.operator
    parts = ordered(op.roots) if isinstance(op, FormulaOperator) else []
    return 1 + sum(_FUNCTION_WEIGHT if p.primitive in FUNCTIONS else bool(p.args) for p in parts)
