"""The confined launcher's event loop: it starts commands, ends them, and reports on them.

Each request brings its own reply socket, the channel. Closing a command's channel kills it.
This loop holds every deadline and limit, so no handler may wait for a jailed process.
"""

import contextlib
import errno
import os
import resource
import signal
import time
from collections.abc import Callable
from typing import Any

from jail.launcher.confined import handles, processes, root_calls, set_id
from jail.launcher.confined.command import Command, Monitor
from jail.launcher.confined.drain import Drainer
from jail.launcher.confined.job_control import JobControl
from jail.launcher.confined.spawner import Child, Spawner
from jail.linux.calls import pidfd_send_signal
from jail.linux.descriptors import close_all
from jail.linux.loop import Loop
from jail.protocol.channel import Channel
from jail.protocol.client import DiscardOutput, Signal, Started, SyscallRefused
from jail.protocol.launcher import (
    ChangeFile,
    Exited,
    JailEnded,
    Limit,
    NotSpawned,
    SetMode,
    Spawn,
    Suspend,
)
from jail.protocol.message import Message

_SPARE_DESCRIPTORS = 40  # The launcher's own, and room to take a request and to read /proc.
_KILLED = "it was killed from outside, as by `jail kill`"
_RETRY_SECONDS = 0.001
_MOST_NEWS = 512


