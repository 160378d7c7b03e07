"""Processes that the fork server starts for slow work on a jail's files."""

import contextlib
import os
from collections.abc import Callable

from jail.linux import namespaces, privileges
from jail.linux.calls import pidfd_open
from jail.linux.descriptors import close_others
from jail.linux.loop import Loop


def start(loop: Loop, name: str, work: Callable[[], None], keep: list[int]) -> None:
    """Do `work` in a child that has only the descriptors in `keep`, and reap it afterwards."""
    if (pid := os.fork()) == 0:
        try:
            close_others(keep)
            privileges.set_name(name)
            work()
        finally:
            os._exit(0)
    pidfd = pidfd_open(pid)

    def reap() -> None:
        loop.forget(pidfd)
        with contextlib.suppress(ChildProcessError):  # It was taken for an orphan.
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG)
        os.close(pidfd)

    loop.watch(pidfd, reap)


def take_rights_over(init: int) -> None:
    """Become able to read the files and processes of a jail, whatever modes it gives them."""
    if os.getuid() == 0:
        return
    mount_namespace = os.open(f"/proc/{init}/ns/mnt", os.O_RDONLY)
    owner = namespaces.owner_of(mount_namespace)
    namespaces.setns(owner, namespaces.NEWUSER)
    os.close(owner)
    os.close(mount_namespace)
