"""Stopping a named jail. It sends no message, so it works on a jail of any release."""

import contextlib
import os
import signal

from jail.errors import SetupError, host_failures
from jail.features.named.storage import claim, names
from jail.linux.calls import pidfd_open, pidfd_send_signal
from jail.linux.descriptors import closing, readable

_PATIENCE = 60.0  # A large stage takes a while to sum up.


def stop(name: str, only_pid: int | None = None) -> str | None:
    """Returns the jail's id once it has gone, or None if it was not running.

    With `only_pid`, a newer jail of the same name is left alone.
    """
    with host_failures(f"stop the jail {name}"):
        try:
            lock = os.open(names.lock_path(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        with closing(lock):
            pid = claim.holder(lock)
            if pid == 0:
                raise SetupError(f"the owner of the jail {name} is in another pid namespace")
            was_running = pid is not None and only_pid in (None, pid) and _end(pid, lock)
            jail_id = os.read(lock, 64).decode(errors="replace")
        claim.clear_stale(name)
    return jail_id if was_running else None


def _end(pid: int, lock: int) -> bool:
    try:
        pidfd = pidfd_open(pid)
    except ProcessLookupError:
        return False
    with closing(pidfd):
        if claim.holder(lock) != pid:  # It has just ended, so the pid may be another's by now.
            return False
        with contextlib.suppress(ProcessLookupError):
            pidfd_send_signal(pidfd, signal.SIGTERM)
            pidfd_send_signal(pidfd, signal.SIGCONT)
            if not readable(pidfd, _PATIENCE):
                pidfd_send_signal(pidfd, signal.SIGKILL)
                readable(pidfd, _PATIENCE)
    return True
