"""The upper layers, as the conveniences of the lower ones reach them."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import anyio.lowlevel
import onnx
from numpy import ndarray

from serrano_py.backends import devices
from serrano_py.core import inference
from serrano_py.core.chains import source_of
from serrano_py.core.device_arrays import Data, DeviceArray
from serrano_py.core.dtypes import Array
from serrano_py.core.modes import ComputationMode
from serrano_py.core.operator import Operator, leave_results, supplied_outputs
from serrano_py.core.tensor import Tensor, as_data, result_tensor
from serrano_py.executor.parameters import NO_PARAMETERS
from serrano_py.graph.graph import Graph
from serrano_py.graph.scans import closed_scan
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import interpret
from serrano_py.models.model import adopting
from serrano_py.models.options import ModelOptions
from serrano_py.onnx_io import protos
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.awaiting import run_awaiting
from serrano_py.runs.blocking import run_blocking
from serrano_py.runs.listeners import listeners_of
from serrano_py.serving.operator_calls import OperatorCall, fill
from serrano_py.serving.operator_lists import OperatorList
from serrano_py.serving.operator_programs import identity_of, shortcuts
from serrano_py.serving.scheduler import admission_of

_AUTO = ComputationMode.AUTO


class Runtime:
    """Implements `core.engine.Engine`."""

    def compute(
        self, op: Operator, mode: ComputationMode, gradients: bool, upstream: Sequence[Any] | None
    ) -> Any:
        supplied = supplied_outputs(op)
        if not gradients and (arrays := _computed_by_shortcut(op, mode, supplied, False)):
            return fill(op, supplied, arrays) if supplied else _left_on(op, arrays)
        run, work = _work_for(op, mode)
        return run_blocking(run, work, op, mode, gradients, upstream)

    async def compute_async(
        self, op: Operator, mode: ComputationMode, gradients: bool, upstream: Sequence[Any] | None
    ) -> Any:
        supplied = supplied_outputs(op)
        if not gradients and (arrays := _computed_by_shortcut(op, mode, supplied, True)):
            await anyio.lowlevel.checkpoint()
            return fill(op, supplied, arrays) if supplied else _left_on(op, arrays)
        run, work = _work_for(op, mode)
        return await run_awaiting(run, work, op, mode, gradients, upstream)

    def call(self, op: Operator, inputs: Sequence[Any]) -> list[Any]:
        for value in inputs:
            if type(value) is not ndarray:
                with inference.blaming(op):
                    inputs = [*map(as_data, op._type_numbers(inputs))]
                break
        return _by_shortcut(op, inputs) or run_blocking(_run_of(op), _call, op, inputs)

    def evaluate(self, symbol: Symbol, feeds: Mapping[str, Any]) -> Array:
        model = adopting(symbol.graph.copy(), ModelOptions(), warm=False)
        symbol.graph.draws.count += any(each.operator._is_random for each in ancestors([symbol]))
        return model.run(feeds, [symbol.name])[symbol.name]

    def export_proto(self, op: Operator) -> onnx.NodeProto:
        return protos.export_proto(op)

    def from_proto(self, node: onnx.NodeProto) -> Operator:
        return protos.from_proto(node)

    def device_array(self, source: Any) -> DeviceArray | None:
        return devices.device_array(source)

    def claim(self, source: Any) -> list[int]:
        return devices.claim(source)

    scan = staticmethod(closed_scan)

    def new_graph(self) -> Graph:
        return Graph()

    def interpret(self, outputs: Sequence[Symbol], feeds: Mapping[Symbol, Array]) -> list[Array]:
        return interpret(outputs, feeds)


def _by_shortcut(
    op: Operator, inputs: Sequence[Any], only_tiny: bool = False, targets: Sequence[Any] = ()
) -> list[Array] | None:
    """The results of a short call that nobody watches, if one like it has been made."""
    if op.computation_delegate is not None:
        return None
    shortcut = shortcuts.find(identity_of(op), inputs, only_tiny)
    return (
        None
        if shortcut is None
        else shortcut.run(inputs, NO_PARAMETERS, admission_of(None), targets)
    )


def _computed_by_shortcut(
    op: Operator, mode: ComputationMode, supplied: list[Any], only_tiny: bool
) -> list[Array] | None:
    """The results for the operator's own tensors, if there is a shortcut."""
    if mode is not _AUTO:
        return None
    inputs, targets = [], []
    for x in op._input_tensors or ():
        inputs.append(x._array if type(x) is Tensor else x)
    for y in supplied:
        targets.append(y._array if type(y) is Tensor else y)
        if type(targets[-1]) is not ndarray:  # it may have to wait for a GPU
            return None
    return _by_shortcut(op, inputs, only_tiny, targets)


def _left_on(op: Operator, arrays: list[Array]) -> list[Tensor]:
    tensors = []
    for array in arrays:
        tensors.append(result_tensor(array))
    leave_results(op, tensors)
    return tensors


def _run_of(op: Operator) -> ActiveRun:
    delegate = op.computation_delegate
    return ActiveRun(admission_of(None), () if delegate is None else listeners_of(delegate))


def _work_for(
    op: Operator, mode: ComputationMode
) -> tuple[ActiveRun, Callable[..., Awaitable[Any]]]:
    for value in op.input_tensors:
        if type(value) is not Tensor and source_of(value):
            chain = OperatorList([op], None, mode)
            return ActiveRun(admission_of(None), chain.listeners), functools.partial(_last, chain)
    return _run_of(op), _compute


async def _last(
    chain: OperatorList,
    run: ActiveRun,
    op: Operator,
    mode: ComputationMode,
    gradients: bool,
    upstream: Sequence[Any] | None,
) -> Any:
    return (await chain.compute(run, gradients, upstream))[0]


def _compute(
    run: ActiveRun,
    op: Operator,
    mode: ComputationMode,
    gradients: bool,
    upstream: Sequence[Any] | None,
) -> Awaitable[Any]:
    call, inputs = OperatorCall(run, op, mode, run.listeners), op.input_tensors
    return call.differentiate(inputs, upstream) if gradients else call.compute(inputs)


def _call(run: ActiveRun, op: Operator, arrays: Sequence[Data]) -> Awaitable[list[Any]]:
    return OperatorCall(run, op, ComputationMode.AUTO, run.listeners).call(arrays)
