"""System calls that `os` and `signal` lack, or have only in some builds of Python.

conda-forge's, for one, is built against old headers. jail makes these calls itself in every build,
and ruff refuses Python's own versions.
"""

import os
import struct
import time

from jail.linux.libc import syscall

_MFD_CLOEXEC = 1


def pidfd_open(pid: int) -> int:
    return syscall("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    syscall("pidfd_send_signal", pidfd, number, None, 0)


def memfd_create(name: str, *, inheritable: bool = False) -> int:
    return syscall("memfd_create", name.encode(), 0 if inheritable else _MFD_CLOEXEC)


def tee(source: int, sink: int, most: int) -> int:
    """Copy from one pipe to another without consuming. Never blocks; 0 is the end of input."""
    return syscall("tee", source, sink, most, os.SPLICE_F_NONBLOCK)


def timerfd_create() -> int:
    """A timer that many processes can wait on."""
    return syscall("timerfd_create", time.CLOCK_MONOTONIC, os.O_CLOEXEC)


def timerfd_settime(timer: int, seconds: float) -> None:
    """The descriptor is unreadable for so long, and readable from then on."""
    value = struct.pack("4q", 0, 0, *divmod(int(seconds * 1e9), 10**9))
    syscall("timerfd_settime", timer, 0, value, None)


def close_range(first: int, last: int = 2**32 - 1) -> None:
    """Without this call, `os.closerange` closes two billion descriptors one at a time."""
    syscall("close_range", first, last, 0)
