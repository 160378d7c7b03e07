"""The confined launcher's event loop: it starts commands, ends them, and reports on them.

Each request brings its own reply socket, the channel. Closing a command's channel kills it.
This loop holds every deadline and limit, so no handler may wait for a jailed process.
"""

import contextlib
import os
import resource
import select
import signal
import socket
import time
from typing import Any

from jail.launcher import handles, processes
from jail.launcher.loop import Loop
from jail.launcher.spawner import Order, Spawned, Spawner
from jail.launcher.watchdog import Breach, Watchdog
from jail.protocol import wire

_MAX_DRAINED = 64
_RETRY_SECONDS = 0.001


class _Command:
    def __init__(self, child: Spawned, tag: int, channel: socket.socket, order: Order) -> None:
        self.pid, self.tag, self.channel = child.pid, tag, channel
        self.pidfd = os.pidfd_open(child.pid)
        self.exec_report = child.exec_report
        self.exec_error: int | None = None
        self.announce = order.announce
        self.deadline = time.monotonic() + order.timeout if order.timeout else None
        self.last = order.last
        self.exited = False
        self.reaped: tuple[int, resource.struct_rusage] | None = None  # With its wait status.
        self.ended_by: str | None = None
        self.refused: dict[str, None] = {}
        self.peak_memory = 0
        self.cpu_time = 0.0


