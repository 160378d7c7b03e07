"""A command that runs on while the caller holds its pipes."""

import contextlib
import os
import signal
import threading
import time
import weakref
from typing import IO, Self

from jail.client.exchange import open_pipe
from jail.owner.command import Call, Command
from jail.owner.owner import Session, host_failures, readable
from jail.result import Result


class Process:
    """Made by `Jail.spawn`. As with subprocess.Popen, a pipe that nobody reads blocks it."""

    stdin: IO[bytes]
    stdout: IO[bytes]
    stderr: IO[bytes]
    result: Result[bytes] | None
    """Set once it has ended and `wait` or `poll` has seen that. Its output fields are empty."""

    def __init__(self, session: Session, call: Call) -> None:
        self.result, self._lock = None, threading.Lock()
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as theirs:
            with host_failures("start the command"):
                streams, far = [], []
                for mode in ("wb", "rb", "rb"):
                    near, other = open_pipe(session)[:: -1 if mode == "wb" else 1]
                    theirs.callback(os.close, other)
                    far.append(other)
                    streams.append(undo.enter_context(open(near, mode, -(mode == "rb"))))
                self._command = Command(session, call, far, announce=True)
            undo.enter_context(self._command.channel)
            self._command.hear()
            self.poll()
            undo.pop_all()
        self.stdin, self.stdout, self.stderr = streams
        weakref.finalize(self, self._command.channel.close)

    @property
    def returncode(self) -> int | None:
        """As `Result.exit_code`, once `wait` or `poll` has seen it end."""
        return self.result.exit_code if self.result else None

    def poll(self) -> int | None:
        with self._lock:
            command = self._command
            if self.result is None:
                while command.report is None and readable(command.channel.fileno(), 0):
                    command.hear()
                if command.report is not None:
                    self.result = command.result(b"", b"")
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        """Return the exit code. After `timeout` seconds raise TimeoutError, leaving it running."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while (code := self.poll()) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"the command is still running after {timeout} s")
            patience = self._command.patience()
            readable(
                self._command.channel.fileno(), left if patience is None else min(left, patience)
            )
        return code

    def send_signal(self, number: int) -> None:
        """Signal its process group."""
        self._command.send_signal(number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """End it and everything that it started."""
        self.send_signal(signal.SIGKILL)

    def close(self) -> None:
        """Kill it if it is running, wait for it, and close its pipes."""
        self.kill()
        self.wait()
        for stream in (self.stdin, self.stdout, self.stderr):
            stream.close()
        self._command.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
