"""The pseudoinverse, whose gradient does not go through singular vectors, and so holds at ties."""

from __future__ import annotations

from typing import TYPE_CHECKING

from serrano_py.core.assumptions import is_less
from serrano_py.core.operator import Gradients, Symbols
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.linalg.base import NOISE, largest, where

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class PseudoinverseOperator(Composite):
    """The pseudoinverse of `a`, given its thin SVD and which of the singular values to keep.

    The whole gradient goes to `a`.
    """

    def infer(self, a: TensorSpec, *factors: TensorSpec) -> list[TensorSpec]:
        return [a.with_dims([*a.dims[:-2], a.dims[-1], a.dims[-2]])]

    def compose(self, a: Symbol, u: Symbol, s: Symbol, vh: Symbol, kept: Symbol) -> list[Symbol]:
        return [(vh.mT * where(kept, 1 / s, 0)[..., None, :]) @ u.mT]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (a, *factors), (p,), (g,) = inputs, outputs, upstream
        # Golub and Pereyra's formula, for a constant rank:
        #   dP = -P dA P + P P' dA' (I - A P) + (I - P A) dA' P' P
        product = TripleProductOperator()
        beyond_range = product(g.mT - product(a, p, g.mT), p, p.mT)
        in_null_space = product(p.mT, p, g.mT - product(g.mT, p, a))
        total = beyond_range + in_null_space - product(p.mT, g, p.mT)
        return [total + _for_dropped_values(g, *factors), *[None] * len(factors)]


class TripleProductOperator(Composite):
    """a @ b @ c, where a and c have one shape and b has its transpose.

    Either pair gives a square, and for 100,000 x 5 only one of the two fits in memory. Which one
    may be known only when a plan is made, so until then this stays one node, in gradients too.
    """

    def compose(self, a: Symbol, b: Symbol, c: Symbol) -> list[Symbol]:
        rows, columns = a.spec.dims[-2:]
        if (is_wide := is_less(rows, columns)) is None:
            is_wide = isinstance(rows, int)  # an open axis is likely the longer one
        return [(a @ b) @ c if is_wide else a @ (b @ c)]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (a, b, c), (g,), product = (x.mT for x in inputs), upstream, TripleProductOperator()
        return [product(g, c, b), product(a, g, c), product(b, a, g)]


def _for_dropped_values(g: Symbol, u: Symbol, s: Symbol, vh: Symbol, kept: Symbol) -> Symbol:
    """What the formula lacks where a singular value was dropped although it is not 0.

    In the bases of the singular vectors, a kept value x and a dropped one y couple the two elements
    of their pair by 1 / (x² - y²) and y / (x (x² - y²)). The formula has these for y = 0.
    """
    row, is_kept = s[..., None, :], kept[..., None]
    is_pair = is_kept & ~is_kept.mT & (row > NOISE * largest(row))
    x, y = where(is_pair, row.mT, 1), where(is_pair, row, 0)
    # Vectors in no pair are masked, so that a second derivative sees that their ties do no harm.
    is_paired = (is_pair | is_pair.mT).any(-1, keepdims=True)
    u, vh = where(is_paired.mT, u, 0), where(is_paired, vh, 0)
    across = (y / x) / (x - y) / (x + y)
    along, inner = across * (y / x), u.mT @ g.mT @ vh.mT
    return u @ ((along + along.mT) * inner + (across + across.mT) * inner.mT) @ vh
