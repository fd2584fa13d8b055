"""Eigenvalues of symmetric matrices, and singular values, with their vectors.

A vector's derivative divides by the gap between its value and each other one. Where two values tie,
only the space that their vectors span is defined. The term of such a pair is then 0 if the
objective cannot tell the two vectors apart and does not combine them with their values, and NaN
otherwise: see `_Ties`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from serrano_py.core import assumptions
from serrano_py.core.dtypes import Array
from serrano_py.core.operator import Options, Symbols
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.creation import zeros_like
from serrano_py.operators.linalg.base import (
    NOISE,
    MatrixOperator,
    Upstream,
    antisymmetric,
    check_matrices,
    for_lower_triangle,
    largest,
    may_exceed,
    offsets,
    scale_of,
    side_of,
    where,
    wide,
)
from serrano_py.operators.linalg.lapack import finite
from serrano_py.operators.small_types import limits_of

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class Coupling(NamedTuple):
    """Masks of the elements that an objective combines: values with vectors, and the reverse."""

    #: One for each node that gives the values.
    values: Sequence[Symbol]
    #: One for each result that holds vectors, or None if none of it is.
    vectors: Sequence[Symbol | None]
    #: For each of those too, a gradient that is arbitrary where the objective combines the vectors
    #: with anything else that varies, such as their matrix. It is empty if that happens nowhere.
    probes: Sequence[Symbol]


class Spectrum(MatrixOperator):
    """The values, and if asked their `vectors`. All are NaN for a matrix that is not finite.

    With `in_loop`, small matrices go to Jacobi's method on kernels, whose vectors may have other
    signs than LAPACK's. That is a setting, and no choice of the compiler's, because a loop's
    gradient computes the vectors again and must get the same ones.
    """

    #: The result of the analysis in `graph/coupling.py`, for `gradient` to read.
    _coupling = Coupling((), (), ())

    def __init__(self, vectors: bool, in_loop: bool = False, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.vectors, self.in_loop = bool(vectors), bool(in_loop)

    @staticmethod
    def values_among(outputs: Sequence[Symbol]) -> Symbol:
        """The values among the outputs: alone, before the eigenvectors, or between U and Vh."""
        return outputs[(len(outputs) - 1) // 2]

    def _other_signs_of_use(self) -> Sequence[Symbol]:
        return [*map(wide, [*self._coupling.values, *self._coupling.probes])]


class EighOperator(Spectrum):
    """The rising eigenvalues of a symmetric matrix, from its lower triangle, and their vectors."""

    def infer(self, a: TensorSpec) -> list[TensorSpec]:
        dims = [*a.dims[:-2], *[side_of(a)] * 2]
        return [a.with_dims(dims[:-1]), a.with_dims(dims)][: 1 + self.vectors]

    def lapack(self, a: Array) -> Sequence[Any]:
        lower = finite(np.tril(a))
        return np.linalg.eigh(lower) if self.vectors else [np.linalg.eigvalsh(lower)]

    def adjoint(self, inputs: Symbols, outputs: Symbols, upstream: Upstream) -> Sequence[Symbol]:
        if not self.vectors:
            outputs, upstream = list(EighOperator(True, self.in_loop)(*inputs)), [*upstream, None]
        v, (for_values, for_v) = wide(outputs[1]), upstream
        left = zeros_like(v) if for_values is None else v * for_values[..., None, :]
        if for_v is not None:
            probes = [*map(wide, self._coupling.probes)]
            ties = _Ties(outputs[0], for_values, [for_v], probes, self._coupling)
            left = left + v @ ties.over_gaps(lambda g: antisymmetric(v.mT @ g), -1)
        return [for_lower_triangle(left @ v.mT)]


class SVDOperator(Spectrum):
    """The falling singular values, or U, those and Vh. With `full`, U and Vh are square."""

    def __init__(
        self, vectors: bool, in_loop: bool = False, full: bool = False, **options: Unpack[Options]
    ) -> None:
        super().__init__(vectors, in_loop, **options)
        self.full = bool(full)

    def infer(self, a: TensorSpec) -> list[TensorSpec]:
        check_matrices(a)
        *batch, rows, columns = a.dims
        rank = assumptions.minimum(rows, columns)
        u = a.with_dims([*batch, rows, rows if self.full else rank])
        vh = a.with_dims([*batch, columns if self.full else rank, columns])
        s = a.with_dims([*batch, rank])
        return [u, s, vh] if self.vectors else [s]

    def lapack(self, a: Array) -> Sequence[Any]:
        return (
            np.linalg.svd(finite(a), self.full) if self.vectors else [np.linalg.svdvals(finite(a))]
        )

    def adjoint(self, inputs: Symbols, outputs: Symbols, upstream: Upstream) -> Sequence[Symbol]:
        (a,) = inputs
        if not self.vectors:
            outputs, upstream = list(SVDOperator(True, self.in_loop)(a)), [None, *upstream, None]
        (u, s, vh), (for_u, for_s, for_vh) = outputs, upstream
        u, v, for_v = wide(u), wide(vh).mT, None if for_vh is None else for_vh.mT
        if self.full and may_exceed(a, -2):
            u, for_u = _thin(u, for_u, s)
        if self.full and may_exceed(a, -1):
            v, for_v = _thin(v, for_v, s)
        left = zeros_like(u) if for_s is None else u * for_s[..., None, :]
        if for_u is None and for_v is None:
            return [left @ v.mT]

        for_u, for_v = (zeros_like(x) if g is None else g for x, g in ((u, for_u), (v, for_v)))
        probes = [
            (g.mT if is_vh else g)[..., : s.lengths[-1]]
            for is_vh, g in enumerate(map(wide, self._coupling.probes))
        ]
        ties = _Ties(s, for_s, [for_u, for_v], probes, self._coupling)
        together = ties.over_gaps(lambda g, h: antisymmetric(u.mT @ g + v.mT @ h), -1)
        apart = ties.over_gaps(lambda g, h: antisymmetric(u.mT @ g - v.mT @ h), +1)
        left = left + u @ (together + apart)
        # The vectors of the longer side can also leave the space that they span.
        if may_exceed(a, -2):
            left = left + ties.over_values(lambda g, _: g - u @ (u.mT @ g))
        total = left @ v.mT
        if may_exceed(a, -1):
            total = total + u @ ties.over_values(lambda _, h: h - v @ (v.mT @ h)).mT
        return [total]


def _thin(basis: Symbol, g: Symbol | None, s: Symbol) -> tuple[Symbol, Symbol | None]:
    """The columns of a square `basis` that have a singular value, and the gradient for those.

    The other columns must stay orthogonal to them. Among themselves they are any basis that LAPACK
    likes, so an objective that can tell those apart has no gradient.
    """
    rank = s.lengths[-1]
    first, last = basis[..., :rank], basis[..., rank:]
    if g is None:
        return first, None
    for_last = g[..., rank:]
    is_arbitrary = largest(antisymmetric(last.mT @ for_last)) > _rounding(s) * largest(g)
    return first, where(is_arbitrary, math.nan, g[..., :rank] - last @ (for_last.mT @ first))


def _epsilon(x: Symbol) -> float:
    return float(limits_of(x.dtype).eps)


def _rounding(x: Symbol) -> float:
    """A relative threshold, well above the rounding error of terms that cancel in `x`'s type."""
    return math.sqrt(_epsilon(x))


