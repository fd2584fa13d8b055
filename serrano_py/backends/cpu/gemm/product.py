"""A product as it is offered to the formats, whether it is a MatMul or a convolution."""

from __future__ import annotations

from dataclasses import dataclass

from serrano_py.backends.cpu.gemm import packing
from serrano_py.backends.cpu.gemm.operands import RegisterTile, Stack
from serrano_py.backends.cpu.routines import Call, Emitter
from serrano_py.core.sizes import Dim, Dims
from serrano_py.plan.constants import ConstantExpr
from serrano_py.plan.steps import View


@dataclass(frozen=True)
class Product:
    """A @ B for each index along the `batch` axes, where B has `depth` rows and `columns` columns.

    In a convolution (`conv/filters.py`), `a` is the image that the rows of A are gathered from. So
    a format that serves those may convert its elements, and not rearrange them.
    """

    a: View
    b: View
    #: B's matrices as a constant expression, if they are fixed ahead of the runs.
    weight: ConstantExpr | None
    batch: Dims
    depth: Dim
    columns: Dim
    #: Whether plain floats are so much faster here that a format which only saves memory declines.
    prefers_floats: bool = False

    def register_tile(self, step: Emitter) -> RegisterTile:
        """That of every format which multiplies in the type of A, so that all sum in one order."""
        return RegisterTile.best(step.target, self.a.dtype, self.columns)

    def kc(self, tile: RegisterTile, preferred: Dim, step: Emitter) -> Dim:
        """The KC that a format must use, given the one that it would choose."""
        return preferred

    def panels(self, nr: int, group: int, routine: Call, step: Emitter) -> Stack:
        """B as it is, in panels: packed once if it is a weight, or else by `routine` in a run."""
        return packing.panels_of(self.b, self.batch, nr, group, routine, step)
