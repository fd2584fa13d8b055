"""Computing one operator on its own tensors, as a run or as a step of one."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from serrano_py.backends.devices import check_mode, device_for, readable_on
from serrano_py.core import inference
from serrano_py.core.device_arrays import Data, DeviceArray, exported, made_dense
from serrano_py.core.dtypes import dense, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.modes import ComputationMode
from serrano_py.core.operator import Operator, detached, leave_results, supplied_outputs
from serrano_py.core.protocols import ComputableOperator
from serrano_py.core.specs import TensorSpec
from serrano_py.core.tensor import Tensor, as_array, as_data, claim
from serrano_py.executor.execute import execute
from serrano_py.executor.feeds import converted_on
from serrano_py.graph.values import is_pure
from serrano_py.operators.random import RandomOperator
from serrano_py.plan.segment import DRAW
from serrano_py.plan.strides import is_read_in_place
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.listeners import Listener
from serrano_py.runs.run import logs_of
from serrano_py.serving import operator_programs
from serrano_py.serving.operator_programs import Differentiation, identity_of, shortcuts
from serrano_py.serving.watching import OperatorLog, WatchedStep

Results = TypeVar("Results")


class OperatorCall:
    """One call of an operator. To delegates it is one step, however many kernels it takes."""

    def __init__(
        self,
        run: ActiveRun,
        op: Operator,
        mode: ComputationMode,
        listeners: Sequence[Listener],
        share: float = 1.0,
    ) -> None:
        check_mode(mode)
        self._run, self._op, self._mode, self._listeners = run, op, mode, listeners
        if run.listeners:
            self._log = OperatorLog(op.operator_label, op._operator_kind, share)
            logs_of(run.view).append(self._log)

    def compute(self, inputs: Sequence[Any]) -> Awaitable[list[Tensor]]:
        arrays = self._arrays(inputs)
        if supplied := supplied_outputs(self._op):
            return self._compute_into(supplied, arrays)
        return self._execute(arrays, None, self._leave)

    async def _compute_into(self, supplied: list[Any], arrays: list[Data]) -> list[Tensor]:
        op = self._op
        await self._take_over([*arrays, *supplied])
        specs = inference.infer(op, [inference.spec_of(array) for array in arrays], arrays)
        inference.check_outputs(op, targets := [*map(as_data, supplied)], specs)
        return await self._execute(arrays, None, functools.partial(fill, op, supplied), targets)

    def _leave(self, results: list[Data]) -> list[Tensor]:
        leave_results(self._op, tensors := [*map(Tensor, results)])
        return tensors

    async def call(self, arrays: Sequence[Data]) -> list[Any]:
        tensors = await self._execute(self._arrays(arrays), None, lambda rs: [*map(Tensor, rs)])
        return [exported(as_data(tensor)) for tensor in tensors]

    async def differentiate(
        self, inputs: Sequence[Any], upstream: Sequence[Any] | None, outputs: Sequence[Tensor] = ()
    ) -> dict[str, Tensor]:
        """Given the `outputs`, a user's `forward` is not called again."""
        op = self._op
        with inference.blaming(op):
            by_position = gradient_keys(inputs)
        tensors = {key: Tensor(x) for key, x in zip(by_position, inputs, strict=True)}
        slots = tuple(map({key: slot for slot, key in enumerate(tensors)}.__getitem__, by_position))
        arrays = self._arrays(list(tensors.values()))
        given = [arrays[slot] for slot in slots]
        await self._take_over([*arrays, *(upstream if isinstance(upstream, list | tuple) else ())])
        specs = inference.infer(op, [inference.spec_of(array) for array in given], given)
        with inference.blaming(op):
            if upstream is not None:
                if not isinstance(upstream, list | tuple) or len(upstream) != len(specs):
                    raise InputError(f"upstream must be a list with {len(specs)} gradients.")
                for index, (gradient, spec) in enumerate(zip(upstream, specs, strict=True)):
                    arrays.append(_upstream(gradient, spec, index))
        keys = [key for key, tensor in tensors.items() if is_float(tensor.dtype.newbyteorder("="))]

        def deliver(results: list[Data]) -> dict[str, Tensor]:
            return {key: Tensor(result, key) for key, result in zip(keys, results, strict=True)}

        known = [] if is_pure(op) else self._arrays(outputs)
        how = Differentiation(slots, upstream is not None, len(known))
        return await self._execute([*arrays, *known], how, deliver)

    def _arrays(self, tensors: Sequence[Any]) -> list[Data]:
        try:
            return [*map(as_data, tensors)]
        except InputError:
            with inference.blaming(self._op):
                raise

    async def _take_over(self, values: list[Any]) -> list[int]:
        """Claim the `values` that are on GPUs, and return those GPUs.

        With any, the run leaves the event loop, since even a check may have to wait for the device.
        """
        with inference.blaming(self._op):
            gpus = claim(values)
        if gpus:
            await self._run.leave_loop()
        return gpus

    async def _execute(
        self,
        given: list[Data],
        how: Differentiation | None,
        deliver: Callable[[list[Data]], Results],
        targets: Sequence[Data] = (),
    ) -> Results:
        """`deliver` turns the results into what the caller, and the delegates, get."""
        run, op = self._run, self._op
        arrays: Sequence[Data] = [
            x if is_read_in_place(x) else dense(x) for x in given if not isinstance(x, DeviceArray)
        ]
        if len(arrays) == len(given):
            device = device_for(self._mode)
        else:
            device = device_for(self._mode, await self._take_over(given))
            arrays = [readable_on(device, x) for x in given]
        # The caller may change `op` during any wait, so what is cached must not read it after one.
        identity = identity_of(op)
        key = operator_programs.key_of(op, identity, arrays, how, device)
        program = operator_programs.cached(key, arrays)
        if program is None:
            source = op if key is None else detached(op)
            await run.leave_loop()
            program = run.call(operator_programs.build, key, source, arrays, how, device)
        if not program.plans.takes_strides:
            arrays = [*map(made_dense, arrays)]
        values = dict(zip(program.inputs, arrays))  # noqa: B905
        if isinstance(op, RandomOperator) or DRAW in program.plans.segment.inputs:
            drawing = cast(RandomOperator, op)  # or a function's operator, which draws as one does
            latest = drawing.latest_draw if how is not None else None
            draw = drawing.next_draw() if latest is None else latest
            values[DRAW] = np.array([draw, draw, 0], np.uint64)
        try:
            if not run.listeners:
                remember = None
                if identity is not None and how is None and not op._is_random:
                    pool, inputs = run.admission.pool, dict(values)
                    remember = functools.partial(shortcuts.keep, identity, pool, inputs=inputs)
                work = execute(run, program.plans, values, remember=remember, targets=targets)
                return deliver(await work)
            async with WatchedStep(run, self._listeners, op, how is not None, self._log) as step:
                outputs = await execute(
                    run,
                    program.plans,
                    values,
                    logs=self._log.parts,
                    before_work=step.begin,
                    targets=targets,
                )
                return await step.end(deliver(outputs))
        finally:
            if key is None:  # or the user's operator and its tensors would wait for the collector
                program.graph.dismantle()


