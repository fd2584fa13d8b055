"""Which kernel computes which operator."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from serrano_py.backends.cpu import assertions, classes, fourier, rounding, scatter, small_matrices
from serrano_py.backends.cpu.attention import prefill
from serrano_py.backends.cpu.control import CpuControl
from serrano_py.backends.cpu.conv import filter_gradients, im2col, sequences, windows
from serrano_py.backends.cpu.elementwise import lowering as formulas
from serrano_py.backends.cpu.elementwise import tiny_formulas
from serrano_py.backends.cpu.gemm import dots, matmul, packing
from serrano_py.backends.cpu.reductions import argmax, cumulative, totals
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.sorting import searching, sort, top_k
from serrano_py.backends.cpu.trees import walking
from serrano_py.backends.scope import CPU_TYPES, REDUCTIONS, has_kernel_types
from serrano_py.codegen.target import Target
from serrano_py.codegen.values import Pointer, Value
from serrano_py.compiler.fused import (
    FusedAttentionOperator,
    FusedByteMatMulOperator,
    FusedFormulaOperator,
    FusedMatMulOperator,
    FusedWindowOperator,
)
from serrano_py.compiler.lowering import Lowering
from serrano_py.compiler.rewrites.matching import reads_rows
from serrano_py.core.dtypes import Array, DType, aligned_empty
from serrano_py.core.host import fresh_pages
from serrano_py.core.layout import SHORT, Layout, collapse
from serrano_py.core.modes import Precision
from serrano_py.core.operator import Operator
from serrano_py.core.sizes import Dim
from serrano_py.operators.convolution import CorrelateOperator, FilterGradientOperator
from serrano_py.operators.creation import SizesOperator
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import CheckedClassOperator, GatherOperator, ScatterOperator
from serrano_py.operators.linalg.base import InterleavedOperator
from serrano_py.operators.planes import PlanarOperator
from serrano_py.operators.pooling import WindowMaxOperator, WindowSumOperator
from serrano_py.operators.ranking import (
    ArgMaxOperator,
    ArgMinOperator,
    SearchSortedOperator,
    SortOperator,
    TopKOperator,
)
from serrano_py.operators.reductions import (
    CumMaxOperator,
    CumMinOperator,
    CumProdOperator,
    CumSumOperator,
)
from serrano_py.operators.requirements import AssertOperator
from serrano_py.operators.rounding import INT8_LIMIT, RoundRowsOperator
from serrano_py.operators.signals import ConvolveOperator, DFTOperator, STFTOperator
from serrano_py.operators.trees import TreeEnsembleOperator
from serrano_py.operators.windows import FoldOperator, UnfoldOperator
from serrano_py.plan.segment import Rounding
from serrano_py.plan.steps import View

_FEWEST_MAPPED_BYTES = 16 << 10


@dataclass(frozen=True)
class CpuBackend:
    """Generates kernels for one target."""

    target: Target

    device = None
    inline_threshold = 400_000  # cycles, about the time that it takes to wake a thread
    narrow_factors = ()
    has_general_formulas = True
    queue = None

    def rounding_for(self, precision: Precision) -> Rounding:
        if precision == "bfloat16" and not dots.has_fast_bfloat16(self.target):
            return Rounding()
        return Rounding(
            precision, dots.SMALL_FACTOR if dots.prefers_small(self.target) else INT8_LIMIT
        )

    def supports(self, dtype: DType) -> bool:
        return dtype in CPU_TYPES

    def writes_as_fast(self, op: Operator, layout: Layout) -> bool:
        if isinstance(op, FormulaOperator | FusedFormulaOperator | GatherOperator):
            return layout.strides[-1] == 1 or not _has_rows(op) or _is_short(layout.dims[-1])
        return isinstance(op, FusedAttentionOperator) and layout.strides[-1] == 1

    def lower(self, op: Operator, inputs: list[View], outputs: list[View], step: Lowering) -> bool:
        lowering = LOWERINGS.get(type(op))
        if lowering is None or not has_kernel_types(op, inputs, outputs, CPU_TYPES):
            return False
        if isinstance(op, DFTOperator | STFTOperator) and (
            reason := fourier.obstacle(op, inputs, outputs)
        ):
            step.missed("native FFT", reason)
            return False
        if isinstance(op, TreeEnsembleOperator) and walking.forest_in(inputs) is None:
            step.missed("native kernel", "its trees are not constants")
            return False
        lowering(op, inputs, outputs, Emitter(step, self.target))
        return True

    @property
    def control(self) -> CpuControl:
        return CpuControl(self.target)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Pages of its own cost nothing until they are written, and go back to the system."""
        if (nbytes := math.prod(shape) * dtype.itemsize) < _FEWEST_MAPPED_BYTES:
            return aligned_empty(shape, dtype)
        return np.ndarray(shape, dtype, fresh_pages(nbytes))

    def keep(self, array: Array) -> Array:
        return array


