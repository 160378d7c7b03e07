"""Telling resting launchers when a process of their jail has run: one wake-up serves every jail.

A jail can allocate, fork or spin only by running, and that moves a CPU clock, which counts
nanoseconds. A timer on those clocks would need no wake-up at all, but the kernel checks timers
only at its tick: a fork fits between two ticks, and the child has no timer.
"""

import contextlib
import os
import socket
import time
from typing import NamedTuple

from jail.protocol.channel import Channel
from jail.protocol.launcher import JailRan, WatchActivity, WatchingActivity

_MOST_THREADS = 2048  # Beyond these the launcher finds processes missing, and goes on sampling.


class _Jail(NamedTuple):
    interval: float
    clocks: list[int]
    readings: list[int]


class Activity:
    def __init__(self) -> None:
        self._jails: dict[Channel, _Jail] = {}
        self._interval = 0.0
        self.due: float | None = None

    def watch(self, link: Channel, launcher: int, request: WatchActivity) -> None:
        """If a process ends meanwhile there is no answer, and the launcher asks again."""
        self.forget(link)
        with contextlib.suppress(OSError):
            pids = _descendants([launcher, request.init])
            clocks = list(map(_cpu_clock, pids))
            readings = list(map(time.clock_gettime_ns, clocks))
            answer = WatchingActivity(list(map(_pid_in_jail, pids)))
            self._jails[link] = _Jail(request.interval, clocks, readings)
            self._schedule()
            link.offer(answer)

    def forget(self, link: Channel) -> None:
        if self._jails.pop(link, None):
            self._schedule()

    def _schedule(self) -> None:
        if self._jails:
            self._interval = min(jail.interval for jail in self._jails.values())
            soon = time.monotonic() + self._interval
            self.due = min(self.due or soon, soon)
        else:
            self.due = None

    def look(self) -> None:
        self.due = time.monotonic() + self._interval
        for link, (_, clocks, readings) in self._jails.items():
            try:
                now = list(map(time.clock_gettime_ns, clocks))
            except OSError:  # One has ended.
                now = []
            if now != readings:
                with contextlib.suppress(OSError):  # The link is full: the next look tries again.
                    link.send(JailRan(), (), socket.MSG_DONTWAIT)
                    readings[:] = now


def _cpu_clock(pid: int) -> int:
    """What clock_getcpuclockid(3) returns. It sums all of the process's threads."""
    return (~pid << 3) | 2


def _descendants(roots: list[int]) -> list[int]:
    found, threads = list(roots), 0
    for pid in found:  # It grows meanwhile.
        for thread in os.listdir(f"/proc/{pid}/task"):
            threads += 1
            if threads > _MOST_THREADS:
                return []
            with open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                found += map(int, file.read().split())
    return found[len(roots) :]


def _pid_in_jail(pid: int) -> int:
    with open(f"/proc/{pid}/status", "rb") as file:
        return int(file.read().partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1])