class _Ties:
    """Dividing a term of the vectors' gradient by something that is 0 at a tie.

    There the term is 0 if its numerator vanishes whatever the values are, as for a projector or for
    U @ Vh. For V f(w) V' the numerator vanishes only with the gap, and the limit of the quotient is
    a second derivative of the objective, which no gradient shows. So where the objective combines
    the tied vectors with their values the term is NaN, like that of one arbitrary vector.

    Values also count as tied if they are so close that the quotient would be rounding error.

    A numerator is given as a linear function of the vectors' `grads`, to be tried on the `probes`.
    """

    def __init__(
        self,
        values: Symbol,
        for_values: Symbol | None,
        grads: Sequence[Symbol],
        probes: Sequence[Symbol],
        coupling: Coupling,
    ) -> None:
        self._grads, self._probes = grads, probes
        self._values, self._epsilon = wide(values)[..., None, :], _epsilon(values)
        self._count = values.lengths[-1]
        self._noise = NOISE * largest(self._values)
        first, *others = (abs(g).max(-2, keepdims=True, initial=0) for g in grads)
        self._sizes = sum(others, first)
        self._negligible = _rounding(values) * largest(self._sizes)
        #: The least that the whole gradient is measured against.
        self._scale = largest(self._sizes) / scale_of(self._values)
        if for_values is not None:
            self._scale += largest(for_values[..., None, :])

        # The vectors are the columns of the first result, and the rows of Vh.
        nothing = zeros_like(self._values) != 0
        of_values = (mask[..., None, :] for mask in coupling.values)
        of_vectors = (
            mask.any(axis)[..., None, : self._count]
            for mask, axis in zip(coupling.vectors, (-2, -1), strict=False)
            if mask is not None
        )
        self._coupled = [reduce(or_, masks, nothing) for masks in (of_values, of_vectors)]

    def over_gaps(self, term: Callable[..., Symbol], sign: int) -> Symbol:
        """Each element (i, j) over value j plus `sign` times value i. The diagonal is 0."""
        numerator = term(*self._grads)
        gaps, is_own = self._values + sign * self._values.mT, offsets(numerator) == 0
        # A gap should have a few right digits. But many values have some close pairs by chance,
        # and each pair is then a smaller part of the gradient, so the bounds shrink with the count.
        count = gaps.graph.lift(self._count).astype(gaps.dtype)
        share = np.maximum(8 * self._epsilon, 4 * self._epsilon ** (2 / 3) / count)
        is_tie = abs(gaps) <= self._noise + share * abs(self._values)
        is_tie = is_own | is_tie | is_tie.mT
        # Rounding leaves an error in the numerator too, which the gap must not magnify too much.
        scale = self._scale + largest(where(is_tie, 0, numerator / where(is_tie, 1, gaps)))
        error = self._epsilon * (self._sizes + self._sizes.mT)
        is_tie |= error > math.sqrt(self._epsilon) * count * scale * abs(gaps)
        values, vectors = (mask | mask.mT for mask in self._coupled)
        return self._quotient(numerator, gaps, is_tie, is_own, self._probed(term, values & vectors))

    def over_values(self, term: Callable[..., Symbol]) -> Symbol:
        """Each column over its value. A square gives 0."""
        numerator = term(*self._grads)
        is_square = numerator.graph.lift(numerator.lengths[-2] == numerator.lengths[-1])
        is_zero, (values, vectors) = is_square | (self._values <= self._noise), self._coupled
        is_coupled = self._probed(term, values & vectors)
        return self._quotient(numerator, self._values, is_zero, is_square, is_coupled)

    def _probed(self, term: Callable[..., Symbol], is_coupled: Symbol) -> Symbol:
        """`is_coupled`, and the elements of the term that do not vanish for the probes."""
        if not self._probes:
            return is_coupled
        size = sum(map(largest, self._probes), start=0.0)
        return is_coupled | ~(abs(term(*self._probes)) <= math.sqrt(self._epsilon) * size)

    def _quotient(
        self, a: Symbol, b: Symbol, is_tie: Symbol, is_absent: Symbol, is_coupled: Symbol
    ) -> Symbol:
        is_harmless = is_absent | (~is_coupled & (abs(a) <= self._negligible))
        return where(is_tie, where(is_harmless, 0.0, math.nan), a / where(is_tie, 1, b))
