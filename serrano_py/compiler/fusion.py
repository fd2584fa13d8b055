"""Joining the nodes of a trace into as few kernels as possible.

There is one mechanism, substitution. Elementwise nodes of one shape become one formula, with the
reductions between them (`groups.py`): that is all a softmax or a layer norm is, however its
exporter spelt it. A formula then joins the product, convolution or pooling before it as its
epilogue, and a softmax between two products makes attention. Nothing is recognised by its looks,
so a graph that merely resembles one of these still computes exactly what it says.

The nodes are visited from the last to the first. Each one that is not yet in a group becomes the
root of one, which then grows backwards over the producers that may join it.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from serrano_py.compiler.backend import Backend
from serrano_py.compiler.fused import (
    FusedAttentionOperator,
    FusedByteMatMulOperator,
    FusedFormulaOperator,
    FusedMatMulOperator,
    FusedWindowOperator,
    Windowed,
)
from serrano_py.compiler.groups import Group, Grouper, is_wide_float
from serrano_py.compiler.rewrites.matching import before_regrouping, reads_rows
from serrano_py.compiler.trace import Trace
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dim, Variable, atoms_of, nominal, starts
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.integer_products import ByteCorrelateOperator, ByteMatMulOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.linear import MatMulOperator
from serrano_py.operators.reductions import ReduceMaxOperator, Reduction
from serrano_py.operators.updates import UpdateSliceOperator
from serrano_py.operators.views import ViewOperator
from serrano_py.scalar.expression import Scalar, argument

#: The operators whose kernels can write straight into their region of a concatenation.
_PARTS = (FormulaOperator, FusedFormulaOperator, GatherOperator, ConcatOperator)
#: Each box of a formula that is cut at its inputs' seams is a launch, and may need another kernel.
_FEWEST_PIECEWISE, _MOST_BOXES = 4096, 64
#: Lowering recurses into parts, so a longer chain of concatenations is copied now and then.
_DEEPEST_PARTS = 32
#: The most elements that a concatenation's parts may keep in memory, for each one of its own.
_MOST_HELD = 8
#: What is computed once for each row uses one lane, so a heavy formula is better off on its own.
_HEAVIEST_FOR_EACH_ROW = 40


@dataclass(eq=False)
class FusedNode:
    """What one kernel computes, and the nodes of the trace that it stands for."""

    operator: Operator
    inputs: Sequence[Symbol]
    outputs: Sequence[Symbol]
    members: Sequence[Operation]
    #: The nodes of those inputs that are not stored apart: the pieces that a concatenation has made
    #: in their places, or the concatenations that a formula reads piece by piece.
    parts: dict[Symbol, FusedNode] = field(default_factory=dict)
    #: How many levels of parts it has.
    depth: int = 0


def fuse(
    trace: Trace, operations: Sequence[Operation], kept: Collection[Symbol], backend: Backend
) -> list[FusedNode]:
    """`operations` as nodes, in an order in which they can run. The `kept` values are stored."""
    return _Fuser(trace, operations, kept, backend).nodes(operations)


class _Fuser(Grouper):
    def nodes(self, operations: Sequence[Operation]) -> list[FusedNode]:
        found = []
        for operation in reversed(operations):
            if operation not in self.placed:
                found.append(self._node(operation))
                self.placed |= dict.fromkeys(found[-1].members, operation.position)
        found.reverse()
        return self._without_copies(found) if self.backend.has_general_formulas else found

    def _node(self, root: Operation) -> FusedNode:
        if self._is_product(root):
            (y,) = root.outputs
            return self._product(root, (argument(0, y.dtype),), [], [y], [])
        group = self._best_group(root)
        if group is None:
            return FusedNode(root.operator, root.inputs, root.outputs, [root])
        product = self._product_for_epilogue(group) if group.is_plain else None
        roots, others = group.formula(product.outputs[0] if product else None)
        if product is not None:
            return self._product(product, roots, others, group.outputs, group.in_order)
        if group.is_plain:
            op: Operator = FormulaOperator(roots, group.dims)
        else:
            op = FusedFormulaOperator(roots, group.dims, group.axes)
        return FusedNode(op, others, group.outputs, group.in_order)

    def _best_group(self, root: Operation) -> Group | None:
        """The largest group, unless that would take a formula from a kernel that suits it better.

        An epilogue costs next to nothing. So does one more formula in a kernel that has to read
        each row several times anyway.
        """
        if not self.backend.has_general_formulas:
            return self.grow(root)
        general = self.grow(root, plain=False)
        if general is None:
            return None
        wider = self._with_reductions_before(general)
        if wider and (wider := self._without_rivals(wider)) and len(wider.members) > 1:
            return wider
        if general.is_plain:
            return general
        best = self._without_rivals(general)
        return best if best and len(best.members) > 1 else self.grow(root)

    def _with_reductions_before(self, small: Group) -> Group | None:
        """A light formula of some reductions' results with those, as in a cosine similarity."""
        if small.axes or not small.is_plain or small.weight > _HEAVIEST_FOR_EACH_ROW:
            return None
        for x in small.inputs:
            if x.operation in self.live and isinstance(x.operation.operator, Reduction):
                group = self.grow(small.root, False, x.operation.inputs[0].spec.dims)
                if group is not None and {x.operation, *small.members} <= group.members:
                    return group
        return None

    def _without_rivals(self, general: Group) -> Group | None:
        """`general` less what is better left to a plain group; None if that is its root."""
        reduced = (each.inputs[0] for each in general.members if not self.is_formula(each))
        ends = {x.operation for x in reduced if x.operation in general.members}
        is_whole = general.root.outputs[0].spec.dims == general.dims
        if is_whole and self._is_rival(general.root, general):
            return None
        rivals = {each for each in ends if self._is_rival(each, general)}
        return self.grow(general.root, False, general.dims, rivals) if rivals else general

    def _is_rival(self, end: Operation, general: Group) -> bool:
        """Whether the plain group that ends there would reduce other rows, or be an epilogue."""
        if (plain := self.grow(end)) is None:
            return False
        if plain.reduces():
            return plain.axes != general.axes
        return None in self._products_read_by(plain).values()

    def _without_copies(self, nodes: list[FusedNode]) -> list[FusedNode]:
        """Join concatenations and updates with the nodes that write their pieces, or read them."""
        left, makers = dict.fromkeys(nodes), dict[Symbol, FusedNode]()
        for node in nodes:
            root, members = node.members[-1], set(node.members)
            op = node.operator
            if root in self.trace.as_written or type(op) not in (*_PARTS, UpdateSliceOperator):
                continue
            own = {
                x: makers[x]
                for x, count in Counter(node.inputs).items()
                if x in makers
                and count == 1
                and x not in self.kept
                and makers[x].depth < _DEEPEST_PARTS
                and all(each in members or each not in self.live for each in x.readers)
                and self.trace.provenance.may_share_step(makers[x].members[-1], root)
                and not self.crosses_update(makers[x].inputs, makers[x].members[-1], root)
            }
            if isinstance(op, UpdateSliceOperator):
                node.parts = _filling_window(op, node, own)
            elif type(op) is not ConcatOperator:
                node.parts = _piecewise(node, own)
            elif self._held_by(own.values()) <= _MOST_HELD * nominal(node.outputs[0].spec.size):
                node.parts = own
            parts = [*node.parts.values()]
            node.members = [*(each for part in parts[::-1] for each in part.members), *node.members]
            for part in parts:
                node.depth = max(node.depth, part.depth + 1)
                del left[part]
            if len(node.outputs) == 1 and type(op) in _PARTS:
                makers[node.outputs[0]] = node
        return list(left)

    def _held_by(self, parts: Iterable[FusedNode]) -> int:
        """Roughly how many more elements are in memory if these all wait for their concatenation.

        What they read is then alive together, which would undo the point of working in chunks.
        """
        stored = {self._stored(x) for part in parts for x in part.inputs}
        sizes = [nominal(x.spec.size) for x in stored if x.operation in self.live]
        return sum(sizes) - max(sizes, default=0)

    def _stored(self, x: Symbol) -> Symbol:
        """The value that `x` is a view of, or else `x`."""
        while x.operation in self.live and isinstance(x.operation.operator, ViewOperator):
            x = x.operation.inputs[0]
        return x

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
                *softmax.in_order,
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
        reads = [each for each in self.readers(x) for y in each.inputs if y is x]
        is_own = made in self.live and x not in self.kept and reads == [reader]
        return made if made is not None and is_own and self.is_free(made, root) else None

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

    def _products_read_by(self, group: Group) -> dict[Operation, str | None]:
        """Latest first, each with the reason why its kernel cannot compute `group`, if any."""
        products = [
            x.operation
            for x in group.inputs
            if x.operation in self.live
            and self._is_product(x.operation)
            and self.is_free(x.operation, group.root)
        ]
        products.sort(key=lambda each: each.position, reverse=True)
        return {each: self._obstacle(each.outputs[0], group) for each in products}

    def _obstacle(self, product: Symbol, group: Group) -> str | None:
        """Why `group` cannot be computed element for element with `product`, and replace it."""
        if product.spec.dims != group.dims:
            return "the formula broadcasts the product to a larger shape"
        if self.leaves(product, group):
            return "the product is an output, or has readers in several steps"
        if any(y.spec.dims != group.dims for y in group.outputs):
            return "another step reads a value that the formula has for each row"
        return None

    def _product_for_epilogue(self, group: Group) -> Operation | None:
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

    def _softmax_before(self, product: Operation) -> tuple[Operation, Group] | None:
        """The product of the scores and their softmax, if those and `product` make attention."""
        weights, values = product.inputs
        root = weights.operation
        if values in self.trace.constant_exprs:  # a linear layer, whose weight is better packed
            return None
        if not is_wide_float(weights) or root not in self.live or not self.is_free(root, product):
            return None
        if (softmax := self.grow(root)) is None:
            return None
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
        self, scores: Operation, softmax: Group, product: Operation
    ) -> str | None:
        weights, values = product.inputs
        if not softmax.reduces(ReduceMaxOperator):
            return "the formula between the products takes no row's maximum, as a softmax does"
        is_shared = weights is values or weights in self.kept or self.readers(weights) != [product]
        if is_shared or len(softmax.outputs) > 1:
            return "the softmax, or a part of it, is an output or has another reader"
        if weights.spec.dims[:-1] != product.outputs[0].spec.dims[:-1]:
            return "the softmax is broadcast over several stacks of values"
        if scores.inputs[1] in self.trace.constant_exprs:
            return "the keys are a weight, which is packed ahead of the runs instead"
        if scores.outputs[0].dtype != values.dtype:
            return "the scores and the values differ in type"
        return None

    def _is_product(self, operation: Operation) -> bool:
        """Whether the kernel of `operation` can take an epilogue."""
        op = operation.operator
        if type(op) in (ByteMatMulOperator, ByteCorrelateOperator):
            return True
        if type(op) is MatMulOperator and operation.outputs[0].dtype.kind in "iu":
            return self.trace.options.is_for_cpu and operation not in self.trace.as_written
        is_windowed = isinstance(op, Windowed) and operation not in self.trace.as_written
        return (is_windowed or type(op) is MatMulOperator) and is_wide_float(operation.outputs[0])


