"""Growing a group of nodes that one formula computes, backwards from the last of them.

A *plain* group is elementwise nodes of one shape, with sums, means and maxima of floats over the
last axis between them. Every device has a kernel for that, and it can be an epilogue or the middle
of attention. A *general* group may also gather, reduce any run of axes in any way, and end in its
reduction, whose operand is then never written to memory.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from serrano_py.compiler.backend import Backend
from serrano_py.compiler.fused import lookup, row_reduction
from serrano_py.compiler.trace import Trace
from serrano_py.core.dtypes import FLOAT32, FLOAT64
from serrano_py.core.sizes import Dims
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.indexing import GatherOperator, ScatterOperator
from serrano_py.operators.reductions import (
    ReduceMaxOperator,
    ReduceMeanOperator,
    ReduceSumOperator,
    Reduction,
    is_ordered,
)
from serrano_py.operators.updates import UpdateSliceOperator
from serrano_py.scalar.expression import FUNCTIONS, Scalar, argument, ordered

# Limits on one formula. Compile time grows faster than a kernel does, so its *weight* is capped:
# one for each operation, and more for a function such as exp. Each operand holds a register or two.
_HEAVIEST = 160
_FUNCTION_WEIGHT = 16
_MOST_OPERANDS = 14
#: How many formulas back from a value for each row to look for the reduction that made it.
_LOOKBACK = 8
_PLAIN_REDUCTIONS = (ReduceSumOperator, ReduceMeanOperator, ReduceMaxOperator)


@dataclass(eq=False)
class Group:
    """Nodes that become one formula over `dims`, which runs where the last of them stood."""

    root: Operation
    dims: Dims
    #: The axes of a row, once some member cares which they are.
    axes: tuple[int, ...] = ()
    is_plain: bool = True
    members: set[Operation] = field(default_factory=set)
    inputs: dict[Symbol, None] = field(default_factory=dict)
    #: The inputs that it gathers from, which must be stored whole before it begins.
    tables: set[Symbol] = field(default_factory=set)
    outputs: list[Symbol] = field(default_factory=list)
    weight: int = 0

    @property
    def in_order(self) -> list[Operation]:
        return sorted(self.members, key=lambda member: member.position)

    def reduces(self, kind: type[Reduction] = Reduction) -> bool:
        return any(isinstance(member.operator, kind) for member in self.members)

    def formula(self, first: Symbol | None) -> tuple[tuple[Scalar, ...], list[Symbol]]:
        """The outputs' expressions, and the inputs that they read after `first`."""
        others = [x for x in self.inputs if x is not first]
        arguments = others if first is None else [first, *others]
        values = {x: argument(index, x.dtype) for index, x in enumerate(arguments)}
        for member in self.in_order:
            op, operands = member.operator, [values[x] for x in member.inputs]
            if isinstance(op, FormulaOperator):
                results = op._on_elements(operands)
            elif isinstance(op, GatherOperator):
                results = (lookup(operands[0], operands[1], op.axis % member.inputs[0].ndim),)
            else:
                assert isinstance(op, Reduction)
                results = (row_reduction(op, operands[0]),)
            values.update(zip(member.outputs, results, strict=True))
        return tuple(values[y] for y in self.outputs), others


def _updated_by(operation: Operation) -> Sequence[Symbol]:
    """The inputs whose memory a result could take over (`in_place.py`)."""
    if isinstance(operation.operator, ControlFlow):
        specs = [y.spec for y in operation.outputs if y.ndim]
        return [x for x in operation.inputs if x.spec in specs]
    is_update = isinstance(operation.operator, UpdateSliceOperator | ScatterOperator)
    return operation.inputs[:1] if is_update else ()


