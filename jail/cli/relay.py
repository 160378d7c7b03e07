"""Joining a command to this process's standard streams and signals.

The command gets only pipes and a terminal of its own. Given the caller's real file, directory,
socket or terminal, it could do more with that descriptor than read or write it.
"""

import contextlib
import fcntl
import os
import select
import signal
import stat
import struct
import termios
import threading
from collections.abc import Callable

from jail.cli.terminal import Terminal, in_foreground
from jail.launcher import wire
from jail.result import Result
from jail.runtime.capture import Capture
from jail.runtime.command import Call, Command
from jail.runtime.exchange import CHUNK, open_pipe
from jail.runtime.session import Session, host_failures, readable

_FORWARDED = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def _write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])


def _unread(fd: int) -> int:
    count: int = struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, b"\0" * 4))[0]
    return count


class _Output(threading.Thread):
    """Copies one stream out. A thread, so that a slow reader holds up no signal or timeout."""

    def __init__(self, source: int, sink: int | None, cap: int | None, streams_all: bool) -> None:
        super().__init__(daemon=True)
        self.source, self._sink, self._streams_all = source, sink, streams_all
        self.capture = Capture(cap)

    def run(self) -> None:
        """Ends when the jail does, for then nothing holds the other end."""
        with contextlib.suppress(OSError):  # A pty ends in EIO. EPIPE is passed on, by closing.
            while chunk := os.read(self.source, CHUNK):
                start = self.capture.add(chunk)
                if self._sink is not None:
                    _write_all(self._sink, chunk if self._streams_all else start)
            if self._sink is not None and not self._streams_all:
                _write_all(self._sink, self.capture.tail)
        os.close(self.source)


class Relay:
    def __init__(self, session: Session, *, capture: bool, capped: bool) -> None:
        self._session, self._capture, self._capped = session, capture, capped or capture
        self._outputs: list[_Output] = []
        self._theirs: list[int] = []
        self._stack = contextlib.ExitStack()
        self.terminal: Terminal | None = None
        self._rewind: Callable[[], None] | None = None

    def run(self, call: Call) -> Result[bytes]:
        with self._stack:
            with host_failures("connect the command's streams"):
                command = self._start(call)
            self._stack.enter_context(command.channel)
            self._forward_signals(command)
            while command.report is None:
                if readable(command.channel.fileno(), command.patience()):
                    command.hear()
            self._session.abort()  # Whatever it left behind may hold our pipes.
            for number in _FORWARDED:
                signal.signal(number, signal.SIG_DFL)
            for output in self._outputs:
                output.join()
            if self._rewind:
                self._rewind()
        captures = [output.capture for output in self._outputs]
        truncated = self._capped and any(capture.truncated for capture in captures)
        out, err = (capture.value() for capture in captures) if self._capture else (b"", b"")
        return command.result(out, err, truncated)

    def _start(self, call: Call) -> Command:
        shown = [] if self._capture else [fd for fd in (1, 2) if os.isatty(fd)]
        if shown:
            self.terminal = self._stack.enter_context(Terminal(self._session, shown[0]))
            self._theirs.append(self.terminal.slave)
            self._add_output(os.dup(self.terminal.master), shown[0])
            kept = {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}
            call = call._replace(env=(*(kept | self._session.plan.env).items(), *call.env))
        stdio = [
            self._stdin(),
            self.terminal.slave if self.terminal and 1 in shown else self._pipe(1),
        ]
        if self.terminal and 2 in shown:
            stdio.append(self.terminal.slave)
        else:  # One pipe for `2>&1`, or the two would arrive out of order.
            merged = not self._capture and os.path.sameopenfile(1, 2)
            stdio.append(stdio[1] if merged else self._pipe(2))
        try:
            given = [fd for fd in stdio if fd is not None]
            command = Command(self._session, call, given, terminal=shown[0] if shown else None)
        finally:
            wire.close_all(self._theirs)
        for output in self._outputs:
            output.start()
        return command

    def _add_output(self, source: int, sink: int) -> None:
        cap = self._session.plan.profile.max_output if self._capped else 1
        self._outputs.append(
            _Output(source, None if self._capture else sink, cap, not self._capped)
        )

    def _pipe(self, sink: int) -> int:
        reader, writer = open_pipe(self._session)
        self._theirs.append(writer)
        self._add_output(reader, sink)
        return writer

    def _stdin(self) -> int | None:
        if self.terminal and self.terminal.interactive:
            self._feed(self.terminal.master, self.terminal.read_keys, close=False)
            return self.terminal.slave
        found = os.fstat(0)
        if stat.S_ISCHR(found.st_mode) and found.st_rdev == os.makedev(1, 3):
            return None
        if (
            os.readlink("/proc/self/fd/0").startswith("pipe:")
            and not self._session.plan.spec.account
        ):
            return 0  # As it is, so that what the command leaves unread stays for the next reader.
        reader, writer = open_pipe(self._session)
        if stat.S_ISREG(found.st_mode):
            self._feed_file(reader, writer)
        else:
            self._theirs.append(reader)
            self._feed(writer, _read_stdin, close=True)
        return reader

    def _feed_file(self, reader: int, writer: int) -> None:
        """Afterwards the file's offset is just past what the command read, as if it had had it."""
        offset, lock, stopped = os.lseek(0, 0, os.SEEK_CUR), threading.Lock(), False

        def pump() -> None:
            nonlocal offset
            os.set_blocking(writer, False)
            with contextlib.suppress(OSError):
                while chunk := os.pread(0, CHUNK, offset):
                    select.select([], [writer], [])
                    with lock, contextlib.suppress(BlockingIOError):
                        if stopped:
                            break
                        offset += os.write(writer, chunk)
            os.close(writer)

        def rewind() -> None:
            nonlocal stopped
            with lock:
                stopped = True
                os.lseek(0, max(0, offset - _unread(reader)), os.SEEK_SET)

        self._rewind = rewind
        threading.Thread(target=pump, daemon=True).start()

    def _feed(self, sink: int, read: Callable[[], bytes], *, close: bool) -> None:
        def pump() -> None:
            with contextlib.suppress(OSError):
                while chunk := read():
                    _write_all(sink, chunk)
            if close:
                os.close(sink)

        threading.Thread(target=pump, daemon=True).start()

    def _forward_signals(self, command: Command) -> None:
        def suspend(*_: object) -> None:
            command.send_signal(signal.SIGSTOP)
            with self.terminal.released() if self.terminal else contextlib.nullcontext():
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTSTP)
                signal.signal(signal.SIGTSTP, suspend)
            command.send_signal(signal.SIGCONT)

        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                signal.signal(number, lambda number, _: command.send_signal(number))
        signal.signal(signal.SIGTSTP, suspend)


def _read_stdin() -> bytes:
    while True:
        if readable(0, None) and in_foreground(0):  # Reading a terminal from behind would stop us.
            with contextlib.suppress(BlockingIOError):
                return os.read(0, CHUNK)
        threading.Event().wait(0.05)
