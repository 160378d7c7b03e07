"""The confined launcher's event loop: it starts commands, ends them, and reports on them.

Each request brings its own reply socket, the channel. Closing a command's channel kills it.
This loop holds every deadline and limit, so no handler may wait for a jailed process.
"""

import contextlib
import errno
import os
import resource
import select
import signal
import time

from jail.errors import SetupError
from jail.features.limits.launcher_confined.disk import SLACK, DiskLimit
from jail.features.limits.launcher_confined.disk_keeper import DiskKeeper
from jail.features.limits.launcher_confined.sampling import Peak
from jail.features.limits.launcher_confined.watchdog import Breach, Watchdog
from jail.launcher.confined import assisting, handles, processes
from jail.launcher.confined.drain import Drainer
from jail.launcher.confined.spawner import Child, Spawner
from jail.linux.calls import pidfd_open, pidfd_send_signal
from jail.linux.descriptors import close_all
from jail.linux.loop import Loop
from jail.protocol.channel import Channel
from jail.protocol.launcher import (
    CopyUp,
    DiskRefused,
    Drain,
    Exited,
    GateRefused,
    JailEnded,
    JailRan,
    Limit,
    MeasureUsage,
    NotSpawned,
    OomKillsSeen,
    OpenPath,
    Returned,
    SendSignal,
    SetDirectoryMode,
    SetPlainMode,
    Spawn,
    Spawned,
    SyscallRefused,
    WatchingActivity,
)

_SPARE_DESCRIPTORS = 40  # The launcher's own, and room to take a request and to read /proc.
_KILLED = "it was killed from outside, as by `jail kill`"
_RETRY_SECONDS = 0.001
_MOST_NEWS = 512


class _Command:
    def __init__(self, child: Child, tag: int, channel: Channel, spawn: Spawn) -> None:
        self.pid, self.tag, self.channel = child.pid, tag, channel
        self.pidfd = pidfd_open(child.pid)
        self.exec_report = child.exec_report
        self.exec_error: int | None = None
        self.announce = spawn.announce
        self.deadline = time.monotonic() + spawn.timeout if spawn.timeout else None
        self.last = spawn.last
        self.exited = False
        self.reaped: tuple[int, resource.struct_rusage] | None = None  # With its wait status.
        self.ended_by: Limit | None = None
        self.refused: dict[str, None] = {}
        self.met_disk_limit = False
        self.is_measured: bool | None = None  # False while the look at what it wrote is under way.
        self.peak = Peak()
        self.cpu_time = 0.0


