"""Telling a client on a terminal that its command has stopped, so that it can stop too."""

import contextlib
import os
import signal
from collections.abc import Callable, Mapping

from jail import interrupts
from jail.launcher.confined.command import Command
from jail.linux.descriptors import close_all
from jail.linux.loop import Loop
from jail.protocol.client import Suspended
from jail.protocol.launcher import Suspend


class JobControl:
    def __init__(
        self, loop: Loop, commands: Mapping[int, Command], is_throttled: Callable[[Command], bool]
    ) -> None:
        self._loop, self._commands, self._is_throttled = loop, commands, is_throttled
        self._wakeup: int | None = None

    def begin(self) -> None:
        """Call before such a command starts. A pidfd tells only of an exit, so SIGCHLD must."""
        if self._wakeup is None:
            self._wakeup = wakeup = interrupts.wakeup_descriptor()
            signal.signal(signal.SIGCHLD, lambda *_: None)
            self._loop.watch(wakeup, lambda: self._tell_stops(wakeup))

    def _live(self) -> list[Command]:
        return [each for each in self._commands.values() if each.job_control and not each.exited]

    def _tell_stops(self, wakeup: int) -> None:
        os.read(wakeup, 4096)
        for command in self._live():
            with contextlib.suppress(ChildProcessError):  # It has just exited.
                has_stopped = os.waitid(os.P_PID, command.pid, os.WSTOPPED | os.WNOHANG)
                is_ours = command.is_suspended or command.is_ending or self._is_throttled(command)
                if has_stopped and not is_ours:
                    command.is_suspended = True
                    command.channel.offer(Suspended())

    def suspend(self, request: Suspend, fds: list[int]) -> None:
        """A shell's job has a group of its own, which the kernel stops as usual."""
        if any(command.pid == request.group for command in self._live()):
            os.killpg(request.group, signal.SIGSTOP)
        close_all(fds)
