"""Kernels that only check data, and pass it on."""

from __future__ import annotations

from serrano_py.backends.cuda.kernels import CudaEmitter
from serrano_py.operators.indexing import CheckedClassOperator
from serrano_py.operators.requirements import AssertOperator
from serrano_py.plan.steps import View

_CHECK_CLASS = """\
const i64 value = as_index(x[element]);
const bool is_class = value >= 0 && value < count;
if (!is_class) report.send(BAD_CLASS, value, count);
y[element] = is_class ? value : 0;
"""

_ASSERT = """\
if (!holds[0]) report.send(FAILED_ASSERTION, 0);
passed[0] = holds[0];
"""


def lower_checked_class(
    op: CheckedClassOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    x = step.dense(inputs[0])
    cost = step.cost(16 * x.size)
    step.for_each("check_classes", _CHECK_CLASS, x.size, cost, x=x, y=outputs[0], count=op.count)
    step.last.noun = op.noun


def lower_assert(
    op: AssertOperator, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    step.for_each("check", _ASSERT, 1, step.cost(0), holds=inputs[0], passed=outputs[0])
    step.last.problem = op.problem
