"""Symbolic execution of one run of a decoder: its outputs as terms in tokens and positions.

The compiler's trace reduces the graph to primitives, for all lengths that pass its guards. Here the
values of the feeds are known as well, since the mask is all ones and the positions count up.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from serrano_py.compiler.trace import Trace
from serrano_py.core import settings
from serrano_py.core.assumptions import Assumptions
from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import FLOAT32, INT64, Array
from serrano_py.core.operator import Operator
from serrano_py.core.specs import TensorSpec
from serrano_py.core.stored_arrays import Weight
from serrano_py.generation import biases, elements, terms
from serrano_py.generation.elements import Elements
from serrano_py.generation.experts import Routes
from serrano_py.generation.indices import ContextLength, Index, are_lengths, indices, variables_of
from serrano_py.generation.terms import Term
from serrano_py.graph.control import IfOperator
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.graph.traversal import ancestors
from serrano_py.graph.values import is_small
from serrano_py.onnx_io.contrib import ContribOperator
from serrano_py.operators import NonZeroOperator
from serrano_py.operators.quantization import DynamicQuantizeLinearOperator
from serrano_py.operators.scattering import ScatterElementsOperator, ScatterNDOperator
from serrano_py.operators.views import SliceOperator
from serrano_py.plan.constants import Literal, Parameter
from serrano_py.plan.segment import CompileOptions, Segment

#: The example for the length of a list of routed tokens, which no other size should happen to be.
_ROUTED = 1_000_003


class SymbolicRun(Trace):
    """A trace that knows the term of each of its values."""

    def __init__(
        self,
        weights: Mapping[str, Weight],
        assumptions: Assumptions,
        stand_ins: Mapping[Symbol, Symbol],
    ) -> None:
        super().__init__(CompileOptions(), assumptions)
        self._weights, self._stand_ins = weights, stand_ins
        #: The weights whose values were looked at.
        self.weights_read: dict[str, Weight] = {}
        #: The predicates that were decided by the example's lengths, and what they came to.
        self.decisions: dict[Term, Term] = {}
        #: Whether it quantizes activations by one scale for all of a run's tokens.
        self.shares_scales = False
        self._routes = Routes()
        self._decoder: Graph | None = None
        self._given: dict[Symbol, Elements] = {}
        self._terms: dict[Symbol, Term] = {}

    def outputs_for(self, segment: Segment, feeds: Mapping[str, Elements]) -> list[Elements]:
        """The outputs of `segment`. There are none if one has a shape that depends on data."""
        self._decoder = segment.outputs[0].graph
        self._given = {x: feeds[x.name] for x in segment.inputs if x.name in feeds}
        specs = {x: x.spec.with_dims(given.dims) for x, given in self._given.items()}
        self._replay(replace(segment, inputs={**segment.inputs, **specs}), stops_early=False)
        outputs = [self.values[y] for y in segment.outputs if y in self.values]
        if len(outputs) < len(segment.outputs) or not self.late.isdisjoint(outputs):
            return []
        if self._routes.has_rows(tuple(guard.size for guard in self.assumptions.guards)):
            return []
        return [self._elements(y) for y in outputs]

    def obstacle(self) -> str:
        """Why there are no outputs."""
        for node in self.operations:
            if node in self.as_written:
                name = self.provenance.origins[node].name
                return f"data decides the shape or the control flow of {name!r}"
        return "its control flow depends on how many elements a NonZero finds"

    def value_of(self, source: Symbol) -> Symbol | None:
        return super().value_of(self._stand_ins.get(source, source))

    def has_unmasked_attention(self) -> bool:
        """Whether some value combines two tokens, and none tests which of them comes first."""

        def is_position(x: object) -> bool:
            """Whether `x` indexes tokens, and not an axis that is fixed or is the context's."""
            lengths = variables_of(x.length) if isinstance(x, Index) else ()
            return any(not isinstance(length, ContextLength) for length in lengths)

        pairs = [x for x in self._terms.values() if sum(map(is_position, x.variables)) > 1]
        return bool(pairs) and all(x.reads and not x.has_test for x in pairs)

    # Where the trace alone would stop, or would make something that terms cannot follow.

    def replay(self, operation: Operation, inputs: Sequence[Symbol]) -> Sequence[Symbol]:
        outputs = super().replay(operation, inputs)
        if (
            isinstance(operation.operator, SliceOperator)
            and operation.graph is self._decoder  # a body's results have readers outside it
            and biases.ignores_offsets(operation.outputs[0])
        ):
            return [self._from_start(outputs[0])]
        return outputs

    def add(
        self, op: Operator, inputs: Sequence[Symbol], name: str | None = None
    ) -> Sequence[Symbol]:
        if type(op) is NonZeroOperator and not self._routes.has_rows(inputs[0].spec.dims):
            return [self._routed(inputs[0])]
        if isinstance(op, IfOperator):
            inputs = [self._decided(inputs[0]), *inputs[1:]]
        elif isinstance(op, ContribOperator) and dict(op.attributes).get("sliding_window_cache"):
            # A sliding-window cache equals a growing one, less rows that the window masks anyway.
            kept = tuple(pair for pair in op.attributes if pair[0] != "sliding_window_cache")
            op = settings.replace(op, attributes=kept)
        return super().add(op, inputs, name)

    def _settled(self, op: Operator, inputs: Sequence[Symbol]) -> tuple[Operator, Sequence[Symbol]]:
        # Not in `add`, where an expansion would record this layer's sizes for all the others.
        data, fed = settings.data_and_fed(op, inputs)
        return super()._settled(op, [*data, *map(self._as_sizes, fed)])

    def _decomposed(
        self, op: Operator, inputs: Sequence[Symbol], specs: Sequence[TensorSpec]
    ) -> Sequence[Symbol]:
        is_scatter = isinstance(op, ScatterElementsOperator | ScatterNDOperator)
        if is_scatter and self._routes.has_rows(inputs[-1].spec.dims):
            return self.primitive(op, inputs, specs)
        if isinstance(op, ScatterNDOperator) and self._overwrites_all(op, *inputs):
            return inputs[2:]
        if isinstance(op, DynamicQuantizeLinearOperator):
            # Note that the scale is shared, and prove the rest as if the scale were fixed.
            self.shares_scales = True
            scale, zero = self.constant(np.ones((), FLOAT32)), self.constant(np.zeros((), "uint8"))
            return [inputs[0].astype("uint8"), scale, zero]
        return super()._decomposed(op, inputs, specs)

    def _routed(self, mask: Symbol) -> Symbol:
        found = self._routes.add(self._elements(mask))
        lengths = dict.fromkeys(self._routes.masks, _ROUTED)
        self.assumptions.examples = {**self.assumptions.examples, **lengths}
        self._terms[y := self.placeholder(TensorSpec(found.dims, INT64))] = found.term
        return y

    def _from_start(self, bias: Symbol) -> Symbol:
        """If `bias` is cut from a ramp, a cut of the same length from that ramp's start."""
        if bias.operation is None or not isinstance(op := bias.operation.operator, SliceOperator):
            return bias
        table, length = bias.operation.inputs[0], bias.spec.dims[-1]
        if (
            table.spec.dims[:-1] != bias.spec.dims[:-1]
            or any(cut.step != 1 for cut in op.cuts(table.spec.dims))
            or (array := self._array(table)) is None
            or not biases.is_ramp(array)
        ):
            return bias
        return self.add(SliceOperator((0,), (length,), (table.spec.ndim - 1,)), [table])[0]

    def _decided(self, predicate: Symbol) -> Symbol:
        """A constant, if `predicate` follows from the lengths."""
        term = self._elements(predicate).term
        if predicate.known is not None or term.has_opaque or not are_lengths(term.variables):
            return predicate
        outcome = terms.substituted(term, tuple(self.assumptions.examples.items()))
        if term.variables:
            self.decisions[term] = outcome
        return self.constant(not outcome.equals(0)) if outcome.is_number else predicate

    def _as_sizes(self, setting: Symbol) -> Symbol:
        """Known sizes, if `setting` follows from the lengths, as the sum of the mask does."""
        if setting.known is not None or not is_small(setting.spec):
            return setting
        shape: Any = setting.spec.dims
        found = [self._elements(setting).at(coordinate) for coordinate in np.ndindex(shape)]
        if any(x.primitive != "size" for x in found):
            return setting
        dtype = setting.dtype if all(x.is_number for x in found) else object
        return self._literal(
            np.array([x.detail for x in found], dtype).reshape(shape), setting.dtype
        )

    def _overwrites_all(self, op: ScatterNDOperator, x: Symbol, at: Symbol, new: Symbol) -> bool:
        """Whether this is `x[:, :] = new`, which PyTorch exports with a grid of coordinates."""
        coordinates = indices(at.spec.dims[:-1])
        if (
            op.reduction != "none"
            or x.spec.dims != new.spec.dims
            or at.spec.dims[-1] != len(coordinates)
        ):
            return False
        grid = self._elements(at)
        return all(
            grid.at([*coordinates, n]) is terms.size(coordinate)
            for n, coordinate in enumerate(coordinates)
        )

    # The terms of values.

    def _elements(self, y: Symbol) -> Elements:
        for operation in ancestors([y], self._terms):
            check_cancelled()
            inputs = [self._operand(x, operation) for x in operation.inputs]
            found = self._routes.of_node(
                operation.operator, inputs, [x.spec for x in operation.outputs]
            )
            self._terms.update(zip(operation.outputs, found, strict=True))
        if y not in self._terms:
            self._terms[y] = self._leaf(y)
        return Elements(self._terms[y], y.spec.dims)

    def _operand(self, x: Symbol, reader: Operation) -> Elements:
        op, dims = reader.operator, x.spec.dims
        is_square = len(dims) > 1 and dims[-1] == dims[-2] and x.spec.size == dims[-1] * dims[-1]
        if is_square and isinstance(op, SliceOperator) and settings.holds_sizes(op):
            array = self._array(x)
            if array is not None and (mask := elements.of_triangle(array)) is not None:
                return Elements(mask, dims)
        return Elements(self._terms[x], dims) if x in self._terms else self._elements(x)

    def _leaf(self, x: Symbol) -> Term:
        expr = self.constant_exprs.get(x)
        if isinstance(expr, Parameter) and x.spec.size != 1:
            return terms.opaque(("parameter", expr.name), indices(x.spec.dims), x.dtype)
        if (array := self._array(x)) is not None and array.dtype != object:
            return elements.of_array(array)
        for source, given in self._given.items():
            if self.feeds.get(source) is x:
                return given.term
        return elements.unknowable(x.spec.dims, x.dtype)

    def _array(self, x: Symbol) -> Array | None:
        match self.constant_exprs.get(x):
            case Literal(array=array):
                return array
            case Parameter(name=name):
                return self.weights_read.setdefault(name, self._weights[name]).array
        return None