class Supervisor:
    def __init__(
        self,
        control: Channel,
        server: Channel,
        owner_pidfd: int,
        init_pidfd: int,
        spawner: Spawner,
        watchdog: Watchdog,
        disk: DiskLimit | None,
    ) -> None:
        self._control, self._server = control, server
        self._spawner, self._watchdog = spawner, watchdog
        self._commands: dict[int, _Command] = {}
        self._killings: dict[int, processes.Killing] = {}  # By tag.
        self._retry_at: float | None = None  # When to go on with killing and reaping.
        self._most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._oom_kills_told = 0
        self._alarm: int | None = None  # Readable if the fork server is late to look at the jail.
        self._own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._null = os.open("/dev/null", os.O_RDWR)  # The jail's: root could chmod the host's.
        self._started = 0
        self._open = True
        self._refusals_waiting = select.poll()
        self._refusals_waiting.register(server, select.POLLIN)
        self._loop = Loop()
        self._drainer = Drainer(self._loop)
        self._keeper = DiskKeeper(disk, lambda tag: self._end(tag, "disk")) if disk else None
        if disk:
            self._loop.watch(disk.meter.fileno(), self._take_disk_usage)
        self._loop.watch(control.fileno(), self._take_request)
        self._loop.watch(server.fileno(), self._take_refusals)
        self._loop.watch(owner_pidfd, lambda: self._stop("the process that opened it has ended"))
        self._loop.watch(init_pidfd, lambda: self._stop(_KILLED))

    def serve(self) -> None:
        while self._open:
            deadlines = (command.deadline for command in self._commands.values())
            times = [self._watchdog.due, self._retry_at, *deadlines]
            soonest = min(filter(None, times), default=None)
            self._loop.step(None if soonest is None else soonest - time.monotonic())
            if soonest is not None and soonest <= time.monotonic():
                self._keep_time()
            if self._watchdog.oom_kills > self._oom_kills_told:
                self._oom_kills_told = self._watchdog.oom_kills
                self._server.offer(OomKillsSeen(self._oom_kills_told))

    def _stop(self, cause: str) -> None:
        """The launcher exits, and the fork server then ends whatever is left of the jail."""
        if self._open:
            self._control.offer(JailEnded(cause))
        self._open = False

    def _keep_time(self) -> None:
        now = time.monotonic()
        if self._retry_at and self._retry_at <= now:
            self._retry()
        for command in self._commands.values():
            if command.deadline and command.deadline <= now:
                self._end(command.tag, "timeout")
        if self._watchdog.due and self._watchdog.due <= now:
            self._sample()

    def _sample(self) -> None:
        breach = self._watchdog.tick()
        for command in self._commands.values():
            own = [usage for usage in self._watchdog.usage.values() if usage.tag == command.tag]
            command.peak.note(own, self._watchdog.shared.held_by(command.tag))
            command.cpu_time = max(command.cpu_time, sum(usage.cpu for usage in own))
        if breach:
            self._end_culprit(breach)
        if self._keeper:
            self._keeper.tick(self._watchdog.usage)
        is_settled = not breach and (self._keeper is None or self._keeper.disk.is_settled)
        self._watchdog.schedule(has_commands=bool(self._commands), may_rest=is_settled)

    def _take_disk_usage(self) -> None:
        assert self._keeper is not None
        dead = {tag: c.reaped[1].ru_oublock * 512 for tag, c in self._commands.items() if c.reaped}
        try:
            self._keeper.take_answer(self._watchdog.usage, dead)
        except SetupError as error:
            self._stop(str(error))
        if self._keeper.disk.is_runaway:
            self._stop("its commands went on writing beyond limits.disk")

    def _is_measured(self, command: _Command) -> bool:
        """Whether the disk limit has seen what a command wrote. If not, it is finished later."""
        if self._keeper is None or command.is_measured is not None:
            return command.is_measured is not False

        def go_on() -> None:
            command.is_measured = True
            self._finish(command)

        command.is_measured = not self._keeper.disk.wants_last_look(command.tag)
        if not command.is_measured:
            self._keeper.disk.look(go_on)
        return command.is_measured

    def _end_culprit(self, breach: Breach) -> None:
        if breach.tag is None and self._killings:  # The tree that is being killed explains it.
            return
        tag = breach.tag if breach.tag is not None else min(self._commands, default=None)
        if tag is not None:
            self._end(tag, breach.limit)

    def _take_request(self) -> None:
        try:
            request, fds = self._control.receive()
        except OSError:  # Out of descriptors. The owner sees the request's channel close.
            return
        if request is None:
            self._open = False
        elif isinstance(request, Drain):
            self._drainer.add(fds)
        elif isinstance(request, Spawn):
            self._spawn(request, Channel.adopt(fds[0]), fds[1:])
            close_all(fds[1:])
        elif self._keeper and isinstance(request, OpenPath) and request.purpose == "write":
            self._keeper.open_to_write(Channel.adopt(fds[0]), request)
        else:
            with Channel.adopt(fds[0]) as channel:
                if isinstance(request, MeasureUsage):
                    channel.offer(Returned(self._watchdog.totals()))
                else:
                    handles.answer(channel, request)

    def _spawn(self, spawn: Spawn, channel: Channel, stdio: list[int]) -> None:
        is_disk_full = self._keeper is not None and self._keeper.disk.is_over
        self._spawner.file_size = SLACK if is_disk_full else None
        child = self._start_child(spawn, [self._null] * (3 - len(stdio)) + stdio)
        if isinstance(child, NotSpawned):
            if self._open:  # Else the jail's end is the cause, and the owner reports that.
                channel.offer(child)
            channel.close()
            self._watchdog.met_process_limit(failed=False)  # So that the next is not blamed.
            return
        command = _Command(child, self._spawner.tag, channel, spawn)
        self._commands[command.tag] = command
        self._started += 1
        command.met_disk_limit = is_disk_full
        self._loop.watch(command.pidfd, lambda: self._take_exit(command))
        self._loop.watch(channel.fileno(), lambda: self._take_signal(command))
        self._watchdog.wake()
        if child.exec_report is not None:
            self._loop.watch(child.exec_report, lambda: self._take_exec_report(command))
        elif spawn.announce:
            channel.offer(Spawned())

    def _start_child(self, spawn: Spawn, stdio: list[int]) -> Child | NotSpawned:
        # The launcher is under the jail's open_files too, and each command holds some of them.
        if len(self._loop) + _SPARE_DESCRIPTORS > self._most_descriptors:
            return NotSpawned("exec", errno.EMFILE)
        try:
            os.chdir(spawn.cwd)
        except OSError as error:
            return NotSpawned("chdir", error.errno or errno.EINVAL)
        try:
            return self._spawner.spawn(spawn, stdio)
        except OSError as error:
            if processes.init_is_exiting():  # Then fork fails with ENOMEM.
                self._stop(_KILLED)
            return NotSpawned("exec", error.errno or errno.EINVAL)

    def _take_exec_report(self, command: _Command) -> None:
        if (fd := command.exec_report) is None:
            return
        code, command.exec_report = os.read(fd, 16), None
        self._loop.forget(fd)
        os.close(fd)
        if code:
            command.exec_error = int(code)
        elif command.announce:
            command.channel.offer(Spawned())

    def _take_signal(self, command: _Command) -> None:
        request, _ = command.channel.receive()
        if not isinstance(request, SendSignal):  # The owner has closed the channel.
            self._loop.forget(command.channel.fileno())
            self._end(command.tag, None)
        elif request.number == signal.SIGKILL:
            self._end(command.tag, None)
        else:
            with contextlib.suppress(OSError):
                os.killpg(command.pid, request.number)

    def _end(self, tag: int, limit: Limit | None) -> None:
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
                if self._keeper:
                    self._keeper.note_killed(tag)
                command = self._commands.get(tag)
                if command and not command.exited:  # It has changed its tag.
                    with contextlib.suppress(ProcessLookupError):
                        pidfd_send_signal(command.pidfd, signal.SIGKILL)
            elif killing.overdue:
                self._stop("a command's processes could not be killed one by one")
            else:
                self._retry_at = time.monotonic() + _RETRY_SECONDS
        for command in [command for command in self._commands.values() if command.exited]:
            self._finish(command)

    def _take_refusals(self) -> None:
        with contextlib.suppress(OSError):  # No more news, or no room for its descriptors.
            for _ in range(_MOST_NEWS):  # Commands can keep it coming, and deadlines are due.
                news, fds = self._server.receive(wait=False)
                if isinstance(news, GateRefused):
                    self._note_refusal(news)
                elif isinstance(news, JailRan):
                    self._watchdog.look_soon()
                elif isinstance(news, WatchingActivity):
                    self._take_watching(news, fds)
                elif isinstance(news, DiskRefused):
                    if command := self._commands.get(news.tag):
                        command.met_disk_limit = True
                elif isinstance(news, SetDirectoryMode | SetPlainMode | CopyUp):
                    assisting.assist(self._loop, news, fds)
                else:  # Nobody would answer the filter, or clear up.
                    self._stop("its fork server died")
                    return

    def _take_watching(self, answer: WatchingActivity, fds: list[int]) -> None:
        if fds and self._alarm is None:
            self._alarm = fds.pop()
            self._loop.watch(self._alarm, self._take_alarm)
        close_all(fds)
        self._watchdog.rest.note_watched(answer)
        self._watchdog.look_soon()

    def _take_alarm(self) -> None:
        assert self._alarm is not None
        self._loop.forget(self._alarm)
        os.close(self._alarm)
        self._alarm = None
        self._watchdog.wake()

    def _note_refusal(self, refusal: GateRefused) -> None:
        command = self._commands.get(refusal.tag)
        if command and refusal.name not in command.refused:
            command.refused[refusal.name] = None
            command.channel.offer(SyscallRefused(refusal.name))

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
        elif killed and not command.ended_by and processes.init_is_exiting():
            self._stop(_KILLED)  # The kernel kills every process of a namespace with its init.

    def _finish(self, command: _Command) -> None:
        """Report a command that has exited, once any tree that was to be killed with it is gone."""
        if not command.reaped:
            self._reap(command)
        if not command.reaped or command.tag in self._killings or not self._open:
            return
        if not self._is_measured(command):
            return
        if self._refusals_waiting.poll(0):
            self._take_refusals()
        if command.exec_error is None:
            command.channel.offer(self._report(command, *command.reaped))
        else:
            command.channel.offer(NotSpawned("exec", command.exec_error))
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

    def _report(self, command: _Command, status: int, rusage: resource.struct_rusage) -> Exited:
        peak = command.peak.memory
        # A child starts out with its parent's high-water mark, so only a higher one is its own.
        if rusage.ru_maxrss > self._own_peak + 4096:
            peak = max(peak, rusage.ru_maxrss * 1024 - command.peak.files)
        if not peak and self._started == 1:
            peak = self._watchdog.cgroup.peak_memory()
        met: list[Limit] = []
        if self._watchdog.met_process_limit(failed=bool(status)):
            met.append("processes")
        if status and command.met_disk_limit:
            met.append("disk")
        if status and _scratch_is_full():
            met.append("tmp_size")
        return Exited(
            wait_status=status,
            ended_by=command.ended_by,
            limits_met=met,
            refused=list(command.refused),
            cpu_time=max(command.cpu_time, rusage.ru_utime + rusage.ru_stime),
            peak_memory=peak or None,
            jail_is_empty=command.last and not processes.pids(),
        )


def _scratch_is_full() -> bool:
    scratch = os.statvfs("/dev/shm")
    return scratch.f_blocks > 0 and (scratch.f_bfree == 0 or scratch.f_ffree == 0)
