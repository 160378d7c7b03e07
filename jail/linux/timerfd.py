"""A timer that many processes can wait on: see timerfd_create(2). `os` has it from Python 3.13."""

import os
import struct
import time

from jail.linux.libc import syscall


def create() -> int:
    return syscall("timerfd_create", time.CLOCK_MONOTONIC, os.O_CLOEXEC)


def expire_in(timer: int, seconds: float) -> None:
    """The descriptor is unreadable until then, and readable from then on."""
    value = struct.pack("4q", 0, 0, *divmod(int(seconds * 1e9), 10**9))
    syscall("timerfd_settime", timer, 0, value, None)
