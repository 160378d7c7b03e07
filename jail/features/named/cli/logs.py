"""`jail logs`: the output of a named jail's detached commands."""

import contextlib
import os
import shlex
from collections.abc import Sequence

from jail.client import pipes
from jail.errors import NotRunningError
from jail.features.named.client.remote import RemoteLink
from jail.features.named.messages import Attach, ListCommands, Listed, OutputSkipped
from jail.linux.descriptors import close_all, poller, write_all
from jail.protocol.channel import Channel
from jail.protocol.client import Alert, Report, Value
from jail.protocol.message import decode
from jail.terminal import console
from jail.terminal.screen import Screen
from jail.terminal.sequences import Filter


def show(name: str, command_id: str | None, follow: bool) -> None:
    with contextlib.closing(RemoteLink(name, console.say)) as link:
        rows = [row for row in _listed(link) if row.detached and command_id in (None, row.id)]
        if command_id is not None and not rows:
            close_all(link.request(Attach(command_id, follow=False))[1])  # The owner says why not.
        with contextlib.closing(_Display(has_headings=command_id is None)) as display:
            for row in rows:
                if not (follow and row.may_write):
                    _copy([_Log(link, row, display, follow=False)])
            live = [row for row in rows if follow and row.may_write]
            _copy([_Log(link, row, display, follow=True) for row in live])


def _listed(link: RemoteLink) -> list[Listed]:
    rows = map(decode, link.ask(ListCommands(), Value).value)
    return [row for row in rows if isinstance(row, Listed)]


class _Display:
    """Our stdout and stderr. A heading on stderr says whose output follows."""

    def __init__(self, has_headings: bool) -> None:
        self._has_headings = has_headings
        self._current: Listed | None = None
        self._screens: dict[int, Screen] = {}  # Of the terminals whose modes may have changed.
        self._is_mid_line = False  # Where our own messages go.
        self.is_merged = os.path.sameopenfile(1, 2)

    def turn_to(self, row: Listed) -> None:
        if self._has_headings and row is not self._current:
            line = shlex.join(map(os.fsdecode, row.argv))
            self.say(f"{row.id} ({row.status or 'running'}): {line[:200]}")
        self._current = row

    def write(self, fd: int, output: bytes) -> None:
        if os.isatty(fd) and (b"\x1b" in output or b"\x0e" in output):
            self._screens.setdefault(fd, Screen()).follow(output)
        if output and (fd == 2 or self.is_merged):
            self._is_mid_line = not output.endswith(b"\n")
        write_all(fd, output)

    def say(self, message: str) -> None:
        self.close()  # Or the command's modes could hide the message.
        if self._is_mid_line:
            self.write(2, b"\n")
        console.say(message)

    def close(self) -> None:
        while self._screens:
            fd, screen = self._screens.popitem()
            with contextlib.suppress(OSError):
                write_all(fd, screen.back_to_ordinary().encode())


class _Log:
    """One command's output, on its way to the display."""

    def __init__(self, link: RemoteLink, row: Listed, display: _Display, follow: bool) -> None:
        self._row, self._display, self._follow = row, display, follow
        channel, *streams = link.request(Attach(row.id, follow, display.is_merged))[1]
        self._channel, self._sinks = (
            Channel.adopt(channel),
            dict(zip(streams, (1, 2), strict=False)),
        )
        # Nobody reads a terminal's answers here, and old output must not set the clipboard.
        on_terminal = [fd for fd in streams if os.isatty(self._sinks[fd])]
        self._filters = {fd: Filter(lambda *_: False) for fd in on_terminal}
        self._ending: Listed | Report = row
        self._name, self._has_gap = link.name, False
        self.open = {channel, *streams}

    def take(self, fd: int) -> None:
        if fd in self._sinks:
            self._take_output(fd)
        else:
            self._take_message(fd)
        if not self.open:
            self._sum_up()

    def _take_output(self, fd: int) -> None:
        if chunk := pipes.read(fd):
            self._display.turn_to(self._row)
            allowed = self._filters[fd].feed(chunk) if fd in self._filters else chunk
            self._display.write(self._sinks[fd], allowed)
        else:
            self.open.remove(fd)
            os.close(fd)

    def _take_message(self, fd: int) -> None:
        message, _ = self._channel.receive()
        if isinstance(message, Report):
            self._ending = message
        elif isinstance(message, Alert):
            self._display.say(message.text)
        elif isinstance(message, OutputSkipped):
            self._has_gap = True
        elif message is None:
            self.open.remove(fd)
            self._channel.close()

    def _sum_up(self) -> None:
        ending, display = self._ending, self._display
        display.turn_to(self._row)
        if self._has_gap:
            display.say(f"{self._row.id} wrote more than the jail keeps, so some is left out")
        if ending.exit_code:
            for note in ending.notes:
                display.say(note)
            display.say(f"{self._row.id} ended with status {ending.exit_code}")
        elif ending.exit_code is None and self._follow:
            raise NotRunningError(f"the jail {self._name} has ended")


def _copy(logs: Sequence[_Log]) -> None:
    while by_fd := {fd: log for log in logs for fd in log.open}:
        for fd, _ in poller(*by_fd).poll():
            by_fd[fd].take(fd)
