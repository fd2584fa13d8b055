"""Faster, slightly less accurate forms for float32. Other dtypes get the exact ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from serrano_py.core.dtypes import FLOAT32
from serrano_py.operators.elementwise import ElementwiseOperator
from serrano_py.operators.normalization import SoftmaxOperator
from serrano_py.scalar.expression import Scalar, node, rewrite, unary

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def approximated(roots: Sequence[Scalar]) -> tuple[Scalar, ...]:
    """`roots` with the fast form of each float32 exp, tanh and erf."""

    def swap(old: Scalar, args: tuple[Scalar, ...]) -> Scalar | None:
        is_slow = old.primitive in ("exp", "tanh", "erf") and old.dtype == FLOAT32
        return node(f"fast_{old.primitive}", args, FLOAT32) if is_slow else None

    return rewrite(roots, swap)


class FastFunction(ElementwiseOperator):
    primitive: ClassVar[str]

    def formula(self, x: Scalar) -> Scalar:
        return unary(self.primitive, x)

    def _on_elements(self, operands: Sequence[Any]) -> tuple[Scalar, ...]:
        exact = super()._on_elements(operands)
        if operands[0].dtype != FLOAT32:
            return exact
        fast = unary(f"fast_{self.primitive}", operands[0])
        return (fast.astype(exact[0].dtype),)


class FastExpOperator(FastFunction):
    """e ** x, within a relative error of 3e-6 from -87 to 88."""

    primitive = "exp"


class FastTanhOperator(FastFunction):
    """The hyperbolic tangent, within 3e-6 and never outside [-1, 1]."""

    primitive = "tanh"


class FastErfOperator(FastFunction):
    """The error function, within 3e-6 and never outside [-1, 1]."""

    primitive = "erf"


class FastSoftmaxOperator(SoftmaxOperator):
    """The softmax along `axis`, with the fast exponential."""

    def compose(self, x: Symbol) -> list[Symbol]:
        if x.dtype != FLOAT32:
            return super().compose(x)
        weights = FastExpOperator()(self.below_maximum(x))
        return [weights / self.total(weights)]
