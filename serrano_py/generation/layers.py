"""Finding the layers of a decoder that repeat, so that a proof can leave most of them out.

A graph does not say where its layers are. But the outputs of the KV cache (the *presents*) come at
regular intervals in the list of its nodes, so that list is cut into blocks of one interval. Blocks
are *alike* if they have the same operators, wired in the same way, and differ only in their own
weights and cache tensors. What is proved of one, for any weights and any hidden state, then holds
for the next by induction.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from serrano_py.core import settings
from serrano_py.graph.control import ControlFlow
from serrano_py.graph.operation import Operation
from serrano_py.graph.symbol import Role, Symbol
from serrano_py.graph.values import SMALL, is_determined

#: The most presents in one block: the keys and values of six layers, as in Gemma 3's pattern.
_MOST_PRESENTS = 12
#: How many alike blocks are kept. The last is the *sample*, which stands for those left out. The
#: first is not, since it may be given embeddings, which are simpler than any later hidden state.
_KEPT = 2


class Abridgement(NamedTuple):
    """What is left out of a decoder, and what must be shown of the sample for that to be sound."""

    skipped: frozenset[Operation] = frozenset()
    #: For each value of the last skipped block, the sample's, which later nodes read in its place.
    stand_ins: Mapping[Symbol, Symbol] = {}
    #: The hidden states that the sample is given, each followed by the one that it hands on.
    hidden: Sequence[Symbol] = ()
    #: The names of the sample's own weights, whose values say nothing of the other blocks'.
    weights: frozenset[str] = frozenset()


def abridge(
    operations: Sequence[Operation], logits: Symbol, presents: Mapping[Symbol, Symbol]
) -> Abridgement:
    """Leave out the longest series of alike blocks. `presents` has each cache input's output."""
    nodes = _Nodes(operations, logits, presents)
    positions = sorted({nodes.made_at[y] for y in presents.values() if y in nodes.made_at})
    positions = positions[
        len(positions) // 4 :
    ]  # the first layers also compute what all of them share
    for end in positions[1 : _MOST_PRESENTS + 1]:
        start, period = positions[0], end - positions[0]
        if end + period in positions:
            blocks = nodes.alike_blocks(nodes.narrowest_cut(start, period), period)
            if len(blocks) > _KEPT:
                return nodes.abridged(blocks)
    return Abridgement()


class _Nodes:
    """A list of nodes, with where each value is made and read. A block is a range of positions."""

    def __init__(
        self, operations: Sequence[Operation], logits: Symbol, presents: Mapping[Symbol, Symbol]
    ) -> None:
        self._operations, self._presents = operations, presents
        self.made_at = {y: n for n, node in enumerate(operations) for y in node.outputs}
        reads = [(x, n) for n, node in enumerate(operations) for x in node.inputs]
        self._first_read, self._last_read = dict(reversed(reads)), dict(reads)
        self._last_read[logits] = 2 * len(operations)  # after any block

    def narrowest_cut(self, start: int, period: int) -> int:
        """The position in one period that the fewest values cross, which is a layer's boundary."""
        changes = [0] * (len(self._operations) + 1)
        for y, made in self.made_at.items():
            if made < (last := self._last_read.get(y, made)) < min(made + period, len(changes) - 1):
                changes[made + 1] += 1
                changes[last + 1] -= 1
        crossing = list(itertools.accumulate(changes))
        return min(range(start, start + period), key=crossing.__getitem__)

    def alike_blocks(self, cut: int, period: int) -> list[range]:
        starts = range(cut % period, len(self._operations) - period + 1, period)
        blocks = (range(start, start + period) for start in starts)
        series = (list(alike) for _, alike in itertools.groupby(blocks, self._described))
        return max(series, key=len, default=[])

    def abridged(self, blocks: Sequence[range]) -> Abridgement:
        before, sample, last = (self._values(blocks[n]) for n in (_KEPT - 2, _KEPT - 1, -1))
        block = blocks[_KEPT - 1]
        read = {x for n in block for x in self._operations[n].inputs}
        handed_on = [
            (x, y)
            for x, y, z in zip(before, sample, last, strict=True)
            if x in read or self._last_read.get(z, 0) >= blocks[-1].stop
        ]
        return Abridgement(
            frozenset(self._operations[block.stop : blocks[-1].stop]),
            dict(zip(last, sample, strict=True)),
            [x for pair in handed_on for x in pair],
            frozenset(x.name for x in read if x.role is Role.PARAMETER and self._owns(block, x)),
        )

    def _values(self, block: range) -> list[Symbol]:
        return [y for n in block for y in self._operations[n].outputs]

    def _owns(self, block: range, x: Symbol) -> bool:
        """Whether only this block reads `x`."""
        return self._first_read.get(x, -1) in block and self._last_read[x] in block

    def _described(self, block: range) -> object:
        """What is equal for alike blocks. One that cannot be left out is equal to no other."""
        names: dict[Symbol, Hashable] = {}
        description: list[object] = []
        for node in self._operations[block.start : block.stop]:
            op = node.operator
            is_plain = settings.is_ours(type(op)) and not isinstance(op, ControlFlow)
            if not (is_plain and is_determined(op)):
                return block
            for x in node.inputs:
                if x not in names:
                    names[x] = self._name(x, block, len(names))
            description.append((settings.signature_of(op), [names[x] for x in node.inputs]))
            for y in node.outputs:
                if self._last_read.get(y, 0) >= block.stop + len(block):
                    return block
                names[y] = len(names)
        for past, present in self._presents.items():
            if self._owns(block, past) != (self.made_at.get(present, -1) in block):
                return block
        caches = {names[x]: names[y] for x, y in self._presents.items() if self._owns(block, x)}
        return description, caches

    def _name(self, x: Symbol, block: range, number: int) -> Hashable:
        """A key for a value from outside the block, which is equal across alike blocks.

        A hidden state, a small constant, or the block's own weight or cache is described by its
        role. Anything else is described by its identity, so all the blocks must read that same
        value.
        """
        if x.operation is not None:
            distance = block.start - self.made_at[x]
            is_handed_on = distance <= len(block) and self._last_read[x] in block
            which = [*map(id, x.operation.outputs)].index(id(x))
            return (distance, which) if is_handed_on else id(x)
        if x.role is Role.CONSTANT and x.array is not None and x.array.size <= SMALL:
            return x.dtype, x.array.shape, x.array.tobytes()
        if self._owns(block, x) and (x.role is Role.PARAMETER or x in self._presents):
            shape = tuple(n if isinstance(n, int) else None for n in x.spec.dims)
            return number, x.role, x.dtype, shape
        return id(x)
