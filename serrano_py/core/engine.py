"""The one way for the lower layers to call the upper ones, by dependency inversion.

`Operator.compute` and `Symbol.eval` are conveniences of low layers that need the whole runtime.
They reach it through this protocol, which the package binds once, when it is imported.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import onnx

    from serrano_py.core.device_arrays import DeviceArray
    from serrano_py.core.dtypes import Array
    from serrano_py.core.modes import ComputationMode
    from serrano_py.core.operator import Operator
    from serrano_py.graph.graph import Graph
    from serrano_py.graph.symbol import Symbol


class Engine(Protocol):
    def compute(
        self, op: Operator, mode: ComputationMode, gradients: bool, upstream: Sequence[Any] | None
    ) -> Any:
        """Run one operator on its own tensors."""

    async def compute_async(
        self, op: Operator, mode: ComputationMode, gradients: bool, upstream: Sequence[Any] | None
    ) -> Any:
        """The same, on the scheduler's pool."""

    def call(self, op: Operator, inputs: Sequence[Any]) -> list[Any]:
        """Run one operator on arrays and numbers, and leave its own tensors alone."""

    def evaluate(self, symbol: Symbol, feeds: Mapping[str, Any]) -> Array:
        """Run as much of a graph as `symbol` needs."""

    def export_proto(self, op: Operator) -> onnx.NodeProto: ...

    def from_proto(self, node: onnx.NodeProto) -> Operator: ...

    def device_array(self, source: Any) -> DeviceArray | None:
        """A handle on a DLPack array, or None unless it is on a GPU."""

    def claim(self, source: Any) -> list[int]:
        """The GPU that a DLPack array is on, if any. Work queued on it is ordered before ours."""

    def new_graph(self) -> Graph:
        """An empty graph."""

    def scan(
        self,
        step: Callable[[list[Symbol], list[Symbol], list[Symbol]], Sequence[Symbol]],
        initial: Sequence[Symbol],
        xs: Sequence[Symbol],
        captured: Sequence[Symbol],
        reverse: bool,
    ) -> Sequence[Symbol]:
        """Add a loop of `step(carried, rows, captured)` over the first axis of `xs`."""

    def interpret(self, outputs: Sequence[Symbol], feeds: Mapping[Symbol, Array]) -> list[Array]:
        """Evaluate symbols by their operators' NumPy forms."""


_bound: list[Engine] = []


def bind(engine: Engine) -> None:
    _bound[:] = [engine]


def engine() -> Engine:
    return _bound[0]
