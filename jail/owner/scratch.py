"""The scratch workspace of an open jail.

STATE/scratch/ID/          Locked while the jail lives. Unlocked, it is rubbish.
STATE/scratch/ID/upper/    The workspace.
"""

import contextlib
import fcntl
import os

from jail.imagestore.changes import delete
from jail.linux import locks
from jail.plan.plan import Plan


def abandoned(state_dir: str) -> list[str]:
    """The directories of jails that were killed. Nothing takes one up again."""
    found = []
    if os.path.isdir(top := f"{state_dir}/scratch"):
        with locks.directory(top):
            for name in os.listdir(top):
                with contextlib.suppress(OSError):
                    fd = os.open(f"{top}/{name}", os.O_DIRECTORY)
                    if locks.try_acquire(fd, fcntl.LOCK_SH):
                        found.append(f"{top}/{name}")
                    locks.release(fd)
    return found


class Scratch:
    def __init__(self, plan: Plan, jail_id: str) -> None:
        state_dir = plan.host.resolve(plan.host.state_dir).path
        for path in abandoned(state_dir):
            delete(path)
        self.directory, self._pid = f"{state_dir}/scratch/{jail_id}", os.getpid()
        self.upper = f"{self.directory}/upper"
        with locks.directory(os.path.dirname(self.directory)):
            os.mkdir(self.directory, 0o700)
            self._lock = os.open(self.directory, os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        os.mkdir(self.upper, 0o755)
        if account := plan.spec.account:
            os.chown(self.upper, *account[:2])

    def close(self) -> None:
        """Call when the jail has gone."""
        if self._pid != os.getpid():  # A forked worker's copy.
            os.close(self._lock)
            return
        with contextlib.suppress(OSError):
            os.rmdir(self.upper)
        delete(self.directory)
        locks.release(self._lock)
