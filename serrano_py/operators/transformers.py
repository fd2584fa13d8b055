"""The layers of a transformer. Called on symbols without their weights, they make them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core import inference
from serrano_py.core.assumptions import all_fit, broadcast, fits, is_equal, is_less, show
from serrano_py.core.dtypes import as_dtype
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Options
from serrano_py.core.settings import integer
from serrano_py.core.specs import TensorSpec
from serrano_py.core.weights import NewWeight, standard_normal
from serrano_py.operators.attention import AttentionOperator
from serrano_py.operators.composite import Composite, widen
from serrano_py.operators.indexing import GatherOperator
from serrano_py.operators.joining import ConcatOperator
from serrano_py.operators.layers import linear_weights
from serrano_py.operators.normalization import check_float
from serrano_py.operators.views import UnsqueezeOperator
from serrano_py.operators.windows import checked

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol

_MOST_DATA = 4  # of attention's inputs: q, k, v and a mask


class EmbeddingOperator(Composite):
    """The row of a weight (`num_embeddings`, `embedding_dim`) at each index, as by `gather`.

    Called on a symbol alone, it makes a weight of this `dtype`, drawn from the standard normal.
    """

    _index_inputs = (0,)

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: Any = "float32",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        with inference.blaming(self):
            shape = integer(num_embeddings, "num_embeddings"), integer(embedding_dim, "the width")
            self.num_embeddings, self.embedding_dim = checked(shape, 2, 1, "the weight's lengths")
            self.dtype = as_dtype(dtype)
            check_float(self._table)

    @property
    def _table(self) -> TensorSpec:
        return TensorSpec((self.num_embeddings, self.embedding_dim), self.dtype)

    def _missing_weights(self, *inputs: TensorSpec) -> list[NewWeight]:
        weight = NewWeight("weight", self._table.dims, self.dtype, standard_normal)
        return [weight] if len(inputs) == 1 else []

    def infer(self, indices: TensorSpec, weight: TensorSpec | None = None) -> list[TensorSpec]:
        check_shape(weight or self._table, "the weight", *self._table.dims)
        return GatherOperator().infer(weight or self._table, indices)

    def compose(self, indices: Symbol, weight: Symbol) -> list[Symbol]:
        return [GatherOperator()(weight, indices)]


class RotaryEmbeddingOperator(Composite):
    """x with pairs of its features rotated by angles, whose cosines and sines are given next.

    Those are (..., pairs), and broadcast to the leading axes of x. A pair is two neighbours if
    `interleaved`, and else one feature of each half. Features beyond the pairs stay as they are.
    """

    def __init__(self, interleaved: bool = False, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.interleaved = bool(interleaved)

    def infer(self, x: TensorSpec, cos: TensorSpec, sin: TensorSpec) -> list[TensorSpec]:
        check_float(x)
        check_shape(sin, "the sines", *cos.dims)
        if (
            not (x.ndim and cos.ndim)
            or is_less(x.dims[-1], 2 * cos.dims[-1])
            or not all_fit(broadcast(x.dims[:-1], cos.dims[:-1]), x.dims[:-1])
        ):
            raise InputError(
                f"cannot rotate {show(x.dims)} by {show(cos.dims)} angles: each takes two features."
            )
        return [x]

    def compose(self, x: Symbol, cos: Symbol, sin: Symbol) -> list[Symbol]:
        wide, outer, half = widen(x), x.lengths[:-1], cos.lengths[-1]
        is_whole = is_equal(x.spec.dims[-1], 2 * cos.spec.dims[-1])
        rotated = wide if is_whole else wide[..., : 2 * half]
        # With the two numbers of a pair on an axis of their own, the rotation is one formula.
        pairs = rotated.reshape([*outer, *([half, 2] if self.interleaved else [2, half])])
        partners = pairs[..., ::-1] if self.interleaved else pairs[..., ::-1, :]
        signs = np.array([-1, 1] if self.interleaved else [[-1], [1]], wide.dtype)
        spread = UnsqueezeOperator(-1 if self.interleaved else -2)
        cos, sin = (spread(table.astype(wide.dtype)) for table in (cos, sin))
        y = (pairs * cos + partners * sin * signs).reshape([*outer, 2 * half])
        return [(y if is_whole else ConcatOperator(-1)(y, wide[..., 2 * half :])).astype(x.dtype)]


class MultiHeadAttentionOperator(Composite):
    """Attention between projections of q, k and v, each (batch, length, features), projected again.

    The inputs are q, k, v, an optional mask for (batch, heads, queries, keys) as in
    `AttentionOperator`, and then a weight (inputs, outputs) and a bias for each of "query", "key",
    "value" and "output". Called on symbols without those, it makes them. The result has q's shape.
    """

    def __init__(
        self,
        num_heads: int,
        is_causal: bool = False,
        kv_num_heads: int | None = None,
        bias: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.is_causal, self.bias = bool(is_causal), bool(bias)
        with inference.blaming(self):
            shared = num_heads if kv_num_heads is None else kv_num_heads
            counts = integer(num_heads, "num_heads"), integer(shared, "kv_num_heads")
            self.num_heads, self.kv_num_heads = checked(counts, 2, 1, "the numbers of heads")
            if self.num_heads % self.kv_num_heads:
                raise InputError(f"{num_heads} heads do not divide into {kv_num_heads} groups.")

    def _weights(self, q: TensorSpec, k: TensorSpec, v: TensorSpec) -> list[NewWeight]:
        for name, x in {"q": q, "k": k, "v": v}.items():
            check_float(x)
            check_shape(x, name, None, None, None)
        width = q.dims[-1]
        if not fits(width % self.num_heads, 0):
            raise InputError(f"{show(width)} features do not divide into {self.num_heads} heads.")
        shared = width // self.num_heads * self.kv_num_heads
        parts = {
            "query": (q, width),
            "key": (k, shared),
            "value": (v, shared),
            "output": (q, width),
        }
        return [
            weight._replace(suffix=f"{name}.{weight.suffix}")
            for name, (x, units) in parts.items()
            for weight in linear_weights(x, units, self.bias)
        ]

    def _split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The data and the weights."""
        weights = 8 if self.bias else 4
        count = len(inputs) - weights * (len(inputs) > _MOST_DATA)
        if not 3 <= count <= _MOST_DATA:
            raise InputError(
                f"takes q, k, v, an optional mask and {weights} weights, not {len(inputs)} inputs."
            )
        return inputs[:count], inputs[count:]

    def _missing_weights(self, *inputs: TensorSpec) -> list[NewWeight]:
        data, given = self._split(inputs)
        return [] if given else self._weights(*data[:3])

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        data, given = self._split(inputs)
        wanted = self._weights(*data[:3])
        for spec, weight in zip(given, wanted, strict=False):
            check_shape(spec, weight.suffix, *weight.shape)
        return super().infer(*data, *(given or [TensorSpec(w.shape, w.dtype) for w in wanted]))

    def compose(self, *inputs: Symbol) -> list[Symbol]:
        (q, k, v, *mask), given = self._split(inputs)
        if not given:
            raise InputError("makes its weights only in a graph: on arrays, give them as inputs.")
        weights = iter(given)

        def projected(x: Symbol) -> Symbol:
            y: Symbol = x @ next(weights)
            return y + next(weights) if self.bias else y

        attend = AttentionOperator(
            self.is_causal, q_num_heads=self.num_heads, kv_num_heads=self.kv_num_heads
        )
        return [projected(attend(projected(q), projected(k), projected(v), *mask))]
