"""The plans of one section, made as they are needed and kept within bounds."""

from __future__ import annotations

from serrano_py.compiler.backend import Backend
from serrano_py.compiler.plan import Binding, Plan
from serrano_py.compiler.planner import make_plan
from serrano_py.compiler.section import Section, Settings
from serrano_py.core.caches import BoundedCache, compiling

_MOST_PLANS = 16
_MOST_BINDINGS = 32


class Program:
    """Finds a plan for a run's sizes. Any thread may ask."""

    def __init__(self, section: Section, options: Settings, backend: Backend) -> None:
        self.section, self.options, self.backend = section, options, backend
        self._plans: tuple[tuple[Plan, Program | None], ...] = ()
        self._bindings = BoundedCache[object, tuple[Binding, Program | None]](_MOST_BINDINGS)

    def find(self, sizes: tuple[int, ...], workers: int) -> tuple[Binding, Program | None] | None:
        """A binding and the program for what it leaves undone, if no planning is needed."""
        found = self._bindings.get((sizes, workers))
        if found is None:
            for plan, rest in self._plans:
                if plan.accepts(sizes):
                    return self._bindings.put((sizes, workers), (plan.bind(sizes, workers), rest))
        return found

    def plan(self, sizes: tuple[int, ...] | None) -> Plan:
        """Make a plan that accepts `sizes`, or without them one for the likeliest sizes."""
        with compiling():
            for plan, _ in self._plans:
                if sizes is None or plan.accepts(sizes):
                    return plan  # another thread was first
            plan = make_plan(self.section, self.options, self.backend, sizes)
            rest = Program(plan.rest, self.options, self.backend) if plan.rest else None
            self._plans = ((plan, rest), *self._plans[: _MOST_PLANS - 1])
            return plan
