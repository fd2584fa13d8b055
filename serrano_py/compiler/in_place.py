"""Writing a result over a value that nothing reads any more.

A graph's values never change: `x[i] = row` makes a new tensor, and so does each iteration of a loop
for its carry. Done literally, writing one row would cost a copy of all the others. So a liveness
analysis finds the last node that reads each value. If a node is the last to read everything in a
buffer, its result may take that buffer over. The last reader may also be a loop or a branch, which
then *donates* the buffer to its body. Feeds and constants are never overwritten.

Several values share a buffer when they are views of each other. A small view that is still needed,
such as one element which is about to be swapped, is moved out of the way first.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from serrano_py.compiler.fusion import FusedNode
from serrano_py.compiler.rewrites.matching import reads_rows
from serrano_py.core.layout import Layout
from serrano_py.core.sizes import Dims, nominal, product
from serrano_py.graph.symbol import Symbol
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.operators.views import SliceOperator, Slicing
from serrano_py.plan.steps import Buffer, View

#: The fewest elements of a window for which it pays to launch a copy for each edge around it.
_FEWEST_FRAMED = 1 << 15


class Residents:
    """Where each value lies, and which of those in a buffer will still be read."""

    def __init__(self, feeds: dict[Symbol, View]) -> None:
        self.views: dict[Symbol, View] = {}
        #: The number of the node in hand.
        self.now = 0
        self._last_read: dict[Symbol, float] = {}
        self._by_buffer: dict[Buffer, list[Symbol]] = defaultdict(list)
        for x, view in feeds.items():
            self.place(x, view)

    def expect(self, nodes: Sequence[FusedNode], kept: Iterable[Symbol]) -> None:
        """The `nodes` are about to be lowered in order, and the `kept` values outlive them all."""
        self._last_read = {x: n for n, node in enumerate(nodes) for x in stored_inputs(node)}
        self._last_read |= dict.fromkeys(kept, math.inf)

    def place(self, x: Symbol, view: View) -> None:
        self.views[x] = view
        self._by_buffer[view.buffer].append(x)

    def survivors(self, buffer: Buffer, also: Sequence[Symbol] = ()) -> list[Symbol]:
        """The values in `buffer` that a later node reads, and those of `also` that are in it."""
        self._by_buffer[buffer] = present = [
            x
            for x in self._by_buffer[buffer]
            if self.views[x].buffer is buffer and self._last_read.get(x, -1) >= self.now
        ]
        return [x for x in present if self._last_read[x] > self.now or any(x is y for y in also)]

    def reads_only_in_step(self, node: FusedNode, target: View) -> bool:
        """Whether `node` needs no element of the buffer of `target` after it has written there.

        That is so if it reads none at all, or if it is a formula that reads each element only for
        the result in the very same place.
        """
        inputs = [(x, self.views.get(x)) for x in stored_inputs(node)]
        shared = [(x, view) for x, view in inputs if view and view.buffer is target.buffer]
        op = node.operator
        if not isinstance(op, FormulaOperator) or reads_rows(op):
            return not shared
        in_pieces = {x for part in node.parts.values() for x in stored_inputs(part)}
        return all(
            x not in in_pieces and view.layout == target.layout and view.dims == op.shape
            for x, view in shared
        )


def stored_inputs(node: FusedNode) -> Iterator[Symbol]:
    """What `node` reads from memory, through its parts too."""
    for x in node.inputs:
        yield from stored_inputs(node.parts[x]) if x in node.parts else [x]


def thin_frame(op: Slicing, dims: Dims) -> list[SliceOperator]:
    """The slices around the window of `op`, if that is large and nearly all of these `dims`.

    A stencil cannot be written over what it reads. It goes to a new buffer, and only these are
    copied there.
    """
    cuts = [*op.cuts(dims)]
    inside = nominal(product(op.window(Layout.dense(dims)).dims))
    if any(cut.step != 1 for cut in cuts) or inside < max(
        _FEWEST_FRAMED, 0.9 * nominal(product(dims))
    ):
        return []
    return [
        SliceOperator([start], [end], [cut.axis])
        for cut in cuts
        for start, end in ((0, cut.start), (cut.start + cut.length, dims[cut.axis]))
        if start != end
    ]


def are_worth_moving(survivors: Sequence[Symbol], whole: View) -> bool:
    """Whether copying these out of a buffer costs less than copying `whole` to a new one."""
    return not survivors or sum(nominal(x.spec.size) for x in survivors) < nominal(whole.size)
