"""The operands and the routines of attention, as both of its kernels see them."""

from __future__ import annotations

from typing import Any, NamedTuple

from serrano_py.backends.cpu.gemm.operands import RegisterTile, Stack, stacks, tallest
from serrano_py.backends.cpu.gemm.packing import Matrix, with_unit_step
from serrano_py.backends.cpu.routines import Emitter, Kernel
from serrano_py.backends.cpu.tiling import Strided
from serrano_py.codegen.values import Pointer, Value
from serrano_py.compiler.fused import FusedAttentionOperator
from serrano_py.core.sizes import Dims
from serrano_py.plan.steps import View

#: The queries whose scores exist at one time.
QUERY_BLOCK = 24
#: KC for the product of the weights and the values. Both kernels sum this many keys at a time, and
#: add those sums in order. So a query gets the same bits in prefill and in decoding.
KEY_BLOCK = 128


class Heads(NamedTuple):
    """For each head: q is (queries, depth), keys is (depth, length) and v is (length, features).

    In grouped-query attention the query heads of a group read the same KV head. They are stacked as
    the rows of one matrix here, so that the KV cache is read once for the group.
    """

    batch: tuple[Any, ...]
    q: Stack
    keys: Stack
    v: Stack
    queries: Any
    length: Any
    depth: Any
    features: Any

    @staticmethod
    def of(
        op: FusedAttentionOperator, q: View, keys: View, v: View, dims: Dims, step: Emitter
    ) -> Heads:
        """`dims` are those of the result."""
        q = with_unit_step(_stacked_like(q, keys, step) if op.splits_heads else q, step)
        batch, operands = stacks((keys.dims if op.splits_heads else dims)[:-2], q, keys, v)
        batch, queries, (of_q, of_keys, of_v) = tallest(batch, q.dims[-2], *operands)
        return Heads(batch, of_q, of_keys, of_v, queries, keys.dims[-1], keys.dims[-2], dims[-1])

    def matrices(self, k: Kernel, head: Value) -> list[Pointer]:
        """Where one head's q, keys and v begin."""
        index = k.unravel(head, self.batch)
        return [stack.matrix(k, index) for stack in (self.q, self.keys, self.v)]


def _stacked_like(q: View, keys: View, step: Emitter) -> View:
    dims = (*keys.dims[:-2], *q.dims[-2:])
    layout = q.layout.reshape(dims)
    return _stacked_like(step.dense(q), keys, step) if layout is None else q.laid_out(layout)


class Attention(NamedTuple):
    """softmax(q @ keys) @ v, where `softmax` is whatever formula the graph has between the two."""

    heads: Heads
    tile: RegisterTile
    key_packer: Any
    value_packer: Any
    multiply: Any
    softmax: Any
    epilogue: Any

    def pack_keys(self, keys: Pointer, first: Value, count: Value, panel: Pointer) -> None:
        """At most NR keys of a head, as one panel."""
        (_, _, down, across), nr = self.heads.keys, self.tile.nr
        source = Matrix(keys + first * across, down, across, self.heads.depth, count)
        self.key_packer(source, Strided(panel, nr), nr)

    def pack_values(
        self, k: Kernel, v: Pointer, first: Value, count: Value, target: Strided
    ) -> None:
        """Some values of a head, as rows of panels. Those have `target.pitch` rows each."""
        (_, _, down, across), nr = self.heads.v, self.tile.nr
        for column, width in k.blocks(0, self.heads.features, nr):
            source = Matrix(v + (first * down + column * across), down, across, count, width)
            self.value_packer(source, Strided(target.start + column * target.pitch, nr), nr)
