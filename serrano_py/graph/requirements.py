"""What a graph asks of its inputs' shapes beyond what its operators do."""

from __future__ import annotations

from typing import Any, Unpack

from serrano_py.core.assumptions import is_equal
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Options
from serrano_py.core.settings import integer
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.views import Reshaping


class RequireOperator(Reshaping):
    """x itself, or an `InputError` that states the `problem` if `condition` is 0.

    A condition on shapes is settled when a plan is made, and costs a run nothing.
    """

    _symbolic_settings = ("condition",)

    def __init__(self, condition: Any, problem: str, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.condition, self.problem = integer(condition, "condition"), str(problem)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if is_equal(self.condition, 0):
            raise InputError(self.problem)
        return [x]

    def _infer_open(self, x: TensorSpec) -> list[TensorSpec]:
        return [x]
