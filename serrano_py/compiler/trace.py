"""A graph that simplifies itself as it is built: the first half of the compiler.

A segment is replayed into a trace with its input shapes, and under assumptions about them. Shape
arithmetic becomes sizes, composite operators become their parts, equal nodes merge, and what
depends on parameters alone becomes a constant expression. Only primitives are left.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from serrano_py.compiler import precision, ranks, repeated_scans, rewrites
from serrano_py.compiler.expansions import Expansion, appearance
from serrano_py.compiler.induction import Inductions
from serrano_py.compiler.measures import Measures
from serrano_py.compiler.primitives import can_refuse
from serrano_py.compiler.provenance import Provenance
from serrano_py.compiler.rewrites import strings
from serrano_py.core import inference, settings
from serrano_py.core.array_keys import array_key
from serrano_py.core.assumptions import Assumptions
from serrano_py.core.dtypes import FLOAT32, Array, DType, frozen, is_string
from serrano_py.core.operator import Operator
from serrano_py.core.progress import Stage, through
from serrano_py.core.sizes import Size
from serrano_py.core.specs import TensorSpec
from serrano_py.core.stored_arrays import Weight
from serrano_py.graph.control import ControlFlow, IfOperator, is_watched, shows_bodies
from serrano_py.graph.graph import Graph
from serrano_py.graph.operation import Operation
from serrano_py.graph.scans import ScanOperator, prune_scans
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.values import SMALL, is_determined, is_pure, known_outputs
from serrano_py.operators.composite import Composite
from serrano_py.operators.creation import SizesOperator
from serrano_py.operators.elementwise import ElementwiseOperator, FormulaOperator
from serrano_py.operators.fast import approximated
from serrano_py.operators.random import RandomOperator
from serrano_py.operators.views import IdentityOperator
from serrano_py.plan.constants import ConstantExpr, Derived, Literal, Parameter
from serrano_py.plan.misses import Miss
from serrano_py.plan.segment import DRAW, CompileOptions, Segment
from serrano_py.plan.steps import is_late

_SHORT_TRIES = 4
_DEEPEST_EXPR = 24
_LARGEST_EXPANSION = 1 << 16  # elements that folding may add; a broadcast is better left a view


class _DependsOnDataError(Exception):
    """A node cannot be reduced to kernels, because a setting, a shape or a branch is data."""


def _is_repeatable(op: Operator) -> bool:
    """Whether its signature and its inputs decide its outputs. A user's class has more settings."""
    return settings.is_ours(type(op)) and is_determined(op)


def _is_memoizable(op: Operator) -> bool:
    """Whether what was worked out for `op` holds for another with its signature."""
    return _is_repeatable(op) and not isinstance(op, ControlFlow)


