"""What is remembered of a step: when it ran, and which threads spent how long in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

#: For a run on a GPU: the `kind` of a copy's record, and the suffix of a step that the CPU ran.
TO_GPU, TO_CPU, ON_CPU = "Copy to GPU", "Copy to CPU", " on CPU"
#: The thread of a step that was awaited, and so held none.
AWAITED = 0


class ThreadPart(NamedTuple):
    """A thread spent `busy` seconds in a step, between `start` and `end`."""

    thread: int
    start: float
    end: float
    busy: float


class _Fields(NamedTuple):
    run_id: int
    label: str
    kind: str
    #: The names of the graph's nodes that the step computed.
    nodes: tuple[str, ...]
    #: The `threading.get_ident()` of the thread that began it. Others may have helped. 0 if it
    #: was awaited.
    thread: int
    start: float
    end: float
    #: How many runs shared the step. Each of them has a record of it.
    batch: int = 1


class StepRecord(_Fields):
    """One finished step, or all the iterations of one in a loop.

    Times are `time.perf_counter` seconds. `busy` is an attribute beside the tuple's eight fields.
    """

    #: The time that threads spent in the step, summed. A loop's leaves out its body's, and runs
    #: that shared the step have equal parts of it.
    busy: float
    _parts: Iterable[ThreadPart]

    def __new__(
        cls,
        run_id: int,
        label: str,
        kind: str,
        nodes: tuple[str, ...],
        thread: int,
        start: float,
        end: float,
        batch: int = 1,
        *,
        busy: float | None = None,
        _parts: Iterable[ThreadPart] = (),
    ) -> Self:
        """Without `busy`, one thread has worked from the start to the end."""
        record = tuple.__new__(cls, (run_id, label, kind, nodes, thread, start, end, batch))
        record.busy, record._parts = (end - start) / batch if busy is None else busy, _parts
        return record

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Self:  # type: ignore[override]
        return cls(*iterable)

    def _replace(self, /, **changes: Any) -> Self:
        return type(self)(**self._asdict() | vars(self) | changes)

    __replace__ = _replace

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, busy={self.busy!r})"


def is_timed_by_thread(record: StepRecord) -> bool:
    return bool(record._parts)


def parts_of(record: StepRecord) -> Iterable[ThreadPart]:
    """A thread may have several: one for each of the step's launches that it worked on."""
    return record._parts or [ThreadPart(record.thread, record.start, record.end, record.busy)]


def one_for_each_thread(parts: Iterable[ThreadPart]) -> list[ThreadPart]:
    found: dict[int, ThreadPart] = {}
    for part in parts:
        thread, start, end, busy = found.get(part.thread) or part._replace(busy=0)
        found[thread] = ThreadPart(
            thread, min(start, part.start), max(end, part.end), busy + part.busy
        )
    return list(found.values())


def including(record: StepRecord, others: Sequence[StepRecord]) -> StepRecord:
    """`record`, with the work of the `others` counted as its own."""
    parts = one_for_each_thread(part for each in (record, *others) for part in parts_of(each))
    return record._replace(busy=record.busy + sum(each.busy for each in others), _parts=parts)


def combined(records: Sequence[StepRecord]) -> StepRecord:
    """One record for several runs of one step."""
    if len(records) == 1:
        return records[0]
    first, *others = sorted(records, key=lambda record: record.start)
    return including(first, others)._replace(end=max(record.end for record in records))
