"""The filters of a convolution as B: for each group, a matrix of (taps * channels, filters)."""

from __future__ import annotations

from typing import Any, Unpack

from serrano_py.backends.cpu.gemm import packing
from serrano_py.backends.cpu.gemm.operands import Stack
from serrano_py.backends.cpu.gemm.packing import PackOperator, Panels
from serrano_py.backends.cpu.routines import Call, Emitter
from serrano_py.core.dtypes import Array
from serrano_py.core.layout import Layout
from serrano_py.core.operator import Options
from serrano_py.core.sizes import Dims, product, round_up
from serrano_py.core.specs import TensorSpec
from serrano_py.plan.steps import View

#: From (groups, filters, channels, taps), as they are stored, to (groups, taps, channels, filters).
_AS_B = (0, 3, 2, 1)


class PackFiltersOperator(PackOperator):
    """(filters, channels, *kernel) as the panels of those matrices."""

    def __init__(self, nr: int, groups: int, **options: Unpack[Options]) -> None:
        super().__init__(nr, **options)
        self.groups = groups

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return super().infer(x.with_dims(_matrices(x.dims, self.groups)))

    def forward(self, x: Array) -> list[Array]:
        upright = x.reshape(_stored(x.shape, self.groups)).transpose(_AS_B)
        return super().forward(upright.reshape(_matrices(x.shape, self.groups)))

    def restore(self, packed: Array, spec: TensorSpec, index: int) -> Array:
        shape: Any = spec.dims
        matrices = super().restore(packed, spec.with_dims(_matrices(shape, self.groups)), index)
        upright = [_stored(shape, self.groups)[axis] for axis in _AS_B]
        return matrices.reshape(upright).transpose(_AS_B).reshape(shape)


def _stored(dims: Dims, groups: int) -> Any:
    return groups, dims[0] // groups, dims[1], product(dims[2:])


def _matrices(dims: Dims, groups: int) -> Any:
    return groups, product(dims[1:]), dims[0] // groups


def packed(w: View, nr: int, groups: int, step: Emitter) -> Stack:
    """The panels of `w`: packed once if it is constant, and else by a launch in each run."""
    _, depth, columns = _matrices(w.dims, groups)
    padded = round_up(columns, nr)
    if (panels := step.derive(w, PackFiltersOperator(nr, groups))) is None:
        if w.buffer.expr is not None:
            step.missed("packed weights", packing.NOT_CONSTANT)
        w, panels = step.dense(w), step.allocate((groups, depth, padded), w.dtype)
        # Each tap is packed as a matrix of its own, into its rows of the panels.
        stored = Layout.dense(_stored(w.dims, groups))._replace(offset=w.layout.offset)
        source = w.laid_out(stored.permute(_AS_B))
        target = panels.laid_out(Layout(source.dims, (depth * padded, w.dims[1] * nr, nr, 1), 0))
        routine = Call(packing.pack, dtype=w.dtype)
        packing.launch(source, target, Panels(nr, depth * nr, nr, padded), routine, step)
    return Stack(panels, (depth * padded,), nr, depth)
