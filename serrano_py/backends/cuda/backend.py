"""Which kernel computes which operator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from serrano_py.backends.cuda import (
    assertions,
    convolution,
    formulas,
    gathers,
    products,
    reductions,
    windows,
)
from serrano_py.backends.cuda.arrays import CudaConstant, CupyArray
from serrano_py.backends.cuda.gpus import Gpu
from serrano_py.backends.cuda.kernels import CudaEmitter, c_type
from serrano_py.backends.cuda.queues import StreamQueue
from serrano_py.backends.scope import NATIVE, REDUCTIONS, has_kernel_types
from serrano_py.compiler.fused import (
    FusedAttentionOperator,
    FusedByteMatMulOperator,
    FusedMatMulOperator,
    FusedWindowOperator,
)
from serrano_py.compiler.lowering import Lowering
from serrano_py.core.device_arrays import Data
from serrano_py.core.dtypes import FLOAT16, Array, DType
from serrano_py.core.layout import Layout
from serrano_py.core.modes import Precision
from serrano_py.core.operator import Operator
from serrano_py.operators.convolution import CorrelateOperator, FilterGradientOperator
from serrano_py.operators.creation import SizesOperator
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import CheckedClassOperator, GatherOperator, ScatterOperator
from serrano_py.operators.pooling import WindowMaxOperator, WindowSumOperator
from serrano_py.operators.requirements import AssertOperator
from serrano_py.operators.signals import ConvolveOperator
from serrano_py.operators.windows import FoldOperator, UnfoldOperator
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.segment import Rounding
from serrano_py.plan.steps import View

_SIZES_AT_ONCE = 256  # a kernel's arguments may take 4 KiB


@dataclass(frozen=True)
class CudaBackend:
    """Generates kernels for one GPU."""

    gpu: Gpu

    inline_threshold = 2_500_000  # nanoseconds
    narrow_factors = (FLOAT16,)
    has_general_formulas = False
    control = None

    @property
    def device(self) -> int:
        return self.gpu.number

    def rounding_for(self, precision: Precision) -> Rounding:
        return Rounding()

    def supports(self, dtype: DType) -> bool:
        return dtype in NATIVE

    def writes_as_fast(self, op: Operator, layout: Layout) -> bool:
        return isinstance(op, FusedAttentionOperator) and layout.strides[-1] == 1

    def lower(self, op: Operator, inputs: list[View], outputs: list[View], step: Lowering) -> bool:
        lowering = LOWERINGS.get(type(op))
        if lowering is None or not has_kernel_types(op, inputs, outputs, NATIVE):
            return False
        if isinstance(op, ScatterOperator) and not gathers.is_atomic(op, outputs[0].dtype):
            return False
        lowering(op, inputs, outputs, CudaEmitter(step, self.gpu))
        return True

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Data:
        """CuPy lacks the types of ml_dtypes, so those stay on the host."""
        is_known = dtype in NATIVE
        return (
            CupyArray(self.gpu, self.gpu.empty(shape, dtype))
            if is_known
            else np.empty(shape, dtype)
        )

    def keep(self, array: Array) -> CudaConstant:
        return CudaConstant(self.gpu, array)

    def queue(self, bound: BoundPlan, check: Callable[[], None]) -> StreamQueue:
        return StreamQueue(self.gpu, bound, check)


def _sizes(op: SizesOperator, inputs: list[View], outputs: list[View], step: CudaEmitter) -> None:
    kind = c_type(outputs[0].dtype)
    for first in range(0, len(op.values), _SIZES_AT_ONCE):
        values = dict(enumerate(op.values[first : first + _SIZES_AT_ONCE], first))
        body = "\n".join(f"y[{i}] = {kind}(n{i});" for i in values)
        named = {f"n{index}": value for index, value in values.items()}
        step.for_each("sizes", body, 1, step.cost(0), y=outputs[0], **named)


LOWERINGS: dict[type[Operator], Callable[[Any, list[View], list[View], CudaEmitter], None]] = {
    FormulaOperator: formulas.lower,
    FusedMatMulOperator: products.lower,
    FusedByteMatMulOperator: products.lower_bytes,
    FusedAttentionOperator: products.lower_attention,
    FusedWindowOperator: convolution.lower,
    FilterGradientOperator: convolution.lower_filter_gradient,
    ConvolveOperator: windows.lower_convolve,
    UnfoldOperator: windows.lower_unfold,
    GatherOperator: gathers.lower_gather,
    ScatterOperator: gathers.lower_scatter,
    CheckedClassOperator: assertions.lower_checked_class,
    AssertOperator: assertions.lower_assert,
    SizesOperator: _sizes,
    **dict.fromkeys(
        (CorrelateOperator, WindowMaxOperator, WindowSumOperator, FoldOperator),
        convolution.lower_alone,
    ),
    **dict.fromkeys(REDUCTIONS, reductions.lower),
}
