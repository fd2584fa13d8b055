"""Runs as OpenTelemetry spans."""

from __future__ import annotations

import concurrent.futures
import time
from typing import TYPE_CHECKING

from serrano_py.runs.run import Run

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer


class OpenTelemetry:
    """Makes a span for each run, under the caller's current span; with `steps`, one per step too.

    The spans are made when the run ends, from the times that it has stamped, so tracing never
    holds up the work. `tracer` is by default one of the global provider.
    """

    def __init__(self, tracer: Tracer | None = None, steps: bool = False) -> None:
        try:
            from opentelemetry import trace  # noqa: PLC0415
        except ImportError as error:
            raise ImportError("OpenTelemetry needs: pip install 'serrano_py[otel]'") from error
        self._trace, self._steps = trace, steps
        self._tracer = trace.get_tracer("serrano_py") if tracer is None else tracer

    def run_did_end(self, run: Run) -> None:
        offset = time.time_ns() - time.perf_counter_ns()  # spans count from the epoch
        assert run.end is not None
        span = self._tracer.start_span(
            "serrano.run",
            start_time=offset + _nanoseconds(run.submitted),
            attributes={
                "serrano.run.id": run.id,
                "serrano.steps.total": run.total,
                "serrano.steps.completed": run.completed,
            },
        )
        end = offset + _nanoseconds(run.end)
        if span.is_recording():
            if run.start is not None:
                span.add_event("serrano.admitted", timestamp=offset + _nanoseconds(run.start))
            if run.error is not None:
                self._note_error(span, run.error, end)
            if self._steps:
                self._add_steps(span, run, offset)
        span.end(end)

    def _note_error(self, span: Span, error: BaseException, when: int) -> None:
        span.set_attribute("error.type", type(error).__qualname__)
        if isinstance(error, Exception) and not isinstance(
            error, concurrent.futures.CancelledError
        ):
            span.record_exception(error, timestamp=when)
            span.set_status(self._trace.StatusCode.ERROR, str(error))
        else:  # a caller that has lost interest is not a fault
            span.set_attribute("serrano.cancelled", True)

    def _add_steps(self, span: Span, run: Run, offset: int) -> None:
        parent = self._trace.set_span_in_context(span)
        for record in run.records:
            self._tracer.start_span(
                record.kind,  # back ends index spans by name, so names must be few
                parent,
                start_time=offset + _nanoseconds(record.start),
                attributes={
                    "serrano.step.label": record.label,
                    "serrano.step.nodes": record.nodes,
                    "serrano.step.batch": record.batch,
                    "serrano.step.busy": record.busy,
                    "thread.id": record.thread,
                },
            ).end(offset + _nanoseconds(record.end))


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
