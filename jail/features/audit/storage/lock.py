"""Waiting for the audit log's lock for a bounded time, and naming a holder that is stuck."""

import contextlib
import os
import time

from jail.linux import proc
from jail.linux.locks import try_acquire
from jail.text import printable

PATIENCE_SECONDS = 5.0
_LONGEST_PAUSE = 0.01
_WHOLE_FILE = 1 << 13


class LockTimeout(OSError):
    """`strerror` names the process that holds the lock, and says what to do."""


def acquire(fd: int, operation: int) -> None:
    """flock(2) on the file `head`. Raises LockTimeout if the holder makes no progress.

    Each record changes that file, so a busy log is not taken for a stuck one. This adds up its
    pauses and reads no clock, so time in which the waiter itself was stopped does not count.
    """
    waited, pause, seen = 0.0, 0.0001, b""
    while not try_acquire(fd, operation):
        if (content := os.pread(fd, _WHOLE_FILE, 0)) != seen:
            waited, pause, seen = 0.0, 0.0005, content
        if waited >= PATIENCE_SECONDS:
            raise timeout(fd)
        time.sleep(pause)
        waited += pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def timeout(fd: int) -> LockTimeout:
    held = f"has held its lock for over {PATIENCE_SECONDS:g} s"
    advice = f"a process that is not visible from here {held}; continue or end that process"
    with contextlib.suppress(OSError):
        if (pid := _holder(fd)) and (state := proc.state(pid)) != b"X":
            who = f"process {pid} ({printable(proc.text(f'/proc/{pid}/comm'))})"
            if state == b"T":
                advice = f"{who} is stopped and {held}; continue it with `kill -CONT {pid}`"
            else:
                advice = f"{who} {held}; let it continue, or end it"
    return LockTimeout(None, advice)


def _holder(fd: int) -> int | None:
    """From rows of /proc/locks such as `1: FLOCK ADVISORY WRITE 4242 08:01:131 0 EOF`."""
    found = os.fstat(fd)
    device = f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}:"
    with open("/proc/locks") as file:
        rows = [row for row in map(str.split, file) if row[1] == "FLOCK"]
    rows = [row for row in rows if row[5].endswith(f":{found.st_ino}")]
    # On btrfs and overlayfs, stat and /proc/locks give one file different devices.
    rows = [row for row in rows if row[5].startswith(device)] or rows
    return int(rows[0][4]) if rows else None
