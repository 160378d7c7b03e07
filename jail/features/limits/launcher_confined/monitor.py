"""The supervisor's `Monitor`: it puts the watchdog's and the disk meter's findings to commands."""

import os
import resource

from jail.errors import SetupError
from jail.features.limits.launcher_confined.disk import SLACK, DiskLimit
from jail.features.limits.launcher_confined.disk_keeper import DiskKeeper
from jail.features.limits.launcher_confined.sampling import Peak
from jail.features.limits.launcher_confined.watchdog import Breach, Watchdog
from jail.features.limits.messages import DiskRefused, JailRan, OomKillsSeen, WatchingActivity
from jail.launcher.confined.command import Command
from jail.launcher.confined.supervisor import Supervisor
from jail.linux.descriptors import close_all
from jail.protocol.channel import Channel, reply
from jail.protocol.client import GetUsage, OpenFile, Value
from jail.protocol.launcher import Exited


class _Measures:
    def __init__(self, met_disk_limit: bool) -> None:
        self.met_disk_limit, self.peak, self.cpu_time = met_disk_limit, Peak(), 0.0
        self.is_complete: bool | None = None  # False while the disk meter measures what it wrote.


class LimitMonitor:
    def __init__(
        self, supervisor: Supervisor, server: Channel, watchdog: Watchdog, disk: DiskLimit | None
    ) -> None:
        self._supervisor, self._server, self._watchdog = supervisor, server, watchdog
        self._measures: dict[int, _Measures] = {}  # By tag.
        self._started = self._oom_kills_told = 0
        self._alarm: int | None = None  # Readable if the fork server is late to look at the jail.
        self._own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._keeper = DiskKeeper(disk, lambda tag: supervisor.end(tag, "disk")) if disk else None
        supervisor.handlers[GetUsage] = self._tell_usage
        supervisor.handlers[JailRan] = lambda *_: watchdog.look_soon()
        supervisor.handlers[WatchingActivity] = self._take_watching
        if self._keeper:
            supervisor.handlers[DiskRefused] = self._note_disk_refused
            supervisor.handlers[OpenFile] = self._keeper.open_file
            supervisor.loop.watch(self._keeper.disk.meter.fileno(), self._take_disk_usage)

    @property
    def due(self) -> float | None:
        return self._watchdog.due

    def tick(self) -> None:
        commands = self._supervisor.commands
        breach = self._watchdog.tick({tag for tag in commands if commands[tag].is_suspended})
        self._tell_oom_kills()
        for tag, measures in self._measures.items():
            own = [usage for usage in self._watchdog.usage.values() if usage.tag == tag]
            measures.peak.note(own, self._watchdog.shared.held_by(tag))
            measures.cpu_time = max(measures.cpu_time, sum(usage.cpu for usage in own))
        if breach:
            self._end_culprit(breach)
        if self._keeper:
            self._keeper.tick(self._watchdog.usage)
        is_settled = not breach and (self._keeper is None or self._keeper.disk.is_settled)
        unreaped = [each.pid for each in self._supervisor.commands.values() if not each.reaped]
        self._watchdog.schedule(unreaped, has_commands=bool(self._measures), may_rest=is_settled)

    def _end_culprit(self, breach: Breach) -> None:
        if breach.tag is None and self._supervisor.killings:  # A dying tree explains it.
            return
        tag = breach.tag if breach.tag is not None else min(self._measures, default=None)
        if tag is not None:
            self._supervisor.end(tag, breach.limit)

    def _tell_oom_kills(self) -> None:
        if self._watchdog.oom_kills > self._oom_kills_told:
            self._oom_kills_told = self._watchdog.oom_kills
            self._server.offer(OomKillsSeen(self._oom_kills_told))

    def _tell_usage(self, _: GetUsage, fds: list[int]) -> None:
        reply(fds[0], Value(self._watchdog.totals()))

    def _take_watching(self, answer: WatchingActivity, fds: list[int]) -> None:
        if fds and self._alarm is None:
            self._alarm = fds.pop()
            self._supervisor.loop.watch(self._alarm, self._take_alarm)
        close_all(fds)
        self._watchdog.rest.note_watched(answer)
        self._watchdog.look_soon()

    def _take_alarm(self) -> None:
        assert self._alarm is not None
        self._supervisor.loop.forget(self._alarm)
        os.close(self._alarm)
        self._alarm = None
        self._watchdog.wake()

    def _note_disk_refused(self, refusal: DiskRefused, _: list[int]) -> None:
        if measures := self._measures.get(refusal.tag):
            measures.met_disk_limit = True

    def _take_disk_usage(self) -> None:
        assert self._keeper is not None
        commands = self._supervisor.commands
        dead = {tag: c.reaped[1].ru_oublock * 512 for tag, c in commands.items() if c.reaped}
        try:
            self._keeper.take_answer(dead)
        except SetupError as error:
            self._supervisor.stop(str(error))
        if self._keeper.disk.is_runaway:
            self._supervisor.stop("its commands went on writing beyond limits.disk")

    def file_size(self) -> int | None:
        return SLACK if self._keeper and self._keeper.disk.is_over else None

    def note_started(self, command: Command | None) -> None:
        if command is None:
            self._watchdog.met_process_limit(failed=False)  # So that the next is not blamed.
            return
        self._measures[command.tag] = _Measures(met_disk_limit=bool(self.file_size()))
        self._started += 1
        self._watchdog.wake()

    def has_paused(self, command: Command) -> bool:
        return self._watchdog.pause.holds_first_process(command.tag)

    def ran_out_of_memory(self, command: Command, was_killed: bool) -> bool:
        """A kill that the watchdog has not met yet is this command's, unless others live here."""
        if not was_killed and len(self._measures) > 1:
            return False
        alone = all(usage.tag == command.tag for usage in self._watchdog.usage.values())
        is_new = bool(command.ended_by or was_killed or alone) and self._watchdog.new_oom_kill()
        self._tell_oom_kills()
        return is_new and not command.ended_by

    def note_killed(self, tag: int) -> None:
        if self._keeper:
            self._keeper.note_killed(tag)

    def is_measured(self, command: Command) -> bool:
        measures = self._measures[command.tag]
        if self._keeper is None or measures.is_complete is not None:
            return measures.is_complete is not False

        def go_on() -> None:
            measures.is_complete = True
            self._supervisor.finish(command)

        measures.is_complete = not self._keeper.disk.wants_last_look(command.tag)
        if not measures.is_complete:
            self._keeper.disk.look(go_on)
        return measures.is_complete

    def complete(self, command: Command, report: Exited) -> None:
        assert command.reaped is not None
        measures, (status, rusage) = self._measures.pop(command.tag), command.reaped
        peak = measures.peak.memory
        # A child starts out with its parent's high-water mark, so only a higher one is its own.
        if rusage.ru_maxrss > self._own_peak + 4096:
            peak = max(peak, rusage.ru_maxrss * 1024 - measures.peak.files)
        if not peak and self._started == 1:
            peak = self._watchdog.cgroup.peak_memory()
        report.peak_memory, report.cpu_time = peak or None, max(report.cpu_time, measures.cpu_time)
        if self._watchdog.met_process_limit(failed=bool(status)):
            report.limits_met.append("processes")
        if status and measures.met_disk_limit:
            report.limits_met.append("disk")
        if status and _tmp_is_full():
            report.limits_met.append("tmp_size")


def _tmp_is_full() -> bool:
    tmp = os.statvfs("/dev/shm")
    return tmp.f_blocks > 0 and (tmp.f_bfree == 0 or tmp.f_ffree == 0)
