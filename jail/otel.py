"""OpenTelemetry spans and metrics for commands and cells. docs/audit.md lists them."""

import contextlib
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jail
from jail.client import observing
from jail.client.link import Link
from jail.features.audit.storage import alerts
from jail.features.audit.storage.recorder import clipped
from jail.protocol.client import Describe, Description, Report, Run
from jail.text import printable

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ImportError("jail.otel needs OpenTelemetry: pip install 'agent-jail[otel]'") from error

__all__ = ["instrument", "uninstrument"]

_OTHER = "_OTHER"  # The conventions' word for a value that is left out.
_MOST_PROFILES = 32
_MOST_ARGUMENTS = 64
_PROGRAM = re.compile(rb"(?:[\w.+@/-]*/)?([\w.+-]{1,64})")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_BYTES = tuple(1 << power for power in range(22, 36))


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    command_args: bool = False,
) -> None:
    """Trace and measure every command and cell that this process runs from now on.

    The providers default to the global ones. `command_args` puts each command's arguments on its
    span, with any secret that they hold. A second call replaces the first.
    """
    observing.observer = _Instruments(tracer_provider, meter_provider, command_args).begin


def uninstrument() -> None:
    """Stop. Commands that are running still end their spans."""
    observing.observer = None


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    """A span processor that raises must not cost the caller a command's result."""
    try:
        yield
    except Exception as error:
        alerts.to_logger(printable(f"OpenTelemetry failed: {error!r}"))


class _Instruments:
    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
        command_args: bool,
    ) -> None:
        self._command_args = command_args
        self._profiles: set[str] = set()
        self.tracer = trace.get_tracer("jail", jail.__version__, tracer_provider)
        meter = metrics.get_meter("jail", jail.__version__, meter_provider)

        def histogram(name: str, unit: str, about: str, bounds: Any) -> metrics.Histogram:
            return meter.create_histogram(
                name, unit, about, explicit_bucket_boundaries_advisory=bounds
            )

        self.count = meter.create_counter("jail.command.count", "{command}", "Commands, by status.")
        self.active = meter.create_up_down_counter("jail.command.active", "{command}", "Running.")
        self.denials = meter.create_counter("jail.denial.count", "{denial}", "Refusals, by kind.")
        self.duration = histogram("jail.command.duration", "s", "Time from start to end.", _SECONDS)
        self.cpu_time = histogram("jail.command.cpu.time", "s", "CPU time used.", _SECONDS)
        self.peak_memory = histogram("jail.command.memory.peak", "By", "Most memory held.", _BYTES)

    def begin(self, link: Link, run: Run | None) -> observing.Observation:
        described = link.ask(Describe(), Description)
        kind = "command" if run else "cell"
        attributes: dict[str, Any] = {
            "jail.id": described.id,
            "jail.name": described.name,
            "jail.profile": described.profile,
            "jail.agent_id": described.agent_id,
            "jail.task_id": described.task_id,
            "jail.command.kind": kind,
        }
        name = "run_python"
        if run:
            name = attributes["process.executable.name"] = _program(run.argv[0])
            attributes["process.args_count"] = len(run.argv)
            if self._command_args:
                words = (clipped(printable(os.fsdecode(w))) for w in run.argv[:_MOST_ARGUMENTS])
                attributes["process.command_args"] = list(words)
        present = {key: value for key, value in attributes.items() if value is not None}
        labels = {"jail.profile": self._bounded(described.profile), "jail.command.kind": kind}
        with _logging_failure():
            return _Span(self, name, present, labels, is_spawned=bool(run and run.announce))
        return observing.Observation()

    def _bounded(self, profile: str) -> str:
        """A service may make a profile for each task, and each label value is a time series."""
        if len(self._profiles) < _MOST_PROFILES:
            self._profiles.add(profile)
        return profile if profile in self._profiles else _OTHER


def _program(word: bytes) -> str:
    """A model may pass a whole shell line, secrets and all, as the program's name."""
    found = _PROGRAM.fullmatch(word) if len(word) <= 4096 else None
    return found[1].decode() if found else _OTHER


class _Span(observing.Observation):
    def __init__(
        self,
        instruments: _Instruments,
        name: str,
        attributes: dict[str, Any],
        labels: dict[str, str],
        is_spawned: bool,
    ) -> None:
        self._instruments, self._labels, self._is_spawned = instruments, labels, is_spawned
        self._once, self._began = threading.Lock(), time.time_ns()
        self._span = instruments.tracer.start_span(
            name, kind=trace.SpanKind.CLIENT, attributes=attributes, start_time=self._began
        )
        instruments.active.add(1, labels)

    def end(self, report: Report) -> None:
        if not self._once.acquire(blocking=False):
            return
        instruments, span = self._instruments, self._span
        with _logging_failure():
            is_killed = (report.status, report.exit_code) == ("signaled", 128 + signal.SIGKILL)
            is_closed = is_killed and self.is_given_up and not report.aborted
            labels = self._set_status(report.status, failed=report.exit_code != 0 and not is_closed)
            span.set_attribute("process.exit.code", report.exit_code)
            span.set_attribute("jail.command.id", report.id)
            span.set_attribute("jail.command.aborted", report.aborted)
            instruments.duration.record(report.duration, labels)
            if report.cpu_time is not None:
                span.set_attribute("jail.command.cpu.time", report.cpu_time)
                instruments.cpu_time.record(report.cpu_time, labels)
            if report.peak_memory is not None:
                span.set_attribute("jail.command.memory.peak", report.peak_memory)
                instruments.peak_memory.record(report.peak_memory, labels)
            kinds = [denial[0] for denial in report.denials]  # The jail chose their targets.
            if kinds:
                span.set_attribute("jail.denial.kinds", sorted(set(kinds)))
            for kind in kinds:
                instruments.denials.add(1, {**self._labels, "jail.denial.kind": kind})
            # The caller may look at a spawned command long after it has ended.
            span.end(self._began + int(report.duration * 1e9) if self._is_spawned else None)

    def end_unreported(self, outcome: str) -> None:
        if self._once.acquire(blocking=False):
            with _logging_failure():
                self._set_status(outcome, failed=outcome != "detached")
                self._span.end()

    def _set_status(self, status: str, failed: bool) -> dict[str, str]:
        """Returns the labels of its metrics."""
        ending = {"jail.command.status": status}
        if failed:
            ending["error.type"] = "nonzero_exit" if status == "exited" else status
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.set_attributes(ending)
        self._instruments.active.add(-1, self._labels)
        self._instruments.count.add(1, self._labels | ending)
        return self._labels | ending
