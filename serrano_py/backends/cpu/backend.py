"""Which kernel computes which operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from serrano_py.backends.cpu import attention, formulas, gathers, matmul, reductions
from serrano_py.backends.cpu.jit import UnresolvedError
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.backends.cpu.target import Target
from serrano_py.backends.cpu.values import Pointer, Value
from serrano_py.compiler.fused import FusedAttentionOperator, FusedMatMulOperator
from serrano_py.compiler.lowering import Lowering
from serrano_py.compiler.steps import View
from serrano_py.core.dtypes import FLOAT32, FLOAT64, DType
from serrano_py.core.operator import Operator
from serrano_py.operators import reductions as reducing
from serrano_py.operators.creation import SizesOperator
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import GatherOperator, ScatterAddOperator
from serrano_py.scalar.expression import ordered

_NATIVE = frozenset(
    np.dtype(code) for code in ["?", "f2", "f4", "f8", *(s + n for s in "iu" for n in "1248")]
)


class CpuBackend:
    """Generates kernels for one target."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def supports(self, dtype: DType) -> bool:
        return dtype in _NATIVE

    def prefers_any_order(self, op: Operator) -> bool:
        return isinstance(op, FusedAttentionOperator)

    def lower(self, op: Operator, inputs: list[View], outputs: list[View], step: Lowering) -> bool:
        dtypes = {view.dtype for view in (*inputs, *outputs)}
        if isinstance(op, FormulaOperator):
            dtypes.update(part.dtype for part in ordered(op.roots))
        lowering = _LOWERINGS.get(type(op))
        if lowering is None or not dtypes <= _NATIVE:
            return False
        if isinstance(op, ScatterAddOperator) and outputs[0].dtype not in (FLOAT32, FLOAT64):
            return False
        try:
            lowering(op, inputs, outputs, Emitter(step, self.target))
        except UnresolvedError:
            return False
        return True


def _formula(op: FormulaOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    if len(op.roots) == 1 and op.roots[0].primitive == "argument" and _turns(inputs[0], outputs[0]):
        matmul.rearrange(inputs[0], outputs[0], step)
    else:
        formulas.lower(op, inputs, outputs, step)


def _turns(source: View, target: View) -> bool:
    """Whether a copy transposes the last two axes, which a formula would do lane by lane."""
    down, across = (None, None, *source.layout.strides)[-2:]
    same = source.dims == target.dims and source.dtype.itemsize >= 4
    return same and down == 1 and across != 1 and target.layout.strides[-1] == 1


def _sizes(op: SizesOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    step.launch(Call(_write_sizes, result=outputs[0], values=op.values), tiles=1, cost=100)


def _write_sizes(k: Kernel, tile: Value, /, result: Pointer, values: tuple[Value, ...]) -> None:
    for index, value in enumerate(values):
        result[index] = value.to(result.dtype)


_LOWERINGS: dict[type[Operator], Callable[[Any, list[View], list[View], Emitter], None]] = {
    FormulaOperator: _formula,
    FusedMatMulOperator: matmul.lower,
    FusedAttentionOperator: attention.lower,
    GatherOperator: gathers.lower_gather,
    ScatterAddOperator: gathers.lower_scatter_add,
    SizesOperator: _sizes,
    reducing.ReduceSumOperator: reductions.lower,
    reducing.ReduceMeanOperator: reductions.lower,
    reducing.ReduceProdOperator: reductions.lower,
    reducing.ReduceMaxOperator: reductions.lower,
    reducing.ReduceMinOperator: reductions.lower,
}