def _has_rows(op: Operator) -> bool:
    """Whether its rows are given, so that the loops cannot be ordered to suit the result."""
    if isinstance(op, FusedFormulaOperator):
        return bool(op.axes)
    return isinstance(op, FormulaOperator) and reads_rows(op)


def _is_short(length: Dim) -> bool:
    return isinstance(length, int) and length <= SHORT


def _formula(op: FormulaOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    """A copy that transposes has the packer's kernel, and any other formula the general one."""
    is_copy = len(op.roots) == 1 and op.roots[0].primitive == "argument"
    if is_copy and (matrices := _as_transposition(inputs[0], outputs[0])):
        packing.transpose(*matrices, step)
    elif not tiny_formulas.try_lower(op, inputs, outputs, step):
        formulas.lower_formula(op, inputs, outputs, step)


def _as_transposition(source: View, target: View) -> tuple[View, View] | None:
    """Both as stacks of matrices, if a copy transposes those: a formula would go lane by lane."""
    if source.dims != target.dims or source.dtype.itemsize < 4:
        return None
    dims, (read, written) = collapse(source.dims, [source.layout.strides, target.layout.strides])
    if 1 not in read[:-1] or read[-1] in (0, 1) or written[-1] != 1:
        return None
    order = [*sorted(range(len(dims) - 1), key=lambda axis: read[axis] == 1), len(dims) - 1]
    if any(_is_short(dims[axis]) for axis in order[-2:]):
        return None
    return (
        source.laid_out(Layout(dims, read, source.layout.offset).permute(order)),
        target.laid_out(Layout(dims, written, target.layout.offset).permute(order)),
    )


def _sizes(op: SizesOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    step.launch(Call(_write_sizes, result=outputs[0], values=op.values), tiles=1, cost=100)


def _write_sizes(k: Kernel, tile: Value, /, result: Pointer, values: tuple[Value, ...]) -> None:
    for index, value in enumerate(values):
        result[index] = value.to(result.dtype)


LOWERINGS: dict[type[Operator], Callable[[Any, list[View], list[View], Emitter], None]] = {
    FormulaOperator: _formula,
    FusedFormulaOperator: formulas.lower_fused,
    FusedMatMulOperator: matmul.lower,
    FusedByteMatMulOperator: matmul.lower,
    FusedAttentionOperator: prefill.lower,
    FusedWindowOperator: windows.lower,
    CorrelateOperator: windows.lower_alone,
    RoundRowsOperator: rounding.lower,
    WindowMaxOperator: windows.lower_alone,
    WindowSumOperator: windows.lower_alone,
    FilterGradientOperator: filter_gradients.lower,
    PlanarOperator: windows.lower_alone,
    FoldOperator: windows.lower_alone,
    UnfoldOperator: im2col.lower_unfold,
    ConvolveOperator: sequences.lower,
    DFTOperator: fourier.lower_dft,
    STFTOperator: fourier.lower_stft,
    InterleavedOperator: small_matrices.lower,
    GatherOperator: formulas.lower_gather,
    ScatterOperator: scatter.lower,
    CheckedClassOperator: classes.lower_checked_class,
    AssertOperator: assertions.lower,
    ArgMaxOperator: argmax.lower,
    ArgMinOperator: argmax.lower,
    TopKOperator: top_k.lower,
    SortOperator: sort.lower,
    SearchSortedOperator: searching.lower,
    TreeEnsembleOperator: walking.lower,
    SizesOperator: _sizes,
    **dict.fromkeys(
        [CumSumOperator, CumProdOperator, CumMaxOperator, CumMinOperator], cumulative.lower
    ),
    **dict.fromkeys(REDUCTIONS, totals.lower),
}