def fill(op: Operator, supplied: list[Any], results: Sequence[Data]) -> list[Tensor]:
    """Copy into the caller's tensors those results that kernels have not written there."""
    targets = [*map(as_data, supplied)]
    inference.check_outputs(op, targets, [*map(inference.spec_of, results)])
    for target, result in zip(targets, results, strict=True):
        if isinstance(target, DeviceArray):
            target.fill(result)
        elif target is not result:
            np.copyto(target, as_array(result))
    return [t if isinstance(t, Tensor) else Tensor(t) for t in supplied]


class ForeignCall:
    """One call of an operator that implements `ComputableOperator` and is no `Operator`."""

    def __init__(
        self,
        run: ActiveRun,
        op: ComputableOperator,
        mode: ComputationMode,
        listeners: Sequence[Listener],
        share: float,
    ) -> None:
        self._run, self._op, self._mode = run, op, mode
        self._listeners = [x for x in listeners if x.delegate is not op.computation_delegate]
        self._log = OperatorLog(op.operator_label, type(op).__name__, share)
        logs_of(run.view).append(self._log)

    async def compute(self, inputs: Sequence[Any]) -> list[Tensor]:
        return await self._call(False, self._op.compute)

    async def differentiate(
        self, inputs: Sequence[Any], upstream: Sequence[Any] | None, outputs: Sequence[Tensor] = ()
    ) -> dict[str, Tensor]:
        return await self._call(True, self._op.grad_compute, *[upstream] * (upstream is not None))

    async def _call(self, gradients: bool, method: Callable[..., Results], *more: Any) -> Results:
        async with WatchedStep(self._run, self._listeners, self._op, gradients, self._log) as step:
            await step.begin()
            return await step.end(self._run.call(method, self._mode, *more))


def gradient_keys(inputs: Sequence[Any]) -> list[str]:
    """The key of each input's gradient. One tensor that comes twice has one key.

    A default key gives way to a label that is spelt like it, and takes a trailing underscore.
    """
    tensors = [*map(Tensor, inputs)]
    labels = {tensor.label for tensor in tensors}
    keys: dict[tuple[int, str | None], str] = {}
    arrays: dict[str, Any] = {}
    chosen = []
    for index, tensor in enumerate(tensors):
        label = f"input_{index}" if tensor.label is None else tensor.label
        while tensor.label is None and label in labels:
            label += "_"
        array = exported(as_data(tensor))
        chosen.append(key := keys.setdefault((id(array), tensor.label), label))
        if arrays.setdefault(key, array) is not array:
            raise InputError(f"two different inputs have the label {key!r}.")
    return chosen


def _upstream(gradient: Any, spec: TensorSpec, index: int) -> Data:
    """An output that is not floating passes no gradient on, so anything will do for it."""
    if not is_float(spec.dtype):
        return np.zeros((), spec.dtype)
    data = as_data(gradient)
    array = converted_on(data.gpu if isinstance(data, DeviceArray) else None, data, spec.dtype)
    if not inference.has_shape(array, spec):
        raise InputError(f"upstream gradient {index} must be {spec.shape}, not {array.shape}.")
    return array
