"""Where each launcher makes its cgroup: in the caller's own cgroup or unit, or in a new scope."""

import errno
import os
import re
import time

from jail.features.limits.launcher_setup.cgroup import CONTROLLERS, Place
from jail.features.limits.server import delegation
from jail.linux import proc

_NAME = re.compile(r"jail-\d+-(\d+)")


class Parents:
    """Where this user may make cgroups, for each limit."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self.sweep_at: float | None = None
        self._swept_at, own = 0.0, delegation.own_cgroups()
        for limit, controller in CONTROLLERS.items():
            directory = own.get(controller)
            has_quota = controller != "cpu" or os.path.exists(f"{directory}/cpu.cfs_quota_us")
            if directory and has_quota and os.access(directory, os.W_OK):
                self.places[limit] = Place(1, directory)
        self._claim = delegation.claim(own[""]) if "" in own and not self.places else None
        if self._claim:
            place, enabled = Place(2, self._claim.directory), self._claim.enabled()
            self.places = {limit: place for limit, name in CONTROLLERS.items() if name in enabled}

    def leave(self) -> None:
        """Call once every jail has ended."""
        self.sweep()
        if self._claim:
            self._claim.release()

    def oom_kills(self, launcher: int) -> int:
        if not (place := self.places.get("memory")):
            return 0
        name = "events" if place.version == 2 else "oom_control"
        events = proc.text(f"{place.child(launcher)}/memory.{name}").split()
        return int(events[events.index("oom_kill") + 1]) if "oom_kill" in events else 0

    def remove(self, launcher: int) -> None:
        for place in set(self.places.values()):
            try:
                os.rmdir(place.child(launcher))
            except OSError as error:
                if error.errno == errno.EBUSY:  # A process is slow to die.
                    self.sweep_at = time.monotonic() + 1

    def sweep_if_due(self) -> None:
        if time.monotonic() > self._swept_at + 1:
            self.sweep()

    def sweep(self) -> None:
        """Remove the cgroups of launchers that were killed along with their fork server."""
        self._swept_at, self.sweep_at = time.monotonic(), None
        for place in set(self.places.values()):
            for match in filter(None, map(_NAME.fullmatch, os.listdir(place.directory))):
                if not _is_running(match[1]):
                    self.remove(int(match[1]))


def _is_running(pid: str) -> bool:
    is_ours = proc.text(f"/proc/{pid}/comm") in ("jail-launcher", "jail-server")
    return is_ours and proc.state(pid) not in b"ZX"
