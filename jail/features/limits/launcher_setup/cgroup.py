"""Making a jail's cgroup, and joining it."""

import contextlib
import errno
import os
from typing import NamedTuple

from jail.features.limits.launcher_confined.counters import Counters
from jail.linux.descriptors import closing

CONTROLLERS = {"memory": "memory", "cpus": "cpu", "processes": "pids"}
_PERIOD = 100_000


class Place(NamedTuple):
    """A directory in which this user may make cgroups."""

    version: int
    directory: str

    def child(self, launcher: int) -> str:
        """A pid means something only in its namespace, and containers can share a cgroup."""
        return f"{self.directory}/jail-{os.stat('/proc/self/ns/pid').st_ino}-{launcher}"


def _write(directory: str, name: str, value: object) -> None:
    with closing(os.open(f"{directory}/{name}", os.O_WRONLY)) as fd:
        os.write(fd, str(value).encode())


class Cgroup:
    def __init__(self) -> None:
        self.counters = Counters()
        self._join_files: dict[str, int] = {}

    def add(self, limit: str, value: float, version: int, directory: str) -> None:
        if directory not in self._join_files:
            with contextlib.suppress(FileExistsError):  # Left by a killed launcher with our pid.
                os.mkdir(directory)
            # Moving one thread, by writing 0 to `tasks`, spares v1 a machine-wide lock.
            join_file = "cgroup.procs" if version == 2 else "tasks"
            self._join_files[directory] = os.open(f"{directory}/{join_file}", os.O_WRONLY)
        if limit == "memory":
            self._limit_memory(int(value), version, directory)
        elif limit == "cpus":
            _limit_cpu(int(value * _PERIOD), version, directory)
        else:
            _write(directory, "pids.max", value + 1)  # One is the launcher.
            self.counters.open("refused_forks", f"{directory}/pids.events")
        self.counters.mechanisms[limit] = f"cgroup{version}"

    def _limit_memory(self, size: int, version: int, directory: str) -> None:
        if version == 2:
            _write(directory, "memory.max", size)
            swap, events, peak = ("memory.swap.max", 0), "events", "peak"
        else:
            _write(directory, "memory.limit_in_bytes", size)
            _write(directory, "memory.swappiness", 0)
            swap, events = ("memory.memsw.limit_in_bytes", size), "oom_control"
            peak = "max_usage_in_bytes"
        self.counters.open("oom_kills", f"{directory}/memory.{events}")
        with contextlib.suppress(FileNotFoundError):  # A kernel without swap accounting.
            _write(directory, *swap)
        with contextlib.suppress(FileNotFoundError):  # Before Linux 5.19.
            self.counters.open("peak", f"{directory}/memory.{peak}")

    def join(self) -> None:
        for fd in self._join_files.values():
            os.write(fd, b"0")
            os.close(fd)


def _limit_cpu(quota: int, version: int, directory: str) -> None:
    if version == 2:
        _write(directory, "cpu.max", f"{quota} {_PERIOD}")
        return
    try:
        _write(directory, "cpu.cfs_quota_us", quota)
    except OSError as error:
        if error.errno != errno.EINVAL:  # v1's way to say that a parent's quota is tighter still.
            raise
