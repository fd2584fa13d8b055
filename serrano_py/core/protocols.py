"""The two protocols: an operator, and whoever watches it."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from serrano_py.core.modes import ComputationMode
from serrano_py.core.specs import Shape, ShapeLike
from serrano_py.core.tensor import Tensor


class Check(NamedTuple):
    """Whether an operator can compute, and why not. The pair is false if it cannot."""

    ok: bool
    message: str

    def __bool__(self) -> bool:
        return self.ok


@runtime_checkable
class ComputableOperator(Protocol):
    """Infers shapes, checks its tensors, computes values and gradients, and tells its delegate."""

    computation_delegate: Any

    @property
    def operator_label(self) -> str: ...

    @property
    def input_tensors(self) -> list[Tensor]: ...

    @property
    def output_tensors(self) -> list[Tensor]: ...

    def output_shape(self, shapes: Sequence[ShapeLike]) -> list[Shape] | None: ...

    def input_output_tensors_check(self) -> Check: ...

    def compute(self, mode: ComputationMode = ComputationMode.AUTO) -> list[Tensor]: ...

    async def compute_async(self, mode: ComputationMode = ComputationMode.AUTO) -> list[Tensor]: ...

    def grad_compute(
        self, mode: ComputationMode = ComputationMode.AUTO, upstream: Sequence[Any] | None = None
    ) -> dict[str, Tensor]: ...

    async def grad_compute_async(
        self, mode: ComputationMode = ComputationMode.AUTO, upstream: Sequence[Any] | None = None
    ) -> dict[str, Tensor]: ...


@runtime_checkable
class OperatorCalculationDelegate(Protocol):
    """Hears of an operator's work, in lock step with it. Any method may be an `async def`.

    A method that a subclass only inherits from here counts as absent, and costs nothing.
    """

    def operator_will_begin_computation(self, op: ComputableOperator) -> Awaitable[None] | None:
        """Called before the operator's work starts."""
        return None

    def operator_did_end_computation(
        self, op: ComputableOperator, output_tensors: list[Tensor]
    ) -> Awaitable[None] | None:
        """Called after it. The tensors may be kept."""
        return None

    def operator_will_begin_grads_computation(
        self, op: ComputableOperator
    ) -> Awaitable[None] | None:
        """Called before the operator's gradient is computed."""
        return None

    def operator_did_end_grads_computation(
        self, op: ComputableOperator, grads: dict[str, Tensor]
    ) -> Awaitable[None] | None:
        """Called after it, with a gradient for each floating input."""
        return None
