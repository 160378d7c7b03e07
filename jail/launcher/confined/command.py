"""A command as the supervisor keeps it, and the point at which limits join the supervisor."""

import contextlib
import os
import resource
import signal
import time
from typing import Protocol

from jail.launcher.confined.spawner import Child
from jail.linux.calls import pidfd_open
from jail.protocol.channel import Channel
from jail.protocol.launcher import Exited, Limit, Spawn


class Command:
    def __init__(self, child: Child, tag: int, channel: Channel, spawn: Spawn) -> None:
        self.pid, self.tag, self.channel = child.pid, tag, channel
        self.pidfd = pidfd_open(child.pid)
        self.exec_report = child.exec_report
        self.exec_error: int | None = None
        self.announce, self.last = spawn.announce, spawn.last
        self.deadline = time.monotonic() + spawn.timeout if spawn.timeout else None
        self.job_control = spawn.job_control
        self.is_suspended = False  # By its client, or as far as that has been told.
        self.signals: list[int] = []  # Kept until it has executed, and so has a process group.
        self.is_ending = self.exited = False
        self.reaped: tuple[int, resource.struct_rusage] | None = None  # With its wait status.
        self.ended_by: Limit | None = None
        self.refused: dict[str, None] = {}

    def send_signals(self) -> None:
        while self.signals and not self.reaped:  # Until then its pid is certainly its own.
            number = self.signals.pop(0)
            if number in (signal.SIGSTOP, signal.SIGCONT):
                self.is_suspended = number == signal.SIGSTOP
            with contextlib.suppress(OSError):
                os.killpg(self.pid, number)


class Monitor(Protocol):
    """Measures the commands, and ends those that pass a limit. It must never wait for one."""

    @property
    def due(self) -> float | None:
        """When to call `tick`."""

    def tick(self) -> None: ...

    def file_size(self) -> int | None:
        """A lower limit, for a command that starts now."""

    def note_started(self, command: Command | None) -> None:
        """None if it could not be started."""

    def has_paused(self, command: Command) -> bool:
        """Whether its first process is stopped only to hold it to its share of the CPUs."""

    def ran_out_of_memory(self, command: Command, was_killed: bool) -> bool: ...

    def note_killed(self, tag: int) -> None:
        """Every process of this tag is gone."""

    def is_measured(self, command: Command) -> bool:
        """If not, the monitor calls the supervisor's `finish` once it is."""

    def complete(self, command: Command, report: Exited) -> None:
        """Add the measurements, and the limits that it met."""
