"""Position biases that count back from the last token of a run, as MPT's ALiBi does.

Such a bias is sliced from the end of a table, so every score in it depends on the run's length, and
the proof that the KV cache can be reused would fail. But the table is a linear ramp: a slice from
its start differs only by a constant in each row, and a softmax ignores that. So the proof may use
the slice from the start, in which a key's bias follows from its position alone.
"""

from __future__ import annotations

import numpy as np

from serrano_py.core.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, is_float
from serrano_py.generation import terms
from serrano_py.generation.reductions import hides
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators import AddOperator, CastOperator, SoftmaxOperator, WhereOperator

#: A coarser type rounds a ramp into stairs, whose cuts differ by more than an offset.
_FINE_FLOATS = (FLOAT16, FLOAT32, FLOAT64)


def is_ramp(table: Array) -> bool:
    """Whether each row rises by equal steps, as nearly as its type allows."""
    if table.dtype not in _FINE_FLOATS or not table.size or not np.isfinite(table).all():
        return False
    rows = table.astype(np.float64)
    line = np.linspace(rows[..., 0], rows[..., -1], rows.shape[-1], axis=-1)
    rounding = 2 * np.finfo(table.dtype).eps * abs(rows).max(-1, keepdims=True)
    return bool((abs(rows - line) <= rounding).all())


def ignores_offsets(bias: Symbol) -> bool:
    """Whether adding a number to each row of `bias` leaves the graph's outputs as they are."""
    outputs, seen, pending = set(bias.graph.outputs.values()), {bias}, [bias]
    while pending:
        if (x := pending.pop()) in outputs or not is_float(x.dtype):
            return False
        for node in x.readers:
            if type(op := node.operator) is SoftmaxOperator and op.axis in (-1, x.spec.ndim - 1):
                continue
            if not _passes_offsets_on(node, x):
                return False
            pending += (fresh := set(node.outputs) - seen)
            seen |= fresh
    return True


def _passes_offsets_on(node: Operation, x: Symbol) -> bool:
    if type(node.operator) is not WhereOperator:
        return type(node.operator) in (AddOperator, CastOperator)
    # A masked score has no weight, with an offset or without.
    condition, first, second = node.inputs
    fill = (second if first is x else first).const_value
    if condition is x or fill is None or fill.size != 1:
        return False
    return hides(terms.constant(fill.flat[0]))
