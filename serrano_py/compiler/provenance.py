"""Which node of the source graph each node of a trace stems from, and which one is being replayed.

A profile names its steps by this record. The rewrites ask it what the source graph does with the
node *in hand*, and whether they may touch an earlier node. They may not if its origin is *pinned*:
a node that a delegate watches, or that has effects, stays a step of its own, as it was written.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from serrano_py.core.dtypes import DType
from serrano_py.graph.autodiff import GradientSumOperator
from serrano_py.graph.control import shows_bodies
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Symbol
from serrano_py.plan.segment import Segment


class Provenance:
    """A trace keeps this up to date as it replays its segment."""

    def __init__(self) -> None:
        #: The node of the segment that each node of the trace stems from.
        self.origins: dict[Operation, Operation] = {}
        #: The one that it is named after: its origin, or a node in a branch that was inlined.
        self.named_after: dict[Operation, Operation] = {}
        #: The pinned nodes of the segment, with their inputs and outputs in the trace.
        self.pinned: dict[Operation, tuple[Sequence[Symbol], Sequence[Symbol]]] = {}
        #: The origin of the nodes that are added now, and the node that they are named after.
        self.origin: Operation | None = None
        self.namesake: Operation | None = None
        #: The node of the segment that is being replayed, if it is pinned.
        self.pin: Operation | None = None
        #: The node in hand: `origin`, or one in a body of it.
        self._innermost: Operation | None = None
        self._results: set[Symbol] = set()
        self._readers = Counter[Symbol]()

    def expect(self, segment: Segment) -> None:
        """Learn what reads each value of the `segment` that is about to be replayed."""
        self._results = set(segment.outputs)
        self._readers.update(x for each in segment.operations for x in each.inputs)
        self._readers.update(segment.outputs)

    def begin(self, source: Operation, is_pinned: bool) -> None:
        """Go on to the next node of the segment."""
        self.origin = self.namesake = source
        self.pin = source if is_pinned else None

    def enter(self, node: Operation) -> tuple[Operation | None, Operation | None]:
        """Take `node` in hand, until `leave` is given what this returns."""
        outer, self._innermost = (self._innermost, self.namesake), node
        if shows_bodies(self.namesake):
            self.namesake = node
        return outer

    def leave(self, outer: tuple[Operation | None, Operation | None]) -> None:
        self._innermost, self.namesake = outer

    def record(self, added: Operation) -> None:
        if self.origin is not None and self.namesake is not None:
            self.origins[added], self.named_after[added] = self.origin, self.namesake

    @contextlib.contextmanager
    def redoing(self, operation: Operation) -> Iterator[None]:
        """The nodes added meanwhile keep the name of `operation` in a profile."""
        current = self.origin, self.namesake
        self.origin, self.namesake = self.origins[operation], self.named_after[operation]
        try:
            yield
        finally:
            self.origin, self.namesake = current

    # Questions about a node that is in the trace already.

    def is_pinned(self, operation: Operation) -> bool:
        return self.origins.get(operation) in self.pinned

    def may_share_step(self, a: Operation, b: Operation) -> bool:
        """Whether fusing the two would leave each pinned node whole, and gradients apart."""
        if a not in self.origins:  # sizes that an earlier segment handed on
            return False
        of_a, of_b = self.origins[a], self.origins[b]
        is_apart = of_a is not of_b and (of_a in self.pinned or of_b in self.pinned)
        return not is_apart and of_a.is_backward == of_b.is_backward

    def may_redo(self, operation: Operation) -> bool:
        """Whether the work of `operation` may be added again in another form."""
        return self.pin is None and operation in self.origins and not self.is_pinned(operation)

    # Questions about the node in hand.

    def returns(self, dtype: DType) -> bool:
        """Whether it gives this type, and so does an output of the segment that it is part of."""
        if self.origin is None or self._innermost is None or self.pin is not None:
            return False
        returned = (y.dtype for y in self.origin.outputs if y in self._results)
        return dtype in returned and any(y.dtype == dtype for y in self._innermost.outputs)

    def read_only_by_origin(self, most: int) -> set[Operation]:
        """The nodes of the segment that are there only for `origin`: the nearest `most` of them.

        They are found as dead code is, by counting down each value's readers as if it were removed.
        """
        found, gone = [] if self.origin is None else [self.origin], Counter[Symbol]()
        for reader in itertools.islice(found, most):  # which grows meanwhile
            for x in reader.inputs:
                gone[x] += 1
                if x.operation and all(gone[y] == self._readers[y] for y in x.operation.outputs):
                    found.append(x.operation)
        return set(found[1:])

    def is_making(self, source: Symbol) -> bool:
        """Whether it is, or is part of, the one that makes `source` in the graph."""
        return self.origin is not None and source.operation is self.origin

    def is_summing_gradients(self) -> bool:
        """Whether it adds two terms of a gradient."""
        node = self._innermost
        return node is not None and isinstance(node.operator, GradientSumOperator)

    def is_unread(self, index: int) -> bool:
        """Whether the graph has no use for this output of it."""
        node = self.origin
        if node is None or node is not self._innermost or self.pin is not None:
            return False
        return not any(self._readers[y] for y in node.outputs[index : index + 1])
