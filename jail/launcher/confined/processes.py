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

from jail.linux import proc
from jail.linux.calls import pidfd_send_signal
from jail.linux.descriptors import closing

_LAST_OF_BUBBLEWRAP = 2
_PF_EXITING = 4
_TIME_TO_STOP, _TIME_TO_KILL = 2.0, 10.0


def pids() -> list[int]:
    found = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [pid for pid in found if pid > _LAST_OF_BUBBLEWRAP]


def tag(pid: int) -> int | None:
    fields = proc.read(pid, "limits").partition(b"Max file locks")[2].split(None, 2)
    return int(fields[1]) if fields and fields[1].isdigit() else None


def bytes_written(pid: int, *, only_to_disk: bool) -> int:
    """With those of the children that it has reaped. 0 if it cannot be known."""
    label = b"\nwrite_bytes:" if only_to_disk else b"\nwchar:"
    fields = proc.read(pid, "io").partition(label)[2].split(None, 1)
    return int(fields[0]) if fields else 0


def is_in_first_group(pid: int) -> bool:
    """Whether its process group is that of its session's leader."""
    group, session = proc.stat(pid)[2:4]
    return group == session


def init_is_exiting() -> bool:
    """Its pidfd does not tell yet: init ends only once the launcher has reaped every command."""
    fields = proc.stat(1)
    return not fields or bool(int(fields[6]) & _PF_EXITING)


def _is_dead(pid: int) -> bool:
    fields = proc.stat(pid)
    return not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1)  # Else threads live on.


def send(pid: int, number: int) -> None:
    if_gone = contextlib.suppress(FileNotFoundError, ProcessLookupError)
    with if_gone, closing(os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)) as fd:
        pidfd_send_signal(fd, number)


class Killing:
    """Killing every process whose tag belongs. The launcher calls `advance` between other work."""

    def __init__(self, belongs: Callable[[int], bool]) -> None:
        self._belongs, self._began = belongs, time.monotonic()
        self._stopped: set[int] = set()
        self._others: set[int] = set()  # Skipped, so that new pids are read before they can end.

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self._began + _TIME_TO_KILL

    def advance(self) -> bool:
        """Signal the processes that are left. Returns True once there is certainly none."""
        alive, certain = set[int](), True
        for pid in sorted(set(pids()) - self._others, reverse=True):
            found = tag(pid)
            if found is None:  # It ended just now, perhaps after a fork that the listing missed.
                certain = False
            elif not self._belongs(found):
                self._others.add(pid)
            elif not _is_dead(pid):
                alive.add(pid)
            elif pid not in self._stopped:  # The same goes for a zombie that is new to us.
                self._stopped.add(pid)
                certain = False
        # Stop them all before killing any: each death frees a slot for a fork bomb to refill.
        # Another command can keep waking them, so that is tried for a while only.
        running = alive - self._stopped
        self._stopped |= running
        if running and time.monotonic() < self._began + _TIME_TO_STOP:
            for pid in running:
                send(pid, signal.SIGSTOP)
        else:
            for pid in alive:
                send(pid, signal.SIGKILL)
        return certain and not alive