def _filling_window(
    op: UpdateSliceOperator, node: FusedNode, makers: dict[Symbol, FusedNode]
) -> dict[Symbol, FusedNode]:
    """The maker of an update's value, if that need not be broadcast to the slice."""
    x, value = node.inputs
    window = op.window(Layout.dense(x.spec.dims)).dims
    ones = (1,) * (len(window) - value.ndim)
    return {value: makers[value]} if value in makers and ones + value.spec.dims == window else {}


def _piecewise(node: FusedNode, makers: dict[Symbol, FusedNode]) -> dict[Symbol, FusedNode]:
    """Those of the `makers` that are concatenations which `node` can read piece by piece."""
    op = node.operator
    if not isinstance(op, FormulaOperator) or reads_rows(op):
        return {}
    if any(
        y.spec.dims != op.shape or nominal(y.spec.size) < _FEWEST_PIECEWISE for y in node.outputs
    ):
        return {}
    parts, seams = {}, defaultdict[int, list[Dim]](list)
    for x, maker in makers.items():
        concat = maker.operator
        if isinstance(concat, ConcatOperator) and not maker.parts and x.spec.dims == op.shape:
            axis = concat.axis % x.ndim
            _, *own = starts([piece.spec.dims[axis] for piece in maker.inputs])
            if _have_steady_order(own, seams[axis]):
                parts[x] = maker
                seams[axis] += own
    return parts if math.prod(len(each) + 1 for each in seams.values()) <= _MOST_BOXES else {}


def _have_steady_order(seams: Sequence[Dim], others: Sequence[Dim]) -> bool:
    """Whether `seams` fall among the `others` in the same way in most runs.

    Each order is a plan of its own, and seams at unrelated open sizes can come in any.
    """
    if not others or {*seams} <= {*others}:
        return True
    atoms = {atom for seam in (*seams, *others) for atom in atoms_of(seam)}
    return sum(isinstance(atom, Variable) for atom in atoms) <= 1
