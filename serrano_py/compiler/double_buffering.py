"""A large carry that cannot be updated in place, and yet is not copied between iterations.

A stencil must not write its result over the carry that it reads, so it writes to a *spare* buffer.
The next iteration reads that one and writes the carry's own. Each launch that touches either gets a
second list of arguments, in which the two are exchanged, and takes that in odd iterations. After an
odd number of them, one copy brings the carry home.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from serrano_py.core.dtypes import BOOL
from serrano_py.core.sizes import Dim
from serrano_py.plan.steps import Buffer, KernelLaunch, Launch, Predicate, View, Word

if TYPE_CHECKING:
    from serrano_py.compiler.lowering import Lowering

#: The elements of a carry that is too large for the loop's head to copy.
_LARGE_CARRY = 1 << 15


def is_large(size: Dim) -> bool:
    return not isinstance(size, int) or size >= _LARGE_CARRY


class DoubleBuffers:
    """The spare buffers of one loop.

    Its lowered `body` reads the `carried` values, and leaves the next ones in its first `results`.
    The buffer of such a result becomes the spare, if no other result lies in either of the two.
    """

    def __init__(self, body: Lowering, results: Sequence[View], carried: Sequence[View]) -> None:
        #: The spare of each carry that has one, by the carry's own buffer.
        self.spares: dict[Buffer, View] = {}
        #: The copies that bring each carry home after an odd number of iterations.
        self.last_copies: list[KernelLaunch] = []
        made = {buffer for step in body.steps for buffer in step.writes}
        uses = Counter(y.buffer for y in results)
        # Python's launches and a batch's shared ones cannot take a second list of arguments.
        launches = (launch for step in body.steps for launch in step.launches)
        rigid = (x for x in launches if not isinstance(x, KernelLaunch) or x.shared)
        fixed = {buffer for launch in rigid for buffer in launch.buffers}
        for x, y in zip(carried, results, strict=False):
            are_whole = x.fills_buffer and y.fills_buffer and y.buffer in made
            are_free = (uses[x.buffer], uses[y.buffer]) == (0, 1)
            if is_large(x.size) and are_whole and are_free and not fixed & {x.buffer, y.buffer}:
                self._add(body, x, y)

    def _add(self, body: Lowering, carry: View, spare: View) -> None:
        body.copy(spare, carry.laid_out(spare.layout))
        body.close_copies()
        (copy,) = body.steps.pop().launches
        if isinstance(copy, KernelLaunch):
            self.spares[carry.buffer] = spare
            self.last_copies.append(copy)

    def other(self, carry: View) -> View:
        """Where `carry` is after an odd number of iterations."""
        return self.spares.get(carry.buffer, carry)

    def alternate(self, step: Lowering, repeated: Sequence[Launch]) -> View | None:
        """Have the `repeated` launches exchange the buffers. Returns the flag that they go by."""
        if not self.spares:
            return None
        control, is_odd = step.backend.control, step.allocate((), BOOL)
        assert control is not None
        partners = {carry: spare.buffer for carry, spare in self.spares.items()}
        partners |= {spare: carry for carry, spare in partners.items()}

        def exchanged(word: Word) -> Word:
            if isinstance(word, View) and word.buffer in partners:
                return replace(word, buffer=partners[word.buffer])
            return partners.get(word, word) if isinstance(word, Buffer) else word

        for launch in repeated:
            if isinstance(launch, KernelLaunch) and not partners.keys().isdisjoint(launch.buffers):
                control.alternate(launch, is_odd, [*map(exchanged, launch.words)])
        for launch in self.last_copies:
            control.predicate(launch, Predicate(is_odd, True, is_loop_head=False, is_last=False))
        return is_odd
