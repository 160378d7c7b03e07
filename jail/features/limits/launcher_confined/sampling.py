"""A look at the jail's processes with psutil, which must never signal from the launcher."""

import os
import resource
import time
from collections.abc import Collection, Container, Iterable, Mapping
from typing import NamedTuple

import psutil

from jail.features.limits.launcher_confined import memory
from jail.features.limits.launcher_confined.memory import Footprint
from jail.launcher.confined import processes

_TIME_TO_EXECUTE = 0.25


class Usage(NamedTuple):
    process: psutil.Process
    living: int  # The id of a thread that has not exited.
    parent: int  # 0 for a command's first process, such as an interactive shell.
    first_seen: float
    tag: int
    memory: Footprint
    cpu: float
    threads: int
    status: str


def sample(pids: Iterable[int], before: Mapping[int, Usage]) -> dict[int, Usage]:
    found = {}
    for pid in sorted(pids):
        try:
            found[pid] = _usage(pid, before.get(pid))
        except (psutil.Error, OSError, ValueError, IndexError):  # It ended meanwhile.
            continue
    return found


def _usage(pid: int, known: Usage | None) -> Usage:
    process = known.process if known else psutil.Process(pid)
    with process.oneshot():
        living = _living_thread(process)
        return Usage(
            process,
            living,
            process.ppid(),
            known.first_seen if known else time.monotonic(),
            known.tag if known else processes.tag(pid) or 0,
            memory.footprint(living),
            sum(process.cpu_times()[:4]),
            process.num_threads(),
            process.status(),
        )


def _living_thread(process: psutil.Process) -> int:
    """A process whose first thread has exited shows no memory under its own pid."""
    if process.status() != psutil.STATUS_ZOMBIE:
        return process.pid
    threads = map(int, os.listdir(f"/proc/{process.pid}/task"))
    return next((tid for tid in threads if tid != process.pid), process.pid)


def tags(usages: Mapping[int, Usage]) -> dict[int, int]:
    return {usage.living: usage.tag for usage in usages.values()}


def cpu_time(usages: Mapping[int, Usage]) -> float:
    reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
    try:
        orphans = sum(psutil.Process(1).cpu_times()[2:4])  # Init reaped those.
    except psutil.NoSuchProcess:  # The jail was killed, which the supervisor is about to hear.
        orphans = 0
    return sum(usage.cpu for usage in usages.values()) + reaped.ru_utime + reaped.ru_stime + orphans


def _shares(usages: Collection[Usage]) -> dict[int, Footprint]:
    """By thread. The child of a vfork shows all of its parent's memory, and so is left out."""
    waiting = {u.process.pid: u.memory for u in usages if u.status == psutil.STATUS_DISK_SLEEP}
    recently = time.monotonic() - _TIME_TO_EXECUTE
    return memory.shares(
        usage.living
        for usage in usages
        if usage.first_seen < recently or waiting.get(usage.parent) != usage.memory
    )


def charges(usages: Collection[Usage], memfds: Container[int]) -> dict[int, int]:
    """By pid, the memory that `SharedMemory.measure` does not count."""
    pids = {usage.living: usage.process.pid for usage in usages}
    return {
        pids[thread]: part.private + memory.nameless_shared(thread, part, memfds)
        for thread, part in _shares(usages).items()
    }


class Peak:
    """The most memory that one command was seen to have."""

    def __init__(self) -> None:
        self.memory = 0
        self.files = 0  # The most that one process had mapped, which ru_maxrss includes.
        self._not_before = 0.0

    def note(self, usages: Collection[Usage], in_memfds: int) -> None:
        parts: Collection[Footprint] = [usage.memory for usage in usages]
        for part in parts:
            self.memory = max(self.memory, _sum([part], in_memfds))
            self.files = max(self.files, part.files)
        if _sum(parts, in_memfds) > self.memory and time.monotonic() >= self._not_before:
            began = time.thread_time()
            self.memory = max(self.memory, _sum(_shares(usages).values(), in_memfds))
            self._not_before = time.monotonic() + (time.thread_time() - began) * 25


def _sum(parts: Collection[Footprint], in_memfds: int) -> int:
    """What is mapped may be those very memfds."""
    return sum(part.private for part in parts) + max(in_memfds, sum(part.shared for part in parts))
