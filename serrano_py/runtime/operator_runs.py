"""Computing one operator on its own tensors, as a run or as a step of one."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from serrano_py.backends.devices import place_for, readable_at
from serrano_py.compiler.section import DRAW
from serrano_py.core import inference
from serrano_py.core.dtypes import dense, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.modes import ComputationMode
from serrano_py.core.operator import Operator, leave_results, supplied_outputs
from serrano_py.core.residents import Data, Resident, exported
from serrano_py.core.specs import TensorSpec
from serrano_py.core.tensor import Tensor, as_array, as_data, claim
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.random import RandomOperator
from serrano_py.runtime import operator_programs
from serrano_py.runtime.execution import Execution
from serrano_py.runtime.feeds import converted_at
from serrano_py.runtime.fibers import Fiber
from serrano_py.runtime.listeners import Listener
from serrano_py.runtime.notices import Notice
from serrano_py.runtime.operator_programs import Differentiation, OperatorProgram
from serrano_py.runtime.programs import execute, own_arrays
from serrano_py.runtime.run import ON_CPU, TO_CPU, TO_GPU, Ledger, StepRecord
from serrano_py.runtime.weights import NO_PARAMETERS
from serrano_py.runtime.wiring import Watch


class OperatorStep:
    """One call of an operator. To delegates it is one step, however many kernels it takes."""

    def __init__(
        self,
        execution: Execution,
        op: Operator,
        mode: ComputationMode,
        listeners: Sequence[Listener],
        share: float = 1.0,
    ) -> None:
        self._execution, self._op, self._mode, self._listeners = execution, op, mode, listeners
        if execution.listeners:
            self._ledger = _StepLedger(op, share)
            execution.account(self._ledger)

    def compute(self) -> Fiber[list[Tensor]]:
        op = self._op
        arrays = self._arrays(op.input_tensors)
        if supplied := supplied_outputs(op):
            return self._compute_into(supplied, arrays)
        return self._run(arrays, None, self._leave)

    def _compute_into(self, supplied: list[Any], arrays: list[Data]) -> Fiber[list[Tensor]]:
        yield from self._take_over([*arrays, *supplied])
        specs = inference.infer(self._op, [inference.spec_of(array) for array in arrays], arrays)
        inference.check_outputs(self._op, [*map(as_data, supplied)], specs)
        fill = functools.partial(self._fill, supplied)
        filled: list[Tensor] = yield from self._run(arrays, None, fill)
        return filled

    def _leave(self, results: list[Data]) -> list[Tensor]:
        leave_results(self._op, tensors := [*map(Tensor, results)])
        return tensors

    def _fill(self, supplied: list[Any], results: list[Data]) -> list[Tensor]:
        """The results were made apart, so an output may overlap an input in any way."""
        targets = [*map(as_data, supplied)]
        inference.check_outputs(self._op, targets, [*map(inference.spec_of, results)])
        for target, result in zip(targets, results, strict=True):
            if isinstance(target, Resident):
                target.fill(result)
            else:
                np.copyto(target, as_array(result))
        return [t if isinstance(t, Tensor) else Tensor(t) for t in supplied]

    def call(self, arrays: Sequence[Data]) -> Fiber[list[Any]]:
        tensors = yield from self._run(self._arrays(arrays), None, lambda rs: [*map(Tensor, rs)])
        return [exported(as_data(tensor)) for tensor in tensors]

    def differentiate(self, upstream: Sequence[Any] | None) -> Fiber[dict[str, Tensor]]:
        op = self._op
        with inference.blaming(op):
            tensors, slots = _distinct(
                [t if isinstance(t, Tensor) else Tensor(t) for t in op.input_tensors]
            )
        arrays = self._arrays(list(tensors.values()))
        given = [arrays[slot] for slot in slots]
        yield from self._take_over(
            [*arrays, *(upstream if isinstance(upstream, list | tuple) else ())]
        )
        specs = inference.infer(op, [inference.spec_of(array) for array in given], given)
        with inference.blaming(op):
            if upstream is not None:
                if not isinstance(upstream, list | tuple) or len(upstream) != len(specs):
                    raise InputError(f"upstream must be a list with {len(specs)} gradients.")
                for index, (gradient, spec) in enumerate(zip(upstream, specs, strict=True)):
                    arrays.append(_upstream(gradient, spec, index))
        keys = [key for key, tensor in tensors.items() if is_float(tensor.dtype.newbyteorder("="))]

        def land(results: list[Data]) -> dict[str, Tensor]:
            return {key: Tensor(result, key) for key, result in zip(keys, results, strict=True)}

        grads: dict[str, Tensor] = yield from self._run(
            arrays, Differentiation(slots, upstream is not None), land
        )
        return grads

    def _arrays(self, tensors: Sequence[Any]) -> list[Data]:
        try:
            return [*map(as_data, tensors)]
        except InputError:
            with inference.blaming(self._op):
                raise

    def _take_over(self, values: list[Any]) -> Fiber[list[int]]:
        """The GPUs of `values`. Even a check may wait for one, so with any we leave the loop."""
        with inference.blaming(self._op):
            gpus = claim(values)
        if gpus:
            yield from self._execution.off_loop()
        return gpus

    def _run(self, given: list[Data], how: Differentiation | None, land: Any) -> Fiber[Any]:
        execution, op = self._execution, self._op
        arrays: Sequence[Data] = [dense(x) for x in given if not isinstance(x, Resident)]
        if len(arrays) == len(given):
            place = place_for(self._mode)
        else:
            place = place_for(self._mode, (yield from self._take_over(given)))
            arrays = [readable_at(place, x) for x in given]
        key = operator_programs.key_of(op, arrays, how, place)
        found = operator_programs.cached(key, arrays)
        if found is None:
            yield from execution.off_loop()
            found = execution.call(operator_programs.build, key, op, arrays, how, place)
        values = dict(zip(found.inputs, arrays))  # noqa: B905
        if isinstance(op, RandomOperator):
            latest = op.latest_draw if how is not None else None
            values[DRAW] = np.array(op.next_draw() if latest is None else latest)
        try:
            if execution.listeners:
                return (yield from self._run_watched(found, values, how is not None, land))
            yield from execute(execution, found.program, values, NO_PARAMETERS)
            return land(own_arrays(found.outputs, values))
        finally:
            if key is None:  # or the user's operator and its tensors would wait for the collector
                found.graph.dismantle()

    def _run_watched(
        self, found: OperatorProgram, values: dict[Symbol, Data], gradients: bool, land: Any
    ) -> Fiber[Any]:
        execution, ledger = self._execution, self._ledger
        notice = Notice(execution, self._listeners, self._op, gradients)

        def begin() -> Fiber[None]:
            yield from notice.begin()
            ledger.begin()

        try:
            yield from execute(
                execution,
                found.program,
                values,
                NO_PARAMETERS,
                Watch.NONE,
                ledger.parts.append,
                begin,
            )
            results = land(own_arrays(found.outputs, values))
            ledger.end()
            yield from notice.end(lambda: results)
        except GeneratorExit:
            raise
        except BaseException as error:
            execution.stop(error)
            yield from notice.fail()
            raise
        return results


class _StepLedger:
    total = 1

    def __init__(self, op: Operator, share: float) -> None:
        self._op, self.share = op, share
        self.parts: list[Ledger] = []
        self._thread, self._start, self._end = 0, 0.0, 0.0

    def begin(self) -> None:
        self._thread, self._start = threading.get_ident(), time.perf_counter()

    def end(self) -> None:
        self._end = time.perf_counter()

    @property
    def completed(self) -> int:
        return int(bool(self._end))

    @property
    def fraction(self) -> float:
        return 1.0 if self._end else sum(part.share * part.fraction for part in self.parts)

    def records(self, run_id: int) -> list[StepRecord]:
        label, kind = self._op.operator_label, self._op.operator_kind
        parts = [record for part in self.parts for record in part.records(run_id)]
        kind += ON_CPU if any(part.kind.endswith(ON_CPU) for part in parts) else ""
        record = StepRecord(run_id, label, kind, (label,), self._thread, self._start, self._end)
        copies = [part._replace(label=label) for part in parts if part.kind in (TO_CPU, TO_GPU)]
        return [record, *copies] * self.completed


def _distinct(tensors: Sequence[Tensor]) -> tuple[dict[str, Tensor], tuple[int, ...]]:
    """The different tensors by their gradients' keys, and which of them each input is."""
    keys: dict[tuple[int, str | None], str] = {}
    distinct: dict[str, Tensor] = {}
    chosen = []
    for index, tensor in enumerate(tensors):
        label = f"input_{index}" if tensor.label is None else tensor.label
        array = exported(as_data(tensor))
        key = keys.setdefault((id(array), tensor.label), label)
        if exported(as_data(distinct.setdefault(key, tensor))) is not array:
            raise InputError(f"two different inputs have the label {key!r}.")
        chosen.append(key)
    slots = {key: slot for slot, key in enumerate(distinct)}
    return distinct, tuple(slots[key] for key in chosen)


def _upstream(gradient: Any, spec: TensorSpec, index: int) -> Data:
    """An output that is not floating passes no gradient on, so anything will do for it."""
    if not is_float(spec.dtype):
        return np.zeros((), spec.dtype)
    data = as_data(gradient)
    array = converted_at(data.gpu if isinstance(data, Resident) else None, data, spec.dtype)
    if not inference.has_shape(array, spec):
        raise InputError(f"upstream gradient {index} must be {spec.shape}, not {array.shape}.")
    return array
