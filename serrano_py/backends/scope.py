"""The types and the operators that the back ends have kernels for."""

from __future__ import annotations

import numpy as np

from serrano_py.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType
from serrano_py.core.operator import Operator
from serrano_py.operators import reductions
from serrano_py.operators.convolution import CorrelateOperator, FilterGradientOperator
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import ordered

#: NumPy's own types, which CuPy has too.
NATIVE = frozenset(
    np.dtype(code) for code in ["?", "f2", "f4", "f8", *(s + n for s in "iu" for n in "1248")]
)
CPU_TYPES = NATIVE | {BFLOAT16}
REDUCTIONS = (
    reductions.ReduceSumOperator,
    reductions.ReduceMeanOperator,
    reductions.ReduceProdOperator,
    reductions.ReduceMaxOperator,
    reductions.ReduceMinOperator,
)
_WIDE_FLOATS_ONLY = (CorrelateOperator, FilterGradientOperator)


def has_kernel_types(
    op: Operator, inputs: list[View], outputs: list[View], supported: frozenset[DType]
) -> bool:
    dtypes = {view.dtype for view in (*inputs, *outputs)}
    if isinstance(op, FormulaOperator):
        dtypes.update(part.dtype for part in ordered(op.roots))
    if isinstance(op, _WIDE_FLOATS_ONLY) and outputs[0].dtype not in (FLOAT32, FLOAT64):
        return False
    return dtypes <= supported
