"""Nodes that are built anew for each plan, because a rank in them depends on the shapes fed.

PyTorch exports `x.squeeze(axis)` of an open axis as an If whose branches have different ranks. But
a symbol has one rank, and the code that builds on it relies on that. So the If, and each node
downstream of it, stores the function that builds it. The compiler calls that function again once it
knows the shapes. Until then the symbols describe the likeliest case.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Unpack

from serrano_py.core.assumptions import Assumptions
from serrano_py.core.caches import BoundedCache
from serrano_py.core.dtypes import Array, is_float
from serrano_py.core.errors import InputError
from serrano_py.core.inference import spec_of
from serrano_py.core.operator import Gradients, Options, Symbols, label_of
from serrano_py.core.sizes import Size
from serrano_py.core.specs import TensorSpec
from serrano_py.graph.autodiff import weighted_gradients
from serrano_py.graph.bodies import Body, Build
from serrano_py.graph.control import ControlFlow, Interpreter, Invocation, outside_dims
from serrano_py.graph.graph import Graph
from serrano_py.graph.shadows import (
    Cargoes,
    Layout,
    Shadowed,
    body_with_shadows,
    build_with_shadows,
)
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.usage import Usage


def defer(build: Build, inputs: Sequence[Symbol], kind: str, label: str = "") -> Sequence[Symbol]:
    """Add one node that stands for what `build` makes of the inputs. `build` must be picklable."""
    op = DeferredOperator(build, Body.of(build, inputs), kind, operator_label=label or None)
    specs, values = zip(*((y.spec, y.known) for y in op.likeliest.outputs), strict=True)
    return inputs[0].graph.append(op, inputs, specs, values).outputs


class DeferredOperator(ControlFlow):
    """A node that the compiler replaces with whatever `build` makes for the plan's shapes.

    If building needs values that only a run has, it is interpreted like the body of a branch.
    """

    _shows_bodies = False

    def __init__(
        self, build: Build, likeliest: Body, kind: str, **options: Unpack[Options]
    ) -> None:
        super().__init__(**options)
        self.build, self.likeliest, self.kind = build, likeliest, kind
        self.hold(likeliest)
        self._by_shapes = BoundedCache[tuple[TensorSpec, ...], Body](64)
        self._by_choices: dict[tuple[Any, ...], Body] = {}

    @property
    def _operator_kind(self) -> str:
        return self.kind

    @property
    def is_one_body(self) -> bool:
        """Whether it builds the same nodes for any shapes, and only keeps them under one name."""
        return self.build == self.likeliest.applied

    def __reduce__(self) -> tuple[Any, ...]:
        labelled = functools.partial(DeferredOperator, operator_label=label_of(self))
        return labelled, (self.build, self.likeliest, self.kind)

    def decided(self, inputs: Sequence[Symbol]) -> list[Symbol] | None:
        return Body.of(self.build, inputs).inline(inputs[0].graph, inputs)

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        try:
            body = self._body_for(inputs)
        except InputError:  # building it needs values, which `decided` may have
            body = self.likeliest
        return [y.spec.with_dims(outside_dims(body, y, inputs)) for y in body.outputs]

    def interpret(self, *inputs: Array) -> Interpreter:
        actual = tuple(map(spec_of, inputs))
        body = self._by_shapes.get(actual) or self._by_shapes.put(actual, self._body_to_run(actual))
        return (yield Invocation(body, inputs))

    def gradient(self, inputs: Symbols, outputs: Symbols, upstream: Symbols) -> Gradients:
        build = functools.partial(_gradient, self.build, len(inputs))
        grads = iter(defer(build, [*inputs, *outputs, *upstream], f"{self.kind}Gradient"))
        return [next(grads) if is_float(x.dtype) else None for x in inputs]

    def with_shadows(self, inputs: Cargoes, outputs: Cargoes) -> Shadowed:
        reads = Layout([len(self.likeliest.inputs)], inputs)
        gives = Layout([len(self.likeliest.outputs)], outputs)
        build = functools.partial(build_with_shadows, self.build, reads, gives)
        op = DeferredOperator(build, body_with_shadows(self.likeliest, reads, gives), self.kind)
        return Shadowed(op, reads, gives)

    def _body_for(self, specs: Sequence[TensorSpec]) -> Body:
        graph = Graph()
        graph.strict_axes = False
        return Body.of(self.build, [graph.placeholder(spec) for spec in specs])

    def _body_to_run(self, actual: Sequence[TensorSpec]) -> Body:
        """The body for these shapes. Shapes that pass the same guards share one compiled body."""
        specs = tuple(map(_opened, itertools.count(), actual, self.likeliest.inputs))
        examples = {
            dim.atom: length
            for spec, given in zip(specs, actual, strict=True)
            for dim, length in zip(spec.dims, given.dims, strict=True)
            if isinstance(dim, Size) and dim.atom is not None and isinstance(length, int)
        }
        with (assumed := Assumptions(examples, real=True)).active():
            body = self._body_for(specs)
        return self._by_choices.setdefault((specs, *assumed.guards), body)


def _opened(index: int, actual: TensorSpec, likeliest: Symbol) -> TensorSpec:
    """`actual` with a name for each length that may differ from run to run."""
    usual = likeliest.spec.dims if actual.ndim == likeliest.spec.ndim else ()
    if len(usual) == 1 and isinstance(usual[0], int):
        return actual  # it may be a shape, whose length is another value's rank
    return actual.with_dims(n if n in usual else f"{index}.{i}" for i, n in enumerate(actual.dims))


def _gradient(build: Build, count: int, graph: Graph, *values: Symbol) -> list[Symbol]:
    """`values` are a node's `count` inputs, its outputs and their gradients."""
    middle = (count + len(values)) // 2
    inputs, outputs, upstream = values[:count], values[count:middle], values[middle:]
    built = Body(graph, inputs, build(graph, *inputs))
    seeds = list(zip(built.outputs, upstream, strict=True))
    grads = weighted_gradients(seeds, [x for x in inputs if is_float(x.dtype)], Usage.UNKNOWN)
    answers = set(built.answers())
    given = {y: known for y, known in zip(built.outputs, outputs, strict=True) if y in answers}
    if not given:
        return grads
    rule = Body.between([*inputs, *upstream, *given], grads)
    return rule.inline(graph, [*inputs, *upstream, *given.values()])
