"""Watching the jail's processes with psutil: for the limits that no cgroup holds, and for usage."""

import os
import resource
import signal
import time
from typing import TYPE_CHECKING, NamedTuple

import psutil

from jail.launcher import processes
from jail.protocol.launcher import Limit
from jail.protocol.spec import Limits

if TYPE_CHECKING:
    from jail.server.cgroups import Cgroup

_CPU_BURST = 0.1  # Seconds' worth of the limit that may be saved up, like a cgroup's period.


class Usage(NamedTuple):
    process: psutil.Process
    living: psutil.Process
    tag: int
    memory: int
    cpu: float
    threads: int
    leads: bool  # It is a command's first process, such as an interactive shell.
    stopped: bool


class Breach(NamedTuple):
    limit: Limit
    tag: int | None  # The command to end. None where nothing points at one.


class Watchdog:
    """Lives in the launcher, whose /proc is the jail's. psutil must never signal from here."""

    def __init__(self, limits: Limits, cgroup: "Cgroup", is_root: bool) -> None:
        self.limits, self.cgroup, self._is_root = limits, cgroup, is_root
        self._refused_forks, self._was_full = 0, False
        self.usage: dict[int, Usage] = {}
        self.due: float | None = None
        self._ours = {
            name
            for name in ("memory", "cpus", "processes")
            if getattr(limits, name) and name not in cgroup.mechanisms
        }
        self._interval = 0.01 if self._ours or limits.disk else 0.05
        self.oom_kills = cgroup.oom_kills()
        self._paused: list[int] = []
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
        self.due = self.due or time.monotonic() + self._interval

    def tick(self, busy: bool) -> Breach | None:
        began = time.thread_time()
        before, self.usage = self.usage, self._sample()
        breach = self._victim(before) if self.new_oom_kill() else None
        if "memory" in self._ours:
            breach = breach or self._check_memory()
        if "processes" in self._ours:
            breach = breach or self._check_processes()
        if "cpus" in self._ours:
            breach = breach or self._throttle()
        # The more there is to look at, the less often, so that looking stays cheap.
        wait = min(max(self._interval, (time.thread_time() - began) * 25), 0.25)
        self.due = time.monotonic() + wait if busy or self.usage else None
        return breach

    def totals(self) -> tuple[float, int, int]:
        """The jail's CPU time so far, and its memory and processes now."""
        sample = self._sample()
        memory = sum(map(_share, sample.values())) + _scratch_bytes()
        return _cpu_time(sample), memory, len(sample)

    def _sample(self) -> dict[int, Usage]:
        sample = {}
        for pid in processes.pids():
            try:
                known = self.usage.get(pid)
                process = known.process if known else psutil.Process(pid)
                with process.oneshot():
                    living = _living_thread(process)
                    sample[pid] = Usage(
                        process,
                        living,
                        known.tag if known else processes.tag(pid) or 0,
                        living.memory_info().rss,
                        sum(process.cpu_times()[:4]),
                        process.num_threads() if "processes" in self._ours else 1,
                        process.ppid() == 0,
                        process.status() == psutil.STATUS_STOPPED,
                    )
            except (psutil.Error, OSError, ValueError, IndexError):  # It ended meanwhile.
                continue
        return sample

    def new_oom_kill(self) -> bool:
        before, self.oom_kills = self.oom_kills, self.cgroup.oom_kills()
        return self.oom_kills > before

    def _victim(self, before: dict[int, Usage]) -> Breach:
        """The kernel killed the largest process. If we never saw that one, it was brand new."""
        pid = max(before, key=lambda pid: before[pid].memory, default=0)
        vanished = pid and (pid not in self.usage or not self.usage[pid].memory)
        return Breach("memory", before[pid].tag if vanished else None)

    def _heaviest(self, limit: Limit, weights: dict[int, float]) -> Breach:
        by_tag: dict[int, float] = {}
        for pid, weight in weights.items():
            by_tag[self.usage[pid].tag] = by_tag.get(self.usage[pid].tag, 0) + weight
        return Breach(limit, max(by_tag, key=by_tag.__getitem__, default=None))

    def _check_memory(self) -> Breach | None:
        room = (self.limits.memory or 0) - _scratch_bytes()
        if sum(usage.memory for usage in self.usage.values()) <= room:
            return None
        # RSS counts a shared page once for each process, so confirm with the slower PSS.
        shares = {pid: float(_share(usage)) for pid, usage in self.usage.items()}
        return self._heaviest("memory", shares) if sum(shares.values()) > room else None

    def _check_processes(self) -> Breach | None:
        """RLIMIT_NPROC does this for everyone but root."""
        counts = {pid: float(usage.threads) for pid, usage in self.usage.items()}
        room = (self.limits.processes or 0) - sum(counts.values())
        self._was_full |= room <= 0 and len(counts) > 1
        return self._heaviest("processes", counts) if room < 0 else None

    def _throttle(self) -> Breach | None:
        """Hold the jail to its share by stopping it until it has earned what it used."""
        cpus, now = self.limits.cpus or 0, time.monotonic()
        total = _cpu_time(self.usage)
        owed = self._debt + max(0, total - self._cpu) - cpus * (now - self._cpu_at)
        self._debt, self._cpu, self._cpu_at = max(owed, -cpus * _CPU_BURST), total, now
        if self._debt <= 0:
            self._resume()
        elif not self._paused:
            self._debt_at_pause = self._debt
            self._pause()
        elif self._debt > self._debt_at_pause + 1 + cpus:  # It is waking itself with SIGCONT.
            self._debt = 0
            return self._heaviest("cpus", {pid: usage.cpu for pid, usage in self.usage.items()})
        else:
            self._pause()
        return None

    def _pause(self) -> None:
        """A shell stops before its jobs and resumes after them, or it would report them stopped."""
        for leads in (True, False):
            running = [p for p, u in self.usage.items() if u.leads == leads and not u.stopped]
            for pid in running:
                processes.send(pid, signal.SIGSTOP)
            self._paused += running
            if leads and running and len(self.usage) > 1:
                time.sleep(0.002)

    def _resume(self) -> None:
        while self._paused:
            processes.send(self._paused.pop(), signal.SIGCONT)


def _scratch_bytes() -> int:
    scratch = os.statvfs("/dev/shm")
    return (scratch.f_blocks - scratch.f_bfree) * scratch.f_frsize


def _cpu_time(sample: dict[int, Usage]) -> float:
    reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
    orphans = sum(psutil.Process(1).cpu_times()[2:4])  # Init reaped those.
    return sum(usage.cpu for usage in sample.values()) + reaped.ru_utime + reaped.ru_stime + orphans


def _living_thread(process: psutil.Process) -> psutil.Process:
    """A process whose first thread has exited shows no memory under its own pid."""
    if process.status() != psutil.STATUS_ZOMBIE:
        return process
    threads = map(int, os.listdir(f"/proc/{process.pid}/task"))
    return psutil.Process(next((tid for tid in threads if tid != process.pid), process.pid))


def _share(usage: Usage) -> int:
    try:
        detail = usage.living.memory_full_info()
    except psutil.AccessDenied:  # It made itself non-dumpable.
        return usage.memory
    except (psutil.Error, OSError):
        return 0
    return detail.pss + detail.swap
