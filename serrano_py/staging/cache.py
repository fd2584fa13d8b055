"""The traces of one function: finding the one that serves a call, or else making it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from serrano_py.core import trees
from serrano_py.core.caches import BoundedCache
from serrano_py.core.dtypes import Array
from serrano_py.executor.parameters import ParameterSet
from serrano_py.executor.shortcuts import Shortcut
from serrano_py.graph.graph import Graph
from serrano_py.models.model import Model, adopting, runner_of
from serrano_py.models.options import ModelOptions
from serrano_py.models.runner import Runner
from serrano_py.runs.active import ActiveRun
from serrano_py.runs.builds import build
from serrano_py.serving.scheduler import admission_of
from serrano_py.staging.signatures import History, Pattern, facts_of, is_array, outline_of
from serrano_py.staging.traces import Trace
from serrano_py.tracing.attempts import Memory
from serrano_py.tracing.tracer import Retrace, TooLongError

_MOST_PATTERNS = 64
#: A pattern has a trace for each way in which its calls have branched.
_MOST_BRANCHINGS = 16
_MOST_KEYS = 512


def _nothing() -> None:
    """It stands in for a dead weak reference."""


class Recent:
    """What served the last call with one key. It keeps neither a trace nor a plan alive."""

    def __init__(self, trace: Trace, leaves: Sequence[Any]) -> None:
        self._trace = weakref.ref(trace)
        self._numbers = [(leaf, leaves[leaf]) for leaf in trace.deciding]
        self._shortcut: Callable[[], Shortcut | None] = _nothing

    def trace_for(self, leaves: Sequence[Any]) -> Trace | None:
        for leaf, number in self._numbers:
            if leaves[leaf] != number:
                return None
        return self._trace()

    def by_shortcut(self, runner: Runner, inputs: list[Any]) -> list[Array] | None:
        """`Runner.by_shortcut`, without looking up what the key has decided already."""
        if (shortcut := self._shortcut()) is None:
            if (shortcut := runner.shortcut_for(inputs)) is None:
                return None
            self._shortcut = weakref.ref(shortcut)
        return shortcut.run(inputs, runner.parameters, admission_of(runner.options.scheduler))


class Traces:
    """It has no lock. Of two threads that race, one may forget what the other has learnt."""

    def __init__(self, options: dict[str, Any]) -> None:
        """The `options` are those of each trace's `Model`."""
        self.options, self.memory = options, Memory()
        #: A cache in front of the others, by the key from `signatures.read_call`.
        self.recent = BoundedCache[Hashable, Recent](_MOST_KEYS)
        self._histories = BoundedCache[Hashable, History](_MOST_PATTERNS)
        self._traces = BoundedCache[tuple[Hashable, Pattern], tuple[Trace, ...]](_MOST_PATTERNS)
        #: One set for all traces, so that a constant is packed once and their runs share batches.
        self._parameters = ParameterSet({})

    def find(self, leaves: Sequence[Any], structure: trees.Structure) -> Trace | None:
        """One that was made for just these lengths and numbers, or else one that has them open."""
        outline, facts = outline_of(leaves, structure), facts_of(leaves)
        values = dict(enumerate(facts.values()))
        candidates = self._traces.get((outline, Pattern.fixed([*facts.values()])))
        if candidates is None and (history := self._history(outline, leaves, [*facts.values()])):
            candidates = self._traces.get((outline, history.pattern_for(facts)))
        return next((trace for trace in candidates or () if trace.admits(values)), None)

    def _history(self, outline: Hashable, leaves: Sequence[Any], values: list[Any]) -> History:
        """That of the calls which have succeeded so far, and this one."""
        history = self._histories.get(outline) or History.starting_with(values)
        return history.after(values, max((x.size for x in leaves if is_array(x)), default=0))

    async def make(
        self,
        run: ActiveRun,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        structure: trees.Structure,
    ) -> Trace:
        """The work of a run, so that it leaves the event loop and can be cancelled.

        Calls with one outline wait for each other, since one trace is likely to serve them all.
        """
        made: list[Trace] = []

        def make() -> None:
            made.append(self.find(leaves, structure) or self._add(function, leaves, structure))

        while not made:
            await build(run, (self, outline_of(leaves, structure)), make)
        return made[0]

    def _add(
        self, function: Callable[..., Any], leaves: Sequence[Any], structure: trees.Structure
    ) -> Trace:
        """Trace with as much left open as the function allows, and keep the result."""
        outline, facts = outline_of(leaves, structure), facts_of(leaves)
        history = self._history(outline, leaves, [*facts.values()])
        while True:
            pattern = history.pattern_for(facts)
            try:
                trace = Trace(
                    function, leaves, structure, facts, pattern, self.memory, self._compile
                )
                break
            except Retrace as retrace:
                history = history.learning(retrace.needed, retrace.shaping)
            except TooLongError:
                raise
            except Exception:
                # The code may have needed a value that it did not ask for by name, as a function
                # written in C does. So fix the numbers, and then the lengths. If it still fails,
                # the error is the user's, and has the sizes of this call in it.
                if not (groups := pattern.to_fix_first(facts)):
                    raise
                history = history.learning(needed=groups)
        self._histories.put(outline, history)
        others = self._traces.get((outline, pattern)) or ()
        self._traces.put((outline, pattern), (trace, *others)[:_MOST_BRANCHINGS])
        return trace

    def _compile(self, graph: Graph) -> Model:
        model = adopting(graph, ModelOptions(**self.options), warm=False)
        if not graph.parameters:
            runner_of(model).parameters = self._parameters
        return model