class Trace(Graph):
    """One segment, specialised."""

    def __init__(self, options: CompileOptions, assumptions: Assumptions) -> None:
        super().__init__()
        self.options, self.assumptions = options, assumptions
        self.provenance = Provenance()
        #: The value here of each symbol of the source graph.
        self.values: dict[Symbol, Symbol] = {}
        self.constant_exprs: dict[Symbol, ConstantExpr] = {}
        #: Values that are fixed during a run, but not worth deriving anything from.
        self.volatile: dict[Symbol, ConstantExpr] = {}
        #: Nodes that run by their `forward`, exactly as the source graph has them.
        self.as_written: set[Operation] = set()
        #: Values that their steps allocate: containers, strings, and shapes that depend on data.
        self.late: set[Symbol] = set()
        #: Values that must be computed even if nothing reads them.
        self.roots: list[Symbol] = []
        #: The types that the graph gives those of its narrow floats which are float32 here.
        self.narrow_types: dict[Symbol, DType] = {}
        #: Formulas of keys or values, which attention may apply as it reads those.
        self.prologues: set[Symbol] = set()
        #: The columns of each value that only interleaves a few.
        self.columns: dict[Symbol, Sequence[Symbol]] = {}
        #: The speed paths that were declined, here or by a later pass, in order.
        self.misses: dict[Miss, None] = {}
        self.deferred: list[Operation] = []
        #: The value here of each of the segment's inputs, as it comes.
        self.feeds: dict[Symbol, Symbol] = {}
        #: Outputs that a later segment rounds, since it reads them or first knows their shapes.
        self.unrounded: dict[Symbol, None] = {}
        #: Those of the segment's inputs, until the replay puts them in terms of the values here.
        self.inductions = Inductions()
        self._unbound: set[Symbol] = set()
        self._nodes: dict[Hashable, Sequence[Symbol]] = {}
        #: The scans so far that a later one may be merged into.
        self._scans: set[Operation] = set()
        self._constants: dict[Hashable, Symbol] = {}
        self._measures = Measures()
        #: Layers repeat, so what was inferred or added once is remembered.
        self._inferred: dict[Hashable, list[TensorSpec]] = {}
        self._added: dict[Hashable, Sequence[Symbol]] = {}
        self._expansions: dict[Hashable, Expansion] = {}
        #: The expansion whose `compose` is asking for nodes, if that is who asks.
        self._recording: Expansion | None = None

    @staticmethod
    def settled(
        segment: Segment,
        options: CompileOptions,
        assumptions: Assumptions,
        inductions: Inductions | None = None,
    ) -> Trace:
        """An equality that turns up halfway leaves one size in two forms, so this starts again.

        Equalities turn up together, mostly in the first layer. So the first few tries stop once
        the trace has doubled in length since the last one, and the later layers are traced once.
        In a body, the `inductions` are among the segment's inputs.
        """
        inferred: dict[Hashable, list[TensorSpec]] = {}
        for tries in itertools.count():
            known, trace = len(assumptions.known), Trace(options, assumptions)
            trace._inferred = inferred  # it rests on guards, all of which stay
            trace.inductions = inductions or trace.inductions
            trace._replay(segment, stops_early=tries < _SHORT_TRIES)
            if len(assumptions.known) == known:
                break
            trace.dismantle()
        return trace

    def value_of(self, source: Symbol) -> Symbol | None:
        """What `source` is here; None if it is left for a later segment."""
        if source not in self.values and isinstance(source.stored, Weight):
            symbol = self.values[source] = self.placeholder(source.spec)
            self.constant_exprs[symbol] = Literal(source.stored, source.spec)
        elif source not in self.values and source.role in (Role.CONSTANT, Role.DEFAULT):
            self.values[source] = self.constant(source.array)
        elif source not in self.values and source.role is Role.PARAMETER:
            symbol = self.values[source] = self.placeholder(source.spec)
            kept = self.volatile if source.name in self.options.volatile else self.constant_exprs
            kept[symbol] = Parameter(source.name, source.spec)
        return self.values.get(source)

    def _replay(self, segment: Segment, stops_early: bool) -> None:
        self.provenance.expect(segment)
        equalities, limit = len(self.assumptions.known), math.inf
        for source, spec in segment.inputs.items():
            self.values[source] = self.feeds[source] = self.placeholder(self._simplified(spec))
        self.inductions = self.inductions.renamed({y: x for x, y in self.feeds.items()})
        for source, expr in segment.fixed.items():
            if isinstance(expr, Literal) and expr.weight is None:
                self.values[source] = self.constant(expr.array)
            else:
                self.values[source] = self.placeholder(source.spec)
                self.constant_exprs[self.values[source]] = expr
        for source, array in segment.known.items():
            self.values[source] = self._literal(array, source.dtype)
        results = set(segment.outputs)
        rounded = self._rounded(x for x in self.values if x in results)
        for operation in through(segment.operations, Stage.TRACING):
            if stops_early and len(self.assumptions.known) > equalities:
                equalities, limit = len(self.assumptions.known), 2 * len(self.operations)
            if len(self.operations) > limit:
                return
            found = [self.value_of(x) for x in operation.inputs]
            inputs = [x for x in found if x is not None and x not in self._unbound]
            if len(inputs) < len(found):
                self.deferred.append(operation)
                continue
            outputs = self._replay_node(operation, inputs)
            pairs = zip(operation.outputs, outputs, strict=True)
            # A node whose result is given is replayed all the same, since a delegate may watch it.
            self.values.update((source, y) for source, y in pairs if source not in segment.known)
            rounded |= self._rounded(y for y in operation.outputs if y in results)
        read_later = {x for operation in self.deferred for x in operation.inputs}
        self.values |= {x: y for x, y in rounded.items() if x not in read_later}
        self.unrounded = {
            x: None for x in segment.outputs if self.values.get(x, x).dtype != x.dtype
        }
        needed = [self.values[x] for x in (*results, *read_later) if x in self.values]
        prune_scans(self.operations, [*needed, *self.roots])

    def _rounded(self, sources: Iterable[Symbol]) -> dict[Symbol, Symbol]:
        """Those that are float32 here only, in their own types, if their shapes are known."""
        return {
            x: y.astype(x.dtype)
            for x in sources
            if (y := self.values[x]).dtype != x.dtype and y not in self._unbound
        }

    def _replay_node(self, operation: Operation, inputs: list[Symbol]) -> Sequence[Symbol]:
        op = operation.operator._for_call(self.options.training)
        pinned = is_watched(operation) or not self.options.optimize or not is_pure(op)
        self.provenance.begin(operation, pinned)
        start = len(self.operations)
        with inference.blaming(op, operation.name):
            try:
                outputs = self.replay(operation, inputs) if is_pure(op) else None
            except _DependsOnDataError:
                outputs = None
            if outputs is None:
                outputs = self._as_written(*precision.unrounded(op, operation, inputs))
        if pinned:
            outputs = [self._own(y, start) for y in outputs]
            self.provenance.pinned[operation] = inputs, outputs
            self.roots += [*inputs, *outputs]
        return outputs

    def replay(self, operation: Operation, inputs: Sequence[Symbol]) -> Sequence[Symbol]:
        ranks.require_same_axes(operation, inputs)
        op = operation.operator._for_call(self.options.training)
        if not isinstance(op, ControlFlow):  # whose nodes are replayed in their turn
            op, inputs = precision.unrounded(op, operation, inputs)
        outer = self.provenance.enter(operation)
        try:
            outputs = self.add(op, inputs)
        finally:
            self.provenance.leave(outer)
        self.inductions.follow(op, inputs, outputs)
        pairs = enumerate(zip(outputs, operation.outputs, strict=True))
        if narrow := {index: x.dtype for index, (y, x) in pairs if y.dtype != x.dtype}:
            self.narrow_types |= {outputs[index]: dtype for index, dtype in narrow.items()}
            if self._recording is not None:
                self._recording.note_narrow(narrow)
        return outputs

    def _as_written(self, op: Operator, inputs: Sequence[Symbol]) -> Sequence[Symbol]:
        """A node that runs by its `forward`, since nothing more can be known of it now."""
        # Merged, two such nodes have outputs whose lengths are known to be equal.
        is_mergeable = self.provenance.pin is None and _is_memoizable(op)
        key = ("as written", settings.signature_of(op), *map(id, inputs)) if is_mergeable else None
        if key in self._nodes:
            return self._nodes[key]
        outputs = self._node(op, inputs, self._infer(op, inputs), None)
        if is_mergeable and all(y.dtype != object for y in outputs):
            self._nodes[key] = outputs
        self.as_written.add(self.operations[-1])
        self._unbound.update(y for y in outputs if not self._is_bound(y.spec))
        self.late.update(y for y in outputs if y in self._unbound or is_late(y.dtype))
        return outputs

    def _own(self, y: Symbol, start: int) -> Symbol:
        """`y` as the result of a node at or after `start`, so that its step has work to show."""
        if y.operation is not None and y.operation.position >= start:
            return y
        if is_string(y.dtype):
            return self._as_written(IdentityOperator(), [y])[0]
        outputs = self._node(IdentityOperator(), [y], [y.spec], [y.known])
        self._measures.follow(IdentityOperator(), [y], outputs)
        return outputs[0]

    def missed(self, path: str, reason: str, operation: Operation | None = None) -> None:
        """Report that a node cannot take a speed path: one of this trace, or the one in hand."""
        names = self.provenance
        source = names.namesake if operation is None else names.named_after.get(operation)
        if source is not None:
            self.misses[Miss(path, reason, source.name)] = None

    def is_feed(self, x: Symbol) -> bool:
        return x.operation is None and x not in self.constant_exprs and x not in self.volatile

    # How nodes are added.

    def length(self, x: Symbol, axis: int) -> Any:
        return x.spec.dims[axis]

    def draw(self, op: RandomOperator) -> Symbol:
        return self.values[DRAW][op.draw_index]

    def constant(self, array: Any, name: str | None = None) -> Symbol:
        array = frozen(np.asarray(array))  # the one that is kept, so no other can get its id
        key = array_key(array) if array.size <= SMALL else id(array)
        if key not in self._constants:
            symbol = self._constants[key] = super().constant(array)
            assert symbol.array is not None
            self.constant_exprs[symbol] = Literal(symbol.array)
        return self._constants[key]

    def add(
        self, op: Operator, inputs: Sequence[Symbol], name: str | None = None
    ) -> Sequence[Symbol]:
        if (recording := self._recording) is None:
            return self._add(op, inputs)
        self._recording = None  # what the node turns into is not part of the request
        was_complete, recording.is_complete = recording.is_complete, False  # if it should raise
        try:
            outputs = self._add(op, inputs)
        finally:
            self._recording = recording
        recording.is_complete = was_complete and _is_memoizable(op)
        recording.record(op, inputs, outputs)
        return outputs

    def _add(self, op: Operator, inputs: Sequence[Symbol]) -> Sequence[Symbol]:
        if self.inductions.values and (y := self.inductions.as_gathers(op, inputs)) is not None:
            return [y]
        op, inputs = self._settled(op._for_call(self.options.training), inputs)
        if isinstance(op, ControlFlow):
            decided = None if op._has_effects or self._stays_to_be_seen() else op.decided(inputs)
            if decided is not None:
                return decided
            if isinstance(op, IfOperator) and not op._shows_bodies:  # a rewrite has made it
                return self._as_written(op, inputs)
            # A composite can go on after a scan in it, unless data decides the scan's shapes.
            is_typed = isinstance(op, ScanOperator) and op.takes(inputs)
            if not (is_typed and all(map(self._is_bound, self._infer(op, inputs)))):
                raise _DependsOnDataError
            assert isinstance(op, ScanOperator)
            return self._scan(op, inputs)
        if self.provenance.pin is not None or not _is_repeatable(op):
            return self._add_anew(op, inputs)
        key = (settings.signature_of(op), *map(id, inputs))
        if key not in self._added:
            self._added[key] = self._add_anew(op, inputs)
        return self._added[key]

    def _scan(self, op: ScanOperator, inputs: Sequence[Symbol]) -> Sequence[Symbol]:
        """A node of its own, unless it repeats an earlier scan, which then does its work too."""
        if (
            self.provenance.pin is not None
            or self.options.interprets
            or not repeated_scans.is_mergeable(op)
        ):
            return self._as_written(op, inputs)
        for earlier in inputs[0].readers:
            if earlier in self._scans and (found := repeated_scans.merged(earlier, op, inputs)):
                earlier.operator, positions = found
                for spec in self._infer(op, inputs)[op.carried :]:
                    y = self._source(self.fresh_name("Stack"), spec, Role.RESULT)
                    y.operation, earlier.outputs = earlier, (*earlier.outputs, y)
                return [earlier.outputs[position] for position in positions]
        outputs = self._as_written(op, inputs)
        self._scans.add(self.operations[-1])
        return outputs

    def _stays_to_be_seen(self) -> bool:
        """Whether the branch or loop in hand is kept for delegates, even if sizes decide it.

        Keeping it rounds the narrow floats that cross its edge, which inlining it does not. Being
        watched must not change a result, so one that has any is inlined as usual.
        """
        node = self.provenance.origin
        if node is None or not (self.options.interprets and shows_bodies(node)):
            return False
        return not any(precision.is_narrow(x.dtype) for x in (*node.inputs, *node.outputs))

    def _add_anew(self, op: Operator, inputs: Sequence[Symbol]) -> Sequence[Symbol]:
        specs = self._infer(op, inputs)
        boxes = any(spec.dtype == object for spec in (*(x.spec for x in inputs), *specs))
        if boxes or not all(map(self._is_bound, specs)):
            raise _DependsOnDataError
        if not is_pure(op):
            return self._node(op, inputs, specs, None)
        values = known_outputs(op, inputs, specs)
        if values is not None and self.provenance.pin is None:
            return [self._literal(v, spec.dtype) for v, spec in zip(values, specs, strict=True)]
        outputs = self._decomposed(op, inputs, specs)
        if values is not None:
            for y, value in zip(outputs, values, strict=True):
                y.known = value
            return outputs
        return [self._measured(y) for y in outputs]

    def _measured(self, y: Symbol) -> Symbol:
        """`y` as sizes, if floats that were made of sizes have become integers again in it."""
        if y.known is not None or (lengths := self._measures.lengths(y)) is None:
            return y
        if self.provenance.pin is None:
            return self._literal(lengths, y.dtype)
        y.known = lengths
        return y

    def _decomposed(
        self, op: Operator, inputs: Sequence[Symbol], specs: Sequence[TensorSpec]
    ) -> Sequence[Symbol]:
        if op.output_type is not None and not isinstance(op, ElementwiseOperator):
            plain = self.add(settings.replace(op, _output_type=None), inputs)
            return [y.astype(op.output_type) for y in plain]
        if isinstance(op, Composite):
            return self._expanded(op, inputs)
        if any(is_string(spec.dtype) for spec in (*(x.spec for x in inputs), *specs)):
            return self._on_strings(op, inputs, specs)
        if self.options.fast_math and isinstance(op, ElementwiseOperator):
            dtypes = [x.dtype for x in inputs]
            if FLOAT32 in dtypes:
                op = FormulaOperator(approximated(op._expressions(dtypes)), specs[0].dims)
        return rewrites.rewrite(self, op, inputs, specs)

    def _on_strings(
        self, op: Operator, inputs: Sequence[Symbol], specs: Sequence[TensorSpec]
    ) -> Sequence[Symbol]:
        """Strings have no kernels and no views, so their nodes are never fused."""
        if (y := strings.simplified(op, inputs, specs[0])) is not None:
            return [y]
        return self._as_written(op, inputs)

    def _expanded(self, op: Composite, inputs: Sequence[Symbol]) -> Sequence[Symbol]:
        """The parts of `op`, by a replay if one like it has been expanded before."""
        is_moving = any(x in self.inductions.values for x in inputs)  # which may decide a shape
        if self.provenance.pin is not None or is_moving or not _is_memoizable(op):
            return op.expand(self, inputs)
        key = settings.signature_of(op), appearance(inputs)
        if (earlier := self._expansions.get(key)) is not None:
            outputs = earlier.replay(self.add, inputs, self.narrow_types)
            if outputs is not None:
                return outputs
        expansion = self._recording = Expansion(inputs)
        try:
            outputs = op.expand(self, inputs)
        finally:
            self._recording = None
        expansion.finish(outputs)
        if expansion.is_complete:
            self._expansions[key] = expansion
        return outputs

    def primitive(
        self, op: Operator, inputs: Sequence[Symbol], specs: Sequence[TensorSpec]
    ) -> Sequence[Symbol]:
        """Add a node in its final form, unless there is one like it already."""
        key = (settings.signature_of(op), self.provenance.pin, *map(id, inputs))
        if key not in self._nodes:
            outputs = self._nodes[key] = self._node(op, inputs, specs, None)
            self._measures.follow(op, inputs, outputs)
            if self._is_derivable(op, inputs, specs):
                parts = [self.constant_exprs[x] for x in inputs]
                self.constant_exprs |= {
                    y: Derived(op, parts, index) for index, y in enumerate(outputs)
                }
        return self._nodes[key]

    def _node(
        self,
        op: Operator,
        inputs: Sequence[Symbol],
        specs: Sequence[TensorSpec],
        values: Sequence[Array | None] | None,
    ) -> Sequence[Symbol]:
        operation = self.append(op, inputs, specs, values)
        self.provenance.record(operation)
        return operation.outputs

    def _literal(self, array: Array, dtype: DType) -> Symbol:
        if array.dtype != object:
            return self.constant(array)
        op = SizesOperator(tuple(array.flat), array.shape, dtype)
        (symbol,) = self.primitive(op, [], op.infer())
        symbol.known = array
        return symbol

    def _settled(self, op: Operator, inputs: Sequence[Symbol]) -> tuple[Operator, Sequence[Symbol]]:
        """`op` with numbers and sizes in its fed settings, and the inputs that are left."""
        data, fed = settings.data_and_fed(op, inputs)
        values = [x.known for x in fed if x.known is not None]
        if len(values) < len(fed):
            raise _DependsOnDataError
        return settings.fill(op, values) if values else op, data

    def _infer(self, op: Operator, inputs: Sequence[Symbol]) -> list[TensorSpec]:
        key = None
        if _is_memoizable(op) and not settings.fed_names(op):
            key = (settings.signature_of(op), *((x.spec.dims, x.dtype) for x in inputs))
        if (specs := self._inferred.get(key)) is None:
            specs = inference.infer(op, [x.spec for x in inputs], [x.known for x in inputs])
            if key and all(map(self._is_bound, specs)) and all(x.dtype != object for x in inputs):
                self._inferred[key] = specs
        return [self._simplified(spec) for spec in specs]

    def _simplified(self, spec: TensorSpec) -> TensorSpec:
        if not self.assumptions.known:
            return spec
        dims = tuple(map(self.assumptions.simplify, spec.dims))
        return spec if dims == spec.dims else spec.with_dims(dims)

    def _is_bound(self, spec: TensorSpec) -> bool:
        return all(self.assumptions.example(dim) is not None for dim in spec.dims)

    def _is_derivable(
        self, op: Operator, inputs: Sequence[Symbol], specs: Sequence[TensorSpec]
    ) -> bool:
        if self.provenance.pin is not None or not all(x in self.constant_exprs for x in inputs):
            return False
        if self.options.is_speculative and can_refuse(op):
            return False  # folded, it would fail even in the runs that do not take this side
        before, after = sum(x.spec.size for x in inputs), sum(spec.size for spec in specs)
        growth = 0 if op._narrows else after - before
        return (
            not settings.holds_sizes(op)
            and not isinstance(growth, Size)
            and growth <= _LARGEST_EXPANSION
            and all(self.constant_exprs[x].depth < _DEEPEST_EXPR for x in inputs)
        )
