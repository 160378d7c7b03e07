"""`jail.otel`, with the real SDK's in-memory exporters."""

import asyncio
import dataclasses
import importlib.util
import types

import pytest
from support import need

import jail


@pytest.fixture
def otel():
    need(importlib.util.find_spec("opentelemetry.sdk"), "opentelemetry-sdk")
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from jail.otel import instrument, uninstrument

    exporter, reader, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(exporter))

    def points(name):
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return next(metric for metric in scope.metrics if metric.name == name).data.data_points

    instrument(tracer_provider=tracing, meter_provider=MeterProvider([reader]))
    yield types.SimpleNamespace(
        provider=tracing,
        span=tracing.get_tracer("test").start_as_current_span,
        spans=exporter.get_finished_spans,
        points=points,
    )
    uninstrument()


def test_a_command_is_a_span_under_the_callers(otel):
    with otel.span("task") as parent:
        command = ["/bin/sh", "-c", "echo canary $KEY; exit 3"]
        result = jail.run(command, "dev", env={"KEY": "canary-key"}, task_id="7")
    span, _ = otel.spans()
    assert (span.name, span.kind.name, span.status.status_code.name) == ("sh", "CLIENT", "ERROR")
    assert span.parent.span_id == parent.context.span_id
    expected = {
        "process.executable.name": "sh",
        "process.exit.code": 3,
        "error.type": "nonzero_exit",
        "jail.command.id": result.id,
        "jail.command.cpu.time": result.cpu_time,
        "jail.profile": "dev",
        "jail.task_id": "7",
    }
    assert expected.items() <= dict(span.attributes).items() and "canary" not in span.to_json()
    (duration,) = otel.points("jail.command.duration")
    assert duration.sum == result.duration and "jail.task_id" not in duration.attributes


def test_each_asyncio_task_is_the_parent_of_its_own_commands(otel):
    async def task(j, program):
        with otel.span(f"task {program}"):
            await j.run([program])
            await (await j.spawn([program])).wait()

    async def main():
        async with jail.AsyncJail("dev") as j:
            await asyncio.gather(task(j, "true"), task(j, "false"))

    asyncio.run(main())
    names = {span.context.span_id: span.name for span in otel.spans()}
    pairs = sorted((span.name, names[span.parent.span_id]) for span in otel.spans() if span.parent)
    assert pairs == [("false", "task false")] * 2 + [("true", "task true")] * 2


def test_every_way_to_end_is_counted_once(otel):
    with jail.Jail("dev") as j:
        j.run(["true"])
        j.run(["sleep", "30"], timeout=0.05)
        j.run(["curl -H canary http://example.com/canary"])
        with pytest.raises(jail.ProfileError):
            j.run(["true"], cwd="missing")
        j.spawn(["sleep", "30"], detach=True)
        j.record_cell("canary").end("exited", 1, "canary", "")
        j.spawn(["sleep", "30"])
        assert sum(point.value for point in otel.points("jail.command.active")) == 1
    statuses = ["exited", "timeout", "not_found", "not_started", "detached", "exited", "signaled"]
    assert [span.attributes["jail.command.status"] for span in otel.spans()] == statuses
    assert not any("canary" in span.to_json() for span in otel.spans())
    assert sum(point.value for point in otel.points("jail.command.count")) == len(statuses)
    assert {point.value for point in otel.points("jail.command.active")} == {0}
    (denied,) = otel.points("jail.denial.count")
    assert (denied.attributes["jail.denial.kind"], denied.value) == ("limit", 1)


def test_a_named_jails_client_has_spans(otel):
    j = jail.Jail.start("traced", "dev", agent_id="a", idle=60)
    try:
        j.run(["true"])
    finally:
        j.stop()
    (span,) = otel.spans()
    assert (span.attributes["jail.name"], span.attributes["jail.agent_id"]) == ("traced", "a")


def test_a_lease_has_its_own_labels_and_a_terminal_has_a_span(otel):
    with jail.Pool("dev", size=1, task_id="pool") as pool:
        pool.run(["true"])
        with pool.take(task_id="lease") as j:
            assert j.spawn(["tty"], terminal=True).wait() == 0
    spans = [(span.name, span.attributes["jail.task_id"]) for span in otel.spans()]
    assert spans == [("true", "pool"), ("tty", "lease")]


def test_profile_labels_are_bounded(otel, monkeypatch):
    monkeypatch.setattr("jail.otel._MOST_PROFILES", 1)
    for name in ("a", "b", "c"):
        jail.run(["true"], dataclasses.replace(jail.Profile.load("dev"), name=name))
    counts = {p.attributes["jail.profile"]: p.value for p in otel.points("jail.command.count")}
    assert counts == {"a": 1, "_OTHER": 2}


def test_arguments_are_opt_in_and_it_can_be_turned_off(otel):
    jail.otel.instrument(tracer_provider=otel.provider, command_args=True)
    jail.run(["echo", "a\x1b"], "dev")
    jail.otel.uninstrument()
    jail.run(["true"], "dev")
    (span,) = otel.spans()
    assert span.attributes["process.command_args"] == ("echo", "a\\x1b")


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
def test_a_failing_processor_costs_no_result(otel, caplog, hook):
    from opentelemetry.sdk.trace import SpanProcessor

    otel.provider.add_span_processor(type("Bad", (SpanProcessor,), {hook: lambda *_, **k: 1 / 0})())
    assert jail.run(["echo", "ran"], "dev").stdout == b"ran\n"
    assert "ZeroDivisionError" in caplog.text


def test_closing_a_process_is_no_error_but_its_being_killed_is(otel):
    with jail.Jail("dev") as j:
        j.spawn(["sleep", "30"]).close()
        with j.spawn(["sh", "-c", "kill -9 $$"]) as process:
            process.wait()
    assert [span.attributes.get("error.type") for span in otel.spans()] == [None, "signaled"]
