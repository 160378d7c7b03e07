"""Memory that need not be mapped to be held: scratch files, memfds and System V objects."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import psutil

from jail.linux import inotify
from jail.linux.calls import memfd_create
from jail.linux.descriptors import closing

_NOTICEABLE = 1 << 20
_LONGEST_BETWEEN_SEARCHES = 1.0
_MESSAGE_HEADER, _SEMAPHORE = 64, 64  # What the kernel allocates for each.


class Memfd(NamedTuple):
    size: int
    tag: int  # Of the command that last held it.
    watch: int | None


class SharedMemory:
    """Make one before the launcher is confined."""

    def __init__(self) -> None:
        self.memfds: dict[int, Memfd] = {}  # By inode.
        self._system_v = 0
        self._on_host = 0
        self._searched_at = 0.0
        self._inotify: int | None = None
        with closing(memfd_create("device")) as own:
            self._device = os.fstat(own).st_dev

    def measure(self, tags: Mapping[int, int], *, afresh: bool = False) -> int:
        """All of it, in bytes. `tags` has the tag of each process."""
        # Searching every descriptor is slow, and the host's total tells when it is worth it.
        on_host, now = psutil.virtual_memory().shared, time.monotonic()
        is_stale = now > self._searched_at + _LONGEST_BETWEEN_SEARCHES
        if afresh or is_stale or abs(on_host - self._on_host) > _NOTICEABLE:
            self._on_host, self._searched_at = on_host, now
            self._system_v = sum(_column_sums("shm", b"rss", b"swap"))
            self._find_memfds(tags)
        memfds = sum(memfd.size for memfd in self.memfds.values())
        return _scratch_bytes() + memfds + self._system_v + _queue_and_semaphore_bytes()

    def held_by(self, tag: int) -> int:
        return sum(memfd.size for memfd in self.memfds.values() if memfd.tag == tag)

    def _find_memfds(self, tags: Mapping[int, int]) -> None:
        """One that goes out of sight, as into a socket, counts until the kernel has freed it."""
        found = {inode: memfd for inode, memfd in self.memfds.items() if memfd.watch is not None}
        for pid, tag in tags.items():
            for link in _memfd_links(pid):
                with contextlib.suppress(OSError):  # It was closed meanwhile.
                    status = os.stat(link)
                    if status.st_dev == self._device:
                        known = found.get(status.st_ino)
                        watch = known.watch if known else self._watch(link, status)
                        found[status.st_ino] = Memfd(status.st_blocks * 512, tag, watch)
        freed = set[int | None]()
        while self._inotify is not None and (events := inotify.read(self._inotify)):
            freed.update(event.watch for event in events)
            if any(event.mask & inotify.Q_OVERFLOW for event in events):  # Any may have gone.
                freed.update(memfd.watch for memfd in found.values())
        self.memfds = {inode: memfd for inode, memfd in found.items() if memfd.watch not in freed}

    def _watch(self, link: str, status: os.stat_result) -> int | None:
        """None if the user has no watch left, or the descriptor is now another file's."""
        try:
            if self._inotify is None:
                self._inotify = inotify.init()
            watch = inotify.add_watch(self._inotify, link, inotify.DELETE_SELF)
            return watch if os.path.samestat(status, os.stat(link)) else None
        except OSError:
            return None


def _memfd_links(pid: int) -> Iterator[str]:
    try:
        numbers = os.listdir(f"/proc/{pid}/fd")
    except OSError:  # It has ended, or has made itself non-dumpable.
        return
    for number in numbers:
        link = f"/proc/{pid}/fd/{number}"
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("/memfd:"):  # A stat of just any file could hang.
                yield link


def _scratch_bytes() -> int:
    scratch = os.statvfs("/dev/shm")
    return (scratch.f_blocks - scratch.f_bfree) * scratch.f_frsize


def _column_sums(table: str, *columns: bytes) -> list[int]:
    """Of the objects in the reader's IPC namespace, which is the jail's."""
    try:
        with open(f"/proc/sysvipc/{table}", "rb", buffering=0) as file:
            names, *rows = map(bytes.split, file.readall().splitlines())
    except FileNotFoundError:  # A kernel without System V IPC.
        return [0] * len(columns)
    return [sum(int(row[index]) for row in rows) for index in map(names.index, columns)]


def _queue_and_semaphore_bytes() -> int:
    text, messages = _column_sums("msg", b"cbytes", b"qnum")
    (semaphores,) = _column_sums("sem", b"nsems")
    return text + messages * _MESSAGE_HEADER + semaphores * _SEMAPHORE
