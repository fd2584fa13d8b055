"""Parameters in immutable versions, with what is derived from each version."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from serrano_py.compiler.backend import Backend
from serrano_py.compiler.plan import Plan
from serrano_py.compiler.recipes import Derived, Literal, Parameter, Recipe, Repacking
from serrano_py.core import inference
from serrano_py.core.caches import compiling
from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import Array, dense, frozen
from serrano_py.operators.views import TransposeOperator


class Weight:
    """One value of one parameter. Once it is packed, the packed form may be all that is kept."""

    def __init__(self, array: Array) -> None:
        self._plain = weakref.ref(array)
        self._make: Callable[[], Array] = lambda: array

    @property
    def array(self) -> Array:
        array = self._plain()
        if array is None:
            array = frozen(self._make())
            self._plain = weakref.ref(array)
        return array

    def keep_only(self, make: Callable[[], Array]) -> None:
        self._make = make


class Version:
    """A value for every parameter. A run takes one version, and keeps it to its end."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self.weights = weights
        #: What each plan reads, by recipe. This is what keeps derived arrays alive.
        self._tables: weakref.WeakKeyDictionary[Plan, dict[Recipe, Any]] = (
            weakref.WeakKeyDictionary()
        )
        self._ready: weakref.WeakKeyDictionary[Plan, list[Any]] = weakref.WeakKeyDictionary()

    def updated(self, arrays: Mapping[str, Array]) -> Version:
        """The next version, which inherits whatever does not depend on the new `arrays`."""
        version = Version(
            {**self.weights, **{name: Weight(array) for name, array in arrays.items()}}
        )
        changed = set(arrays)
        for plan, table in self._all_tables():
            items = table.copy().items()  # a run may be adding to it
            version._tables[plan] = {r: a for r, a in items if changed.isdisjoint(r.parameters)}
        return version

    def ready(self, plan: Plan) -> list[Any] | None:
        """What the plan's back end keeps for its recipes, if that has been made."""
        return self._ready.get(plan) if plan.recipes else []

    def prepare(self, plan: Plan) -> list[Any]:
        arrays = []
        for recipe in plan.recipes:
            check_cancelled()
            with compiling():  # for one weight at a time, and two runs do not both pack it
                table = self._tables.setdefault(plan, {})
                if recipe not in table:
                    table[recipe] = self._kept(recipe, plan.backend)
                arrays.append(table[recipe])
        self._ready[plan] = arrays
        return arrays

    def _kept(self, recipe: Recipe, backend: Backend) -> Any:
        for plan, table in self._all_tables():
            if recipe in table and plan.backend == backend:
                return table[recipe]
        return backend.keep(self._derive(recipe))

    def _all_tables(self) -> list[tuple[Plan, dict[Recipe, Any]]]:
        plans = (reference() for reference in self._tables.keyrefs())
        return [(plan, self._tables[plan]) for plan in plans if plan is not None]

    def _derive(self, recipe: Recipe) -> Array:
        array = dense(self._evaluate(recipe, {}))
        if isinstance(recipe, Derived) and isinstance(packing := recipe.operator, Repacking):
            (source,) = recipe.inputs
            turned = isinstance(source, Derived) and isinstance(source.operator, TransposeOperator)
            if isinstance(origin := source.inputs[0] if turned else source, Parameter):  # type: ignore[union-attr]
                weight = self.weights[origin.name]
                shape = weight.array.shape[:: -1 if turned else 1]
                weight.keep_only(functools.partial(_unpack, packing, array, shape, turned))
        return array

    def _evaluate(self, recipe: Recipe, done: dict[Recipe, Array]) -> Array:
        if isinstance(recipe, Literal):
            return recipe.array
        if isinstance(recipe, Parameter):
            return self.weights[recipe.name].array
        if recipe not in done:
            inputs = [self._evaluate(each, done) for each in recipe.inputs]
            done[recipe] = inference.forward(recipe.operator, inputs)[recipe.output]
        return done[recipe]


#: For programs without parameters. It keeps what is derived from their constants.
NO_PARAMETERS = Version({})


def _unpack(packing: Repacking, packed: Array, shape: tuple[int, ...], turned: bool) -> Array:
    matrix = packing.restore(packed, shape)
    return np.transpose(matrix) if turned else matrix
