"""Detached commands, and the list of a jail's commands."""

import contextlib
import os
import weakref

from jail import interrupts
from jail.api.process import Process
from jail.client import exchange, observing
from jail.client.link import Link
from jail.errors import ProfileError, host_failures
from jail.features.audit.storage import alerts
from jail.features.named.client.attached import AttachedCommand
from jail.features.named.messages import Attach, Detach, Leave, ListCommands, Listed
from jail.protocol.client import Run, Value
from jail.protocol.message import decode, encode
from jail.result import CommandInfo


def start(link: Link, keeper: Link, run: Run) -> Process:
    observation = observing.begin(link, run)
    try:
        listed = keeper.ask(Detach(encode(run)), Listed)
    except BaseException:
        observation.end_unreported("not_started")
        raise
    observation.end_unreported("detached")  # This process may never learn how it ends.
    process = DetachedProcess(keeper, listed.id, is_ours=True)
    if listed.status:
        process.wait()
    return process


def commands(keeper: Link) -> list[CommandInfo]:
    rows = map(decode, keeper.ask(ListCommands(), Value).value)
    return [_info(row) for row in rows if isinstance(row, Listed)]


def _info(row: Listed) -> CommandInfo:
    command = list(map(os.fsdecode, row.argv))
    return CommandInfo(row.id, command, row.started, row.detached, row.status, row.exit_code)


class DetachedProcess(Process):
    """It reads a copy of the output that the owner keeps, so the command never waits for it."""

    _command: AttachedCommand

    def __init__(self, keeper: Link, command_id: str, *, is_ours: bool) -> None:
        if not isinstance(command_id, str):
            raise ProfileError(f"{command_id!r:.100} is not a command's id")
        self._prepare(keeper)
        self._is_ours, self._has_left = is_ours, False
        with interrupts.deferred(), contextlib.ExitStack() as undo:
            channel, *outputs = keeper.request(Attach(command_id))[1]
            self._command = undo.enter_context(
                AttachedCommand(command_id, channel, alerts.to_logger)
            )
            self.stdout, self.stderr = (undo.enter_context(open(fd, "rb")) for fd in outputs)
            with host_failures("attach to the command"):
                reader, writer = os.pipe()
            os.close(reader)  # The command's stdin is /dev/null.
            self.stdin = os.fdopen(writer, "wb", buffering=0)
            undo.pop_all()
            weakref.finalize(self, self._command.channel.close)

    def _finish(self) -> None:
        with self._lock:
            if self.result is None and not self._has_left:
                report, kept = self._command.finish(b"", b""), self._command.kept
                self.result = exchange.result_of(report, kept.stdout, kept.stderr, kept.truncated)

    def wait(self, timeout: float | None = None) -> int:
        try:
            return super().wait(timeout)
        except TimeoutError:
            if self._has_left:
                raise ValueError("the Process is closed; attach to the command again") from None
            raise

    def _give_up(self) -> None:
        if self._is_ours:
            self.kill()
            return
        with interrupts.deferred(), self._lock:
            self._has_left = True
            self._command.channel.offer(Leave())
