"""Running a command to its end: feeding it its input and capturing its output."""

import codecs
import contextlib
import os
import select
import signal
from collections.abc import Callable
from typing import Any

from jail import interrupts
from jail.capture import Capture
from jail.client import observing, pipes
from jail.client.driver import Cancellation, Pump, drive
from jail.client.link import Command, Link
from jail.errors import host_failures
from jail.linux.descriptors import close_all
from jail.protocol.client import DiscardOutput, Report, Run
from jail.result import Denial, Hint, Output, Result

_TIME_TO_TIDY_UP = 0.25  # After Ctrl-C, as subprocess.run gives.


def result_of(
    report: Report, stdout: Output, stderr: Output, truncated: bool = False
) -> Result[Output]:
    return Result(
        status=report.status,
        exit_code=report.exit_code,
        stdout=stdout,
        stderr=stderr,
        truncated=truncated,
        duration=report.duration,
        cpu_time=report.cpu_time,
        peak_memory=report.peak_memory,
        denials=list(map(Denial._unpacked, report.denials)),
        warnings=report.warnings,
        enforced=report.enforced,
        id=report.id,
        stage=report.stage,
        aborted=report.aborted,
        hints=[Hint(*packed) for packed in report.hints],
    )


OnOutput = Callable[[Any], object]  # It is given bytes, or str with `text`.


class _Output(Capture):
    """A stream that is captured, and also handed to a callback as it comes."""

    def __init__(self, cap: int | None, callback: OnOutput | None, text: bool) -> None:
        super().__init__(cap)
        self._callback, self._decoder = callback, None
        if callback and text:
            self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, chunk: bytes, *, is_last: bool = False) -> None:
        self.add(chunk)
        if self._callback:
            piece = self._decoder.decode(chunk, is_last) if self._decoder else chunk
            if piece:
                interrupts.allowing(self._callback, piece)


class _Streams(Pump):
    """Our ends of a command's pipes."""

    def __init__(self) -> None:
        super().__init__()
        self.captures: dict[int, _Output] = {}
        self._input = memoryview(b"")

    def open(
        self, data: memoryview | None, outputs: list[_Output], theirs: contextlib.ExitStack
    ) -> list[int]:
        """Returns the command's ends, which `theirs` closes."""
        stdio: list[int] = []
        theirs.callback(close_all, stdio)
        if data is not None:
            reader, writer = os.pipe()
            stdio.append(reader)
            self.waiting[writer], self._input = select.POLLOUT, data
        for output in outputs:
            reader, writer = os.pipe()
            stdio.append(writer)
            self.waiting[reader], self.captures[reader] = select.POLLIN, output
        for fd in self.waiting:
            os.set_blocking(fd, False)
        return stdio

    def on_ready(self, fd: int) -> None:
        if fd not in self.captures:
            self._feed(fd)
        elif chunk := pipes.read(fd):
            self.captures[fd].take(chunk)
        elif chunk is not None:
            self._close(fd)

    def _feed(self, fd: int) -> None:
        try:
            self._input = self._input[os.write(fd, self._input[: pipes.CHUNK]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._input = memoryview(b"")
        if not self._input:
            self._close(fd)

    def _close(self, fd: int) -> None:
        del self.waiting[fd]
        os.close(fd)

    def take_leftovers(self) -> list[int]:
        """Returns the pipes that a descendant still holds."""
        held = []
        for fd in self.captures.keys() & self.waiting.keys():
            chunks = list(pipes.leftovers(fd))
            self.captures[fd].take(b"".join(chunks))
            if b"" not in chunks:
                held.append(fd)
        for output in self.captures.values():
            output.take(b"", is_last=True)
        return held

    def close(self) -> None:
        close_all(self.waiting)


def run(
    link: Link,
    request: Run,
    data: memoryview | None = None,
    text: bool = False,
    cancel: Cancellation | None = None,
    callbacks: tuple[OnOutput | None, OnOutput | None] = (None, None),
) -> Result[Any]:
    outputs = [_Output(link.max_output, callback, text) for callback in callbacks]
    with interrupts.deferred(), contextlib.ExitStack() as ours:
        streams = ours.enter_context(contextlib.closing(_Streams()))
        with host_failures("start the command"), contextlib.ExitStack() as theirs:
            stdio = streams.open(data, outputs, theirs)
            command, observation = observing.start(link, request, stdio, ours)
        _wait(command, streams, cancel)
        if held := streams.take_leftovers():
            link.request(DiscardOutput(), held)
        out, err = (output.value() for output in outputs)
        report = observation.finish(command, pipes.for_audit(out), pipes.for_audit(err))
    truncated = any(output.truncated for output in outputs)
    if text:
        return result_of(
            report, out.decode(errors="replace"), err.decode(errors="replace"), truncated
        )
    return result_of(report, out, err, truncated)


def _wait(command: Command, streams: _Streams, cancel: Cancellation | None) -> None:
    try:
        if not drive(command, streams, cancel=cancel):
            command.send_signal(signal.SIGKILL)
            drive(command, streams)
    except KeyboardInterrupt:
        command.send_signal(signal.SIGINT)
        drive(command, streams, timeout=_TIME_TO_TIDY_UP)
        raise
