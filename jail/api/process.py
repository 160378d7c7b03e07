"""A command that runs on while the caller holds its pipes."""

import contextlib
import errno
import io
import os
import signal
import termios
import threading
import weakref
from typing import IO, Any, Self

from jail import interrupts
from jail.client import exchange, observing
from jail.client.driver import drive
from jail.client.link import Link
from jail.errors import host_failures
from jail.protocol.client import NewTerminal, Run
from jail.result import Denial, Result


class _TerminalOutput(io.FileIO):
    """A pty ends in EIO, where a pipe ends in no data."""

    def readinto(self, buffer: Any) -> int | None:
        try:
            return super().readinto(buffer)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return 0

    def readall(self) -> bytes:
        return io.RawIOBase.readall(self)  # By way of `read`.

    def read(self, size: int | None = -1) -> bytes:
        return io.RawIOBase.read(self, -1 if size is None else size) or b""


class Process:
    """Made by `Jail.spawn` or `Jail.attach`.

    As with subprocess.Popen, a pipe that nobody reads blocks the command, unless that is detached.
    """

    stdin: IO[bytes]
    stdout: IO[bytes]
    stderr: IO[bytes]
    result: Result[bytes] | None
    """Set once it has ended and `wait` or `poll` has seen that.

    Its output fields are empty, unless the command is detached.
    """

    def __init__(self, link: Link, run: Run, terminal: bool = False) -> None:
        self._prepare(link)
        with interrupts.deferred(), contextlib.ExitStack() as undo:
            with host_failures("start the command"), contextlib.ExitStack() as theirs:
                stdio = self._open_pipes(undo, theirs)
                if terminal:
                    stdio = self._open_terminal(link, undo, theirs)
                    run = run.replace(terminal=0, terminal_env=(("TERM", "xterm-256color"),))
                run = run.replace(announce=True)
                self._command, self._observation = observing.start(link, run, stdio, undo)
            drive(self._command, until_started=True)
            self.poll()
            undo.pop_all()
            weakref.finalize(self, self._command.channel.close)

    def _prepare(self, link: Link) -> None:
        self._link = link  # A jail without a name ends with the last reference to this.
        self._terminal: IO[bytes] | None = None
        self.result, self._lock, self._waiters = None, threading.RLock(), 0

    def _open_pipes(self, ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> list[int]:
        reader, writer = os.pipe()
        theirs.callback(os.close, reader)
        self.stdin = ours.enter_context(os.fdopen(writer, "wb", buffering=0))
        stdio, outputs = [reader], []
        for _ in ("stdout", "stderr"):
            reader, writer = os.pipe()
            theirs.callback(os.close, writer)
            outputs.append(ours.enter_context(os.fdopen(reader, "rb")))
            stdio.append(writer)
        self.stdout, self.stderr = outputs
        return stdio

    def _open_terminal(
        self, link: Link, ours: contextlib.ExitStack, theirs: contextlib.ExitStack
    ) -> list[int]:
        """All output comes on `stdout`, so `stderr` is a pipe that is closed at its far end."""
        master, slave = link.request(NewTerminal())[1]
        theirs.callback(os.close, slave)
        self._terminal = ours.enter_context(os.fdopen(master, "rb", buffering=0))
        self.stdin.close()
        self.stdout.close()
        self.stdin = ours.enter_context(os.fdopen(os.dup(master), "wb", buffering=0))
        self.stdout = ours.enter_context(io.BufferedReader(_TerminalOutput(os.dup(master))))
        self.resize(24, 80)
        return [slave] * 3

    def resize(self, rows: int, columns: int) -> None:
        """Change the size of its terminal, which sends it SIGWINCH."""
        if self._terminal is None:
            raise ValueError("the command has no terminal: spawn it with terminal=True")
        if not (0 < rows < 65536 and 0 < columns < 65536):
            raise ValueError("rows and columns must be from 1 to 65535")
        termios.tcsetwinsize(self._terminal, (rows, columns))

    @property
    def id(self) -> str:
        """As in the audit log, `Result.id` and `Jail.commands`."""
        return self.result.id if self.result and self.result.id else self._command.id

    @property
    def returncode(self) -> int | None:
        """As `Result.exit_code`, once `wait` or `poll` has seen it end."""
        return self.result.exit_code if self.result else None

    @property
    def refused(self) -> list[Denial]:
        """The system calls that it has been refused so far, each once."""
        self.poll()
        return list(map(Denial._unpacked, self._command.refused))

    def poll(self) -> int | None:
        self._wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        """Return the exit code. After `timeout` seconds raise TimeoutError, leaving it running."""
        self._wait(timeout)
        if self.result is None:
            raise TimeoutError(f"the command is still running after {timeout} s")
        return self.result.exit_code

    def _wait(self, timeout: float | None) -> None:
        if self.result is not None:
            return
        with interrupts.deferred():
            with self._lock:
                self._waiters += 1
            is_over = False
            try:
                if drive(self._command, timeout=timeout):
                    self._finish()
                    is_over = True
            finally:
                with self._lock:
                    self._waiters -= 1
                    # Once no thread polls the channel any more.
                    if (is_over or self.result) and not self._waiters:
                        self._command.close()

    def _finish(self) -> None:
        with self._lock:
            if self.result is None:
                report = self._observation.finish(self._command, b"", b"")
                self.result = exchange.result_of(report, b"", b"")

    def send_signal(self, number: int) -> None:
        """Signal its process group."""
        with interrupts.deferred(), self._lock:
            self._command.send_signal(signal.Signals(number))

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """End it and everything that it started."""
        self.send_signal(signal.SIGKILL)

    def _give_up(self) -> None:
        """After this, `_wait` returns soon."""
        self._observation.is_given_up = True
        self.kill()

    def close(self) -> None:
        """Kill it if it is running, wait for it, and close its pipes.

        One from `Jail.attach` only closes its pipes, and leaves the command running.
        """
        with interrupts.deferred():
            self._give_up()
            self._wait(None)
            for stream in (self.stdin, self.stdout, self.stderr):
                stream.close()
            if self._terminal:
                self._terminal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
