"""A graph that is ready to run, with its parameters."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Collection,
    Generator,
    Hashable,
    Iterable,
    Mapping,
)
from typing import Any, cast

import anyio.lowlevel

from serrano_py.backends.devices import check_mode, device_for
from serrano_py.core.caches import BoundedCache
from serrano_py.core.containers import unboxed
from serrano_py.core.delegation import Delegates
from serrano_py.core.device_arrays import exported
from serrano_py.core.dtypes import Array, frozen
from serrano_py.core.errors import InputError
from serrano_py.core.forking import restart_after_fork
from serrano_py.core.modes import ComputationMode
from serrano_py.core.specs import TensorSpec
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
from serrano_py.executor.shortcuts import Shortcuts
from serrano_py.graph.control import all_operations
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.models.calls import Call, names_in, upstream_in
from serrano_py.models.maps.consumers import iterate
from serrano_py.models.maps.local import AwaitingMap, BlockingMap
from serrano_py.models.parameter_values import ParameterValues
from serrano_py.models.requests import Program, Request, inputs_for, keep_only, program_for
from serrano_py.models.state import State, StateHold
from serrano_py.onnx_io.notes import metadata_in, with_metadata
from serrano_py.onnx_io.saving import save
from serrano_py.plan.plan import BoundPlan
from serrano_py.plan.segment import DRAW
from serrano_py.pool.batching import BatchQueue
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.awaiting import run_awaiting
from serrano_py.runs.blocking import run_blocking
from serrano_py.runs.builds import build
from serrano_py.runs.gates import Gate
from serrano_py.runs.listeners import listeners_of
from serrano_py.runs.run import logs_of
from serrano_py.serving.scheduler import Scheduler, admission_of

Arrays = dict[str, Array]

_MOST_REQUESTS = 32
_NONE_FED = frozenset[str]()


class Model:
    """A graph, compiled, with the current values of its parameters.

    Any number of threads and tasks may run one model at once. With `optimize=False` every node
    is a step of its own. `fast_math` trades a little accuracy in exp, tanh and erf for speed.
    With `mode=AUTO` a run is on the GPU if a feed is. Its results are then CuPy arrays.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        scheduler: Scheduler | None = None,
        mode: ComputationMode = ComputationMode.AUTO,
        optimize: bool = True,
        fast_math: bool = False,
        delegate: Delegates = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise InputError(
                f"Model takes a Graph, not a {type(graph).__name__}: for a file, call load."
            )
        self._adopt(graph.copy(), scheduler, mode, optimize, fast_math, delegate)
        self._warm_up()

    def _adopt(
        self,
        graph: Graph,
        scheduler: Scheduler | None,
        mode: ComputationMode,
        optimize: bool,
        fast_math: bool,
        delegate: Delegates,
    ) -> None:
        """Take `graph` over. Its parameters' arrays move out, so that packing can free them."""
        if scheduler is not None and not isinstance(scheduler, Scheduler):
            raise InputError(f"scheduler must be a Scheduler, not {scheduler!r}.")
        self._graph, self._scheduler, self._delegate = graph, scheduler, delegate
        listeners_of(delegate)  # a bad one is an error now, and not in every run
        check_mode(mode)
        self._mode = mode
        #: The file's `metadata_props`, which `save` writes as they then are.
        self.metadata: dict[str, str] = metadata_in(graph.header)
        self._optimize, self._fast_math = bool(optimize), bool(fast_math)
        self._plain_request = Request(device_for(mode), self._optimize, self._fast_math)
        weights = {}
        for name, symbol in graph.parameters.items():
            assert symbol.stored is not None
            weights[name], symbol.stored = Weight(symbol.stored), None
        self._parameters = ParameterSet(weights)
        graph.release_quantized_weights()
        self._programs = BoundedCache[Request, Program](_MOST_REQUESTS)
        self._needs = BoundedCache[tuple[str, ...], frozenset[str]](_MOST_REQUESTS)
        own = (
            operation.operator.computation_delegate
            for operation in all_operations(graph.operations)
        )
        self._node_listeners = listeners_of(*own)
        self._locks, self._shortcuts = _Locks(), Shortcuts()

    def _warm_up(self) -> None:
        """Compile for the likeliest shapes now, so that the first run need not."""
        program = self._add_program(self._plain_request)
        with contextlib.suppress(InputError):  # no guess fits every model; its first run plans
            self._parameters.prepare(
                program.plans.plan(None), admission_of(self._scheduler).workers
            )
        for weight in self._parameters.weights.values():
            weight.leave_file()

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {name: symbol.spec for name, symbol in self._graph.inputs.items()}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {name: symbol.spec for name, symbol in self._graph.outputs.items()}

    @property
    def parameters(self) -> Arrays:
        """The current values, as read-only arrays. Each is unpacked when it is first read."""
        return ParameterValues(self._parameters.weights)

    @property
    def graph(self) -> Graph:
        """A copy of the graph, with the current parameters, to inspect or to extend."""
        self._graph.draws.own_offset()  # so that a copy goes on with the same masks
        graph = self._graph.copy()
        graph.header = with_metadata(graph.header, self.metadata)
        for name, weight in self._parameters.weights.items():
            graph.parameters[name].stored = weight.unpacked
        return graph

    def update(self, parameters: Mapping[str, Any]) -> None:
        """Replace some parameters, all at once: a run sees the old set or the new."""
        arrays = {
            name: fitted(value, self._parameter(name), "Parameter")
            for name, value in parameters.items()
        }
        self._commit({name: frozen(array) for name, array in arrays.items()})

    def __call__(self, /, **feeds: Any) -> Arrays:
        """`run`, with the feeds as keywords."""
        return self.run(feeds)

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        *,
        state: State | None = None,
        training: bool = False,
        delegate: Delegates = None,
    ) -> Arrays:
        """The model's outputs for `feeds`, or the values that `outputs` names.

        A `state` supplies the inputs that it carries, and keeps their outputs.
        """
        if state is None and (results := self._by_shortcut(feeds, outputs, training, delegate)):
            return results
        run, call = new_run(self, delegate), Call(feeds, outputs, training)
        if state is None:
            return run_blocking(run, self._compute, call)[0]
        with StateHold(state, self, run, blocks=True) as hold:
            return run_blocking(run, hold.compute, call)

    async def run_async(
        self,
        feeds: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        *,
        state: State | None = None,
        training: bool = False,
        delegate: Delegates = None,
    ) -> Arrays:
        """Like `run`. Cancelling the call stops the work."""
        if state is None and (
            results := self._by_shortcut(feeds, outputs, training, delegate, only_tiny=True)
        ):
            await anyio.lowlevel.checkpoint()
            return results
        run, call = new_run(self, delegate), Call(feeds, outputs, training)
        if state is None:
            return (await run_awaiting(run, self._compute, call))[0]
        with StateHold(state, self, run, blocks=False) as hold:
            return await run_awaiting(run, hold.compute, call)

    def map(
        self,
        requests: Iterable[Mapping[str, Any]],
        outputs: Iterable[str] | None = None,
        delegate: Delegates = None,
    ) -> Generator[Arrays, None, None]:
        """What `run` gives for each of `requests`, in order. Leaving the loop cancels the rest.

        Many are under way at once, so they are batched. A source other than a list or a tuple is
        read on a thread of its own, so that results are yielded while it waits.
        """
        names = None if outputs is None else names_in(outputs)
        runs = functools.partial(new_run, self, delegate)
        return iterate(BlockingMap(self, requests, names, runs).results())

    def map_async(
        self,
        requests: Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]],
        outputs: Iterable[str] | None = None,
        delegate: Delegates = None,
    ) -> AsyncGenerator[Arrays, None]:
        """Like `map`, for `async for`. The requests may come from an async iterable too."""
        names = None if outputs is None else names_in(outputs)
        runs = functools.partial(new_run, self, delegate)
        return AwaitingMap(self, requests, names, runs).results()

    def grad(
        self,
        feeds: Mapping[str, Any],
        of: str | Mapping[str, Any],
        wrt: Iterable[str] | None = None,
        *,
        training: bool = True,
        delegate: Delegates = None,
    ) -> tuple[Arrays, Arrays]:
        """The outputs, and the gradients for `wrt`: by default, for the trainable parameters.

        `of` is the name of a value whose gradient is ones, or a gradient for each of several.
        """
        call = Call(feeds, training=training, of=of or {}, wrt=wrt)
        return run_blocking(new_run(self, delegate), self._compute, call)

    async def grad_async(
        self,
        feeds: Mapping[str, Any],
        of: str | Mapping[str, Any],
        wrt: Iterable[str] | None = None,
        *,
        training: bool = True,
        delegate: Delegates = None,
    ) -> tuple[Arrays, Arrays]:
        """Like `grad`. Cancelling the call stops the work."""
        call = Call(feeds, training=training, of=of or {}, wrt=wrt)
        return await run_awaiting(new_run(self, delegate), self._compute, call)

    def save(self, path: str | os.PathLike[str], outputs: Iterable[str] | None = None) -> None:
        """Write standard ONNX, with today's parameters. A failure leaves the old file whole.

        With `outputs`, the file holds only what a run for those values needs, and assigns nothing.
        """
        graph = self.graph
        if outputs is not None:
            keep_only(graph, names_in(outputs))
        save(graph, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return adopting, (self.graph, None, self._mode, self._optimize, self._fast_math)

    def __repr__(self) -> str:
        return f"<Model: {list(self._graph.inputs)} -> {list(self._graph.outputs)}>"

    def _repr_svg_(self) -> str | None:
        return self._graph._repr_svg_()

    def _by_shortcut(
        self, feeds: Any, outputs: Any, training: bool, delegate: Delegates, only_tiny: bool = False
    ) -> Arrays | None:
        """The results of a short call that nobody watches, if one like it has been made."""
        is_watched = delegate is not None or self._delegate is not None
        if is_watched or not self._shortcuts.has_any or type(feeds) is not dict:
            return None
        if outputs is not None:
            if type(outputs) not in (list, tuple):  # an iterator can be read only once
                return None
            outputs = names_in(outputs)
        inputs = [*feeds.values()]
        shortcut = self._shortcuts.find(_asked(outputs, training, feeds), inputs, only_tiny)
        admission = admission_of(self._scheduler)
        if shortcut and (arrays := shortcut.run(inputs, self._parameters, admission)):
            return dict(zip(shortcut.names, arrays))  # noqa: B905
        return None

    def _compute(self, run: ActiveRun, call: Call) -> Awaitable[tuple[Arrays, Arrays]]:
        """The work of every call: its outputs, and its gradients if there is an `of`."""
        self._accept(call)
        return self._answer(run, call)

    def _accept(self, call: Call) -> None:
        """Normalize the arguments. This comes before any wait, so it is on the caller's thread."""
        if call.outputs is not None:
            call.outputs = names_in(call.outputs)
        if type(call.feeds) is not dict:
            needed = self._inputs_for(None if call.carry else call.outputs)
            call.feeds = as_dictionary(call.feeds, self._graph.inputs, needed)
        gpus = claim_named(call.feeds, "Input")
        if call.of is not None:
            call.of = upstream_in(call.of)
            gpus += claim_named(call.of, "Upstream gradient")
        call.gpus, call.reads_gpu = tuple(gpus), bool(gpus)

    async def _answer(self, run: ActiveRun, call: Call) -> tuple[Arrays, Arrays]:
        # Say what the call asks for, and find or make the program for that.
        request = self._request(run, call)
        while (program := self._programs.get(request)) is None:
            await build(run, (self, request), self._add_program, request)

        # Check the feeds. On a GPU, that may have to wait for them.
        if call.reads_gpu:
            await run.leave_loop()
        fed = tuple(call.feeds)
        values = checked_feeds(call.feeds, program.inputs, program.needed, request.device)
        if self._graph.strict_axes and program.shares_axes and (conflict := axis_conflict(values)):
            raise InputError(conflict)
        for name, symbol in program.upstream.items():
            values[symbol] = fitted_on(request.device, call.of[name], symbol, "Upstream gradient")
        if DRAW in program.plans.segment.inputs:
            values[DRAW] = self._draw(request.training, program.draws)

        # Execute it, on the parameters as they are now.
        if program.assignments:
            await run.acquire(self._locks.gate)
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
        try:
            # A copy, as the run replaces the carried values.
            given = dict(values) if call.carry else values
            arrays = await execute(
                run,
                program.plans,
                given,
                self._parameters,
                watch,
                logs,
                remember=remember if is_plain else None,
            )
        except InputError as error:
            needed = map(program.inputs.__getitem__, program.needed)
            if conflict := axis_conflict({x: values[x] for x in needed}):
                error.args = (f"{error} {conflict}",)
            raise

        # Hand over the results, and keep what it assigns.
        if program.assignments:
            assigned = map(as_array, arrays[-len(program.assignments) :])
            self._assign(dict(zip(program.assignments, assigned, strict=True)))
        results = map(unboxed, map(exported, arrays) if call.gpus else cast("list[Array]", arrays))
        named = dict(zip(program.outputs, results))  # noqa: B905  (the gradients follow)
        return named, dict(zip(program.gradients, results)) if call.of else {}  # noqa: B905

    def _request(self, run: ActiveRun, call: Call) -> Request:
        defaults, of = self._graph.defaults, call.of
        is_special = call.gpus or call.training or call.carry or run.listeners or defaults or of
        if not is_special and call.outputs is None:
            return self._plain_request
        return Request(
            device_for(self._mode, call.gpus),
            self._optimize and not any(each.sees_every_node for each in run.listeners),
            self._fast_math,
            bool(call.training),
            call.outputs,
            frozenset(defaults.keys() & call.feeds.keys()) if defaults else _NONE_FED,
            tuple((name, value is not None) for name, value in of.items()) if of else (),
            None if call.wrt is None else names_in(call.wrt),
            call.carry,
            call.last_position,
        )

    def _add_program(self, request: Request) -> Program:
        found = self._programs.get(request)
        return found or self._programs.put(request, program_for(self._graph, request))

    def _inputs_for(self, outputs: tuple[str, ...] | None) -> Collection[str]:
        if outputs is None:
            return self._graph.inputs | self._graph.defaults
        found = self._needs.get(outputs)
        return found or self._needs.put(outputs, inputs_for(self._graph, outputs))

    def _parameter(self, name: str) -> Symbol:
        if name not in self._graph.parameters:
            raise InputError(f"The model has no parameter {name!r}.")
        return self._graph.parameters[name]

    def _draw(self, training: bool, is_used: bool) -> Array:
        is_seeded = self._graph.seed is not None
        with self._locks.lock:
            return self._graph.draws.take(is_seeded=is_seeded, training=training, is_used=is_used)

    def _assign(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            fitted(array, self._graph.parameters[name], "Parameter")
            array.flags.writeable = False
        self._commit(arrays)

    def _commit(self, arrays: Arrays) -> None:
        with self._locks.lock:
            self._parameters = self._parameters.updated(arrays)


class _Locks:
    """`gate` serializes the runs that assign, and `lock` guards the swap of the parameters."""

    def __init__(self) -> None:
        self._restart()
        restart_after_fork(self)

    def _restart(self) -> None:
        self.gate, self.lock = Gate(), threading.Lock()


def graph_in(model: Model) -> Graph:
    """The model's own graph, which must not be changed."""
    return model._graph


def parameters_of(model: Model) -> ParameterSet:
    """The set that a run which began now would read."""
    return model._parameters


def new_run(model: Model, delegate: Delegates) -> ActiveRun:
    """A run on the model's scheduler, which its delegates watch, and `delegate` too."""
    is_watched = model._delegate is not None or delegate is not None
    listeners = listeners_of(model._delegate, delegate) if is_watched else ()
    return ActiveRun(admission_of(model._scheduler), listeners, model._node_listeners)


class Updater:
    """What an optimizer needs of a model: to read parameters and replace them under one lock."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def new_run(self) -> ActiveRun:
        return ActiveRun(admission_of(self._model._scheduler))

    async def acquire(self, run: ActiveRun) -> None:
        await run.acquire(self._model._locks.gate)

    def weight_and_gradient(self, name: str, gradient: Any) -> tuple[Array, Array]:
        symbol = self._model._parameter(name)
        return self._model._parameters.weights[name].array, fitted(
            gradient, symbol, "The gradient for"
        )

    def commit(self, arrays: Arrays) -> None:
        """Make `arrays` the parameters, without a copy. Nobody else may hold them."""
        self._model._assign(arrays)


def adopting(
    graph: Graph,
    scheduler: Scheduler | None = None,
    mode: ComputationMode = ComputationMode.AUTO,
    optimize: bool = True,
    fast_math: bool = False,
    delegate: Delegates = None,
    *,
    warm: bool = True,
) -> Model:
    """A model of a graph that nobody else has, which it need not copy."""
    model = Model.__new__(Model)
    model._adopt(graph, scheduler, mode, optimize, fast_math, delegate)
    if warm:
        model._warm_up()
    return model


def _asked(outputs: tuple[str, ...] | None, training: bool, fed: Iterable[str]) -> Hashable:
    """What a plain call asks for, as the key of a shortcut. The feeds' order is part of it."""
    return outputs, bool(training), *fed
