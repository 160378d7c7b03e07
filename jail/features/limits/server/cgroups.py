"""One cgroup a jail, in the caller's own cgroup or unit, or in a scope that systemd made."""

import contextlib
import errno
import os
import re
import time
from typing import NamedTuple

from jail.features.limits.server import delegation
from jail.protocol.spec import Limits

_CONTROLLERS = {"memory": "memory", "cpus": "cpu", "processes": "pids"}
_PERIOD = 100_000
_NAME = re.compile(r"jail-(\d+)-(\d+)")


def _write(directory: str, name: str, value: object) -> None:
    fd = os.open(f"{directory}/{name}", os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


class Place(NamedTuple):
    version: int
    directory: str


class Cgroup:
    """A jail's cgroup, through descriptors that keep working once the launcher is confined."""

    def __init__(self) -> None:
        self.mechanisms: dict[str, str] = {}
        self._join_files: dict[str, int] = {}
        self._counters: dict[str, int] = {}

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
            self._count("refused_forks", f"{directory}/pids.events")
        self.mechanisms[limit] = f"cgroup{version}"

    def _limit_memory(self, size: int, version: int, directory: str) -> None:
        if version == 2:
            _write(directory, "memory.max", size)
            swap, events, peak = ("memory.swap.max", 0), "events", "peak"
        else:
            _write(directory, "memory.limit_in_bytes", size)
            _write(directory, "memory.swappiness", 0)
            swap, events = ("memory.memsw.limit_in_bytes", size), "oom_control"
            peak = "max_usage_in_bytes"
        self._count("oom_kills", f"{directory}/memory.{events}")
        with contextlib.suppress(FileNotFoundError):  # A kernel without swap accounting.
            _write(directory, *swap)
        with contextlib.suppress(FileNotFoundError):  # Before Linux 5.19.
            self._count("peak", f"{directory}/memory.{peak}")

    def _count(self, name: str, path: str) -> None:
        self._counters[name] = os.open(path, os.O_RDONLY)

    def join(self) -> None:
        for fd in self._join_files.values():
            os.write(fd, b"0")
            os.close(fd)

    def _read(self, name: str, label: bytes) -> int:
        if name not in self._counters:
            return 0
        text = os.pread(self._counters[name], 512, 0)
        return int(text[text.index(label) + len(label) :].split(None, 1)[0])

    def oom_kills(self) -> int:
        return self._read("oom_kills", b"oom_kill ")

    def refused_forks(self) -> int:
        return self._read("refused_forks", b"max ")

    def peak_memory(self) -> int:
        return self._read("peak", b"")


def _limit_cpu(quota: int, version: int, directory: str) -> None:
    if version == 2:
        _write(directory, "cpu.max", f"{quota} {_PERIOD}")
        return
    try:
        _write(directory, "cpu.cfs_quota_us", quota)
    except OSError as error:
        if error.errno != errno.EINVAL:  # v1's way to say that a parent's quota is tighter still.
            raise


class Parents:
    """Where this user may make cgroups, for each limit."""

    def __init__(self, places: dict[str, Place], claim: delegation.Claim | None = None) -> None:
        self.places, self._claim, self._swept_at = places, claim, 0.0
        # A pid means something only in its namespace, and containers can share a cgroup.
        self._namespace = os.stat("/proc/self/ns/pid").st_ino

    @classmethod
    def find(cls) -> "Parents":
        own, places = delegation.own_cgroups(), {}
        for limit, controller in _CONTROLLERS.items():
            directory = own.get(controller)
            has_quota = controller != "cpu" or os.path.exists(f"{directory}/cpu.cfs_quota_us")
            if directory and has_quota and os.access(directory, os.W_OK):
                places[limit] = Place(1, directory)
        if places or "" not in own or not (claim := delegation.claim(own[""])):
            return cls(places)
        place, enabled = Place(2, claim.directory), claim.enabled()
        return cls({k: place for k, name in _CONTROLLERS.items() if name in enabled}, claim)

    def leave(self) -> None:
        """Call once every jail has ended."""
        self.sweep()
        if self._claim:
            self._claim.release()

    def covers(self, limits: Limits) -> bool:
        wanted = [limit for limit in _CONTROLLERS if getattr(limits, limit)]
        return bool(self.places) and all(limit in self.places for limit in wanted)

    def _child(self, place: Place, launcher: int) -> str:
        return f"{place.directory}/jail-{self._namespace}-{launcher}"

    def create(self, limits: Limits) -> Cgroup:
        cgroup = Cgroup()
        for limit, place in self.places.items():
            if value := getattr(limits, limit):
                cgroup.add(limit, value, place.version, self._child(place, os.getpid()))
        return cgroup

    def oom_kills(self, launcher: int) -> int:
        if not (place := self.places.get("memory")):
            return 0
        name = "events" if place.version == 2 else "oom_control"
        events = delegation.words(f"{self._child(place, launcher)}/memory.{name}")
        return int(events[events.index("oom_kill") + 1]) if "oom_kill" in events else 0

    def remove(self, launcher: int) -> None:
        for place in set(self.places.values()):
            with contextlib.suppress(OSError):  # If it is busy, the next sweep has it.
                os.rmdir(self._child(place, launcher))

    def sweep_if_due(self) -> None:
        if time.monotonic() > self._swept_at + 1:
            self.sweep()

    def sweep(self) -> None:
        """Remove the cgroups of launchers that were killed along with their fork server."""
        self._swept_at = time.monotonic()
        for place in set(self.places.values()):
            for match in filter(None, map(_NAME.fullmatch, os.listdir(place.directory))):
                if int(match[1]) == self._namespace and not _is_running(match[2]):
                    self.remove(int(match[2]))


def _is_running(pid: str) -> bool:
    state = delegation.words(f"/proc/{pid}/stat")
    return state[1:2] in (["(jail-launcher)"], ["(jail-server)"]) and state[2] != "Z"
