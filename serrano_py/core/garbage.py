"""Keeping Python's cycle collector out of the way while a graph is read, traced or planned.

These make hundreds of thousands of objects, most of which live until the work is done and are then
freed by their reference counts. The collector would find no garbage among them. But it would
promote them to its oldest generation, and so be led to traverse the whole heap several times, each
time holding the GIL for a tenth of a second or more, during which no event loop can run.
"""

import contextlib
import gc
from collections.abc import Iterator

from serrano_py.core.host import at_fork

#: The pauses that found the collector on, and so will turn it on again.
_owners: set[object] = set()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """No automatic collection in the block. A collector that the program has turned off stays off.

    Of pauses that overlap, the first decides when they end, so that threads which plan one after
    another cannot keep the collector off between them.
    """
    if not gc.isenabled():
        yield
        return
    owner = object()
    try:
        _owners.add(owner)
        gc.disable()
        yield
    finally:
        gc.enable()
        _owners.discard(owner)


def _resume_in_child() -> None:
    """The thread that would have ended a pause is not in a forked child."""
    if _owners:
        _owners.clear()
        gc.enable()


at_fork(after_in_child=_resume_in_child)