class Supervisor:
    monitor: Monitor  # A launch step sets it.

    def __init__(
        self, control: Channel, server: Channel, owner_pidfd: int, init_pidfd: int, spawner: Spawner
    ) -> None:
        self._control, self._server, self._spawner = control, server, spawner
        self.loop = Loop()
        self.commands: dict[int, Command] = {}  # By tag, and so are the killings.
        self.killings: dict[int, processes.Killing] = {}
        drainer = Drainer(self.loop)
        self._jobs = JobControl(self.loop, self.commands, lambda c: self.monitor.has_paused(c))
        # For the owner's requests and the fork server's news. Each closes what descriptors come.
        self.handlers: dict[type[Message], Callable[[Any, list[int]], None]] = {
            Spawn: self._spawn,
            DiscardOutput: lambda _, fds: drainer.add(fds),
            SyscallRefused: self._note_refusal,
            Suspend: self._jobs.suspend,
            SetMode: set_id.chmod,
            ChangeFile: root_calls.answer,
            **dict.fromkeys(handles.REQUESTS, handles.answer),
        }
        self._retry_at: float | None = None  # When to go on with killing and reaping.
        self._most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._null = os.open("/dev/null", os.O_RDWR)  # The jail's: root could chmod the host's.
        self._open = True
        self.loop.watch(control.fileno(), self._take_request)
        self.loop.watch(server.fileno(), self._take_news)
        self.loop.watch(owner_pidfd, lambda: self.stop("the process that opened it has ended"))
        self.loop.watch(init_pidfd, lambda: self.stop(_KILLED))

    def serve(self) -> None:
        while self._open:
            deadlines = (command.deadline for command in self.commands.values())
            times = [self.monitor.due, self._retry_at, *deadlines]
            soonest = min(filter(None, times), default=None)
            self.loop.step(None if soonest is None else soonest - time.monotonic())
            if soonest is not None and soonest <= time.monotonic():
                self._keep_time()

    def stop(self, cause: str) -> None:
        """The launcher exits, and the fork server then ends whatever is left of the jail."""
        if self._open:
            self._control.offer(JailEnded(cause))
        self._open = False

    def _keep_time(self) -> None:
        now = time.monotonic()
        if self._retry_at and self._retry_at <= now:
            self._retry()
        for command in self.commands.values():
            if command.deadline and command.deadline <= now:
                self.end(command.tag, "timeout")
        if self.monitor.due and self.monitor.due <= now:
            self.monitor.tick()

    def _take_request(self) -> None:
        try:
            request, fds = self._control.receive()
        except OSError:  # Out of descriptors. The owner sees the request's channel close.
            return
        if request is None:
            self._open = False
        else:
            self.handlers[type(request)](request, fds)

    def _take_news(self) -> None:
        with contextlib.suppress(OSError):  # No more news, or no room for its descriptors.
            for _ in range(_MOST_NEWS):  # Commands can keep it coming, and deadlines are due.
                news, fds = self._server.receive(wait=False)
                if news is None:  # Nobody would answer the filter, or clear up.
                    self.stop("its fork server died")
                    return
                self.handlers[type(news)](news, fds)

    def _spawn(self, spawn: Spawn, fds: list[int]) -> None:
        channel, stdio = Channel.adopt(fds[0]), fds[1:]
        if spawn.job_control:
            self._jobs.begin()
        self._spawner.file_size = self.monitor.file_size()
        child = self._start_child(spawn, [self._null] * (3 - len(stdio)) + stdio)
        close_all(stdio)
        if isinstance(child, NotSpawned):
            if self._open:  # Else the jail's end is the cause, and the owner reports that.
                channel.offer(child)
            channel.close()
            self.monitor.note_started(None)
            return
        command = Command(child, self._spawner.tag, channel, spawn)
        self.commands[command.tag] = command
        self.monitor.note_started(command)
        self.loop.watch(command.pidfd, lambda: self._take_exit(command))
        self.loop.watch(channel.fileno(), lambda: self._take_signal(command))
        if child.exec_report is not None:
            self.loop.watch(child.exec_report, lambda: self._take_exec_report(command))
        elif spawn.announce:
            channel.offer(Started())

    def _start_child(self, spawn: Spawn, stdio: list[int]) -> Child | NotSpawned:
        # The launcher is under the jail's open_files too, and each command holds some of them.
        if len(self.loop) + _SPARE_DESCRIPTORS > self._most_descriptors:
            return NotSpawned("exec", errno.EMFILE)
        try:
            os.chdir(spawn.cwd)
        except OSError as error:
            return NotSpawned("chdir", error.errno or errno.EINVAL)
        try:
            return self._spawner.spawn(spawn, stdio)
        except OSError as error:
            if processes.init_is_exiting():  # Then fork fails with ENOMEM.
                self.stop(_KILLED)
            return NotSpawned("exec", error.errno or errno.EINVAL)

    def _take_exec_report(self, command: Command) -> None:
        if (fd := command.exec_report) is None:
            return
        code, command.exec_report = os.read(fd, 16), None
        self.loop.forget(fd)
        os.close(fd)
        if code:
            command.exec_error = int(code)
        elif command.announce:
            command.channel.offer(Started())
        command.send_signals()

    def _take_signal(self, command: Command) -> None:
        request, _ = command.channel.receive()
        if not isinstance(request, Signal):  # The owner has closed the channel.
            self.loop.forget(command.channel.fileno())
            self.end(command.tag, None)
        elif request.number == signal.SIGKILL:
            self.end(command.tag, None)
        else:
            command.signals.append(request.number)
            if command.exec_report is None:
                command.send_signals()

    def end(self, tag: int, limit: Limit | None) -> None:
        """Kill a command's whole tree. If that cannot be done, the jail itself goes."""
        if command := self.commands.get(tag):
            command.ended_by, command.deadline = command.ended_by or limit, None
            command.is_ending = True
        if command and not command.reaped:  # Until then its pid is certainly its own.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGSTOP)  # Most of it, in one call.
        if tag not in self.killings:
            self.killings[tag] = processes.Killing(
                lambda other: other == tag or other < self._spawner.tag
            )
        self._retry_at = time.monotonic()

    def _retry(self) -> None:
        self._retry_at = None
        for tag, killing in list(self.killings.items()):
            if killing.advance():
                del self.killings[tag]
                self.monitor.note_killed(tag)
                command = self.commands.get(tag)
                if command and not command.exited:  # It has changed its tag.
                    with contextlib.suppress(ProcessLookupError):
                        pidfd_send_signal(command.pidfd, signal.SIGKILL)
            elif killing.overdue:
                self.stop("a command's processes could not be killed one by one")
            else:
                self._retry_at = time.monotonic() + _RETRY_SECONDS
        for command in [command for command in self.commands.values() if command.exited]:
            self.finish(command)

    def _note_refusal(self, refusal: SyscallRefused, _: list[int]) -> None:
        command = self.commands.get(refusal.tag)
        if command and refusal.name not in command.refused:
            command.refused[refusal.name] = None
            command.channel.offer(refusal)

    def _take_exit(self, command: Command) -> None:
        command.exited = True
        self.loop.forget(command.pidfd)
        self._take_exec_report(command)
        self.finish(command)

    def _reap(self, command: Command) -> None:
        pid, status, rusage = os.wait4(command.pid, os.WNOHANG)
        if not pid:  # Another command traces it, and has not let go yet.
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return
        command.reaped = status, rusage
        killed = os.waitstatus_to_exitcode(status) in (-signal.SIGKILL, 128 + signal.SIGKILL)
        if self.monitor.ran_out_of_memory(command, killed):
            self.end(command.tag, "memory")
        elif killed and not command.ended_by and processes.init_is_exiting():
            self.stop(_KILLED)  # The kernel kills every process of a namespace with its init.

    def finish(self, command: Command) -> None:
        """Report a command that has exited, once any tree that was to be killed with it is gone."""
        if not command.reaped:
            self._reap(command)
        if not command.reaped or command.tag in self.killings or not self._open:
            return
        if not self.monitor.is_measured(command):
            return
        self._take_news()  # Its last refused call may be among them.
        report = self._report(command, *command.reaped)
        failed = command.exec_error
        command.channel.offer(report if failed is None else NotSpawned("exec", failed))
        del self.commands[command.tag]
        self.loop.forget(command.channel.fileno())
        os.close(command.pidfd)
        command.channel.close()

    def _report(self, command: Command, status: int, rusage: resource.struct_rusage) -> Exited:
        report = Exited(
            wait_status=status,
            ended_at=time.monotonic(),
            ended_by=command.ended_by,
            limits_met=[],
            refused=list(command.refused),
            cpu_time=rusage.ru_utime + rusage.ru_stime,
            peak_memory=None,
            jail_is_empty=command.last and not processes.pids(),
        )
        self.monitor.complete(command, report)
        return report
