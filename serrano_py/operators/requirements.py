"""Refusing input by a condition on its shapes or its values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from serrano_py.core.dtypes import BOOL, Array
from serrano_py.core.errors import InputError
from serrano_py.core.operator import Gradients, Operator, Options, Symbols
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.composite import Composite
from serrano_py.operators.logic import WhereOperator

if TYPE_CHECKING:
    from serrano_py.graph.symbol import Symbol


def require(x: Symbol, condition: Any, problem: str) -> Symbol:
    """`x` itself, or an `InputError` that states the `problem` if `condition` is false anywhere.

    The condition is a bool or a symbol of any shape. One that is known already is settled at once,
    one on lengths when a plan is made, and any other by a kernel. Like every node, the check runs
    only if something needs the value that it returns.
    """
    known = getattr(condition, "known", condition)
    if known is None or np.asarray(known).dtype == object:
        return RequireOperator(problem)(x, condition)
    if not np.all(known):
        raise InputError(problem)
    return x


class RequireOperator(Composite):
    """x itself, or an `InputError` that states the `problem` if any of `condition` is 0."""

    def __init__(self, problem: str, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.problem = str(problem)

    def infer(self, x: TensorSpec, condition: TensorSpec) -> list[TensorSpec]:
        return [x]

    def compose(self, x: Symbol, condition: Symbol) -> list[Symbol]:
        holds = condition.astype(BOOL)
        if holds.known is not None:
            return [require(x, holds, self.problem)]
        passed = AssertOperator(self.problem)(holds.all() if holds.ndim else holds)
        # The `where` always selects x. It makes the readers of x depend on the check.
        return [WhereOperator()(passed, x, np.zeros((), x.dtype))]

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        return [require(upstream[0], inputs[1], self.problem), None]


class AssertOperator(Operator):
    """One bool, passed on. If it is false, the run ends in an `InputError` with the `problem`."""

    def __init__(self, problem: str, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.problem = problem

    def infer(self, holds: TensorSpec) -> list[TensorSpec]:
        return [holds]

    def forward(self, holds: Array) -> list[Array]:
        if not holds:
            raise InputError(self.problem)
        return [holds]
