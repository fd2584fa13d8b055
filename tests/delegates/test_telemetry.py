import sys
import time

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import serrano_py as sr
from serrano_py.delegates import OpenTelemetry, Profiler
from tests.scenes import (
    CALLERS,
    FEEDS,
    LOOPS,
    Doing,
    Hold,
    X,
    branching_model,
    call,
    model_doing,
    raising,
    run_on,
)

_CLOCKS_DIFFER_NS = 50_000_000


def tracing(sampler=sampling.DEFAULT_ON):
    exporter, provider = InMemorySpanExporter(), TracerProvider(sampler, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider.get_tracer("test"), exporter.get_finished_spans


@pytest.mark.parametrize("caller", [*CALLERS, "submit"])
def test_a_run_is_a_child_of_the_callers_span(caller):
    tracer, spans = tracing()
    work = [Doing(lambda: time.sleep(0.01), input_tensors=[X])], OpenTelemetry(tracer)
    with tracer.start_as_current_span("request"):
        if caller == "submit":
            sr.default_scheduler().submit(*work).result()
        else:
            call(caller, sr.default_scheduler(), "run", *work)
    run, request = spans()
    assert (run.name, run.parent, run.status.is_unset) == ("serrano.run", request.context, True)
    assert run.attributes["serrano.steps.completed"] == 1
    assert run.start_time <= run.events[0].timestamp <= run.end_time - 10_000_000
    assert request.start_time - _CLOCKS_DIFFER_NS < run.start_time
    assert run.end_time < request.end_time + _CLOCKS_DIFFER_NS


def test_steps_are_children_of_the_run():
    (tracer, spans), profiler = tracing(), Profiler()
    branching_model(optimize=False).run(FEEDS, delegate=[OpenTelemetry(tracer, True), profiler])
    *steps, run = spans()
    assert len(steps) >= 11
    for span, record in zip(steps, profiler.records, strict=True):
        assert (span.name, span.parent) == (record.kind, run.context)
        assert span.attributes["serrano.step.label"] == record.label
        assert span.attributes["serrano.step.batch"] == 1
        assert run.start_time <= span.start_time <= span.end_time <= run.end_time


@pytest.mark.parametrize("loop", LOOPS)
def test_concurrent_runs_keep_their_own_parents(loop):
    tracer, spans = tracing()
    model = model_doing(int, delegate=OpenTelemetry(tracer))

    async def request():
        with tracer.start_as_current_span("request"):
            await model.run_async(FEEDS)

    async def crowd():
        async with anyio.create_task_group() as tasks:
            for _ in range(10):
                tasks.start_soon(request)

    run_on(loop, crowd)
    parents = [span.parent.span_id for span in spans() if span.name == "serrano.run"]
    assert sorted(parents) == sorted(s.context.span_id for s in spans() if s.name == "request")
    assert len(parents) == 10


def test_a_failure_is_an_error():
    tracer, spans = tracing()
    with pytest.raises(OSError, match="disk"):
        model_doing(raising(OSError("disk"))).run(FEEDS, delegate=OpenTelemetry(tracer))
    (run,) = spans()
    assert (run.status.status_code, run.status.description) == (StatusCode.ERROR, "disk")
    assert run.attributes["error.type"] == run.events[-1].attributes["exception.type"] == "OSError"


@pytest.mark.parametrize("loop", LOOPS)
def test_a_cancellation_is_not_an_error(loop):
    tracer, spans = tracing()

    async def give_up():
        with anyio.move_on_after(0.01):
            await model_doing(Hold()).run_async(FEEDS, delegate=OpenTelemetry(tracer))

    run_on(loop, give_up)
    (run,) = spans()
    assert run.status.is_unset and run.attributes["serrano.cancelled"]


def test_nothing_is_exported_without_sampling_or_a_provider():
    tracer, spans = tracing(sampling.ALWAYS_OFF)
    model_doing(int).run(FEEDS, delegate=[OpenTelemetry(tracer, True), OpenTelemetry(steps=True)])
    assert not spans()


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(ImportError, match=r"serrano_py\[otel\]"):
        OpenTelemetry()
