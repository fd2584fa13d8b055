"""The operators that fusion makes of formulas and products. No graph or trace holds one."""

from __future__ import annotations

from typing import TypeAlias, Unpack

from serrano_py.core.operator import Options
from serrano_py.core.sizes import Dims
from serrano_py.graph.symbol import Symbol
from serrano_py.operators import reductions
from serrano_py.operators.composite import Composite
from serrano_py.operators.convolution import CorrelateOperator
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.integer_products import ByteCorrelateOperator, ByteMatMulOperator
from serrano_py.operators.planes import PlanarOperator
from serrano_py.operators.pooling import WindowReduction
from serrano_py.operators.views import BroadcastOperator
from serrano_py.operators.windows import FoldOperator
from serrano_py.scalar.expression import ROW_REDUCTIONS, Scalar, argument, node, ordered

Convolving: TypeAlias = CorrelateOperator | ByteCorrelateOperator
Windowed: TypeAlias = Convolving | WindowReduction | FoldOperator | PlanarOperator

_REDUCTIONS: dict[str, type[reductions.Reduction]] = {
    "row_sum": reductions.ReduceSumOperator,
    "row_mean": reductions.ReduceMeanOperator,
    "row_prod": reductions.ReduceProdOperator,
    "row_max": reductions.ReduceMaxOperator,
    "row_min": reductions.ReduceMinOperator,
}
_PRIMITIVES = {kind: primitive for primitive, kind in _REDUCTIONS.items()}


def row_reduction(op: reductions.Reduction, x: Scalar) -> Scalar:
    """A reduction of the trace, as a part of a formula whose rows are the axes that it reduces."""
    return node(_PRIMITIVES[type(op)], (x,), x.dtype)


def lookup(table: Scalar, index: Scalar, axis: int) -> Scalar:
    """A gather, as a part of a formula that has the shape of its result.

    The `table` is an argument. So is the `index`, unless it too has the result's shape.
    """
    return node("lookup", (table, index), table.dtype, axis)


class Fused(Composite):
    """Several primitives that one kernel computes. `compose` says what that kernel must equal."""


class FusedFormulaOperator(Fused):
    """A formula that may gather, and whose rows are any run of `axes` of its `shape`."""

    def __init__(
        self,
        roots: tuple[Scalar, ...],
        shape: Dims,
        axes: tuple[int, ...],
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.roots, self.shape, self.axes = roots, shape, axes

    def compose(self, *inputs: Symbol) -> list[Symbol]:
        values: dict[Scalar, Symbol] = {}
        spread = BroadcastOperator(self.shape)
        for part in ordered(self.roots):
            args = [values[arg] for arg in part.args]
            if part.primitive == "argument":
                values[part] = inputs[part.detail]
            elif part.primitive == "lookup":
                index = spread(args[1]) if args[0].ndim == 1 else args[1]
                values[part] = GatherOperator(part.detail)(args[0], index)
            elif part.primitive in ROW_REDUCTIONS:
                values[part] = _REDUCTIONS[part.primitive](self.axes, True)(spread(*args))
            else:
                leaves = tuple(argument(number, x.dtype) for number, x in enumerate(args))
                root = node(part.primitive, leaves, part.dtype, part.detail)
                (values[part],) = inputs[0].record(FormulaOperator([root]), args)
        return [values[root] for root in self.roots]


class FusedMatMulOperator(Fused):
    """The `epilogue` of a @ b and further inputs, applied to each block while it is in cache."""

    def __init__(self, epilogue: tuple[Scalar, ...], **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.epilogue = epilogue

    def compose(self, a: Symbol, b: Symbol, *others: Symbol) -> list[Symbol]:
        return list(a.record(FormulaOperator(self.epilogue), [a @ b, *others]))


class FusedByteMatMulOperator(FusedMatMulOperator):
    """The same of uint8 by int8, whose epilogue reads sums in int32."""

    def compose(self, a: Symbol, b: Symbol, *others: Symbol) -> list[Symbol]:
        return list(a.record(FormulaOperator(self.epilogue), [ByteMatMulOperator()(a, b), *others]))


class FusedAttentionOperator(Fused):
    """The `epilogue` of weights(q @ k) @ v, where only a few rows of weights exist at a time.

    `weights` is whatever formula of whole rows the graph had between its two products, and so
    masks, scales and the softmax mean exactly what they meant unfused. It reads the scores and
    the first `count` further inputs, and the epilogue reads the result and the others.

    With `splits_heads`, k and v have a matrix for each of those of q, but stack them on other axes.
    The `prologues` are formulas of one element, which k and v go through first.
    """

    def __init__(
        self,
        weights: Scalar,
        count: int,
        epilogue: tuple[Scalar, ...],
        splits_heads: bool,
        prologues: tuple[Scalar, Scalar],
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.weights, self.count, self.epilogue = weights, count, epilogue
        self.splits_heads, self.prologues = splits_heads, prologues

    def compose(self, q: Symbol, k: Symbol, v: Symbol, *others: Symbol) -> list[Symbol]:
        k, v = (FormulaOperator([root])(x) for root, x in zip(self.prologues, (k, v), strict=True))
        if self.splits_heads:
            k, v = (x.reshape((*q.lengths[:-2], *x.lengths[-2:])) for x in (k, v))
        weights = FormulaOperator([self.weights])(q @ k, *others[: self.count])
        return FusedMatMulOperator(self.epilogue).compose(weights, v, *others[self.count :])


class FusedWindowOperator(Fused):
    """The `epilogue` of a convolution, a pooling or a fold, and of the inputs after its own."""

    def __init__(
        self, first: Windowed, epilogue: tuple[Scalar, ...], **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.first, self.epilogue = first, epilogue
        inner = first.inner if isinstance(first, PlanarOperator) else first
        self.count = 2 if isinstance(inner, Convolving) else 1

    def compose(self, *inputs: Symbol) -> list[Symbol]:
        own, others = inputs[: self.count], inputs[self.count :]
        return list(own[0].record(FormulaOperator(self.epilogue), [self.first(*own), *others]))
