"""The upper layers, as the conveniences of the lower ones reach them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from serrano_py.backends import devices
from serrano_py.core.dtypes import Array
from serrano_py.core.modes import ComputationMode
from serrano_py.core.operator import Operator
from serrano_py.core.residents import Data, Resident
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import interpret
from serrano_py.onnx_io import protos
from serrano_py.runtime.awaiting import run_awaiting
from serrano_py.runtime.blocking import run_blocking
from serrano_py.runtime.execution import Execution
from serrano_py.runtime.fibers import Fiber
from serrano_py.runtime.listeners import listeners_of
from serrano_py.runtime.model import adopting
from serrano_py.runtime.operator_runs import OperatorStep
from serrano_py.runtime.scheduler import capacity_of


class Runtime:
    """Implements `core.engine.Engine`."""

    def compute(
        self, op: Operator, mode: ComputationMode, gradients: bool, upstream: Sequence[Any] | None
    ) -> Any:
        work = (lambda s: s.differentiate(upstream)) if gradients else OperatorStep.compute
        return run_blocking(_alone(op, mode, work))

    async def compute_async(
        self, op: Operator, mode: ComputationMode, gradients: bool, upstream: Sequence[Any] | None
    ) -> Any:
        work = (lambda s: s.differentiate(upstream)) if gradients else OperatorStep.compute
        return await run_awaiting(_alone(op, mode, work))

    def call(self, op: Operator, arrays: Sequence[Data]) -> list[Any]:
        results: list[Any] = run_blocking(
            _alone(op, ComputationMode.AUTO, lambda s: s.call(arrays))
        )
        return results

    def evaluate(self, symbol: Symbol, feeds: Mapping[str, Any]) -> Array:
        model = adopting(symbol.graph.copy(), warm=False)
        symbol.graph.draws += any(each.operator._is_random for each in ancestors([symbol]))
        return model.run(feeds, [symbol.name])[symbol.name]

    def export_proto(self, op: Operator) -> onnx.NodeProto:
        return protos.export_proto(op)

    def from_proto(self, node: onnx.NodeProto) -> Operator:
        return protos.from_proto(node)

    def resident(self, source: Any) -> Resident | None:
        return devices.resident(source)

    def claim(self, source: Any) -> list[int]:
        return devices.claim(source)

    def new_graph(self) -> Graph:
        return Graph()

    def interpret(self, outputs: Sequence[Symbol], feeds: Mapping[Symbol, Array]) -> list[Array]:
        return interpret(outputs, feeds)


def _alone(
    op: Operator, mode: ComputationMode, work: Callable[[OperatorStep], Fiber[Any]]
) -> Execution:
    def body(execution: Execution) -> Fiber[Any]:
        devices.check_mode(mode)
        return work(OperatorStep(execution, op, mode, execution.listeners))

    return Execution(capacity_of(None), body, listeners_of(op.computation_delegate))
