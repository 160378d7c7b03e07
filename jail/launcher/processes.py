"""The jail's processes, seen by the launcher through the jail's own /proc.

Pids here are the jail's. They mean nothing to kill(2) in the launcher, which is in the host's pid
namespace, so signals go through a descriptor for /proc/PID.

A process belongs to the command whose tag it inherited. The tag is the hard RLIMIT_LOCKS, which
the kernel has not used since 2.4 and which survives fork, exec and setsid. It can only be lowered,
so tags count down, and one that was never issued is a forgery that any command's end takes along.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable

TAG_LIMIT = 10  # RLIMIT_LOCKS, which the resource module does not name.
_LAST_OF_BUBBLEWRAP = 2


def pids() -> list[int]:
    found = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [pid for pid in found if pid > _LAST_OF_BUBBLEWRAP]


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


def tag(pid: int) -> int | None:
    fields = _read(pid, "limits").partition(b"Max file locks")[2].split(None, 2)
    return int(fields[1]) if fields and fields[1].isdigit() else None


def _is_dead(pid: int) -> bool:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1)  # Else threads live on.


def send(pid: int, number: int) -> None:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        fd = os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            signal.pidfd_send_signal(fd, number)
        finally:
            os.close(fd)


def kill(belongs: Callable[[int], bool], patience: float = 10.0) -> bool:
    """Kill every process whose tag belongs. False if some were still alive when time ran out."""
    deadline, stopped = time.monotonic() + patience, set[int]()

    def victims() -> set[int]:
        tags = ((pid, tag(pid)) for pid in pids())
        return {pid for pid, t in tags if t is not None and belongs(t) and not _is_dead(pid)}

    while (alive := victims()) and time.monotonic() < deadline:
        # Stop them all before killing any: each death frees a slot for a fork bomb to refill.
        running = alive - stopped
        for pid in running or alive:
            send(pid, signal.SIGSTOP if running else signal.SIGKILL)
        stopped |= running
        if not running:
            time.sleep(0.001)
    return not alive
