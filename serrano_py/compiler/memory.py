"""Ordering the steps, and sharing one arena among buffers that are never alive together."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from serrano_py.core import sizes
from serrano_py.core.dtypes import CACHE_LINE
from serrano_py.core.sizes import Dim
from serrano_py.plan.steps import Buffer, Home, Step

# A step takes over memory from steps that it follows anyway, so that sharing costs no
# concurrency. Steps this far back are waited for instead: they are all but sure to have ended,
# unless they are behind something that is awaited.
_WINDOW = 48
_CANDIDATES = 24


@dataclass(eq=False)
class _Slot:
    """A stretch of the arena that buffers take turns in."""

    example: int = 0
    tenants: list[Buffer] = field(default_factory=list)
    users: Sequence[int] = ()

    @property
    def nbytes(self) -> Dim:
        distinct = list(dict.fromkeys(buffer.nbytes for buffer in self.tenants))
        return distinct[0] if len(distinct) == 1 else sizes.apply(max, *distinct, nonnegative=True)


def arrange(steps: Sequence[Step], example: Callable[[Dim], int]) -> Dim:
    """Set each step's predecessors and each buffer's offset. Returns the size of the arena."""
    users: dict[Buffer, list[int]] = defaultdict(list)
    writers = {buffer: index for index, step in enumerate(steps) for buffer in step.writes}
    for index, step in enumerate(steps):
        for buffer in step.overwrites:
            step.after.update(users.pop(buffer, ()))
            writers[buffer] = index
        for buffer in step.buffers.union(step.writes, step.overwrites):
            users[buffer].append(index)
            if writers.get(buffer, index) != index:
                step.after.add(writers[buffer])

    slots: list[_Slot] = []
    free: dict[_Slot, None] = {}
    vacated: dict[int, list[_Slot]] = defaultdict(list)
    ancestry: list[int] = []  # for each step, bit d says that it follows the step d before it
    awaited: list[int] = []  # for each step, a bit for each awaited step that it is or follows
    bits = (1 << number for number in itertools.count())
    for index, step in enumerate(steps):
        ancestry.append(_ancestry(index, step, ancestry))
        follows = functools.reduce(operator.or_, map(awaited.__getitem__, step.after), 0)
        awaited.append(follows | next(bits) if step.awaits else follows)

        def has_ended(user: int, index: int = index, follows: int = follows) -> bool:
            if index - user < _WINDOW:
                return bool(ancestry[index] >> (index - user) & 1)
            return not awaited[user] & ~follows

        for buffer in step.writes:
            if buffer.home is not Home.ARENA:
                continue
            need = example(buffer.nbytes)
            slot = _best_fit(free, buffer, need, has_ended)
            if slot is None:
                slots.append(slot := _Slot())
            free.pop(slot, None)
            step.after.update(user for user in slot.users if index - user >= _WINDOW)
            slot.example, slot.users = max(slot.example, need), users[buffer]
            slot.tenants.append(buffer)
            vacated[users[buffer][-1]].append(slot)
        free |= dict.fromkeys(vacated.pop(index, ()))

    end: Dim = 0
    for slot in slots:
        for buffer in slot.tenants:
            buffer.offset = end
        end = end + sizes.round_up(slot.nbytes, CACHE_LINE)
    return end


def _ancestry(index: int, step: Step, ancestry: list[int]) -> int:
    bits = 0
    for before in step.after:
        if index - before < _WINDOW:
            bits |= (ancestry[before] | 1) << (index - before)
    return bits & ((1 << _WINDOW) - 1)


def _best_fit(
    free: dict[_Slot, None], buffer: Buffer, need: int, has_ended: Callable[[int], bool]
) -> _Slot | None:
    newest, oldest = (itertools.islice(end, _CANDIDATES) for end in (reversed(free), free))
    usable = [
        slot
        for slot in (*newest, *oldest)
        if slot.example <= 8 * need + CACHE_LINE and all(map(has_ended, slot.users))
    ]

    def misfit(slot: _Slot) -> tuple[bool, bool, int]:
        return (
            slot.tenants[-1].nbytes != buffer.nbytes,
            slot.example < need,
            abs(slot.example - need),
        )

    return min(usable, key=misfit, default=None)
