"""The plans of one segment, made as they are needed and kept within bounds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from serrano_py.compiler.backend import Backend
from serrano_py.compiler.planner import make_plan
from serrano_py.compiler.switches import Switches, switches_of
from serrano_py.core.caches import BoundedCache, cached_property
from serrano_py.core.dtypes import Array
from serrano_py.core.sizes import variable
from serrano_py.graph.bodies import Body
from serrano_py.graph.control import shows_bodies
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.plan import BoundPlan, Plan
from serrano_py.plan.segment import CompileOptions, Segment, of_body
from serrano_py.plan.steps import PythonLaunch
from serrano_py.plan.strides import is_read_in_place, pattern_of

_MOST_PLANS = 16
_MOST_BOUND = 32
#: For a larger graph, copying a feed takes nothing beside the run, and planning anew takes long.
_MOST_OPERATIONS_FOR_STRIDES = 200


class PlanVariants:
    """Finds a plan whose guards accept a run's sizes. Any thread may ask."""

    def __init__(self, segment: Segment, options: CompileOptions, backend: Backend) -> None:
        self.segment, self.options, self.backend = segment, options, backend
        self._plans: tuple[tuple[Plan, PlanVariants | None], ...] = ()
        self._bound = BoundedCache[object, tuple[BoundPlan, PlanVariants | None]](_MOST_BOUND)
        # On a GPU, reading a feed would mean waiting for it.
        self.switches = None if backend.queue else switches_of(segment)
        self._by_outcomes: dict[tuple[bool, ...], PlanVariants] = {}
        self._by_feeds = BoundedCache[object, PlanVariants](_MOST_BOUND)
        #: Whether its feeds may be arrays that are not dense (`plan/strides.py`).
        self.takes_strides = (
            backend.queue is None
            and not options.carried
            and len(segment.operations) <= _MOST_OPERATIONS_FOR_STRIDES
        )
        self._by_patterns = BoundedCache[object, PlanVariants](_MOST_PLANS)

    @cached_property
    def interpreted(self) -> PlanVariants | None:
        """Plans in which Python interprets every branch and loop, if these are not such already."""
        if self.options.interprets or not any(map(shows_bodies, self.segment.operations)):
            return None
        return PlanVariants(self.segment, replace(self.options, interprets=True), self.backend)

    def switched(self, switches: Switches, values: Mapping[Symbol, Array]) -> PlanVariants:
        """The plans that hold only the branches which `values` choose."""
        key = tuple(values[x].tobytes() for x in switches.feeds)
        if (found := self._by_feeds.get(key)) is None:
            outcomes = switches.outcomes(values)
            if (found := self._by_outcomes.get(outcomes)) is None:
                made = PlanVariants(
                    switches.along(outcomes, self.segment), self.options, self.backend
                )
                found = self._by_outcomes.setdefault(outcomes, made)
            self._by_feeds.put(key, found)
        return found

    def strided(self, values: Mapping[Symbol, Any]) -> tuple[PlanVariants, tuple[int, ...]]:
        """The plans for the strides of `values`, and the first of the sizes to bind those to."""
        sizes: list[int] = []
        patterns = {x: pattern_of(a, sizes) for x, a in values.items() if is_read_in_place(a)}
        if not patterns:
            return self, ()
        key = frozenset((id(x), pattern) for x, pattern in patterns.items())
        if (found := self._by_patterns.get(key)) is None:
            variables = [*(variable() for _ in sizes), *self.segment.variables]
            segment = replace(self.segment, variables=variables, patterns=patterns)
            found = self._by_patterns.put(key, PlanVariants(segment, self.options, self.backend))
        return found, tuple(sizes)

    def find(
        self, sizes: tuple[int, ...], workers: int
    ) -> tuple[BoundPlan, PlanVariants | None] | None:
        """A plan bound to `sizes`, and the plans for what it leaves undone; if there is one."""
        found = self._bound.get((sizes, workers))
        if found is None:
            for plan, rest in self._plans:
                if plan.accepts(sizes):
                    return self._bound.put((sizes, workers), (plan.bind(sizes, workers), rest))
        return found

    def plan(self, sizes: tuple[int, ...] | None) -> Plan:
        """A plan that accepts `sizes`, or without them one for the likeliest sizes."""
        for plan, _ in self._plans:
            if sizes is None or plan.accepts(sizes):
                return plan
        plan = make_plan(self.segment, self.options, self.backend, sizes)
        rest = self._plans_for_rest(plan.rest) if plan.rest else None
        self._plans = ((plan, rest), *self._plans[: _MOST_PLANS - 1])
        return plan

    def _plans_for_rest(self, segment: Segment) -> PlanVariants:
        """Plans that leave the same work undone share the plans for it.

        So a run that fails a guard of one segment does not plan all the later ones again.
        """
        for _, rest in self._plans:
            if rest is not None and rest.segment.is_equivalent(segment):
                return rest
        return PlanVariants(segment, self.options, self.backend)

    def of_body(self, body: Body, launch: PythonLaunch, captured: int) -> PlanVariants:
        """The plans for a body that `launch` runs, whose last inputs are `captured` from outside.

        Those that are weights stay constants in the body, and so are packed only once.
        """
        found: PlanVariants | None = launch.bodies.get(body)
        if found is None:
            pairs = zip(body.inputs[::-1][:captured], launch.inputs[::-1], strict=False)
            fixed = {
                x: expr
                for x, view in pairs
                if (expr := view.buffer.expr) is not None
                and view.is_as_derived
                and view.dims == x.spec.dims
                and expr.parameters.isdisjoint(self.options.volatile)
            }
            options = replace(
                self.options, interprets=self.options.interprets and launch.shows_bodies
            )
            made = PlanVariants(of_body(body, fixed), options, self.backend)
            found = launch.bodies.setdefault(body, made)
        return found
