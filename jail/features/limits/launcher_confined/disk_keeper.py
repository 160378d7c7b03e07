"""The supervisor's side of `limits.disk`: it ends the commands that write too much."""

import errno
import os
from collections.abc import Callable, Mapping

from jail.features.limits.launcher_confined.disk import LEAST_PER_FILE, DiskLimit
from jail.features.limits.launcher_confined.sampling import Usage
from jail.launcher.confined import handles, processes
from jail.protocol.channel import reply
from jail.protocol.client import OpenFile
from jail.protocol.launcher import CallFailed


class DiskKeeper:
    def __init__(self, disk: DiskLimit, end: Callable[[int], None]) -> None:
        """`end` begins to kill the processes of a tag. Call `note_killed` when they are gone."""
        self.disk, self._end = disk, end
        self._dying: set[int] = set()
        self._settling = 0  # Measurements pending after a kill.

    def tick(self, usage: Mapping[int, Usage]) -> None:
        activity: dict[int, tuple[int, float]] = {}
        for pid, each in usage.items():
            pids, cpu = activity.get(each.tag, (0, 0.0))
            activity[each.tag] = pids + pid, cpu + each.cpu
        self.disk.tick(activity)

    def take_answer(self, by_the_dead: dict[int, int]) -> None:
        """`by_the_dead` has the bytes written by each command that has exited, by tag."""
        waiting, written = self.disk.take_answer(), dict(by_the_dead)
        # Children first, since a parent that reaps one takes its count over.
        for pid in sorted(processes.pids(), reverse=True):
            # The kernel counts no write to a tmpfs as one to disk.
            if size := processes.bytes_written(pid, only_to_disk=not self.disk.is_on_tmpfs):
                tag = processes.tag(pid) or 0
                written[tag] = written.get(tag, 0) + size
        writers = self.disk.writers(written)
        if self.disk.is_breached and not self._dying and not self._settling:
            self._dying = writers
            for tag in list(writers):
                self._end(tag)
            if not writers:  # Another jail that shares the home wrote it.
                self.disk.accept_excess()
        if waiting:
            waiting()

    def note_killed(self, tag: int) -> None:
        if tag in self._dying:
            self._dying.remove(tag)
            self._settling += 1
            self.disk.look(self._settle)

    def _settle(self) -> None:
        self._settling -= 1
        self.disk.accept_excess()

    def open_file(self, request: OpenFile, fds: list[int]) -> None:
        """The size of what `write_file` will write is known beforehand."""
        disk, size = self.disk, max(request.size, LEAST_PER_FILE)

        def answer() -> None:
            if disk.used + size > disk.limit:
                reply(fds[0], CallFailed(errno.EDQUOT))
            else:
                disk.used += size
                handles.answer(request, fds)

        if request.purpose != "write" or os.path.normpath(request.path) not in disk.counted:
            handles.answer(request, fds)
        elif disk.used + size > disk.limit:
            disk.look(answer)  # Earlier writes may have replaced files, and so be counted twice.
        else:
            answer()
