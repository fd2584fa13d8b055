"""The filters of a convolution as the panels that its product reads."""

from __future__ import annotations

import math
from typing import Any, Unpack

from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.dtypes import Array, aligned_empty
from serrano_py.core.operator import Options
from serrano_py.core.sizes import ceil_divide, product
from serrano_py.core.specs import TensorSpec
from serrano_py.plan.constants import Repacking
from serrano_py.plan.steps import View


class PackFiltersOperator(Repacking):
    """(filters, channels, *kernel) as (groups, panels, taps, channels, `width` filters)."""

    def __init__(self, width: int, groups: int, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.width, self.groups = width, groups

    def infer(self, w: TensorSpec) -> list[TensorSpec]:
        panels = ceil_divide(w.dims[0] // self.groups, self.width)
        dims = self.groups, panels, product(w.dims[2:]), w.dims[1], self.width
        return [TensorSpec(dims, w.dtype)]

    def forward(self, w: Array) -> list[Array]:
        shape: Any = self.infer(TensorSpec(w.shape, w.dtype))[0].dims
        groups, panels, taps, channels, width = shape
        grouped = w.reshape(groups, w.shape[0] // groups, channels, taps)
        packed = aligned_empty(shape, w.dtype)
        packed[:, -1:] = 0
        for panel in range(panels):
            filters = grouped[:, panel * width : (panel + 1) * width]
            packed[:, panel, ..., : filters.shape[1]] = filters.transpose(0, 3, 2, 1)
        return [packed]

    def restore(self, packed: Array, spec: TensorSpec, index: int) -> Array:
        shape: Any = spec.dims
        groups, panels, _, _, width = packed.shape
        padded = packed.transpose(0, 1, 4, 3, 2).reshape(
            groups, panels * width, math.prod(shape[1:])
        )
        return padded[:, : shape[0] // groups].reshape(shape)


def packed(w: View, width: int, groups: int, step: Emitter) -> View:
    """The panels of `w`: made ahead of the runs if it is that fixed, and else by a launch."""
    op = PackFiltersOperator(width, groups)
    if (panels := step.derive(w, op)) is not None:
        return panels
    panels = step.allocate(op.infer(TensorSpec(w.dims, w.dtype))[0].dims, w.dtype)
    _, count, taps, channels, _ = panels.dims
    step.launch(
        Call(
            pack, w=step.dense(w), panels=panels, count=count, filters=w.dims[0] // groups,
            taps=taps, channels=channels, width=width,
        ),
        tiles=groups * count,
        cost=2 * panels.size,
    )  # fmt: skip
    return panels


def pack(
    k: Kernel, panel: Value, /, w: Pointer, panels: Pointer, count: Value, filters: Value,
    taps: Value, channels: Value, width: Value,
) -> None:  # fmt: skip
    """One of the `count` panels of a group of `filters`."""
    first, depth = panel % count * width, taps * channels
    source, used = w + (panel // count * filters + first) * depth, k.minimum(width, filters - first)
    for channel in k.range(0, channels):
        for tap in k.range(0, taps):
            line = panels + (panel * depth + tap * channels + channel) * width
            for column in k.range(0, used):
                line[column] = source[column * depth + channel * taps + tap]
            for column in k.range(used, width):
                line[column] = 0
