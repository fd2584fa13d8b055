"""Computing a list of operators, and whatever other operators they read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from serrano_py.backends.devices import check_mode
from serrano_py.core import chains, inference
from serrano_py.core.caches import cached_property
from serrano_py.core.delegation import Delegates
from serrano_py.core.errors import InputError, SerranoError
from serrano_py.core.modes import ComputationMode
from serrano_py.core.operator import Operator, supplied_outputs
from serrano_py.core.protocols import ComputableOperator
from serrano_py.core.tensor import Tensor, as_data, claim
from serrano_py.executor.demands import magnitude
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.listeners import listeners_of, merged
from serrano_py.runs.room import Demand
from serrano_py.serving.dependencies import Dependencies
from serrano_py.serving.operator_calls import ForeignCall, OperatorCall
from serrano_py.serving.task_graphs import perform_all

_LISTS_PER_WORKER = 8


class OperatorList:
    """The operators of one run: those that were listed, and then the others that they read."""

    def __init__(
        self, listed: Iterable[ComputableOperator], delegate: Delegates, mode: ComputationMode
    ) -> None:
        given: list[Any] = list(listed) if isinstance(listed, Iterable) else [None]
        self._mode, self._shared, self._listed = mode, listeners_of(delegate), len(given)
        #: Errors found here, which the run raises later so that its delegates hear of them.
        self._refusals: list[SerranoError] = []
        self.operators = chains.with_sources(filter(_is_operator, given))
        ours = [op for op in self.operators if isinstance(op, Operator)]
        #: Any other operator tells its own delegate.
        self.listeners = listeners_of(delegate, *(op.computation_delegate for op in ours))
        self.awaiting = {i for i, op in enumerate(self.operators) if _awaits(op)}
        #: What each operator has computed in this run.
        self.results: dict[int, list[Tensor]] = {}
        try:
            check_mode(mode)
            if not all(map(_is_operator, given)):
                raise InputError(
                    "A scheduler takes a list of instances of serrano_py.Operator, or of other"
                    " objects that satisfy ComputableOperator."
                )
            for op in ours:
                with inference.blaming(op):  # here, since `submit` begins on another thread
                    claim([*op.input_tensors, *supplied_outputs(op)])
        except SerranoError as error:
            self._refusals.append(error)

    @cached_property
    def dependencies(self) -> Dependencies:
        """Found within the run, which raises whatever is wrong with the operators."""
        return Dependencies(self.operators)

    async def compute(
        self,
        run: ActiveRun,
        gradients: bool = False,
        upstream: Sequence[Any] | None = None,
        share: float = 1.0,
    ) -> list[Any]:
        """The results of those listed; or their `gradients`, after computing what they read."""
        if self._refusals:
            raise self._refusals.pop()
        operators, listed = self.operators, range(self._listed)
        dependencies = self.dependencies
        after = {index: dependencies.writers_for(index) for index in range(len(operators))}
        computed = set[int]().union(*after.values()) if gradients else after
        dependencies.check_writes(computed)
        order = chains.ordered(operators, after)

        sizes = dependencies.sizes
        total = sum(sizes[index] for index in (*computed, *(listed if gradients else ()))) / share
        forward = {index: self.call(run, index, sizes[index] / total) for index in sorted(computed)}
        backward = {i: self.call(run, i, sizes[i] / total) for i in listed} if gradients else {}
        grads: dict[int, dict[str, Tensor]] = {}

        async def perform(index: int) -> None:
            self._renew_inputs(index)
            inputs = self.inputs_of(index)
            # A gradient follows the random draw of its computation, but needs the input as it was.
            if index in backward and dependencies.overwrites_input(index):
                grads[index] = await backward.pop(index).differentiate(inputs, upstream)
            if index in forward:
                self.results[index] = await forward[index].compute(inputs)
            if index in backward:
                outputs = self.results.get(index, ())
                grads[index] = await backward[index].differentiate(inputs, upstream, outputs)

        # Each operator is admitted for its own work. This admits the results that the list keeps.
        load = 1 / (_LISTS_PER_WORKER * run.admission.workers)
        nbytes = max(sizes, default=0)
        flow = OperatorList, magnitude(nbytes)
        await run.admit(Demand(flow, load, nbytes, awaits=bool(self.awaiting)))
        await perform_all(run, order, perform, self.awaiting)
        return [(grads if gradients else self.results)[index] for index in listed]

    def call(self, run: ActiveRun, index: int, share: float) -> OperatorCall | ForeignCall:
        op = self.operators[index]
        if not isinstance(op, Operator):
            return ForeignCall(run, op, self._mode, self._shared, share)
        listeners = merged(listeners_of(op.computation_delegate), self._shared)
        return OperatorCall(run, op, self._mode, listeners, share)

    def inputs_of(self, index: int) -> list[Any]:
        """An operator's inputs, with results in place of operators, labelled if that is
        unambiguous.
        """
        inputs, sources = (
            list(self.operators[index].input_tensors),
            self.dependencies.sources[index],
        )
        if not sources:
            return inputs
        found = {
            position: source.among(self.results[i]) for position, (i, source) in sources.items()
        }
        labels = {
            position: source.operator.operator_label for position, (_, source) in sources.items()
        }
        uses = Counter[str | None](
            label for label, _ in {(labels[p], id(y)) for p, y in found.items()}
        )
        uses.update(getattr(x, "label", None) for p, x in enumerate(inputs) if p not in sources)
        for position, result in found.items():
            inputs[position] = Tensor(
                as_data(result), labels[position] if uses[labels[position]] == 1 else None
            )
        return inputs

    def _renew_inputs(self, index: int) -> None:
        """An input that was its writer's earlier result becomes the new one."""
        inputs = self.operators[index].input_tensors
        for position, writer, output in self.dependencies.links[index]:
            if output is not None and writer != index:
                old, new = inputs[position], self.results[writer][output]
                if as_data(old) is not as_data(new):
                    inputs[position] = Tensor(new, getattr(old, "label", None))


def _is_operator(value: Any) -> bool:
    return isinstance(value, Operator | ComputableOperator) and not isinstance(value, type)


def _awaits(op: ComputableOperator) -> bool:
    return isinstance(op, Operator) and any(map(inference.is_async, (op.forward, op.backward)))
