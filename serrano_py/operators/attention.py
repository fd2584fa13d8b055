"""Scaled dot-product attention. The compiler fuses its parts into one kernel."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Unpack

from serrano_py.core.assumptions import all_fit, broadcast, fits, is_equal, show
from serrano_py.core.dtypes import BOOL, is_float, promoted, widened
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options
from serrano_py.core.settings import integer
from serrano_py.core.sizes import Dim, Dims
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.arithmetic import MaxConstantOperator, RsqrtOperator
from serrano_py.operators.composite import Composite
from serrano_py.operators.elementwise import real
from serrano_py.operators.indexing import positions
from serrano_py.operators.logic import WhereOperator
from serrano_py.operators.normalization import SoftmaxOperator, check_float
from serrano_py.operators.reductions import ReduceMaxOperator
from serrano_py.operators.transcendental import ExpOperator, TanhOperator
from serrano_py.operators.views import BroadcastOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


class MaskedSoftmaxOperator(SoftmaxOperator):
    """A softmax in which a line that is -inf throughout gives zeros, and not NaN."""

    def compose(self, x: Symbol) -> list[Symbol]:
        where, top = WhereOperator(), ReduceMaxOperator(self.axis, keepdims=True)(x)
        weights = ExpOperator()(x - where(top == -math.inf, 0, top))
        total = self.total(weights)
        return [weights / where(total == 0, 1, total)]


class AttentionOperator(Composite):
    """softmax(scale * q @ k.mT + mask) @ v, of (..., heads, length, features) and an optional mask.

    `scale` is 1 / sqrt(features) by default. A bool mask keeps the keys where it is true, and a
    float mask is added. With `is_causal`, query i sees the keys up to i. A query that sees no key
    gives zeros. A `softcap` c turns each score s into c * tanh(s / c) before the mask.

    From rank 4 on, k and v may have fewer heads than q: each serves a run of neighbouring heads.
    With `q_num_heads` and `kv_num_heads`, inputs and result are (batch, length, heads * features).
    """

    def __init__(
        self,
        is_causal: bool = False,
        scale: float | None = None,
        softcap: float = 0.0,
        q_num_heads: int | None = None,
        kv_num_heads: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.is_causal, self.softcap = bool(is_causal), real(softcap, "softcap")
        self.scale = None if scale is None else real(scale, "scale")
        self.q_num_heads = None if q_num_heads is None else integer(q_num_heads, "q_num_heads")
        self.kv_num_heads = None if kv_num_heads is None else integer(kv_num_heads, "kv_num_heads")
        counts = [n for n in (self.q_num_heads, self.kv_num_heads) if n is not None]
        if len(counts) == 1 or any(n < 1 for n in counts):
            raise InputError("Attention: give q_num_heads and kv_num_heads together, both above 0.")

    def infer(
        self, q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None = None
    ) -> list[TensorSpec]:
        for x in (q, k, v):
            check_float(x)
        keys, values = (_head_dims(x, self.kv_num_heads) for x in (k, v))
        scores = _score_dims(_head_dims(q, self.q_num_heads), keys, values)
        if mask is not None:
            if mask.dtype != BOOL and not is_float(mask.dtype):
                raise InputError(f"a mask is bool, or floats to add, not {mask.dtype}: cast it.")
            if not all_fit(broadcast(scores, mask.dims), scores):
                raise InputError(f"cannot mask scores of {show(scores)} by {show(mask.dims)}.")
        dims = (*scores[:-1], values[-1])
        if self.q_num_heads is not None:
            dims = (dims[0], dims[2], dims[1] * dims[3])
        return [TensorSpec(dims, promoted(q.dtype, k.dtype, v.dtype))]

    def compose(self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None = None) -> list[Symbol]:
        dtype = promoted(q.dtype, k.dtype, v.dtype)
        q, k, v = (x.astype(widened(dtype)) for x in (q, k, v))
        if self.q_num_heads is None or self.kv_num_heads is None:
            return [self._share_heads(q, k, v, mask).astype(dtype)]
        k, v = _split_heads(k, self.kv_num_heads), _split_heads(v, self.kv_num_heads)
        y = self._share_heads(_split_heads(q, self.q_num_heads), k, v, mask).transpose(0, 2, 1, 3)
        return [y.reshape((*y.lengths[:2], y.lengths[2] * y.lengths[3])).astype(dtype)]

    def _share_heads(self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None) -> Symbol:
        if q.ndim < 4 or is_equal(q.spec.dims[-3], k.spec.dims[-3]):
            return self._attend(q, k, v, mask)
        # Grouped-query attention: the query heads of a group share one KV head. They get an axis of
        # their own, along which the keys and values broadcast.
        heads, groups = q.lengths[-3], k.lengths[-3]

        def grouped(x: Symbol) -> Symbol:
            return x.reshape((*x.lengths[:-3], groups, heads // groups, *x.lengths[-2:]))

        if mask is not None and mask.ndim > 2:
            mask = grouped(BroadcastOperator((heads, 1, 1))(mask))
        y = self._attend(grouped(q), k[..., None, :, :], v[..., None, :, :], mask)
        return y.reshape((*y.lengths[:-4], heads, *y.lengths[-2:]))

    def _attend(self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None) -> Symbol:
        scale: Symbol | float | None = self.scale
        if scale is None:
            features = q.graph.lift(q.lengths[-1]).astype(q.dtype)
            scale = RsqrtOperator()(MaxConstantOperator(1)(features))
        scores = self.masked(capped(q @ k.mT * scale, self.softcap), mask)
        return (SoftmaxOperator if mask is None else MaskedSoftmaxOperator)()(scores) @ v

    def masked(self, scores: Symbol, mask: Symbol | None) -> Symbol:
        """`scores` with the mask added, and -inf for each key that its query may not see."""
        where, rank = WhereOperator(), scores.ndim
        if mask is not None and mask.dtype == BOOL:
            scores = where(mask, scores, -math.inf)
        elif mask is not None:
            scores = scores + mask.astype(scores.dtype)
        if self.is_causal:
            earlier = positions(scores, rank - 1, rank) <= positions(scores, rank - 2, rank)
            scores = where(earlier, scores, -math.inf)
        return scores


def capped(scores: Symbol, softcap: float) -> Symbol:
    """`scores` squashed to within `softcap` of 0, unless that is 0."""
    return softcap * TanhOperator()(scores / softcap) if softcap else scores


def _divides(part: Dim, whole: Dim) -> bool:
    return not is_equal(part, 0) and fits(whole // part * part, whole)


def _head_dims(x: TensorSpec, heads: int | None) -> Dims:
    if heads is None:
        return x.dims
    if x.ndim != 3 or not _divides(heads, x.dims[2]):
        raise InputError(f"{show(x.dims)} is not (batch, length, {heads} heads * features).")
    return x.dims[0], heads, x.dims[1], x.dims[2] // heads


def _split_heads(x: Symbol, heads: int) -> Symbol:
    _head_dims(x.spec, heads)
    batch, length, width = x.lengths
    return x.reshape((batch, length, heads, width // heads)).transpose(0, 2, 1, 3)


def _score_dims(q: Dims, k: Dims, v: Dims) -> Dims:
    def refuse(reason: str) -> InputError:
        return InputError(f"cannot attend with q {show(q)}, k {show(k)} and v {show(v)}: {reason}.")

    if not 2 <= len(q) == len(k) == len(v):
        raise refuse("they need one rank, of at least 2")
    if not fits(q[-1], k[-1]):
        raise refuse("q and k differ in their features")
    if not all_fit(k[:-1], v[:-1]):
        raise refuse("k and v differ before their last axis")
    batch_rank = len(q) - 2
    if len(q) > 3:
        batch_rank -= 1
        if not is_equal(q[-3], k[-3]) and not _divides(k[-3], q[-3]):
            raise refuse("the heads of q are not a multiple of those of k")
    return *broadcast(q[:batch_rank], k[:batch_rank]), *q[batch_rank:-1], k[-2]
