"""Feeding a command its input and capturing its output, for any event loop."""

import contextlib
import fcntl
import os
import select
import signal
from collections.abc import Iterator
from typing import Any

from jail.client.capture import Capture
from jail.owner.command import Call, Command
from jail.owner.owner import Session, host_failures, readable
from jail.protocol import wire
from jail.result import Result

CHUNK = 1 << 16


def encoded(data: str | bytes | None) -> memoryview | None:
    if data is None:
        return None
    return memoryview(
        data.encode(errors="surrogateescape") if isinstance(data, str) else data
    ).cast("B")


def open_pipe(session: Session) -> tuple[int, int]:
    """Under --user the command must own its pipes, or it could not open /dev/stdout."""
    ends = os.pipe()
    if account := session.plan.spec.account:
        os.fchown(ends[0], *account[:2])
    return ends


def leftovers(fd: int) -> Iterator[bytes]:
    """What a finished command left in a pipe, then b"" if nobody else still writes to it.

    Bounded, as a detached grandchild may hold the pipe and never stop.
    """
    room = fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) + 1
    while room > 0 and readable(fd, 0):
        try:
            chunk = os.read(fd, CHUNK)
        except BlockingIOError:
            return
        yield chunk
        room = room - len(chunk) if chunk else 0


class Exchange:
    """Call `on_ready` for the descriptors in `waiting` until `command.report` is set."""

    def __init__(self, session: Session, call: Call, data: memoryview | None) -> None:
        self._owned: list[int] = []
        theirs: list[int] = []
        try:
            with host_failures("start the command"):
                for writes in (False, False) if data is None else (True, False, False):
                    near, far = open_pipe(session)[:: -1 if writes else 1]
                    theirs.append(far)
                    self._owned.append(near)
                self.command = Command(session, call, theirs)
        except BaseException:
            wire.close_all(self._owned)
            raise
        finally:
            wire.close_all(theirs)
        # The rest is done while the command starts.
        self._input = data or memoryview(b"")
        self._captures = {fd: Capture(session.plan.profile.max_output) for fd in self._owned[-2:]}
        self.waiting = {self.command.channel.fileno(): select.POLLIN}
        for fd in self._owned:
            os.set_blocking(fd, False)  # Even to read: the command could empty its own pipe.
            self.waiting[fd] = select.POLLIN if fd in self._captures else select.POLLOUT

    def on_ready(self, fd: int) -> None:
        """Afterwards `fd` may have left `waiting`. Stop watching it, then call `release`."""
        try:
            if fd in self._captures:
                chunk = os.read(fd, CHUNK)
                self._captures[fd].add(chunk)
                more = bool(chunk)
            elif fd in self._owned:
                self._input = self._input[os.write(fd, self._input[:CHUNK]) :]
                more = bool(self._input)
            else:
                self.command.hear()
                more = self.command.report is None
        except BlockingIOError:
            return
        except BrokenPipeError:
            more = False
        if not more:
            del self.waiting[fd]

    def release(self, fd: int) -> None:
        if fd in self._owned and fd not in self._captures:
            self._owned.remove(fd)
            os.close(fd)

    def result(self, text: bool) -> Result[Any]:
        held = []
        for fd in self._captures.keys() & self.waiting.keys():
            chunks = list(leftovers(fd))
            self._captures[fd].add(b"".join(chunks))
            held += [fd] * (b"" not in chunks)
        if held:
            self.command.session.drain(held)
        out, err = (capture.value() for capture in self._captures.values())
        truncated = any(capture.truncated for capture in self._captures.values())
        if text:
            decoded = (stream.decode(errors="replace") for stream in (out, err))
            return self.command.result(next(decoded), next(decoded), truncated)
        return self.command.result(out, err, truncated)

    def close(self) -> None:
        self.command.channel.close()
        wire.close_all(self._owned)


def run(session: Session, call: Call, data: memoryview | None, text: bool) -> Result[Any]:
    with contextlib.closing(Exchange(session, call, data)) as exchange:
        command, poll = exchange.command, select.poll()
        for fd, events in exchange.waiting.items():
            poll.register(fd, events)
        try:
            while command.report is None:
                patience = command.patience()
                for fd, _ in poll.poll(None if patience is None else patience * 1000):
                    exchange.on_ready(fd)
                    if fd not in exchange.waiting:
                        poll.unregister(fd)
                        exchange.release(fd)
        except KeyboardInterrupt:
            command.send_signal(signal.SIGINT)  # A moment to tidy up, as subprocess.run gives.
            readable(command.channel.fileno(), 0.25)
            raise
        return exchange.result(text)
