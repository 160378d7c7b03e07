"""One detached command. A thread of the owner's always reads its pipes, so it never blocks."""

import contextlib
import os
import select
import threading
import time

from jail.capture import Capture
from jail.client import pipes
from jail.client.driver import Pump, drive
from jail.errors import SetupError
from jail.features.named.messages import Listed
from jail.features.named.owner.output import Outputs
from jail.linux.descriptors import close_all, poller
from jail.owner.command import OwnedCommand
from jail.protocol.client import Report


def start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        raise SetupError(f"the jail's owner is too busy: {error}") from None


class Detached(Pump):
    """`lock` guards `outputs`, which all commands of the jail share, and every field here."""

    def __init__(
        self, command: OwnedCommand, readers: list[int], outputs: Outputs, lock: threading.RLock
    ) -> None:
        """It takes over `command` and `readers`, the pipes of stdout and stderr, at `begin`."""
        self.id, self._argv, self._started = command.id, command.argv, command.started_at
        self.refused, self._has_executed = command.refused, command.started
        self.lock, self._outputs = lock, outputs
        self.outcome: Report | Exception | None = None
        self.ended_at = 0.0
        self.watchers: set[int] = set()  # An eventfd of each feed.
        self.is_recorded = threading.Event()
        self.thread = threading.Thread(target=self._keep, name="jail-detached", daemon=True)
        self._command: OwnedCommand | None = command
        self._readers, self._audited = readers, [Capture(pipes.AUDITED) for _ in readers]
        self.waiting = dict.fromkeys(readers, select.POLLIN)
        command.on_event = lambda _: self.wake_watchers()

    def begin(self) -> None:
        with self.lock:
            start_thread(self.thread)
            self.output = self._outputs.new()

    @property
    def may_write(self) -> bool:
        return self.outcome is None or bool(self.waiting)

    def listed(self) -> Listed:
        row = Listed(self.id, self._argv, self._started, True, self._has_executed, self.may_write)
        if isinstance(ended := self.outcome, Report):
            row.status, row.exit_code, row.notes = ended.status, ended.exit_code, (*ended.notes,)
        elif ended is not None:  # jail's own failure. Closing the command has killed it.
            row.status, row.exit_code, row.notes = "signaled", 137, (str(ended),)
        return row

    def send_signal(self, number: int) -> None:
        with self.lock:
            if self._command:
                self._command.send_signal(number)

    def wake_watchers(self) -> None:
        with self.lock:
            for watcher in self.watchers:
                os.eventfd_write(watcher, 1)

    def on_ready(self, fd: int) -> None:
        self._take(fd, pipes.read(fd))

    def _take(self, fd: int, chunk: bytes | None) -> None:
        number = self._readers.index(fd)
        with self.lock:
            if chunk:
                self._outputs.add(self.output, number, chunk)
                if self._audited:
                    self._audited[number].add(chunk)
            elif chunk is not None:
                del self.waiting[fd]
                os.close(fd)
            self.wake_watchers()

    def _keep(self) -> None:
        try:
            self._wait_for_end()
            while self.waiting:  # A server that the command left behind must get no SIGPIPE.
                for fd, _ in poller(*self.waiting).poll():
                    self.on_ready(fd)
        finally:
            with self.lock:
                close_all(self.waiting)
                self.waiting.clear()
                self.wake_watchers()

    def _wait_for_end(self) -> None:
        command = self._command
        assert command is not None
        outcome: Report | Exception
        try:
            drive(command, self)
            for fd in list(self.waiting):
                for chunk in pipes.leftovers(fd):
                    self._take(fd, chunk)
            outcome = command.finish(*(capture.value() for capture in self._audited))
        except Exception as error:
            outcome = error.with_traceback(None)
        with self.lock:
            self._command, self._audited = None, []
        with contextlib.suppress(Exception):  # Not under the lock: it may write to the audit log.
            command.close()
        with self.lock:
            self.outcome, self.ended_at = outcome, time.monotonic()
            self.wake_watchers()
        self.is_recorded.set()
