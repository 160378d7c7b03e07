"""Forking a child that does one piece of work."""

import os
import signal
from collections.abc import Callable, Iterable

from jail.linux import privileges
from jail.linux.descriptors import close_others


def start(name: str, work: Callable[[], object], keep: Iterable[int]) -> int:
    """The child has only the descriptors in `keep`. It exits with 1 if `work` raises."""
    if pid := os.fork():
        return pid
    try:
        close_others(list(keep))
        privileges.set_name(name)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def detach(fd: int) -> None:
    """Keep nothing of the caller's: session, descriptors, directory or signal settings.

    `fd` becomes descriptor 3.
    """
    if os.getsid(0) != os.getpid():
        os.setsid()
    os.dup2(fd, 3)
    os.set_inheritable(3, False)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(null, standard)
    close_others([3])
    os.chdir("/")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