class Supervisor:
    def __init__(
        self,
        control: socket.socket,
        server: socket.socket,
        lifelines: list[int],
        spawner: Spawner,
        watchdog: Watchdog,
    ) -> None:
        self._control, self._server = control, server
        self._spawner, self._watchdog = spawner, watchdog
        self._commands: dict[int, _Command] = {}
        self._killings: dict[int, processes.Killing] = {}  # By tag.
        self._retry_at: float | None = None  # When to go on with killing and reaping.
        self._drained: list[int] = []
        self._own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._null = os.open("/dev/null", os.O_RDONLY)  # The jail's: root could chmod the host's.
        self._started = 0
        self._open = True
        self._refusals_waiting = select.poll()
        self._refusals_waiting.register(server, select.POLLIN)
        self._loop = Loop()
        self._loop.watch(control.fileno(), self._take_request)
        self._loop.watch(server.fileno(), self._take_refusals)
        for pidfd in lifelines:
            self._loop.watch(pidfd, self._stop)

    def serve(self) -> None:
        while self._open:
            deadlines = (command.deadline for command in self._commands.values())
            times = [self._watchdog.due, self._retry_at, *deadlines]
            soonest = min(filter(None, times), default=None)
            self._loop.step(None if soonest is None else soonest - time.monotonic())
            if soonest is not None and soonest <= time.monotonic():
                self._keep_time()

    def _stop(self) -> None:
        self._open = False

    def _keep_time(self) -> None:
        now = time.monotonic()
        if self._retry_at and self._retry_at <= now:
            self._retry()
        for command in self._commands.values():
            if command.deadline and command.deadline <= now:
                self._end(command.tag, "timeout")
        if self._watchdog.due and self._watchdog.due <= now:
            breach = self._watchdog.tick(busy=bool(self._commands))
            for command in self._commands.values():
                own = [usage for usage in self._watchdog.usage.values() if usage.tag == command.tag]
                command.peak_memory = max(command.peak_memory, sum(usage.memory for usage in own))
                command.cpu_time = max(command.cpu_time, sum(usage.cpu for usage in own))
            if breach:
                self._punish(breach)

    def _punish(self, breach: Breach) -> None:
        if breach.tag is None and self._killings:  # The tree that is being killed explains it.
            return
        tag = breach.tag if breach.tag is not None else min(self._commands, default=None)
        if tag is not None:
            self._end(tag, breach.limit)

    def _take_request(self) -> None:
        try:
            message, fds = wire.receive(self._control)
        except OSError:  # Out of descriptors. The caller sees its channel close.
            return
        if message is None:
            self._stop()
        elif message[0] == "drain":
            self._drain(fds)
        elif message[0] == "run":
            self._run(Order(*message[1]), fds[0], fds[1:])
        else:
            with wire.adopt(fds[0]) as channel:
                handles.answer(channel, *message)

    def _run(self, order: Order, reply_to: int, stdio: list[int]) -> None:
        stage = "cwd"
        try:
            os.chdir(order.cwd)
            stage = "exec"
            child = self._spawner.spawn(order, [self._null, *stdio][-3:])
        except OSError as error:
            with wire.adopt(reply_to) as channel:
                wire.offer(channel, ("failed", (stage, error.errno)))
            self._watchdog.met_process_limit(failed=False)  # So that the next is not blamed.
            return
        finally:
            wire.close_all(stdio)
        channel = wire.adopt(reply_to)
        command = _Command(child, self._spawner.tag, channel, order)
        self._commands[command.tag] = command
        self._started += 1
        self._loop.watch(command.pidfd, lambda: self._take_exit(command))
        self._loop.watch(channel.fileno(), lambda: self._take_signal(command))
        self._watchdog.wake()
        if child.exec_report is not None:
            self._loop.watch(child.exec_report, lambda: self._take_exec_report(command))
        elif order.announce:
            wire.offer(channel, ("started", None))

    def _take_exec_report(self, command: _Command) -> None:
        if (fd := command.exec_report) is None:
            return
        code, command.exec_report = os.read(fd, 16), None
        self._loop.forget(fd)
        os.close(fd)
        if code:
            command.exec_error = int(code)
        elif command.announce:
            wire.offer(command.channel, ("started", None))

    def _take_signal(self, command: _Command) -> None:
        number, _ = wire.receive(command.channel)
        if number is None:
            self._loop.forget(command.channel.fileno())
        if number in (None, signal.SIGKILL):
            self._end(command.tag, None)
        else:
            with contextlib.suppress(OSError):
                os.killpg(command.pid, number)

    def _end(self, tag: int, limit: str | None) -> None:
        """Kill a command's whole tree. If that cannot be done, the jail itself goes."""
        if command := self._commands.get(tag):
            command.ended_by, command.deadline = command.ended_by or limit, None
        if command and not command.reaped:  # Until then its pid is certainly its own.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGSTOP)  # Most of it, in one call.
        if tag not in self._killings:
            self._killings[tag] = processes.Killing(
                lambda other: other == tag or other < self._spawner.tag
            )
        self._retry_at = time.monotonic()

    def _retry(self) -> None:
        self._retry_at = None
        for tag, killing in list(self._killings.items()):
            if killing.advance():
                del self._killings[tag]
                command = self._commands.get(tag)
                if command and not command.exited:  # It has changed its tag.
                    with contextlib.suppress(ProcessLookupError):
                        signal.pidfd_send_signal(command.pidfd, signal.SIGKILL)
            elif killing.overdue:
                self._stop()
            else:
                self._retry_at = time.monotonic() + _RETRY_SECONDS
        for command in [command for command in self._commands.values() if command.exited]:
            self._finish(command)

    def _take_refusals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while report := wire.receive(self._server, wire.DONTWAIT)[0]:
                command = self._commands.get(report[0])
                if command and report[1] not in command.refused:
                    command.refused[report[1]] = None
                    wire.offer(command.channel, ("refused", report[1]))
            self._stop()  # The fork server has died, and nobody would clear up after us.

    def _take_exit(self, command: _Command) -> None:
        command.exited = True
        self._loop.forget(command.pidfd)
        self._take_exec_report(command)
        self._finish(command)

    def _reap(self, command: _Command) -> None:
        pid, status, rusage = os.wait4(command.pid, os.WNOHANG)
        if not pid:  # Another command traces it, and has not let go yet.
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return
        command.reaped = status, rusage
        killed = os.waitstatus_to_exitcode(status) in (-signal.SIGKILL, 128 + signal.SIGKILL)
        if (killed or len(self._commands) == 1) and self._blame_for_oom(command, killed):
            self._end(command.tag, "memory")

    def _finish(self, command: _Command) -> None:
        """Report a command that has exited, once any tree that was to be killed with it is gone."""
        if not command.reaped:
            self._reap(command)
        if not command.reaped or command.tag in self._killings:
            return
        if self._refusals_waiting.poll(0):
            self._take_refusals()
        if command.exec_error is None:
            wire.offer(command.channel, ("ended", self._report(command, *command.reaped)))
        else:
            wire.offer(command.channel, ("failed", ("exec", command.exec_error)))
        del self._commands[command.tag]
        self._loop.forget(command.channel.fileno())
        os.close(command.pidfd)
        command.channel.close()

    def _blame_for_oom(self, command: _Command, killed: bool) -> bool:
        """A kill that the watchdog has not met yet is this command's, unless others live here."""
        if command.ended_by:
            self._watchdog.new_oom_kill()
            return False
        alone = all(usage.tag == command.tag for usage in self._watchdog.usage.values())
        return (killed or alone) and self._watchdog.new_oom_kill()

    def _report(self, command: _Command, status: int, rusage: resource.struct_rusage) -> Any:
        cgroup = self._watchdog.cgroup
        # A child starts out with its parent's high-water mark, so only a higher one is its own.
        own_peak = rusage.ru_maxrss > self._own_peak + 4096
        peak = max(command.peak_memory, rusage.ru_maxrss * 1024 * own_peak)
        met = ["processes"] * self._watchdog.met_process_limit(failed=bool(status))
        if status:
            scratch = os.statvfs("/dev/shm")
            met += ["tmp_size"] * (
                bool(scratch.f_blocks) and not (scratch.f_bfree and scratch.f_ffree)
            )
        return {
            "status": status,
            "ended_by": command.ended_by,
            "vacated": command.last and not processes.pids(),
            "limits_met": met,
            "refused": list(command.refused),
            "cpu_time": max(command.cpu_time, rusage.ru_utime + rusage.ru_stime),
            "peak_memory": peak or (cgroup.peak_memory() if self._started == 1 else 0) or None,
        }

    def _drain(self, fds: list[int]) -> None:
        """Discard what a server that outlived its command writes, so it gets no SIGPIPE."""
        for fd in fds:
            self._drained.append(fd)
            self._loop.watch(fd, lambda fd=fd: self._discard(fd))  # type: ignore[misc]
        while len(self._drained) > _MAX_DRAINED:
            self._release(self._drained[0])

    def _discard(self, fd: int) -> None:
        with contextlib.suppress(BlockingIOError):
            if not os.read(fd, 65536):
                self._release(fd)

    def _release(self, fd: int) -> None:
        self._drained.remove(fd)
        self._loop.forget(fd)
        os.close(fd)
