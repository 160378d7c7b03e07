"""Holding the limits that no cgroup holds, and deciding when the jail must next be looked at."""

import os
import time
from collections.abc import Container, Mapping
from typing import NamedTuple

from jail.features.limits.launcher_confined import sampling
from jail.features.limits.launcher_confined.counters import Counters
from jail.features.limits.launcher_confined.pausing import Pause
from jail.features.limits.launcher_confined.resting import Rest
from jail.features.limits.launcher_confined.sampling import Usage
from jail.features.limits.launcher_confined.shared_memory import SharedMemory
from jail.launcher.confined import processes
from jail.protocol.launcher import Limit
from jail.protocol.spec import Limits

_CPU_BURST = 0.1  # Seconds' worth of the limit that may be saved up, like a cgroup's period.
_CORES = os.cpu_count() or 1
_FASTEST_FILL = _CORES * (16 << 30)  # Bytes a second, with every core clearing huge pages.
# Seconds between looks: the least, the most for a jail that runs, and the most that it runs unseen.
_SHORTEST, _WHILE_RUNNING, _LONGEST = 0.01, 0.05, 0.25
_WHILE_RESTING = 30.0  # The kernel can add to a sleeping process, as by making its pages huge.
_BUSY = 0.2  # Of one core.


class Breach(NamedTuple):
    limit: Limit
    tag: int | None  # The command to end. None where nothing points at one.


