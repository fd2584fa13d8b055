"""Which random numbers each run of a graph gets.

A random node hashes its stream with the run's draw (`operators/random.py`), so the draw is all the
state there is. A run has three draws. Nodes with a seed of their own read the first, which counts
the runs. The other nodes read the second:

- In a graph with a seed, it is that count too, so that everything repeats.
- In a call that trains, it is the count plus an offset, and a saved model holds both: resumed
  training then draws the masks that unbroken training would have. Each model of a new graph takes a
  new offset, and so does a forked process, or all the workers of a pool would drop the same units.
- In any other call it is new entropy, so no copy of a model repeats another's numbers.

The third is always 0. A loop derives each iteration's draws from those around it, so in a body the
third tells the iteration numbers and nothing else. Nodes whose seed is an input read that one.
"""

from __future__ import annotations

import os
import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from serrano_py.core.dtypes import Array
from serrano_py.operators.random import drawing_in as drawing_in


@dataclass
class Draws:
    """The counter of a graph's random number generator."""

    count: int = 0
    #: None until a model of the graph needs it.
    offset: int | None = None
    #: The process that the offset belongs to.
    process: int = field(default_factory=os.getpid)

    def own_offset(self) -> int:
        """The offset, which is drawn now if there is none yet for this process."""
        if self.offset is None or self.process != os.getpid():
            self.process, self.offset = os.getpid(), secrets.randbits(62)
        return self.offset

    def take(self, *, is_seeded: bool, training: bool, is_used: bool) -> Array:
        """The three draws of a run. The counter advances only if the run will use them."""
        offset = self.own_offset()
        self.count += is_used
        if is_seeded:
            second = self.count
        else:
            second = self.count + offset if training else secrets.randbits(64)
        return np.array([self.count, second, 0], np.uint64)

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the process, so that any process adopts the offset.
        return Draws, (self.count, self.offset)
