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

from jail.features.limits.messages import JailRan, WatchActivity, WatchingActivity
from jail.linux import calls, proc
from jail.protocol.channel import Channel

_MOST_THREADS = 2048  # Beyond these the launcher finds processes missing, and goes on sampling.
_MOST_LATE = 0.2  # Seconds by which a look may be overdue before the alarm goes off.


class _Jail(NamedTuple):
    request: WatchActivity
    clocks: list[int]
    readings: list[int]


class Activity:
    def __init__(self) -> None:
        self._jails: dict[Channel, _Jail] = {}
        self._clocks: list[int] = []  # Of all jails together, and so are the readings.
        self._readings: list[int] = []
        self._interval = 0.0
        self.due: float | None = None
        # Resting launchers wait on this timer, which only looking puts off. So a server that is
        # stopped or held up leaves no jail unwatched.
        self._alarm, self._alarm_at = calls.timerfd_create(), 0.0

    def watch(self, link: Channel, request: WatchActivity) -> None:
        """If a process ends meanwhile there is no answer, and the launcher asks again."""
        self.forget(link)
        with contextlib.suppress(OSError):
            pids = request.commands + _descendants([*request.commands, request.init])
            clocks = list(map(_cpu_clock, pids))
            readings = list(map(time.clock_gettime_ns, clocks))
            answer = WatchingActivity(request.serial, [proc.pids(pid)[-1] for pid in pids])
            self._jails[link] = _Jail(request, clocks, readings)
            self._schedule()
            link.offer(answer, [self._alarm])

    def forget(self, link: Channel) -> None:
        if self._jails.pop(link, None):
            self._schedule()

    def _schedule(self) -> None:
        jails = self._jails.values()
        self._clocks = [clock for jail in jails for clock in jail.clocks]
        self._readings = [reading for jail in jails for reading in jail.readings]
        if jails:
            self._interval = min(jail.request.interval for jail in jails)
            soon = time.monotonic() + self._interval
            self.due = min(self.due or soon, soon)
            self._put_off_alarm(soon)
        else:
            self.due = None

    def _put_off_alarm(self, next_look: float) -> None:
        if not next_look + _MOST_LATE / 2 < self._alarm_at <= next_look + _MOST_LATE:
            self._alarm_at = next_look + _MOST_LATE
            calls.timerfd_settime(self._alarm, self._interval + _MOST_LATE)

    def look(self) -> None:
        self.due = time.monotonic() + self._interval
        self._put_off_alarm(self.due)
        if _read(self._clocks) != self._readings:
            for link, jail in list(self._jails.items()):
                with contextlib.suppress(OSError):  # The link is full: the next look tries again.
                    self._look_at(link, jail)
            self._schedule()

    def _look_at(self, link: Channel, jail: _Jail) -> None:
        readings = _read(jail.clocks)
        if readings is None:
            # The launcher might not notice, since a new process can have the same pid in the jail.
            link.send(WatchingActivity(jail.request.serial, []), (), socket.MSG_DONTWAIT)
            del self._jails[link]
        elif readings != jail.readings:
            link.send(JailRan(), (), socket.MSG_DONTWAIT)
            jail.readings[:] = readings


def _read(clocks: list[int]) -> list[int] | None:
    """None if one of the processes has ended."""
    try:
        return list(map(time.clock_gettime_ns, clocks))
    except OSError:
        return None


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
