"""Matrix products."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

import numpy as np

from serrano_py.core.assumptions import all_fit, broadcast, fits, show
from serrano_py.core.dtypes import Array, promoted, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.sizes import product
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.elementwise import real

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class MatMulOperator(Operator):
    """a @ b, as in NumPy: leading axes broadcast, and a vector is a row or a column."""

    def infer(self, a: TensorSpec, b: TensorSpec) -> list[TensorSpec]:
        def refuse(reason: str) -> InputError:
            return InputError(f"cannot multiply {show(a.dims)} by {show(b.dims)}: {reason}.")

        if not a.ndim or not b.ndim:
            raise refuse("a scalar is not a matrix")
        left, right = a.dims[-1], b.dims[-min(b.ndim, 2)]
        if not fits(left, right):
            raise refuse(f"the inner sizes {show(left)} and {show(right)} differ")
        try:
            batch = broadcast(a.dims[:-2], b.dims[:-2])
        except InputError:
            raise refuse("the leading axes do not broadcast") from None
        columns = b.dims[-1:] if b.ndim > 1 else ()
        return [TensorSpec(batch + a.dims[-2:-1] + columns, promoted(a.dtype, b.dtype))]

    def forward(self, a: Array, b: Array) -> list[Array]:
        return [np.matmul(a, b, dtype=widened(promoted(a.dtype, b.dtype)))]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        (a, b), (g,) = inputs, upstream
        right, g = (b[:, None], g[..., None]) if b.ndim == 1 else (b, g)
        left, g = (a[None], g[..., None, :]) if a.ndim == 1 else (a, g)
        # If one matrix is shared by a whole batch, its gradient is one product over all the batch's
        # rows, and not a sum of many products.
        for_b = _rows(left).T @ _rows(g) if right.ndim == 2 else left.mT @ g
        return [g @ right.mT, for_b[:, 0] if b.ndim == 1 else for_b]


def _rows(x: Symbol) -> Symbol:
    return x.reshape((product(x.lengths[:-1]), x.lengths[-1]))


class GemmOperator(Composite):
    """alpha * a @ b + beta * c, of matrices that may be transposed first."""

    def __init__(
        self,
        alpha: float = 1.0,
        beta: float = 1.0,
        transpose_a: bool = False,
        transpose_b: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.alpha, self.beta = real(alpha, "alpha"), real(beta, "beta")
        self.transpose_a, self.transpose_b = bool(transpose_a), bool(transpose_b)

    def compose(self, a: Symbol, b: Symbol, c: Symbol | None = None) -> list[Symbol]:
        if a.ndim != 2 or b.ndim != 2:
            raise InputError(f"takes matrices, not {show(a.spec.dims)} and {show(b.spec.dims)}.")
        y = widen(a.T if self.transpose_a else a) @ widen(b.T if self.transpose_b else b)
        dims = y.spec.dims
        if self.alpha != 1:
            y = y * self.alpha
        if c is not None and self.beta != 0:
            y = y + (c if self.beta == 1 else c * self.beta)
            if not all_fit(y.spec.dims, dims):
                raise InputError(f"cannot add {show(c.spec.dims)} to a product of {show(dims)}.")
        return [y.astype(a.dtype)]