class Grouper:
    """Grows groups among the `live` nodes of a trace. The `kept` values must be stored."""

    def __init__(
        self, trace: Trace, live: Sequence[Operation], kept: Collection[Symbol], backend: Backend
    ) -> None:
        self.trace, self.live, self.kept, self.backend = trace, set(live), kept, backend
        #: The position at which each node that has been dealt with runs.
        self.placed: dict[Operation, int] = {}
        #: The position of the last node that could overwrite each value.
        self._updated_at = {x: each.position for each in live for x in _updated_by(each)}

    def crosses_update(self, inputs: Iterable[Symbol], early: Operation, late: Operation) -> bool:
        """Whether reading `inputs` at `late`, and not at `early`, would make an update copy one."""
        return any(early.position < self._updated_at.get(x, -1) < late.position for x in inputs)

    def grow(
        self, root: Operation, plain: bool = True, dims: Dims | None = None,
        barred: Collection[Operation] = (),
    ) -> Group | None:  # fmt: skip
        """The largest group that ends in `root` and has nothing `barred`; None if no group can.

        If it is to be over larger `dims` than its own, `root` has one number for each row.
        """
        if not self.is_formula(root) and (plain or not self._is_general(root)):
            return None
        # Half-way through a wide expression, many values are inputs that will later be members.
        group = self._grown(root, plain, dims, barred, most_operands=math.inf)
        if len(group.inputs) + len(group.outputs) > _MOST_OPERANDS:
            group = self._grown(root, plain, dims, barred, _MOST_OPERANDS)
        return group

    def _grown(
        self, root: Operation, plain: bool, dims: Dims | None, barred: Collection[Operation],
        most_operands: float,
    ) -> Group:  # fmt: skip
        whole = root.inputs[0] if isinstance(root.operator, Reduction) else root.outputs[0]
        is_plain = dims is None and self.is_formula(root)
        group = Group(root, whole.spec.dims if dims is None else dims, is_plain=is_plain)
        queue, seen = [(0, root)], {root, *barred}
        while queue:
            # Latest first: by the time that a node is tried, all its readers have been.
            _, candidate = heapq.heappop(queue)
            axes = self._row_axes(candidate, group.dims)
            if axes is None:
                continue
            if candidate is not root and not (
                self._may_join(candidate, group, axes, plain)
                and self._has_room(candidate, group, most_operands)
            ):
                continue
            self._join(candidate, group, axes)
            for x in candidate.inputs:
                if x.operation in self.live and x.operation not in seen:
                    seen.add(x.operation)
                    heapq.heappush(queue, (-x.operation.position, x.operation))
        return group

    def _row_axes(self, candidate: Operation, dims: Dims) -> tuple[int, ...] | None:
        """The axes that it needs to be a row, in a formula over `dims`. None if it fits no way."""
        op, own = candidate.operator, candidate.outputs[0].spec.dims if candidate.outputs else ()
        if not self.is_formula(candidate) and not self._is_general(candidate):
            return None
        if isinstance(op, Reduction):
            return op.axes if candidate.inputs[0].spec.dims == dims else None
        if own == dims or isinstance(op, GatherOperator):
            return () if own == dims else None
        # What is broadcast is computed apart, once, unless it is one number for each row.
        if dims and own == (*dims[:-1], 1):
            return (len(dims) - 1,)
        makers = [candidate]
        for _ in range(_LOOKBACK):
            alike = (x for each in makers for x in each.inputs if x.spec.dims == own)
            makers = [*dict.fromkeys(x.operation for x in alike if x.operation in self.live)]
            if reductions := [each for each in makers if isinstance(each.operator, Reduction)]:
                return self._row_axes(reductions[0], dims)
            makers = [*filter(self.is_formula, makers)]
        return None

    def _may_join(
        self, candidate: Operation, group: Group, axes: tuple[int, ...], plain: bool
    ) -> bool:
        if not self.is_free(candidate, group.root) or (
            plain and not _is_plain(candidate, group, axes)
        ):
            return False
        if (axes and group.axes and axes != group.axes) or group.tables.intersection(
            candidate.outputs
        ):
            return False
        if self.crosses_update(candidate.inputs, candidate, group.root):
            return False
        # Or else the group runs too late for one of the candidate's other readers.
        return all(self._first_outside(y, group) > group.root.position for y in candidate.outputs)

    def _has_room(self, candidate: Operation, group: Group, most_operands: float) -> bool:
        operands = len(group.inputs) + len(group.outputs) + len(candidate.inputs)
        if group.weight + _weight(candidate) > _HEAVIEST or operands > most_operands:
            self.trace.missed("elementwise fusion", "the formula would be too large", candidate)
            return False
        return True

    def _join(self, candidate: Operation, group: Group, axes: tuple[int, ...]) -> None:
        group.members.add(candidate)
        group.axes = group.axes or axes
        group.is_plain &= _is_plain(candidate, group, axes)
        group.weight += _weight(candidate)
        group.outputs += [y for y in candidate.outputs if self.leaves(y, group)]
        for y in candidate.outputs:
            group.inputs.pop(y, None)
        group.inputs |= dict.fromkeys(candidate.inputs)
        if isinstance(candidate.operator, GatherOperator):
            table, index = candidate.inputs
            group.tables |= {table} if table.ndim == 1 else {table, index}

    def readers(self, y: Symbol) -> list[Operation]:
        return [reader for reader in y.readers if reader in self.live]

    def _first_outside(self, y: Symbol, group: Group) -> float:
        """The position at which `y` is first needed outside `group`."""
        outside = (reader for reader in self.readers(y) if reader not in group.members)
        return min((self.placed.get(each, each.position) for each in outside), default=math.inf)

    def leaves(self, y: Symbol, group: Group) -> bool:
        """Whether `y` is needed outside `group`, and so must be stored."""
        return y in self.kept or self._first_outside(y, group) < math.inf

    def is_free(self, candidate: Operation, root: Operation) -> bool:
        """Whether `candidate` is in no step yet, and may run in that of `root`."""
        provenance = self.trace.provenance
        return candidate not in self.placed and provenance.may_share_step(candidate, root)

    def is_formula(self, operation: Operation) -> bool:
        op = operation.operator
        return (
            type(op) is FormulaOperator
            and op.shape is not None
            and all(
                self.backend.supports(part.dtype) and part.primitive != "position"
                for part in ordered(op.roots)
            )
        )

    def _is_general(self, operation: Operation) -> bool:
        """Whether it is a gather or a reduction that a formula can take over."""
        op = operation.operator
        if operation in self.trace.as_written or not isinstance(op, GatherOperator | Reduction):
            return False
        dtype = operation.inputs[0].dtype
        in_order = isinstance(op, Reduction) and is_ordered(op, dtype)
        return self.backend.supports(dtype) and not in_order


def is_wide_float(x: Symbol) -> bool:
    return x.dtype in (FLOAT32, FLOAT64)


def _is_plain(member: Operation, group: Group, axes: tuple[int, ...]) -> bool:
    if axes not in ((), (len(group.dims) - 1,)):
        return False
    is_reduction = type(member.operator) in _PLAIN_REDUCTIONS and is_wide_float(member.inputs[0])
    return is_reduction or isinstance(member.operator, FormulaOperator)


def _weight(operation: Operation) -> int:
    op = operation.operator
    parts = ordered(op.roots) if isinstance(op, FormulaOperator) else []
    return sum(_FUNCTION_WEIGHT if p.primitive in FUNCTIONS else bool(p.args) for p in parts) or 1
