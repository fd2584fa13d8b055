"""A graph that is ready to run, with its parameters."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from serrano_py.backends.devices import backend_at, check_mode, place_for
from serrano_py.compiler.section import DRAW
from serrano_py.core.caches import BoundedCache, compiling
from serrano_py.core.dtypes import Array, frozen, read_only
from serrano_py.core.errors import InputError
from serrano_py.core.forking import restart_after_fork
from serrano_py.core.modes import ComputationMode
from serrano_py.core.residents import exported
from serrano_py.core.specs import TensorSpec
from serrano_py.core.tensor import as_array
from serrano_py.graph.control import all_operations
from serrano_py.graph.graph import Graph
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.saving import save
from serrano_py.runtime import queries
from serrano_py.runtime.awaiting import run_awaiting
from serrano_py.runtime.blocking import run_blocking
from serrano_py.runtime.execution import Body, Execution
from serrano_py.runtime.feeds import (
    as_dictionary,
    axis_conflict,
    checked_feeds,
    claim_named,
    fitted,
    fitted_at,
)
from serrano_py.runtime.fibers import Fiber, Gate
from serrano_py.runtime.listeners import listeners_of
from serrano_py.runtime.programs import execute
from serrano_py.runtime.queries import Answer, Query
from serrano_py.runtime.scheduler import Scheduler, capacity_of
from serrano_py.runtime.weights import Version, Weight
from serrano_py.runtime.wiring import Watch

Arrays = dict[str, Array]

_MOST_QUERIES = 32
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
        delegate: Any = None,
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
        delegate: Any,
    ) -> None:
        """Take `graph` over. Its parameters' arrays move out, so that packing can free them."""
        if scheduler is not None and not isinstance(scheduler, Scheduler):
            raise InputError(f"scheduler must be a Scheduler, not {scheduler!r}.")
        self._graph, self._scheduler, self._delegate = graph, scheduler, delegate
        check_mode(mode)
        self._mode = mode
        self._optimize, self._fast_math = bool(optimize), bool(fast_math)
        weights = {}
        for name, symbol in graph.parameters.items():
            assert symbol.array is not None
            weights[name], symbol.array = Weight(symbol.array), None
        self._version = Version(weights)
        self._answers = BoundedCache[tuple[Any, ...], Answer](_MOST_QUERIES)
        self._needs = BoundedCache[tuple[str, ...], frozenset[str]](_MOST_QUERIES)
        own = (
            operation.operator.computation_delegate
            for operation in all_operations(graph.operations)
        )
        self._watchers = listeners_of(*own)
        self._turns = _Turns()

    def _warm_up(self) -> None:
        """Compile for the likeliest shapes now, so that the first run need not."""
        program = self._answer(
            (place_for(self._mode), self._optimize, self._fast_math, False, None, _NONE_FED)
        ).program
        with contextlib.suppress(InputError):  # no guess fits every model; its first run plans
            self._version.prepare(program.plan(None))

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {name: symbol.spec for name, symbol in self._graph.inputs.items()}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {name: symbol.spec for name, symbol in self._graph.outputs.items()}

    @property
    def parameters(self) -> Arrays:
        """The current values, as read-only arrays."""
        return {name: read_only(weight.array) for name, weight in self._version.weights.items()}

    @property
    def graph(self) -> Graph:
        """A copy of the graph, with the current parameters, to inspect or to extend."""
        graph = self._graph.copy()
        for name, weight in self._version.weights.items():
            graph.parameters[name].array = weight.array
        return graph

    def update(self, parameters: Mapping[str, Any]) -> None:
        """Replace some parameters, all at once: a run sees the old set or the new."""
        arrays = {
            name: fitted(value, self._parameter(name), "Parameter")
            for name, value in parameters.items()
        }
        self._commit({name: frozen(array) for name, array in arrays.items()})

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        *,
        training: bool = False,
        delegate: Any = None,
    ) -> Arrays:
        """The model's outputs for `feeds`, or the values that `outputs` names."""
        results: Arrays = run_blocking(
            self._execution(feeds, outputs, None, None, training, delegate)
        )
        return results

    async def run_async(
        self,
        feeds: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        *,
        training: bool = False,
        delegate: Any = None,
    ) -> Arrays:
        """Like `run`. Cancelling the call stops the work."""
        execution = self._execution(feeds, outputs, None, None, training, delegate)
        results: Arrays = await run_awaiting(execution)
        return results

    def grad(
        self,
        feeds: Mapping[str, Any],
        of: str | Mapping[str, Any],
        wrt: Iterable[str] | None = None,
        *,
        training: bool = True,
        delegate: Any = None,
    ) -> tuple[Arrays, Arrays]:
        """The outputs, and the gradients for `wrt`: by default, for the trainable parameters.

        `of` is the name of a value whose gradient is ones, or a gradient for each of several.
        """
        execution = self._execution(feeds, None, of or {}, wrt, training, delegate)
        results: tuple[Arrays, Arrays] = run_blocking(execution)
        return results

    async def grad_async(
        self,
        feeds: Mapping[str, Any],
        of: str | Mapping[str, Any],
        wrt: Iterable[str] | None = None,
        *,
        training: bool = True,
        delegate: Any = None,
    ) -> tuple[Arrays, Arrays]:
        """Like `grad`. Cancelling the call stops the work."""
        execution = self._execution(feeds, None, of or {}, wrt, training, delegate)
        results: tuple[Arrays, Arrays] = await run_awaiting(execution)
        return results

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write standard ONNX, with today's parameters. A failure leaves the old file whole."""
        save(self.graph, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return adopting, (self.graph, None, self._mode, self._optimize, self._fast_math)

    def __repr__(self) -> str:
        return f"<Model: {list(self._graph.inputs)} -> {list(self._graph.outputs)}>"

    def _execution(
        self, feeds: Any, outputs: Any, of: Any, wrt: Any, training: bool, delegate: Any
    ) -> Execution:
        listeners = listeners_of(self._delegate, delegate)
        body = functools.partial(self._live, feeds, outputs, of, wrt, bool(training))
        return Execution(capacity_of(self._scheduler), body, listeners, self._watchers)

    def _live(
        self, feeds: Any, outputs: Any, of: Any, wrt: Any, training: bool, execution: Execution
    ) -> Fiber[Any]:
        optimize, watch, account = self._optimize, Watch.OWN, None
        for listener in execution.listeners:
            optimize &= not listener.sees_every_node
            watch = Watch.ALL if listener.lock_step else watch
            account = execution.account
        names = None if outputs is None else _names(outputs)
        if type(feeds) is not dict:
            feeds = as_dictionary(feeds, self._graph.inputs, self._inputs_for(names))
        gpus = claim_named(feeds, "Input")
        if of is not None:
            gpus += claim_named(upstream := _upstream(of), "Upstream gradient")
        place = place_for(self._mode, gpus)
        defaults = self._graph.defaults
        fed = frozenset(defaults.keys() & feeds.keys()) if defaults else _NONE_FED
        query: Any = (place, optimize, self._fast_math, training, names, fed)
        if of is not None:
            given = tuple((name, value is not None) for name, value in upstream.items())
            query = *query, given, None if wrt is None else _names(wrt)
        answer = self._answers.get(query)
        if answer is None or gpus:
            yield from execution.off_loop()
        if answer is None:
            answer = execution.call(self._answer, query)
        values = checked_feeds(feeds, answer.inputs, answer.needed, place)
        if self._graph.strict_axes and (conflict := axis_conflict(values)):
            raise InputError(conflict)
        for name, symbol in answer.upstream.items():
            values[symbol] = fitted_at(place, upstream[name], symbol, "Upstream gradient")
        if DRAW in answer.program.section.inputs:
            values[DRAW] = self._draw(answer.draws)
        if answer.assignments:
            yield from execution.hold(self._turns.gate)
        try:
            yield from execute(execution, answer.program, values, self._version, watch, account)
        except InputError as error:
            if conflict := axis_conflict(
                {x: values[x] for x in map(answer.inputs.__getitem__, answer.needed)}
            ):
                error.args = (f"{error} {conflict}",)
            raise
        results, gradients, assigned = answer.results(values)
        if assigned:
            self._assign({name: as_array(data) for name, data in assigned.items()})
        if gpus:
            for group in (results, gradients):
                group.update({name: exported(data) for name, data in group.items()})
        return results if of is None else (results, gradients)

    def _answer(self, query: tuple[Any, ...]) -> Answer:
        """`query` is a place, and then the fields of a `Query`."""
        with compiling():
            found = self._answers.get(query)
            return found or self._answers.put(
                query, queries.answer(self._graph, Query(*query[1:]), backend_at(query[0]))
            )

    def _inputs_for(self, outputs: tuple[str, ...] | None) -> Collection[str]:
        if outputs is None:
            return self._graph.inputs | self._graph.defaults
        found = self._needs.get(outputs)
        return found or self._needs.put(outputs, queries.inputs_for(self._graph, outputs))

    def _parameter(self, name: str) -> Symbol:
        if name not in self._graph.parameters:
            raise InputError(f"The model has no parameter {name!r}.")
        return self._graph.parameters[name]

    def _draw(self, is_used: bool) -> Array:
        with self._turns.lock:
            self._graph.draws += is_used
            return np.array(self._graph.draws, np.uint64)

    def _assign(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            fitted(array, self._graph.parameters[name], "Parameter")
            array.flags.writeable = False
        self._commit(arrays)

    def _commit(self, arrays: Arrays) -> None:
        with self._turns.lock:
            self._version = self._version.updated(arrays)


class _Turns:
    """Runs that assign pass the gate one at a time, and versions change under the lock."""

    def __init__(self) -> None:
        self.restart()
        restart_after_fork(self)

    def restart(self) -> None:
        self.gate, self.lock = Gate(), threading.Lock()


class Updater:
    """What an optimizer needs of a model: to read parameters and replace them as one turn."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def execution(self, body: Body) -> Execution:
        return Execution(capacity_of(self._model._scheduler), body, [])

    def take_turn(self, execution: Execution) -> Fiber[None]:
        return execution.hold(self._model._turns.gate)

    def weight_and_gradient(self, name: str, gradient: Any) -> tuple[Array, Array]:
        symbol = self._model._parameter(name)
        return self._model._version.weights[name].array, fitted(
            gradient, symbol, "The gradient for"
        )

    def commit(self, arrays: Arrays) -> None:
        """`arrays` are new, and nobody else has them."""
        self._model._assign(arrays)


def adopting(
    graph: Graph,
    scheduler: Scheduler | None = None,
    mode: ComputationMode = ComputationMode.AUTO,
    optimize: bool = True,
    fast_math: bool = False,
    delegate: Any = None,
    *,
    warm: bool = True,
) -> Model:
    """A model of a graph that nobody else has, which it need not copy."""
    model = Model.__new__(Model)
    model._adopt(graph, scheduler, mode, optimize, fast_math, delegate)
    if warm:
        model._warm_up()
    return model


def _names(names: Any) -> tuple[str, ...]:
    listed = (
        tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    )
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"Expected names of values, not {names!r}.")
    return listed


def _upstream(of: Any) -> Mapping[str, Any]:
    upstream = {of: None} if isinstance(of, str) else of
    if not isinstance(upstream, Mapping) or not upstream:
        raise InputError("`of` is the name of an output, or a dictionary of gradients by name.")
    return upstream
