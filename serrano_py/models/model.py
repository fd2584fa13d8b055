"""A graph that is ready to run, with its parameters."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping
from typing import Any, TypeVar, cast

import anyio.lowlevel

from serrano_py.core.delegation import Delegates
from serrano_py.core.dtypes import frozen
from serrano_py.core.errors import InputError
from serrano_py.core.modes import ComputationMode, Precision
from serrano_py.core.specs import TensorSpec
from serrano_py.executor.feeds import fitted
from serrano_py.executor.parameters import ParameterSet
from serrano_py.graph.graph import Graph
from serrano_py.models.calls import Call, names_in
from serrano_py.models.inlining import inlined
from serrano_py.models.maps.consumers import iterate
from serrano_py.models.maps.local import AwaitingMap, BlockingMap
from serrano_py.models.options import ModelOptions
from serrano_py.models.parameter_values import ParameterValues
from serrano_py.models.requests import keep_only
from serrano_py.models.runner import Arrays, Runner
from serrano_py.models.state import State, StateHold
from serrano_py.onnx_io.notes import metadata_in, with_metadata
from serrano_py.onnx_io.saving import save
from serrano_py.runs.awaiting import run_awaiting
from serrano_py.runs.blocking import run_blocking
from serrano_py.serving.scheduler import Scheduler
from serrano_py.tracing.tracer import current

T = TypeVar("T")


class Model:
    """A graph, compiled, with the current values of its parameters.

    Any number of threads and tasks may run one model at once. With `optimize=False` every node
    is a step of its own. `fast_math` trades a little accuracy in exp, tanh and erf for speed.
    With `mode=AUTO` a run is on the GPU if a feed is. Its results are then CuPy arrays.
    `unpad` names a (batch, length) mask, whose rows are computed only up to their last nonzero.
    `precision` lets products with a weight round their factors to "bfloat16" or "int8".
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
        unpad: str | None = None,
        precision: Precision = "float32",
    ) -> None:
        if not isinstance(graph, Graph):
            raise InputError(
                f"Model takes a Graph, not a {type(graph).__name__}: for a file, call load."
            )
        options = ModelOptions(scheduler, mode, optimize, fast_math, delegate, unpad, precision)
        self._adopt(Runner(graph.copy(), options))
        self._runner.warm_up()

    def _adopt(self, runner: Runner) -> None:
        self._runner = runner
        self._derived: dict[Callable[[Model], Any], Any] = {}
        #: The file's `metadata_props`, which `save` writes as they then are.
        self.metadata: dict[str, str] = metadata_in(runner.graph.header)

    @property
    def _parameters(self) -> ParameterSet:
        return self._runner.parameters

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {name: symbol.spec for name, symbol in self._runner.graph.inputs.items()}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {name: symbol.spec for name, symbol in self._runner.graph.outputs.items()}

    @property
    def parameters(self) -> Arrays:
        """The current values, as read-only arrays. Each is unpacked when it is first read."""
        return ParameterValues(self._parameters.weights)

    @property
    def graph(self) -> Graph:
        """A copy of the graph, with the current parameters, to inspect or to extend."""
        self._runner.graph.draws.own_offset()  # so that a copy goes on with the same masks
        graph = self._runner.graph.copy()
        graph.header = with_metadata(graph.header, self.metadata)
        for name, weight in self._parameters.weights.items():
            graph.parameters[name].stored = weight.unpacked
        return graph

    def update(self, parameters: Mapping[str, Any]) -> None:
        """Replace some parameters, all at once: a run sees the old set or the new."""
        arrays = {
            name: fitted(value, self._runner.parameter(name), "Parameter")
            for name, value in parameters.items()
        }
        self._runner.commit({name: frozen(array) for name, array in arrays.items()})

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
        runner = self._runner
        if (tracer := current()) is not None:
            if state is not None or training or delegate is not None:
                raise InputError(
                    "In a traced function a model takes no state, training or delegate."
                )
            return inlined(runner, tracer, feeds, outputs)
        if state is None and (results := runner.by_shortcut(feeds, outputs, training, delegate)):
            return results
        run, call = runner.new_run(delegate), Call(feeds, outputs, training)
        if state is None:
            return run_blocking(run, runner.compute, call)[0]
        with StateHold(state, runner, run, blocks=True) as hold:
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
        runner = self._runner
        if state is None and (
            results := runner.by_shortcut(feeds, outputs, training, delegate, only_tiny=True)
        ):
            await anyio.lowlevel.checkpoint()
            return results
        run, call = runner.new_run(delegate), Call(feeds, outputs, training)
        if state is None:
            return (await run_awaiting(run, runner.compute, call))[0]
        with StateHold(state, runner, run, blocks=False) as hold:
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
        return iterate(BlockingMap(self._runner, requests, names, delegate).results())

    def map_async(
        self,
        requests: Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]],
        outputs: Iterable[str] | None = None,
        delegate: Delegates = None,
    ) -> AsyncGenerator[Arrays, None]:
        """Like `map`, for `async for`. The requests may come from an async iterable too."""
        names = None if outputs is None else names_in(outputs)
        return AwaitingMap(self._runner, requests, names, delegate).results()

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
        return run_blocking(self._runner.new_run(delegate), self._runner.compute, call)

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
        return await run_awaiting(self._runner.new_run(delegate), self._runner.compute, call)

    def save(self, path: str | os.PathLike[str], outputs: Iterable[str] | None = None) -> None:
        """Write standard ONNX, with today's parameters. A failure leaves the old file whole.

        With `outputs`, the file holds only what a run for those values needs, and assigns nothing.
        """
        graph = self.graph
        if outputs is not None:
            keep_only(graph, names_in(outputs))
        save(graph, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return adopting, (self.graph, self._runner.options.portable)

    def __repr__(self) -> str:
        return f"<Model: {list(self._runner.graph.inputs)} -> {list(self._runner.graph.outputs)}>"

    def _repr_svg_(self) -> str | None:
        return self._runner.graph._repr_svg_()


def runner_of(model: Model) -> Runner:
    return model._runner


def derived_from(model: Model, make: Callable[[Model], T]) -> T:
    """`make(model)`, which is made once and lives as long as the model.

    A global table with weak keys would not do. A delegate may refer to its model, and a value that
    reached that delegate would then keep its own key alive for ever.
    """
    return cast(T, model._derived.get(make) or model._derived.setdefault(make, make(model)))


def adopting(graph: Graph, options: ModelOptions, *, warm: bool = True) -> Model:
    """A model of a graph that nobody else has, which it need not copy."""
    model = Model.__new__(Model)
    model._adopt(Runner(graph, options))
    if warm:
        model._runner.warm_up()
    return model
