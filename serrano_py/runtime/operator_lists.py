"""Running a list of operators, each as soon as those that it reads from have ended."""

from __future__ import annotations

import functools
import graphlib
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.inference import title
from serrano_py.core.modes import ComputationMode
from serrano_py.core.operator import Operator, supplied_outputs
from serrano_py.core.residents import Data, Resident
from serrano_py.core.tensor import Tensor, as_data
from serrano_py.runtime.execution import Execution
from serrano_py.runtime.fibers import Fiber, Job, Task
from serrano_py.runtime.listeners import Listener, listeners_of, merged
from serrano_py.runtime.operator_runs import OperatorStep


class OperatorList:
    """At most one operator per worker is under way, so that a begin means that work begins."""

    def __init__(
        self,
        execution: Execution,
        operators: Sequence[Operator],
        listeners: Sequence[Listener],
        mode: ComputationMode,
        gradients: bool,
    ) -> None:
        self._execution, self._operators, self._gradients = execution, operators, gradients
        #: For each operator: (its input, another operator, that one's output) that are one tensor.
        self._links = [[] for _ in operators] if gradients else _links(operators)
        self._order = graphlib.TopologicalSorter(
            {index: {writer for _, writer, _ in links} for index, links in enumerate(self._links)}
        )
        try:
            self._order.prepare()
        except graphlib.CycleError as cycle:
            names = " -> ".join(title(operators[index]) for index in cycle.args[1])
            raise InputError(
                f"The operators read each other's outputs in a cycle: {names}."
            ) from None
        self._sizes = [1 + sum(as_data(x).nbytes for x in op.input_tensors) for op in operators]
        total = sum(self._sizes)
        self._steps = [
            OperatorStep(
                execution,
                op,
                mode,
                merged(listeners_of(op.computation_delegate), listeners),
                size / total,
            )
            for op, size in zip(operators, self._sizes, strict=True)
        ]
        self._results: list[Any] = [None] * len(operators)
        self._lock = threading.Lock()
        self._ready: deque[int] = deque()
        self._running = 0
        self._resume: Job | None = None

    def run(self) -> Fiber[list[Any]]:
        yield from self._execution.admit(max(self._sizes, default=0))
        yield self._start
        self._execution.check()
        return self._results

    def _start(self, resume: Job) -> None:
        self._resume, self._running = resume, 1
        self._advance(None, None, None)

    def _advance(self, ended: int | None, result: Any, error: BaseException | None) -> None:
        execution = self._execution
        if error is not None:
            execution.stop(error)
        with self._lock:
            self._running -= 1
            if ended is not None and error is None:
                self._results[ended] = result
                self._order.done(ended)
            self._ready += sorted(self._order.get_ready())
            room = 0 if execution.stopped else execution.capacity.workers - self._running
            starting = [self._ready.popleft() for _ in range(min(room, len(self._ready)))]
            self._running += len(starting)
            resume = None
            if not self._running:
                resume, self._resume = self._resume, None
        for index in starting:
            Task(self._one(index), functools.partial(self._advance, index))()
        if resume is not None:
            resume()

    def _one(self, index: int) -> Fiber[Any]:
        yield from self._execution.to_pool()
        if self._gradients:
            return (yield from self._steps[index].differentiate(None))
        inputs = self._operators[index].input_tensors
        for place, writer, output in self._links[index]:
            if output is not None:  # an earlier result, which stays as it is: read the new one
                label = getattr(inputs[place], "label", None)
                inputs[place] = Tensor(self._results[writer][output], label)
        return (yield from self._steps[index].compute())


def _links(operators: Sequence[Operator]) -> list[list[tuple[int, int, int | None]]]:
    if len({id(op) for op in operators}) < len(operators):
        raise InputError("An operator is in the list twice, and would write its outputs twice.")
    reads = [[as_data(x) for x in op.input_tensors] for op in operators]
    writes = [[as_data(y) for y in op.output_tensors] for op in operators]
    region = _regions([array for arrays in (*reads, *writes) for array in arrays])
    written: dict[int, list[tuple[Data, int, int | None]]] = defaultdict(list)
    for index, op in enumerate(operators):
        in_place = bool(supplied_outputs(op))
        for output, array in enumerate(writes[index]):
            for other, writer, _ in written[region[id(array)]]:
                if _overlap(array, other):
                    raise InputError(
                        f"{title(operators[writer])} and {title(op)} write one tensor."
                    )
            written[region[id(array)]].append((array, index, None if in_place else output))
    return [
        [
            (place, writer, output)
            for place, array in enumerate(arrays)
            for other, writer, output in written[region[id(array)]]
            if writer != index and (array is other or (output is None and _overlap(array, other)))
        ]
        for index, arrays in enumerate(reads)
    ]


def _regions(arrays: Sequence[Data]) -> dict[int, int]:
    """A number for each array, by its id. Arrays with different numbers share no memory.

    By address, because two imports of one DLPack tensor have no base in common.
    """
    regions, number, end = {}, 0, 0
    for (low, high), identity in sorted(
        (byte_bounds(_footprint(array)), id(array)) for array in arrays
    ):
        number += low >= end
        regions[identity], end = number, max(end, high, low + 1)
    return regions


def _overlap(a: Data, b: Data) -> bool:
    return a is b or bool(np.shares_memory(_footprint(a), _footprint(b)))


def _footprint(data: Data) -> Array:
    """The host and its GPUs have one address space between them."""
    return data.footprint() if isinstance(data, Resident) else data
