"""Putting the launcher in the jail's cgroup, and the other limits in the care of a monitor."""

import os
from typing import NamedTuple

from jail.features.limits.launcher_confined.disk import DiskLimit
from jail.features.limits.launcher_confined.monitor import LimitMonitor
from jail.features.limits.launcher_confined.resting import Rest
from jail.features.limits.launcher_confined.watchdog import Watchdog
from jail.features.limits.launcher_setup.cgroup import CONTROLLERS, Cgroup, Place
from jail.launcher.confined.supervisor import Supervisor
from jail.launcher.job import Job, LaunchStep
from jail.launcher.main import require
from jail.protocol.channel import Channel


class Means(NamedTuple):
    """What the fork server has for a launcher to hold its limits with."""

    places: dict[str, Place]  # By limit.
    disk_meter: Channel | None


class LimitStep(LaunchStep):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        places, cgroup = job.facts[Means].places, Cgroup()
        wanted = {name: value for name in CONTROLLERS if (value := getattr(job.spec.limits, name))}
        require(job.spec, "cgroup", bool(places) and wanted.keys() <= places.keys())
        for limit, place in places.items():
            if limit in wanted:
                cgroup.add(limit, wanted[limit], place.version, place.child(os.getpid()))
        cgroup.join()
        self._counters = cgroup.counters
        self._is_root = (job.spec.account[0] if job.spec.account else os.getuid()) == 0

    def before_confining(self, init: int, enforced: dict[str, str]) -> None:
        spec, meter = self.job.spec, self.job.facts[Means].disk_meter
        rest = Rest(self.job.server, init)
        self._watchdog = Watchdog(spec.limits, self._counters, self._is_root, rest)
        self._disk = DiskLimit(spec, meter, init) if meter else None
        enforced |= ({"disk": "watchdog"} if meter else {}) | self._watchdog.mechanisms()

    def join_supervisor(self, supervisor: Supervisor) -> None:
        supervisor.monitor = LimitMonitor(supervisor, self.job.server, self._watchdog, self._disk)
