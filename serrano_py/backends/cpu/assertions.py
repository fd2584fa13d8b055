"""The kernel that ends a run whose data breaks a requirement."""

from __future__ import annotations

from serrano_py.backends.cpu.routines import Call, Emitter, Kernel
from serrano_py.codegen.values import Pointer, Value
from serrano_py.core.faults import Fault
from serrano_py.operators.requirements import AssertOperator
from serrano_py.plan.steps import View


def lower(op: AssertOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    step.launch(Call(check, holds=inputs[0], passed=outputs[0]), tiles=1, cost=100)
    step.last.problem = op.problem


def check(k: Kernel, tile: Value, /, holds: Pointer, passed: Pointer) -> None:
    with k.when(~holds[0]):
        k.leave(Fault.FAILED_ASSERTION)
    passed[0] = holds[0]