class Watchdog:
    """Lives in the launcher, whose /proc is the jail's. psutil must never signal from here."""

    def __init__(self, limits: Limits, cgroup: Counters, is_root: bool, rest: Rest) -> None:
        self.rest, self.shared = rest, SharedMemory()
        self.limits, self.cgroup, self._is_root = limits, cgroup, is_root
        self._refused_forks, self._was_full = 0, False
        self.usage: dict[int, Usage] = {}
        self.due: float | None = None
        self._ours = {
            name
            for name in ("memory", "cpus", "processes")
            if getattr(limits, name) and name not in cgroup.mechanisms
        }
        self._shortest = _SHORTEST if self._ours or limits.disk else _WHILE_RUNNING
        self._pids: set[int] = set()
        self._memory = 0  # The jail has no more than this.
        self._is_busy = False
        self._not_before = 0.0
        self.oom_kills = cgroup.oom_kills()
        self.pause = Pause()
        self._debt = self._debt_at_pause = self._cpu = 0.0
        self._cpu_at = time.monotonic()

    def mechanisms(self) -> dict[str, str]:
        ours = dict.fromkeys(sorted(self._ours), "watchdog")
        if "processes" in ours and not self._is_root:
            ours["processes"] = "rlimit"
        return self.cgroup.mechanisms | ours

    def met_process_limit(self, failed: bool) -> bool:
        """Since the last call. A cgroup counts its refusals; an rlimit's can only be inferred."""
        before, self._refused_forks = self._refused_forks, self.cgroup.refused_forks()
        was_full, self._was_full = self._was_full, False
        if failed and "processes" in self._ours:
            return was_full or len(processes.pids()) + 1 >= (self.limits.processes or 0) > 1
        return self._refused_forks > before

    def wake(self) -> None:
        """A command has started, or the fork server has stopped looking."""
        self.rest.end()
        soon = time.monotonic() + self._shortest
        self.due = min(self.due or soon, soon)

    def look_soon(self) -> None:
        """A process has run while the watchdog rested."""
        if self.due and self.rest.interval:
            self.due = min(self.due, max(self._not_before, time.monotonic()))

    def tick(self, suspended: Container[int]) -> Breach | None:
        """Take a sample, and hold the limits to it. Call `schedule` afterwards.

        `suspended` has the tags of the commands that are to stay stopped.
        """
        began = time.thread_time()
        self._pids = set(processes.pids())
        before, self.usage = self.usage, sampling.sample(self._pids, self.usage)
        breach = self._victim(before) if self.new_oom_kill() else None
        over_memory = self._check_memory()
        breach = breach or over_memory
        if "processes" in self._ours:
            breach = breach or self._check_processes()
        self._count_cpu()
        if "cpus" in self._ours:
            breach = breach or self._throttle(suspended)
        # The more there is to look at, the less often, so that looking stays cheap.
        self._not_before = time.monotonic() + min((time.thread_time() - began) * 25, _LONGEST)
        return breach

    def schedule(self, unreaped: list[int], *, has_commands: bool, may_rest: bool) -> None:
        """`unreaped` has commands' host pids. `has_commands` also counts those still to report."""
        now, safe = time.monotonic(), self._safe_interval()
        is_quiet = may_rest and not self._is_busy and not self.pause.is_on
        if not has_commands and not self._pids:
            self.rest.end()
            self.due = None
        elif self.rest.is_allowed(self._pids, unreaped, is_quiet, safe):
            self.due = now + _WHILE_RESTING
        else:
            self.due = max(self._not_before, now + min(safe, _WHILE_RUNNING))

    def _safe_interval(self) -> float:
        """For how long the jail could run flat out before it met a limit."""
        times, cpus = [_LONGEST], self.limits.cpus or 0
        if self.limits.memory:
            times.append((self.limits.memory - self._memory) / _FASTEST_FILL)
        if "cpus" in self._ours and cpus < _CORES:
            times.append(cpus * _CPU_BURST / (_CORES - cpus))
        if self.pause.is_on or self.limits.disk or ("processes" in self._ours and self._is_root):
            times.append(0)
        return max(self._shortest, min(times))

    def totals(self) -> tuple[float, int, int]:
        """The jail's CPU time so far, and its memory and processes now."""
        sample = sampling.sample(processes.pids(), self.usage)
        shared = self.shared.measure(sampling.tags(sample), afresh=True)
        memory = shared + sum(sampling.charges(sample.values(), self.shared.memfds).values())
        return sampling.cpu_time(sample), memory, len(sample)

    def new_oom_kill(self) -> bool:
        before, self.oom_kills = self.oom_kills, self.cgroup.oom_kills()
        return self.oom_kills > before

    def _victim(self, before: dict[int, Usage]) -> Breach:
        """The kernel killed the largest process. If we never saw that one, it was brand new."""
        pid = max(before, key=lambda pid: before[pid].memory.total, default=0)
        vanished = pid and (pid not in self.usage or not self.usage[pid].memory.total)
        return Breach("memory", before[pid].tag if vanished else None)

    def _heaviest(self, limit: Limit, weights: Mapping[int, float]) -> Breach:
        """`weights` are by pid."""
        by_tag: dict[int, float] = {}
        for pid, weight in weights.items():
            tag = self.usage[pid].tag
            held = self.shared.held_by(tag) if limit == "memory" else 0
            by_tag[tag] = by_tag.get(tag, held) + weight
        return Breach(limit, max(by_tag, key=by_tag.__getitem__, default=None))

    def _check_memory(self) -> Breach | None:
        limit, tags = self.limits.memory or 0, sampling.tags(self.usage)
        mapped = sum(usage.memory.total for usage in self.usage.values())
        self._memory = mapped + self.shared.measure(tags)
        if "memory" not in self._ours or self._memory <= limit:
            return None
        # That counts a shared page once for each process, so confirm with the slower count.
        shared = self.shared.measure(tags, afresh=True)
        charges = sampling.charges(self.usage.values(), self.shared.memfds)
        self._memory = shared + sum(charges.values())
        return self._heaviest("memory", charges) if self._memory > limit else None

    def _check_processes(self) -> Breach | None:
        """RLIMIT_NPROC does this for everyone but root."""
        counts = {pid: float(usage.threads) for pid, usage in self.usage.items()}
        room = (self.limits.processes or 0) - sum(counts.values())
        self._was_full |= room <= 0 and len(counts) > 1
        return self._heaviest("processes", counts) if room < 0 else None

    def _count_cpu(self) -> None:
        cpus, now = self.limits.cpus or 0, time.monotonic()
        total = sampling.cpu_time(self.usage)
        used, elapsed = max(0, total - self._cpu), now - self._cpu_at
        self._cpu, self._cpu_at, self._is_busy = total, now, used > _BUSY * elapsed
        # A resting jail ran only just now, and its long sleep earns it no more than one burst.
        awake = min(elapsed, self.rest.interval or elapsed)
        saved = max(self._debt - cpus * (elapsed - awake), -cpus * _CPU_BURST)
        self._debt = max(saved + used - cpus * awake, -cpus * _CPU_BURST)

    def _throttle(self, suspended: Container[int]) -> Breach | None:
        """Hold the jail to its share by stopping it until it has earned what it used."""
        if self._debt <= 0:
            self.pause.end(suspended)
        elif not self.pause.is_overdue:
            self._debt_at_pause = self._debt
            self.pause.extend(self.usage)
        elif self._debt > self._debt_at_pause + 1 + (self.limits.cpus or 0):
            self._debt = 0  # It is waking itself with SIGCONT.
            return self._heaviest("cpus", {pid: usage.cpu for pid, usage in self.usage.items()})
        else:
            self.pause.extend(self.usage)
        return None
