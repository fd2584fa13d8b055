"""The work of every call to a model, from its arguments to its named results.

`Model` has the public methods, each of which picks a way to wait. They all come here, as do maps,
states, generators and optimizers.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Awaitable, Collection, Hashable, Iterable, Sequence
from typing import Any, cast

from serrano_py.backends.devices import device_for
from serrano_py.core.caches import BoundedCache
from serrano_py.core.containers import unboxed
from serrano_py.core.delegation import Delegates
from serrano_py.core.device_arrays import Data, exported
from serrano_py.core.dtypes import Array
from serrano_py.core.errors import InputError
from serrano_py.core.forking import restart_after_fork
from serrano_py.core.stored_arrays import Weight
from serrano_py.core.tensor import as_array
from serrano_py.executor.execute import execute
from serrano_py.executor.feeds import (
    as_dictionary,
    axis_conflict,
    checked_feeds,
    claim_named,
    fitted,
    fitted_on,
)
from serrano_py.executor.parameters import ParameterSet
from serrano_py.executor.schedule import Watch
from serrano_py.executor.shortcuts import Shortcut, Shortcuts
from serrano_py.graph.control import all_operations
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.models.calls import Call, names_in, upstream_in
from serrano_py.models.options import ModelOptions
from serrano_py.models.requests import Program, Request, inputs_for, program_for
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.segment import DRAW
from serrano_py.plan.steps import is_late
from serrano_py.pool.batching import BatchQueue
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.builds import build
from serrano_py.runs.gates import Gate
from serrano_py.runs.listeners import listeners_of
from serrano_py.runs.run import logs_of
from serrano_py.serving.scheduler import admission_of

Arrays = dict[str, Array]

_MOST_REQUESTS = 32
_NONE_FED = frozenset[str]()


class Runner:
    """A model's graph, which must not be changed, its parameters and its cached programs."""

    def __init__(self, graph: Graph, options: ModelOptions) -> None:
        """Take `graph` over. Its parameters' arrays move out, so that packing can free them."""
        self.graph, self.options = graph, options
        self._plain_request = Request(
            device_for(options.mode),
            bool(options.optimize),
            bool(options.fast_math),
            options.precision,
        )
        weights = {}
        for name, symbol in graph.parameters.items():
            assert symbol.stored is not None
            weights[name], symbol.stored = Weight(symbol.stored), None
        #: The set that a run which began now would read.
        self.parameters = ParameterSet(weights)
        graph.release_quantized_weights()
        self._programs = BoundedCache[Request, Program](_MOST_REQUESTS)
        self._needs = BoundedCache[tuple[str, ...], frozenset[str]](_MOST_REQUESTS)
        own = (
            operation.operator.computation_delegate
            for operation in all_operations(graph.operations)
        )
        self._node_listeners = listeners_of(*own)
        self._shortcuts = Shortcuts()
        self._late_inputs = {name: x for name, x in graph.inputs.items() if is_late(x.dtype)}
        self._restart()
        restart_after_fork(self)
        if options.unpad is not None:
            self._add_program(self._plain_request)  # a model that does not suit is an error now

    def _restart(self) -> None:
        #: `gate` serializes the runs that assign, and `_lock` guards the swap of the parameters.
        self.gate, self._lock = Gate(), threading.Lock()

    def warm_up(self) -> None:
        """Compile for the likeliest shapes now, so that the first run need not."""
        program = self._add_program(self._plain_request)
        workers = admission_of(self.options.scheduler).workers
        with contextlib.suppress(InputError):  # no guess fits every model; its first run plans
            self.parameters.prepare(program.plans.plan(None), workers)
        for weight in self.parameters.weights.values():
            weight.leave_file()

    def new_run(self, delegate: Delegates) -> ActiveRun:
        """A run on the model's scheduler, which its delegates watch, and `delegate` too."""
        is_watched = self.options.delegate is not None or delegate is not None
        listeners = listeners_of(self.options.delegate, delegate) if is_watched else ()
        return ActiveRun(admission_of(self.options.scheduler), listeners, self._node_listeners)

    def by_shortcut(
        self, feeds: Any, outputs: Any, training: bool, delegate: Delegates, only_tiny: bool = False
    ) -> Arrays | None:
        """The results of a short call that nobody watches, if one like it has been made."""
        is_watched = delegate is not None or self.options.delegate is not None
        may_have = self._shortcuts.has_tiny if only_tiny else self._shortcuts.has_any
        if is_watched or not may_have or type(feeds) is not dict:
            return None
        if outputs is not None:
            if type(outputs) not in (list, tuple):  # an iterator can be read only once
                return None
            outputs = names_in(outputs)
        inputs = self._converted(feeds) if self._late_inputs else [*feeds.values()]
        shortcut = self._shortcuts.find(_asked(outputs, training, feeds), inputs, only_tiny)
        admission = admission_of(self.options.scheduler)
        if shortcut and (arrays := shortcut.run(inputs, self.parameters, admission)):
            return dict(zip(shortcut.names, arrays))  # noqa: B905
        return None

    def _converted(self, feeds: dict[str, Any]) -> list[Any]:
        """With strings and maps as a run has them. What is wrong is left for a run to report."""
        late = self._late_inputs
        try:
            return [
                fitted(x, late[name], "Input") if name in late else x for name, x in feeds.items()
            ]
        except InputError:
            return [None]

    def shortcut_for(self, inputs: Sequence[Any]) -> Shortcut | None:
        """That of a plain call which feeds all the inputs, in their order."""
        return self._shortcuts.find(_asked(None, False, self.graph.inputs), inputs, only_tiny=False)

    def compute(self, run: ActiveRun, call: Call) -> Awaitable[tuple[Arrays, Arrays]]:
        """`answer`, for a call whose arguments are as the user gave them."""
        self.accept(call)
        return self.answer(run, call)

    def accept(self, call: Call) -> None:
        """Normalize the arguments. This comes before any wait, so it is on the caller's thread."""
        if call.outputs is not None:
            call.outputs = names_in(call.outputs)
        if type(call.feeds) is not dict:
            needed = self.inputs_for(None if call.carry else call.outputs)
            call.feeds = as_dictionary(call.feeds, self.graph.inputs, needed)
        gpus = claim_named(call.feeds, "Input")
        if call.of is not None:
            call.of = upstream_in(call.of)
            gpus += claim_named(call.of, "Upstream gradient")
        call.gpus, call.reads_gpu = tuple(gpus), bool(gpus)

    async def answer(self, run: ActiveRun, call: Call) -> tuple[Arrays, Arrays]:
        """The work of every call: its outputs, and its gradients if there is an `of`."""
        # Say what the call asks for, and find or make the program for that.
        request = self._request(run, call)
        while (program := self._programs.get(request)) is None:
            await build(run, (self, request), self._add_program, request)

        # Check the feeds. On a GPU, that may have to wait for them.
        if call.reads_gpu:
            await run.leave_loop()
        fed = tuple(call.feeds)
        values = checked_feeds(
            call.feeds, program.inputs, program.needed, request.device, program.plans.takes_strides
        )
        if self.graph.strict_axes and program.shares_axes and (conflict := axis_conflict(values)):
            raise InputError(conflict)
        for name, symbol in program.upstream.items():
            values[symbol] = fitted_on(request.device, call.of[name], symbol, "Upstream gradient")
        if DRAW in program.plans.segment.inputs:
            values[DRAW] = self.draw(request.training, program.draws)

        # Execute it, on the parameters as they are now.
        if program.assignments:
            await run.acquire(self.gate)
        watch, logs = Watch.OWN, None
        if run.listeners:
            watch = Watch.ALL if any(each.lock_step for each in run.listeners) else watch
            logs = logs_of(run.view)

        def remember(bound: BoundPlan, batches: BatchQueue | None) -> None:
            inputs = {x: values.get(x) for x in map(program.inputs.__getitem__, fed)}
            asked = _asked(request.outputs, request.training, fed)
            self._shortcuts.keep(asked, run.admission.pool, bound, batches, inputs, program.outputs)

        is_plain = call.is_plain and not (
            program.assignments or run.listeners or run.node_listeners
        )
        parameters = self.parameters

        def execute_row(row: dict[Symbol, Any], share: float) -> Awaitable[list[Data]]:
            return execute(run, program.plans, row, parameters, watch, logs, share=share)

        arrays: Sequence[Data]
        try:
            if program.unpadding is not None:
                arrays = await program.unpadding.execute(run, values, execute_row)
            else:
                # A copy, as the run replaces the carried values.
                given, keep = dict(values) if call.carry else values, remember if is_plain else None
                arrays = await execute(
                    run, program.plans, given, parameters, watch, logs, remember=keep
                )
        except InputError as error:
            if conflict := axis_conflict(
                {x: values[x] for x in map(program.inputs.__getitem__, program.needed)}
            ):
                error.args = (f"{error} {conflict}",)
            raise

        # Hand over the results, and keep what it assigns.
        if program.assignments:
            assigned = map(as_array, arrays[-len(program.assignments) :])
            self.assign(dict(zip(program.assignments, assigned, strict=True)))
        results = map(unboxed, map(exported, arrays) if call.gpus else cast("list[Array]", arrays))
        named = dict(zip(program.outputs, results))  # noqa: B905  (the gradients follow)
        return named, dict(zip(program.gradients, results)) if call.of else {}  # noqa: B905

    def _request(self, run: ActiveRun, call: Call) -> Request:
        plain, defaults, of = self._plain_request, self.graph.defaults, call.of
        is_special = call.gpus or call.training or call.carry or run.listeners or defaults or of
        if not is_special and call.outputs is None:
            return plain
        return Request(
            device_for(self.options.mode, call.gpus),
            plain.optimize and not any(each.sees_every_node for each in run.listeners),
            plain.fast_math,
            "float32" if of or call.training else plain.precision,
            bool(call.training),
            call.outputs,
            frozenset(defaults.keys() & call.feeds.keys()) if defaults else _NONE_FED,
            tuple((name, value is not None) for name, value in of.items()) if of else (),
            None if call.wrt is None else names_in(call.wrt),
            call.carry,
            call.last_position,
        )

    def _add_program(self, request: Request) -> Program:
        return self._programs.get(request) or self._programs.put(
            request, program_for(self.graph, request, self.options.unpad)
        )

    def inputs_for(self, outputs: tuple[str, ...] | None) -> Collection[str]:
        if outputs is None:
            return self.graph.inputs | self.graph.defaults
        found = self._needs.get(outputs)
        mask = [] if self.options.unpad is None else [self.options.unpad]
        return found or self._needs.put(outputs, inputs_for(self.graph, outputs).union(mask))

    def parameter(self, name: str) -> Symbol:
        if name not in self.graph.parameters:
            raise InputError(f"The model has no parameter {name!r}.")
        return self.graph.parameters[name]

    def draw(self, training: bool, is_used: bool) -> Array:
        is_seeded = self.graph.seed is not None
        with self._lock:
            return self.graph.draws.take(is_seeded=is_seeded, training=training, is_used=is_used)

    def assign(self, arrays: Arrays) -> None:
        """Check `arrays` and make them parameters, without a copy. Nobody else may hold them."""
        for name, array in arrays.items():
            fitted(array, self.graph.parameters[name], "Parameter")
            array.flags.writeable = False
        self.commit(arrays)

    def commit(self, arrays: Arrays) -> None:
        with self._lock:
            self.parameters = self.parameters.updated(arrays)


def _asked(outputs: tuple[str, ...] | None, training: bool, fed: Iterable[str]) -> Hashable:
    """What a plain call asks for, as the key of a shortcut. The feeds' order is part of it."""
    return outputs, bool(training), *fed
