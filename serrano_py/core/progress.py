"""How the long loops of a load say how far they have come."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import TypeVar

from serrano_py.core.cancellation import check_cancelled

Item = TypeVar("Item")


class Stage(enum.Enum):
    """The fractions of a typical load at which each begins and ends."""

    READING = 0.0, 0.2
    TRACING = 0.2, 0.35
    COMPILING = 0.35, 0.7
    PACKING = 0.7, 1.0


#: The callback for a load's progress. The fraction may fall, if a loop is repeated or nested.
observer: ContextVar[Callable[[float], None] | None] = ContextVar("observer", default=None)


def through(items: Collection[Item], stage: Stage) -> Iterator[Item]:
    """Yield `items`, and before each report progress and check for a cancellation."""
    (start, end), report = stage.value, observer.get()
    for index, item in enumerate(items):
        check_cancelled()
        if report is not None:
            report(start + (end - start) * index / len(items))
        yield item
