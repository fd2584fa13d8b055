"""The operands of attention, as both of its kernels see them."""

from __future__ import annotations

from typing import Any, NamedTuple

from serrano_py.backends.cpu.gemm.driver import Stack, stacks
from serrano_py.backends.cpu.gemm.matmul import with_unit_step
from serrano_py.backends.cpu.routines import Emitter
from serrano_py.compiler.fused import FusedAttentionOperator
from serrano_py.core.sizes import Dims
from serrano_py.plan.steps import View

#: Queries whose scores exist together.
STRIP = 24
#: Values are summed this many at a time, and the sums are added in order. Both kernels do so, and
#: a query gets the same bits from either.
CHUNK = 128


class Heads(NamedTuple):
    """Those that share their keys and values count as one, with the queries of all."""

    batch: tuple[Any, ...]
    q: Stack
    keys: Stack
    v: Stack
    queries: Any
    #: How many keys there are, and the elements in a key and in a value.
    length: Any
    depth: Any
    features: Any

    @staticmethod
    def of(
        op: FusedAttentionOperator, q: View, keys: View, v: View, dims: Dims, step: Emitter
    ) -> Heads:
        """`dims` are those of the result."""
        q = with_unit_step(_stacked_like(q, keys, step) if op.splits_heads else q, step)
        batch, (own, *shared) = stacks((keys.dims if op.splits_heads else dims)[:-2], q, keys, v)
        (depth, length), queries = keys.dims[-2:], q.dims[-2]
        is_shared = batch and shared[0].batch[-1] == shared[1].batch[-1] == 0
        if is_shared and (queries == 1 or own.batch[-1] == own.down * queries):
            own = own._replace(down=own.batch[-1] if queries == 1 else own.down)
            own, *shared = (each._replace(batch=each.batch[:-1]) for each in (own, *shared))
            batch, queries = batch[:-1], batch[-1] * queries
        return Heads(batch, own, shared[0], shared[1], queries, length, depth, dims[-1])


def _stacked_like(q: View, keys: View, step: Emitter) -> View:
    dims = (*keys.dims[:-2], *q.dims[-2:])
    layout = q.layout.reshape(dims)
    return _stacked_like(step.dense(q), keys, step) if layout is None else q.laid_out(layout)
